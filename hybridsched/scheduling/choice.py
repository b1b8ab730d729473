"""The policy: which ready task goes to which device that has room, at one moment."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hybridsched.cost import links
from hybridsched.cost.operation import Operand
from hybridsched.cost.predict import PYTHON_S
from hybridsched.cost.profile import Kind
from hybridsched.errors import InputError
from hybridsched.scheduling.queues import Queue, Ready
from hybridsched.scheduling.router import Estimate, Reasons, Route
from hybridsched.scheduling.seats import Seat, Team

_TRIED_SEATS = 4  # of a team's open ones
_AS_GOOD = 1.25  # a run within this of the quickest needs no comparison with busy devices
# The other kind of device helps only if it adds this share of throughput, since busy cores slow
# a GPU's copies, and only with this margin for a wrong prediction.
_USEFUL_SHARE, _MARGIN = 0.25, 1.3
_FALTERING = 3.0  # when all devices are this much slower than predicted, the idle ones join in
_SHOWN_RIVALS = 4


class Offer(NamedTuple):
    ready: Ready
    seat: Seat
    estimate: Estimate
    arrays: tuple[Operand, ...]
    fetch_s: float
    local_bytes: int
    from_peers: tuple[int, ...]
    """The positions of the inputs that come straight from another GPU."""
    stays: bool


class Choice:
    """A task goes to the open device where it finishes first, unless that would make it late.

    It is late if a busy device would finish it sooner and the devices that suit it would by then
    have run out of work. So a slow device never takes a task that would finish last.
    """

    def __init__(
        self,
        teams: Iterable[Team],
        seats: Mapping[str, Seat],
        now_s: float,
        others_s: Mapping[str, float],
        slowdown: Mapping[str, float],
        taken: Mapping[str, int],
    ) -> None:
        self._teams, self._seats, self._now_s = list(teams), seats, now_s
        self._others_s, self._slowdown, self._taken = others_s, slowdown, taken
        self._active = [x for x in self._teams if not next(iter(x.seats.values())).why_idle]
        if all(slowdown.get(name, 1.0) > _FALTERING for x in self._active for name in x.seats):
            self._active = self._teams
        self._loads: dict[Team, list[tuple[float, float, Seat]]] = {}

    def has_room(self) -> bool:
        seats = (x for team in self._teams for each in team.open for x in each.values())
        return any(map(self._is_open, seats))

    def count(self, kind: Kind) -> int:
        return sum(len(team.seats) for team in self._active if team.device.kind == kind)

    def best(
        self, kind: Kind, queue: Queue, critical: Ready | None, others: Sequence[Ready]
    ) -> Offer | None:
        """The critical task; else, of the first few, the one with most of its inputs in place."""
        if critical and (offer := self._place(critical, kind, queue)):
            return offer
        best = None
        for ready in others:
            if best and not ready.needs:
                continue
            offer = self._place(ready, kind, queue)
            if offer and (best is None or offer.local_bytes > best.local_bytes):
                best = offer
            if best and best.local_bytes >= sum(x.window.nbytes for x in best.ready.needs):
                break
        return best

    def route(self, offer: Offer, stays: bool, absent: Mapping[str, str]) -> Route:
        ready, seat = offer.ready, offer.seat
        if stays != offer.stays:
            offer = self._offer(ready, seat, may_stay=False) or offer
        rejected: dict[str, object] = dict(absent)
        for team in self._teams:
            for name, other in itertools.islice(team.seats.items(), _SHOWN_RIVALS):
                if other is not seat:
                    rejected[name] = self._why_not(ready, other)
        demand, _, run_s, finish_s = offer.estimate
        return Route(seat.device, demand, run_s, finish_s, Reasons(rejected), offer.arrays, stays)

    def book(self, seat: Seat, route: Route) -> None:
        seat.free_s = route.finish_s - self._others_s.get(seat.device.name, 0.0)
        seat.reopen()
        self._loads.pop(seat.team, None)

    def _place(self, ready: Ready, kind: Kind, queue: Queue) -> Offer | None:
        teams = self._able(ready)
        tried = dict.fromkeys(self._open_seats(ready, teams, len(queue)))
        has_suited = any(team.device.kind == kind for team in teams)
        if has_suited:
            tried = {x: None for x in tried if x.team not in ready.hindering}

        def offers(seats: Iterable[Seat]) -> Iterator[Offer]:
            for each in filter(None, (self._offer(ready, seat) for seat in seats)):
                if each.seat.device.kind == kind or not (has_suited and _hinders(each)):
                    yield each
                elif not ready.needs:
                    ready.hindering.add(each.seat.team)

        def late_s(offer: Offer) -> float:
            is_other = offer.seat.device.kind != kind
            return offer.estimate.finish_s + is_other * (_MARGIN - 1) * offer.estimate.run_s

        if (offer := min(offers(tried), key=late_s, default=None)) is None:
            return None
        seat, estimate = offer.seat, offer.estimate
        is_suited, devices = seat.device.kind == kind, max(self.count(kind), 1)
        is_as_good = is_suited and estimate.run_s <= _AS_GOOD * ready.best_s and not offer.fetch_s
        if is_as_good and estimate.wait_s <= queue.total_s / devices * bool(seat.running):
            return offer
        rival = min(offers(self._soonest(ready, teams)), key=late_s, default=offer)
        if late_s(rival) >= late_s(offer) - 1e-9:
            return offer
        if not rival.seat.running and self._is_open(rival.seat):
            return rival
        if seat.running and late_s(rival) < self._now_s + estimate.wait_s:
            return None  # the rival would be done before this device could start
        if not is_suited:
            gain = self.count(seat.device.kind) / estimate.run_s
            if _takes_from_cores(offer) or gain < _USEFUL_SHARE * devices / rival.estimate.run_s:
                return None
        end_s = late_s(offer) - self._now_s + ready.tail_s
        return offer if end_s <= self._drain_s(kind, queue) else None

    def _able(self, ready: Ready) -> list[Team]:
        """Idle teams, and at last those of the other kind, only if no other can do the task."""
        task = ready.work.task

        def can(team: Team) -> bool:
            has_room = any(seat.full_until_s < self._now_s for seat in team.seats.values())
            return has_room and not isinstance(team.price(task), InputError)

        for teams in (self._active, self._teams):
            if able := [x for x in teams if task.only in (None, x.device.kind) and can(x)]:
                return able
        is_gone = all(team.device.kind != task.only for team in self._teams)
        return [team for team in self._teams if can(team)] if is_gone else []

    def _open_seats(self, ready: Ready, teams: Sequence[Team], queued: int) -> Iterator[Seat]:
        """The last tasks wait for a free device, rather than behind one that may turn out slow."""
        for seat in self._holders(ready, teams):
            if self._is_open(seat):
                yield seat
        for team in teams:
            for load, seats in enumerate(team.open):
                if not load or queued >= len(team.seats):
                    yield from itertools.islice(filter(self._is_open, seats.values()), _TRIED_SEATS)

    def _is_open(self, seat: Seat) -> bool:
        in_flight = len(seat.running) + self._taken.get(seat.device.name, 0)
        return in_flight < seat.device.slots and seat.full_until_s < self._now_s

    def _holders(self, ready: Ready, teams: Sequence[Team]) -> Iterator[Seat]:
        for need in ready.needs:
            for part in need.parts[:_TRIED_SEATS]:
                seat = self._seats.get(part.holder or "")
                if seat and seat.team in teams and seat.full_until_s < self._now_s:
                    yield seat

    def _soonest(self, ready: Ready, teams: Sequence[Team]) -> Iterator[Seat]:
        """Busy or not: those that hold its inputs, and the best of each team otherwise."""
        yield from self._holders(ready, teams)
        for team in teams:
            priced = team.price(ready.work.task)
            assert not isinstance(priced, InputError)
            run_s = priced[0].total_s
            yield min(self._load(team), key=lambda each: each[0] + each[1] * run_s)[2]

    def _load(self, team: Team) -> list[tuple[float, float, Seat]]:
        """The wait and the slowdown of each seat that has memory."""
        if team not in self._loads:
            self._loads[team] = [
                (self._wait_s(seat), self._slowdown.get(name, 1.0), seat)
                for name, seat in team.seats.items()
                if seat.full_until_s < self._now_s
            ]
        return self._loads[team]

    def _drain_s(self, kind: Kind, queue: Queue) -> float:
        """Until the devices of a kind have done what they have, and what is ready for them."""
        loads = [x for team in self._active if team.device.kind == kind for x in self._load(team)]
        rate = sum(1 / slowdown for _, slowdown, _ in loads)
        work_s = queue.total_s + sum(wait_s / slowdown for wait_s, slowdown, _ in loads)
        return work_s / rate if rate else math.inf

    def _wait_s(self, seat: Seat) -> float:
        return seat.wait_s(self._now_s) + self._others_s.get(seat.device.name, 0.0)

    def _why_not(self, ready: Ready, seat: Seat) -> object:
        task = ready.work.task
        if task.only not in (None, seat.device.kind):
            return f"device={task.only!r} was asked for"
        if seat.full_until_s >= self._now_s:
            return "it ran out of memory"
        if seat.why_idle:
            return seat.why_idle
        offer = self._offer(ready, seat)
        return offer.estimate if offer else str(seat.team.price(task))

    def _offer(self, ready: Ready, seat: Seat, may_stay: bool = True) -> Offer | None:
        device, residency, work = seat.device, seat.residency, ready.work
        capacity_bytes, network = residency.cache.capacity_bytes, device.remote_bytes_per_s
        local, from_peers, local_bytes, fetch_s = [], [], 0, 0.0
        for need in ready.needs:
            nbytes = need.window.nbytes
            holders = [self._seats[part.holder] for part in need.parts if part.holder]
            if network and (holders or residency.holds(need)):
                fetch_s -= nbytes / network  # the demand has it come from the owner
            if residency.holds(need):
                local.append(need)
                local_bytes += nbytes
                continue
            for holder, part in zip(holders, (each for each in need.parts if each.holder)):
                on_gpu = part in holder.residency.cache.entries
                is_direct = on_gpu and len(need.parts) == 1 and nbytes <= capacity_bytes
                if is_direct and links.are_peers(holder.device, device):
                    local.append(need)
                    from_peers.append(need.position)
                    fetch_s += links.peer_s(nbytes, holder.device, device)
                else:
                    share = nbytes // len(need.parts)
                    fetch_s += links.to_host_s(share, holder.device, on_gpu, device)
        stays = may_stay and ready.may_stay and work.tile.nbytes <= capacity_bytes
        if network and ready.may_stay:
            fetch_s -= work.tile.nbytes / network
        priced = seat.team.price(work.task, device.name, tuple(local), stays)
        if isinstance(priced, InputError):
            return self._offer(ready, seat, may_stay=False) if stays else None
        demand, arrays = priced
        fetch_s = max(fetch_s, demand.compute_s - demand.total_s)
        run_s = (demand.total_s + fetch_s) * self._slowdown.get(device.name, 1.0)
        wait_s = self._wait_s(seat)
        estimate = Estimate(
            demand, wait_s, run_s, self._now_s + max(wait_s, device.dispatch_s) + run_s
        )
        return Offer(ready, seat, estimate, arrays, fetch_s, local_bytes, tuple(from_peers), stays)


def _takes_from_cores(offer: Offer) -> bool:
    """Whether feeding this GPU would take the cores longer than the work itself."""
    return offer.seat.device.kind == "gpu" and offer.estimate.demand.transfer_s > offer.ready.best_s


def _hinders(offer: Offer) -> bool:
    """The devices of one process share its cores, and for short steps its interpreter."""
    demand = offer.estimate.demand
    is_short = demand.pieces > 1 and demand.total_s < PYTHON_S * demand.pieces
    return not offer.seat.device.dispatch_s and (is_short or _takes_from_cores(offer))

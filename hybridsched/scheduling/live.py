"""Routes a job while it runs: events in, assignments out. Runs and simulations share it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from hybridsched.cost.operation import Graph, Task
from hybridsched.cost.profile import Device, Kind
from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.model.units import MIB
from hybridsched.scheduling.choice import Choice, Offer
from hybridsched.scheduling.progress import Awaited, Part, Progress, Tile, Work, is_large
from hybridsched.scheduling.queues import Queue, Ready
from hybridsched.scheduling.residency import Kept, Release, Residency, Uses
from hybridsched.scheduling.router import Route, Snapshot
from hybridsched.scheduling.seats import Seat, Team

_LEAST_SHARED_BYTES = MIB  # a smaller budget goes to the tasks whole
_FULL_S = 5.0  # a GPU that ran out of memory is passed over for this long
_CRITICAL = 0.5  # of the time that the remaining work would take if it were shared evenly


@dataclass(eq=False, slots=True)
class Assignment:
    handle: int
    """Also that of the part that it makes."""
    work: Work
    route: Route
    fetch_s: float
    """The share of the predicted time that goes to fetching from other devices."""
    copies: dict[int, int]
    """The handles under which inputs are on the GPU, or are to be put there, by position."""
    is_held: bool
    """Whether the result waits with the device, and not with the job's owner."""
    releases: tuple[Release, ...]
    pinned: list[Kept]

    @property
    def modelled_s(self) -> float:
        return self.route.demand.total_s + self.fetch_s


class Router:
    """Raises at once if some task fits no device. Times count from the start of the job."""

    def __init__(self, graph: Graph, snapshot: Snapshot) -> None:
        self.graph, self._snapshot = graph, snapshot
        self.progress = Progress(graph)
        self.uses = Uses(graph, self.progress)
        self.store_bytes = store_bytes(graph, snapshot)
        self.seats: dict[str, Seat] = {}
        self.in_flight: dict[int, Assignment] = {}
        self._teams: dict[object, Team] = {}
        self._handles = itertools.count()
        self._queues: dict[Kind, Queue] = {}
        self._left_s = 0.0
        for device in sorted(snapshot.devices, key=lambda x: snapshot.backlog_s.get(x.name, 0.0)):
            self._seat(device, snapshot.idle.get(device.name))
        self._best_s = [self._quickest(task)[0] for task in graph.tasks]
        self._tails_s: dict[Awaited, float] = {}
        for number in reversed(range(len(graph.tasks))):
            chain_s = self._best_s[number] + self._tail_s(self.progress.tile_of[number])
            for each in self.progress.awaited[number]:
                self._tails_s[each] = max(self._tails_s.get(each, 0.0), chain_s)
        self._survey()

    @property
    def is_done(self) -> bool:
        return self.progress.is_done

    @property
    def share_done(self) -> float:
        running = (x.work for x in self.in_flight.copy().values() if not x.work.parts)
        left_s = self._left_s + sum(self._best_s[work.number] for work in running)
        return min(max(round(1 - left_s / sum(self._best_s), 12), 0.0), 1.0)  # 0 until a task ends

    def is_saved(self, number: int) -> bool:
        """Whether the owner is to save this task's result. Sums of parts never are."""
        if number >= len(self._best_s):
            return False
        allowed_bytes = self._snapshot.saved_bytes_per_s * self._best_s[number]
        return self.progress.tile_of[number].nbytes < allowed_bytes

    def restore(self, numbers: Iterable[int]) -> list[Part]:
        """Skip the tasks of an earlier run. Gives the parts that the owner must fill in."""
        parts = self.progress.restore(numbers, self._handles)
        self._survey()
        return parts

    def join(self, device: Device, why_idle: str | None = None) -> None:
        is_new = not any(x.device.kind == device.kind for x in self.seats.values())
        self._seat(device, why_idle)
        if is_new:  # the ready tasks were sorted without its kind
            self._survey()

    def _seat(self, device: Device, why_idle: str | None) -> None:
        memory_bytes, kept_bytes = device.memory_bytes, 0
        if device.kind == "gpu":
            kept_bytes = _share(self.uses.keepable_bytes, memory_bytes)
        else:
            memory_bytes = min(memory_bytes, self._snapshot.host_bytes - self.store_bytes)
        device = replace(device, memory_bytes=memory_bytes - kept_bytes)
        key = replace(device, name="", host=""), why_idle is None
        team = self._teams.get(key) or self._teams.setdefault(key, Team(device))
        seat = Seat(device, team, Residency(kept_bytes, self.uses, self._handles), why_idle)
        self.seats[device.name] = team.seats[device.name] = seat
        seat.reopen()

    def leave(
        self, name: str, readers: Iterable[Assignment] = (), now_s: float = 0.0
    ) -> list[Assignment]:
        """Gives its tasks and its `readers`, which run again, as do those that made its results."""
        own = [self.in_flight[handle] for handle in self.seats[name].running]
        lost = list(dict.fromkeys([*own, *readers]))
        for each in lost:
            self._abandon(each, now_s)
        seat = self.seats.pop(name)
        del seat.team.seats[name]
        seat.reopen()
        self._teams = {key: team for key, team in self._teams.items() if team.seats}
        self._survey(name)
        return lost

    def assign(
        self,
        now_s: float,
        others_s: Mapping[str, float],
        slowdown: Mapping[str, float],
        taken: Mapping[str, int] | None = None,
    ) -> Iterator[Assignment]:
        """All that should start now. Other jobs have `others_s` in flight, in `taken` slots."""
        choice = Choice(self._teams.values(), self.seats, now_s, others_s, slowdown, taken or {})
        while offer := self._next(choice):
            yield self._commit(offer, choice)  # it can start while the next is sought
        is_waiting = not self.seats or any(x.full_until_s >= now_s for x in self.seats.values())
        if not (self.in_flight or self.is_done or is_waiting or taken):
            raise MemoryLimitError("no device can take a task within its budget")

    def finish(self, assignment: Assignment, now_s: float) -> None:
        """Afterwards `progress.spent` and `spent_targets` name what the owner may drop."""
        seat, progress = self._retire(assignment, now_s), self.progress
        for release in assignment.releases:
            seat.residency.releases.pop(release, None)
        holder, host = (seat.device.name, seat.device.host) if assignment.is_held else (None, "")
        progress.spent, progress.spent_targets = [], []
        ready = progress.finish(assignment.work, assignment.handle, holder, host)
        if assignment.route.stays:  # its room was booked under a stand-in
            cache = seat.residency.cache
            entry = cache.remove(assignment.pinned[-1])
            cache.add(assignment.work.tile.parts[-1], entry)
        for part in progress.spent:
            if keeper := self.seats.get(part.holder or ""):
                keeper.residency.drop(part, part.handle)
        self._enqueue(ready)

    def fail(self, assignment: Assignment, now_s: float, lost: str | None = None) -> None:
        """The task is to run again, and so are those whose results the `lost` device held."""
        self._abandon(assignment, now_s)
        if keeper := self.seats.get(lost or ""):
            for part in self.progress.held_by(keeper.device.name):
                keeper.residency.drop(part, part.handle)
        self._survey(lost)

    def pass_over(self, assignment: Assignment, now_s: float) -> bool:
        """Its GPU is out of memory. False, and nothing changes, if no other device can step in."""
        task, full = assignment.work.task, self.seats[assignment.route.device.name]
        others = (x for x in self.seats.values() if x is not full and x.full_until_s < now_s)
        able = (x for x in others if task.only in (None, x.device.kind))
        if all(isinstance(seat.team.price(task), InputError) for seat in able):
            return False
        full.full_until_s = now_s + _FULL_S
        self.fail(assignment, now_s)
        return True

    def _abandon(self, assignment: Assignment, now_s: float) -> None:
        seat = self._retire(assignment, now_s)
        if assignment.route.stays:
            seat.residency.drop(assignment.pinned[-1], assignment.handle)
        self.progress.abandon(assignment.work)

    def _retire(self, assignment: Assignment, now_s: float) -> Seat:
        seat = self.seats[assignment.route.device.name]
        del self.in_flight[assignment.handle], seat.running[assignment.handle]
        seat.free_s = now_s + sum(seat.running.values())
        seat.residency.unpin(assignment.pinned)
        seat.reopen()
        return seat

    def _survey(self, lost: str | None = None) -> None:
        ready = self.progress.survey(lost)
        numbers = [*self.progress.unstarted(), *(x.number for x in ready if not x.parts)]
        self.uses.restart(numbers)
        self._left_s = sum(self._best_s[number] for number in numbers)
        self._queues = {"gpu": Queue(), "cpu": Queue()}
        self._enqueue(reversed(ready))

    def _enqueue(self, works: Iterable[Work]) -> None:
        for work in works:
            needs = self.uses.needs(work)
            best_s, kind = self._quickest(work.task) if self._teams else (0.0, "cpu")
            holder = self.seats.get(work.parts[0].holder or "") if work.parts else None
            tail_s = self._tail_s(work.tile)
            may_stay = self.uses.may_stay(work) and not self.is_saved(work.number)
            ready = Ready(work, needs, may_stay, best_s, tail_s)
            self._queues[holder.device.kind if holder else kind].add(ready)

    def _tail_s(self, tile: Tile) -> float:
        """The longest chain of tasks that waits for it."""
        return self._tails_s.get(tile.target) or self._tails_s.get(tile, 0.0)

    def _quickest(self, task: Task) -> tuple[float, Kind]:
        """Among the teams that are not idle, if any of those can do it."""
        times, refusals = [], {}
        for team in self._teams.values():
            seat = next(iter(team.seats.values()))
            priced = team.price(task)
            is_barred = task.only not in (None, team.device.kind)
            if not isinstance(priced, InputError):
                times.append((is_barred, bool(seat.why_idle), priced[0].total_s, team.device.kind))
            elif is_barred not in refusals or isinstance(priced, MemoryLimitError):
                refusals[is_barred] = priced  # preferably one that a larger budget would lift
        if not times or (min(times)[0] and False in refusals):
            raise refusals[min(refusals)]
        return min(times)[2:]

    def _next(self, choice: Choice) -> Offer | None:
        for kind, queue in self._queues.items():
            if queue and choice.has_room():
                share_s = self._left_s / max(choice.count(kind), 1)
                if offer := choice.best(kind, queue, *queue.front(_CRITICAL * share_s)):
                    queue.remove(offer.ready)
                    return offer
        return None

    def _commit(self, offer: Offer, choice: Choice) -> Assignment:
        ready, seat, handle = offer.ready, offer.seat, next(self._handles)
        work, residency, uses = ready.work, seat.residency, self.uses
        self.progress.start(work)
        uses.start(work)
        self._left_s -= 0.0 if work.parts else self._best_s[work.number]
        pinned, copies = residency.pin(ready.needs), {}
        booked = Part(handle, work.tile, work.covers, seat.device.name, seat.device.host)
        nbytes = work.tile.nbytes
        stays = offer.stays and residency.admit(booked, nbytes, uses.next_use(booked), handle)
        for need in ready.needs if residency.cache.capacity_bytes else ():
            window = need.window
            use = -1.0 if need.position in offer.from_peers else uses.next_use(window)
            if use < math.inf and not residency.holds(need):
                pinned += [window] if residency.admit(window, window.nbytes, use) else []
            if entry := residency.cache.entries.get(window):
                copies[need.position] = entry.handle
        route = choice.route(offer, stays, self._snapshot.absent)
        is_result = work.is_whole and work.tile.target in self.progress.results
        goes_home = is_result or not is_large(nbytes) or self.is_saved(work.number)
        is_held = stays or (bool(seat.device.host) and not goes_home)
        releases, pinned = tuple(residency.releases), pinned + [booked] * stays
        assignment = Assignment(
            handle, work, route, offer.fetch_s, copies, is_held, releases, pinned
        )
        self.in_flight[handle], seat.running[handle] = assignment, route.predicted_s
        choice.book(seat, route)
        return assignment


def store_bytes(graph: Graph, snapshot: Snapshot) -> int:
    """What may wait between tasks in the memory of a process; the rest waits on disk."""
    return _share(graph.host_bytes, snapshot.host_bytes)


def _share(wanted_bytes: int, budget_bytes: int) -> int:
    """Of a budget, for what waits between tasks."""
    return min(wanted_bytes, budget_bytes // 2) if budget_bytes >= _LEAST_SHARED_BYTES else 0

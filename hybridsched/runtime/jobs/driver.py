"""The owner's side of a running job: turns the router's decisions into tickets."""

import itertools
import math
import time
import uuid
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import Array
from hybridsched.cost.profile import Device
from hybridsched.errors import ClusterError, MemoryLimitError
from hybridsched.model.bounds import Bounds, bounds_of, extents, overlap, region_from, within
from hybridsched.model.routine import Region, part_of
from hybridsched.runtime.jobs.journal import Journal
from hybridsched.runtime.jobs.tickets import Held, Input, Outcome, Patchwork, Source, Ticket
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.shared import forbid_reuse
from hybridsched.runtime.spill import HostStore
from hybridsched.runtime.timeline import Event, Timeline
from hybridsched.scheduling.feedback import Ledger
from hybridsched.scheduling.live import Assignment, Router
from hybridsched.scheduling.progress import Part, Tile
from hybridsched.scheduling.router import Route, Schedule

_MOST_FAILURES = 4  # of one task, so that one that kills its worker does not kill them all
_MOST_EVENTS = 200_000
_SAMPLED_TILES = 4  # the first tiles of an array tell when it is needed next


class Crew(Protocol):
    """The devices of a job, and the way to them."""

    store: HostStore

    def operand(self, array: int, region: Region | None, device: Device) -> Input: ...

    def source(self, array: Array, region: Region | None, device: Device) -> Source:
        """For an array of the owner's."""

    def destination(self, array: Array, region: Region | None, device: Device) -> Source | None:
        """None if the device cannot write to it."""

    def address(self, device: str) -> str: ...

    def send(self, ticket: Ticket, name: str) -> None: ...


@dataclass
class Record:
    """What happened: the routes as they were taken, and each task's time."""

    schedule: Schedule | None
    task_s: dict[int, float] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=lambda: Timeline(()))
    running: frozenset[int] = frozenset()
    restored: frozenset[int] = frozenset()
    """The tasks that an earlier run saved."""


@dataclass(eq=False, kw_only=True)
class _Hold:
    taken: dict[Hashable, list[Tile]] = field(default_factory=dict)
    """What it has pinned in the store, with the tiles whose next use decides when that leaves."""
    arrays: list[Array] = field(default_factory=list)
    """Whatever happens to the store, these must outlive the task."""


@dataclass(eq=False)
class _Sent(_Hold):
    assignment: Assignment
    room: Array | None = None
    """Where its result belongs, unless it is held."""
    holders: set[str] = field(default_factory=set)
    """The devices that it reads from."""
    ticket: Ticket | None = None


class Driver:
    """Not thread-safe. `results` are filled in. With `may_use_cores`, a full GPU's worker may."""

    def __init__(
        self,
        schedule: Schedule,
        results: Mapping[int, Array],
        crew: Crew,
        ledger: Ledger,
        may_use_cores: bool,
        journal: Journal | None = None,
    ) -> None:
        self._schedule, self._results, self._crew = schedule, results, crew
        self._ledger, self._may_use_cores = ledger, may_use_cores
        self.router = Router(schedule.graph, schedule.snapshot)
        self.token = f"0{uuid.uuid4().hex[:12]}"  # Dask ends a task's name at a digit
        self._start_s, self._wall_start_s = time.monotonic(), time.time()
        self._sent: dict[int, _Sent] = {}
        self._failures = Counter[int]()
        self._left: dict[int, dict[str, str]] = {}
        self._routes: dict[int, Route] = {}
        self._task_s: dict[int, float] = {}
        self._events: list[Event] = []
        self.suspects: set[int] = set()
        """The tasks that are at their last attempt."""
        self.spare_attempts = 0
        self._journal = journal
        self.restored = frozenset(journal.finished(schedule.graph) if journal else ())
        if journal and self.restored:
            self._restore(journal)

    def advance(self) -> float:
        """The predicted time of the tasks that it has sent."""
        ledger, now_s, sent_s = self._ledger, time.monotonic(), 0.0
        others_s, slowdown = ledger.backlog_s(without=self), ledger.slowdown(now_s)
        taken = ledger.slots_taken(without=self)
        for assignment in self.router.assign(now_s - self._start_s, others_s, slowdown, taken):
            sent = self._sent[assignment.handle] = _Sent(assignment)
            route = assignment.route
            ledger.add(self, assignment.handle, route.device.name, route.predicted_s)
            sent.ticket = self._ticket(sent)
            self._crew.send(sent.ticket, assignment.work.task.name)
            sent_s += route.predicted_s
        return sent_s

    def hear(self, handle: int, outcome: Outcome) -> None:
        sent, router = self._sent[handle], self.router
        assignment, now_s = sent.assignment, time.monotonic() - self._start_s
        if outcome.problem is None:
            self._finish(sent, outcome, now_s)
        elif outcome.problem != "full":
            self._count_failure(assignment, outcome.message)
            router.fail(assignment, now_s, lost=outcome.culprit or None)
        elif not router.pass_over(assignment, now_s):
            if not self._may_use_cores:
                raise MemoryLimitError(outcome.message)
            assert sent.ticket is not None
            self._crew.send(replace(sent.ticket, on_cores=True), assignment.work.task.name)
            return
        self._forget(sent, has_failed=outcome.problem is not None)

    def leave(self, device: str) -> list[int]:
        """The handles of the tasks that it had, and of those that may be waiting for it."""
        readers = [x.assignment for x in self._sent.values() if device in x.holders]
        lost = self.router.leave(device, readers, time.monotonic() - self._start_s)
        for assignment in lost:
            if assignment.route.device.name == device:
                reasons = self._left.setdefault(assignment.work.number, {})
                reasons[device] = "it left the cluster before the task ended"
                self._count_failure(assignment, f"its worker left each time, last {device}")
            forbid_reuse((sent := self._sent[assignment.handle]).arrays)
            self._forget(sent, has_failed=True)
        return [assignment.handle for assignment in lost]

    def close(self) -> None:
        self._ledger.remove(self)
        forbid_reuse(array for sent in self._sent.values() for array in sent.arrays)
        self._sent.clear()
        self._results = {}
        self._crew.store.clear()

    def record(self) -> Record:
        running = {x.assignment.work.number: x.assignment.route for x in self._sent.values()}
        taken = self._routes | running
        routes = tuple(taken.get(i, route) for i, route in enumerate(self._schedule.routes))
        schedule, timeline = replace(self._schedule, routes=routes), Timeline(tuple(self._events))
        return Record(schedule, dict(self._task_s), timeline, frozenset(running), self.restored)

    def _restore(self, journal: Journal) -> None:
        store, team = self._crew.store, this_machine().cpu.team
        for part in self.router.restore(sorted(self.restored)):
            tile, hold, first = part.tile, _Hold(), journal.load(part.covers[0])
            if part.is_whole or tile.is_summed_at_home:
                room = part_of(self._home(hold, tile.target), region_from(tile.bounds))
            else:
                room = store.new(part.handle, first.shape, first.dtype, -1.0)
                hold.taken[part.handle] = []
            with np.errstate(all="ignore"):
                for count, number in enumerate(part.covers):
                    host_memory.copy(room, journal.load(number), team, count > 0)
            self._let_go(hold)

    def _save(self, journal: Journal, number: int, value: Array | None) -> None:
        router, progress = self.router, self.router.progress
        if value is not None and router.is_saved(number):
            journal.save(number, value)
        for target in progress.spent_targets:
            if all(map(router.is_saved, progress.readers[target])):
                journal.discard(x for tile in progress.tiles[target].values() for x in tile.tasks)

    def _finish(self, sent: _Sent, outcome: Outcome, now_s: float) -> None:
        assignment, store = sent.assignment, self._crew.store
        work, route = assignment.work, assignment.route
        if outcome.value is not None:
            assert sent.room is not None
            adds = work.tile.is_summed_at_home and bool(work.tile.parts)
            with np.errstate(all="ignore"):
                host_memory.copy(sent.room, outcome.value, this_machine().cpu.team, adds)
        self.router.finish(assignment, now_s)
        progress, name = self.router.progress, route.device.name
        self.suspects.difference_update(work.covers)
        if self._journal:
            value = sent.room if outcome.value is None else outcome.value
            self._save(self._journal, work.number, value)
        for part in progress.spent:
            if part.holder is None:
                store.drop(part.handle)
        for target in progress.spent_targets:
            store.drop(("array", target))
        if outcome.busy_s is not None:
            self._ledger.observe(name, assignment.modelled_s, outcome.busy_s, time.monotonic())
        if reasons := self._left.get(work.number):
            route = replace(route, rejected={**route.rejected, **reasons})
        if not work.parts:
            self._routes[work.number], self._task_s[work.number] = route, outcome.seconds
        if len(self._events) < _MOST_EVENTS:
            label, origin_s = f"{work.task.name} {work.number}", self._wall_start_s
            self._events += [
                Event(name, lane, label, start_s - origin_s, end_s - origin_s, nbytes)
                for lane, start_s, end_s, nbytes in outcome.spans
            ]

    def _forget(self, sent: _Sent, has_failed: bool) -> None:
        del self._sent[handle := sent.assignment.handle]
        self._ledger.remove(self, handle)
        self._let_go(sent)
        if has_failed:
            self._crew.store.drop(handle)

    def _let_go(self, hold: _Hold) -> None:
        next_use = self.router.uses.next_use_of_tile
        for key, tiles in hold.taken.items():
            self._crew.store.leave(key, min(map(next_use, tiles)) if tiles else None)

    def _count_failure(self, assignment: Assignment, why: str) -> None:
        number = assignment.work.covers[0]
        self._failures[number] += 1
        if self._failures[number] >= _MOST_FAILURES:
            self.suspects.add(number)
        if self._failures[number] > _MOST_FAILURES + self.spare_attempts:
            raise ClusterError(f"task {number} failed {self._failures[number]} times: {why}")

    def _ticket(self, sent: _Sent) -> Ticket:
        assignment, crew, router = sent.assignment, self._crew, self.router
        work, device = assignment.work, assignment.route.device
        tiles, task = router.progress.tiles, work.task
        inputs: list[Input] = [self._part(sent, part, work.tile.bounds) for part in work.parts]
        for array, region in zip(task.sources, task.regions):
            is_made = array in tiles
            inputs.append(
                self._made(sent, array, region) if is_made else crew.operand(array, region, device)
            )
        destination = None
        if not assignment.is_held:
            whole, region = self._room(sent)
            sent.room = part_of(whole, region)
            if not work.tile.is_summed_at_home:
                destination = crew.destination(whole, region, device)
        return Ticket(
            job=self.token,
            handle=assignment.handle,
            device=device.name,
            kind=device.kind,
            memory_bytes=device.memory_bytes,
            operation=task.operation,
            inputs=tuple(inputs),
            copies=assignment.copies,
            pinned=tuple([i for i, each in enumerate(assignment.route.arrays) if each.pinned]),
            destination=destination,
            tile=work.tile.tasks[0],
            stays=assignment.route.stays,
            is_held=assignment.is_held,
            releases=assignment.releases,
            store_bytes=router.store_bytes,
        )

    def _room(self, sent: _Sent) -> tuple[Array, Region | None]:
        work = sent.assignment.work
        tile, operation = work.tile, work.task.operation
        if work.is_whole or tile.is_summed_at_home:
            return self._home(sent, tile.target), region_from(tile.bounds)
        handle = sent.assignment.handle
        sent.arrays.append(self._crew.store.new(handle, operation.shape, operation.dtype, -1.0))
        sent.taken[handle] = []
        return sent.arrays[-1], None

    def _home(self, sent: _Hold, target: int) -> Array:
        """The owner's array for all the tiles of a target that no device holds."""
        store, key, router = self._crew.store, ("array", target), self.router
        if target in self._results:
            sent.arrays.append(self._results[target])
            return sent.arrays[-1]
        tiles = list(itertools.islice(router.progress.tiles[target].values(), _SAMPLED_TILES))
        if key in store:
            array = store.take(key)
        else:
            dtype = router.graph.tasks[tiles[0].tasks[0]].operation.dtype
            use = min(map(router.uses.next_use_of_tile, tiles), default=math.inf)
            array = store.new(key, router.graph.shapes[target], dtype, use)
        if key in sent.taken:
            store.leave(key)
        sent.taken[key] = tiles
        sent.arrays.append(array)
        return array

    def _made(self, sent: _Sent, target: int, region: Region | None) -> Input:
        graph, device = self.router.graph, sent.assignment.route.device
        bounds = bounds_of(region, graph.shapes[target])
        parts = [tile.parts[0] for tile in self.router.progress.tiles_under(target, bounds)]
        if all(part.holder is None for part in parts):
            return self._crew.source(self._home(sent, target), region, device)
        if len(parts) == 1:
            return self._part(sent, parts[0], bounds)
        patches = []
        for part in parts:
            common = overlap(part.tile.bounds, bounds)
            assert common is not None
            patches.append((within(common, bounds), self._part(sent, part, common)))
        dtype = graph.tasks[parts[0].covers[0]].operation.dtype
        return Patchwork(extents(bounds), dtype, tuple(patches))

    def _part(self, sent: _Sent, part: Part, bounds: Bounds) -> Source:
        crew, device = self._crew, sent.assignment.route.device
        if part.holder is not None:
            sent.holders.add(part.holder)
            held = Held(part.holder, crew.address(part.holder), part.handle)
            return Source(
                held, None if bounds == part.tile.bounds else within(bounds, part.tile.bounds)
            )
        if part.is_whole:
            return crew.source(self._home(sent, part.tile.target), region_from(bounds), device)
        sent.arrays.append(crew.store.take(part.handle))
        sent.taken[part.handle] = []
        return crew.source(sent.arrays[-1], None, device)

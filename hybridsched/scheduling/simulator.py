"""Plays a job through the real router, with devices that take the time predicted for them."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hybridsched.cost.operation import Graph
from hybridsched.model.spans import Span
from hybridsched.scheduling.feedback import Ledger
from hybridsched.scheduling.live import Assignment, Router
from hybridsched.scheduling.router import Route, Schedule, Snapshot

Pace = Callable[[str, float], float]
"""How much longer than predicted a device takes, by its name and the time."""


class Played(NamedTuple):
    device: str
    name: str
    spans: tuple[Span, ...]


@dataclass
class _Lanes:
    """When each part of a device is next free, and the workspace of its last task."""

    compute_s: float
    inward_s: float = 0.0
    end_s: float = 0.0
    workspace_bytes: int = 0
    peak_bytes: int = 0


@dataclass
class Simulation:
    """A GPU copies for one task while it computes another, if both workspaces fit.

    Tasks pass one scheduler in turn, and what comes from the job's owner shares its network link.
    """

    graph: Graph
    snapshot: Snapshot
    pace: Pace | None = None
    played: list[Played] = field(default_factory=list)

    def run(self) -> Schedule:
        snapshot, ledger = self.snapshot, Ledger()
        self._router = router = Router(self.graph, snapshot)
        self._lanes = {name: _Lanes(snapshot.backlog_s.get(name, 0.0)) for name in router.seats}
        self._scheduler_s = self._network_s = now_s = 0.0
        self._held_bytes = self._host_peak_bytes = 0
        routes: dict[int, Route] = {}
        ends: list[tuple[float, int, float]] = []
        while not router.is_done:
            others_s = {x: s - now_s for x, s in snapshot.backlog_s.items() if s > now_s}
            slowdown = ledger.slowdown(now_s) if self.pace else snapshot.slowdown
            for each in router.assign(now_s, others_s, slowdown):
                end_s, busy_s = self._play(each, now_s)
                heapq.heappush(ends, (end_s, each.handle, busy_s))
                routes[each.work.number] = replace(each.route, finish_s=end_s)
            now_s, handle, busy_s = heapq.heappop(ends)
            done = router.in_flight[handle]
            if self.pace:
                ledger.observe(done.route.device.name, done.modelled_s, busy_s, now_s)
            router.finish(done, now_s)
            self._held_bytes -= sum(x.tile.nbytes for x in router.progress.spent if not x.holder)
        peak_bytes = max(self._host_peak_bytes, *(x.peak_bytes for x in self._lanes.values()))
        in_order = tuple(routes[number] for number in range(len(self.graph.tasks)))
        return Schedule(self.graph, snapshot, in_order, now_s, peak_bytes)

    def _play(self, assignment: Assignment, now_s: float) -> tuple[float, float]:
        """When the owner hears of its end, and for how long it kept the device."""
        device, demand = assignment.route.device, assignment.route.demand
        lanes = self._lanes[device.name]
        pace = self.snapshot.slowdown.get(device.name, 1.0)
        pace = self.pace(device.name, now_s) if self.pace else pace
        self._scheduler_s = max(self._scheduler_s, now_s) + self.snapshot.scheduler_s
        start_s = self._scheduler_s + device.dispatch_s
        total_s, compute_s = assignment.modelled_s * pace, demand.compute_s * pace
        if rate := device.remote_bytes_per_s:
            sent_s = max(demand.bytes_in / rate + min(assignment.fetch_s, 0.0), 0.0)
            start_s = max(start_s, self._network_s)
            self._network_s = max(self._network_s, self._scheduler_s) + sent_s
        together = lanes.workspace_bytes + demand.workspace_bytes
        overlaps = device.kind == "gpu" and together <= device.memory_bytes
        start_s = max(start_s, lanes.inward_s if overlaps else max(lanes.end_s, lanes.compute_s))
        copies_s = max(demand.transfer_s + assignment.fetch_s, 0.0) * pace
        moved = demand.bytes_in + demand.bytes_out
        inward = demand.bytes_in / moved if moved else 1.0
        unhidden_s = max(total_s - compute_s, 0.0)
        computing_s = max(start_s + unhidden_s * inward, lanes.compute_s)
        end_s = computing_s + compute_s + unhidden_s * (1 - inward)
        spans = (
            Span("copy in", start_s, start_s + copies_s * inward, demand.bytes_in),
            Span("compute", computing_s, computing_s + compute_s),
            Span("copy out", end_s - copies_s * (1 - inward), end_s, demand.bytes_out),
        )
        self.played.append(Played(device.name, assignment.work.task.name, spans))
        self._note_memory(assignment, together if overlaps and start_s < lanes.end_s else 0)
        busy_s = end_s - max(start_s, lanes.end_s)
        lanes.inward_s, lanes.compute_s = spans[0].end_s, spans[1].end_s
        lanes.end_s, lanes.workspace_bytes = max(end_s, lanes.end_s), demand.workspace_bytes
        return end_s + device.dispatch_s, max(busy_s, 0.0)

    def _note_memory(self, assignment: Assignment, together_bytes: int) -> None:
        router, work, route = self._router, assignment.work, assignment.route
        is_result = work.is_whole and work.tile.target in router.progress.results
        if not (assignment.is_held or is_result or work.tile.is_summed_at_home):
            self._held_bytes += work.tile.nbytes
        host_bytes = min(self._held_bytes, router.store_bytes)
        workspace_bytes = max(route.demand.workspace_bytes, together_bytes)
        if route.device.kind == "cpu":
            host_bytes += workspace_bytes
        else:
            lanes, kept = self._lanes[route.device.name], router.seats[route.device.name].residency
            lanes.peak_bytes = max(lanes.peak_bytes, kept.cache.used_bytes + workspace_bytes)
        self._host_peak_bytes = max(self._host_peak_bytes, host_bytes)


def simulate(graph: Graph, snapshot: Snapshot) -> Schedule:
    return Simulation(graph, snapshot).run()

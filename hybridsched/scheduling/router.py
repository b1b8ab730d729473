"""Routes and their reasons, and the route of work that is one task."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hybridsched.cost.operation import Demand, Graph, Operand
from hybridsched.cost.profile import Device
from hybridsched.errors import DeviceError, InputError, MemoryLimitError
from hybridsched.model.units import format_seconds


@dataclass(frozen=True)
class Snapshot:
    devices: tuple[Device, ...]
    backlog_s: Mapping[str, float] = field(default_factory=dict)
    slowdown: Mapping[str, float] = field(default_factory=dict)
    """Observed over predicted time."""
    absent: Mapping[str, str] = field(default_factory=dict)
    """Why other devices are not considered."""
    idle: Mapping[str, str] = field(default_factory=dict)
    """The devices that get only what no other can do, each with the reason."""
    host_bytes: int = sys.maxsize
    """For the CPU's tasks and the arrays that wait between tasks, together."""
    scheduler_s: float = 0.0
    """What each task costs the one scheduler that all devices share."""
    saved_bytes_per_s: float = 0.0
    """A result of at most this much for each second of its task goes to the owner, to be saved."""


@dataclass(frozen=True, slots=True)
class Route:
    device: Device
    demand: Demand
    predicted_s: float
    finish_s: float
    """From the start of the job."""
    rejected: Mapping[str, str]
    """Why each other device lost."""
    arrays: tuple[Operand, ...]
    """The task's, as they will lie when it starts."""
    stays: bool = False
    """Whether the result waits on its GPU for the task that reads it."""


@dataclass(frozen=True)
class Schedule:
    """With several tasks, the routes are a forecast: the job is routed again as it runs."""

    graph: Graph
    snapshot: Snapshot
    routes: tuple[Route, ...]
    predicted_s: float
    peak_bytes: int

    @property
    def multiply_adds(self) -> int:
        return sum(route.demand.multiply_adds for route in self.routes)

    @property
    def devices(self) -> frozenset[str]:
        return frozenset(route.device.name for route in self.routes)


class Estimate(NamedTuple):
    """A task on one device, with times from the start of the job."""

    demand: Demand
    wait_s: float
    run_s: float
    finish_s: float

    def __str__(self) -> str:
        demand = self.demand
        parts = {"wait": self.wait_s, "copies": demand.transfer_s, "compute": demand.compute_s}
        detail = ", ".join(f"{name} {format_seconds(s)}" for name, s in parts.items() if s > 1e-9)
        return f"would finish at {format_seconds(self.finish_s)} ({detail})"


class Reasons(Mapping[str, str]):
    """Put into words only when read, since most never are."""

    __slots__ = ("_reasons",)

    def __init__(self, reasons: Mapping[str, object]) -> None:
        self._reasons = reasons

    def __getitem__(self, device: str) -> str:
        return str(self._reasons[device])

    def __iter__(self) -> Iterator[str]:
        return iter(self._reasons)

    def __len__(self) -> int:
        return len(self._reasons)


def route(graph: Graph, snapshot: Snapshot) -> Schedule:
    """Send a graph's only task to the device, not idle, where it will finish first."""
    (task,), idle = graph.tasks, snapshot.idle
    estimates, refusals = dict[str, Estimate](), dict[str, InputError]()
    for device in snapshot.devices:
        try:
            demand = task.operation.demand(device, task.arrays)
        except (DeviceError, MemoryLimitError) as error:
            refusals[device.name] = error
            continue
        wait_s = max(snapshot.backlog_s.get(device.name, 0.0) - device.dispatch_s, 0.0)
        run_s = demand.total_s * snapshot.slowdown.get(device.name, 1.0)
        estimates[device.name] = Estimate(demand, wait_s, run_s, device.dispatch_s + wait_s + run_s)
    allowed = [x for x in snapshot.devices if x.name in estimates and x.name not in idle]
    if not allowed:
        raise next(error for name, error in refusals.items() if name not in idle)
    device = min(allowed, key=lambda each: estimates[each.name].finish_s)
    best = estimates.pop(device.name)
    rejected: dict[str, object] = {**snapshot.absent, **{x: str(y) for x, y in refusals.items()}}
    for name, each in estimates.items():
        rejected[name] = idle[name] if each.finish_s < best.finish_s else each
    chosen = Route(device, best.demand, best.run_s, best.finish_s, Reasons(rejected), task.arrays)
    return Schedule(graph, snapshot, (chosen,), best.finish_s, best.demand.workspace_bytes)

"""Sends each task to the device where it will finish first, and keeps the reasons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from hybridsched.cost.operation import ON_HOST, Demand, Graph, Operand, Task
from hybridsched.cost.profile import Device
from hybridsched.errors import DeviceError, InputError, MemoryLimitError
from hybridsched.model.units import format_seconds

_JOIN_BYTES_PER_S = 4e9  # adding partial results in host memory, on one thread


@dataclass(frozen=True)
class Snapshot:
    devices: tuple[Device, ...]
    backlog_s: Mapping[str, float] = field(default_factory=dict)
    slowdown: Mapping[str, float] = field(default_factory=dict)
    """Observed over predicted time."""
    absent: Mapping[str, str] = field(default_factory=dict)
    """Why other devices are not considered."""


@dataclass(frozen=True)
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
    graph: Graph
    routes: tuple[Route, ...]
    predicted_s: float
    peak_bytes: int

    @property
    def multiply_adds(self) -> int:
        return sum(route.demand.multiply_adds for route in self.routes)

    @property
    def devices(self) -> frozenset[str]:
        return frozenset(route.device.name for route in self.routes)


@dataclass(frozen=True)
class _Estimate:
    device: Device
    demand: Demand
    start_s: float
    run_s: float

    @property
    def finish_s(self) -> float:
        return self.start_s + self.run_s

    def __str__(self) -> str:
        parts = {
            "wait": self.start_s - self.device.dispatch_s,
            "copies": self.demand.transfer_s,
            "compute": self.demand.compute_s,
        }
        detail = ", ".join(f"{name} {format_seconds(s)}" for name, s in parts.items() if s > 1e-9)
        return f"would finish at {format_seconds(self.finish_s)} ({detail})"


def route(graph: Graph, snapshot: Snapshot, idle: Mapping[str, str] | None = None) -> Schedule:
    """Place the tasks in order. `idle` names the devices to leave out, each with the reason."""
    idle = idle or {}
    devices = [_with_room(device, graph) for device in snapshot.devices]
    free_s = {device.name: snapshot.backlog_s.get(device.name, 0.0) for device in devices}
    producers = graph.producers()
    routes: list[Route] = []
    for task in graph.tasks:
        made = [routes[i] for source in task.sources for i in producers.get(source, ())]
        ready_s = max((each.finish_s for each in made), default=0.0)
        arrays = _located(task, producers, routes)
        estimates, refusals = [], dict[str, InputError]()
        for device in devices:
            try:
                demand = task.operation.demand(device, arrays)
            except (DeviceError, MemoryLimitError) as error:
                refusals[device.name] = error
                continue
            start_s = max(free_s[device.name], ready_s + device.dispatch_s)
            run_s = demand.total_s * snapshot.slowdown.get(device.name, 1.0)
            estimates.append(_Estimate(device, demand, start_s, run_s))
        allowed = [each for each in estimates if each.device.name not in idle]
        if not allowed:
            raise next(error for name, error in refusals.items() if name not in idle)
        best = min(allowed, key=lambda each: each.finish_s)
        rejected = {**snapshot.absent, **{name: str(error) for name, error in refusals.items()}}
        for each in estimates:
            if each is not best:
                left_out = each.finish_s < best.finish_s
                rejected[each.device.name] = idle[each.device.name] if left_out else str(each)
        free_s[best.device.name] = best.finish_s
        routes.append(Route(best.device, best.demand, best.run_s, best.finish_s, rejected, arrays))
    routes, held_bytes = _keep_on_gpus(graph, routes)
    end_s = max(each.finish_s for each in routes)
    if len(routes) > 1:
        end_s += graph.host_bytes / _JOIN_BYTES_PER_S
    peaks = [
        each.demand.workspace_bytes
        + (graph.host_bytes if each.device.kind == "cpu" else held_bytes.get(each.device.name, 0))
        for each in routes
    ]
    return Schedule(graph, tuple(routes), end_s, max(graph.host_bytes, *peaks))


def _with_room(device: Device, graph: Graph) -> Device:
    """What waits between tasks comes out of every task's budget, on the host or on a GPU."""
    if not graph.host_bytes:
        return device
    return replace(device, memory_bytes=max(device.memory_bytes - graph.host_bytes, 1))


def _located(
    task: Task, producers: Mapping[int, Sequence[int]], routes: Sequence[Route]
) -> tuple[Operand, ...]:
    """An intermediate that one GPU task made is on that GPU, as well as within the host's reach."""
    arrays = list(task.arrays)
    for i, source in enumerate(task.sources):
        made = producers.get(source, ())
        if len(made) == 1 and len(producers[task.target]) == 1:
            device = routes[made[0]].device
            if device.kind == "gpu":
                arrays[i] = replace(arrays[i], homes=ON_HOST | {device.name})
    return tuple(arrays)


def _keep_on_gpus(graph: Graph, routes: list[Route]) -> tuple[list[Route], dict[str, int]]:
    """Drop the copy out wherever the only reader runs on the same GPU."""
    producers = graph.producers()
    held_bytes: dict[str, int] = {}
    for task, reader in zip(graph.tasks, list(routes)):
        for source in task.sources:
            made = producers.get(source, ())
            if len(made) != 1 or len(producers[task.target]) != 1:
                continue
            first = routes[made[0]]
            if first.device.kind == "gpu" and first.device.name == reader.device.name:
                name = first.device.name
                held_bytes[name] = held_bytes.get(name, 0) + first.demand.bytes_out
                demand = replace(first.demand, bytes_out=0)
                routes[made[0]] = replace(first, demand=demand, stays=True)
    return routes, held_bytes

"""Routes each way of cutting a contraction, and ranks the schedules that come of them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hybridsched.cost.operation import Operand, Operation
from hybridsched.cost.profile import Device
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.network import dense_strides
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.graphs import LONGEST_TASK_S, cut_graphs, least_task_s, whole_graph
from hybridsched.scheduling.router import Schedule, Snapshot, route
from hybridsched.scheduling.simulator import simulate

# Cutting must promise this share of the uncut time. Beside a GPU, cores gain less than predicted,
# because they take memory bandwidth and threads from its copies.
_LIKE_DEVICES, _MIXED_DEVICES = 0.9, 0.7
_FOR_SHORT_TASKS = 1.15
_FREE_LAYOUT_ELEMENTS = 2**16


def whole_schedules(
    work: Operation, arrays: tuple[Operand, ...], snapshot: Snapshot
) -> list[Schedule]:
    """The uncut contraction on each device that can run it, the earliest finish first."""
    graph = whole_graph(work, arrays)
    schedules = [route(graph, snapshot)]
    for device in snapshot.devices:
        if device.name not in schedules[0].devices:
            idle = others(snapshot, [device], _tried(device))
            with contextlib.suppress(DeviceError, MemoryLimitError):
                schedules.append(route(graph, replace(snapshot, idle=idle)))
    return sorted(schedules, key=lambda each: each.predicted_s)


def in_quickest_layout(work: Operation, schedule: Schedule, snapshot: Snapshot) -> Schedule:
    """An uncut CPU schedule, with the result's axes in another order if that saves a permutation.

    On a GPU the permutation costs too little to be worth a result that is not C-contiguous.
    """
    first, shape = schedule.routes[0], work.shape
    is_large = len(shape) > 1 and math.prod(shape) >= _FREE_LAYOUT_ELEMENTS
    if not (first.device.kind == "cpu" and is_large and isinstance(work, Contraction)):
        return schedule
    order = work.free_output_order(first.device.profile, first.arrays)
    if list(order) == sorted(order):
        return schedule
    strides = dict(zip(order, dense_strides([shape[axis] for axis in order])))
    output = replace(first.arrays[-1], strides=tuple(strides[axis] for axis in sorted(order)))
    idle = others(snapshot, [first.device], _tried(first.device))
    other = route(whole_graph(work, (*first.arrays[:-1], output)), replace(snapshot, idle=idle))
    # A tie goes to the free layout: one plain product keeps to its prediction best.
    return other if other.predicted_s < 1.1 * schedule.predicted_s else schedule


def choose_for_workers(
    work: Operation, arrays: tuple[Operand, ...], snapshot: Snapshot, host_bytes: int
) -> Schedule:
    whole = route(whole_graph(work, arrays), snapshot)
    return cut_schedule(work, arrays, snapshot, whole, host_bytes, short_tasks=True) or whole


def cut_schedule(
    work: Operation,
    arrays: tuple[Operand, ...],
    snapshot: Snapshot,
    whole: Schedule,
    host_bytes: int,
    short_tasks: bool = False,
) -> Schedule | None:
    """The best schedule of several tasks, if it is worth having instead of `whole`.

    Intermediates may take half of `host_bytes`. `short_tasks` accepts a small loss for them.
    """
    run_s = whole.routes[0].predicted_s
    wanted = short_tasks and run_s > 2 * LONGEST_TASK_S
    best, best_s = None, whole.predicted_s
    for team in teams(snapshot):
        mixed = len({device.kind for device in team}) > 1
        margin = _MIXED_DEVICES if mixed else _FOR_SHORT_TASKS if wanted else _LIKE_DEVICES
        if run_s < 2 * least_task_s(len(team)) or _ideal_s(whole, team) > margin * best_s:
            continue
        idle = others(snapshot, team, "left idle: the job ends no sooner with it")
        fastest = whole.routes[0].device.profile
        for graph in cut_graphs(work, arrays, fastest, len(team), run_s):
            if 2 * graph.host_bytes <= host_bytes:
                with contextlib.suppress(DeviceError, MemoryLimitError):
                    schedule = simulate(graph, replace(snapshot, idle=idle, host_bytes=host_bytes))
                    if schedule.predicted_s / margin < best_s:
                        best, best_s = schedule, schedule.predicted_s / margin
    return best


def teams(snapshot: Snapshot) -> Iterator[Sequence[Device]]:
    kinds = {device.kind for device in snapshot.devices}
    for kind in sorted(kinds, reverse=True):
        yield [device for device in snapshot.devices if device.kind == kind]
    if len(kinds) > 1:
        yield snapshot.devices


def _ideal_s(whole: Schedule, team: Sequence[Device]) -> float:
    """The time if the work could be shared out without loss."""
    task, slowdown, rate = whole.graph.tasks[0], whole.snapshot.slowdown, 1e-300
    for device in team:
        with contextlib.suppress(DeviceError, MemoryLimitError):
            total_s = task.operation.demand(device, task.arrays).total_s
            rate += 1 / (total_s * slowdown.get(device.name, 1.0))
    return 1 / rate


def _tried(device: Device) -> str:
    return f"{device.name} is tried against it by the clock"


def others(snapshot: Snapshot, team: Sequence[Device], reason: str) -> dict[str, str]:
    names = {device.name for device in team}
    return {device.name: reason for device in snapshot.devices if device.name not in names}

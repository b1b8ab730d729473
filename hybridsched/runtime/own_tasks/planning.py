"""Chooses the devices for a workload's own tasks, and how many tasks it is cut into."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from hybridsched.cost import operation
from hybridsched.cost.operation import Graph, Operand
from hybridsched.cost.own_task import OwnTask
from hybridsched.cost.profile import Device
from hybridsched.errors import DeviceError, InputError, MemoryLimitError
from hybridsched.model.routine import Region
from hybridsched.model.task import Task
from hybridsched.planning.graphs import LONGEST_TASK_S, least_task_s, most_tasks
from hybridsched.runtime.lazy.local import dense_operand
from hybridsched.runtime.request import check_will_end
from hybridsched.runtime.schedules import others, teams
from hybridsched.scheduling.router import Schedule, Snapshot
from hybridsched.scheduling.simulator import simulate

Cut = Callable[[int], Sequence[Task]]
"""Gives the work as about so many tasks."""

# Nothing hides the first upload of a GPU, nor the last task of one device among several.
_TASKS_FOR_A_GPU, _TASKS_FOR_SHARING = 32, 12
_MIXED_SHARE = 0.85  # of the time on one kind of device, which both together must promise


class Workload:
    """`operands` have a shape and a dtype."""

    def __init__(self, cut: Cut, operands: Sequence[Any]) -> None:
        if not callable(cut):
            raise InputError(f"cut must be a function of a count, not {type(cut).__name__}")
        self._cut, self._operands = cut, operands
        self._whole = self._graph(1)
        first = self._whole.tasks[0].operation
        self.shape, self.dtype = first.shape[1:], first.dtype

    @property
    def multiply_adds(self) -> int:
        return sum(task.operation.multiply_adds for task in self._whole.tasks)

    def schedule(self, snapshot: Snapshot) -> Schedule:
        """Cores join a GPU only for a clear gain, because they slow its copies."""
        alone_s, refusals = self._alone_s(snapshot)
        able = replace(snapshot, devices=tuple(x for x in snapshot.devices if x.name in alone_s))
        ideal = [(1 / sum(1 / alone_s[x.name] for x in team), team) for team in teams(able)]
        best, best_s = None, math.inf
        for ideal_s, team in sorted(ideal, key=lambda each: each[0] / _margin(each[1])):
            if ideal_s / _margin(team) >= best_s:
                break
            check_will_end(ideal_s)
            count = _count(team, ideal_s)
            idle = others(snapshot, team, "left idle: the job ends no sooner with it")
            graph = self._graph(count) if count > 1 else self._whole
            try:
                schedule = simulate(graph, replace(snapshot, idle=idle))
            except (DeviceError, MemoryLimitError) as error:
                refusals.append(error)
                continue
            if schedule.predicted_s / _margin(team) < best_s:
                best, best_s = schedule, schedule.predicted_s / _margin(team)
        if best is None:
            raise refusals[0]
        return best

    def _alone_s(self, snapshot: Snapshot) -> tuple[dict[str, float], list[InputError]]:
        """The time of each device that could do the work, had it ample memory."""
        alone_s, refusals = {}, list[InputError]()
        for device in snapshot.devices:
            roomy = replace(device, memory_bytes=2**62)
            try:
                demands = [x.operation.demand(roomy, x.arrays) for x in self._whole.tasks]
            except (DeviceError, MemoryLimitError) as error:
                refusals.append(error)
                continue
            seconds = sum(max(each.compute_s, each.transfer_s) for each in demands)
            alone_s[device.name] = seconds * snapshot.slowdown.get(device.name, 1.0)
        return alone_s, refusals

    def _graph(self, count: int) -> Graph:
        """Each task fills a row of its own, so that the order of the sum is always the same."""
        made, target = self._cut(count), len(self._operands)
        own = list(made) if isinstance(made, Iterable) else []
        if not own or not all(isinstance(each, Task) for each in own):
            raise InputError(f"cut({count}) must give one or more of hybridsched.Task")
        if len({(tuple(each.shape), str(each.dtype)) for each in own}) > 1:
            raise InputError("tasks that are summed must have one shape and one dtype")
        tasks = tuple(self._task(each, number, target) for number, each in enumerate(own))
        shapes = {i: tuple(each.shape) for i, each in enumerate(self._operands)}
        return Graph(tasks, {**shapes, target: (len(own), *own[0].shape)}, (target,))

    def _task(self, task: Task, number: int, target: int) -> operation.Task:
        sources, regions, sizes, arrays = [], [], [], list[Operand]()
        for source, given in task.inputs:
            region = self._region(task, source, given)
            shape = tuple(part.stop - part.start for part in region)
            sources.append(source)
            regions.append(region)
            sizes.append(math.prod(shape))
            arrays.append(dense_operand(shape, self._operands[source].dtype))
        work = OwnTask(task, tuple(sizes))
        arrays.append(dense_operand(work.shape, work.dtype))
        row = (slice(number, number + 1), *[slice(0, extent) for extent in task.shape])
        return operation.Task(
            task.name, work, tuple(sources), tuple(regions), target, row, tuple(arrays)
        )

    def _region(self, task: Task, source: int, given: Region) -> Region:
        if not 0 <= source < len(self._operands):
            raise InputError(f"{task.name} reads operand {source} of {len(self._operands)}")
        shape = self._operands[source].shape
        is_plain = all(isinstance(part, slice) and part.step in (None, 1) for part in given)
        if len(given) != len(shape) or not is_plain:
            raise InputError(
                f"{task.name} needs one slice without a step for each axis of operand {source}, "
                f"whose shape is {tuple(shape)}, not {given}"
            )
        spans = [range(extent)[part] for extent, part in zip(shape, given)]
        return tuple(slice(span.start, span.start + len(span)) for span in spans)


def _margin(team: Sequence[Device]) -> float:
    return _MIXED_SHARE if len({device.kind for device in team}) > 1 else 1.0


def _count(team: Sequence[Device], ideal_s: float) -> int:
    busy_s, has_gpu = ideal_s * len(team), any(device.kind == "gpu" for device in team)
    wanted = _TASKS_FOR_A_GPU if has_gpu else 1
    wanted = max(wanted, _TASKS_FOR_SHARING * len(team) if len(team) > 1 else 1)
    most = min(busy_s / least_task_s(len(team)), most_tasks(len(team)))
    return max(int(min(max(wanted, busy_s / LONGEST_TASK_S), most)), 1)

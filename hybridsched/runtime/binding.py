"""An operation bound to one layout of its arrays, ready to run again and again in-process."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.backends.host_memory import POOLED_BYTES
from hybridsched.cost.operation import HOST, ON_HOST, Operand, Operation
from hybridsched.cost.profile import NOMINAL_CPU, Device
from hybridsched.errors import MemoryLimitError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Expression, Shape, dense_strides
from hybridsched.model.units import GIB, MIB
from hybridsched.planning.contraction import Contraction
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import (
    Resident,
    delivered,
    folded,
    homes,
    is_cupy,
    make_room,
    on_host,
    reach,
)
from hybridsched.runtime.execution import Run, as_they_lie, load, new_output
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.meter import metered
from hybridsched.runtime.request import Options, check_will_end
from hybridsched.runtime.schedules import cut_schedule, in_quickest_layout, whole_schedules
from hybridsched.runtime.timeline import Timeline
from hybridsched.scheduling.feedback import Chooser
from hybridsched.scheduling.router import Schedule, Snapshot

if TYPE_CHECKING:
    from hybridsched.runtime.jobs.driver import Record

Progress = Callable[[float], None] | None
"""Told the share of the work that is done."""

_TRIVIAL_S = 20e-6  # no GPU launches a kernel and reports its end in less
_TRIVIAL_MULTIPLY_ADDS = 2**18
_CHECKED_BYTES = 128 * MIB  # from here, asking for the free memory costs nothing beside the work
_CONTESTED = 3.0  # schedules predicted within this of the best are settled by the clock
# After running out of memory: the smallest budget worth a try, and how long the lesson holds.
_LEAST_RETRY_BYTES, _SHORTAGE_S = MIB, 10.0


class Binding:
    """`expression` says how the arrays meet the operation, and `dtype` is the result's.

    An `exact` binding has real estimates for every device, however small the work.
    """

    def __init__(
        self,
        work: Operation,
        expression: Expression,
        dtype: DType,
        operands: Sequence[Any],
        out: Any,
        options: Options,
        exact: bool,
    ) -> None:
        self._work, self.expression, self.dtype = work, expression, dtype
        self.options, self._exact = options, exact
        self._home = placement.result_home(operands, out)
        self._has_cupy = any(is_cupy(each) for each in (*operands, out))
        self._bind(operands, out, afresh=False)

    def __call__(self, operands: Sequence[Any], out: Any, progress: Progress = None) -> Any:
        """Routes are made again if the memory that they counted on is gone."""
        routes = self._routes
        if (routes.host_bytes and routes.host_bytes > this_machine().free_bytes(CPU)) or (
            routes.expires_s and routes.expires_s < perf_counter()
        ):
            routes = self._bind(operands, out)
        if not routes.schedules:
            return self._zeros(out)
        try:
            return routes.run(operands, out, progress)
        except MemoryLimitError as error:
            problem = str(error)  # the traceback would keep the failed run's arrays
        return self._run_in_less(routes.chosen, problem, operands, out, progress)

    def _run_in_less(
        self, failed: Schedule, problem: str, operands: Sequence[Any], out: Any, progress: Progress
    ) -> Any:
        """Try with what is free now, then with a quarter as much each time, then with no GPU."""
        ceilings: dict[str, int] = {}
        for attempt in itertools.count():
            gpus = [name for name in failed.devices if name != CPU]
            if attempt and not gpus:
                break
            for name in gpus:
                make_room(name)
                if attempt:
                    before = ceilings.get(name, sys.maxsize)
                    less = max(min(before, failed.peak_bytes) // 4, _LEAST_RETRY_BYTES)
                    ceilings[name] = less if less < before else 0
            try:
                routes = self._bind(operands, out, ceilings=ceilings)
            except MemoryLimitError as error:
                raise MemoryLimitError(f"{problem}; and then: {error}") from None
            routes.expires_s = perf_counter() + _SHORTAGE_S
            try:
                return routes.run(operands, out, progress)
            except MemoryLimitError as error:
                failed, problem = routes.chosen, str(error)
        raise MemoryLimitError(problem)

    @property
    def schedule(self) -> Schedule | None:
        """That of the last run, or before any, of the first. None if there is nothing to do."""
        routes = self._routes
        return routes.schedules[routes.last[0]] if routes.schedules else None

    @property
    def rivals(self) -> Sequence[Schedule]:
        """The schedules that repeated runs choose between."""
        return self._routes.schedules

    @property
    def slices(self) -> dict[Hashable, int]:
        """The labels that tasks or pieces cut, each with its number of parts."""
        schedule, extents = self.schedule, self.expression.network.sizes
        parts: dict[int, int] = {}
        for task, route in zip(schedule.graph.tasks, schedule.routes) if schedule else ():
            if isinstance(task.operation, Contraction):
                chunks = task.operation.piece_sizes(route.device, route.arrays)
                for label, (extent, chunk) in enumerate(zip(extents, chunks)):
                    if chunk < extent:
                        parts.setdefault(label, -(-extent // chunk))
        return {self.expression.names[label]: count for label, count in parts.items()}

    def last_run(self) -> tuple[Schedule | None, dict[int, float], float | None]:
        """The schedule, each task's time and the whole time."""
        choice, actual_s = self._routes.last
        if actual_s is None:
            return self.schedule, {}, None
        if record := self._routes.runners[choice].record:
            return record.schedule, record.task_s, actual_s
        return self.schedule, {0: actual_s}, actual_s

    def timeline(self) -> Timeline:
        """Of the last run, if it had several tasks."""
        runners = self._routes.runners
        record = runners[self._routes.last[0]].record if runners else None
        return record.timeline if record else Timeline(())

    def _bind(
        self,
        operands: Sequence[Any],
        out: Any,
        afresh: bool = True,
        ceilings: Mapping[str, int] | None = None,
    ) -> "_Routes":
        schedules = self._schedule(operands, out, afresh, ceilings)
        runners = [_Runner(self, each, operands) for each in schedules]
        host_bytes = max((x.peak_bytes for x in schedules if CPU in x.devices), default=0)
        if out is None and self._home == HOST:
            host_bytes += math.prod(self._work.shape) * self.dtype.itemsize
        self._routes = _Routes(schedules, runners, host_bytes * (host_bytes >= _CHECKED_BYTES))
        return self._routes

    def _schedule(
        self, operands: Sequence[Any], out: Any, afresh: bool, ceilings: Mapping[str, int] | None
    ) -> list[Schedule]:
        work, network, options = self._work, self.expression.network, self.options
        if not self._exact and not network.is_empty:
            arrays = placement.describe(self.expression, operands, out, self.dtype)
            if trivial := _trivial_schedule(work, arrays, options):
                return [trivial]
        placed = placement.place(
            self.expression, operands, out, self.dtype, options, afresh, ceilings
        )
        if network.is_empty:
            return []
        schedules = whole_schedules(work, placed.arrays, placed.snapshot)
        whole = schedules[0]
        if out is None and self._home == HOST:
            schedules = [in_quickest_layout(work, each, placed.snapshot) for each in schedules]
        on_host = all(HOST in each.homes for each in placed.arrays)
        if len(schedules) > 1 and on_host and placed.arrays[-1].dtype == work.dtype:
            arrays = tuple(replace(x, homes=ON_HOST, resident=False) for x in placed.arrays)
            if cut := cut_schedule(work, arrays, placed.snapshot, whole, placed.host_bytes):
                schedules.append(cut)
        schedules.sort(key=lambda each: each.predicted_s)
        return [x for x in schedules if x.predicted_s <= _CONTESTED * schedules[0].predicted_s]

    def _zeros(self, out: Any) -> Any:
        if out is not None:
            out[...] = 0
            return out
        return delivered(self._home, np.zeros(self.expression.network.shape, self.dtype))


class _Routes:
    """Rival schedules for one call, and the clock that settles between them."""

    def __init__(
        self, schedules: list[Schedule], runners: list["_Runner"], host_bytes: int
    ) -> None:
        self.schedules, self.runners, self.host_bytes = schedules, runners, host_bytes
        predicted_s = [each.predicted_s for each in schedules]
        self._chooser = Chooser(predicted_s) if len(schedules) > 1 else None
        self.last: tuple[int, float | None] = 0, None
        self.expires_s = 0.0
        """If they were made in a shortage of memory, when to look whether it is over."""

    @property
    def chosen(self) -> Schedule:
        """That of the next run, or of one that has just failed."""
        return self.schedules[self._chooser.choice if self._chooser else 0]

    def run(self, operands: Sequence[Any], out: Any, progress: Progress) -> Any:
        start = perf_counter()
        choice = self._chooser.choice if self._chooser else 0
        result = self.runners[choice](operands, out, progress)
        seconds = perf_counter() - start
        self.last = choice, seconds
        if self._chooser:
            self._chooser.observe(choice, seconds)
        return result


class _Runner:
    """Brings the arrays to a schedule's devices, runs it and delivers the result."""

    def __init__(self, call: Binding, schedule: Schedule, operands: Sequence[Any]) -> None:
        self._schedule, self._result_home = schedule, call._home
        self._route = schedule.routes[0]
        self._whole = len(schedule.routes) == 1
        device, expression = self._route.device, call.expression
        self._home = device.name if self._whole and device.kind == "gpu" else HOST
        planned = self._route.arrays[:-1] if self._whole else [None] * len(operands)
        self._there = [bool(x and (x.resident or self._home in x.homes)) for x in planned]
        self._plain = all(
            isinstance(x, np.ndarray | placement.Planned) or (is_cupy(x) and self._home in homes(x))
            for x in operands
        )
        waits = call._has_cupy and self._home != HOST
        self._wait = this_machine().gpu(self._home).wait_for_caller if waits else None
        self._folds = [(i, expression.axes[i]) for i in expression.folded]
        self._shape = expression.network.shape
        self._run: Run | None = None
        self._new_output = self._output_maker()
        self._stays = call._home is None and (self._home == HOST or self._route.arrays[-1].resident)
        self._express: Callable[[Sequence[Any]], Any] | None = None
        self._may_hurry = (
            self._home != HOST
            and all(self._there)
            and not self._folds
            and (not waits if self._stays else self._result_home == self._home and self._plain)
        )
        self.record: Record | None = None
        """Of the last run, if it had several tasks."""

    def __call__(self, operands: Sequence[Any], out: Any, progress: Progress) -> Any:
        if self._express and out is None and progress is None:
            there = operands if self._plain else [reach(x, self._home, True) for x in operands]
            if (made := self._express(there)) is not None:
                return Resident(self._home, made) if self._stays else made
        if self._run is None:
            check_will_end(self._schedule.predicted_s)
        home = self._home
        if self._plain:
            arrays = [*operands]
        else:  # as planned, wherever else a resident has been since
            pairs = zip(operands, self._there)
            arrays = [reach(x, home, True) if there else on_host(x) for x, there in pairs]
        for i, axes in self._folds:
            arrays[i] = folded(arrays[i], axes)
        made = out if out is not None and self._result_home in (HOST, home) else self._new_output()
        arrays.append(made)
        if self._wait and (made is out or self._result_home != home):  # else allocating has
            self._wait()
        if self._whole:
            run = self._run or metered("planning", self._load)(arrays)
            run(arrays, progress and self._counter(progress))
            if self._may_hurry and (express := getattr(run, "express", None)):
                self._express = express(self._shape, is_for_caller=not self._stays)
        else:
            self._run_tasks(arrays, progress)
        return Resident(home, made) if self._stays else delivered(self._result_home, made, out)

    def _output_maker(self) -> Callable[[], Any]:
        device, output = self._route.device, self._schedule.graph.tasks[-1].arrays[-1]
        shape, dtype = self._shape, output.dtype
        if self._home != HOST and self._result_home == self._home:
            return functools.partial(this_machine().gpu(self._home).empty_for_caller, shape, dtype)
        on_gpu = self._home != HOST and output.resident
        if (
            self._result_home == HOST
            and self._whole
            and output.strides
            and not _is_c_order(output, shape)
        ):
            size, strides = math.prod(shape), [n * dtype.itemsize for n in output.strides]
            return lambda: np.ndarray(
                shape, dtype, new_output(device, (size,), dtype, False), 0, strides
            )
        if on_gpu:
            return functools.partial(this_machine().gpu(self._home).empty, shape, dtype)
        if math.prod(shape) * dtype.itemsize >= POOLED_BYTES:
            return functools.partial(new_output, device, shape, dtype, False)
        return functools.partial(np.empty, shape, dtype)

    def _load(self, arrays: Sequence[Any]) -> Run:
        operation, route = self._schedule.graph.tasks[0].operation, self._route
        self._run = load(operation, route.device, as_they_lie(route.arrays, arrays))
        return self._run

    def _run_tasks(self, arrays: Sequence[Any], progress: Progress) -> None:
        from hybridsched.runtime.jobs.threaded import run_schedule

        results = {self._schedule.graph.results[0]: arrays[-1]}
        self.record = run_schedule(self._schedule, arrays[:-1], results, progress)

    def _counter(self, progress: Callable[[float], None]) -> OnPiece:
        total = self._route.demand.pieces
        done = iter(range(1, 2**63))
        return lambda: progress(min(next(done) / total, 1.0))


def _is_c_order(output: Operand, shape: Shape) -> bool:
    strides = zip(shape, output.strides or (), dense_strides(shape))
    return all(extent == 1 or stride == dense for extent, stride, dense in strides)


def _trivial_schedule(
    work: Operation, arrays: tuple[Operand, ...], options: Options
) -> Schedule | None:
    """Work that no GPU could win needs neither a calibration nor CUDA."""
    if (
        options.device == "gpu"
        or any(HOST not in each.homes for each in arrays)
        or work.multiply_adds > _TRIVIAL_MULTIPLY_ADDS
    ):
        return None
    cpu = Device(CPU, NOMINAL_CPU, options.memory_limit or GIB)
    snapshot = Snapshot((cpu,), absent={"gpu": "the work is shorter than a launch"})
    schedule = whole_schedules(work, arrays, snapshot)[0]
    return schedule if schedule.predicted_s <= _TRIVIAL_S else None

"""A contraction bound to one layout of its operands, ready to run again and again in-process."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.backends.host_memory import POOLED_BYTES
from hybridsched.cost.operation import HOST, ON_HOST, Operand
from hybridsched.cost.profile import NOMINAL_CPU, Device
from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType, compute_dtype, result_dtype
from hybridsched.model.network import Expression, Network
from hybridsched.model.units import GIB
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.tree import Pairs, build_tree
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Resident, folded, homes, is_cupy, reach
from hybridsched.runtime.execution import Run, as_they_lie, load, new_output
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.path_cache import find_path
from hybridsched.runtime.report import Report, make_report
from hybridsched.runtime.request import Options, check_result_fits, check_will_end
from hybridsched.runtime.schedules import cut_schedule, whole_schedules
from hybridsched.scheduling.feedback import Chooser
from hybridsched.scheduling.router import Schedule, Snapshot

Progress = Callable[[float], None] | None
"""Told the share of the work that is done."""

_TRIVIAL_S = 20e-6  # no GPU launches a kernel and reports its end in less
_TRIVIAL_MULTIPLY_ADDS = 2**18
_CONTESTED = 3.0  # schedules predicted within this of the best are settled by the clock


class Call:
    """`pairs` fixes the path; without it, a call that is `reused` searches for longer.

    An `exact` call has real estimates for every device, however small the work.
    """

    def __init__(
        self,
        expression: Expression,
        operands: Sequence[Any],
        out: Any,
        options: Options,
        pairs: Pairs | None = None,
        reused: bool = False,
        exact: bool = False,
    ) -> None:
        network = expression.network
        self.expression = expression
        out_dtype = None if out is None else out.dtype
        self.dtype = result_dtype([each.dtype for each in operands], options.dtype, out_dtype)
        if out is None:
            check_result_fits(network, self.dtype, this_machine().total_bytes, "this machine")
        elif out.shape != network.shape:
            raise InputError(f"out has shape {out.shape} but the result has shape {network.shape}")
        self._home = placement.result_home(operands, out)
        self._has_cupy = any(is_cupy(each) for each in (*operands, out))
        dtype = compute_dtype(self.dtype)
        self.pairs = _path(network, dtype, options, reused) if pairs is None else pairs
        self._work = Contraction(build_tree(network, self.pairs), network.sizes, dtype)
        self.schedules = self._schedule(operands, out, options, exact)
        self._runners = [_Runner(self, each, operands) for each in self.schedules]
        predicted_s = [each.predicted_s for each in self.schedules]
        self._chooser = Chooser(predicted_s) if len(predicted_s) > 1 else None
        self._last: tuple[int, float] | None = None

    def __call__(self, operands: Sequence[Any], out: Any, progress: Progress = None) -> Any:
        if not self._runners:
            return self._zeros(out)
        start = perf_counter()
        choice = self._chooser.choice if self._chooser else 0
        result = self._runners[choice](operands, out, progress)
        self._last = choice, perf_counter() - start
        if self._chooser:
            self._chooser.observe(*self._last)
        return result

    @property
    def schedule(self) -> Schedule | None:
        """That of the last run, or before any, of the first. None if there is nothing to do."""
        return self.schedules[self._last[0] if self._last else 0] if self.schedules else None

    def report(self) -> Report:
        actual_s, task_s = None, list[float]()
        if self._last:
            choice, actual_s = self._last
            task_s = self._runners[choice].task_s or [actual_s]
        timed = dict(enumerate(task_s))
        return make_report(self.expression, self.dtype, self.schedule, timed, actual_s)

    def _schedule(
        self, operands: Sequence[Any], out: Any, options: Options, exact: bool
    ) -> list[Schedule]:
        work, network = self._work, self.expression.network
        if not exact and not network.is_empty:
            arrays = placement.describe(self.expression, operands, out, self.dtype)
            if trivial := _trivial_schedule(work, arrays, options):
                return [trivial]
        placed = placement.place(self.expression, operands, out, self.dtype, options)
        if network.is_empty:
            return []
        schedules = whole_schedules(work, placed.arrays, placed.snapshot)
        on_host = all(HOST in each.homes for each in placed.arrays)
        if len(schedules) > 1 and on_host and placed.arrays[-1].dtype == work.dtype:
            arrays = tuple(replace(x, homes=ON_HOST, resident=False) for x in placed.arrays)
            if cut := cut_schedule(work, arrays, placed.snapshot, schedules[0], placed.host_bytes):
                schedules.insert(0, cut)
        return [x for x in schedules if x.predicted_s <= _CONTESTED * schedules[0].predicted_s]

    def _zeros(self, out: Any) -> Any:
        if out is not None:
            out[...] = 0
            return out
        return self._deliver(np.zeros(self.expression.network.shape, self.dtype), None)

    def _deliver(self, made: Any, out: Any) -> Any:
        """Hand over what a device made, as the kind of array that the caller expects."""
        if self._home is None:
            return Resident(homes(made)[0], made)
        if made is out:
            return out
        if self._home == HOST:
            return made if made.ndim else made[()]
        if not isinstance(made, np.ndarray):
            return made
        engine = this_machine().gpu(self._home)
        engine.wait_for_caller()
        result = engine.empty_for_caller(made.shape, made.dtype) if out is None else out
        engine.upload(made, result)
        return result


class _Runner:
    """Brings the arrays to a schedule's devices, runs it and delivers the result."""

    def __init__(self, call: Call, schedule: Schedule, operands: Sequence[Any]) -> None:
        self._call, self._schedule = call, schedule
        self._route = schedule.routes[0]
        self._whole = len(schedule.routes) == 1
        device, expression = self._route.device, call.expression
        self._home = device.name if self._whole and device.kind == "gpu" else HOST
        self._moves = any(each.resident for each in self._route.arrays[:-1])
        self._plain = all(isinstance(x, np.ndarray | placement.Planned) for x in operands)
        self._folds = [(i, expression.axes[i]) for i in expression.folded]
        self._shape = expression.network.shape
        self._run: Run | None = None
        self._new_output = self._output_maker()
        self.task_s: list[float] = []

    def __call__(self, operands: Sequence[Any], out: Any, progress: Progress) -> Any:
        if self._run is None:
            check_will_end(self._schedule.predicted_s)
        call, home = self._call, self._home
        if call._has_cupy and home != HOST:
            this_machine().gpu(home).wait_for_caller()
        arrays = [*operands] if self._plain else [reach(x, home, self._moves) for x in operands]
        for i, axes in self._folds:
            arrays[i] = folded(arrays[i], axes)
        made = out if out is not None and call._home in (HOST, home) else self._new_output()
        arrays.append(made)
        (self._run or self._load(arrays))(arrays, progress and self._counter(progress))
        return call._deliver(made, out)

    def _output_maker(self) -> Callable[[], Any]:
        device, output = self._route.device, self._schedule.graph.tasks[-1].arrays[-1]
        shape, dtype = self._shape, output.dtype
        if self._home != HOST and self._call._home == self._home:
            return functools.partial(this_machine().gpu(self._home).empty_for_caller, shape, dtype)
        on_gpu = self._home != HOST and output.resident
        if on_gpu or math.prod(shape) * dtype.itemsize >= POOLED_BYTES:
            return functools.partial(new_output, device, shape, dtype, on_gpu)
        return functools.partial(np.empty, shape, dtype)

    def _load(self, arrays: Sequence[Any]) -> Run:
        if self._whole:
            operation, route = self._schedule.graph.tasks[0].operation, self._route
            self._run = load(operation, route.device, as_they_lie(route.arrays, arrays))
        else:
            self._run = self._run_tasks
        return self._run

    def _run_tasks(self, arrays: Sequence[Any], on_piece: OnPiece) -> None:
        from hybridsched.runtime.threaded import run_schedule

        self.task_s = run_schedule(self._schedule, arrays[:-1], arrays[-1], on_piece)

    def _counter(self, progress: Callable[[float], None]) -> OnPiece:
        total = sum(route.demand.pieces for route in self._schedule.routes)
        done = iter(range(1, 2**63))
        return lambda: progress(min(next(done) / total, 1.0))


def _path(network: Network, dtype: DType, options: Options, reused: bool) -> Pairs:
    def profiles() -> list[Any]:
        return [this_machine().profile(x) for x in placement.allowed_devices(options.device)[0]]

    return find_path(network, dtype, options.optimize, profiles, reused)


def _trivial_schedule(
    work: Contraction, arrays: tuple[Operand, ...], options: Options
) -> Schedule | None:
    """Work that no GPU could win needs neither a calibration nor CUDA."""
    if (
        options.device == "gpu"
        or any(HOST not in each.homes for each in arrays)
        or work.tree.multiply_adds(work.sizes) > _TRIVIAL_MULTIPLY_ADDS
    ):
        return None
    cpu = Device(CPU, NOMINAL_CPU, options.memory_limit or GIB)
    snapshot = Snapshot((cpu,), absent={"gpu": "the work is shorter than a launch"})
    schedule = whole_schedules(work, arrays, snapshot)[0]
    return schedule if schedule.predicted_s <= _TRIVIAL_S else None

"""Plans and runs lazy arrays on the devices of this process."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from hybridsched.backends.host_memory import POOLED_BYTES, Array
from hybridsched.cost.operation import HOST, ON_HOST, Operand
from hybridsched.cost.profile import NOMINAL_CPU, Device
from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, dense_strides, volume
from hybridsched.planning.formulas.formula import Product
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import (
    Resident,
    element_strides,
    homes,
    is_cupy,
    may_arrive,
    on_host,
)
from hybridsched.runtime.jobs.driver import Record
from hybridsched.runtime.jobs.threaded import run_schedule
from hybridsched.runtime.lazy.array import Lazy, is_dask_array
from hybridsched.runtime.lazy.outputs import Outputs
from hybridsched.runtime.lazy.planner import Planned, Wanted, plan_formula
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.report import Report
from hybridsched.runtime.request import Options, check_will_end
from hybridsched.runtime.solvers.records import know_solvers
from hybridsched.runtime.spill import on_disk
from hybridsched.runtime.timeline import Timeline
from hybridsched.scheduling.router import Snapshot
from hybridsched.storage import Stored

_TRIVIAL_MULTIPLY_ADDS = 2**20  # less than starting a GPU's first task


class GraphPlan:
    """The tasks of some lazy arrays, made by `plan`. Each call computes them anew, in-process.

    The attributes and `print(plan)` describe the last run, if any.
    """

    def __init__(self, roots: Sequence[Lazy], options: Options, host_limit: int | None) -> None:
        self._wanted = Wanted(roots, options, host_limit)
        self._planned: Planned | None = None
        self._gpus: list[str] = []
        self._residents_move = True
        if self._wanted.nodes:
            snapshot = self._snapshot()
            formula = self._wanted.formula(self._describe)
            self._planned = plan_formula(formula, snapshot, self._wanted.options)
        self._record = Record(self._planned.schedule if self._planned else None)
        self._actual_s: float | None = None

    def __call__(self, out: Any = None, progress: Callable[[float], None] | None = None) -> Any:
        """One result or, for several lazy arrays, a tuple; `out` likewise."""
        results = self._run(outs_for(self._wanted.roots, out), progress)
        return results[0] if len(results) == 1 else tuple(results)

    def tune(self, *_: Any) -> NoReturn:
        raise InputError("a graph is tuned as it runs; plan a contraction by itself to tune it now")

    @property
    def multiply_adds(self) -> int:
        return self._record.schedule.multiply_adds if self._record.schedule else 0

    @property
    def peak_bytes(self) -> int:
        """What is allocated on the fullest device, beside the operands and the results."""
        return self._record.schedule.peak_bytes if self._record.schedule else 0

    @property
    def predicted_s(self) -> float:
        return self._record.schedule.predicted_s if self._record.schedule else 0.0

    def report(self) -> Report:
        return self._wanted.reporter()(self._record.schedule, self._record.task_s, self._actual_s)

    def timeline(self) -> Timeline:
        """Each device's copies and compute in the last run."""
        return self._record.timeline

    def __repr__(self) -> str:
        return repr(self.report())

    def _repr_html_(self) -> str:
        from hybridsched.runtime.display.pages import report_page

        return report_page(self.report(), self.timeline())

    def _run(self, outs: Sequence[Any], progress: Callable[[float], None] | None) -> list[Any]:
        start_s, machine, planned = time.perf_counter(), this_machine(), self._planned
        check_will_end(self.predicted_s)
        outputs = Outputs(self._wanted, outs, machine.free_bytes(CPU, self._wanted.result_bytes))
        try:
            pin = machine.gpu(self._gpus[0]).pin if self._gpus else None
            empty = functools.partial(machine.pool.empty, pin=pin)
            outputs.allocate(planned.compiled if planned else None, empty, is_shared=False)
            if planned:
                operands = [*self._operands(planned), *planned.compiled.constants]
                self._record = run_schedule(planned.schedule, operands, outputs.results, progress)
            results = outputs.deliver()
        finally:
            outputs.abort()
        self._actual_s = time.perf_counter() - start_s
        return results

    def _snapshot(self) -> Snapshot:
        wanted, machine = self._wanted, this_machine()
        options, result_bytes = wanted.options, min(wanted.result_bytes, machine.total_bytes // 2)
        free_bytes = max(machine.free_bytes(CPU) - result_bytes, machine.total_bytes // 64)
        host_bytes = placement.budget(
            placement.SHARE_OF_FREE["cpu"] * free_bytes, wanted.host_limit
        )
        if "gpu" in wanted.kinds:
            machine.require_gpus()
        elif options.device != "gpu" and self._is_trivial():
            cpu = Device(CPU, NOMINAL_CPU, min(host_bytes, options.memory_limit or host_bytes))
            absent = {"gpu": "the work is shorter than a launch"}
            return Snapshot((cpu,), absent=absent, host_bytes=host_bytes)
        devices = placement.usable_devices(options)
        for device, dtype in itertools.product(devices, wanted.calibrated_dtypes):
            know_solvers(device.name, dtype)
        self._gpus = [device.name for device in devices if device.kind == "gpu"]
        residents = (x for x in wanted.leaves if isinstance(x, Resident) and x.devices == (HOST,))
        arriving = sum(each.nbytes for each in residents)
        self._residents_move = arriving <= (options.memory_limit or math.inf) and all(
            may_arrive(arriving, machine.free_bytes(name, arriving)) for name in self._gpus
        )
        absent = placement.allowed_devices(options.device)[1]
        return Snapshot(tuple(devices), absent=absent, host_bytes=host_bytes)

    def _is_trivial(self) -> bool:
        """Even without a path, the work is too short for any GPU."""
        left = _TRIVIAL_MULTIPLY_ADDS - sum(x.work.multiply_adds for x in self._wanted.applied)
        for node in self._wanted.nodes:
            sizes = (
                node._what.expression.network.sizes
                if isinstance(node._what, Product)
                else node.shape
            )
            if (left := left - volume(range(len(sizes)), sizes)) < 0:
                return False
        return not any(is_cupy(x) or isinstance(x, Resident) for x in self._wanted.leaves)

    def _describe(self, value: Any) -> Operand:
        if isinstance(value, np.ndarray):
            is_large = bool(self._gpus) and value.nbytes >= POOLED_BYTES
            pinned = is_large and this_machine().gpu(self._gpus[0]).is_pinned(value)
            return on_host_operand(value.shape, value.strides, value.dtype, pinned)
        if isinstance(value, Stored):
            return on_host_operand(value.shape, value.strides, value.dtype)
        operand = dense_operand(value.shape, value.dtype)
        if is_dask_array(value) or not (self._residents_move or homes(value) != (HOST,)):
            return operand
        if is_cupy(value):
            operand = on_host_operand(value.shape, value.strides, value.dtype)
        operand = replace(operand, homes=frozenset(homes(value)), resident=not is_cupy(value))
        if HOST in operand.homes:
            return operand
        link = this_machine().profile(homes(value)[0]).link
        assert link is not None
        return replace(operand, detour_s=link.download_pinned(value.nbytes))

    def _operands(self, planned: Planned) -> list[Any]:
        operands, room = list(self._wanted.leaves), planned.schedule.snapshot.host_bytes // 2
        for i, value in enumerate(operands):
            if isinstance(value, np.ndarray | Stored):
                continue
            if is_dask_array(value):
                operands[i] = _gathered(value, value.nbytes <= room)
                room -= value.nbytes * (value.nbytes <= room)
            elif is_cupy(value):
                this_machine().gpu(homes(value)[0]).wait_for_caller()
            elif not self._residents_move and homes(value) == (HOST,):
                operands[i] = on_host(value)
        return operands


def outs_for(roots: Sequence[Lazy], out: Any) -> list[Any]:
    if isinstance(out, list | tuple) and len(out) == len(roots):
        return list(out)
    if out is not None and (len(roots) > 1 or isinstance(out, list | tuple)):
        raise InputError(f"out needs an array, a path or None for each of the {len(roots)} results")
    return [out] * len(roots)


@functools.lru_cache(maxsize=4096)
def on_host_operand(
    shape: Shape, strides: Shape | None, dtype: DType, pinned: bool = False
) -> Operand:
    """Equal ones are one object, by which the planner tells them apart."""
    elements = None if strides is None else element_strides(shape, strides, dtype)
    return Operand(dtype, elements, ON_HOST, pinned)


def dense_operand(shape: Shape, dtype: DType) -> Operand:
    strides = tuple([n * dtype.itemsize for n in dense_strides(shape)])
    return on_host_operand(tuple(shape), strides, dtype)


def _gathered(array: Any, fits: bool) -> Array:
    """Each chunk is computed once, however often the tasks read it."""
    from hybridsched.runtime.lazy.collection import store

    shape = tuple(map(int, array.shape))
    whole = this_machine().pool.empty(shape, array.dtype) if fits else on_disk(shape, array.dtype)
    store(array, whole)
    return whole

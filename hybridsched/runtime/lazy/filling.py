"""Lazy arrays that a workload's `Filler` makes, region by region."""

import functools
import math
import operator
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np

from hybridsched.backends.cpu.own_tasks import CpuContext
from hybridsched.backends.host_memory import as_region, chunks
from hybridsched.cost.operation import Demand, Operand
from hybridsched.cost.own_task import threads_of
from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.procedure import Procedure, Result, is_there, priced
from hybridsched.cost.profile import Device
from hybridsched.errors import InputError
from hybridsched.model.bounds import Bounds, bounds_of, extents, region_from
from hybridsched.model.dtypes import DType, compute_dtype, gpu_supports, numeric_dtype
from hybridsched.model.filler import Filler
from hybridsched.model.routine import part_of
from hybridsched.planning.formulas.formula import Generated
from hybridsched.runtime.lazy.array import Lazy, interned
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.request import parse_amount

_SHARE_OF_GEMM = 0.25  # such kernels use no tensor cores, and few fused multiply-adds
_SHARE_OF_BUDGET, _LARGEST_REGION_BYTES = 8, 2**28  # NumPy code makes a few temporaries as large
_CALL_S, _CORE_FLOPS = 2e-4, 1e10


def filled(filler: Filler) -> Lazy:
    owner = type(filler).__name__
    try:
        shape = tuple(map(operator.index, filler.shape))
    except (AttributeError, TypeError):
        raise InputError(f"{owner} needs a shape, a tuple of integers") from None
    if min(shape, default=0) < 0:
        raise InputError(f"{owner} has a negative extent in its shape {shape}")
    dtype = numeric_dtype(filler.dtype, owner).newbyteorder("=")
    if dtype != compute_dtype(dtype) or not gpu_supports(dtype):
        raise InputError(f"{owner} has dtype {dtype}; floats must be single or double")
    for kind in ("cpu", "gpu"):
        parse_amount(filler.flops(kind), f"{owner}.flops")
    try:
        what = Filled(cloudpickle.dumps(filler), dtype)
    except Exception as error:  # each object that resists has its own way to say so
        raise InputError(f"{owner} cannot be pickled: {error}") from error
    return interned(what, what, shape, dtype, ())


@dataclass(frozen=True)
class Filled(Generated):
    """Equal fillers share their tasks and plans."""

    pickled: bytes = field(repr=False)
    dtype: DType

    @property
    def filler(self) -> Filler:
        return _unpickled(self.pickled)

    @property
    def has_gpu_kernel(self) -> bool:
        return type(self.filler).on_gpu is not Filler.on_gpu

    def part(self, bounds: Bounds) -> Procedure:
        return Fill(self, bounds)


@dataclass(frozen=True)
class Fill(Procedure):
    """A GPU's task leaves a filler without a kernel for it to the cores."""

    rule: Filled
    bounds: Bounds

    @property
    def name(self) -> str:
        return str(self.rule.filler.name)

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result(extents(self.bounds), self.rule.dtype),)

    @property
    def multiply_adds(self) -> int:
        return 0

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        profile, nbytes, on_gpu = device.profile, self.results[0].nbytes, device.kind == "gpu"
        is_borrowed = on_gpu and not self.rule.has_gpu_kernel
        flops = math.prod(self.shape) * self.rule.filler.flops(
            "cpu" if is_borrowed else device.kind
        )
        rate = 2 * _SHARE_OF_GEMM * multiply_add_rate(np.dtype(np.float64), profile)
        compute_s = _CALL_S + max(flops / rate, nbytes / profile.memory_bytes_per_s)
        if is_borrowed:
            assert profile.link is not None
            compute_s += profile.link.upload(nbytes) + flops / _CORE_FLOPS
        workspace_bytes = nbytes * (on_gpu and not is_borrowed and not is_there(arrays[-1], device))
        return priced(self, device, arrays, [nbytes], compute_s, workspace_bytes)

    def run(
        self, device: Device, arrays: Sequence[Any], on_piece: Callable[[], None] | None
    ) -> None:
        machine, filler, (out,) = this_machine(), self.rule.filler, arrays
        if device.kind == "gpu" and self.rule.has_gpu_kernel:
            from hybridsched.backends.gpu.own_tasks import run_filler

            run_filler(machine.gpu(device.name), filler, region_from(self.bounds), out, on_piece)
            return
        room = out if isinstance(out, np.ndarray) else machine.pool.empty(out.shape, out.dtype)
        threads = threads_of(device) if device.kind == "cpu" else machine.cpu.team.threads
        context = CpuContext(machine.cpu.team, threads, np.empty(0, np.uint8), on_piece)
        with np.errstate(all="ignore"):  # as on a GPU
            nbytes = min(device.memory_bytes // _SHARE_OF_BUDGET, _LARGEST_REGION_BYTES)
            for index, _ in chunks(room, max(nbytes // room.itemsize, 1)):
                part = bounds_of(region := as_region(index, room.ndim), room.shape)
                moved = [(a + at, b + at) for (a, b), (at, _) in zip(part, self.bounds)]
                filler.on_cpu(context, region_from(tuple(moved)), part_of(room, region))
        if room is not out:
            machine.gpu(device.name).upload(room, out)


@functools.lru_cache(maxsize=64)
def _unpickled(pickled: bytes) -> Filler:
    return pickle.loads(pickled)

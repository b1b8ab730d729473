"""One piece of a stack: bringing its operands to a device, and the launch that answers it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hybridsched.backends import small_solves as fields
from hybridsched.backends.small_solves import FACTORISES, LARGEST, SOLVES, Job
from hybridsched.cost.operation import HOST
from hybridsched.cost.profile import Device
from hybridsched.linalg.batches import jobs, large
from hybridsched.linalg.batches.jobs import INT32
from hybridsched.linalg.questions import Question
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.routine import Region
from hybridsched.model.singular import SingularError
from hybridsched.runtime.arrays import on_host
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.moving import address, copy, empty, strided


def entry_stride(own: Shape, strides: Shape, batch: Shape) -> int | None:
    """From one entry to the next, if that is always the same once `own` is broadcast to `batch`."""
    step, span = None, 1
    for axis in range(1, len(batch) + 1):
        if batch[-axis] > 1:
            stride = strides[len(own) - axis] if axis <= len(own) and own[-axis] > 1 else 0
            if step is not None and stride != step * span:
                return None
            step, span = stride if step is None else step, span * batch[-axis]
    return step or 0


class Run(NamedTuple):
    """The entries of an operand or a result, an equal step apart."""

    array: Any
    step_bytes: int


class Piece:
    """The entries in a region of the batch, or in () for all of it, which follow `start` others."""

    def __init__(
        self, question: Question, dtype: DType, batch: Shape, region: Region, start: int, home: str
    ) -> None:
        self._question, self._dtype, self._home = question, dtype, home
        self._batch, self._region, self._start = batch, region, start
        extents = [len(range(extent)[part]) for extent, part in zip(batch, region)]
        self._shape = tuple(extents) if region else batch
        self._count = math.prod(self._shape)

    def answer(
        self,
        device: Device,
        operands: Sequence[Any],
        cores: Sequence[Shape],
        results: Sequence[Any],
        in_place: Sequence[bool],
    ) -> None:
        question, home, n = self._question, self._home, cores[0][0]
        dtypes = [self._dtype, INT32, self._dtype] if len(cores) == 3 else [self._dtype] * 2
        runs = [*map(self._run_of, operands, cores, dtypes, in_place)]
        targets = [each[self._region] for each in results] if self._region else results
        rooms = [x if in_place[-1] else empty(home, x.shape, x.dtype) for x in targets]
        statuses = rooms[-1] if question.return_info else empty(home, self._shape, INT32)
        if not n:
            copy(statuses, np.zeros(self._shape, INT32))
        elif self._launch(device, runs, cores, rooms, statuses) and not question.return_info:
            found = on_host(statuses).ravel()
            first = int((found != 0).argmax())
            entry = tuple(map(int, np.unravel_index(self._start + first, self._batch)))
            raise SingularError(question.is_positive, int(found[first]), entry)
        for target, room in () if in_place[-1] else zip(targets, rooms):
            copy(target, room)

    def _run_of(self, operand: Any, core: Shape, dtype: DType, stays: bool) -> Run:
        own = operand.shape[: len(operand.shape) - len(core)]
        if self._region and own:
            parts = zip(own, self._region[-len(own) :])
            region = [slice(None) if extent == 1 else part for extent, part in parts]
            operand = operand[(*region, *[slice(None)] * len(core))]
            own = operand.shape[: len(own)]
        if dtype == INT32 and core[0]:
            operand = self._checked_pivots(operand, core[0])
        if not stays:
            copy(staged := empty(self._home, operand.shape, dtype), operand)
            operand = staged
        if (step := entry_stride(own, operand.strides, self._shape)) is not None:
            return Run(operand, step)
        strides = [stride * (extent > 1) for extent, stride in zip(operand.shape, operand.strides)]
        strides = [0] * (len(self._shape) - len(own)) + strides
        spread = empty(self._home, self._shape + core, dtype)
        copy(spread, strided(operand, spread.shape, tuple(strides)))
        return Run(spread, math.prod(core) * dtype.itemsize)

    def _checked_pivots(self, pivots: Any, n: int) -> Any:
        if pivots.strides is None:
            pivots = np.asarray(pivots)
        if isinstance(pivots, np.ndarray):
            least, most = int(pivots.min()), int(pivots.max())
        else:
            with this_machine().gpu(self._home).computing():
                least, most = int(pivots.min()), int(pivots.max())
        if least < 0 or most >= n:
            raise jobs.stray_pivot("piv", least if least < 0 else most, n)
        return pivots

    def _launch(
        self,
        device: Device,
        runs: list[Run],
        cores: Sequence[Shape],
        rooms: Sequence[Any],
        statuses: Any,
    ) -> bool:
        question, home, dtype, count = self._question, self._home, self._dtype, self._count
        n, size, flags = cores[0][0], dtype.itemsize, jobs.flags_of(question)
        columns = math.prod(cores[-1][1:]) if flags & SOLVES else 0
        if n > LARGEST:
            arrays = [_entries(run, count, core) for run, core in zip(runs, cores)]
            return large.answer(question, device, arrays, rooms, statuses)
        firsts, steps = [0] * fields.FIELDS, [0] * fields.FIELDS

        def put(field: int, array: Any, step_bytes: int) -> None:
            firsts[field], steps[field] = address(array), step_bytes

        firsts[fields.ORDER], firsts[fields.COLUMNS] = n, columns
        put(fields.A, *runs[0])
        firsts[fields.A_DOWN : fields.A_ACROSS + 1] = runs[0].array.strides[-2:]
        put(fields.STATUS, statuses, 4)
        job = Job(flags, dtype, count, n, columns, None, firsts, steps)
        if not flags & SOLVES:
            put(fields.FACTOR, rooms[0], n * n * size)
            if flags & fields.LU:
                put(fields.PIVOTS, rooms[1], 4 * n)
            return jobs.launch(job, home)
        put(fields.B, *runs[-1])
        b_strides = runs[-1].array.strides[-len(cores[-1]) :]
        firsts[fields.B_DOWN : fields.B_ACROSS + 1] = (*b_strides, 0)[:2]
        put(fields.SOLUTION, rooms[0], n * columns * size)
        is_shared = count > 1 and not runs[0].step_bytes
        if len(runs) == 3:
            put(fields.PIVOTS, *runs[1])
        elif flags & FACTORISES and (is_shared or home != HOST):
            matrices = 1 if is_shared else count
            factors, pivots = (
                empty(home, (matrices, n, n), dtype),
                empty(home, (matrices, n), INT32),
            )
            put(fields.FACTOR, factors, n * n * size * (not is_shared))
            put(fields.PIVOTS, pivots, 4 * n * (not is_shared))
            if is_shared:
                return self._share_factor(job, rooms[0], statuses)
        return jobs.launch(job, home)

    def _share_factor(self, job: Job, solutions: Any, statuses: Any) -> bool:
        """One matrix is factorised once for all the right-hand sides."""
        if jobs.launch(job._replace(flags=job.flags & ~SOLVES, entries=1), self._home):
            status = on_host(statuses).flat[0]
            copy(statuses, np.full(statuses.shape, status))
            copy(solutions, np.full(solutions.shape, np.nan * job.dtype.type(1)))
            return True
        size = job.dtype.itemsize
        job.firsts[fields.A : fields.B] = job.firsts[fields.FACTOR], job.longest * size, size
        return jobs.launch(job._replace(flags=job.flags & ~FACTORISES), self._home)


def _entries(run: Run, count: int, core: Shape) -> Any:
    return strided(run.array, (count, *core), (run.step_bytes, *run.array.strides[-len(core) :]))

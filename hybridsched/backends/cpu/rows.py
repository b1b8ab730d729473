"""Makes the rows of many matrices orthogonal on this process's cores."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hybridsched.backends.cpu import jacobi
from hybridsched.backends.cpu.blas import limited_blas, run_on_cores
from hybridsched.backends.cpu.block_programs import c_kernel
from hybridsched.backends.host_memory import Array, HostPool
from hybridsched.backends.threads import Team
from hybridsched.errors import HybridschedError
from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.rows import (
    COLUMNS,
    LINE,
    PITCH,
    ROWS,
    UNSETTLED,
    WEIGHTS,
    Picks,
    Rows,
)
from hybridsched.model.blocks.stacks import Floats

_JACOBI_DOUBLES = 2**14  # beyond this, LAPACK's fewer operations outweigh its overheads
_COPIED_DOUBLES, _ROTATED_DOUBLES = 2**14, 2**15  # what is worth a thread
_FIELD = np.dtype(np.int64)


class CpuRows:
    """The workspace of some `Rows`."""

    def __init__(self, rows: Rows, team: Team, pool: HostPool) -> None:
        self._rows, self._team = rows, team
        room = pool.empty((rows.size + LINE,), np.dtype(float))
        self.workspace: Array = room[-room.ctypes.data // 8 % LINE :][: rows.size]

    def gather(self, tensor: Array, boxes: Ints, factors: Floats) -> None:
        self.workspace.fill(0)
        self._run(jacobi.gather, self._rows.size // _COPIED_DOUBLES, boxes, tensor, factors)

    def weigh(self) -> None:
        """What a GPU's own gathering does besides."""
        for number in range(len(self._rows.table)):
            self._weigh(number)

    def orthogonalise(self, share: float) -> Floats:
        """Gives the workspace's head. Whichever of LAPACK and Jacobi fails, the other tries."""
        table, head = self._rows.table, self.workspace[: self._rows.head]
        doubles = table[:, ROWS] * table[:, PITCH]
        is_rotated = table[:, COLUMNS] <= jacobi.MOST_COLUMNS
        is_small, shares = is_rotated & (doubles <= _JACOBI_DOUBLES), np.array([share])
        small, large = np.flatnonzero(is_small), np.flatnonzero(~is_small)
        threads = int(doubles[small] @ table[small, ROWS]) // _ROTATED_DOUBLES
        if not len(large):
            self._run(jacobi.orthogonalise, threads, small, head, shares)
            return self.mend()
        fields, kernel = self._fields(small, head, shares), c_kernel(jacobi.orthogonalise, _FIELD)
        entries = min(threads + 1, len(small), self._team.threads)
        self._with_lapack(large, [partial(kernel, fields.ctypes.data)] * entries)
        again = large[is_rotated[large] & (head[large] == UNSETTLED)]
        self._run(jacobi.orthogonalise, len(again), again, head, shares)
        return self.mend()

    def mend(self) -> Floats:
        """LAPACK goes on from where rotations gave up."""
        head, count = self.workspace[: self._rows.head], len(self._rows.table)
        if (is_unsettled := head[:count] == UNSETTLED).any():
            self._with_lapack(np.flatnonzero(is_unsettled))
            for n, m in self._rows.table[head[:count] == UNSETTLED][:1, [ROWS, COLUMNS]]:
                raise HybridschedError(f"no SVD converged on a matrix of {n} by {m}")
        return head

    def scatter(self, picks: Picks, isometry: Array, adjoint: Array) -> None:
        arrays = isometry, picks.factors, picks.rows, picks.scales, adjoint
        self._run(jacobi.scatter, self._rows.size // _COPIED_DOUBLES, picks.boxes, *arrays)

    def _fields(self, items: Ints, *arrays: Array) -> Ints:
        addresses = [x.ctypes.data for x in (self.workspace, self._rows.table, items, *arrays)]
        return np.array([0, len(items), self._rows.parts, *addresses], _FIELD)

    def _run(self, kernel: Any, threads: int, items: Ints, *arrays: Array) -> None:
        fields, threads = self._fields(items, *arrays), min(threads, len(items))
        run_on_cores(c_kernel(kernel, _FIELD), fields.ctypes.data, threads, self._team)

    def _with_lapack(self, numbers: Ints, others: Sequence[Callable[[], None]] = ()) -> None:
        """A matrix that is alone gets BLAS's threads."""
        jobs: list[Callable[[], None]] = [partial(self._svd, x) for x in numbers.tolist()]
        jobs += others
        with limited_blas(1 if len(jobs) > 1 else self._team.threads):
            self._team.run(lambda job: job(), jobs)

    def _weigh(self, number: int) -> float:
        view = self._rows.matrix(self.workspace, number)
        weight = self.workspace[number] = np.einsum("ijk,ijk", view, view)
        return float(weight)

    def _svd(self, number: int) -> None:
        rows, work = self._rows, self.workspace
        view, first = rows.matrix(work, number), rows.table[number, WEIGHTS]
        if not np.isfinite(self._weigh(number)):
            return
        with np.errstate(all="ignore"):
            x = view[:, 0] + 1j * view[:, 1] if rows.parts == 2 else view[:, 0]
            try:
                _, values, vectors = np.linalg.svd(x, full_matrices=False)
            except np.linalg.LinAlgError:
                work[number] = UNSETTLED
                return
            vectors *= values[:, None]
            view[len(values) :], work[first : first + len(view)] = 0, 0
            view[: len(values), 0], work[first : first + len(values)] = vectors.real, values**2
            if rows.parts == 2:
                view[: len(values), 1] = vectors.imag

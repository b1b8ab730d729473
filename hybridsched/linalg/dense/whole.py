"""A factorisation or a solve as one task."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybridsched.backends.bench import Bench, OnPiece, first_bad_pivot
from hybridsched.backends.cpu.blas import limited_blas
from hybridsched.cost import solvers
from hybridsched.cost.operation import Demand, Operand
from hybridsched.cost.procedure import Result, aligned, is_there, priced
from hybridsched.cost.profile import Device
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.linalg.dense.needs import as_matrix, is_usable, scratch_bytes
from hybridsched.linalg.dense.pivots import checked_pivots, row_order
from hybridsched.linalg.dense.sides import Tiling, strongest
from hybridsched.linalg.questions import Question
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.singular import SingularError
from hybridsched.planning.formulas.site import Site, Tileable
from hybridsched.runtime.solvers.benches import bench_on

_INTEGER = np.dtype(np.int32)
_FACTORISATIONS: dict[str, solvers.Name] = {
    **dict.fromkeys(("cholesky", "solve_positive"), "cholesky"),
    **dict.fromkeys(("lu_factor", "solve"), "lu"),
}
_PYTHON_S = {"cpu": 5e-5, "gpu": 1.5e-4}
_WORTH_SHARING_S = 0.25  # tiles cross between devices, and each waits for a diagonal one


@dataclass(frozen=True)
class Whole(Tileable):
    """The matrix has side `n`, and `b` has so many `columns`."""

    question: Question
    n: int
    columns: int
    scalar: DType
    is_vector: bool = False
    tile: int | None = None
    is_transposed: bool = False
    """Whether LU's result is its transpose, which is how LAPACK makes it."""

    @property
    def name(self) -> str:
        return self.question.kind

    @functools.cached_property
    def results(self) -> tuple[Result, ...]:
        question, n = self.question, self.n
        values = Result(self.input_shapes[-1], self.scalar)
        pivots = [Result((n,), _INTEGER)] * (question.kind == "lu_factor")
        return (values, *pivots, *[Result((), _INTEGER)] * question.return_info)

    @property
    def input_shapes(self) -> list[Shape]:
        question, n = self.question, self.n
        b = (n,) if self.is_vector else (n, self.columns)
        return [(n, n), *[(n,)] * (question.kind == "lu_solve"), *[b] * question.is_solve]

    @property
    def factorisation(self) -> solvers.Name | None:
        return _FACTORISATIONS.get(self.question.kind)

    @property
    def routine_name(self) -> solvers.Name:
        """The one that takes longest."""
        return (
            self.factorisation if self.factorisation and 4 * self.columns < self.n else "triangular"
        )

    @property
    def multiply_adds(self) -> int:
        n, name = self.n, self.factorisation
        return (
            n**3 // solvers.ROUTINES[name] if name else 0
        ) + self._sweeps * n * n * self.columns // 2

    @property
    def calibrated_dtype(self) -> DType | None:
        return self.scalar if self.multiply_adds >= solvers.CALIBRATED_MULTIPLY_ADDS else None

    @property
    def _sweeps(self) -> int:
        return self.question.is_solve * (1 if self.question.kind == "solve_triangular" else 2)

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        question, n, dtype, profile = self.question, self.n, self.scalar, device.profile
        matrix_bytes, b_bytes = (aligned(n * x * dtype.itemsize) for x in (n, self.columns))
        is_in_place = is_there(arrays[-1], device)
        if question.is_solve:
            is_read = not self.factorisation and is_usable(arrays[0], device, dtype, True)
            is_swapped = question.kind in ("solve", "lu_solve")
            is_copied = is_swapped and (question.trans or not is_usable(arrays[-2], device, dtype))
            nbytes = matrix_bytes * (not is_read) + b_bytes * ((not is_in_place) + bool(is_copied))
        else:
            is_read, nbytes = False, matrix_bytes * (not is_in_place)
        compute_s = _PYTHON_S[device.kind] + 2 * matrix_bytes / profile.permute.rate * (not is_read)
        compute_s += self._sweeps * solvers.triangular_s(n, self.columns, dtype, profile)
        if self.factorisation:
            compute_s += solvers.square_s(self.factorisation, n, dtype, profile)
        sizes = [math.prod(shape) * dtype.itemsize for shape in self.input_shapes]
        sizes.append(sum(each.nbytes for each in self.results))
        nbytes += scratch_bytes(device, n, dtype)
        return priced(self, device, arrays, sizes, compute_s, nbytes)

    def run(self, device: Device, arrays: Sequence[Any], on_piece: OnPiece) -> None:
        question, (a, *others, output) = self.question, arrays
        out, *integers = self.views(output)
        with contextlib.ExitStack() as stack:
            bench = stack.enter_context(bench_on(device.name, self.scalar, on_piece))
            if device.kind == "cpu" and (self.factorisation or 4 * self.columns >= self.n):
                threads = solvers.best_threads(
                    self.routine_name, self.n, self.scalar, device.profile
                )
                stack.enter_context(limited_blas(threads))
            room = bench.room_for(out := as_matrix(out))
            if question.is_solve:
                status = self._solve(bench, a, others, room)
            elif question.kind == "cholesky":
                bench.load(a, room)
                status = bench.cholesky(room, question.lower)
            else:
                early = None if self.is_transposed else out
                pivots, status, is_transposed, is_delivered = bench.factor(a, room, early)
                bench.store(pivots, integers[0])
                if is_transposed != self.is_transposed:
                    bench.transpose(room)
                room = out if is_delivered else room
            if question.return_info:
                bench.store(np.array(status, _INTEGER), integers[-1])
            elif status:
                raise SingularError(question.is_positive, status)
            if status and question.kind != "lu_factor":
                bench.spoil(room)
            bench.deliver(room, out)
        if on_piece:
            on_piece()

    def gains_from_tiles(self, devices: Sequence[Device], arrays: tuple[Operand, ...]) -> bool:
        """If the best devices have no room for it whole, or several of them would stand idle."""
        seconds = {}
        for device in devices:
            with contextlib.suppress(DeviceError, MemoryLimitError):
                seconds[device.name] = self.demand(device, arrays).total_s
        team = strongest(devices)
        team_s = min(seconds.get(each.name, math.inf) for each in team)
        is_wanted = team_s == math.inf or (len(team) > 1 and team_s > _WORTH_SHARING_S)
        return not seconds or (is_wanted and self.has_tiles_for(devices))

    def has_tiles_for(self, devices: Sequence[Device]) -> bool:
        return self._tiling(devices).is_possible

    def in_tiles(self, site: Site, inputs: Sequence[int]) -> Sequence[int]:
        from hybridsched.linalg.dense.graphs import TileGraph

        tiling, sides = self._tiling(site.devices), (self.tile, site.side_of(inputs[0]))
        side = width = tiling.checked(*sides)
        if self.question.kind == "solve":  # squares may be far wider than panels
            side = (tiling := replace(tiling, factorisation=None)).checked(self.tile)
        columns = None if self.is_vector else self.columns
        strip = tiling.strip(side, self.columns, bool(self.tile))
        graph = TileGraph(site, self.question, self.n, columns, self.scalar, side, strip)
        return graph.build(inputs, width)

    def _tiling(self, devices: Sequence[Device]) -> Tiling:
        return Tiling(self.factorisation, self.n, self.scalar, strongest(devices))

    def _solve(self, bench: Bench, a: Any, others: Sequence[Any], x: Any) -> int:
        (kind, lower, trans, unit, _), b = self.question, as_matrix(others[-1])
        if kind == "solve":
            pivots, status, is_flipped, _ = bench.factor(a, t := bench.empty(a.shape))
        elif kind == "solve_positive":
            t, is_flipped = bench.copy_of(a), False
            status = bench.cholesky(t, lower)
        else:
            pivots = checked_pivots(bench.on_host(others[0])) if kind == "lu_solve" else np.empty(0)
            is_flipped = a.strides is not None and abs(a.strides[0]) < abs(a.strides[1])
            t = a.T if is_flipped else a
            t = t if bench.is_usable(t) else bench.copy_of(t)
            status = 0 if unit else first_bad_pivot(bench.diagonal(t))
        if status:
            return status
        divide = functools.partial(_divide, bench, t, is_flipped)
        if kind == "solve_triangular":
            bench.load(b, x)
            divide(x, lower, trans, unit)
        elif kind in ("cho_solve", "solve_positive"):
            bench.load(b, x)
            divide(x, lower, 0 if lower else 2)
            divide(x, lower, 2 if lower else 0)
        elif trans:
            divide(swapped := bench.copy_of(b), False, trans)
            divide(swapped, True, trans, True)
            bench.scatter(x, row_order(pivots, self.n), swapped)
        else:
            bench.gather(
                x, b if bench.is_usable(b) else bench.copy_of(b), row_order(pivots, self.n)
            )
            divide(x, True, 0, True)
            divide(x, False, 0)
        return 0


def _divide(
    bench: Bench, t: Any, is_flipped: bool, x: Any, lower: bool, trans: int, unit: bool = False
) -> None:
    """With `is_flipped`, `t` holds the transpose. BLAS conjugates only what it transposes."""
    conjugates = is_flipped and trans == 2 and x.dtype.kind == "c"
    if conjugates:
        bench.conjugate(x)
    bench.substitute(t, x, lower != is_flipped, int(not trans) if is_flipped else trans, unit)
    if conjugates:
        bench.conjugate(x)

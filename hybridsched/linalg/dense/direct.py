"""Small matrices in host memory go straight to LAPACK, since routing them would take as long."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hybridsched.backends.bench import first_bad_pivot
from hybridsched.backends.cpu.blas import limited_blas
from hybridsched.backends.host_memory import Array
from hybridsched.cost.solvers import CALIBRATED_MULTIPLY_ADDS, best_threads
from hybridsched.errors import MemoryLimitError, SingularError
from hybridsched.linalg.dense.pivots import checked_pivots
from hybridsched.linalg.dense.whole import Whole
from hybridsched.linalg.questions import Question
from hybridsched.model.units import MIB
from hybridsched.runtime import placement
from hybridsched.runtime.lazy.local import dense_operand
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.request import Options
from hybridsched.runtime.solvers.records import know_solvers

Direct = Callable[..., tuple[Any, ...]]
_Outcome = tuple[tuple[Array, ...], int]

_LARGEST_BYTES = 2 * MIB  # from here, our threads repay their start in copying
_CLEAR_LEAD = 1.3  # a closer race with a GPU is settled by the clock
_UNTHREADED_SIDE = 96  # up to here OpenBLAS keeps to one thread by itself


def direct_call(work: Whole, device: str) -> Direct | None:
    """None unless the work is small, and the cores are sure to finish it first."""
    n, dtype = work.n, work.scalar
    nbytes = n * max(n, work.columns) * dtype.itemsize
    if device == "gpu" or nbytes > _LARGEST_BYTES or 0 in work.results[0].shape:
        return None
    threads = 1
    if work.multiply_adds >= CALIBRATED_MULTIPLY_ADDS:
        shapes = (*work.input_shapes, work.shape)
        arrays, seconds = tuple([dense_operand(shape, dtype) for shape in shapes]), {}
        for each in placement.usable_devices(Options(device=device)):
            know_solvers(each.name, dtype)
            with contextlib.suppress(MemoryLimitError):
                seconds[each.name] = work.demand(each, arrays).total_s
        if _CLEAR_LEAD * seconds.pop(CPU, math.inf) > min(seconds.values(), default=math.inf):
            return None
        threads = best_threads(work.routine_name, n, dtype, this_machine().profile(CPU))
    call = _Call(work.question, dtype.char)
    return call if max(n, work.columns) <= _UNTHREADED_SIDE else functools.partial(call.on, threads)


class _Call:
    def __init__(self, question: Question, code: str) -> None:
        from scipy.linalg import lapack

        from hybridsched.backends.cpu.lapack import LETTERS

        names = "getrf", "getrs", "potrf", "potrs", "trtrs"
        self._lapack = {name: getattr(lapack, LETTERS[code] + name) for name in names}
        self._question, self._run = question, getattr(self, f"_{question.kind}")

    def __call__(self, *operands: Array) -> tuple[Any, ...]:
        results, status = self._run(*operands)
        if self._question.return_info:
            if status and self._question.kind != "lu_factor":
                results[0][...] = np.nan
            return (*results, np.int32(status))
        if status:
            raise SingularError(self._question.is_positive, status)
        return results

    def on(self, threads: int, *operands: Array) -> tuple[Any, ...]:
        with limited_blas(threads):
            return self(*operands)

    def _cholesky(self, a: Array) -> _Outcome:
        """The transpose's other factor, which spares C order a transposing copy."""
        factor, status = self._lapack["potrf"](a.T, not self._question.lower)
        diagonal = factor.diagonal()[: status - 1 if status else None]
        return (factor.T,), first_bad_pivot(diagonal) or status

    def _lu_factor(self, a: Array) -> _Outcome:
        lu, pivots, _ = self._lapack["getrf"](a)
        return (lu, pivots), first_bad_pivot(lu.diagonal())

    def _solve(self, a: Array, b: Array) -> _Outcome:
        (lu, pivots), status = self._lu_factor(a)
        return self._lapack["getrs"](lu, pivots, b, self._question.trans)[:1], status

    def _solve_positive(self, a: Array, b: Array) -> _Outcome:
        (factor,), status = self._cholesky(a)
        return self._lapack["potrs"](factor, b, self._question.lower)[:1], status

    def _cho_solve(self, factor: Array, b: Array) -> _Outcome:
        x, _ = self._lapack["potrs"](factor, b, self._question.lower)
        return (x,), first_bad_pivot(factor.diagonal())

    def _lu_solve(self, lu: Array, pivots: Array, b: Array) -> _Outcome:
        x, _ = self._lapack["getrs"](lu, checked_pivots(pivots), b, self._question.trans)
        return (x,), first_bad_pivot(lu.diagonal())

    def _solve_triangular(self, a: Array, b: Array) -> _Outcome:
        _, lower, trans, unit, _ = self._question
        x, _ = self._lapack["trtrs"](a, b, lower, trans, unit)
        return (x,), 0 if unit else first_bad_pivot(a.diagonal())

"""Small matrices in host memory go straight to LAPACK, since routing them would take as long."""

import contextlib
import functools
import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.backends.bench import first_bad_pivot
from hybridsched.backends.cpu.blas import limited_blas
from hybridsched.backends.host_memory import Array
from hybridsched.cost.solvers import best_threads
from hybridsched.errors import MemoryLimitError
from hybridsched.linalg.dense.pivots import checked_pivots
from hybridsched.linalg.dense.whole import Whole
from hybridsched.linalg.questions import Question
from hybridsched.model.singular import SingularError
from hybridsched.model.units import MIB
from hybridsched.runtime import placement
from hybridsched.runtime.lazy.local import dense_operand
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.request import Options
from hybridsched.runtime.solvers.records import know_solvers
from hybridsched.scheduling.feedback import Chooser

Direct = Callable[..., tuple[Any, ...]]
_Outcome = tuple[tuple[Array, ...], int]

_LARGEST_BYTES = 2 * MIB  # from here, our threads repay their start in copying
_SUMS = {"f": "sasum", "d": "dasum", "F": "scasum", "D": "dzasum"}
_CONTESTED = 2.0  # a closer race with a GPU is settled by the clock
_SHARE_OF_TASK = 0.8  # of a routed task's time on the cores, which has more copies and Python
# Up to these sides OpenBLAS keeps to one thread by itself, which spares us limiting it.
_UNTHREADED_SIDE, _UNTHREADED_LU_SIDES = 32, {"f": 140, "c": 99}


def direct_call(work: Whole, device: str, routed: Direct) -> Direct | None:
    """None unless the work is small and the cores may finish it first. `routed` is their rival."""
    n, dtype = work.n, work.scalar
    nbytes = n * max(n, work.columns) * dtype.itemsize
    if device == "gpu" or nbytes > _LARGEST_BYTES or 0 in work.results[0].shape:
        return None
    call = _Call(work.question, dtype.char)
    if work.calibrated_dtype is None:
        is_lu = work.factorisation == "lu" and work.columns <= _UNTHREADED_SIDE
        side = _UNTHREADED_LU_SIDES[dtype.kind] if is_lu else _UNTHREADED_SIDE
        return call if max(n, work.columns) <= side else functools.partial(call.on, 1)
    shapes = (*work.input_shapes, work.shape)
    arrays, seconds = tuple([dense_operand(shape, dtype) for shape in shapes]), {}
    for each in placement.usable_devices(Options(device=device)):
        know_solvers(each.name, dtype)
        with contextlib.suppress(MemoryLimitError):
            seconds[each.name] = work.demand(each, arrays).total_s
    cores_s, gpu_s = seconds.pop(CPU, math.inf), min(seconds.values(), default=math.inf)
    threads = best_threads(work.routine_name, n, dtype, this_machine().profile(CPU))
    on_cores = functools.partial(call.on, threads)
    if max(cores_s, gpu_s) > _CONTESTED * min(cores_s, gpu_s):
        return on_cores if cores_s < gpu_s else None
    return _Race({on_cores: _SHARE_OF_TASK * cores_s, routed: gpu_s})


class _Race:
    """Repeated calls keep to the way that the clock prefers."""

    def __init__(self, predicted_s: dict[Direct, float]) -> None:
        self._ways = sorted(predicted_s, key=predicted_s.__getitem__)
        self._chooser = Chooser(sorted(predicted_s.values()))

    def __call__(self, *operands: Array) -> tuple[Any, ...]:
        choice, start_s = self._chooser.choice, perf_counter()
        results = self._ways[choice](*operands)
        self._chooser.observe(choice, perf_counter() - start_s)
        return results


class _Call:
    def __init__(self, question: Question, code: str) -> None:
        from scipy.linalg import blas, lapack

        from hybridsched.backends.cpu.lapack import LETTERS

        names = "getrf", "getrs", "potrf", "potrs", "trtrs"
        self._lapack = {name: getattr(lapack, LETTERS[code] + name) for name in names}
        self._asum = getattr(blas, _SUMS[code])  # the quickest look at a diagonal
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
        lu, pivots, status = self._lapack["getrf"](a)
        is_good = not status and math.isfinite(self._asum(lu.T.ravel(), len(a), 0, len(a) + 1))
        return (lu, pivots), 0 if is_good else first_bad_pivot(lu.diagonal())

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

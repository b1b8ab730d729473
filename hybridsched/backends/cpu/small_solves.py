"""Small factorisations and solves on the cores: through libraries until compiled loops pay."""

import cmath
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from hybridsched.backends import small_solves as fields
from hybridsched.backends.cpu.blas import blas_threads, limited_blas
from hybridsched.backends.cpu.compiling import Savings
from hybridsched.backends.host_memory import Array
from hybridsched.backends.small_solves import CHOLESKY, FACTORISES, LOWER, LU, SOLVES, Job
from hybridsched.backends.threads import Team
from hybridsched.model.dtypes import DType

_LOADING_S = 0.4  # Numba, and the loops from its cache
_ELEMENT_S, _MULTIPLY_ADD_S = 2e-9, 1e-10
_STACKED_CALL_S, _LISTED_CALL_S = 8e-6, 3e-5  # of SciPy, for each matrix
_NUMPY_FLAGS = CHOLESKY | FACTORISES, LU | FACTORISES | SOLVES
_LEAST_SHARE_S, _SHARES_PER_THREAD = 1e-4, 4
_MOST_NUMPY_ELEMENTS = 2**20  # its temporary arrays are not counted
_INT32 = np.dtype(np.int32)


def run(job: Job, team: Team) -> bool:
    """Whether any status is not 0."""
    work_s, suits_numpy = _work_s(job), _suits_numpy(job)
    call_s = 0.0 if suits_numpy else _STACKED_CALL_S if job.table is None else _LISTED_CALL_S
    saving_s = job.entries * call_s + work_s * (1 - 1 / team.threads)
    if _savings(job.dtype).repay(saving_s):
        return _with_loops(job, team, work_s)
    _savings(job.dtype).miss(saving_s)
    return not (suits_numpy and _with_numpy(job)) and _with_scipy(job)


@functools.cache
def _savings(dtype: DType) -> Savings:
    return Savings(_LOADING_S)


def _work_s(job: Job) -> float:
    """Roughly, on one core."""
    rows = (job.longest, job.widest) if job.table is None else job.table[:2].astype(float)
    depth = rows[0] / 4 * bool(job.flags & FACTORISES) + rows[1]
    seconds = (rows[0] + 2) ** 2 * (_ELEMENT_S + depth * _MULTIPLY_ADD_S)
    return float(job.entries * seconds if job.table is None else np.sum(seconds))


def _with_loops(job: Job, team: Team, work_s: float) -> bool:
    from hybridsched.backends.cpu import lapack
    from hybridsched.backends.cpu.small_solves_loops import COLUMNS_AT_ONCE, ROUTINES, solve_range

    letter, n = lapack.LETTERS[job.dtype.char], job.longest
    routines = np.array([lapack.address_of(letter + name) for name in ROUTINES], np.int64)
    is_stack = job.table is None
    table = np.array([job.firsts, job.steps], np.int64) if job.table is None else job.table
    shares = int(min(work_s / _LEAST_SHARE_S, job.entries))
    threads = min(team.threads, blas_threads() or team.threads, shares) if shares > 1 else 1
    counter, failures = np.zeros(1, np.int64), []
    # A table's large matrices come first, so small turns let its threads end together.
    turn = max(job.entries // (threads * _SHARES_PER_THREAD * (1 if is_stack else 32)), 1)

    def work(_: object) -> None:
        room = np.empty(n * (n + 1 + min(job.widest, COLUMNS_AT_ONCE)), job.dtype)
        arguments = job.flags, is_stack, job.entries, turn, counter, table, routines, room
        failures.append(solve_range(*arguments))

    if threads == 1 and n <= fields.LARGEST_TINY:
        work(None)
    else:
        with limited_blas(1):
            team.run(work, range(threads))
    return any(failures)


def _suits_numpy(job: Job) -> bool:
    """It would widen single precision, and so miss pivots that round to 0."""
    elements = job.entries * job.longest * (job.longest + job.widest)
    is_known = job.flags & ~LOWER in _NUMPY_FLAGS and job.dtype.char in "dD"
    return is_known and job.table is None and elements <= _MOST_NUMPY_ELEMENTS


def _with_numpy(job: Job) -> bool:
    """False if any matrix may have failed, since NumPy does not say which."""
    a, b, result, _, statuses = _stack(job, job.entries, job.firsts, job.steps)
    try:
        if job.flags & SOLVES:
            result[...] = np.linalg.solve(a, b)
        elif job.flags & LOWER:
            result[...] = np.linalg.cholesky(a)
        else:
            result[...] = np.linalg.cholesky(a.swapaxes(1, 2)).swapaxes(1, 2)
    except np.linalg.LinAlgError:
        return False
    statuses[...] = 0
    is_finite = np.isfinite(result).all() and (not job.flags & SOLVES or np.isfinite(a).all())
    return bool(result.size and is_finite)


def _with_scipy(job: Job) -> bool:
    flags, any_failed = job.flags, False
    potrf, getrf, potrs, getrs, trtrs = _wrappers(job.dtype)
    is_lower, is_unit = bool(flags & LOWER), bool(flags & fields.UNIT)
    trans = bool(flags & fields.TRANSPOSED) + bool(flags & fields.CONJUGATED)
    spoilt = complex(np.nan, np.nan) if job.dtype.kind == "c" else np.nan
    for a, b, result, pivots, status in _entries(job):
        bad, swaps = 0, pivots
        if flags & FACTORISES and len(a):
            if flags & CHOLESKY:
                a, bad = potrf(a, is_lower)
            else:
                a, swaps, _ = getrf(a)
        diagonal = [] if is_unit else a.diagonal().tolist()[: bad - 1 if bad else None]
        if 0 in diagonal or not cmath.isfinite(sum(diagonal)):
            bad = next((i + 1 for i, x in enumerate(diagonal) if not x or x - x), bad)
        status[0], any_failed = bad, any_failed or bad > 0
        if flags & LU and not flags & SOLVES:
            result[...], pivots[...] = a, swaps
        elif bad or not result.size:
            result[...] = spoilt
        elif not flags & SOLVES:
            result[...] = a
        elif flags & CHOLESKY:
            result[...] = potrs(a, b, is_lower)[0]
        elif flags & LU:  # which changes the pivots while it runs
            result[...] = getrs(a, swaps.copy(), b, trans)[0]
        else:
            result[...] = trtrs(a, b, is_lower, trans, is_unit)[0]
    return any_failed


@functools.cache
def _wrappers(dtype: DType) -> Any:
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(("potrf", "getrf", "potrs", "getrs", "trtrs"), dtype=dtype)


def _entries(job: Job) -> Iterator[tuple[Any, ...]]:
    """Each one's matrix, right-hand side, result, pivots and status."""
    if job.table is None:
        yield from zip(*_stack(job, job.entries, job.firsts, job.steps))
        return
    for firsts in job.table.T.tolist():
        yield from zip(*_stack(job, 1, firsts, [0] * fields.FIELDS))


def _stack(job: Job, count: int, firsts: list[int], steps: list[int]) -> tuple[Any, ...]:
    n, columns, dtype = firsts[fields.ORDER], firsts[fields.COLUMNS], job.dtype

    def view(field: int, dtype: DType, shape: tuple[int, ...], *strides: int) -> Any:
        if not firsts[field] or 0 in shape:
            return np.empty((count, *shape), dtype) if 0 in shape else [None] * count
        return _array_at(firsts[field], dtype, (count, *shape), (steps[field], *strides))

    result, width = (fields.SOLUTION, columns) if job.flags & SOLVES else (fields.FACTOR, n)
    return (
        view(fields.A, dtype, (n, n), firsts[fields.A_DOWN], firsts[fields.A_ACROSS]),
        view(fields.B, dtype, (n, columns), firsts[fields.B_DOWN], firsts[fields.B_ACROSS]),
        view(result, dtype, (n, width), width * dtype.itemsize, dtype.itemsize),
        view(fields.PIVOTS, _INT32, (n,), 4),
        view(fields.STATUS, _INT32, (1,), 4),
    )


def _array_at(address: int, dtype: DType, shape: Any, strides: Any) -> Array:
    interface = {"data": (address, False), "shape": shape, "strides": strides, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": dtype.str}))

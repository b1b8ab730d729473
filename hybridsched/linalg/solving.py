"""Factorisations and solves, with the arguments of `scipy.linalg`.

Inputs never change, and a NaN that a factorisation meets is a bad pivot, so SciPy's `overwrite_a`,
`overwrite_b` and `check_finite` are accepted and have no effect.
"""

import numbers
from typing import Any, TypedDict, Unpack

import numpy as np

from hybridsched.errors import InputError
from hybridsched.linalg import dense
from hybridsched.linalg.questions import Kind, Question
from hybridsched.linalg.settings import OnReport, parse_settings
from hybridsched.runtime.arrays import Blocked, as_operand
from hybridsched.runtime.lazy.array import Lazy


class Keywords(TypedDict, total=False):
    device: str
    memory_limit: int | str | None
    cluster: Any
    report: OnReport
    tile: int | None
    return_info: bool


_ARRAYS = frozenset({np.ndarray, Lazy})
_TRANS: dict[Any, int] = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}
_ASSUMED: dict[str | None, Kind] = {
    **dict.fromkeys((None, "gen", "general"), "solve"),
    **dict.fromkeys(("pos", "positive definite"), "solve_positive"),
    **dict.fromkeys(("lower triangular", "upper triangular"), "solve_triangular"),
}


def cholesky(
    a: Any,
    lower: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    **keywords: Unpack[Keywords],
) -> Any:
    """The lower factor L of `a = L @ L.conj().T`, or the upper. Only that triangle is read.

    Leading axes, or a list of matrices, are a batch. The keywords, here and in the other
    factorisations and solves, are `device`, `memory_limit` and `cluster` as for `matmul`; `report`,
    which is called with the routes and copies; `tile`, a side that forces a graph of tiles; and
    `return_info`, which adds a status for each matrix in place of a `SingularError`.
    """
    return _answer("cholesky", bool(lower), 0, False, (a,), **keywords)


def lu_factor(
    a: Any, overwrite_a: bool = False, check_finite: bool = True, **keywords: Unpack[Keywords]
) -> Any:
    """`(lu, piv)` of a square matrix with partial pivoting, as `scipy.linalg.lu_solve` takes it."""
    return _answer("lu_factor", True, 0, False, (a,), **keywords)


def lu_solve(
    lu_and_piv: Any,
    b: Any,
    trans: int | str = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
    **keywords: Unpack[Keywords],
) -> Any:
    """Solve with a factored matrix, its transpose (`trans=1`) or its conjugate transpose (2)."""
    lu, pivots = _pair(lu_and_piv, "(lu, piv), as lu_factor gives it")
    return _answer("lu_solve", True, _trans(trans), False, (lu, pivots, b), **keywords)


def cho_solve(
    c_and_lower: Any,
    b: Any,
    overwrite_b: bool = False,
    check_finite: bool = True,
    **keywords: Unpack[Keywords],
) -> Any:
    """Solve with a Cholesky factor, given with its side: `cho_solve((cholesky(a), True), b)`."""
    factor, lower = _pair(c_and_lower, "(factor, lower), such as (cholesky(a), True)")
    if type(lower) is np.ndarray and lower.dtype == bool and len(sides := np.unique(lower)) == 1:
        lower = sides[0]  # SciPy's cho_factor gives one for each matrix of a batch
    if not isinstance(lower, int | np.integer | np.bool_):
        raise InputError("cho_solve takes (factor, lower), where lower is True or False")
    return _answer("cho_solve", bool(lower), 0, False, (factor, b), **keywords)


def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """`x` of `a @ x = b`, by LU or, with `assume_a="pos"`, by Cholesky of the triangle `lower`."""
    if not isinstance(assume_a, str | None) or (kind := _ASSUMED.get(assume_a)) is None:
        known = ", ".join(repr(each) for each in _ASSUMED if each)
        raise InputError(f"assume_a must be one of {known}, not {assume_a!r:.80}")
    if transposed and kind == "solve_positive":
        raise InputError("transposed does not go with assume_a='pos'")
    lower = assume_a == "lower triangular" if kind == "solve_triangular" else bool(lower)
    return _answer(kind, lower or kind == "solve", int(bool(transposed)), False, (a, b), **keywords)


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    **keywords: Unpack[Keywords],
) -> Any:
    """Solve with one triangle of `a`, by default the upper. The other is not read."""
    flags = bool(lower), _trans(trans), bool(unit_diagonal)
    return _answer("solve_triangular", *flags, (a, b), **keywords)


def _answer(
    kind: Kind,
    lower: bool,
    trans: int,
    unit_diagonal: bool,
    operands: tuple[Any, ...],
    *,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
    report: OnReport = None,
    tile: int | None = None,
    return_info: bool = False,
    **unknown: Any,
) -> Any:
    if unknown:
        raise InputError(f"{kind.removesuffix('_positive')} has no keyword {min(unknown)!r}")
    question = Question(kind, lower, trans, unit_diagonal, bool(return_info))
    settings = parse_settings(device, memory_limit, cluster, report)
    if tile is not None and not (isinstance(tile, numbers.Integral) and tile > 0):
        raise InputError(f"tile must be a whole number above 0, not {tile!r:.80}")
    is_list = type(operands[0]) is not np.ndarray and _is_list(operands[0])
    if not (is_list or _ARRAYS.issuperset(map(type, operands))):
        names = ("a", "piv", "b") if kind == "lu_solve" else ("a", "b")
        operands = tuple(map(_array, operands, names))
    if not (is_list or operands[0].ndim > 2 or operands[-1].ndim > 2):
        results = dense.answer(question, operands, settings, tile and int(tile))
    elif tile is None:
        from hybridsched.linalg.batches import answer_list, answer_stack

        results = (answer_list if is_list else answer_stack)(question, operands, settings)
    else:
        raise InputError("tile is for one matrix, not for a batch")
    return results[0] if len(results) == 1 else results


def _is_list(a: Any) -> bool:
    """Nested lists of numbers are arrays, as they are to NumPy."""
    return isinstance(a, list | tuple) and (not a or getattr(a[0], "ndim", 0) == 2)


def _array(value: Any, name: str) -> Any:
    if isinstance(value, Blocked):
        raise InputError(f"{name} is a block tensor; give its to_dense()")
    return value if type(value) is Lazy else as_operand(value, name)


def _pair(value: Any, form: str) -> tuple[Any, Any]:
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise InputError(f"the first argument must be the pair {form}")
    return value[0], value[1]


def _trans(trans: Any) -> int:
    if not isinstance(trans, int | np.integer | str) or trans not in _TRANS:
        raise InputError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r:.80}")
    return _TRANS[trans]

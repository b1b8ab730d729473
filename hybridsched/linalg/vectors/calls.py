"""The public matrix-vector products."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.linalg.lists import multiply_lists
from hybridsched.linalg.settings import OnReport, Settings, parse_settings
from hybridsched.linalg.vectors import products
from hybridsched.model.panels import LOWER, PLAIN, UPPER
from hybridsched.runtime.arrays import as_operand, is_cupy
from hybridsched.runtime.sparse import as_sparse, is_sparse

if TYPE_CHECKING:
    from hybridsched.linalg.vectors.operators import Operator

_MADE_FOR = {PLAIN: "gemv", LOWER: "symv", UPPER: "symv", None: "spmv"}


def gemv(
    a: Any,
    x: Any,
    *,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
    report: OnReport = None,
) -> Any:
    """The matrix `a` times the vector `x`. Leading axes, or two lists, are a batch.

    Views of submatrices are read where they lie. A resident matrix that is given with a `cluster`
    is spread over its workers, and stays there for later calls.
    """
    return _product(a, x, PLAIN, parse_settings(device, memory_limit, cluster, report))


def symv(
    a: Any,
    x: Any,
    lower: bool = True,
    *,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
    report: OnReport = None,
) -> Any:
    """`gemv` for a symmetric or Hermitian matrix, of which only one triangle is read.

    The imaginary part of the diagonal is taken to be zero.
    """
    return _product(a, x, _triangle(lower), parse_settings(device, memory_limit, cluster, report))


def spmv(
    a: Any,
    x: Any,
    *,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
    report: OnReport = None,
) -> Any:
    """A SciPy BSR matrix, or what `put` made of one, times the vectors along the last axis of `x`.

    A resident matrix that is given with a `cluster` is spread over its workers, and stays there.
    """
    return _product(a, x, None, parse_settings(device, memory_limit, cluster, report))


def operator(
    a: Any,
    *,
    hermitian: bool = False,
    lower: bool = True,
    members: int | None = None,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
    report: OnReport = None,
) -> "Operator":
    """A resident copy of a dense or BSR matrix, as a `scipy.sparse.linalg.LinearOperator`.

    If a dense one is `hermitian`, only one triangle is read. With a `cluster` or a number of
    `members`, its rows are spread over a `Group`, in which `run` can keep a whole solver.
    """
    from hybridsched.linalg.vectors.operators import Operator

    settings = parse_settings(device, memory_limit, cluster, report)
    if is_sparse(a):
        if hermitian:
            raise InputError("hermitian is for dense matrices; a sparse one needs both triangles")
        return Operator(as_sparse(a), None, members, settings)
    a, form = as_operand(products.operand(a, "a"), "a"), _triangle(lower) if hermitian else PLAIN
    if len(a.shape) != 2:
        raise InputError(f"an operator is one matrix, but a has shape {a.shape}")
    products.check_matrices(a.shape, form)
    return Operator(a, form, members, settings)


def _triangle(lower: Any) -> int:
    if not isinstance(lower, int | np.bool_ | np.integer):
        raise InputError(f"lower must be True or False, not {lower!r:.80}")
    return LOWER if lower else UPPER


def _product(a: Any, x: Any, form: int | None, settings: Settings) -> Any:
    if type(a) is not np.ndarray:
        if isinstance(a, list | tuple) and _is_batch(a, x):
            return _of_lists(a, x, form, settings)
        module = sys.modules.get(f"{__package__}.operators")
        if module and isinstance(a, module.Operator):
            if _MADE_FOR[a._form] != _MADE_FOR[form]:
                raise InputError(f"this operator was made for {_MADE_FOR[a._form]}")
            if (a._form, form) == (LOWER, UPPER):
                raise InputError("this operator keeps the lower triangle, so lower must be True")
            return a._product(x, settings.report)
        if form is not None and is_sparse(a):
            raise InputError("a is sparse, so it is for spmv")
    x = products.operand(x, "x")
    if form is None:
        return products.sparse_product(as_sparse(a), x, settings)
    return products.dense_product(products.operand(a, "a"), x, form, settings)


def _is_batch(a: Any, x: Any) -> bool:
    """Nested lists of numbers are arrays, as they are to NumPy."""
    return isinstance(x, list | tuple) and (not a or len(getattr(a[0], "shape", ())) == 2)


def _of_lists(a: Any, x: Any, form: int | None, settings: Settings) -> list[Any]:
    if len(a) != len(x):
        raise InputError(f"a has {len(a):,} matrices but x has {len(x):,} vectors")
    if form == PLAIN and a and settings.report is None and _share_a_launch(a, x):
        columns = [each[:, None] for each in x]
        return [y[:, 0] for y in multiply_lists(a, columns, None, *settings[:2])]
    results = []
    for number, (matrix, vector) in enumerate(zip(a, x)):
        try:
            results.append(_product(matrix, vector, form, settings))
        except InputError as error:
            raise type(error)(f"entry {number}: {error}") from None
    return results


def _share_a_launch(a: Any, x: Any) -> bool:
    """Any others go one by one, which also names what is wrong with them."""
    kind = type(a[0])
    if not (kind is np.ndarray or is_cupy(a[0])) or (dtype := a[0].dtype).char not in "fdFD":
        return False
    return all(
        type(matrix) is type(vector) is kind
        and matrix.dtype == vector.dtype == dtype
        and matrix.ndim == 2
        and matrix.shape[1:] == vector.shape
        for matrix, vector in zip(a, x)
    )

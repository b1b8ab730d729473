"""Matrix products."""

import functools
from typing import Any

import numpy as np

from hybridsched.api import contract
from hybridsched.checks import checked_cluster
from hybridsched.errors import InputError
from hybridsched.linalg.lists import is_matrix_list, multiply_lists
from hybridsched.model.network import Shape
from hybridsched.runtime.arrays import as_operand
from hybridsched.runtime.lazy.array import Lazy
from hybridsched.runtime.request import parse_options
from hybridsched.runtime.waiting import result_of


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    dtype: Any = None,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
) -> Any:
    """`numpy.matmul`, on whichever device finishes first. Leading axes are a broadcast batch.

    Two lists of matrices, which may all differ in size, give the list of their products; `out` is
    then a list too. The keywords and the kinds of array are those of `contract`. With a `cluster`,
    its workers compute the result.
    """
    if type(a) is not np.ndarray or type(b) is not np.ndarray:
        if is_matrix_list(a, b):
            options = parse_options(dtype, "auto", device, memory_limit)
            return multiply_lists(a, b, out, options, checked_cluster(cluster))
        a, b = (x if type(x) is Lazy else as_operand(x, name) for x, name in ((a, "a"), (b, "b")))
    equation = _equation(a.shape, b.shape)
    if cluster is None or checked_cluster(cluster) is None:
        return contract(
            equation, a, b, out=out, dtype=dtype, device=device, memory_limit=memory_limit
        )
    keywords = {"dtype": dtype, "device": device, "memory_limit": memory_limit}
    return result_of(cluster.submit(equation, a, b, out=out, **keywords))


@functools.lru_cache(maxsize=1024)
def _equation(a: Shape, b: Shape) -> str:
    if not a or not b:
        raise InputError(f"{'b' if a else 'a'} is a scalar; matmul takes vectors and matrices")
    shapes = f"a has shape {a} and b has shape {b}"
    if a[-1] != (rows := b[-min(len(b), 2)]):
        raise InputError(f"{shapes}: rows of {a[-1]} cannot multiply columns of {rows}")
    if any(x != y and 1 not in (x, y) for x, y in zip(reversed(a[:-2]), reversed(b[:-2]))):
        raise InputError(f"{shapes}: the batches {a[:-2]} and {b[:-2]} do not broadcast")
    left, right = "i" * (len(a) > 1), "k" * (len(b) > 1)
    return f"...{left}j,...j{right}->...{left}{right}"

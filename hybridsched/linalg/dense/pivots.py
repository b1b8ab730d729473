"""LU's pivots: row i was swapped with row `pivots[i]`, for each i in turn."""

import numpy as np

from hybridsched.backends.host_memory import Array
from hybridsched.errors import InputError


def checked_pivots(pivots: Array) -> Array:
    """A copy of a caller's, which LAPACK would follow out of the matrix."""
    if (is_wrong := (pivots < 0) | (pivots >= len(pivots))).any():
        at = int(is_wrong.argmax())
        raise InputError(
            f"piv[{at}] is {pivots[at]}, but pivots are rows from 0 to {len(pivots) - 1}"
        )
    return pivots.astype(np.int32)


def row_order(pivots: Array, rows: int) -> Array:
    """Which of so many rows lies where after the swaps."""
    from hybridsched.backends.cpu.lapack import order_of

    return order_of(pivots, rows)

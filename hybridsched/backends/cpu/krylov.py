"""An orthonormal basis in the first rows of a host array."""

import contextlib
import math

import numpy as np

from hybridsched.backends.cpu.blas import limited_blas
from hybridsched.backends.host_memory import Array

MOST_ROWS = 1000
_SHARED_BYTES = 2**19  # a shorter vector is done before BLAS's threads have met


def append(rows: Array, count: int, vector: Array) -> tuple[float, float]:
    """Makes the next row. Gives the vector's overlap with the last, and the norm of what is new.

    One pass would let errors grow, so the rows that Lanczos expects to overlap go first.
    """
    out, last = rows[count], rows[max(count - 2, 0) : count]
    threads = limited_blas(1) if out.nbytes < _SHARED_BYTES else contextlib.nullcontext()
    with threads, np.errstate(all="ignore"):
        overlaps = _overlaps(last, vector)
        np.subtract(vector, overlaps @ last, out=out)
        out -= _overlaps(rows[:count], out) @ rows[:count]
        length = math.sqrt(abs(np.vdot(out, out)))
        out *= 1 / length if length else 0
    return overlaps[-1].real.item() if count else 0.0, length


def combine(rows: Array, weights: Array, out: Array) -> None:
    np.matmul(weights.astype(rows.dtype), rows[: len(weights)], out=out)


def _overlaps(rows: Array, vector: Array) -> Array:
    return (rows @ vector.conj()).conj()

"""A launch of small factorisations or solves, as the kernels of both devices read it.

Each matrix has these fields. `A`, `B`, `FACTOR`, `PIVOTS`, `SOLUTION` and `STATUS` are addresses.
The first two are followed by their strides in bytes, and the others are contiguous. On a GPU
`STATUS` may be 0, for none.
"""

from typing import NamedTuple

from hybridsched.backends.host_memory import Array
from hybridsched.model.dtypes import DType

FIELDS = 12
ORDER, COLUMNS, A, A_DOWN, A_ACROSS, B, B_DOWN, B_ACROSS, FACTOR, PIVOTS, SOLUTION, STATUS = range(
    FIELDS
)

LOWER, TRANSPOSED, CONJUGATED, UNIT, CHOLESKY, LU, FACTORISES, SOLVES = (2**i for i in range(8))
"""Flags. Without `CHOLESKY` or `LU` the matrix is a triangle. With both `FACTORISES` and `SOLVES`,
a GPU needs room at `FACTOR` and `PIVOTS`, and the cores do not."""

LARGEST = 512
"""The order up to which there are kernels."""
LARGEST_TINY = 32
"""The order up to which a GPU has quicker kernels for contiguous stacks."""


class Job(NamedTuple):
    flags: int
    dtype: DType
    entries: int
    longest: int
    """The largest order, from 1. In a table, others may be 0."""
    widest: int
    """The most columns of a right-hand side."""
    table: Array | None
    """A row for each field. None for a stack, whose fields rise from `firsts` in `steps`."""
    firsts: list[int]
    steps: list[int]

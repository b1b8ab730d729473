"""Rectangles of a dense matrix, which multiply a vector one at a time."""

from typing import NamedTuple

LOWER, UPPER, PLAIN, TRANSPOSED = range(4)
"""A triangle stands for a Hermitian matrix. The others multiply as they are, or transposed."""


class Panel(NamedTuple):
    """Vectors are indexed by the whole matrix's rows and columns."""

    form: int
    top: int = 0
    left: int = 0
    conjugates: bool = False

    def flipped(self) -> "Panel":
        """What gives the same product from the transposed array."""
        conjugates = self.conjugates != (self.form in (LOWER, UPPER))
        return Panel(self.form ^ 1, self.left, self.top, conjugates)

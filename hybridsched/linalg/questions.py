"""What is asked of a matrix, or of each matrix of a batch."""

from typing import Literal, NamedTuple

Kind = Literal[
    "cholesky", "lu_factor", "solve", "solve_positive", "cho_solve", "lu_solve", "solve_triangular"
]


class Question(NamedTuple):
    """The operands are the matrix, then its pivots for `lu_solve`, then `b` for any solve."""

    kind: Kind
    lower: bool = True
    """The triangle that is read, and that a Cholesky factor lies in."""
    trans: int = 0
    """To solve with the matrix (0), its transpose (1) or its conjugate transpose (2)."""
    unit_diagonal: bool = False
    return_info: bool = False
    """Whether a status is the last result, in place of a `SingularError`."""

    @property
    def is_solve(self) -> bool:
        return self.kind not in ("cholesky", "lu_factor")

    @property
    def is_positive(self) -> bool:
        """Whether a failure means that the matrix is not positive definite."""
        return self.kind in ("cholesky", "solve_positive")

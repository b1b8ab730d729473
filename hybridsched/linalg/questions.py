"""What is asked of a matrix, or of each matrix of a batch."""

from typing import Literal, NamedTuple

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.dtypes import BLAS_DTYPES, DType, numeric_dtype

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


def working_dtype(**dtypes: DType) -> DType:
    """One of LAPACK's four for the named operands. Integers count as double, half as single."""
    promoted = []
    for name, dtype in dtypes.items():
        dtype = numeric_dtype(dtype, name).newbyteorder("=")
        promoted.append(np.result_type(dtype, np.float32 if dtype.kind in "fc" else np.float64))
        if promoted[-1] not in BLAS_DTYPES:
            raise InputError(
                f"{name} is {dtype}, but linear algebra is at most in double precision"
            )
    return np.result_type(*promoted)

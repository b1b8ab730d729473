"""Linear algebra: leading axes, or a list of matrices of different sizes, are a batch."""

import importlib
from typing import TYPE_CHECKING, Any

from hybridsched.linalg.products import matmul
from hybridsched.linalg.solving import (
    cho_solve,
    cholesky,
    lu_factor,
    lu_solve,
    solve,
    solve_triangular,
)

if TYPE_CHECKING:
    from hybridsched.linalg.vectors import gemv, operator, spmv, symv

__all__ = [
    "cho_solve",
    "cholesky",
    "gemv",
    "lu_factor",
    "lu_solve",
    "matmul",
    "operator",
    "solve",
    "solve_triangular",
    "spmv",
    "symv",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'hybridsched.linalg' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module("hybridsched.linalg.vectors"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__

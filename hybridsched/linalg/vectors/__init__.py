"""Products of dense, Hermitian and block-sparse matrices with vectors."""

from hybridsched.linalg.vectors.calls import gemv, operator, spmv, symv

__all__ = ["gemv", "operator", "spmv", "symv"]

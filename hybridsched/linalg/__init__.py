"""Batched linear algebra: leading axes, or a list of matrices of different sizes, are a batch."""

from hybridsched.linalg.products import matmul

__all__ = ["matmul"]

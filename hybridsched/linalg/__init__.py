"""Batched linear algebra: leading axes, or a list of matrices of different sizes, are a batch."""

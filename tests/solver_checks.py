"""Matrices, and the scaled residuals of LAPACK's own tests, computed in double precision."""

import numpy as np

import hybridsched as hs

THRESHOLD = 30
DTYPES = ["float32", "float64", "complex64", "complex128"]


def general(rng, dtype, *shape):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def positive(rng, dtype, n):
    root = general(rng, np.result_type(dtype, float), n, n)
    square = root @ root.conj().T / n + 0.01 * np.eye(n)
    return ((square + square.conj().T) / 2).astype(dtype)


def triangle(a, lower):
    return np.tril(a) if lower else np.triu(a)


def poisoned(a, lower):
    """With NaN in the triangle that must not be read."""
    return np.where(triangle(np.ones(a.shape, bool), lower), a, a.dtype.type(np.nan))


def turned(a, trans):
    return (a, a.T, a.conj().T)[trans]


def host(value):
    if isinstance(value, hs.Lazy):
        return value.compute()
    return value.get() if hasattr(value, "get") else np.asarray(value)


def _wide(a):
    return a.astype(np.result_type(a, float))


def _scaled(difference, dtype, *sizes):
    return np.linalg.norm(difference, 1) / np.prod(sizes) / np.finfo(dtype).eps


def cholesky_residual(a, factor, lower):
    assert not triangle(factor, not lower)[~np.eye(len(a), dtype=bool)].any()
    left = _wide(factor if lower else factor.conj().T)
    return _scaled(left @ left.conj().T - a, factor.dtype, len(a), np.linalg.norm(a, 1))


def lu_residual(a, lu, pivots):
    swapped, below = _wide(a), np.tril(_wide(lu), -1)
    for row, pivot in enumerate(pivots):
        assert row <= pivot < len(a)
        swapped[[row, pivot]] = swapped[[pivot, row]]
    assert np.abs(below).max() <= (1.4143 if lu.dtype.kind == "c" else 1)  # partial pivoting
    product = (below + np.eye(len(a))) @ np.triu(_wide(lu))
    return _scaled(product - swapped, lu.dtype, len(a), np.linalg.norm(a, 1))


def solve_residual(a, x, b):
    assert x.shape == b.shape
    columns = zip(x.reshape(len(a), -1).T, (_wide(a) @ x - b).reshape(len(a), -1).T)
    norm = np.linalg.norm(a, 1)
    return np.max([_scaled(rest, x.dtype, norm, np.linalg.norm(own, 1)) for own, rest in columns])

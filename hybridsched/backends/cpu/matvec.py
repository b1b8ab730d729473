"""Matrix-vector products on the cores. Vectors are rows of the widest dtype.

Sizes alone choose the kernel and the order of its sums, so a result never depends on the threads.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.backends.cpu.blas import limited_blas, run_on_cores
from hybridsched.backends.host_memory import Array
from hybridsched.backends.threads import Team
from hybridsched.model.panels import LOWER, PLAIN, TRANSPOSED, Panel
from hybridsched.model.sparse import Pattern, Sparse
from hybridsched.model.units import KIB

COMPILED_BYTES = 128 * KIB
"""Less work than this is left to NumPy, and does not load Numba."""
_PART_BYTES, _THREAD_BYTES = 256 * KIB, 512 * KIB
_MOST_PARTS, _LEAST_PART_ROWS = 64, 32


def dense_parts(count: int, rows: int, columns: int, itemsize: int) -> int:
    """Each of several has a vector of partial sums."""
    parts = min(_MOST_PARTS // count, rows // _LEAST_PART_ROWS)
    return max(min(parts, rows * columns * itemsize // _PART_BYTES), 1)


def dense(a: Array, panel: Panel, x: Array, y: Array, adds: bool, team: Team, threads: int) -> None:
    """For a batch of panels of shape (count, rows, columns), with contiguous rows or columns."""
    if panel.form == TRANSPOSED or (panel.form != PLAIN and a.strides[2] != a.itemsize):
        a, panel = a.swapaxes(1, 2), panel.flipped()
    conjugates = panel.conjugates and a.dtype.kind == "c"
    if conjugates:
        x = x.conj()
        np.conjugate(y, out=y)
    if panel.form != PLAIN and a.size * y.itemsize >= COMPILED_BYTES:
        _compiled_dense(a, panel, x, y, adds, team, threads)
    else:
        if not adds:
            y[...] = 0
        with np.errstate(all="ignore"), limited_blas(threads):
            _numpy_dense(a, panel, x, y)
    if conjugates:
        np.conjugate(y, out=y)


def part_chunks(pattern: Pattern) -> int:
    nbytes = pattern.chunk_blocks * pattern.block[0] * pattern.block[1] * pattern.dtype.itemsize
    return max(_PART_BYTES // nbytes, 1)


def sparse(matrix: Sparse, x: Array, y: Array, adds: bool, team: Team, threads: int) -> None:
    """`x` and `y` are contiguous, with a row for each vector."""
    pattern, data, columns, table = matrix
    if pattern.has_empty_rows and not adds:
        y[...] = 0
    if not pattern.blocks:
        return
    if (nbytes := data.size * len(y) * y.itemsize) < COMPILED_BYTES:
        with np.errstate(all="ignore"):
            _numpy_sparse(matrix, x, y, adds)
        return
    from hybridsched.backends.cpu import matvec_loops

    kernel, chunks = matvec_loops.spmv(data.dtype, y.dtype, *pattern.block), part_chunks(pattern)
    parts, starts = -(-pattern.chunks // chunks), table.ctypes.data
    carries = np.empty((parts, len(y), pattern.block[0]), y.dtype)
    job = [data.ctypes.data, columns.ctypes.data, starts]
    job += starts + 4 * pattern.heads_at, starts + 4 * pattern.rows_at, carries.ctypes.data
    job += x.ctypes.data, y.ctypes.data, x.shape[1], y.shape[1], len(y), pattern.blocks
    job += pattern.chunk_blocks, chunks, pattern.has_empty_rows, adds
    _run(kernel, job, min(threads, nbytes // _THREAD_BYTES), int(parts > 1), team)


def _run(kernel: Any, fields: Sequence[int], threads: int, adders: int, team: Team) -> None:
    job = np.array([0, 0, *fields], np.int64)
    address = job.ctypes.data
    run_on_cores(kernel, address, threads, team)
    if adders:
        job[:2] = 0, 1
        run_on_cores(kernel, address, adders, team)


def _compiled_dense(
    a: Array, panel: Panel, x: Array, y: Array, adds: bool, team: Team, threads: int
) -> None:
    from hybridsched.backends.cpu import matvec_loops

    (count, rows, columns), length = a.shape, y.shape[1]
    parts = dense_parts(count, rows, columns, y.itemsize)
    partial = np.empty((count * (parts > 1), parts, length), y.dtype)
    bounds = _bands(panel, rows, columns, parts)
    origin = a.ctypes.data - panel.top * a.strides[1] - panel.left * a.itemsize
    job = [origin, x.ctypes.data, y.ctypes.data, partial.ctypes.data, bounds.ctypes.data]
    job += a.strides[0] // a.itemsize, x.strides[0] // x.itemsize, y.strides[0] // y.itemsize
    job += a.strides[1] // a.itemsize, count, length, panel.left, panel.left + columns
    job += panel.form == LOWER, parts, adds, max(_PART_BYTES // (rows * columns * a.itemsize), 1)
    adders = min(threads, 1 + partial.nbytes // _THREAD_BYTES) * (parts > 1)
    threads = min(threads, a.nbytes // _THREAD_BYTES)
    _run(matvec_loops.symv(a.dtype, y.dtype), job, threads, adders, team)


@functools.lru_cache(maxsize=256)
def _bands(panel: Panel, rows: int, columns: int, parts: int) -> Array:
    """The rows that divide the stored elements equally."""
    diagonal = np.arange(rows) + panel.top - panel.left
    lengths = diagonal + 1 if panel.form == LOWER else columns - diagonal
    ends = np.cumsum(lengths.clip(0, columns))
    inner = ends.searchsorted(ends[-1] * np.arange(1, parts) / parts) // 4 * 4
    return np.concatenate([[0], inner, [rows]], dtype=np.int64) + panel.top


@functools.lru_cache(maxsize=64)
def _off_diagonal(form: int, rows: int, columns: int, diagonal: int) -> Array:
    if form == LOWER:
        return np.tri(rows, columns, diagonal - 1, bool)
    return ~np.tri(rows, columns, diagonal, bool)


def _numpy_dense(a: Array, panel: Panel, x: Array, y: Array) -> None:
    (_, height, width), (form, top, left, _) = a.shape, panel
    rows, columns = slice(top, top + height), slice(left, left + width)
    if form != PLAIN:
        diagonal = a.diagonal(top - left, 1, 2).real
        both = slice(max(top, left), max(top, left) + diagonal.shape[1])
        y[:, both] += diagonal * x[:, both]
        a = np.where(_off_diagonal(form, height, width, top - left), a, 0)
        y[:, columns] += (x[:, None, rows].conj() @ a)[:, 0].conj()
    band = height if a.dtype == y.dtype else max(_PART_BYTES // (width * y.itemsize), 1)
    for start in range(0, height, band):  # NumPy casts what it is given all at once
        product = a[:, start : start + band] @ x[:, columns, None]
        y[:, rows][:, start : start + band] += product[..., 0]


def _numpy_sparse(matrix: Sparse, x: Array, y: Array, adds: bool) -> None:
    pattern, data, columns, table = matrix
    factors = x.reshape(len(x), -1, pattern.block[1]).take(columns, 1)
    products = np.einsum("bij,vbj->vbi", data, factors)
    sums = np.add.reduceat(products, table[: pattern.filled_rows], 1)
    rows = table[pattern.rows_at :] if pattern.has_empty_rows else slice(None)
    out = y.reshape(len(y), -1, pattern.block[0])
    out[:, rows] = out[:, rows] + sums if adds else sums

"""Matrices of equal dense blocks in compressed rows, as the kernels read them.

Such a matrix is three arrays: its blocks, their block columns, and a table of 32-bit integers.
The blocks are cut into chunks of equal length, regardless of rows. The table has, end to end:

- `starts`: the first block of each row that has any, and then the number of blocks;
- `heads`: for each chunk, which of those rows its first block lies in, and then the last row;
- `rows`: the number of each of those rows in the matrix, unless no row is empty.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType, working_dtype
from hybridsched.model.units import KIB

LONGEST_SIDE = 64
_MOST_BLOCKS = 2**31 - 2**16
_CHUNK_BYTES, _CHUNK_LINES = 96 * KIB, 2048


class Pattern(NamedTuple):
    """The sizes of a matrix's arrays."""

    shape: tuple[int, int]
    block: tuple[int, int]
    dtype: DType
    blocks: int
    filled_rows: int
    chunk_blocks: int

    @property
    def chunks(self) -> int:
        return -(-self.blocks // self.chunk_blocks)

    @property
    def has_empty_rows(self) -> bool:
        return self.filled_rows * self.block[0] < self.shape[0]

    @property
    def heads_at(self) -> int:
        return self.filled_rows + 1

    @property
    def rows_at(self) -> int:
        return self.heads_at + self.chunks + 1

    @property
    def elements(self) -> int:
        return self.blocks * self.block[0] * self.block[1]

    @property
    def sizes_bytes(self) -> tuple[int, int, int]:
        words = self.rows_at + self.filled_rows * self.has_empty_rows
        return self.elements * self.dtype.itemsize, 4 * self.blocks, 4 * words


class Sparse(NamedTuple):
    """The arrays are contiguous, and every index in them has been checked."""

    pattern: Pattern
    data: Any
    columns: Any
    table: Any


def is_scipy_sparse(value: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def from_scipy(matrix: Any) -> Sparse:
    """It may share memory with the matrix. CSR counts as blocks of one element."""
    if not is_scipy_sparse(matrix) or matrix.format not in ("bsr", "csr") or matrix.ndim != 2:
        raise InputError(
            f"the matrix must be SciPy's, in BSR or CSR format, not {type(matrix).__name__}"
            + "; convert it with tobsr(blocksize)" * is_scipy_sparse(matrix)
        )
    data, shape = np.asarray(matrix.data), (int(matrix.shape[0]), int(matrix.shape[1]))
    data = data[:, None, None] if matrix.format == "csr" and data.ndim == 1 else data
    if data.ndim != 3 or 0 in data.shape[1:] or any(np.remainder(shape, data.shape[1:])):
        raise InputError(f"data of shape {data.shape} are no blocks of a matrix of shape {shape}")
    starts, columns = _checked_indices(matrix, data, shape)
    dtype = working_dtype(**{"the matrix": data.dtype})
    data = np.require(data[: len(columns)], dtype, ("C", "A"))
    if max(data.shape[1:]) > LONGEST_SIDE:
        data, columns, starts = _with_smaller_blocks(data, columns, starts)
    return assemble(shape, data, columns, starts)


def assemble(
    shape: tuple[int, int], data: NDArray[Any], columns: NDArray[Any], starts: NDArray[Any]
) -> Sparse:
    """`starts` has every row's first block, and then the number of blocks."""
    blocks, height, width = data.shape
    if max(blocks, shape[0] // height, shape[1] // width) > _MOST_BLOCKS:
        raise InputError(
            f"a sparse matrix may have {_MOST_BLOCKS:,} blocks, and as many rows and columns of "
            f"them; this one of shape {shape} has {blocks:,} of {height}×{width}"
        )
    is_filled = starts[1:] != starts[:-1]
    rows = starts[:0]
    if not is_filled.all():
        rows = np.flatnonzero(is_filled)
        starts = np.append(starts[rows], blocks)
    chunk = chunk_blocks(height, width, data.itemsize)
    heads = starts.searchsorted(np.arange(0, blocks, chunk, dtype=starts.dtype), "right") - 1
    parts = starts, heads, [len(starts) - 2], rows
    table = np.concatenate(parts, dtype=np.int32, casting="unsafe")
    pattern = Pattern(shape, (height, width), data.dtype, blocks, len(starts) - 1, chunk)
    return Sparse(pattern, data, np.require(columns, np.int32, ("C", "A")), table)


def all_starts(pattern: Pattern, table: NDArray[Any]) -> NDArray[Any]:
    """Of empty rows too, as SciPy has them."""
    starts = table[: pattern.heads_at]
    if not pattern.has_empty_rows:
        return starts
    every = np.arange(pattern.shape[0] // pattern.block[0] + 1)
    return starts[table[pattern.rows_at :].searchsorted(every)]


def chunk_blocks(height: int, width: int, itemsize: int) -> int:
    """A multiple of four, so that every chunk starts at a multiple of 16 bytes."""
    blocks = min(_CHUNK_BYTES // (height * width * itemsize), _CHUNK_LINES // height)
    return max(blocks // 4 * 4, 4)


def _checked_indices(
    matrix: Any, data: NDArray[Any], shape: tuple[int, int]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """SciPy checks little of this, and nothing once the arrays have been changed."""
    starts, columns = np.asarray(matrix.indptr), np.asarray(matrix.indices)
    for name, array in (("indptr", starts), ("indices", columns)):
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise InputError(
                f"{name} must be a vector of integers, not {array.dtype} of shape {array.shape}"
            )
    down, across = shape[0] // data.shape[1], shape[1] // data.shape[2]
    if len(starts) != down + 1:
        raise InputError(
            f"indptr has {len(starts):,} entries, but {down:,} block rows need one more"
        )
    if starts[0]:
        raise InputError(f"indptr must start with 0, not {starts[0]}")
    if (falls := starts[1:] < starts[:-1]).any():
        raise InputError(f"indptr must not fall, but does after entry {falls.argmax()}")
    if (blocks := int(starts[-1])) > min(len(columns), len(data)):
        raise InputError(
            f"indptr ends at {blocks:,}, but indices has {len(columns):,} entries "
            f"and data {len(data):,} blocks"
        )
    columns = columns[:blocks]
    if blocks and (columns.min() < 0 or columns.max() >= across):
        at = ((columns < 0) | (columns >= across)).argmax()
        raise InputError(f"indices[{at}] is {columns[at]}, but there are {across:,} block columns")
    return starts if starts.dtype == np.int32 else starts.astype(np.int64), columns


def _with_smaller_blocks(
    data: NDArray[Any], columns: NDArray[Any], starts: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    height, width = (
        max(side for side in range(1, LONGEST_SIDE + 1) if n % side == 0) for n in data.shape[1:]
    )
    blocks, down, across = len(data), data.shape[1] // height, data.shape[2] // width
    lengths = np.diff(starts).astype(np.int64)
    rows = np.repeat(np.arange(len(lengths)), lengths)[:, None] * down + np.arange(down)
    block, band = np.divmod(np.argsort(rows, axis=None, kind="stable"), down)
    bands = data.reshape(blocks, down, height, across, width).swapaxes(2, 3)[block, band]
    places = columns[block, None].astype(np.int64) * across + np.arange(across)
    ends = np.cumsum(np.repeat(lengths * across, down))
    smaller = np.ascontiguousarray(bands).reshape(-1, height, width)
    return smaller, places.ravel(), np.append(0, ends)

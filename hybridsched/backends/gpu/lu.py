"""Our own LU, for cards with clusters of blocks: cuSOLVER waits some microseconds at each column.

Narrow panels are one kernel each. They update the rest of their wide panel, and a wide panel the
rest of the matrix, through cuBLAS. The matrix is row-major, so its rows end from the top down.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from hybridsched.backends.gpu import cublas
from hybridsched.backends.gpu.cuda import Card, compile_kernel
from hybridsched.backends.gpu.launching import KernelLaunch, largest_cluster
from hybridsched.model.dtypes import DType

_THREADS, _MOST_BLOCKS = 256, 16
_REGISTER_BYTES = 768  # of a thread's 1,020, for its rows
_WIDE, _WIDER, _WIDER_FROM = 256, 512, 6144
_LAST = 768  # from here down, one wide panel takes all columns
_HOPPER = 9


class _Kernel(NamedTuple):
    function: Any
    shared_bytes: int
    blocks: int
    """The most of a cluster."""


def takes(card: Card, dtype: DType, rows: int) -> bool:
    """Whether a panel of so many rows fits the registers of one cluster."""
    if card.capability[0] != _HOPPER:
        return False
    per_thread = _rows_per_thread(dtype)
    if rows > _MOST_BLOCKS * _THREADS * per_thread[-1]:
        return False
    blocks = _kernel(card, dtype, 1).blocks
    return blocks > 1 and rows <= blocks * _THREADS * per_thread[-1]


def queue(
    card: Card, stream: int, handle: int, a: Any, pivots: int, wide: int | None = None
) -> Iterator[int]:
    """Factors a dense square or tall matrix, with its pivots from 0 at an address.

    After each wide panel it gives the number of rows that will then be final.
    """
    (rows, columns), dtype, itemsize = a.shape, a.dtype, a.itemsize
    origin, width, blas = a.data.ptr, _width(dtype), cublas.Updates(handle, dtype, a.shape[1])
    wide = wide or (_WIDER if columns >= _WIDER_FROM else _WIDE)

    def at(row: int, column: int) -> int:
        return origin + (row * columns + column) * itemsize

    def update(first: int, stop: int, last: int) -> None:
        """The columns from `stop` to `last`, with those from `first` to `stop`."""
        sizes = rows - stop, last - stop, stop - first
        blas.subtract(*sizes, at(stop, first), at(first, stop), at(stop, stop))

    first = 0
    while first < columns:
        stop = columns if rows - first <= _LAST else min(first + wide, columns)
        launch = _launch(card, dtype, rows - first, columns)
        for start in range(first, stop, width):
            launch(stream, (origin, columns, rows, columns, start, stop, pivots))
            if start + width < stop:
                update(start, start + width, stop)
        if stop < columns:
            blas.substitute(stop - first, columns - stop, at(first, first), at(first, stop))
            update(first, stop, columns)
        yield (first := stop)


def _launch(card: Card, dtype: DType, height: int, columns: int) -> KernelLaunch:
    """With enough threads for the rows of a panel, and for the columns whose rows it swaps."""
    most = _kernel(card, dtype, 1).blocks
    per_thread = next(x for x in _rows_per_thread(dtype) if height <= x * most * _THREADS)
    function, shared_bytes, _ = _kernel(card, dtype, per_thread)
    blocks = min(-(-max(height, columns) // _THREADS), most)
    return KernelLaunch(function.kernel.ptr, blocks, _THREADS, shared_bytes, [0] * 7, False, blocks)


def _width(dtype: DType) -> int:
    return 16 if dtype.itemsize == 16 else 32


def _rows_per_thread(dtype: DType) -> list[int]:
    return sorted({1, 3, _REGISTER_BYTES // (_width(dtype) * dtype.itemsize)})


@functools.cache
def _kernel(card: Card, dtype: DType, per_thread: int) -> _Kernel:
    macros = {
        "REAL": "float" if dtype.char in "fF" else "double",
        "IS_COMPLEX": int(dtype.kind == "c"),
        "WIDTH": _width(dtype),
        "ROWS": per_thread,
        "THREADS": _THREADS,
        "MOST_BLOCKS": _MOST_BLOCKS,
    }
    function = compile_kernel("lu_panel", macros, ["lu.cu"])
    shared_bytes = _THREADS * per_thread * (_width(dtype) + 1) * dtype.itemsize
    function.max_dynamic_shared_size_bytes = shared_bytes
    blocks = largest_cluster(function.kernel.ptr, _MOST_BLOCKS, _THREADS, shared_bytes)
    return _Kernel(function, shared_bytes, blocks)

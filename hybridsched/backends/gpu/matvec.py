"""Queues matrix-vector products on CuPy's current stream. Vectors are rows of the widest dtype.

Each returns its workspace, to be held until it has ended if other threads share the stream.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import cupy

from hybridsched.backends.gpu import matvec_source as source
from hybridsched.backends.gpu.launching import KernelLaunch
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.panels import LOWER, UPPER, Panel
from hybridsched.model.sparse import Pattern, Sparse

xp = cupy
_THREADS, _PACK_BYTES = 128, 16


def dense(a: Any, panel: Panel, x: Any, y: Any, adds: bool) -> object:
    """For a batch of panels of shape (count, rows, columns), which is not empty."""
    layout = a.shape, a.strides, a.dtype, x.strides[0], y.shape[1], y.strides[0], y.dtype
    return _dense(y.data.device_id, panel, adds, *layout)(a.data.ptr, x.data.ptr, y.data.ptr)


def sparse(matrix: Sparse, x: Any, y: Any, adds: bool) -> object:
    """`x` and `y` are contiguous, with a row for each vector."""
    product = SparseProduct(matrix.pattern, matrix.table, x, y, adds)
    product.multiply(matrix.data, matrix.columns, 0)
    product.finish()
    return product


class SparseProduct:
    """One whose blocks may come in several pieces, each of whole chunks."""

    def __init__(self, pattern: Pattern, table: Any, x: Any, y: Any, adds: bool) -> None:
        self._pattern, self._stream = pattern, cupy.cuda.get_current_stream()
        self._vectors, self._adds = len(y), adds
        if pattern.has_empty_rows and not adds:
            cupy.cuda.runtime.memsetAsync(y.data.ptr, 0, y.nbytes, self._stream.ptr)
        if not pattern.blocks:
            return
        self._x = x.copy() if x.data.ptr % _PACK_BYTES else x
        self._y, self._lines = y.data.ptr, pattern.chunks * len(y) * pattern.block[0]
        self._carries = cupy.cuda.alloc(self._lines * y.itemsize)
        starts = table.data.ptr
        rows = (starts + 4 * pattern.rows_at) * pattern.has_empty_rows
        self._table = starts, rows, starts + 4 * pattern.heads_at
        self._chunks, self._carry = _sparse(y.data.device_id, pattern, y.dtype)

    def multiply(self, data: Any, columns: Any, first_chunk: int) -> None:
        pattern, vectors = self._pattern, self._vectors
        if chunks := -(-len(columns) // pattern.chunk_blocks):
            arrays = data.data.ptr, columns.data.ptr, *self._table, self._x.data.ptr, self._y
            sizes = pattern.shape[1], pattern.shape[0], first_chunk, pattern.blocks, vectors
            arguments = *arrays, self._carries.ptr, *sizes, self._adds
            self._chunks(self._stream.ptr, chunks * vectors, arguments)

    def finish(self) -> None:
        if (chunks := self._pattern.chunks) > 1:
            sizes = self._pattern.shape[0], chunks, self._vectors
            arguments = *self._table, self._carries.ptr, self._y, *sizes
            self._carry(self._stream.ptr, -(-self._lines // _THREADS), arguments)


class _Kernel:
    """Any thread may launch it."""

    def __init__(self, module: Any, name: str, threads: int) -> None:
        self._function, self._threads = module.get_function(name), threads
        self._module, self._lock = module, threading.Lock()
        self._last: tuple[int, KernelLaunch] | None = None

    def __call__(self, stream: int, blocks: int, arguments: Sequence[int]) -> None:
        with self._lock:
            if self._last is None or self._last[0] != blocks:
                function = self._function.kernel.ptr
                launch = KernelLaunch(function, blocks, self._threads, 0, arguments, False)
                self._last = blocks, launch
            self._last[1](stream, arguments)


class _DenseProduct:
    def __init__(
        self,
        gpu: int,
        panel: Panel,
        adds: bool,
        shape: Shape,
        strides: Shape,
        entry: DType,
        x_stride: int,
        length: int,
        y_stride: int,
        value: DType,
    ) -> None:
        (count, rows, columns), tiling = shape, source.tiling(value)
        a_step, down, across = (stride // entry.itemsize for stride in strides)
        x_step, y_step = x_stride // value.itemsize, y_stride // value.itemsize
        if abs(down) < abs(across):
            panel, rows, columns, down, across = panel.flipped(), columns, rows, across, down
        conjugates = panel.conjugates and entry.kind == "c"
        text = source.render_dense(entry, value, panel.form, conjugates, across == 1, tiling)
        module, self._nbytes = _module(gpu, text), 0
        is_whole = panel.form in (LOWER, UPPER) and rows == columns == length and not adds
        if is_whole and rows <= source.SMALL_SIDE:
            self._first = _Kernel(module, "small", _THREADS), -(-count * rows // _THREADS)
            self._sizes: Shape = a_step, x_step, y_step, down, across, count, rows
            return
        tile_rows = tiling.rows(count * rows * columns)
        grid = -(-rows // tile_rows), -(-columns // tiling.columns)
        place = panel.top, panel.left, rows, columns, tile_rows, *grid
        self._nbytes = tiling.partial_sums(panel.form, count, rows, columns) * value.itemsize
        self._first = _Kernel(module, "tiles", 32 * tiling.warps), count * grid[0] * grid[1]
        self._second = _Kernel(module, "gather", 32 * source.GATHERERS), count * -(-length // 32)
        self._sizes = a_step, x_step, down, across, *place
        self._gathering = y_step, length, *place, adds

    def __call__(self, a: int, x: int, y: int) -> object:
        stream, (kernel, blocks) = cupy.cuda.get_current_stream().ptr, self._first
        if not self._nbytes:
            kernel(stream, blocks, (a, x, y, *self._sizes))
            return None
        partial = cupy.cuda.alloc(self._nbytes)
        kernel(stream, blocks, (a, x, partial.ptr, *self._sizes))
        kernel, blocks = self._second
        kernel(stream, blocks, (partial.ptr, y, *self._gathering))
        return partial


_dense = functools.lru_cache(maxsize=256)(_DenseProduct)


@functools.lru_cache(maxsize=256)
def _sparse(gpu: int, pattern: Pattern, value: DType) -> tuple[_Kernel, _Kernel]:
    lines = source.lines(pattern, value)
    text = source.render_sparse(pattern.dtype, value, pattern.block, pattern.chunk_blocks, lines)
    module = _module(gpu, text)
    return _Kernel(module, "chunks", lines.threads), _Kernel(module, "carry", _THREADS)


@functools.cache
def _module(gpu: int, text: str) -> Any:
    return cupy.RawModule(code=text, options=("--std=c++17",))

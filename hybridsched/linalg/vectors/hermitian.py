"""A batch of Hermitian matrices times vectors, on one device, in panels of rows if need be."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hybridsched.backends.cpu.matvec import COMPILED_BYTES, dense_parts
from hybridsched.backends.gpu.matvec_source import SMALL_SIDE, tiling
from hybridsched.cost.operation import Demand, Operand
from hybridsched.cost.procedure import Procedure, Result, is_there, priced
from hybridsched.cost.profile import Device, Kind
from hybridsched.linalg.vectors.sides import Side, dense_on, is_dense, room_for, side_of
from hybridsched.model.dtypes import BLAS_DTYPES, DType
from hybridsched.model.network import Shape
from hybridsched.model.panels import LOWER, UPPER, Panel
from hybridsched.model.reader import Reader
from hybridsched.model.units import MIB

_STAGED_BYTES = {"cpu": 16 * MIB, "gpu": 256 * MIB}
# Rows are copied up to the diagonal's last column, so several panels move less than one.
_LEAST_PANELS, _LEAST_PANEL_BYTES = 16, 8 * MIB
_ROUNDING_BYTES = 2048  # of four allocations on a GPU


class _Pieces(NamedTuple):
    entries: int
    rows: int
    workspace_bytes: int


@dataclass(frozen=True)
class Symv(Procedure):
    batch: Shape
    n: int
    value: DType
    lower: bool
    name = "symv"

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result((*self.batch, self.n), self.value),)

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.batch) * self.n**2

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        (a, x, _), count, n, profile = arrays, math.prod(self.batch), self.n, device.profile
        is_staged = not (is_there(a, device) and _is_readable(device.kind, a.dtype, a.strides))
        entries, rows, nbytes = _pieces(
            device.kind, count, n, self.value, is_staged, device.memory_bytes
        )
        pieces = -(-count // entries) * -(-n // rows)
        triangle_bytes = count * n * (n + 1) // 2 * a.dtype.itemsize
        passes = 1 + 2 * (is_staged and device.kind == "cpu")
        compute_s = passes * triangle_bytes / profile.memory_bytes_per_s
        compute_s += 2 * pieces * profile.launch_s
        moved = count * n * (n + (n if a.resident else rows)) // 2 * a.dtype.itemsize
        sizes = moved, count * n * x.dtype.itemsize, count * n * self.value.itemsize
        return priced(self, device, arrays, sizes, compute_s, nbytes, pieces)

    def run(
        self, device: Device, arrays: Sequence[Any], on_piece: Callable[[], None] | None
    ) -> None:
        side, (a, x, y), panel = side_of(device.name), arrays, Panel(LOWER if self.lower else UPPER)
        if not y.size:
            return
        is_staged = not (side.has(a) and _is_readable(device.kind, a.dtype, _steps(a)))
        if is_staged and a.strides and abs(a.strides[-2]) < abs(a.strides[-1]):
            a, panel = a.swapaxes(-1, -2), panel.flipped()
        count = y.size // self.n
        entries, rows, _ = _pieces(
            device.kind, count, self.n, self.value, is_staged, device.memory_bytes
        )
        is_whole = not (self.batch or is_staged) and rows == self.n
        if is_whole and is_dense(side, x, self.value) and is_dense(side, y, self.value):
            with side.computing():
                held = side.dense(a[None], panel, x[None], y[None], False)
            return on_piece() if on_piece else None
        for matrices, vectors, out in _stacks(self.batch, entries, a, x, y):
            source, made = dense_on(side, vectors, self.value), room_for(side, out)
            flat = made.reshape(-1, self.n)
            source = _stretched(side, source.reshape(-1, self.n), len(flat))
            for number, (part, place) in enumerate(_panels(matrices, panel, rows)):
                part = side.copy_of(part, self.value) if is_staged else part
                part = _stretched(side, _as_stack(part), len(flat))
                with side.computing():
                    held = side.dense(part, place, source, flat, number > 0)
                del part, held
                if on_piece:
                    on_piece()
            if made is not out:
                side.store(made, out)
            del source, made, flat


def _steps(array: Any) -> Shape | None:
    size, strides = array.itemsize, array.strides
    return None if math.gcd(*strides) % size else (strides[-2] // size, strides[-1] // size)


def _is_readable(kind: Kind, dtype: DType, strides: Shape | None) -> bool:
    """Whether the kernel can take the matrix as it lies."""
    return dtype in BLAS_DTYPES and strides is not None and (kind == "gpu" or 1 in strides[-2:])


@functools.lru_cache(maxsize=1024)
def _pieces(kind: Kind, count: int, n: int, value: DType, is_staged: bool, room: int) -> _Pieces:
    """The largest that fit, or else the smallest."""

    def needed_bytes(entries: int, rows: int) -> int:
        elements = entries * n * (2 + rows * is_staged)
        if kind == "cpu":
            parts = dense_parts(entries, rows, n, value.itemsize)
            elements += entries * n * (1 + parts * (parts > 1))
            return elements * value.itemsize + min(
                entries * rows * n * value.itemsize, COMPILED_BYTES
            )
        if rows < n or n > SMALL_SIDE:
            elements += tiling(value).most_partial_sums(entries, rows, n)
        return elements * value.itemsize + _ROUNDING_BYTES

    entries, rows, row_bytes = max(count, 1), max(n, 1), max(n, 1) * value.itemsize
    if is_staged:
        entries = min(entries, max(_STAGED_BYTES[kind] // (rows * row_bytes), 1))
        panel_bytes = max(rows * row_bytes // _LEAST_PANELS, _LEAST_PANEL_BYTES)
        rows = min(rows, max(min(panel_bytes, _STAGED_BYTES[kind]) // row_bytes, 1))
    while (nbytes := needed_bytes(entries, rows)) > room and entries * rows > 1:
        entries, rows = (-(-entries // 2), rows) if entries > 1 else (1, -(-rows // 2))
    return _Pieces(entries, rows, nbytes)


def _stacks(batch: Shape, entries: int, a: Any, x: Any, y: Any) -> Iterator[Sequence[Any]]:
    """Parts of the three arrays with at most one axis of the batch longer than 1."""
    arrays, cores = [a, x, y], (2, 1, 1)
    if not batch:
        yield arrays
        return
    merged = [_merged(each, core, batch) for each, core in zip(arrays, cores)]
    if all(each is not None for each in merged):
        arrays, batch = merged, (math.prod(batch),)
    long = batch.index(max(batch))
    steps = [entries if axis == long else 1 for axis in range(len(batch))]
    for index in np.ndindex(*[-(-extent // step) for extent, step in zip(batch, steps)]):
        region = [slice(i * step, (i + 1) * step) for i, step in zip(index, steps)]
        yield [_part(each, core, region) for each, core in zip(arrays, cores)]


def _merged(array: Any, core: int, batch: Shape) -> Any:
    """A view with one axis for the batch; None where there is none."""
    if isinstance(array, Reader):
        return None
    outer = [(n, stride) for n, stride in zip(array.shape[:-core], array.strides) if n > 1]
    is_even = all(high == n * low for (_, high), (n, low) in pairwise(outer))
    if not is_even or math.prod(array.shape[:-core]) not in (1, math.prod(batch)):
        return None
    return array.reshape(-1, *array.shape[-core:])


def _part(array: Any, core: int, region: Sequence[slice]) -> Any:
    extents, whole = array.shape[:-core], slice(None)
    own = region[len(region) - len(extents) :]
    return array[(*[at if n > 1 else whole for n, at in zip(extents, own)], *[whole] * core)]


def _panels(a: Any, panel: Panel, rows: int) -> Iterator[tuple[Any, Panel]]:
    if rows >= (n := a.shape[-1]):
        yield a, panel
        return
    batch = [slice(None)] * (len(a.shape) - 2)
    for top in range(0, n, rows):
        left, right = (0, min(top + rows, n)) if panel.form == LOWER else (top, n)
        part = a[(*batch, slice(top, min(top + rows, n)), slice(left, right))]
        yield part, panel._replace(top=top, left=left)


def _as_stack(a: Any) -> Any:
    """By indexing, which unlike a change of shape keeps the strides of axes of one element."""
    if a.ndim == 2:
        return a[None]
    long = a.shape.index(max(a.shape[:-2]))
    return a[tuple(slice(None) if axis == long else 0 for axis in range(a.ndim - 2))]


def _stretched(side: Side, stack: Any, count: int) -> Any:
    return stack if len(stack) == count else side.xp.broadcast_to(stack, (count, *stack.shape[1:]))

"""Launches the kernels on a GPU, on the current stream."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from hybridsched.apps.lattice import gpu_source
from hybridsched.apps.lattice.formulas import Formula
from hybridsched.apps.lattice.gauge import third_row
from hybridsched.apps.lattice.geometry import FACES, TILE
from hybridsched.apps.lattice.gpu_source import FORMULA_THREADS, HOP_THREADS, HopKernel
from hybridsched.apps.lattice.kernels import Sweep, tiled

_BLOCKS_PER_MULTIPROCESSOR, _MOST_SUMS = 4, 2  # few enough blocks that all run at once
_ROUNDINGS = 16  # by which a third column may differ from the one that two others give
_SITES_AT_ONCE = 2**16
_NO_SUMS = np.empty(0)
_NULL = np.uint64(0)  # for None, CuPy gives the driver no value at all


class Gpu:
    tile = TILE

    def __init__(self) -> None:
        multiprocessors = cupy.cuda.Device().attributes["MultiProcessorCount"]
        self._most_blocks = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors
        self._sums = cupy.empty(2 * _MOST_SUMS * self._most_blocks, np.float64)

    def hops(self, table: np.ndarray, links: Sequence[Any], dtype: np.dtype[Any]) -> "Hops":
        return Hops(table, links, dtype)

    def evaluate(
        self, formula: Formula, fields: Sequence[Any], coefficients: Sequence[float]
    ) -> np.ndarray:
        itemsizes, count = tuple(each.itemsize for each in fields), len(formula.products)
        assert count <= _MOST_SUMS
        groups = fields[0].size // gpu_source.width(itemsizes)
        blocks = -(-groups // FORMULA_THREADS)
        blocks = min(blocks, self._most_blocks) if count else blocks
        arguments = self._sums, np.int64(groups), *fields, *map(np.float64, coefficients)
        _formula_kernel(formula, itemsizes)((blocks,), (FORMULA_THREADS,), arguments)
        if not count:
            return _NO_SUMS
        return self._sums[: 2 * count * blocks].get().reshape(blocks, -1).sum(0)

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()


class Hops:
    def __init__(self, table: np.ndarray, links: Sequence[Any], dtype: np.dtype[Any]) -> None:
        self._real = np.finfo(dtype).dtype.type
        stored = [_stored(each, dtype) for each in links]
        signs = cupy.concatenate([each.is_negative for each in stored], 1)
        self._table = tiled(2 * cupy.asarray(table) + signs, TILE, np.int32)
        self._kernel = HopKernel(dtype.itemsize, tuple(each.columns for each in stored))
        near, far = stored[0], stored[-1]
        self._links = near.values, far.values, self._real(near.third), self._real(far.third)
        self.link_bytes = sum(each.values.nbytes for each in stored) // len(table)

    def pack(self, sweep: Sweep, packing: Any, ghosts: Any) -> None:
        arguments = ghosts, sweep.source, packing, self._real(sweep.sign), np.int32(len(packing))
        _launch(_hop_kernel(self._kernel, "pack"), len(packing), arguments)

    def sweep(self, sweep: Sweep, ghosts: Any, start: int, stop: int) -> None:
        kernel = HopKernel(*self._kernel[:2], ghosts is not None, sweep.mode)
        optional = (_NULL if each is None else each for each in (sweep.x, sweep.clover, ghosts))
        arguments = (
            *(sweep.out, sweep.source, *optional, self._table, *self._links),
            *map(self._real, (sweep.a, sweep.b, sweep.sign)),
            *map(np.int32, (start, stop)),
        )
        _launch(_hop_kernel(kernel, "sweep"), stop - start, arguments)


class _Stored(NamedTuple):
    values: Any
    columns: int
    third: float
    """The third column is this, or minus this, times the conjugate cross product of the others."""
    is_negative: Any


def _stored(links: Any, dtype: np.dtype[Any]) -> _Stored:
    """Two columns, if all links are one size of SU(3) matrix or of minus one, to rounding."""
    size = float(cupy.sqrt((abs(links[0, 0, 0]) ** 2).sum())) or 1.0
    is_negative, error = cupy.zeros((len(links), len(FACES)), np.int32), 0.0
    for start in range(0, len(links), _SITES_AT_ONCE):
        some = links[start : start + _SITES_AT_ONCE]
        made, third = third_row(some[:, :, 0], some[:, :, 1]) / size, some[:, :, 2]
        flips = (made.conj() * third).real.sum(2) < 0
        is_negative[start : start + _SITES_AT_ONCE] = flips
        error = max(error, float(abs(made * (1.0 - 2.0 * flips)[:, :, None] - third).max()))
    columns = 2 if error <= _ROUNDINGS * float(np.finfo(dtype).eps) * size else 3
    return _Stored(tiled(links[:, :, :columns], TILE, dtype), columns, 1 / size, is_negative)


def _launch(kernel: Any, threads: int, arguments: tuple[Any, ...]) -> None:
    kernel((-(-threads // HOP_THREADS),), (HOP_THREADS,), arguments)


@functools.cache
def _hop_kernel(kernel: HopKernel, name: str) -> Any:
    return _compiled(gpu_source.render_hops(kernel), name)


@functools.cache
def _formula_kernel(formula: Formula, itemsizes: tuple[int, ...]) -> Any:
    return _compiled(gpu_source.render_formula(formula, itemsizes), "formula")


def _compiled(source: str, name: str) -> Any:
    """CuPy compiles it for each device at its first launch there, and keeps it on disk."""
    return cupy.RawKernel(source, name, options=("--std=c++17",))

"""Launches the kernels on a GPU, on the current stream."""

import functools
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from hybridsched.apps.lattice import gpu_source
from hybridsched.apps.lattice.formulas import Formula
from hybridsched.apps.lattice.geometry import TILE
from hybridsched.apps.lattice.gpu_links import Links, Stored
from hybridsched.apps.lattice.gpu_source import (
    FORMULA_THREADS,
    HOP_THREADS,
    TOTAL_THREADS,
    HopKernel,
)
from hybridsched.apps.lattice.kernels import DOUBLE, PACKED, UNPACKED, Sweep, is_half, tiled
from hybridsched.apps.lattice.later import Factor, Later, Number

_SLOTS, _MOST_SUMS = 62, 2  # a slot's number has six bits and is not 0; see sums.cu
_REGISTERS_AT_ONCE = 8  # that a thread is given
_NULL = np.uint64(0)  # for None, CuPy gives the driver no value at all
_DIRECTIONS = np.int32(0), np.int32(1)


class Gpu:
    tile = TILE

    def __init__(self) -> None:
        self.board, self._is_backwards = Board(), False
        self._limits = cupy.cuda.Device().attributes
        self._formulas: dict[tuple[Formula, tuple[int, ...]], tuple[Any, int]] = {}

    def half(self, components: int) -> np.dtype[Any]:
        return UNPACKED if components % gpu_source.PACKED_VALUES else PACKED

    def ghost_size(self, components: int, dtype: np.dtype[Any]) -> int:
        return components + (-components % gpu_source.PACKED_VALUES) * (dtype == PACKED)

    def packing(self, entries: np.ndarray) -> tuple[Any, Any]:
        """With its tiles in the order of their sites, so that it is one pass over the source."""
        order = np.argsort(entries[::TILE], kind="stable").astype(np.int32)
        return cupy.asarray(entries), cupy.asarray(order)

    def hops(
        self, table: np.ndarray, links: Sequence[Any], dtypes: Sequence[np.dtype[Any]]
    ) -> list["Hops"]:
        reaches = [Links(cupy, each) for each in links]
        signs = cupy.concatenate([each.is_negative for each in reaches], 1)
        entries = tiled(2 * cupy.asarray(table) + signs, TILE, np.int32)
        return [Hops(self, entries, [x.stored(dtype) for x in reaches], dtype) for dtype in dtypes]

    def evaluate(
        self, formula: Formula, fields: Sequence[Any], coefficients: Sequence[Number]
    ) -> list[Later]:
        itemsizes, count = tuple([each.itemsize for each in fields]), len(formula.products)
        kernel, most_blocks = self._formula(formula, itemsizes)
        groups, board = fields[0].size // gpu_source.width(itemsizes), self.board
        blocks = min(-(-groups // FORMULA_THREADS), most_blocks)
        numbers = [part for each in coefficients for part in board.coefficient(each)]
        first = board.sums, board.room(blocks), np.uint32(groups), self.turn(bool(count))
        kernel((blocks,), (FORMULA_THREADS,), (*first, *fields, *numbers))
        return board.total(count, blocks)

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def turn(self, must_repeat: bool = False) -> np.int32:
        """A kernel starts where the one before it ended, which is what the cache still has.

        But one whose bits depend on the order always goes forwards.
        """
        self._is_backwards = not (self._is_backwards or must_repeat)
        return _DIRECTIONS[self._is_backwards]

    def _formula(self, formula: Formula, itemsizes: tuple[int, ...]) -> tuple[Any, int]:
        """With the number of its blocks that run at once."""
        if (found := self._formulas.get((formula, itemsizes))) is None:
            kernel, limits = _formula_kernel(formula, itemsizes), self._limits
            registers = kernel.num_regs + -kernel.num_regs % _REGISTERS_AT_ONCE
            threads = limits["MaxRegistersPerMultiprocessor"] // registers
            blocks = min(threads, limits["MaxThreadsPerMultiProcessor"]) // FORMULA_THREADS
            found = kernel, blocks * limits["MultiProcessorCount"]
            self._formulas[formula, itemsizes] = found
        return found


class Board:
    """The latest sums, on the GPU and in the host's memory, where the kernels write them."""

    def __init__(self) -> None:
        self.sums, self._block_sums = cupy.zeros(1 + _SLOTS, DOUBLE), cupy.zeros(1, DOUBLE)
        pinned = cupy.cuda.alloc_pinned_memory(self.sums.nbytes)
        self._mirror = np.frombuffer(pinned, DOUBLE, len(self.sums))
        self._address, self._next = np.uint64(self._mirror.ctypes.data), 0
        self._events = [cupy.cuda.Event(disable_timing=True) for _ in range(_SLOTS // _MOST_SUMS)]

    def room(self, blocks: int) -> Any:
        """For the sums of a launch's blocks."""
        if self._block_sums.size < _MOST_SUMS * blocks:
            self._block_sums = cupy.empty(_MOST_SUMS * blocks, DOUBLE)
        return self._block_sums

    def total(self, count: int, blocks: int) -> list[Later]:
        """The sums of the kernel that was just launched."""
        if not count:
            return []
        assert count <= _MOST_SUMS
        first, slot = self._next, np.int32(self._slot(self._next))
        arguments = self.sums, self._address, self._block_sums, np.int32(blocks), slot
        _total_kernel(count)((1,), (TOTAL_THREADS,), arguments)
        self._next += _MOST_SUMS
        self._event(first).record()
        return [Later(self._read, [Factor(False, False, first + n)]) for n in range(count)]

    def coefficient(self, number: Number) -> tuple[np.complex128, np.uint64]:
        if not isinstance(number, Later):
            return np.complex128(number), _NULL
        codes = 0
        for is_divisor, is_conjugate, serial in reversed(number.factors):
            codes = codes << 8 | 4 * self._slot(serial) + 2 * is_conjugate + is_divisor
        return np.complex128(number.constant), np.uint64(codes)

    def _read(self, serial: int) -> Any:
        self._event(serial).synchronize()
        return self._mirror[self._slot(serial)]

    def _event(self, serial: int) -> Any:
        return self._events[serial % _SLOTS // _MOST_SUMS]

    def _slot(self, serial: int) -> int:
        assert self._next + _MOST_SUMS - serial <= _SLOTS, "the sum has been overwritten"
        return 1 + serial % _SLOTS


class Hops:
    def __init__(self, gpu: Gpu, table: Any, links: list[Stored], dtype: np.dtype[Any]) -> None:
        self._gpu = gpu
        self._real: Any = np.float64 if dtype == DOUBLE else np.float32
        self._kernel = dtype.itemsize, is_half(dtype), tuple(each.columns for each in links)
        self._resident = [table]
        for each in (links[0], links[-1]):
            self._resident += each.values, self._real(each.third), np.float32(each.unit)
        sites = table.size // (8 * len(links))
        self.link_bytes = sum(each.values.nbytes for each in links) // sites

    def pack(self, sweep: Sweep, packing: Any, ghosts: Any) -> None:
        count = len(packing[0])
        numbers = self._real(sweep.sign), np.int32(count), self._gpu.turn()
        kernel = _hop_kernel(HopKernel(*self._kernel), "pack")
        kernel(
            (-(-count // HOP_THREADS),), (HOP_THREADS,), (ghosts, sweep.source, *packing, *numbers)
        )

    def sweep(self, sweep: Sweep, ghosts: Any, start: int, stop: int) -> list[Later]:
        sums, blocks = 2 * (sweep.against is not None), -(-(stop - start) // HOP_THREADS)
        kernel = HopKernel(*self._kernel, ghosts is not None, sweep.mode, sums)
        board = self._gpu.board
        optional = (_NULL if each is None else each for each in (sweep.x, sweep.clover, ghosts))
        arguments = (
            *(sweep.out, sweep.source, *optional, *self._resident),
            *map(self._real, (sweep.a, sweep.b, sweep.sign)),
            *(np.int32(start), np.int32(stop), self._gpu.turn()),
            *((sweep.against, board.room(blocks)) if sums else ()),
        )
        _hop_kernel(kernel, "sweep")((blocks,), (HOP_THREADS,), arguments)
        return board.total(sums, blocks)


@functools.cache
def _hop_kernel(kernel: HopKernel, name: str) -> Any:
    return _compiled(gpu_source.render_hops(kernel), name)


@functools.cache
def _formula_kernel(formula: Formula, itemsizes: tuple[int, ...]) -> Any:
    return _compiled(gpu_source.render_formula(formula, itemsizes), "formula")


@functools.cache
def _total_kernel(sums: int) -> Any:
    return _compiled(gpu_source.render_total(sums), "total")


def _compiled(source: str, name: str) -> Any:
    """CuPy compiles it for each device at its first launch there, and keeps it on disk."""
    return cupy.RawKernel(source, name, options=("--std=c++17",))

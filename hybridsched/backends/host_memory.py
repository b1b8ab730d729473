"""Large host arrays from recycled blocks.

Touching new pages runs at 2 GB/s a thread, slower than most kernels and than PCIe. A dropped
array's block is therefore kept for a few seconds for the next array of its size.
"""

import math
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridsched.backends import native
from hybridsched.backends.threads import LEAST_SHARED_BYTES, Team
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.program import Loop, fuse
from hybridsched.model.units import KIB, MIB

Array = NDArray[Any]
Pin = Callable[[int, int], Callable[[], None] | None]
"""Page-locks an address range, and returns what undoes that, or None if it cannot."""

POOLED_BYTES = MIB
_UNCACHED_BYTES = 16 * MIB
# Shorter rows are mostly partial cache lines; shorter calls mostly wait for the GIL.
_LEAST_ROW_BYTES, _LEAST_CALL_BYTES = KIB, 512 * KIB
_IDLE_S = 10.0


class Block:
    unpin: Callable[[], None] | None = None

    def __init__(self, memory: Array) -> None:
        self.memory = memory
        self.address: int = memory.ctypes.data
        self.reusable = True
        self.idle_since = 0.0
        self._pid = os.getpid()

    def __del__(self) -> None:
        if self.unpin is not None and self._pid == os.getpid():
            self.unpin()


class Lease:
    """The base of every view of a block: it dies with the last one, and hands the block back."""

    def __init__(self, pool: "HostPool", block: Block, shape: Shape, dtype: DType) -> None:
        self.block = block
        self._pool = pool
        self.__array_interface__ = {
            "shape": shape,
            "typestr": dtype.str,
            "data": (block.address, False),
            "version": 3,
        }

    def __del__(self) -> None:
        self._pool.give_back(self.block)


def private_block(nbytes: int) -> Block:
    memory = np.empty(nbytes + mmap.PAGESIZE, np.uint8)
    start = -memory.ctypes.data % mmap.PAGESIZE
    return Block(memory[start : start + nbytes])


class HostPool:
    """Keeps at most `capacity_bytes` idle, and page-locks at most as much."""

    def __init__(self, capacity_bytes: int, allocate: Callable[[int], Block] = private_block):
        self._capacity_bytes, self._allocate = capacity_bytes, allocate
        self._pinned: dict[int, int] = {}
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._returned: deque[Block] = deque()
        self._idle: list[Block] = []
        self._sweeping = False

    @property
    def idle_bytes(self) -> int:
        return sum(block.memory.nbytes for block in (*self._idle, *self._returned.copy()))

    def shrink(self, capacity_bytes: int) -> None:
        """Blocks that are idle now leave as they would have."""
        self._capacity_bytes = min(self._capacity_bytes, capacity_bytes)

    def empty(self, shape: Shape, dtype: DType, pin: Pin | None = None) -> Array:
        if math.prod(shape) * dtype.itemsize < POOLED_BYTES:
            return np.empty(shape, dtype)
        return np.asarray(self.lease(shape, dtype, pin))

    def lease(self, shape: Shape, dtype: DType, pin: Pin | None = None) -> Lease:
        """Only a block on its second use is pinned: locking costs as much as one copy."""
        nbytes = -(-math.prod(shape) * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._pid != os.getpid():
            self._reset()
        with self._lock:
            self._collect()
            fitting = [x for x in self._idle if nbytes <= x.memory.nbytes <= 1.25 * nbytes]
            block = fitting[-1] if fitting else None
            if block is not None:
                self._idle.remove(block)
            self._trim(self._capacity_bytes - (0 if block else nbytes))
            if not self._sweeping:
                self._sweeping = True
                threading.Thread(target=self._sweep, name="hybridsched-pool", daemon=True).start()
        if block is None:
            block = self._allocate(nbytes)
        elif pin is not None and block.unpin is None:
            self._pin(block, pin)
        return Lease(self, block, shape, dtype)

    def give_back(self, block: Block) -> None:
        """Called by finalisers, at any point of any thread, so it takes no lock."""
        if block.reusable and block.memory.nbytes <= self._capacity_bytes:
            block.idle_since = time.monotonic()
            self._returned.append(block)

    def close(self) -> None:
        with self._lock:
            self._capacity_bytes = -1
            self._collect()
            self._idle.clear()

    def _pin(self, block: Block, pin: Pin) -> None:
        address, nbytes, pinned = block.address, block.memory.nbytes, self._pinned
        if sum(pinned.copy().values()) + nbytes <= self._capacity_bytes and (
            undo := pin(address, nbytes)
        ):

            def unpin() -> None:
                undo()
                del pinned[address]

            pinned[address], block.unpin = nbytes, unpin

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())

    def _trim(self, allowed_bytes: int) -> None:
        oldest = time.monotonic() - _IDLE_S
        total = sum(block.memory.nbytes for block in self._idle)
        while self._idle and (total > allowed_bytes or self._idle[0].idle_since < oldest):
            total -= self._idle.pop(0).memory.nbytes

    def _sweep(self) -> None:
        while self._capacity_bytes >= 0:
            time.sleep(1.0)
            with self._lock:
                self._collect()
                self._trim(self._capacity_bytes)


def chunks(array: Array, elements: int) -> Iterator[tuple[tuple[Any, ...], int]]:
    """Cover an array in C order with parts of at most `elements`: each one's index and start."""
    axis, inner = array.ndim, 1
    while axis and inner * array.shape[axis - 1] <= elements:
        axis -= 1
        inner *= array.shape[axis]
    if axis == 0:
        yield (...,), 0
        return
    extent, step = array.shape[axis - 1], elements // inner
    for row, outer in enumerate(np.ndindex(array.shape[: axis - 1])):
        for at in range(0, extent, step):
            yield (*outer, slice(at, min(at + step, extent))), (row * extent + at) * inner


def as_region(index: tuple[Any, ...], ndim: int) -> tuple[slice, ...]:
    """An index of `chunks` as one slice for each axis, so that no axis is dropped."""
    given = [slice(i, i + 1) if isinstance(i, int) else i for i in index if i is not ...]
    return (*given, *[slice(None)] * (ndim - len(given)))


def stream(destination: Array, source: Array) -> None:
    """Copy with a cast, on one thread, to memory that this core will not read again soon."""
    if (
        source.nbytes < MIB
        or source.dtype != destination.dtype
        or not _stream_rows(destination, source)
    ):
        np.copyto(destination, source, casting="unsafe")


def _stream_rows(destination: Array, source: Array) -> bool:
    """False if the arrays have no long rows in common, or there is no compiled loop."""
    strides = zip(source.shape, source.strides, destination.strides)
    *outer, row = fuse(Loop(n, read, 0, written) for n, read, written in strides)
    *outer, rows = outer or [Loop(1, 0, 0, 0)]
    row_bytes = row.extent * source.itemsize
    is_long = row_bytes >= _LEAST_ROW_BYTES and row_bytes * rows.extent >= _LEAST_CALL_BYTES
    if not (is_long and row.a == row.c == source.itemsize and (compiled := native.loops())):
        return False
    starts = [(destination.ctypes.data, source.ctypes.data)]
    for n, read, _, written in outer:
        starts = [(to + i * written, at + i * read) for to, at in starts for i in range(n)]
    for to, at in starts:
        compiled.stream(to, rows.c, at, rows.a, row_bytes, rows.extent)
    return True


def copy(destination: Array, source: Array, team: Team, add: bool = False) -> None:
    """Copy with a cast, or add, on as many threads as the size repays."""
    share = max(destination.nbytes // (2 * team.threads), 2 * MIB) // destination.itemsize
    share = share if destination.nbytes >= LEAST_SHARED_BYTES else destination.size

    def part(index: tuple[Any, ...]) -> None:
        if add:
            np.add(destination[index], source[index], out=destination[index], casting="unsafe")
        elif destination.nbytes >= _UNCACHED_BYTES:
            stream(destination[index], source[index])
        else:
            np.copyto(destination[index], source[index], casting="unsafe")

    team.run(part, [index for index, _ in chunks(destination, share)])

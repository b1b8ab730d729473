"""A group member's streams, and the GPU memory through which it trades borders with others."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import cupy
from cupy.cuda import runtime

from hybridsched.backends.gpu.cuda import Card, array_at
from hybridsched.backends.host_memory import Array

_SHAREABLE_BYTES = 2 * 2**20  # CUDA shares whole allocations, and packs smaller ones together


class Slot:
    """Memory outside the pool, whose blocks other processes must not see."""

    def __init__(self, nbytes: int) -> None:
        try:
            memory = cupy.cuda.Memory(max(nbytes, _SHAREABLE_BYTES))
        except runtime.CUDARuntimeError:  # the pool may be sitting on the rest of the card
            cupy.get_default_memory_pool().free_all_blocks()
            memory = cupy.cuda.Memory(max(nbytes, _SHAREABLE_BYTES))
        self._memory = cupy.cuda.MemoryPointer(memory, 0)
        self.pointer: int = self._memory.ptr

    @functools.cached_property
    def address(self) -> bytes | None:
        """For another process; None where CUDA has no such thing."""
        try:
            return bytes(runtime.ipcGetMemHandle(self.pointer))
        except runtime.CUDARuntimeError:
            return None

    def fill(self, array: Any) -> None:
        """Queued on the current stream."""
        if array.flags.c_contiguous:
            _copy(self.pointer, array.data.ptr, array.nbytes, cupy.cuda.get_current_stream())
        else:
            cupy.copyto(array_at(self._memory, array.shape, array.dtype), array)


class Dock:
    """Borders arrive on a stream of their own, beside the kernels that work on the interior."""

    module = cupy
    new_slot = Slot

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.sample = Slot(1)
        self._arriving = cupy.cuda.Stream(non_blocking=True)
        self._opened: dict[bytes, int] = {}

    def wait(self) -> None:
        self.stream.synchronize()

    def can_open(self, address: bytes | None) -> bool:
        try:
            return address is not None and bool(self._open(address))
        except runtime.CUDARuntimeError:
            return False

    def fetch(self, slot: Slot | bytes, target: Any) -> None:
        """Fills a CuPy or NumPy array from a slot of this process or of another."""
        source = slot.pointer if isinstance(slot, Slot) else self._open(slot)
        with self._filling(target) as address:
            _copy(address, source, target.nbytes, self._arriving)

    def upload(self, source: Array, target: Any) -> None:
        if target.size:
            with self._filling(target) as address:
                _copy(address, source.ctypes.data, target.nbytes, self._arriving)

    def close(self) -> None:
        with contextlib.suppress(runtime.CUDARuntimeError):  # the context may be lost
            self.wait()
            while self._opened:
                _mappings.close(self._opened.popitem()[0])

    @contextlib.contextmanager
    def _filling(self, target: Any) -> Iterator[int]:
        """The address of dense room, whose contents are the target's when the block has ended."""
        with self._arriving as stream:
            room = target
            if not target.flags.c_contiguous:
                room = cupy.get_array_module(target).empty(target.shape, target.dtype)
            yield room.data.ptr if isinstance(room, cupy.ndarray) else room.ctypes.data
            stream.synchronize()
            if room is not target:
                target[...] = room
                stream.synchronize()

    def _open(self, address: bytes) -> int:
        if (pointer := self._opened.get(address)) is None:
            pointer = self._opened[address] = _mappings.open(address)
        return pointer


class _Mappings:
    """Older drivers let a process open another's memory only once, whichever members need it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), Counter[bytes]()
        self._pointers: dict[bytes, int] = {}

    def open(self, address: bytes) -> int:
        with self._lock:
            if address not in self._pointers:
                self._pointers[address] = runtime.ipcOpenMemHandle(address)
            self._users[address] += 1
            return self._pointers[address]

    def close(self, address: bytes) -> None:
        with self._lock:
            self._users[address] -= 1
            if not self._users[address]:
                del self._users[address]
                runtime.ipcCloseMemHandle(self._pointers.pop(address))


_mappings = _Mappings()


@contextlib.contextmanager
def docked(card: Card) -> Iterator[Dock]:
    """Within this, CuPy's functions run on the member's GPU and stream."""
    with card.current():
        dock = Dock()
        try:
            with dock.stream:
                yield dock
        finally:  # the pool would keep blocks for streams that are gone
            with contextlib.suppress(runtime.CUDARuntimeError):
                for stream in (dock.stream, dock._arriving):
                    cupy.get_default_memory_pool().free_all_blocks(stream)


def _copy(to: int, source: int, nbytes: int, stream: Any) -> None:
    runtime.memcpyAsync(to, source, nbytes, runtime.memcpyDefault, stream.ptr)

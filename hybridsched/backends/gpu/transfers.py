"""Copies between host and GPU, each direction on its own stream with its own pinned buffers."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from hybridsched.backends.gpu.cuda import Card, new_event
from hybridsched.backends.host_memory import Array, as_region, chunks
from hybridsched.backends.host_memory import stream as stream_copy
from hybridsched.backends.threads import Team
from hybridsched.model.dtypes import DType
from hybridsched.model.program import Loop, fuse
from hybridsched.model.reader import Reader
from hybridsched.model.units import KIB, MIB

SLOT_BYTES = 8 * MIB
_LEAST_CHUNK_BYTES = 2 * MIB  # waking another thread costs about as much as copying this
_DRIVER_STAGED_BYTES = 8 * MIB  # up to here the driver's own staging beats waking ours
_LEAST_ROW_BYTES, _LARGEST_PITCH = KIB, 2**31 - 1
_PINNED_MEMORY, _PORTABLE = 1, 1  # cudaMemoryTypeHost, cudaHostRegisterPortable


class _Slot:
    def __init__(self) -> None:
        self._memory = cupy.cuda.PinnedMemory(SLOT_BYTES, _PORTABLE)
        self.address: int = self._memory.ptr
        self.bytes = np.frombuffer(cupy.cuda.PinnedMemoryPointer(self._memory, 0), np.uint8)
        self.copied = cupy.cuda.Event(disable_timing=True)


class _Direction:
    """A stream, its staging threads, and at most two slots for each, made when first needed."""

    def __init__(self, card: Card, threads: int, name: str) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.team = Team(threads, f"hybridsched-{name}", lambda: runtime.setDevice(card.index))
        self._free: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        self._unmade = threading.Semaphore(2 * threads)

    @contextlib.contextmanager
    def slot(self) -> Iterator[_Slot]:
        slot = self._take()
        try:
            slot.copied.synchronize()  # refilling the source of a running copy is a race
            yield slot
        finally:
            self._free.put(slot)

    def _take(self) -> _Slot:
        try:
            slot = self._free.get_nowait()
            if slot.copied.done:
                return slot
            self._free.put(slot)
        except queue.Empty:
            pass
        if not self._unmade.acquire(blocking=False):
            return self._free.get()
        try:
            return _Slot()
        except BaseException:
            self._unmade.release()
            raise

    def staged(self, job: Callable[[Array, int], None], host: Array, dtype: DType) -> None:
        """Run `job` on each chunk of the array, with the chunk's place on the GPU in bytes."""
        share = host.size * dtype.itemsize // self.team.threads
        # Equal rounds for every thread; a little over, since chunks end with whole rows.
        share = share // -(-max(share, 1) // SLOT_BYTES) * 33 // 32
        elements = min(max(share, _LEAST_CHUNK_BYTES), SLOT_BYTES) // dtype.itemsize
        if host.size <= elements:
            job(host, 0)
            return
        flat = host.reshape(-1) if host.flags.c_contiguous else host
        parts = list(chunks(flat, elements))
        self.team.run(lambda part: job(flat[part[0]], part[1] * dtype.itemsize), parts)


class Transfers:
    """The GPU's side is always dense, in the C order of the host array."""

    def __init__(self, card: Card, threads: int) -> None:
        self._in = _Direction(card, threads, "copy-in")
        self._out = _Direction(card, threads, "copy-out")
        self.upload_stream = self._in.stream

    def upload(self, host: Array | Reader, address: int, dtype: DType) -> None:
        """Queue the copy. A pinned array is read until `uploaded` happens; no other is."""
        if isinstance(host, Reader):
            self._upload_read(host, address, dtype)
            return
        stream, kind = self._in.stream, runtime.memcpyHostToDevice
        if rows := _unstaged_rows(host, dtype):
            count, width, pitch = rows
            _copy_rows(address, width, host.ctypes.data, pitch, width, count, kind, stream.ptr)
            return

        def send(part: Array, offset: int) -> None:
            with self._in.slot() as slot:
                room = np.ndarray(part.shape, dtype, slot.bytes)
                stream_copy(room, part)
                runtime.memcpyAsync(address + offset, slot.address, room.nbytes, kind, stream.ptr)
                slot.copied.record(stream)

        self._in.staged(send, host, dtype)

    def _upload_read(self, reader: Reader, address: int, dtype: DType) -> None:
        """Reads in order and on one thread, which every kind of file allows."""
        stream, kind = self._in.stream, runtime.memcpyHostToDevice
        for index, start in chunks(np.broadcast_to(0, reader.shape), SLOT_BYTES // dtype.itemsize):
            part = reader[as_region(index, len(reader.shape))]
            with self._in.slot() as slot:
                room = np.ndarray(part.shape, dtype, slot.bytes)
                part.read_into(room)
                to = address + start * dtype.itemsize
                runtime.memcpyAsync(to, slot.address, room.nbytes, kind, stream.ptr)
                slot.copied.record(stream)

    def upload_packed(
        self, arrays: Sequence[Array], address: int, nbytes: int, dtype: DType
    ) -> None:
        """Queue one copy of small arrays, end to end."""
        stream, kind = self._in.stream, runtime.memcpyHostToDevice
        with self._in.slot() as slot:
            np.concatenate(arrays, axis=None, out=slot.bytes[:nbytes].view(dtype), casting="unsafe")
            runtime.memcpyAsync(address, slot.address, nbytes, kind, stream.ptr)
            slot.copied.record(stream)

    def uploaded(self) -> Any:
        return new_event(self._in.stream)

    def download(self, host: Array, address: int, dtype: DType) -> None:
        """Returns once the array is filled."""
        stream, kind = self._out.stream, runtime.memcpyDeviceToHost
        if rows := _unstaged_rows(host, dtype):
            count, width, pitch = rows
            _copy_rows(host.ctypes.data, pitch, address, width, width, count, kind, stream.ptr)
            new_event(stream).synchronize()
            return

        def fetch(part: Array, offset: int) -> None:
            with self._out.slot() as slot:
                room = np.ndarray(part.shape, dtype, slot.bytes)
                runtime.memcpyAsync(slot.address, address + offset, room.nbytes, kind, stream.ptr)
                slot.copied.record(stream)
                slot.copied.synchronize()
                stream_copy(part, room)

        self._out.staged(fetch, host, dtype)

    def drain(self) -> None:
        self._in.stream.synchronize()
        self._out.stream.synchronize()


def is_pinned(array: Array) -> bool:
    low, high = np.lib.array_utils.byte_bounds(array)
    return all(runtime.pointerGetAttributes(x).type == _PINNED_MEMORY for x in (low, high - 1))


def pin(address: int, nbytes: int) -> Callable[[], None] | None:
    """Page-lock a range for every GPU. Where the system refuses, copies are staged instead."""
    unregister, failure = runtime.hostUnregister, runtime.CUDARuntimeError
    try:
        runtime.hostRegister(address, nbytes, _PORTABLE)
    except failure:
        return None

    def unpin() -> None:
        try:  # noqa: SIM105 - modules may be gone when this runs at exit
            unregister(address)
        except failure:
            pass

    return unpin


def _unstaged_rows(host: Array, dtype: DType) -> tuple[int, int, int] | None:
    """Count, width and pitch in bytes, if the array is best left to the driver as it lies."""
    if host.dtype != dtype:
        return None
    if host.flags.c_contiguous:
        if host.nbytes <= _DRIVER_STAGED_BYTES:
            return 1, host.nbytes, host.nbytes
        count, width, pitch = 1, host.nbytes, host.nbytes
    else:
        loops = fuse(Loop(n, stride, 0, 0) for n, stride in zip(host.shape, host.strides))
        if len(loops) != 2 or loops[1].a != host.itemsize:
            return None
        count, width, pitch = loops[0].extent, loops[1].extent * host.itemsize, loops[0].a
        if not _LEAST_ROW_BYTES <= width <= pitch <= _LARGEST_PITCH:
            return None
    return (count, width, pitch) if is_pinned(host) else None


def _copy_rows(
    to: int, to_pitch: int, source: int, pitch: int, width: int, count: int, kind: int, stream: int
) -> None:
    if count == 1:
        runtime.memcpyAsync(to, source, width, kind, stream)
    else:
        runtime.memcpy2DAsync(to, to_pitch, source, pitch, width, count, kind, stream)

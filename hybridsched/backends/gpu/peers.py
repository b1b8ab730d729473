"""Copies from another GPU, or from another process's GPU memory, that pass the host by."""

import ctypes
import threading
from time import perf_counter
from typing import TYPE_CHECKING, Any

from cupy.cuda import runtime

from hybridsched.backends import tracing
from hybridsched.backends.gpu.cuda import driver_library, new_event

if TYPE_CHECKING:
    from hybridsched.backends.gpu.engine import GpuEngine

_opening = threading.Lock()


def copy_from(engine: "GpuEngine", address: int, array: Any) -> None:
    """Fill a dense array from as many bytes on any GPU."""
    start_s, stream = perf_counter(), engine.transfers.upload_stream
    with engine.card.current():
        runtime.memcpyAsync(
            array.data.ptr, address, array.nbytes, runtime.memcpyDefault, stream.ptr
        )
        new_event(stream).synchronize()
    tracing.note("copy in", start_s, array.nbytes)


def export(engine: "GpuEngine", array: Any) -> tuple[bytes, int] | None:
    """CUDA's handle of the allocation that holds the array, and its offset; None if refused."""
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    with engine.card.current():
        try:
            arguments = ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(array.data.ptr)
            if driver_library().cuMemGetAddressRange_v2(*arguments):
                return None
            return runtime.ipcGetMemHandle(base.value), array.data.ptr - base.value
        except (OSError, runtime.CUDARuntimeError):
            return None


def copy_exported(engine: "GpuEngine", handle: bytes, offset: int, array: Any) -> bool:
    """False where the two GPUs or processes cannot reach each other."""
    with _opening, engine.card.current():
        try:
            base = runtime.ipcOpenMemHandle(handle)
        except runtime.CUDARuntimeError:
            return False
        try:
            copy_from(engine, base + offset, array)
        finally:
            runtime.ipcCloseMemHandle(base)
    return True

"""Care for the memory that a worker maps from files and from other processes."""

import contextlib
import ctypes
import mmap
import os
import struct
import sys
import time
from collections.abc import Iterable, Iterator

import numpy as np

from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.backends.host_memory import Array
from hybridsched.runtime.shared import SharedArray
from hybridsched.storage import Stored

_POLL_S = 0.01


@contextlib.contextmanager
def sole_writer(destination: object, tile: int, on_piece: OnPiece) -> Iterator[None]:
    """A worker that has left the cluster may still be writing the tile, so its successor waits.

    The lock is on one byte of the file for each tile, and goes when its holder dies.
    """
    if sys.platform != "linux" or not isinstance(destination, SharedArray | Stored):
        yield
        return
    import fcntl

    path = destination.path if isinstance(destination, SharedArray) else destination.place.path
    request = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, tile, 1, 0)
    with open(path, "r+b", buffering=0) as file:
        is_taken = True
        while is_taken:
            try:
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, request)
                is_taken = False
            except (BlockingIOError, PermissionError):
                time.sleep(_POLL_S)
            except OSError:  # a file system without locks
                is_taken = False
            if on_piece:
                on_piece()
        yield


def let_go(arrays: Iterable[Array]) -> None:
    """Take these shared mappings out of the process's size. Their values stay in their files."""
    if sys.platform == "linux":
        advise = ctypes.CDLL(None).madvise
        for low, high in map(np.lib.array_utils.byte_bounds, arrays):
            start = low - low % mmap.PAGESIZE
            advise(ctypes.c_void_p(start), ctypes.c_size_t(high - start), mmap.MADV_DONTNEED)

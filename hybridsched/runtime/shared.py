"""Arrays that the processes of one host share.

On Linux a block is an anonymous file that others open through /proc. It has no name to leak, so
it goes when its last user does, even after a kill, and a small /dev/shm does not limit it.
"""

import contextlib
import functools
import mmap
import os
import socket
import tempfile
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hybridsched.backends.host_memory import Array, Block, Lease
from hybridsched.errors import ClusterError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape

_IDLE_S = 5.0

_mappings: dict[tuple[str, int], tuple[mmap.mmap, float]] = {}
_lock = threading.Lock()


class SharedBlock(Block):
    def __init__(self, nbytes: int) -> None:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("hybridsched")
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        else:
            descriptor, self.path = tempfile.mkstemp(prefix="hybridsched-")
            weakref.finalize(self, os.unlink, self.path)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, nbytes)
        self.inode = os.fstat(descriptor).st_ino
        super().__init__(np.frombuffer(mmap.mmap(descriptor, nbytes), np.uint8))


@dataclass(frozen=True)
class SharedArray:
    """A reference to a C-contiguous array in a shared block."""

    path: str
    inode: int
    offset_bytes: int
    shape: Shape
    dtype: DType

    def open(self) -> Array:
        """Mappings are kept for a while: faulting a block's pages in again costs a whole copy."""
        key = self.path, self.inode
        with _lock:
            mapping = _mappings[key][0] if key in _mappings else self._map()
            _mappings[key] = mapping, time.monotonic()
        return np.ndarray(self.shape, self.dtype, mapping, self.offset_bytes)

    def _map(self) -> mmap.mmap:
        with contextlib.suppress(OSError), open(self.path, "r+b", buffering=0) as file:
            if os.fstat(file.fileno()).st_ino == self.inode:  # descriptors are reused
                return mmap.mmap(file.fileno(), 0)
        raise ClusterError("a shared operand is gone, or lies on another host than this worker")


def reference(lease: Lease, offset_bytes: int, shape: Shape, dtype: DType) -> SharedArray:
    block = lease.block
    assert isinstance(block, SharedBlock)
    return SharedArray(block.path, block.inode, offset_bytes, shape, dtype)


def forget_idle_mappings() -> None:
    with _lock:
        oldest = time.monotonic() - _IDLE_S
        for key in [key for key, (_, used) in _mappings.items() if used < oldest]:
            del _mappings[key]


@functools.cache
def domain() -> str:
    """Equal in processes that can open each other's blocks."""
    try:
        place = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/pid"
        )
    except OSError:
        place = socket.gethostname()
    return f"{place} {os.getuid() if hasattr(os, 'getuid') else ''}"

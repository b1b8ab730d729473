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
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hybridsched.backends.host_memory import Array, Block, Lease, Pin
from hybridsched.errors import ClusterError, InputError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.runtime.hardware import host_memory

_IDLE_S = 10.0

_mappings: dict[tuple[str, int], "_Mapping"] = {}
_lock = threading.Lock()


class SharedBlock(Block):
    def __init__(self, nbytes: int, is_on_disk: bool = False) -> None:
        self.is_on_disk = is_on_disk
        _allow_many_open_files()
        folder = os.environ.get("HYBRIDSCHED_SCRATCH") or tempfile.gettempdir()
        try:
            descriptor = self._create(folder, is_on_disk)
            weakref.finalize(self, os.close, descriptor)
            os.ftruncate(descriptor, nbytes)
            if is_on_disk and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, nbytes)  # or a full disk would kill the process
        except OSError as error:
            if not is_on_disk:
                raise
            raise InputError(
                f"{nbytes:,} bytes must wait on disk, but {folder} refuses: {error.strerror}; "
                "raise the memory limit, or set HYBRIDSCHED_SCRATCH to a folder with room"
            ) from None
        self.inode = os.fstat(descriptor).st_ino
        super().__init__(np.frombuffer(mmap.mmap(descriptor, nbytes), np.uint8))

    def _create(self, folder: str, is_on_disk: bool) -> int:
        has_proc = hasattr(os, "memfd_create")
        if has_proc and not is_on_disk:
            descriptor = os.memfd_create("hybridsched")
        else:
            descriptor, self.path = tempfile.mkstemp(prefix="hybridsched-", dir=folder)
            remove = weakref.finalize(self, os.unlink, self.path)
            if not has_proc:
                return descriptor
            remove()
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        return descriptor


@dataclass(frozen=True)
class SharedArray:
    """A reference to a C-contiguous array in a shared block."""

    path: str
    inode: int
    offset_bytes: int
    shape: Shape
    dtype: DType
    is_on_disk: bool = False

    def open(self, pin: Pin | None = None, job: str = "") -> Array:
        """Mappings are kept for a while: faulting a block's pages in again costs a whole copy.

        With `pin`, a block is page-locked when a second job comes to it, as a loop's does.
        """
        key = self.path, self.inode
        with _lock:
            if not _mappings:
                threading.Thread(target=_forget_idle, name="hybridsched-maps", daemon=True).start()
            if (mapping := _mappings.get(key)) is None:
                mapping = _mappings[key] = _Mapping(np.frombuffer(self._map(), np.uint8))
            mapping.idle_since = time.monotonic()
            if pin and not self.is_on_disk:
                mapping.pin_if_reused(pin, job)
        return np.asarray(_View(mapping, self))

    def _map(self) -> mmap.mmap:
        with contextlib.suppress(OSError), open(self.path, "r+b", buffering=0) as file:
            if os.fstat(file.fileno()).st_ino == self.inode:  # descriptors are reused
                return mmap.mmap(file.fileno(), 0)
        raise ClusterError("a shared operand is gone, or lies on another host than this worker")


class _Mapping(Block):
    """Another process's block. It is unlocked, then unmapped, after its last view has gone."""

    first_job: str | None = None
    is_settled = False

    def pin_if_reused(self, pin: Pin, job: str) -> None:
        self.first_job = self.first_job or job
        if job != self.first_job and not self.is_settled:
            self.is_settled = True
            pinned = sum(each.memory.nbytes for each in _mappings.values() if each.unpin)
            if pinned + self.memory.nbytes <= host_memory()[0] // 4:
                self.unpin = pin(self.address, self.memory.nbytes)


class _View:
    def __init__(self, mapping: _Mapping, array: SharedArray) -> None:
        self._mapping = mapping
        whole = np.ndarray(array.shape, array.dtype, mapping.memory, array.offset_bytes)
        self.__array_interface__ = whole.__array_interface__


def reference(lease: Lease, offset_bytes: int, shape: Shape, dtype: DType) -> SharedArray:
    block = lease.block
    assert isinstance(block, SharedBlock)
    return SharedArray(block.path, block.inode, offset_bytes, shape, dtype, block.is_on_disk)


def reference_to(array: Array) -> SharedArray | None:
    """None unless the array is the whole of a shared lease."""
    lease: object = array.base
    if isinstance(lease, Lease) and isinstance(lease.block, SharedBlock):
        return reference(lease, 0, array.shape, array.dtype)
    return None


def forbid_reuse(arrays: Iterable[Array]) -> None:
    """For those that an abandoned task may still be using."""
    for array in arrays:
        lease: object = array.base
        if isinstance(lease, Lease):
            lease.block.reusable = False


def _forget_idle() -> None:
    while True:
        time.sleep(1.0)
        with _lock:
            oldest = time.monotonic() - _IDLE_S
            for key in [key for key, x in _mappings.items() if x.idle_since < oldest]:
                del _mappings[key]
            if not _mappings:
                return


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


@functools.cache
def _allow_many_open_files() -> None:
    """Each block holds two descriptors."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

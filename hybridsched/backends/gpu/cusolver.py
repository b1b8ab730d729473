"""cuSOLVER. CuPy's bindings lack some of these solvers and hide the statuses.

cuSOLVER is column-major, so it sees the transpose of each matrix, and the rows of the vectors that
it returns are the conjugates of the left ones. Inputs are overwritten. Those of the eigenvalue and
singular value solvers are contiguous stacks in double precision.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.dtypes import DType

_VECTORS, _LOWER, _ECONOMY = 1, 0, 1
_DATA_TYPES = {"f": 0, "d": 1, "F": 4, "D": 5}  # CUDA_R_32F, CUDA_R_64F and the complex ones
_ALLOCATION_FAILED, _ALIGNMENT = 2, 256
_JACOBI_SWEEPS = 50

_CODES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64, "z": ctypes.c_size_t}
_ARGUMENTS = {
    "Create": "p",
    "SetStream": "pp",
    "CreateParams": "p",
    "CreateGesvdjInfo": "p",
    "XgesvdjSetMaxSweeps": "pi",
    "DgesvdjBatched_bufferSize": "piii pi p pi pi p pi",
    "ZgesvdjBatched_bufferSize": "piii pi p pi pi p pi",
    "DgesvdjBatched": "piii pi p pi pi pip pi",
    "ZgesvdjBatched": "piii pi p pi pi pip pi",
    "XsyevBatched_bufferSize": "ppiil ipl ip i pp l",
    "XsyevBatched": "ppiil ipl ip i pzpz p l",
    "Xpotrf_bufferSize": "ppil ipl i pp",
    "Xpotrf": "ppil ipl i pzpz p",
    "Xgetrf_bufferSize": "ppll ipl i pp",
    "Xgetrf": "ppll ipl p i pzpz p",
    "Xgesvdp_bufferSize": "ppiill ipl ip ipl ipl i pp",
    "Xgesvdp": "ppiill ipl ip ipl ipl i pzpz pp",
}


@functools.cache
def _library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cusolver").abs_path)
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"cuSOLVER cannot be loaded: {error}") from None


@functools.cache
def _function(name: str) -> Any:
    function = getattr(_library(), f"cusolverDn{name}")
    function.argtypes = [_CODES[code] for code in _ARGUMENTS[name].replace(" ", "")]
    return function


def _call(name: str, *arguments: Any) -> None:
    if (status := _function(name)(*arguments)) == _ALLOCATION_FAILED:
        raise MemoryLimitError("cuSOLVER ran out of GPU memory")
    if status:
        raise DeviceError(f"cusolverDn{name} failed with status {status}")


def _create(name: str) -> ctypes.c_void_p:
    made = ctypes.c_void_p()
    _call(name, ctypes.byref(made))
    return made


class Cusolver:
    """For one thread at a time. `cholesky` and `lu` are queued, on memory that `room` lends.

    The others need the stream to be current, and have ended when they return.
    """

    def __init__(self, stream: int) -> None:
        self._handle, self._params = _create("Create"), _create("CreateParams")
        self._jacobi = _create("CreateGesvdjInfo")
        _call("SetStream", self._handle, stream)
        _call("XgesvdjSetMaxSweeps", self._jacobi, _JACOBI_SWEEPS)
        self.has_batched_eigh = hasattr(_library(), "cusolverDnXsyevBatched")  # from CUDA 12.6.2

    def cholesky(
        self, dtype: DType, n: int, address: int, pitch: int, room: Callable[[int], int]
    ) -> int:
        """Of the lower triangle. Gives the address of the status."""
        kind = _DATA_TYPES[dtype.char]
        head = (self._handle, self._params, _LOWER, n, kind, address, pitch, kind)
        status, memory = self._lent("Xpotrf", head, _ALIGNMENT, room)
        _call("Xpotrf", *head, *memory, status)
        return status

    def lu(
        self, dtype: DType, m: int, n: int, address: int, pitch: int, room: Callable[[int], int]
    ) -> int:
        """Gives the address of the n pivots, which have 64 bits and count from 1."""
        kind = _DATA_TYPES[dtype.char]
        head = (self._handle, self._params, m, n, kind, address, pitch)
        nbytes = -(-(8 * n + 4) // _ALIGNMENT) * _ALIGNMENT
        pivots, memory = self._lent("Xgetrf", (*head, kind), nbytes, room)
        _call("Xgetrf", *head, pivots, kind, *memory, pivots + 8 * n)
        return pivots

    def _lent(
        self, name: str, head: tuple[Any, ...], own_bytes: int, room: Callable[[int], int]
    ) -> tuple[int, tuple[int, ...]]:
        """The address of `own_bytes`, and the workspace's arguments."""
        on_gpu, on_host = _workspace_bytes(name, head)
        self._host = np.empty(max(on_host, 1), np.uint8)
        own = room(own_bytes + on_gpu + _ALIGNMENT)
        return own, (own + own_bytes, on_gpu, self._host.ctypes.data, on_host)

    def eigh(self, x: Any) -> tuple[Any, Any]:
        count, n, _ = x.shape
        values, info = cupy.empty((count, n), np.float64), cupy.zeros(count, np.int32)
        kind, real = _DATA_TYPES[x.dtype.char], _DATA_TYPES["d"]
        head = (self._handle, self._params, _VECTORS, _LOWER, n, kind, x.data.ptr, n)
        workspace = _Workspace("XsyevBatched", (*head, real, values.data.ptr, kind), count)
        workspace.call(info.data.ptr, count)
        return values, _marked(x, info)

    def jacobi_svd(self, x: Any) -> Any:
        """Of square matrices."""
        count, n, _ = x.shape
        values, info = cupy.empty((count, n), np.float64), cupy.zeros(count, np.int32)
        u, v = cupy.empty(x.shape, x.dtype), cupy.empty(x.shape, x.dtype)
        name = "ZgesvdjBatched" if x.dtype.kind == "c" else "DgesvdjBatched"
        head = (self._handle, _VECTORS, n, n, x.data.ptr, n, values.data.ptr)
        arguments, size = (*head, u.data.ptr, n, v.data.ptr, n), ctypes.c_int()
        _call(f"{name}_bufferSize", *arguments, ctypes.byref(size), self._jacobi, count)
        work = cupy.empty(max(size.value, 1), x.dtype)
        _call(name, *arguments, work.data.ptr, size.value, info.data.ptr, self._jacobi, count)
        return _marked(v, info)

    def polar_svd(self, x: Any) -> Any:
        """Of one matrix with no more rows than columns."""
        _, n, m = x.shape
        values, info = cupy.empty(n, np.float64), cupy.zeros(1, np.int32)
        u, v = cupy.empty(x.shape, x.dtype), cupy.empty((1, n, n), x.dtype)
        kind, real = _DATA_TYPES[x.dtype.char], _DATA_TYPES["d"]
        head = (self._handle, self._params, _VECTORS, _ECONOMY, m, n, kind, x.data.ptr, m)
        results = (real, values.data.ptr, kind, u.data.ptr, m, kind, v.data.ptr, n)
        workspace, perturbation = _Workspace("Xgesvdp", (*head, *results, kind)), ctypes.c_double()
        workspace.call(info.data.ptr, ctypes.byref(perturbation))
        return _marked(v, info)


class _Workspace:
    """The memory that one call of the 64-bit interface asks for. It must outlive the work."""

    def __init__(self, name: str, head: tuple[Any, ...], *tail: int) -> None:
        on_gpu, on_host = _workspace_bytes(name, head, *tail)
        self._name, self._head = name, head
        self._gpu = cupy.empty(max(on_gpu, 1), np.uint8)
        self._host = np.empty(max(on_host, 1), np.uint8)

    def call(self, *tail: Any) -> None:
        memory = (self._gpu.data.ptr, self._gpu.size, self._host.ctypes.data, self._host.size)
        _call(self._name, *self._head, *memory, *tail)


def _workspace_bytes(name: str, head: tuple[Any, ...], *tail: int) -> tuple[int, int]:
    """On the GPU and on the host."""
    on_gpu, on_host = ctypes.c_size_t(), ctypes.c_size_t()
    _call(f"{name}_bufferSize", *head, ctypes.byref(on_gpu), ctypes.byref(on_host), *tail)
    return on_gpu.value, on_host.value


def _marked(vectors: Any, info: Any) -> Any:
    """With NaN for each matrix whose status is bad. Waits for the solver."""
    for number in np.flatnonzero(info.get()).tolist():
        vectors[number].fill(np.nan)
    return vectors

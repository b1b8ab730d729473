"""One GPU's streams, handles, kernels and memory."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any

import cupy
from cupy.cuda import runtime

from hybridsched.backends.gpu import cublas, tables
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape

_STRANDED_S = 5.0
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation and CUDA_ERROR_OUT_OF_MEMORY


class Lane:
    """A stream with the cuBLAS handle that runs on it."""

    def __init__(self, workspace: Any) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.handle = cublas.create_handle(self.stream.ptr, workspace.ptr)


class Card:
    """Every run waits for its streams before it returns, so memory is only freed when idle."""

    def __init__(self, index: int) -> None:
        self.index = index
        with self.current():
            self._properties = runtime.getDeviceProperties(index)
            self.multiprocessors = self._properties["multiProcessorCount"]
            self.shared_bytes = self._properties["sharedMemPerBlockOptin"]
            self.capability = self._properties["major"], self._properties["minor"]
            # Graphs recorded on one lane replay on the other, so the two can share a workspace.
            # Generated kernels, which run on the same stream, use it between cuBLAS's calls.
            self.workspace = cupy.cuda.Memory(cublas.WORKSPACE_BYTES)
            self.compute = Lane(self.workspace)
            self.recording = Lane(self.workspace)
            self.idle_stream = cupy.cuda.Stream(non_blocking=True)
        self.table_pool = cupy.cuda.MemoryPool()
        self._stranded = 0.0, 0
        """When an allocation last failed, and the pool's free bytes, which were of no use to it."""
        self.launching = threading.Lock()
        self.kernels = functools.cache(self._compile)

    def current(self) -> "_Current":
        return _Current(self.index)

    def allocate(self, nbytes: int) -> Any:
        """CuPy's pool keeps blocks by stream, so no kernel of the caller still reads these."""
        try:
            with self.compute.stream:
                return cupy.cuda.alloc(nbytes)
        except cupy.cuda.memory.OutOfMemoryError:
            self._stranded = time.monotonic(), cupy.get_default_memory_pool().free_bytes()
            raise self._no_room(nbytes) from None

    def allocate_table(self, nbytes: int) -> Any:
        """In the common pool, a long-lived table would keep a large block from being freed."""
        try:
            return self.table_pool.malloc(nbytes)
        except cupy.cuda.memory.OutOfMemoryError:
            raise self._no_room(nbytes) from None

    def write(self, address: int, host: Any) -> None:
        """Queue a copy of a pageable array, which the driver has taken when this returns."""
        kind, stream = runtime.memcpyHostToDevice, self.compute.stream.ptr
        runtime.memcpyAsync(address, host.ctypes.data, host.nbytes, kind, stream)

    def read(self, address: int, host: Any) -> None:
        """Queue a copy into a small array, after the kernels so far."""
        kind, stream = runtime.memcpyDeviceToHost, self.compute.stream.ptr
        runtime.memcpyAsync(host.ctypes.data, address, host.nbytes, kind, stream)

    def record(self, queue: Callable[[Lane], None]) -> Any:
        """A graph; None if another thread spoilt the capture, as a device-wide wait does."""
        lane = self.recording
        lane.stream.begin_capture(runtime.streamCaptureModeRelaxed)
        try:
            try:
                queue(lane)
            finally:
                graph = lane.stream.end_capture()
        except (runtime.CUDARuntimeError, DeviceError):
            return None
        return graph

    def free_bytes(self) -> int:
        with self.current():
            pool = cupy.get_default_memory_pool()
            free = runtime.memGetInfo()[0] + pool.free_bytes()
            if pool.get_limit():
                free = min(free, pool.get_limit() - pool.used_bytes())
            failed, fragments = self._stranded
            is_recent = time.monotonic() - failed < _STRANDED_S
            return max(free - min(fragments, pool.free_bytes()) * is_recent, 0)

    def release_idle(self) -> None:
        """Hands the pools' unused blocks back, for the allocations that CUDA makes itself."""
        with self.current():
            cupy.get_default_memory_pool().free_all_blocks()
            self.table_pool.free_all_blocks()

    def describe(self) -> tuple[str, int]:
        """The model and its total memory."""
        return self._properties["name"].decode(), self._properties["totalGlobalMem"]

    def check(self) -> None:
        """Raises if kernels cannot be compiled and loaded, as when NVRTC is missing."""
        with self.current():
            self.kernels(cupy.dtype("float64"))

    def loss(self) -> str | None:
        """What has ended the context, if anything. Only a new process can use the GPU then."""
        try:
            with self.current():
                self.idle_stream.synchronize()
        except runtime.CUDARuntimeError as error:
            return str(error)
        return None

    def _no_room(self, nbytes: int) -> MemoryLimitError:
        return MemoryLimitError(
            f"GPU {self.index} could not allocate {nbytes:,} bytes, with "
            f"{runtime.memGetInfo()[0]:,} free; pass a smaller memory_limit"
        )

    def _compile(self, dtype: DType) -> dict[str, Any]:
        module = cupy.RawModule(code=tables.render(dtype), options=("--std=c++17",))
        return {name: module.get_function(name) for name in ("direct", "permute", "thin", "deep")}


class _Current:
    """Makes a GPU current, and its failed allocations our error.

    A class, since a generator's context would cost more than a launch.
    """

    __slots__ = ("_before", "_index")

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        self._before = runtime.getDevice()
        runtime.setDevice(self._index)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._before != self._index:
            runtime.setDevice(self._before)
        if error is not None and _is_out_of_memory(error):
            raise MemoryLimitError(f"GPU {self._index} ran out of memory: {error}") from None


def _is_out_of_memory(error: BaseException) -> bool:
    """Graphs, kernels' code and pinned buffers are allocated by CUDA, outside the pool."""
    if isinstance(error, runtime.CUDARuntimeError | cupy.cuda.driver.CUDADriverError):
        return bool(error.status == _OUT_OF_MEMORY)
    return isinstance(error, cupy.cuda.memory.OutOfMemoryError)


def compile_kernel(name: str, macros: Mapping[str, object], sources: Sequence[str]) -> Any:
    """From this package's files. CuPy compiles it at its first use, and keeps it on disk."""
    lines = [f"#define {key} {value}" for key, value in macros.items()]
    lines += [files(__package__).joinpath(each).read_text(encoding="utf-8") for each in sources]
    return cupy.RawKernel("\n".join(lines), name, options=("--std=c++17",))


def new_event(stream: Any) -> Any:
    event = cupy.cuda.Event(disable_timing=True)
    event.record(stream)
    return event


def array_at(memory: Any, shape: Shape, dtype: DType, strides: Shape | None = None) -> Any:
    return cupy.ndarray(shape, dtype, memory, strides)


@functools.cache
def driver_library() -> Any:
    """For the calls that CuPy has no binding for."""
    loader = getattr(ctypes, "WinDLL", None)
    return loader("nvcuda.dll") if loader else ctypes.CDLL("libcuda.so.1")

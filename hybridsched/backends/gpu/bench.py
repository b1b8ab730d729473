"""Dense linear algebra on one GPU. Each task has a stream, so that the narrow kernels of one task's
factorisation run beside the products of another."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from importlib.resources import files
from time import perf_counter
from typing import Any, Self

import cupy
import numpy as np
from cupy.cuda import runtime

from hybridsched.backends import tracing
from hybridsched.backends.bench import Argument, Bench, Factored, OnPiece, first_bad_pivot
from hybridsched.backends.gpu import cublas, lu
from hybridsched.backends.gpu.cuda import Card, array_at, new_event
from hybridsched.backends.gpu.cusolver import Cusolver
from hybridsched.backends.gpu.engine import GpuEngine
from hybridsched.backends.gpu.launching import KernelLaunch
from hybridsched.backends.gpu.timeline import Timeline
from hybridsched.backends.host_memory import Array
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape

_SIDE, _THREADS, _MOST_BLOCKS = 32, 256, 2**16
_LEAVING_BYTES = 4 * 2**20  # less is not worth another thread
_SHORT_BYTES = 2 * 2**20
_ELEMENTS = {4: "float", 8: "double", 16: "double2"}

_idle: defaultdict[tuple[Card, bool], list["_Lane"]] = defaultdict(list)


class _Lane:
    """A stream with its handles. Like the CUDA context, it is kept and counts toward no budget."""

    def __init__(self, is_urgent: bool) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=-1 if is_urgent else 0)
        self._workspace = cupy.cuda.Memory(cublas.WORKSPACE_BYTES)
        self.handle = cublas.create_handle(self.stream.ptr, self._workspace.ptr)

    @functools.cached_property
    def solver(self) -> Cusolver:
        return Cusolver(self.stream.ptr)


@functools.cache
def _kernel(card: Card, itemsize: int, name: str) -> Any:
    return _module(card, itemsize).get_function(name)


@functools.cache
def _module(card: Card, itemsize: int) -> Any:
    source = files(__package__).joinpath("bench.cu").read_text(encoding="utf-8")
    code = f"#define ELEMENT {_ELEMENTS[itemsize]}\n{source}"
    return cupy.RawModule(code=code, options=("--std=c++17",))


class GpuBench(Bench):
    def __init__(self, engine: GpuEngine, dtype: DType, on_piece: OnPiece, is_urgent: bool) -> None:
        super().__init__(dtype, on_piece)
        self._engine, self._card, self._is_urgent = engine, engine.card, is_urgent
        self._rooms = [[], []]
        self._kept: list[Any] = []
        self._leaving: list[Future[None]] = []
        self._scratch = self._last_turn = None
        self._is_busy = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._card.current())
            idle = _idle[self._card, self._is_urgent]
            try:
                self._lane = idle.pop()
            except IndexError:
                self._lane = _Lane(self._is_urgent)
            stack.callback(idle.append, self._lane)
            self._stream = self._lane.stream
            self._timeline = None if tracing.active.spans is None else Timeline(self._card)
            stack.callback(self._end)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @contextlib.contextmanager
    def lent(self) -> Iterator[int]:
        """Makes the stream CuPy's current one, and gives its cuBLAS handle."""
        with self._computing(), self._stream:
            yield self._lane.handle

    def holds(self, array: Any) -> bool:
        return isinstance(array, cupy.ndarray)

    def empty(self, shape: Shape) -> Any:
        self._kept.append(self._card.allocate(math.prod(shape) * self.dtype.itemsize))
        return array_at(self._kept[-1], shape, self.dtype)

    def turn(self) -> None:
        """The rooms of the turn before last are filled while the last one computes."""
        super().turn()
        self._rooms.reverse()
        before, self._last_turn = self._last_turn, new_event(self._stream)
        if before is not None:
            before.synchronize()

    def load(self, source: Any, room: Any) -> None:
        if self._is_short(source) and self._is_dense(room):
            start_s, kind = perf_counter(), runtime.memcpyHostToDevice
            self._copy(room.data.ptr, source.ctypes.data, source.nbytes, kind)
            tracing.note("copy in", start_s, source.nbytes)
            return
        if not self.holds(source):
            self.wait()
        self._fill(source, room)

    def store(self, room: Any, out: Any) -> None:
        self.wait()
        if self._is_short(out) and self._is_dense(room):
            start_s, kind = perf_counter(), runtime.memcpyDeviceToHost
            self._copy(out.ctypes.data, room.data.ptr, out.nbytes, kind)
            self.wait()
            tracing.note("copy out", start_s, out.nbytes)
        elif self.holds(out):
            self._fill(room, out) if self.holds(room) else self._engine.upload(room, out)
        elif self.holds(room):
            self._engine.download(room, out)
        else:
            out[...] = room

    def on_host(self, array: Any) -> Array:
        if not self.holds(array):
            return np.asarray(array)
        self.store(array, host := np.empty(array.shape, array.dtype))
        return host

    def diagonal(self, a: Any) -> Array:
        (address, pitch), count = self._matrix(a), min(a.shape)
        room = self._room(count * a.itemsize)
        self._launch("copy", -(-count // _SIDE), room, 1, address, pitch + 1, 1, count, 1)
        return self._read(room, count, a.dtype)

    def transpose(self, a: Any, cleared: int = 0) -> None:
        self._launch("transpose", (-(-len(a) // _SIDE)) ** 2, *self._matrix(a), len(a), cleared)

    def conjugate(self, a: Any) -> None:
        with self.lent():
            cupy.conjugate(a, out=a)

    def spoil(self, a: Any) -> None:
        with self.lent():
            a.fill(np.nan)

    def gather(self, to: Any, source: Any, rows: Array) -> None:
        self._move_rows(to, source, rows, False)

    def scatter(self, to: Any, rows: Array, source: Any) -> None:
        self._move_rows(to, source, rows, True)

    def factor(self, a: Any, room: Any, out: Any = None) -> Factored:
        if not lu.takes(self._card, self.dtype, len(room)):
            return super().factor(a, room, out)
        self.load(a, room)
        return self._own_lu(room, out if isinstance(out, np.ndarray) else None)

    def factor_tall(self, a: Any, spare: Any) -> Factored:
        is_ours = lu.takes(self._card, self.dtype, len(a))
        return self._own_lu(a, None) if is_ours else super().factor_tall(a, spare)

    def _own_lu(self, a: Any, out: Array | None) -> Factored:
        """Rows that are final leave for `out` while the others are being factored."""
        count, stream, sent = a.shape[1], self._stream, 0
        address, least = self._room(4 * count), max(_LEAVING_BYTES // a.strides[0], count // 16)
        with self._computing():
            for final in lu.queue(self._card, stream.ptr, self._lane.handle, a, address):
                if out is not None and final - sent >= least and final < count:
                    self._send(a[sent:final], out[sent:final])
                    sent = final
                if self._on_piece:
                    self._on_piece()
        pivots = self._read(address, count, np.int32)
        if out is None:
            return Factored(pivots, first_bad_pivot(self.diagonal(a)))
        self.store(a[sent:], out[sent:])
        for each in self._leaving:
            each.result()
        return Factored(pivots, first_bad_pivot(out.diagonal()), is_delivered=True)

    def _send(self, room: Any, out: Array) -> None:
        """A download that follows the work so far, on another thread."""
        ready, timeline = new_event(self._stream), self._timeline

        def download() -> None:
            ready.synchronize()
            start_s = perf_counter()
            self._engine.download(room, out)
            if timeline:
                timeline.since("copy out", start_s, room.nbytes)

        try:
            self._leaving.append(self._engine.downloader.submit(download))
        except RuntimeError:  # pools close when the main thread ends
            download()

    def _lu(self, columns: Any) -> Array:
        (count, length), (address, pitch) = columns.shape, self._matrix(columns)
        with self._computing():
            pivots = self._lane.solver.lu(self.dtype, length, count, address, pitch, self._room)
        return np.clip(self._read(pivots, count, np.int64) - 1, 0, length - 1).astype(np.int32)

    def _cholesky(self, a: Any, lower: bool) -> int:
        """cuSOLVER is quicker on what it sees as the lower triangle."""
        if lower:
            self.transpose(a)
        with self._computing():
            status = self._lane.solver.cholesky(self.dtype, len(a), *self._matrix(a), self._room)
        if lower:
            self.transpose(a, cleared=1)
        else:
            self._launch("clear", len(a), *self._matrix(a), len(a), -1)
        return int(self._read(status, 1, np.int32)[0])

    def _is_dense(self, array: Any) -> bool:
        return self.holds(array) and array.dtype == self.dtype and array.flags.c_contiguous

    def _is_short(self, host: Any) -> bool:
        """Whether it is copied sooner on this stream than handed to the copying streams."""
        is_small = type(host) is np.ndarray and 0 < host.nbytes <= _SHORT_BYTES
        return is_small and host.dtype == self.dtype and host.flags.c_contiguous

    def _copy(self, to: int, source: int, nbytes: int, kind: int) -> None:
        self._is_busy = True
        runtime.memcpyAsync(to, source, nbytes, kind, self._stream.ptr)

    def _fill(self, source: Any, room: Any) -> None:
        if not room.size:
            return
        if not self.holds(source):
            steps = source.strides
            if steps and len(source) == source.shape[1] and abs(steps[0]) < abs(steps[1]):
                self._engine.upload(source.T, room)
                self.transpose(room)
            else:
                self._engine.upload(source, room)
        elif source.dtype == room.dtype == self.dtype and self._is_aligned(source):
            (rows, columns), steps = room.shape, [x // room.itemsize for x in source.strides]
            blocks = -(-rows // _SIDE) * -(-columns // _SIDE)
            self._launch(
                "copy", blocks, *self._matrix(room), source.data.ptr, *steps, rows, columns
            )
        else:
            with self.lent():
                cupy.copyto(room, source, casting="unsafe")

    def _move_rows(self, to: Any, source: Any, rows: Array, scatters: bool) -> None:
        if not (elements := len(rows) * to.shape[1]):
            return
        rows, kind = np.ascontiguousarray(rows, np.int64), runtime.memcpyHostToDevice
        index = self._room(rows.nbytes)
        self._copy(index, rows.ctypes.data, rows.nbytes, kind)
        blocks, sides = min(-(-elements // _THREADS), _MOST_BLOCKS), (len(rows), to.shape[1])
        matrices = *self._matrix(to), *self._matrix(source)
        self._launch("move_rows", blocks, *matrices, index, *sides, scatters)

    def _room(self, nbytes: int) -> int:
        """The address of scratch memory, which holds until the next is asked for."""
        scratch: Any = self._scratch
        if scratch is None or scratch.mem.size < nbytes:
            self.wait()
            self._scratch = scratch = None
            self._scratch = scratch = self._card.allocate(nbytes)
        return scratch.ptr

    def _read(self, address: int, count: int, dtype: Any) -> Array:
        host, kind = np.empty(count, dtype), runtime.memcpyDeviceToHost
        self._copy(host.ctypes.data, address, host.nbytes, kind)
        self.wait()
        return host

    def _launch(self, name: str, blocks: int, *arguments: int) -> None:
        function = _kernel(self._card, self.dtype.itemsize, name).kernel.ptr
        with self._computing():
            KernelLaunch(function, blocks, _THREADS, 0, arguments, False)(self._stream.ptr)

    def _blas(self, name: str, *arguments: Argument) -> None:
        with self._computing():
            cublas.call(name, self.dtype, self._lane.handle, arguments)

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        self._is_busy, timeline = True, self._timeline
        start = timeline.mark(self._stream) if timeline else None
        yield
        self._is_busy = True
        if timeline:
            timeline.end("compute", start, self._stream)

    def wait(self) -> None:
        if self._is_busy:
            self._stream.synchronize()
            self._is_busy = False

    def _end(self) -> None:
        """Nothing may use the memory when it is let go."""
        errors = [each.exception() for each in self._leaving]
        self._stream.synchronize()
        self._kept.clear()
        self._rooms, self._scratch = [], None
        if self._timeline:
            self._timeline.deliver()
        if error := next(filter(None, errors), None):
            raise error

    def _address(self, array: Any) -> int:
        return array.data.ptr

    def _is_aligned(self, array: Any) -> bool:
        return not any(each % array.itemsize for each in (array.data.ptr, *array.strides))

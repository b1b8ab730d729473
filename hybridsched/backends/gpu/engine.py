"""Runs routines on one GPU, copying the next piece in and the last one out while one computes."""

import contextlib
import functools
import math
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from hybridsched.backends import tracing
from hybridsched.backends.gpu import transfers
from hybridsched.backends.gpu.cuda import Card, array_at, new_event
from hybridsched.backends.gpu.express import Express
from hybridsched.backends.gpu.forks import Fork
from hybridsched.backends.gpu.generated import LIBRARY, Referee, Stopwatch, alignments
from hybridsched.backends.gpu.programs import LoadedProgram
from hybridsched.backends.gpu.timeline import Timeline
from hybridsched.backends.host_memory import Array
from hybridsched.errors import MemoryLimitError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.problems import Problem
from hybridsched.model.reader import Reader
from hybridsched.model.routine import Piece, Region, Routine, count_pieces, part_of

OnPiece = Callable[[], None] | None


class GpuEngine:
    def __init__(
        self, index: int, staging_threads: int, new_referee: Callable[[Card], Referee]
    ) -> None:
        self.card = Card(index)
        self.referee = new_referee(self.card)
        with self.card.current():
            self.transfers = transfers.Transfers(self.card, staging_threads)
        self.downloader = ThreadPoolExecutor(2, "hybridsched-tiles", runtime.setDevice, (index,))
        self.prepare = functools.lru_cache(maxsize=256)(functools.partial(LoadedRoutine, self))
        self._admission = threading.Condition()
        self._admitted_bytes = 0

    def empty(self, shape: Shape, dtype: DType) -> Any:
        """An array that only we will use."""
        with self.card.current():
            return array_at(self.card.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)

    def empty_for_caller(self, shape: Shape, dtype: DType) -> Any:
        """An array of the caller's stream, whose earlier work is waited for."""
        with self.card.current():
            cupy.cuda.get_current_stream().synchronize()
            try:
                return cupy.empty(shape, dtype)
            except cupy.cuda.memory.OutOfMemoryError as error:
                raise MemoryLimitError(f"no room for the result on the GPU: {error}") from None

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """CuPy's own functions run on our stream within this, and have ended when it does."""
        with self.card.current(), self.card.compute.stream as stream:
            try:
                yield
            except cupy.cuda.memory.OutOfMemoryError as error:
                raise MemoryLimitError(f"GPU {self.card.index} is full: {error}") from None
            finally:
                stream.synchronize()

    def wait_for_caller(self) -> None:
        with self.card.current():
            cupy.cuda.get_current_stream().synchronize()

    def upload(self, host: Array | Reader, array: Any) -> None:
        """Fill a GPU array of the same shape."""
        if not array.flags.c_contiguous:
            dense = self.empty(array.shape, array.dtype)
            self.upload(host, dense)
            self._copy_within(array, dense)
        elif host.size:
            start_s = perf_counter()
            with self.card.current():
                self.transfers.upload(host, array.data.ptr, array.dtype)
                self.transfers.uploaded().synchronize()
            tracing.note("copy in", start_s, array.nbytes)

    def download(self, array: Any, host: Array) -> None:
        """Fill a host array of the same shape."""
        if not array.flags.c_contiguous:
            dense = self.empty(array.shape, array.dtype)
            self._copy_within(dense, array)
            array = dense
        if host.size:
            start_s = perf_counter()
            with self.card.current():
                self.transfers.download(host, array.data.ptr, array.dtype)
            tracing.note("copy out", start_s, array.nbytes)

    def clone(self, array: Any) -> Any:
        copy = self.empty(array.shape, array.dtype)
        self._copy_within(copy, array)
        return copy

    def run_sum(
        self,
        problem: Problem,
        arrays: Sequence[Any],
        adds: bool,
        saving_s: float,
        apart: Callable[[], None],
    ) -> None:
        """Several products in one generated kernel or, until one has won, each `apart`."""
        card, start_s = self.card, perf_counter()
        addresses = [array.data.ptr for array in arrays]
        with card.current():
            way, report = LIBRARY
            if not any(map(operator.mod, addresses, alignments(problem))):
                way, report = self.referee(problem, ["term by term"], saving_s).next_turn()

            def run() -> None:
                if isinstance(way, int):
                    return apart()
                with card.launching:
                    way(card.compute.stream.ptr, addresses, adds)

            try:
                report(Stopwatch(card.compute, run)) if report else run()
            finally:
                card.compute.stream.synchronize()
        if not isinstance(way, int):
            tracing.note("compute", start_s)

    def pin(self, address: int, nbytes: int) -> Callable[[], None] | None:
        with self.card.current():
            return transfers.pin(address, nbytes)

    def is_pinned(self, host: Array) -> bool:
        with self.card.current():
            return transfers.is_pinned(host)

    @contextlib.contextmanager
    def admit(self, nbytes: int, limit_bytes: int) -> Iterator[None]:
        """Runs on several threads overlap only while their workspaces fit the limit together."""
        with self._admission:
            while self._admitted_bytes and self._admitted_bytes + nbytes > limit_bytes:
                self._admission.wait()
            self._admitted_bytes += nbytes
        try:
            yield
        finally:
            with self._admission:
                self._admitted_bytes -= nbytes
                self._admission.notify_all()

    def _copy_within(self, to: Any, source: Any) -> None:
        with self.computing():
            cupy.copyto(to, source, casting="unsafe")


class LoadedRoutine:
    """Called with the operands and then the output, each a NumPy array or one on this GPU."""

    def __init__(self, engine: GpuEngine, routine: Routine) -> None:
        self.engine, self.routine = engine, routine
        arrays = len(routine.terms)
        with engine.card.current():
            self.programs = {
                extents: LoadedProgram(engine.card, program, arrays + 1, engine.referee)
                for extents, program in routine.programs.items()
            }
        staged = {*routine.packed, *routine.buffers}
        self.in_place = [i for i in range(arrays) if i not in staged]
        self.offsets = np.zeros(arrays + 1, np.int64)
        self.offsets[list(routine.packed)] = list(routine.packed.values())
        self._only = None if staged or routine.cuts else self.programs[()]
        self._sole: Fork | None = None
        self.can_queue = self._only is not None and not routine.workspace_bytes

    def express(self, shape: Shape, is_for_caller: bool) -> Express | None:
        """Once a generated kernel has won the whole routine."""
        card, dtype = self.engine.card, self.routine.dtype
        return Express(card, self._sole, shape, dtype, is_for_caller) if self._sole else None

    def queue(self, arrays: Sequence[Any]) -> None:
        """Launch without waiting, within `GpuEngine.computing`. The arrays must outlive that."""
        assert self._only is not None
        self._only.launch([*[array.data.ptr for array in arrays], 0], self.routine.adds)

    def __call__(self, arrays: Sequence[Any], on_piece: OnPiece) -> None:
        card, only = self.engine.card, self._only
        with card.current():
            nbytes = self.routine.workspace_bytes
            if only is None or tracing.active.spans is not None:
                _Pipeline(self, arrays, card.allocate(nbytes) if nbytes else None).run(on_piece)
                return
            pointers = [array.data.ptr for array in arrays]
            try:
                if not (self._sole and self._sole.launch_alone(card, pointers, self.routine.adds)):
                    workspace: Any = card.allocate(nbytes) if nbytes else None
                    only.launch([*pointers, workspace.ptr if nbytes else 0], self.routine.adds)
                    self._sole = only.sole_fork
                if on_piece:  # while the GPU works, as between pieces
                    on_piece()
            finally:
                card.compute.stream.synchronize()


class _Pipeline:
    """One run. The host keeps as many pieces ahead of the GPU as the buffers have copies."""

    def __init__(self, loaded: LoadedRoutine, arrays: Sequence[Any], workspace: Any) -> None:
        self._engine, self._routine, self._programs = loaded.engine, loaded.routine, loaded.programs
        self._arrays, self._workspace = arrays, workspace
        self._stream = loaded.engine.card.compute.stream
        self._base = workspace.ptr if workspace is not None else 0
        self._pointers = loaded.offsets + self._base
        if loaded.in_place:
            self._pointers[loaded.in_place] = [arrays[i].data.ptr for i in loaded.in_place]
        self._origins = self._pointers.copy()
        self._regions: dict[int, Region] = {}
        self._turns = dict.fromkeys(self._routine.buffers, -1)
        self._computing: deque[Any] = deque()
        self._leaving: deque[Future[None]] = deque()
        self._timeline = None if tracing.active.spans is None else Timeline(loaded.engine.card)

    def run(self, on_piece: OnPiece) -> None:
        try:
            self._run(on_piece)
        except BaseException:
            # Nothing may still use the workspace or the caller's arrays when they are let go.
            for download in self._leaving:
                download.exception()
            self._stream.synchronize()
            self._engine.transfers.drain()
            raise
        if self._timeline:
            self._timeline.deliver()

    def _run(self, on_piece: OnPiece) -> None:
        routine, output = self._routine, self._routine.output
        changing = sorted({*routine.cut_arrays, *routine.buffers} - {output})
        slices = count_pieces([cut for cut in routine.cuts if cut.label not in routine.terms[-1]])
        last = count_pieces(routine.cuts) - 1
        timeline, inward = self._timeline, self._engine.transfers.upload_stream
        copies = {array: buffer.copies for array, buffer in routine.buffers.items()}
        tiles_ahead, ahead = copies.pop(output, 1), max([2, *copies.values()])
        for number, (piece, extents, first) in enumerate(routine.walk()):
            if len(self._computing) == ahead:
                self._computing.popleft().synchronize()
            loads = [x for x in changing if self._advance(x, piece) and x in routine.buffers]
            start = timeline.mark(inward) if timeline else None
            nbytes = (0 if number else self._upload_packed()) + sum(map(self._load, loads))
            if nbytes:
                self._stream.wait_event(self._engine.transfers.uploaded())
            if nbytes and timeline:
                timeline.end("copy in", start, inward, nbytes)
            if self._advance(output, piece) and len(self._leaving) == tiles_ahead:
                self._leaving.popleft().result()
            start = timeline.mark(self._stream) if timeline else None
            for array in routine.conjugated.intersection(loads):
                self._conjugate_uploaded(array)
            adds = routine.adds or number % slices > 0
            self._programs[extents].launch(self._pointers.tolist(), adds, first)
            if timeline:
                timeline.end("compute", start, self._stream)
            self._computing.append(new_event(self._stream))
            if output in routine.buffers and (number + 1) % slices == 0:
                self._store(number == last)
            if on_piece:
                on_piece()
        self._stream.synchronize()
        for download in self._leaving:
            download.result()

    def _upload_packed(self) -> int:
        routine, packed, dtype = self._routine, self._routine.packed, self._routine.dtype
        if not packed:
            return 0
        first, last = min(packed), max(packed)
        nbytes: int = packed[last] - packed[first] + self._arrays[last].size * dtype.itemsize
        arrays = [
            np.conjugate(np.asarray(self._arrays[i], dtype))
            if i in routine.conjugated
            else self._arrays[i]
            for i in packed
        ]
        self._engine.transfers.upload_packed(arrays, self._base + packed[first], nbytes, dtype)
        return nbytes

    def _advance(self, array: int, piece: Piece) -> bool:
        """Point at the piece's part of an array; False if that is the part of the piece before."""
        routine = self._routine
        region = routine.region(array, piece)
        if self._regions.get(array) == region:
            return False
        self._regions[array] = region
        if buffer := routine.buffers.get(array):
            self._turns[array] += 1
            self._pointers[array] = self._base + buffer.address(self._turns[array])
            return True
        whole, offset = self._arrays[array], 0
        if array in routine.packed:
            for part, extent in zip(region, whole.shape):
                offset = offset * extent + (part.start or 0)
            offset *= routine.dtype.itemsize
        else:
            offset = sum((part.start or 0) * stride for part, stride in zip(region, whole.strides))
        self._pointers[array] = self._origins[array] + offset
        return True

    def _part(self, array: int) -> Any:
        part = part_of(self._arrays[array], self._regions[array])
        if isinstance(part, Reader):  # without strides, its buffer is in C order
            return part
        return part.transpose(self._routine.buffers[array].order)

    def _room(self, array: int, shape: Shape) -> Any:
        offset = int(self._pointers[array]) - self._base
        return array_at(self._workspace + offset, shape, self._routine.dtype)

    def _load(self, array: int) -> int:
        """The bytes that come from the host: none for a cast on the GPU."""
        part, dtype = self._part(array), self._routine.dtype
        if isinstance(part, np.ndarray | Reader):
            self._engine.transfers.upload(part, int(self._pointers[array]), dtype)
            return part.size * dtype.itemsize
        with self._stream:
            if array in self._routine.conjugated and part.dtype.kind == "c":
                cupy.conjugate(part, out=self._room(array, part.shape), casting="unsafe")
            else:
                cupy.copyto(self._room(array, part.shape), part, casting="unsafe")
        return 0

    def _conjugate_uploaded(self, array: int) -> None:
        if isinstance(part := self._part(array), np.ndarray | Reader):
            room = self._room(array, (part.size,))
            with self._stream:
                cupy.conjugate(room, out=room)

    def _store(self, is_last: bool) -> None:
        output, computed = self._routine.output, self._computing[-1]
        part, address = self._part(output), int(self._pointers[output])
        if not isinstance(part, np.ndarray):
            with self._stream:
                cupy.copyto(part, self._room(output, part.shape), casting="unsafe")
            return

        def download() -> None:
            computed.synchronize()
            start_s, dtype = perf_counter(), self._routine.dtype
            self._engine.transfers.download(part, address, dtype)
            if self._timeline:
                self._timeline.since("copy out", start_s, part.size * dtype.itemsize)

        if not is_last:
            with contextlib.suppress(RuntimeError):  # pools close when the main thread ends
                self._leaving.append(self._engine.downloader.submit(download))
                return
        download()

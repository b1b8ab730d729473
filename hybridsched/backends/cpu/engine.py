"""Runs routines on this process's cores."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.backends import host_memory, tracing
from hybridsched.backends.cpu.blas import limited_blas
from hybridsched.backends.cpu.kernels import Buffers, Kernels, Step
from hybridsched.backends.host_memory import Array, HostPool
from hybridsched.backends.threads import Team
from hybridsched.model.program import Program
from hybridsched.model.reader import Reader
from hybridsched.model.routine import Region, Routine, part_of

OnPiece = Callable[[], None] | None
"""Called after each piece; it may raise to stop the run."""
Prepared = Callable[[Sequence[Array], OnPiece], None]
"""Takes the operands and then the output."""

_BYTE = np.dtype(np.uint8)


class CpuEngine:
    """`caps_blas` is for a BLAS that started more threads than a container's quota can feed."""

    def __init__(self, threads: int, pool: HostPool, caps_blas: bool = False) -> None:
        self.team = Team(threads, "hybridsched-cpu")
        self.kernels = Kernels(self.team)
        self._pool, self._caps_blas = pool, caps_blas
        self.prepare = functools.lru_cache(maxsize=256)(self._prepare)

    @contextlib.contextmanager
    def yielding(self) -> Iterator[None]:
        """For work beside a GPU, whose copying threads would hold BLAS up at its barriers."""
        token = object()
        self.kernels.yielding.add(token)
        try:
            with limited_blas(max(self.team.threads // 2, 1)):
                yield
        finally:
            self.kernels.yielding.remove(token)

    def _prepare(self, routine: Routine) -> Prepared:
        run = self._in_pieces(routine) if routine.cuts or routine.buffers else self._whole(routine)
        run = np.errstate(all="ignore")(run)  # as in einsum and on a GPU, overflow is silent
        if not self._caps_blas:
            return run

        def capped(arrays: Sequence[Array], on_piece: OnPiece) -> None:
            with limited_blas(self.team.threads):
                run(arrays, on_piece)

        return capped

    def _steps(self, program: Program, adds: bool = False) -> list[Step]:
        instructions = [each for (each,) in program.launches]  # only a GPU shares launches
        last = instructions[-1]
        steps = [self.kernels.step(x, program.dtype, adds and x is last) for x in instructions]
        for each in program.shortcuts:
            from hybridsched.backends.cpu.batches import ShortcutStep  # small calls never load it

            replaced, ends = steps[each.first : each.stop], each.stop == len(steps)
            step = ShortcutStep(each, replaced, adds and ends, self.team, self.kernels.yielding)
            # Each launch keeps its position, at which a piece may start.
            steps[each.first : each.stop] = [step, *[_skip] * (len(replaced) - 1)]
        return steps

    def _whole(self, routine: Routine) -> Prepared:
        steps, workspace = self._steps(routine.program, routine.adds), (routine.workspace_bytes,)

        def run(arrays: Sequence[Array], on_piece: OnPiece) -> None:
            buffers = (*arrays, self._pool.empty(workspace, _BYTE)) if workspace[0] else arrays
            start_s = perf_counter()
            for step in steps:
                step(buffers)
            tracing.note("compute", start_s)
            if on_piece:
                on_piece()

        return run

    def _in_pieces(self, routine: Routine) -> Prepared:
        output = routine.output
        changing = sorted({*routine.cut_arrays, *routine.buffers, output})

        @functools.cache
        def steps(extents: tuple[int, ...], adds: bool) -> list[Step]:
            return self._steps(routine.programs[extents], adds)

        def run(arrays: Sequence[Array], on_piece: OnPiece) -> None:
            workspace = self._pool.empty((routine.workspace_bytes,), _BYTE)
            buffers = [*arrays, workspace]
            trace = None if tracing.active.spans is None else tracing.Trace()
            current: dict[int, Region] = {}
            for piece, extents, first in routine.walk():
                same_tile = current.get(output) == routine.region(output, piece)
                if current and not same_tile:
                    self._store(routine, buffers, part_of(arrays[output], current[output]), trace)
                start_s, loaded = perf_counter(), 0
                for i in changing:
                    if current.get(i) != (region := routine.region(i, piece)):
                        current[i] = region
                        buffers[i] = self._load(routine, i, part_of(arrays[i], region), workspace)
                        loaded += buffers[i].nbytes if i in routine.buffers and i != output else 0
                if trace and loaded:
                    trace.since("copy in", start_s, loaded)
                start_s = perf_counter()
                for step in steps(extents, same_tile or routine.adds)[first:]:
                    step(buffers)
                if trace:
                    trace.since("compute", start_s)
                if on_piece:
                    on_piece()
            self._store(routine, buffers, part_of(arrays[output], current[output]), trace)
            if trace:
                trace.deliver()

        return run

    def _load(self, routine: Routine, array: int, part: Any, workspace: Array) -> Array:
        buffer = routine.buffers.get(array)
        if buffer is None:
            return np.asarray(part)
        shape = [part.shape[axis] for axis in buffer.order]
        room = np.ndarray(shape, routine.dtype, workspace, buffer.offset_bytes)
        if isinstance(part, Reader):
            part.read_into(room)  # without strides, its buffer is in C order
        elif array != routine.output:
            host_memory.copy(room, part.transpose(buffer.order), self.team)
        if array in routine.conjugated:
            np.conjugate(room, out=room)
        return room

    def _store(
        self, routine: Routine, buffers: Buffers, tile: Array, trace: tracing.Trace | None
    ) -> None:
        if buffer := routine.buffers.get(routine.output):
            start_s, room = perf_counter(), buffers[routine.output]
            host_memory.copy(tile.transpose(buffer.order), room, self.team)
            if trace:
                trace.since("copy out", start_s, room.nbytes)


def _skip(buffers: Buffers) -> None:
    """A launch that a shortcut has made already."""

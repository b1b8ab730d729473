"""Runs routines on this process's cores."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from hybridsched.backends import host_memory
from hybridsched.backends.cpu.blas import limited_blas
from hybridsched.backends.cpu.kernels import Buffers, Kernels, Step
from hybridsched.backends.host_memory import Array, HostPool
from hybridsched.backends.threads import Team
from hybridsched.model.program import Program
from hybridsched.model.routine import Region, Routine, lengths, part_of, pieces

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
        instructions = [each for launch in program.launches for each in launch]
        last = instructions[-1]
        return [self.kernels.step(x, program.dtype, adds and x is last) for x in instructions]

    def _whole(self, routine: Routine) -> Prepared:
        steps, workspace = self._steps(routine.program), (routine.workspace_bytes,)

        def run(arrays: Sequence[Array], on_piece: OnPiece) -> None:
            buffers = (*arrays, self._pool.empty(workspace, _BYTE)) if workspace[0] else arrays
            for step in steps:
                step(buffers)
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
            current: dict[int, Region] = {}
            for piece in pieces(routine.cuts):
                adds = current.get(output) == routine.region(output, piece)
                if current and not adds:
                    self._store(routine, buffers, arrays[output], current[output])
                for i in changing:
                    if current.get(i) != (region := routine.region(i, piece)):
                        current[i] = region
                        buffers[i] = self._load(routine, i, part_of(arrays[i], region), workspace)
                for step in steps(lengths(piece), adds):
                    step(buffers)
                if on_piece:
                    on_piece()
            self._store(routine, buffers, arrays[output], current[output])

        return run

    def _load(self, routine: Routine, array: int, part: Array, workspace: Array) -> Array:
        buffer = routine.buffers.get(array)
        if buffer is None:
            return part
        part = part.transpose(buffer.order)
        room = np.ndarray(part.shape, routine.dtype, workspace, buffer.offset_bytes)
        if array != routine.output:
            host_memory.copy(room, part, self.team)
        return room

    def _store(self, routine: Routine, buffers: Buffers, out: Array, region: Region) -> None:
        if buffer := routine.buffers.get(routine.output):
            part = part_of(out, region).transpose(buffer.order)
            host_memory.copy(part, buffers[routine.output], self.team)

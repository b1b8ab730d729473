"""Dense linear algebra on this process's cores."""

from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.backends import host_memory, tracing
from hybridsched.backends.bench import Address, Argument, Bench, Flag, OnPiece
from hybridsched.backends.cpu import lapack
from hybridsched.backends.cpu.permute import permute
from hybridsched.backends.host_memory import Array, HostPool
from hybridsched.backends.threads import LEAST_SHARED_BYTES, Team
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.program import Loop
from hybridsched.model.reader import Reader
from hybridsched.model.units import MIB

_BLOCK = 128  # two such squares stay in a core's cache
_TILED_BYTES = 2 * MIB  # below, NumPy transposes within the cache
_ABOVE = np.triu(np.ones((_BLOCK, _BLOCK), bool), 1)


class CpuBench(Bench):
    def __init__(self, team: Team, pool: HostPool, dtype: DType, on_piece: OnPiece) -> None:
        super().__init__(dtype, on_piece)
        self._team, self._pool, self._start_s = team, pool, perf_counter()

    def __exit__(self, *error: object) -> None:
        tracing.note("compute", self._start_s)

    def wait(self) -> None:
        """Nothing is queued."""

    def holds(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def empty(self, shape: Shape) -> Array:
        return self._pool.empty(shape, self.dtype)

    def load(self, source: Array | Reader, room: Array) -> None:
        if isinstance(source, Reader):
            source.read_into(room)
        elif room.nbytes >= _TILED_BYTES and min(room.shape) > 1 and self.is_usable(source.T):
            steps = zip(room.shape, source.strides, room.strides)
            loops = (Loop(n, a // room.itemsize, 0, c // room.itemsize) for n, a, c in steps)
            permute(tuple(loops), source, room, self._team)
        elif room.nbytes < LEAST_SHARED_BYTES:
            np.copyto(room, source, casting="unsafe")
        else:
            host_memory.copy(room, source, self._team)

    def store(self, room: Array, out: Array) -> None:
        host_memory.copy(out, room, self._team)

    def on_host(self, array: Any) -> Array:
        return np.asarray(array)

    def diagonal(self, a: Array) -> Array:
        return a.diagonal()

    def transpose(self, a: Array) -> None:
        def mirror(start: int) -> None:
            own = slice(start, start + _BLOCK)
            for other in (slice(at, at + _BLOCK) for at in range(0, start + 1, _BLOCK)):
                kept = a[own, other].copy()
                a[own, other] = a[other, own].T
                a[other, own] = kept.T

        self._by_blocks(mirror, a)

    def conjugate(self, a: Array) -> None:
        np.conjugate(a, out=a)

    def spoil(self, a: Array) -> None:
        a[...] = np.nan

    def gather(self, to: Array, source: Array, rows: Array) -> None:
        gather_rows(to, source, rows, self._team)

    def scatter(self, to: Array, rows: Array, source: Array) -> None:
        to[rows] = source

    def _lu(self, columns: Array) -> Array:
        (count, length), status = columns.shape, np.zeros(1, np.int32)
        pivots = np.empty(count, np.int32)
        results = Address(pivots.ctypes.data), Address(status.ctypes.data)
        lapack.call("getrf", self.dtype, length, count, *self._matrix(columns), *results)
        return np.clip(pivots - 1, 0, length - 1)

    def _cholesky(self, a: Array, lower: bool) -> int:
        status, triangle = np.zeros(1, np.int32), Flag(b"U" if lower else b"L", 0)
        arguments = triangle, len(a), *self._matrix(a), Address(status.ctypes.data)
        lapack.call("potrf", self.dtype, *arguments)

        def clear(start: int) -> None:
            own = slice(start, start + _BLOCK)
            above = _ABOVE[: len(a) - start, : len(a) - start]
            np.copyto(a[own, own], 0, where=above if lower else above.T)
            a[own, slice(own.stop, None) if lower else slice(start)] = 0

        self._by_blocks(clear, a)
        return int(status[0])

    def _by_blocks(self, job: Any, a: Array) -> None:
        starts = range(0, len(a), _BLOCK)
        if a.nbytes >= LEAST_SHARED_BYTES:
            self._team.run(job, starts[::-1])
        else:
            for start in starts:
                job(start)

    def _blas(self, name: str, *arguments: Argument) -> None:
        lapack.call(name, self.dtype, *arguments)

    def _address(self, array: Array) -> int:
        return array.ctypes.data

    def _is_aligned(self, array: Array) -> bool:
        return array.flags.aligned


def gather_rows(to: Array, source: Array, rows: Array, team: Team) -> None:
    """`to[...] = source[rows]`, with little memory beside them."""
    step = max(MIB // 4 // max(to[:1].nbytes, 1), 1)

    def part(start: int) -> None:
        to[start : start + step] = source[rows[start : start + step]]

    starts = range(0, len(rows), step)
    if to.nbytes >= LEAST_SHARED_BYTES:
        team.run(part, starts)
    else:
        for start in starts:
            part(start)

"""The matrix-vector kernels of either kind of device, behind one interface."""

import contextlib
import functools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.backends import host_memory, tracing
from hybridsched.backends.cpu import matvec as on_cores
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.panels import Panel
from hybridsched.model.reader import Reader
from hybridsched.model.sparse import Sparse
from hybridsched.runtime.machine import CPU, this_machine


class Cores:
    xp: Any = np

    def __init__(self, threads: int | None = None) -> None:
        machine = this_machine()
        self._team, self._pool = machine.cpu.team, machine.pool
        self._threads = threads or self._team.threads

    def dense(self, a: Any, panel: Panel, x: Any, y: Any, adds: bool) -> object:
        on_cores.dense(a, panel, x, y, adds, self._team, self._threads)
        return None

    def sparse(self, matrix: Sparse, x: Any, y: Any, adds: bool) -> object:
        on_cores.sparse(matrix, x, y, adds, self._team, self._threads)
        return None

    def has(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and array.flags.aligned

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return self._pool.empty(shape, dtype)

    def copy_of(self, array: Any, dtype: DType) -> Any:
        start_s, room = perf_counter(), self.empty(array.shape, dtype)
        if isinstance(array, Reader):
            array.read_into(room)
        else:
            host_memory.copy(room, array, self._team)
        tracing.note("copy in", start_s, room.nbytes)
        return room

    def store(self, made: Any, target: Any) -> None:
        target[...] = made

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        start_s = perf_counter()
        yield
        tracing.note("compute", start_s)


class Gpu:
    """Kernels are queued on the current stream, and give a workspace to hold until they end."""

    def __init__(self, name: str) -> None:
        from hybridsched.backends.gpu import matvec

        self.kernels, self.xp = matvec, matvec.xp
        self.dense, self.sparse = matvec.dense, matvec.sparse
        self._engine = this_machine().gpu(name)
        self.empty = self._engine.empty

    def has(self, array: Any) -> bool:
        return isinstance(array, self.xp.ndarray)

    def copy_of(self, array: Any, dtype: DType) -> Any:
        room = self.empty(array.shape, dtype)
        if self.has(array):
            self._engine._copy_within(room, array)
        else:
            self._engine.upload(array, room)
        return room

    def store(self, made: Any, target: Any) -> None:
        if self.has(target):
            self._engine._copy_within(target, made)
        else:
            self._engine.download(made, target)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        start_s = perf_counter()
        with self._engine.computing():
            yield
        tracing.note("compute", start_s)


Side = Cores | Gpu


@functools.cache
def side_of(device: str) -> Side:
    return Cores() if device == CPU else Gpu(device)


def is_dense(side: Side, array: Any, dtype: DType) -> bool:
    return side.has(array) and array.dtype == dtype and array.flags.c_contiguous


def dense_on(side: Side, array: Any, dtype: DType) -> Any:
    """The array itself where it can be."""
    return array if is_dense(side, array, dtype) else side.copy_of(array, dtype)


def room_for(side: Side, target: Any) -> Any:
    return (
        target if is_dense(side, target, target.dtype) else side.empty(target.shape, target.dtype)
    )

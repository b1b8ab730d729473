"""Launches of small factorisations and solves."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import cupy
from cupy.cuda import alloc_pinned_memory, get_current_stream
from cupy.cuda.runtime import getDevice, setDevice

from hybridsched.backends import small_solves as fields
from hybridsched.backends import tracing
from hybridsched.backends.gpu import small_solves_source as sources
from hybridsched.backends.gpu.block_source import tensor_cores
from hybridsched.backends.gpu.cuda import Card
from hybridsched.backends.gpu.launching import KernelLaunch
from hybridsched.backends.small_solves import CHOLESKY, FACTORISES, LOWER, SOLVES, Job
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.units import KIB

Room = tuple[int, Shape, DType]
"""A field, and the array to make for it."""

_MANY = 1024  # fewer matrices take one wave of the general kernels, which serve all sizes
_MOST_SHARED_BYTES = 72 * KIB
_ANY_FAILED, _TABLE, _FIRSTS = 4, 5, 6  # among the words of the kernels' `Job`


def run(card: Card, job: Job, meanwhile: Callable[[], object] | None = None) -> bool:
    """Whether any status is not 0."""
    words = _words(job)
    with card.current():
        launches = _launches_of(card, job)
        if job.table is not None:
            memory = card.allocate(job.table.nbytes)
            words[_TABLE] = memory.ptr
            card.write(memory.ptr, job.table)
        return _launch(card, card.compute.stream, launches, words, meanwhile)


class Express:
    """Runs a stack's job on new arrays. They are of the caller's stream if `is_for_caller`."""

    def __init__(
        self, card: Card, job: Job, results: list[Room], scratch: list[Room], is_for_caller: bool
    ) -> None:
        self._card, self._words, self._is_for_caller = card, _words(job), is_for_caller
        self._rooms, self._results = results + scratch, len(results)
        self._places = [fields.A, *[fields.B] * bool(job.flags & SOLVES)]
        self._places += [field for field, _, _ in self._rooms]
        with card.current():
            self._launches = _launches_of(card, job)

    def __call__(self, operands: Sequence[Any]) -> list[Any] | None:
        """None if it cannot run, or if a matrix fails and statuses are not among the results."""
        card, words = self._card, self._words.copy()
        if getDevice() != card.index or tracing.active.spans is not None:
            return None
        setDevice(card.index)  # a new thread has no context yet
        try:
            if self._is_for_caller:  # behind the caller's own work, which spares a wait
                stream, made = get_current_stream(), self._new_rooms()
            else:
                with card.compute.stream as stream:
                    made = self._new_rooms()
        except cupy.cuda.memory.OutOfMemoryError:
            return None
        for field, array in zip(self._places, [*operands, *made]):
            words[_FIRSTS + field] = array.data.ptr
        any_failed = _launch(card, stream, self._launches, words, None)
        return None if any_failed and fields.STATUS not in self._places else made[: self._results]

    def _new_rooms(self) -> list[Any]:
        return [cupy.ndarray(shape, dtype) for _, shape, dtype in self._rooms]


def _words(job: Job) -> list[int]:
    return [job.entries, job.flags, job.longest, job.widest, 0, 0, *job.firsts, *job.steps]


def _launch(
    card: Card,
    stream: Any,
    launches: list[KernelLaunch],
    words: list[int],
    meanwhile: Callable[[], object] | None,
) -> bool:
    pinned = alloc_pinned_memory(4)
    any_failed = ctypes.c_int.from_address(pinned.ptr)
    any_failed.value, words[_ANY_FAILED] = 0, pinned.ptr
    try:
        with card.launching:
            for launch in launches:
                launch(stream.ptr, words)
        if meanwhile:
            meanwhile()
    finally:
        stream.synchronize()
    return bool(any_failed.value)


def _launches_of(card: Card, job: Job) -> list[KernelLaunch]:
    n, size = job.longest, job.dtype.itemsize
    layout = job.steps[fields.A], job.firsts[fields.A_DOWN], job.firsts[fields.A_ACROSS]
    is_dense = layout == (n * n * size, n * size, size)
    return _launches(card, *job[:5], job.table is None, is_dense)


@functools.lru_cache(maxsize=1024)
def _launches(
    card: Card,
    flags: int,
    dtype: DType,
    entries: int,
    longest: int,
    widest: int,
    is_stack: bool,
    is_dense: bool,
) -> list[KernelLaunch]:
    """A launch's arguments lie end to end, so the first one's address is that of the `Job`."""
    cores, is_cholesky, is_many = tensor_cores(card.capability), flags & CHOLESKY, entries >= _MANY
    kernels, launches, words = [], [], [0] * (_FIRSTS + 2 * fields.FIELDS)
    if flags & FACTORISES and is_many and is_dense and longest <= fields.LARGEST_TINY:
        is_lower = bool(flags & LOWER) or not is_cholesky
        kernels.append(sources.tiny(dtype, cores, longest, bool(is_cholesky), is_lower))
    elif flags & FACTORISES and is_cholesky:
        kernels.append(sources.cholesky(dtype, cores, longest, is_many))
    elif flags & FACTORISES:
        kernels.append(sources.lu(dtype, cores, longest))
    if flags & SOLVES:
        kernels.append(sources.substitute(dtype, cores, longest, widest, is_stack))
    for source, threads, shared_bytes, tasks, columns in kernels:
        blocks = -(-entries * (max(-(-widest // columns), 1) if columns else 1) // tasks)
        function = _compiled(card, source).kernel.ptr
        launches.append(KernelLaunch(function, blocks, threads, shared_bytes, words, False))
    return launches


@functools.cache
def _compiled(card: Card, source: sources.Source) -> Any:
    kernel = cupy.RawKernel(source.render(), source.name, options=("--std=c++17",))
    room_bytes = card.shared_bytes - kernel.shared_size_bytes
    kernel.max_dynamic_shared_size_bytes = min(room_bytes, _MOST_SHARED_BYTES)
    return kernel

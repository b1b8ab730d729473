"""Takes a program's shortcuts: runs batches of tiny products and chains in compiled kernels."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

from hybridsched.backends import native
from hybridsched.backends.cpu.batch_source import BatchKernel, render
from hybridsched.backends.cpu.blas import run_on_cores
from hybridsched.backends.cpu.compiling import PRODUCT_S, Savings
from hybridsched.backends.cpu.kernels import Buffers, Step
from hybridsched.backends.threads import Team
from hybridsched.model.entries import Entry, Vectors, sweeps
from hybridsched.model.entry_stages import plan_stages, plan_sweeps
from hybridsched.model.problems import Problem
from hybridsched.model.program import Shortcut
from hybridsched.model.units import MIB

STREAMED_BYTES = 16 * MIB
"""A smaller output may still be in the cache when it is next read."""
_BYTES_PER_CYCLE = 16  # that a core moves from its outer caches
_CYCLES_PER_THREAD = 100_000
_SHARES_PER_THREAD = 16
_TRIALS = 3


class _Launch(NamedTuple):
    function: Callable[[int], None]
    entries: int
    offsets_bytes: tuple[int, ...]
    threads: int


class CompiledBatch:
    """Called with the addresses of a problem's operands and of its output."""

    def __init__(self, problem: Problem, adds: bool, vectors: Vectors, team: Team) -> None:
        itemsize, self._team = problem.dtype.itemsize, team
        self.launches = []
        for entry, entries, offsets in plan_sweeps(problem, vectors):
            nbytes = [entries * entry.elements(i) * itemsize for i in range(entry.output + 1)]
            streams = nbytes[-1] >= STREAMED_BYTES and entry.fills_output and not adds
            moved = sum(x for i, x in enumerate(nbytes) if not entry.is_shared(i))
            cycles = entries * plan_stages(entry, vectors).cycles + moved / _BYTES_PER_CYCLE
            threads = max(min(int(cycles / _CYCLES_PER_THREAD), team.threads, entries), 1)
            function = _compile(BatchKernel(entry, vectors, adds, streams))
            offsets_bytes = tuple(x * itemsize for x in offsets)
            self.launches.append(_Launch(function, entries, offsets_bytes, threads))

    def __call__(self, addresses: Sequence[int], on_blas_threads: bool = True) -> None:
        for function, entries, offsets_bytes, threads in self.launches:
            share = -(-entries // (_SHARES_PER_THREAD * threads)) if threads > 1 else entries
            fields = [entries, share, 0, *map(int.__add__, addresses, offsets_bytes)]
            job = (ctypes.c_int64 * len(fields))(*fields)
            run_on_cores(function, ctypes.addressof(job), threads, self._team, on_blas_threads)


class ShortcutStep:
    """Runs the library's steps until compiling pays, and again if the clock finds them quicker."""

    def __init__(
        self,
        shortcut: Shortcut,
        steps: Sequence[Step],
        adds: bool,
        team: Team,
        yielding: set[object],
    ) -> None:
        self._shortcut, self._steps, self._adds = shortcut, steps, adds
        self._team, self._yielding = team, yielding
        itemsize = shortcut.problem.dtype.itemsize
        self._places = [(x.buffer, x.offset * itemsize) for x in shortcut.addresses]
        self._savings = _savings(shortcut.problem, adds)
        self._batch: CompiledBatch | None = None
        self._library_s, self._losses = math.inf, 0

    def __call__(self, buffers: Buffers) -> None:
        predicted_s, generated_s = self._shortcut.library_s, self._shortcut.generated_s
        if self._batch is None and self._savings.repay(predicted_s - generated_s):
            self._build()
        start_s = perf_counter()
        if (batch := self._batch) and batch.launches and self._losses < _TRIALS:
            addresses = [buffers[i].ctypes.data + offset for i, offset in self._places]
            batch(addresses, not self._yielding)
            if perf_counter() - start_s < self._library_s:
                self._library_s = math.inf  # it has won for good
            else:
                self._losses += 1
            return
        for step in self._steps:
            step(buffers)
        seconds = perf_counter() - start_s
        self._library_s = min(self._library_s, seconds)
        self._savings.miss(seconds * (1 - generated_s / predicted_s))

    def _build(self) -> None:
        if vectors := native.host_vectors():
            self._batch = CompiledBatch(self._shortcut.problem, self._adds, vectors, self._team)


@functools.lru_cache(maxsize=512)
def _compile(kernel: BatchKernel) -> Callable[[int], None]:
    return native.compile_job(render(kernel))


def _savings(problem: Problem, adds: bool) -> Savings:
    """Batches that differ only in length save up together, since they mostly share a kernel."""
    return _savings_for(sweeps(problem, problem.batch[-1], 1)[0].entry, adds)


@functools.lru_cache(maxsize=512)
def _savings_for(entry: Entry, adds: bool) -> Savings:
    return Savings(PRODUCT_S * len(entry.steps))

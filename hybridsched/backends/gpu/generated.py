"""Compiles and launches generated kernels, and times them against the libraries in real runs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import cupy
from cupy.cuda import driver, nvrtc

from hybridsched.backends.gpu import block_source, cublas
from hybridsched.backends.gpu.cuda import Card, Lane
from hybridsched.backends.gpu.generator import Source
from hybridsched.backends.gpu.launching import KernelLaunch
from hybridsched.errors import DeviceError
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import VECTOR_BYTES, Chip

_SHARED_BYTES = {0: 64 * 1024, 80: 163 * 1024}  # of the cards that the older variants are for
_FINISH_THREADS = 256


def chip_of(card: Card) -> Chip:
    cores = block_source.tensor_cores(card.capability)
    shared_bytes = min(card.shared_bytes, _SHARED_BYTES.get(cores, card.shared_bytes))
    return Chip(card.multiprocessors, shared_bytes, cores, cublas.WORKSPACE_BYTES)


class Compiler(NamedTuple):
    """All that a binary depends on beside its source."""

    options: tuple[str, ...]
    version: tuple[int, int]

    @classmethod
    def of(cls, card: Card) -> "Compiler":
        major, minor = card.capability
        return cls(("--std=c++17", f"-arch=sm_{major}{minor}"), nvrtc.getVersion())

    def compile(self, source: Source) -> bytes:
        """Needs no context, and lets other threads run."""
        program = nvrtc.createProgram(source.text, "generated.cu", (), ())
        try:
            nvrtc.compileProgram(program, self.options)
            return nvrtc.getCUBIN(program)
        except nvrtc.NVRTCError:
            log = nvrtc.getProgramLog(program)
            raise DeviceError(f"a generated kernel did not compile: {log}") from None
        finally:
            nvrtc.destroyProgram(program)


class GeneratedKernel:
    """Made and called with the card current, and called under its `launching` lock."""

    def __init__(self, card: Card, problem: Problem, source: Source, binary: bytes) -> None:
        self._module, self._scratch = cupy.cuda.Module(), card.workspace.ptr
        most_shared = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        try:
            self._module.load(binary)
            run = self._module.get_function("run").ptr
            driver.funcSetAttribute(run, most_shared, source.shared_bytes)
        except driver.CUDADriverError as error:
            raise DeviceError(f"a generated kernel did not load: {error}") from None
        shape = source.blocks, source.threads, source.shared_bytes
        self._run = KernelLaunch(run, *shape, [0] * (problem.operands + 2), False)
        self._finish, self.uses_scratch = None, source.finish_blocks > 0
        if source.finish_blocks:
            shape = source.finish_blocks, _FINISH_THREADS, _FINISH_THREADS * VECTOR_BYTES
            finish = self._module.get_function("finish").ptr
            self._finish = KernelLaunch(finish, *shape, [0] * 3, False)

    def __call__(self, stream: int, addresses: Sequence[int], adds: bool) -> None:
        if self._finish is None:
            self._run(stream, (*addresses, adds))
        else:
            self._run(stream, (*addresses[:-1], self._scratch, 0))
            self._finish(stream, (self._scratch, addresses[-1], adds))


class Turn(NamedTuple):
    """How a problem is to be run this time."""

    way: GeneratedKernel | int
    """Or the number of one of the libraries' routes."""
    report: Callable[["Stopwatch"], None] | None = None
    """If the run is to be timed."""


class Contest(Protocol):
    """The ways to run one problem on one card."""

    @property
    def is_over(self) -> bool:
        """From then on, the turn stays the same."""

    def next_turn(self, runs: int = 1) -> Turn:
        """Waits for nothing. `runs` counts this one, and those since the caller last asked."""

    def prepare(self) -> None:
        """Opens it to a longer shortlist, and waits until the next turn has its kernels."""


Referee = Callable[[Problem, Sequence[str], float], Contest]
"""Takes the names of the libraries' routes, and the seconds that tuning may save in each run."""

LIBRARY = Turn(0)


class Stopwatch:
    def __init__(self, lane: Lane, run: Callable[[], None]) -> None:
        self._start, self._end = cupy.cuda.Event(), cupy.cuda.Event()
        self._start.record(lane.stream)
        run()
        self._end.record(lane.stream)

    def seconds(self) -> float | None:
        """None while it still runs."""
        return cupy.cuda.get_elapsed_time(self._start, self._end) / 1e3 if self._end.done else None


def alignments(problem: Problem) -> tuple[int, ...]:
    """The bytes that each array's address must be a multiple of, since kernels copy vectors."""
    volumes = (problem.volume(problem.axes_of(i)) for i in range(problem.operands + 1))
    return tuple(math.gcd(VECTOR_BYTES, n * problem.dtype.itemsize) for n in volumes)

"""Runs a program's shortcuts on arrays of random numbers until their contests are over."""

from typing import Any

import numpy as np

from hybridsched.backends.gpu.engine import GpuEngine
from hybridsched.backends.gpu.forks import Fork
from hybridsched.backends.gpu.programs import LoadedProgram
from hybridsched.model.program import Program

_ALIGNMENT = 256
_PATTERN = 2**16
_MOST_TURNS = 1000  # several times what the longest contest takes


def rehearse(engine: GpuEngine, program: Program, arrays: int) -> None:
    """`arrays` counts the operands and the output. Real ones are neither needed nor touched."""
    card = engine.card
    with card.current():
        loaded = LoadedProgram(card, program, arrays + 1, engine.referee)
        for fork in loaded.forks:
            _contest(engine, loaded, fork, _reaches(program, fork, arrays))


def _contest(
    engine: GpuEngine, loaded: LoadedProgram, fork: Fork, reaches: list[tuple[int, int]]
) -> None:
    fork.contest.prepare()
    if fork.contest.is_over:
        return
    real = np.empty(0, fork.shortcut.problem.dtype).real.dtype
    buffers = [_random(engine, high - low, real) for low, high in reaches]
    addresses = [each.data.ptr - low for each, (low, _) in zip(buffers, reaches)]
    for _ in range(_MOST_TURNS if fork.addresses(addresses) else 0):
        try:
            loaded.rehearse(fork, addresses)
        finally:
            engine.card.compute.stream.synchronize()
        if fork.contest.is_over:
            return
        fork.contest.prepare()


def _reaches(program: Program, fork: Fork, arrays: int) -> list[tuple[int, int]]:
    """The bytes before and after each buffer's address that the shortcut touches."""
    problem, reaches = fork.shortcut.problem, [(0, 0)] * arrays + [(0, program.arena_bytes)]
    for i, (buffer, offset) in enumerate(fork.shortcut.addresses):
        if buffer < arrays:
            spans = [(extent - 1) * strides[i] for extent, strides in problem.axes]
            low = (offset + sum(x for x in spans if x < 0)) * problem.dtype.itemsize
            high = (offset + sum(x for x in spans if x > 0) + 1) * problem.dtype.itemsize
            reaches[buffer] = low // _ALIGNMENT * _ALIGNMENT, high
    return reaches


def _random(engine: GpuEngine, nbytes: int, real: np.dtype) -> Any:
    """Zeros would run faster than real data."""
    rows = engine.empty((-(-nbytes // (_PATTERN * real.itemsize)), _PATTERN), real)
    if nbytes:
        engine.upload(np.random.default_rng(0).uniform(-1, 1, _PATTERN).astype(real), rows[0])
        with engine.computing():
            rows[1:] = rows[0]
    return rows

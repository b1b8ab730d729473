"""Runs a list of strided copies between flat buffers, in one launch."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hybridsched.backends.threads import LEAST_SHARED_BYTES
from hybridsched.cost.operation import HOST
from hybridsched.cost.profile import NOMINAL_CPU, Profile
from hybridsched.model.blocks.moves import Moves
from hybridsched.model.blocks.program import BlockProgram
from hybridsched.model.dtypes import DType
from hybridsched.planning.blocks.copies import copy_jobs
from hybridsched.planning.blocks.tiling import tile
from hybridsched.runtime.arrays import homes
from hybridsched.runtime.execution import Run
from hybridsched.runtime.machine import this_machine


def run_moves(moves: Moves, sources: Sequence[Any], target: Any, adds: bool = False) -> None:
    """All arrays are in one home and of one dtype."""
    if run := load_moves(moves, len(sources), target.dtype, homes(target)[0], adds):
        run([*sources, target], None)


def load_moves(
    moves: Moves, sources: int, dtype: DType, home: str, adds: bool = False
) -> Run | None:
    """None if there is nothing to copy."""
    if not len((jobs := copy_jobs(moves, sources, adds)).index):
        return None
    is_large = moves.elements * dtype.itemsize >= LEAST_SHARED_BYTES
    threads = this_machine().cpu.team.threads if is_large else 1
    program = tile(jobs, dtype, _nominal(home == HOST, threads), 0, {}).program(sources)
    # Woken, BLAS's threads would spin and hinder ours, which a factorisation needs next.
    return load_program(program, home, on_blas_threads=False)


def load_program(program: BlockProgram, home: str, on_blas_threads: bool = True) -> Run:
    machine = this_machine()
    if home == HOST:
        from hybridsched.backends.cpu.block_programs import CpuBlockProgram

        return CpuBlockProgram(program, machine.cpu.team, machine.pool, on_blas_threads)
    from hybridsched.backends.gpu.block_programs import GpuBlockProgram

    return GpuBlockProgram(program, machine.gpu(home))


@functools.cache
def _nominal(on_host: bool, threads: int) -> Profile:
    """Copies have one kernel, so they need no calibration to choose it."""
    return replace(NOMINAL_CPU, kind="cpu" if on_host else "gpu", threads=threads)

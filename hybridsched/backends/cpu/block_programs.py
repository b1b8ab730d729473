"""Runs block programs on this process's cores."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.backends import host_memory
from hybridsched.backends.cpu import block_product, block_sums
from hybridsched.backends.cpu.blas import run_on_cores
from hybridsched.backends.cpu.block_tables import (
    BUFFERS,
    HANDFUL,
    LAUNCH_FIELDS,
    SCRATCH,
    TILES_AT,
    WORDS,
)
from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.backends.host_memory import Array, HostPool
from hybridsched.backends.threads import Team
from hybridsched.model.blocks.program import DIRECT, DOT, LARGE, THIN, BlockProgram
from hybridsched.model.compiled import c_function
from hybridsched.model.dtypes import DType

_BYTE = np.dtype(np.uint8)
_HANDFULS = 8, 32  # for each thread; products come longest first, so they need smaller ones
_KERNELS = {
    THIN: block_sums.thin,
    DIRECT: block_sums.direct,
    LARGE: block_product.product,
    DOT: block_sums.dot,
}


@functools.cache
def c_kernel(kernel: Callable[[Any], None], dtype: DType) -> Any:
    """Calls through ctypes release the GIL."""
    compiled = c_function(kernel, dtype)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)
    function.owner = compiled  # type: ignore[attr-defined]
    return function


class CpuBlockProgram:
    """Called with the operands and then the output. Several threads may call it at once."""

    def __init__(
        self, program: BlockProgram, team: Team, pool: HostPool, on_blas_threads: bool
    ) -> None:
        self._on_blas_threads = on_blas_threads
        # A copy, since the runtime keeps this only while the program itself lives.
        self._program, self._team, self._pool = replace(program), team, pool
        self._one = np.ones(1, program.dtype)
        self._one_address = self._one.ctypes.data
        self._launches = [
            (c_kernel(_KERNELS[x.kernel], program.dtype), x.threads) for x in program.launches
        ]
        self._fields = np.zeros((len(program.launches), LAUNCH_FIELDS), np.int64)
        self._fields[:, WORDS] = program.words.ctypes.data
        for fields, x in zip(self._fields, program.launches):
            fields[TILES_AT:HANDFUL] = x.place, x.tiles, x.rows, x.columns, x.grain, x.scratch
            fields[HANDFUL] = max(x.tiles // (x.threads * _HANDFULS[x.kernel == LARGE]), 1)

    def __call__(self, arrays: Sequence[Array], on_piece: OnPiece) -> None:
        program = self._program
        workspace = self._pool.empty((program.workspace_bytes,), _BYTE)
        base, addresses = workspace.ctypes.data, [each.ctypes.data for each in arrays]
        for i, offset in program.rooms.items():
            if arrays[i].size:
                room = np.ndarray(arrays[i].shape, program.dtype, workspace, offset)
                host_memory.copy(room, arrays[i], self._team)
            addresses[i] = base + offset
        buffers = np.array([addresses.pop(), base, self._one_address, *addresses], np.int64)
        fields = self._fields.copy()
        fields[:, BUFFERS] = buffers.ctypes.data
        fields[:, SCRATCH] = -(-(base + program.scratch_offset_bytes) // 64) * 64
        argument = fields.ctypes.data
        for kernel, threads in self._launches:
            run_on_cores(kernel, argument, threads, self._team, self._on_blas_threads)
            argument += 8 * LAUNCH_FIELDS
        if on_piece:
            on_piece()

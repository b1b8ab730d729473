"""Launches of small factorisations and solves."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import cupy

from hybridsched.backends import small_solves as fields
from hybridsched.backends.gpu import small_solves_source as sources
from hybridsched.backends.gpu.block_source import tensor_cores
from hybridsched.backends.gpu.cuda import Card
from hybridsched.backends.gpu.launching import KernelLaunch
from hybridsched.backends.small_solves import CHOLESKY, FACTORISES, LOWER, SOLVES, Job
from hybridsched.model.dtypes import DType
from hybridsched.model.units import KIB

_LEAST_TINY_ENTRIES = 1024  # fewer take one wave of the general kernels, which serve all sizes
_MOST_SHARED_BYTES = 72 * KIB
_JOB_WORDS = 6 + 2 * fields.FIELDS


def run(card: Card, job: Job, meanwhile: Callable[[], object] | None = None) -> bool:
    """Whether any status is not 0."""
    flags, dtype, entries, longest, widest, table, firsts, steps = job
    size, stream = dtype.itemsize, card.compute.stream
    is_tiny = table is None and entries >= _LEAST_TINY_ENTRIES and longest <= fields.LARGEST_TINY
    layout = [steps[fields.A], firsts[fields.A_DOWN], firsts[fields.A_ACROSS]]
    is_tiny = is_tiny and layout == [longest * longest * size, longest * size, size]
    with card.current():
        kernels = _kernels(card, flags, dtype, longest, min(widest, 2), table is None, is_tiny)
        pinned = cupy.cuda.alloc_pinned_memory(4)
        any_failed = ctypes.c_int.from_address(pinned.ptr)
        any_failed.value = 0
        memory: Any = None if table is None else card.allocate(table.nbytes)
        address = 0 if table is None else memory.ptr
        arguments = [entries, flags, longest, widest, pinned.ptr, address, *firsts, *steps]
        try:
            if table is not None:
                card.write(address, table)
            for function, (_, threads, shared_bytes, tasks, columns) in kernels:
                blocks = -(-entries * (max(-(-widest // columns), 1) if columns else 1) // tasks)
                with card.launching:
                    _launch(function, blocks, threads, shared_bytes)(stream.ptr, arguments)
            if meanwhile:
                meanwhile()
        finally:
            stream.synchronize()
        return bool(any_failed.value)


@functools.lru_cache(maxsize=256)
def _launch(function: int, blocks: int, threads: int, shared_bytes: int) -> KernelLaunch:
    """The arguments lie end to end, so the first one's address is that of the kernel's `Job`."""
    return KernelLaunch(function, blocks, threads, shared_bytes, [0] * _JOB_WORDS, False)


@functools.lru_cache(maxsize=1024)
def _kernels(
    card: Card, flags: int, dtype: DType, longest: int, widest: int, is_stack: bool, is_tiny: bool
) -> list[tuple[int, sources.Kernel]]:
    cores, kernels = tensor_cores(card.capability), []
    is_cholesky = bool(flags & CHOLESKY)
    if flags & FACTORISES and is_tiny:
        is_lower = bool(flags & LOWER) or not is_cholesky
        kernels.append(sources.tiny(dtype, cores, longest, is_cholesky, is_lower))
    elif flags & FACTORISES:
        kernels.append((sources.cholesky if is_cholesky else sources.lu)(dtype, cores, longest))
    if flags & SOLVES:
        kernels.append(sources.substitute(dtype, cores, longest, widest, is_stack))
    return [(_compiled(card, each.source).kernel.ptr, each) for each in kernels]


@functools.cache
def _compiled(card: Card, source: sources.Source) -> Any:
    kernel = cupy.RawKernel(source.render(), source.name, options=("--std=c++17",))
    room_bytes = card.shared_bytes - kernel.shared_size_bytes
    kernel.max_dynamic_shared_size_bytes = min(room_bytes, _MOST_SHARED_BYTES)
    return kernel

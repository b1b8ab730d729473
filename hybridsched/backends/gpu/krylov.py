"""An orthonormal basis on one GPU, as `backends/cpu/krylov.py` keeps one on the host."""

import functools
from typing import Any

import numpy as np

from hybridsched.backends.cpu.krylov import MOST_ROWS
from hybridsched.backends.gpu.cuda import Card, compile_kernel
from hybridsched.backends.gpu.launching import KernelLaunch
from hybridsched.backends.host_memory import Array
from hybridsched.model.dtypes import DType

_THREADS, _LEAST_ELEMENTS, _BLOCKS_PER_MULTIPROCESSOR = 512, 2048, 2
_SUM_BYTES = 16


@functools.cache
def _kernel(card: Card, dtype: DType) -> Any:
    macros = {"REAL": "double" if dtype.char in "dD" else "float", "PARTS": 1 + (dtype.kind == "c")}
    macros |= {"THREADS": _THREADS, "MOST_ROWS": MOST_ROWS}
    return compile_kernel("project", macros, ["krylov.cu"])


def append(card: Card, rows: Any, count: int, vector: Any) -> tuple[float, float]:
    blocks, found = _blocks(card, rows), np.empty(2)
    source, out = vector.data.ptr, rows.data.ptr + count * rows.strides[0]
    sums_bytes = _SUM_BYTES * (count + 1) * blocks
    with card.current():
        memory = card.allocate(2 * sums_bytes + found.nbytes)
        first, second, report = (memory.ptr + i * sums_bytes for i in range(3))
        try:
            _launch(card, rows, count, source, 0, 0, blocks, first, 0)
            _launch(card, rows, count, source, out, first, blocks, second, report)
            _launch(card, rows, count, out, out, second, blocks, 0, report)
            card.read(report, found)
        finally:
            card.compute.stream.synchronize()
    return found[1], found[0]


def combine(card: Card, rows: Any, weights: Array, out: Any) -> None:
    sums = np.append(-weights, 0).astype(complex)
    with card.current():
        memory = card.allocate(sums.nbytes)
        try:
            card.write(memory.ptr, sums)
            _launch(card, rows, len(weights), 0, out.data.ptr, memory.ptr, 1, 0, 0)
        finally:
            card.compute.stream.synchronize()


def _blocks(card: Card, rows: Any) -> int:
    most = _BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors
    return min(rows.shape[1] // _LEAST_ELEMENTS + 1, most)


def _launch(card: Card, rows: Any, *arguments: int) -> None:
    shape = _kernel(card, rows.dtype).kernel.ptr, _blocks(card, rows), _THREADS, 0
    KernelLaunch(*shape, (rows.data.ptr, rows.shape[1], *arguments), False)(card.compute.stream.ptr)

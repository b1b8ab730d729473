"""One launch for products of matrices of different sizes."""

import functools
from typing import Any

import cupy

from hybridsched.backends.gpu import ragged_source
from hybridsched.backends.gpu.cuda import Card
from hybridsched.backends.gpu.launching import KernelLaunch
from hybridsched.backends.host_memory import Array
from hybridsched.model.dtypes import DType

_THREADS = 128


@functools.cache
def _kernel(card: Card, dtype: DType) -> Any:
    return cupy.RawKernel(ragged_source.render(dtype), "ragged", options=("--std=c++17",))


def multiply(card: Card, table: Array, dtype: DType) -> None:
    """The table is contiguous and not empty, and each result has under 2³⁰ elements."""
    count, stream = table.shape[1], card.compute.stream
    with card.current():
        function, memory = _kernel(card, dtype).kernel.ptr, card.allocate(table.nbytes)
        try:
            card.write(memory.ptr, table)
            KernelLaunch(function, count, _THREADS, 0, (memory.ptr, count), False)(stream.ptr)
        finally:
            stream.synchronize()

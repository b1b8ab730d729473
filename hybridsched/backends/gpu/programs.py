"""A program loaded on a GPU: launched kernel by kernel at first, then replayed as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridsched.backends.gpu import cublas
from hybridsched.backends.gpu.cuda import Card, Lane
from hybridsched.backends.gpu.tables import THREADS, Launch, Table
from hybridsched.model.program import Gemm, Instruction, Permute, Program, as_thin

Pointers = NDArray[np.int64]
_Step = Callable[[Lane, list[int], bool], None]

_LEAST_GRAPH_LAUNCHES = 3
_MOST_GRAPHS = 16
_BLOCKS_PER_MULTIPROCESSOR = 16


class LoadedProgram:
    """Our kernels look their buffers up in the table; only cuBLAS has addresses built in."""

    def __init__(self, card: Card, program: Program, buffers: int) -> None:
        self._card, self._dtype = card, program.dtype
        table, blocks = Table(buffers), card.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        self._steps: list[_Step] = []
        self._built_in: dict[int, int] = {}
        """The buffers that cuBLAS uses, each with the last launch in which it does."""
        for number, launch in enumerate(program.launches):
            first = launch[0]
            if isinstance(first.kernel, Gemm):
                self._steps.append(self._gemm(first.kernel, first))
                self._built_in.update((x.buffer, number) for x in (first.a, first.b, first.c) if x)
            elif isinstance(first.kernel, Permute):
                self._steps.append(self._kernel(table.add_permute(first, blocks)))
            elif len(launch) == 1 and (thin := as_thin(first.kernel)):
                self._steps.append(self._kernel(table.add_thin(first, thin, 4 * blocks)))
            else:
                self._steps.append(self._kernel(table.add_direct(launch)))
        self._most_graphs = _MOST_GRAPHS + len(set(program.levels))
        self._graphs: dict[tuple[int, ...], Any] = {}
        self._in_table = b""
        self._table = None
        if len(table.words) > buffers:
            self._table = card.allocate_table(8 * len(table.words))
            card.write(self._table.ptr, np.array(table.words, np.int64))

    def launch(self, pointers: Pointers, accumulate: bool, first: int = 0) -> None:
        """Queue one run on the compute stream, from the launch `first` on."""
        addresses = pointers.tolist()
        with self._card.launching:
            if self._table is not None and self._in_table != (packed := pointers.tobytes()):
                self._card.write(self._table.ptr, pointers)
                self._in_table = packed
            graph = None
            if len(self._steps) - first >= _LEAST_GRAPH_LAUNCHES:
                graph = self._graph(addresses, accumulate, first)
            if graph is None:
                self._queue(self._card.compute, addresses, accumulate, first)
            else:
                graph.launch(self._card.compute.stream)

    def _queue(self, lane: Lane, addresses: list[int], accumulate: bool, first: int) -> None:
        last = self._steps[-1]
        for step in self._steps[first:]:
            step(lane, addresses, accumulate and step is last)

    def _graph(self, addresses: list[int], accumulate: bool, first: int) -> Any:
        """Record only when the same addresses come a second time: it costs several runs."""
        key = (
            accumulate,
            first,
            *[addresses[i] for i, at in self._built_in.items() if at >= first],
        )
        if key not in self._graphs:
            if len(self._graphs) >= self._most_graphs:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = None
        elif self._graphs[key] is None:
            self._graphs[key] = self._card.record(
                lambda x: self._queue(x, addresses, accumulate, first)
            )
        return self._graphs[key]

    def _gemm(self, gemm: Gemm, instruction: Instruction) -> _Step:
        product, size = cublas.product(gemm, self._dtype), self._dtype.itemsize
        assert instruction.b is not None
        (a, at_a), (b, at_b), (c, at_c) = instruction.a, instruction.b, instruction.c
        at_a, at_b, at_c = at_a * size, at_b * size, at_c * size
        return lambda lane, x, add: product(lane.handle, x[a] + at_a, x[b] + at_b, x[c] + at_c, add)

    def _kernel(self, launch: Launch) -> _Step:
        kernel = self._card.kernels(self._dtype)[launch.kernel]

        def step(lane: Lane, _: list[int], accumulate: bool) -> None:
            assert self._table is not None
            arguments: tuple[Any, ...] = (np.uint64(self._table.ptr), np.int64(launch.index))
            if launch.kernel == "direct":
                arguments += (np.int32(launch.shared), np.int32(accumulate))
            elif launch.kernel == "thin":
                arguments += (np.int32(accumulate),)
            with lane.stream:
                kernel((launch.blocks,), (THREADS,), arguments)

        return step

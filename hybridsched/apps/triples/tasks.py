"""The (T) energy as tasks: each has all i, j and k for a triple of virtual blocks."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import hybridsched as hs
from hybridsched.apps.triples.blocks import (
    OPERANDS,
    Parts,
    Sizes,
    Triple,
    arrangements,
    keys_of,
    region_of,
    triples_in,
)
from hybridsched.apps.triples.layout import Layout, choose_layout


@dataclass(frozen=True)
class TriplesTask(hs.Task):
    sizes: Sizes
    blocks: Triple
    edge: int
    """The longest block of any task, so that all have one layout and can reuse its memory."""
    reads_files: bool
    name = "triples"

    @property
    def inputs(self) -> list[tuple[int, tuple[slice, ...]]]:
        parts = [(OPERANDS.index(name), region_of(name, x)) for name, x in keys_of(self.blocks)]
        return [(OPERANDS.index("orbitals"), (slice(None),)), *parts]

    @property
    def multiply_adds(self) -> int:
        return self._product_elements() * (self.sizes.occupied + self.sizes.virtual)

    def traffic_bytes(self, kind: str) -> int:
        """The reduction reads each product once."""
        return 8 * self._product_elements()

    def workspace_bytes(self, kind: str, threads: int, room_bytes: int) -> int:
        return self._layout(kind, threads, room_bytes).nbytes

    def on_cpu(self, context: Any, *inputs: Any) -> Any:
        from hybridsched.apps.triples import cpu

        return cpu.run(*self._arguments("cpu", context, *inputs))

    def on_gpu(self, context: Any, *inputs: Any) -> Any:
        from hybridsched.apps.triples import gpu

        return gpu.run(*self._arguments("gpu", context, *inputs))

    def _product_elements(self) -> int:
        orders = len(set(arrangements(self.blocks)))
        return orders * math.prod(map(len, self.blocks)) * self.sizes.occupied**3

    def _layout(self, kind: str, threads: int, room_bytes: int) -> Layout:
        is_staged = kind == "gpu" or self.reads_files
        return choose_layout(kind, self.sizes, self.edge, threads, is_staged, room_bytes)

    def _arguments(
        self, kind: str, context: Any, orbitals: Any, *arrays: Any
    ) -> tuple[Any, Layout, Triple, Parts, Any]:
        layout = self._layout(kind, context.threads, context.workspace.size)
        parts = Parts(self.blocks, dict(zip(keys_of(self.blocks), arrays)))
        return context, layout, self.blocks, parts, orbitals


def cut(sizes: Sizes, reads_files: bool, count: int) -> list[TriplesTask]:
    """About `count` tasks. Each next one needs few parts that no earlier one has needed."""
    everything = range(sizes.virtual)
    blocks = next(n for n in itertools.count(1) if math.comb(n + 2, 3) >= 0.75 * count)
    edge = -(-sizes.virtual // blocks)
    triples = triples_in((everything, everything, everything), edge)
    return [TriplesTask(sizes, each, edge, reads_files) for each in triples]

"""A task on a GPU: cuBLAS multiplies one tile while a fused kernel reduces the one before."""

import functools
import itertools
import math
from typing import Any

import cupy
import numpy as np

from hybridsched.apps.triples.blocks import Parts, Triple, triples_in
from hybridsched.apps.triples.cubes import Cubes, choose_cubes, orbit_table
from hybridsched.apps.triples.layout import MOST_PARTIAL_SUMS, Arena, Layout, arena_of
from hybridsched.apps.triples.panels import Panel, stage

# Alone, the reduction waits for memory and leaves the multiprocessors idle. Beside products of
# depth F it gets this number over F of them, on which it ends a little before the products do.
REDUCING_DEPTH = 128


def run(context: Any, layout: Layout, blocks: Triple, parts: Parts, orbitals: Any) -> Any:
    """A term for each thread block."""
    arena, main = arena_of(context.workspace, layout), cupy.cuda.get_current_stream()
    context.load(orbitals, arena.take(layout.sizes.orbital_elements))  # at offset 0
    staged, packed = arena.part(layout.staged_elements), arena.part(layout.packed_elements)
    lanes = [arena.part(layout.lane_elements) for _ in range(layout.lanes)]
    reducer, has_packed = Reducer(context, layout, arena), None
    for each in triples_in(blocks, layout.panel):
        if has_packed is not None:
            has_packed.synchronize()  # the next panel then travels while that one is multiplied
        panel = Panel(cupy, layout, each, packed)
        panel.pack(context, stage(context, parts, each, staged, cupy.ndarray))
        has_packed = _event(main)
        tiles = list(triples_in(each, layout.tile))
        reduced: list[Any] = []
        try:
            for number, (tile, lane) in enumerate(zip(tiles, itertools.cycle(lanes))):
                if number >= len(lanes):
                    main.wait_event(reduced[-len(lanes)])
                words = panel.multiply(context, tile, lane)
                is_alone = len(lanes) == 1 or number == len(tiles) - 1
                reduced.append(reducer.launch(words, _event(main), is_alone))
        finally:
            if reduced:
                main.wait_event(reduced[-1])
    return reducer.partial_sums


class Reducer:
    def __init__(self, context: Any, layout: Layout, arena: Arena) -> None:
        (o, self._virtual, ranks), self._memory = layout.sizes, arena.memory
        device = cupy.cuda.runtime.getDevice()
        self._stream, multiprocessors, shared_bytes = _facilities(device)
        self._cubes = cubes = choose_cubes(o, ranks, shared_bytes)
        self._kernel, table = _kernel(cubes, device), orbit_table(cubes)
        self._table = arena.take(-(-table.size // 2)).view(np.int32)[: table.size]
        context.load(table, self._table)
        each = min(cubes.resident, shared_bytes // cubes.shared_bytes)
        self._blocks = self._blocks_beside = min(multiprocessors * each, MOST_PARTIAL_SUMS)
        if each == 1:  # smaller blocks would spread out, and each keep a product's block away
            share = min(REDUCING_DEPTH / layout.depth, 1)
            self._blocks_beside = max(round(share * self._blocks), 1)
        self.partial_sums = arena.take(self._blocks)
        self.partial_sums.fill(0)

    def launch(self, words: list[int], multiplied: Any, is_alone: bool) -> Any:
        """Gives the event of its end."""
        cubes, blocks = self._cubes, self._blocks if is_alone else self._blocks_beside
        items = words[15] * words[16] * words[17] * cubes.triples
        while math.gcd(blocks, words[17] * cubes.triples) > 1:
            blocks -= 1  # or each block would always get the same kind of item, light or heavy
        arguments = (
            *(self._memory, self._table, self.partial_sums),
            *map(np.int64, words[:12]),
            *map(np.int32, (*words[12:], self._virtual, cubes.triples)),
        )
        self._stream.wait_event(multiplied)
        with self._stream:
            grid = (min(blocks, items),)
            self._kernel(grid, (cubes.threads,), arguments, shared_mem=cubes.shared_bytes)
        return _event(self._stream)


@functools.cache
def _facilities(device: int) -> tuple[Any, int, int]:
    """A stream for reductions, the multiprocessors, and the shared memory that a block may have."""
    properties = cupy.cuda.runtime.getDeviceProperties(device)
    stream = cupy.cuda.Stream(non_blocking=True)
    return stream, properties["multiProcessorCount"], properties["sharedMemPerBlockOptin"]


@functools.lru_cache(maxsize=64)
def _kernel(cubes: Cubes, device: int) -> Any:
    """CuPy keeps the binary on disk."""
    kernel = cupy.RawKernel(cubes.source(), "reduce_tile", options=("--std=c++17",))
    kernel.max_dynamic_shared_size_bytes = cubes.shared_bytes
    return kernel


def _event(stream: Any) -> Any:
    event = cupy.cuda.Event(disable_timing=True)
    event.record(stream)
    return event

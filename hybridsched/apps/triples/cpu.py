"""A task on the cores: each thread multiplies a tile with BLAS and reduces it in compiled code."""

import functools
import queue
from typing import Any

import numpy as np

from hybridsched.apps.triples.blocks import Parts, Triple, triples_in
from hybridsched.apps.triples.layout import Arena, Layout, arena_of
from hybridsched.apps.triples.panels import Panel, stage
from hybridsched.toolkit import jitted


def run(context: Any, layout: Layout, blocks: Triple, parts: Parts, orbitals: Any) -> Any:
    """A term for each panel."""
    arena, (o, v, ranks) = arena_of(context.workspace, layout), layout.sizes
    context.load(orbitals, arena.take(layout.sizes.orbital_elements))  # at offset 0
    staged, packed = arena.part(layout.staged_elements), arena.part(layout.packed_elements)
    lanes: queue.SimpleQueue[Arena] = queue.SimpleQueue()
    for _ in range(layout.lanes):
        lanes.put(arena.part(layout.lane_elements))

    def tile_energy(panel: Panel, tile: Triple) -> float:
        lane = lanes.get()
        try:
            words = np.array(panel.multiply(context, tile, lane))
            return float(_reduce(arena.memory, words, lane.reserve(3 * o**3), o, v, ranks))
        finally:
            lanes.put(lane)

    terms = []
    for each in triples_in(blocks, layout.panel):
        panel = Panel(np, layout, each, packed)
        panel.pack(context, stage(context, parts, each, staged, np.ndarray))
        tiles = list(triples_in(each, layout.tile))
        tiles.sort(key=lambda tile: -len(set(tile)))  # the threads end with the short ones
        terms.append(np.sum(context.map(functools.partial(tile_energy, panel), tiles)))
    return np.array(terms)


_compiled = functools.partial(jitted, _nrt=False)  # nothing is allocated or counted
_at = np.uint64  # spares the test for a negative index, which keeps a loop from being vectorised


@_compiled
def _reduce(memory: Any, words: Any, sums: int, o: int, v: int, ranks: int) -> float:
    """All places are offsets in `memory`. `sums` has room for three cubes."""
    na, nb, nc = words[15], words[16], words[17]
    square, vector, total = ranks * o * o, ranks * o, 0.0
    for a in range(na):
        for b in range(nb):
            for c in range(nc):
                high, middle, low = words[12] + a, words[13] + b, words[14] + c
                if high < middle or middle < low or high == low:  # R vanishes for a = b = c
                    continue
                _fold(memory, words[0], words[1], a, b, c, nb, nc, o, sums)
                _fold(memory, words[2], words[3], b, a, c, na, nc, o, sums + o**3)
                _fold(memory, words[4], words[5], c, a, b, na, nb, o, sums + 2 * o**3)
                pairs = (
                    words[6] + (a * nb + b) * square,
                    words[7] + (a * nc + c) * square,
                    words[9] + (b * nc + c) * square,
                )
                first = o + v
                singles = first + high * vector, first + middle * vector, first + low * vector
                virtual = memory[o + high] + memory[o + middle] + memory[o + low]
                weight = 2.0 if high > middle > low else 1.0  # a third of their arrangements
                total += weight * _sum_orbits(memory, sums, pairs, singles, o, ranks, virtual)
    return total


@_compiled
def _fold(
    memory: Any, first: int, second: int, x: int, y: int, z: int, ny: int, nz: int, o: int, out: int
) -> None:
    """out[p,q,r] = first[x,y,p,z,q,r] + second[x,z,p,y,r,q]"""
    for p in range(o):
        straight = first + (((x * ny + y) * o + p) * nz + z) * o * o
        swapped = second + (((x * nz + z) * o + p) * ny + y) * o * o
        for q in range(o):
            row = out + (p * o + q) * o
            for r in range(o):
                memory[_at(row + r)] = (
                    memory[_at(straight + q * o + r)] + memory[_at(swapped + r * o + q)]
                )


@_compiled
def _sum_orbits(
    memory: Any, sums: int, pairs: Any, singles: Any, o: int, ranks: int, virtual: float
) -> float:
    """The six arrangements of i >= j >= k share their denominator, and R needs them all."""
    total = 0.0

    def disconnected(i: int, j: int, k: int, first: int) -> float:
        return (
            memory[_at(pairs[0] + (first + i) * o + j)] * memory[_at(singles[2] + first + k)]
            + memory[_at(pairs[1] + (first + i) * o + k)] * memory[_at(singles[1] + first + j)]
            + memory[_at(pairs[2] + (first + j) * o + k)] * memory[_at(singles[0] + first + i)]
        )

    def w_and_z(i: int, j: int, k: int) -> tuple[float, float]:
        w = memory[_at(sums + (i * o + j) * o + k)] + memory[_at(sums + ((o + j) * o + i) * o + k)]
        w += memory[_at(sums + ((2 * o + k) * o + i) * o + j)]
        z = w + disconnected(i, j, k, 0)
        return w, z + disconnected(i, j, k, o) if ranks > 1 else z

    for i in range(o):
        for j in range(i + 1):
            for k in range(min(j + 1, i)):
                (w0, z0), (w1, z1), (w2, z2) = w_and_z(i, j, k), w_and_z(j, k, i), w_and_z(k, i, j)
                (w3, z3), (w4, z4), (w5, z5) = w_and_z(i, k, j), w_and_z(j, i, k), w_and_z(k, j, i)
                even, odd = w0 + w1 + w2, w3 + w4 + w5
                term = 3 * (w0 * z0 + w1 * z1 + w2 * z2 + w3 * z3 + w4 * z4 + w5 * z5)
                term += (even - 2 * odd) * (z0 + z1 + z2) + (odd - 2 * even) * (z3 + z4 + z5)
                weight = 1.0 if i > j > k else 0.5
                total += weight * term / (memory[i] + memory[j] + memory[k] - virtual)
    return total

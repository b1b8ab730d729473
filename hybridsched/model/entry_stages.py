"""Chooses how a CPU computes an entry: each step's vector axis and tile, and the copies they need.

Costs are in cycles of a core that starts two multiply-adds and two loads in each.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from hybridsched.model.entries import Entry, Sweep, Vectors, sweeps
from hybridsched.model.network import Shape
from hybridsched.model.problems import Axes, Problem

SCRATCH = -1
LINE_BYTES = 64
_MOST_SCRATCH_BYTES = 256 * 1024  # it lies on a thread's stack
_BLOCK_BYTES = 128 * 1024
_MOST_ROWS = 12
_ENTRY_CYCLES, _TILE_CYCLES, _MOVE_CYCLES, _RUN_CYCLES = 3, 2, 1.5, 8
_STALL_CYCLES = 20  # a vector's load waits until the single stores to its place have ended
_FIRST_CACHE_BYTES, _OVERFLOW_LOSS = 24 * 1024, 1.4
_SHARED_WEIGHT = 0.01  # what no entry changes is done once by each thread


class View(NamedTuple):
    """One of the entry's arrays or a part of the scratch, where rows fill whole vectors."""

    array: int
    offset_bytes: int
    strides: Shape


class Copy(NamedTuple):
    source: View
    target: View
    loops: Axes
    """Outermost first."""
    is_shared: bool


class Tile(NamedTuple):
    """Up to `height` indices of the axis `rows`, by up to `width` vectors along `columns`."""

    rows: int | None
    height: int
    columns: int | None
    width: int


class Product(NamedTuple):
    """The views that have the tile's columns are contiguous along them."""

    a: View
    b: View
    c: View
    outer: Axes
    tile: Tile
    summed: Axes
    is_shared: bool


@dataclass(frozen=True)
class Stages:
    stages: tuple[Copy | Product, ...]
    scratch_bytes: int
    cycles: float
    """For each entry."""


@functools.lru_cache(maxsize=1024)
def plan_sweeps(problem: Problem, vectors: Vectors) -> tuple[Sweep, ...]:
    """The quickest way through a batch; nothing if it is none, or needs too much scratch."""
    if not problem.batch:
        return ()
    ways = (sweeps(problem, *each) for each in _blocks(problem, vectors))
    fitting = [
        way
        for way in ways
        if all(plan_stages(x.entry, vectors).scratch_bytes <= _MOST_SCRATCH_BYTES for x in way)
    ]
    return min(fitting, key=lambda way: sweep_cycles(way, vectors), default=())


def sweep_cycles(way: tuple[Sweep, ...], vectors: Vectors) -> float:
    return sum(each.entries * plan_stages(each.entry, vectors).cycles for each in way)


@functools.lru_cache(maxsize=1024)
def plan_stages(entry: Entry, vectors: Vectors) -> Stages:
    return _Planner(entry, vectors).run()


def vector_lanes(elements: int, lanes: int) -> int:
    """Of the shortest vector that holds so many elements, up to a full one."""
    return min(1 << (elements - 1).bit_length(), lanes)


def _blocks(problem: Problem, vectors: Vectors) -> list[tuple[int, int]]:
    """Several indices make one entry where they lie side by side, or share an operand."""
    batch, lanes = problem.batch, vectors.nbytes // problem.dtype.itemsize
    elements = sum(problem.volume(set(node).difference(batch)) for node in problem.nodes)
    is_tiny = _MOST_ROWS * elements * problem.dtype.itemsize <= _FIRST_CACHE_BYTES
    blocks = [(batch[-1], 1)]
    for axis in batch:
        extent, strides = problem.axes[axis]
        if 1 in strides:
            width = next((x for x in (4, 2) if x * vectors.nbytes * elements <= _BLOCK_BYTES), 1)
            blocks.append((axis, min(width * lanes, extent)))
        elif axis == batch[-1] and 0 in strides and (len(problem.steps) == 1 or is_tiny):
            blocks.append((axis, min(_MOST_ROWS, extent)))
    return blocks


class _Planner:
    """Each node's cheapest cost with each axis as its vector axis, from the operands up."""

    def __init__(self, entry: Entry, vectors: Vectors) -> None:
        self._entry, self._nodes, self._registers = entry, entry.nodes, vectors.registers
        self._lanes = vectors.nbytes // entry.dtype.itemsize
        self._parts = 2 if entry.dtype.kind == "c" else 1
        self._operands = entry.output
        self._shared = [entry.is_shared(i) for i in range(self._operands)]
        self._scattered = [entry.is_scattered(i) for i in range(self._operands + 1)]
        self._costs: dict[int, dict[int | None, float]] = {}
        self._stages: list[Copy | Product] = []
        self._scratch_bytes = 0

    def run(self) -> Stages:
        entry, root = self._entry, len(self._nodes) - 1
        for node, (a, b) in enumerate(entry.steps, self._operands):
            self._shared.append(self._shared[a] and self._shared[b])
            self._costs[node] = {
                axis: self._weight(node) * self._tiled(node, axis)[1]
                + self._supply(a, axis)[0]
                + self._supply(b, axis)[0]
                for axis in (*reversed(self._nodes[node]), None)
            }
        costs = {
            axis: cycles + self._copy_cycles(entry.output, root, axis)
            for axis, cycles in self._costs[root].items()
        }
        axis = min(costs, key=costs.__getitem__)
        output = View(entry.output, 0, entry.strides(entry.output))
        if self._serves(entry.output, axis):
            self._multiply(root, axis, output)
        else:
            made = self._multiply(root, axis, self._room(root, axis))
            self._stages.append(Copy(made, output, self._nodes[root], False))
        loss = _OVERFLOW_LOSS if self._scratch_bytes > _FIRST_CACHE_BYTES else 1.0
        return Stages(tuple(self._stages), self._scratch_bytes, loss * costs[axis] + _ENTRY_CYCLES)

    def _weight(self, node: int) -> float:
        return _SHARED_WEIGHT if self._shared[node] else 1.0

    def _serves(self, array: int, axis: int | None) -> bool:
        """Whether a step with this vector axis can use the array where it lies."""
        stride = 0 if axis is None else self._entry.axes[axis].strides[array]
        return stride in (0, 1) and not self._scattered[array]

    def _copy_cycles(self, array: int, node: int, axis: int | None) -> float:
        if self._serves(array, axis):
            return 0.0
        axes, elements = self._nodes[node], self._entry.elements(array)
        extent, strides = self._entry.axes[axes[-1]]
        run = extent if strides[array] == 1 else 1
        lanes = min(run, self._lanes) if axis == axes[-1] or axis not in axes else 1
        each = _MOVE_CYCLES / lanes + self._scattered[array] * _RUN_CYCLES / run
        return elements * each + _STALL_CYCLES * (lanes == 1)

    def _supply(self, node: int, axis: int | None) -> tuple[float, int | None]:
        """The cost of having a node ready for such a step, and the vector axis that makes it."""
        if node < self._operands:
            return self._weight(node) * self._copy_cycles(node, node, axis), None
        costs = self._costs[node]
        best = min(costs, key=costs.__getitem__)
        if axis not in self._nodes[node]:
            return costs[best], best
        moving = self._weight(node) * _MOVE_CYCLES * self._entry.volume(self._nodes[node])
        is_moved = costs[best] + moving < costs[axis]
        return (costs[best] + moving, best) if is_moved else (costs[axis], axis)

    def _summed(self, node: int) -> Axes:
        a, b = self._entry.steps[node - self._operands]
        both = dict.fromkeys(self._nodes[a] + self._nodes[b])
        return tuple([x for x in both if x not in self._nodes[node]])

    def _tiled(self, node: int, columns: int | None) -> tuple[Tile, float]:
        entry, parts, kept = self._entry, self._parts, self._nodes[node]
        factors = [self._nodes[x] for x in entry.steps[node - self._operands]]
        terms = entry.volume(self._summed(node))
        vectors = 1 if columns is None else -(-entry.axes[columns].extent // self._lanes)
        width = _evenly(vectors, 4 if self._registers >= 32 else 2)
        most_rows = min((self._registers - width - 2 * parts) // (width * parts), _MOST_ROWS)
        others = [x for x in kept if x != columns]
        cells = entry.volume(tuple(others)) * vectors
        choices = []
        for rows in reversed(others) if others else (None,):
            height = 1 if rows is None else _evenly(entry.axes[rows].extent, most_rows)
            loads = sum(
                (height if rows in x else 1) * (width if columns in x else parts) for x in factors
            )
            # Each sum waits four cycles for its last term, unless short tiles overlap.
            term_cycles = max(height * width * parts / 2, loads / 2, min(terms / 4, 4))
            tile_cycles = terms * term_cycles + height * width * parts / 2 + _TILE_CYCLES
            choices.append((Tile(rows, height, columns, width), tile_cycles / (height * width)))
        tile, cycles = min(choices, key=lambda choice: choice[1])
        return tile, cells * cycles

    def _multiply(self, node: int, axis: int | None, target: View) -> View:
        a, b = (self._ready(x, axis) for x in self._entry.steps[node - self._operands])
        tile = self._tiled(node, axis)[0]
        outer = tuple(x for x in self._nodes[node] if x not in (tile.rows, axis))
        summed, is_shared = self._summed(node), self._shared[node]
        self._stages.append(Product(a, b, target, outer, tile, summed, is_shared))
        return target

    def _ready(self, node: int, axis: int | None) -> View:
        if node < self._operands:
            view = View(node, 0, self._entry.strides(node))
            if self._serves(node, axis):
                return view
        else:
            made_along = self._supply(node, axis)[1]
            view = self._multiply(node, made_along, self._room(node, made_along))
            if made_along == axis or axis not in self._nodes[node]:
                return view
        room = self._room(node, axis)
        loops = tuple(sorted(self._nodes[node], key=lambda x: -abs(view.strides[x])))
        self._stages.append(Copy(view, room, loops, self._shared[node]))
        return room

    def _room(self, node: int, innermost: int | None) -> View:
        strides, size = [0] * len(self._entry.axes), 1
        for axis in sorted(self._nodes[node], key=lambda x: x == innermost)[::-1]:
            strides[axis], extent = size, self._entry.axes[axis].extent
            if size == 1:
                extent += -extent % vector_lanes(extent, self._lanes)
            size *= extent
        view = View(SCRATCH, self._scratch_bytes, tuple(strides))
        self._scratch_bytes += LINE_BYTES * math.ceil(
            size * self._entry.dtype.itemsize / LINE_BYTES
        )
        return view


def _evenly(total: int, most: int) -> int:
    """The largest of the fewest equal parts of at most `most`."""
    return -(-total // -(-total // most))

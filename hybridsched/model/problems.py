"""What one generated kernel computes: products over axes whose extents and strides are fixed."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape

Axes = tuple[int, ...]
"""Positions in a problem's `axes`."""

ENTRY_BYTES = 56 * 1024
"""What all the arrays of one entry of a batch may take: three complex matrices of 32², padded."""
LONGEST_SUM = 64
"""Of a step within an entry."""


class Axis(NamedTuple):
    extent: int
    strides: Shape
    """In elements, in each operand and then in the output; 0 where an array lacks the axis."""


@dataclass(frozen=True)
class Problem:
    """One tree of pairwise `steps` or, with `summands`, a sum of products of two arrays.

    Nodes are numbered as in a tree: the operands, then each step's result. Axes that the output
    lacks are summed. The output overlaps no operand.
    """

    dtype: DType
    axes: tuple[Axis, ...]
    steps: tuple[tuple[int, int], ...] = ((0, 1),)
    summands: tuple[tuple[int, ...], ...] = ()
    """The operands of each: two arrays, and then any that are single numbers."""

    @property
    def operands(self) -> int:
        return len(self.axes[0].strides) - 1

    @cached_property
    def key(self) -> str:
        text = repr((self.dtype.char, [tuple(x) for x in self.axes], self.steps, self.summands))
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def axes_of(self, array: int) -> Axes:
        """Of an operand or, with -1, of the output; outermost first."""
        present = [i for i, axis in enumerate(self.axes) if axis.strides[array]]
        return tuple(sorted(present, key=lambda i: -abs(self.axes[i].strides[array])))

    def volume(self, axes: Iterable[int]) -> int:
        return math.prod([self.axes[i].extent for i in axes])

    @cached_property
    def nodes(self) -> tuple[Axes, ...]:
        """Each node's axes. An intermediate keeps those that a later step or the output has."""
        nodes = [self.axes_of(i) for i in range(self.operands)]
        live = set(range(self.operands))
        for left, right in self.steps[:-1]:
            live -= {left, right}
            needed = {x for node in live for x in nodes[node]}.union(self.axes_of(-1))
            live.add(len(nodes))
            nodes.append(tuple(x for x in dict.fromkeys(nodes[left] + nodes[right]) if x in needed))
        return (*nodes, self.axes_of(-1))

    @cached_property
    def multiply_adds(self) -> int:
        if self.summands:
            output = self.axes_of(-1)
            return sum(
                self.volume({*self.axes_of(a), *self.axes_of(b), *output})
                for a, b, *_ in self.summands
            )
        nodes = self.nodes
        return sum(
            self.volume({*nodes[a], *nodes[b], *made})
            for (a, b), made in zip(self.steps, nodes[self.operands :])
        )

    @cached_property
    def nbytes(self) -> int:
        """With each operand read once and the output written once."""
        arrays = range(self.operands + 1)
        return sum(self.volume(self.axes_of(i)) for i in arrays) * self.dtype.itemsize

    @cached_property
    def batch(self) -> Axes:
        """The output's axes along which a tree falls into entries that each fit on chip.

        Outermost first, and empty if there are none. Operands that lack them are shared.
        """
        if self.summands:
            return ()
        nodes, output = self.nodes, self.axes_of(-1)
        largest = max(nodes[: self.operands], key=self.volume)
        for (a, b), made in zip(self.steps, nodes[self.operands :]):
            if self.volume({*nodes[a], *nodes[b]}.difference(made)) > LONGEST_SUM:
                return ()
        spreads = {x: (sum(x in node for node in nodes), self.axes[x].extent) for x in largest}
        waiting = sorted((x for x in largest if x in output), key=spreads.__getitem__)
        batch: list[int] = []
        while waiting:
            batch.append(waiting.pop())
            if waiting and spreads[waiting[-1]][0] == len(nodes):
                continue  # nothing is shared along it, so an entry gains nothing by holding it
            elements = sum(self.volume(set(node).difference(batch)) for node in nodes)
            if elements * self.dtype.itemsize <= ENTRY_BYTES:
                return tuple(x for x in output if x in batch)
        return ()


def fused_axes(layouts: Sequence[Mapping[int, int]], sizes: Shape) -> tuple[Axis, ...]:
    """From each array's strides by label. Labels that all arrays step through as one are merged.

    The order depends on the strides alone, so equal work gives an equal problem.
    """
    labels = {label for layout in layouts for label in layout if sizes[label] > 1}
    axes = [Axis(sizes[x], tuple(layout.get(x, 0) for layout in layouts)) for x in labels]
    axes.sort(key=lambda axis: ([abs(x) for x in reversed(axis.strides)], axis))
    fused: list[Axis] = []
    for axis in axes:
        for i, (extent, strides) in enumerate(fused):
            if axis.strides == tuple(extent * x for x in strides):
                fused[i] = Axis(extent * axis.extent, strides)
                break
        else:
            fused.append(axis)
    return tuple(reversed(fused))

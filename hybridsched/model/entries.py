"""A batch of tiny problems as a CPU walks it: sweeps over entries, each of which fits in cache."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.problems import Axes, Axis, Problem

_SCATTERED_BYTES = 32 * 1024  # an array that spans less cannot crowd the sets of a cache


class Vectors(NamedTuple):
    """A processor's vector registers."""

    nbytes: int
    registers: int


AVX512, AVX2, NEON, SSE = Vectors(64, 32), Vectors(32, 16), Vectors(16, 32), Vectors(16, 16)


@dataclass(frozen=True)
class Entry:
    """What a kernel does at each index of its loops. Arrays are the operands, then the output."""

    dtype: DType
    axes: tuple[Axis, ...]
    steps: tuple[tuple[int, int], ...]
    loops: tuple[Axis, ...]
    """Outermost first. That one's extent is 0, so that batches of any length share a kernel."""

    @property
    def output(self) -> int:
        return len(self.steps) + 1

    @cached_property
    def nodes(self) -> tuple[Axes, ...]:
        if not self.axes:
            return ((),) * (2 * len(self.steps) + 1)
        return Problem(self.dtype, self.axes, self.steps).nodes

    def volume(self, axes: Axes) -> int:
        return math.prod([self.axes[x].extent for x in axes])

    def strides(self, array: int) -> Shape:
        return tuple([axis.strides[array] for axis in self.axes])

    def elements(self, array: int) -> int:
        return math.prod([n for n, strides in self.axes if strides[array]])

    def span(self, array: int) -> range:
        """The offsets from the array's lowest element to its highest."""
        ends = [(n - 1) * strides[array] for n, strides in self.axes]
        return range(sum(x for x in ends if x < 0), sum(x for x in ends if x > 0) + 1)

    def is_shared(self, array: int) -> bool:
        return not any(loop.strides[array] for loop in self.loops)

    def is_compact(self, array: int) -> bool:
        return len(self.span(array)) <= 2 * self.elements(array)

    def is_scattered(self, array: int) -> bool:
        """Whether it lies in runs so far apart that it is worth gathering."""
        nbytes = len(self.span(array)) * self.dtype.itemsize
        return nbytes > _SCATTERED_BYTES and not self.is_compact(array)

    @property
    def fills_output(self) -> bool:
        """Whether entries follow each other in the output without a gap."""
        size = self.elements(self.output)
        if self.span(self.output) != range(size):
            return False
        for extent, strides in reversed(self.loops):
            if strides[-1] != size:
                return False
            size *= extent
        return True


class Sweep(NamedTuple):
    entry: Entry
    entries: int
    offsets: Shape
    """Of the first entry, in elements of each array."""


def sweeps(problem: Problem, axis: int, block: int) -> tuple[Sweep, ...]:
    """Entries that each hold `block` indices of one batch axis, then single ones for the rest."""
    extent, strides = problem.axes[axis]
    whole, rest = divmod(extent, block)
    inner = tuple(x for i, x in enumerate(problem.axes) if i not in problem.batch)
    outer = [problem.axes[i] for i in problem.batch if i != axis]

    def sweep(start: int, count: int, length: int) -> Sweep:
        first, *others = loops = (*outer, Axis(count, tuple([length * x for x in strides])))
        axes = (Axis(length, strides), *inner) if length > 1 else inner
        entry = Entry(problem.dtype, axes, problem.steps, (Axis(0, first.strides), *others))
        entries = math.prod([loop.extent for loop in loops])
        return Sweep(entry, entries, tuple([start * x for x in strides]))

    parts = (0, whole, block), (whole * block, rest, 1)
    return tuple(sweep(*part) for part in parts if part[1])

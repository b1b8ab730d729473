"""Cuts a permutation into tiles that are contiguous enough both to read and to write."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hybridsched.model.program import Loop


@dataclass(frozen=True)
class Tiling:
    """All tiles are full: where a tile's extent does not divide a loop, the last steps back."""

    loops: tuple[Loop, ...]
    extents: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(-(-loop.extent // n) for loop, n in zip(self.loops, self.extents))

    @property
    def read_order(self) -> list[int]:
        return _outermost_first([loop.a for loop in self.loops])

    @property
    def write_order(self) -> list[int]:
        return _outermost_first([loop.c for loop in self.loops])

    def offsets(self, order: Sequence[int], strides: Sequence[int]) -> NDArray[np.int64]:
        """The offset of each element of a tile, as its loops run in this order."""
        return _outer_sum([np.arange(self.extents[i]) * strides[i] for i in order])

    def origins(self, strides: Sequence[int]) -> NDArray[np.int64]:
        """The offset of each tile."""
        return _outer_sum(
            [
                np.minimum(np.arange(0, loop.extent, n), loop.extent - n) * stride
                for loop, n, stride in zip(self.loops, self.extents, strides)
            ]
        )


def tile(loops: Sequence[Loop], most_elements: int) -> Tiling:
    """Lengthen the source's and the destination's contiguous runs in turn until a tile is full."""
    extents = [1] * len(loops)
    orders = [_outermost_first([loop[array] for loop in loops])[::-1] for array in (3, 1)]
    wanted = 2
    while wanted <= most_elements:
        for order in orders:
            run = 1
            for i in order:
                room = most_elements * extents[i] // math.prod(extents)
                extents[i] = max(extents[i], min(loops[i].extent, wanted // run, room))
                run *= extents[i]
                if extents[i] < loops[i].extent:
                    break
        wanted *= 2
    even = [-(-loop.extent // -(-loop.extent // n)) for loop, n in zip(loops, extents)]
    return Tiling(tuple(loops), tuple(even))


def _outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda i: -abs(strides[i]))


def _outer_sum(parts: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    total = np.zeros(1, np.int64)
    for part in parts:
        total = np.add.outer(total, part).ravel()
    return total

"""Blocks of virtual orbitals, and the parts of the operands that three of them need.

The summand is unchanged when the pairs (i,a), (j,b) and (k,c) are permuted, so only a >= b >= c
is visited. Tasks, their panels and the panels' tiles are all triples of blocks in that order.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

Triple = tuple[range, range, range]
"""Blocks that are equal or do not overlap, the highest first."""

ORDERS = tuple(itertools.permutations(range(3)))
"""The kernels number the six products of a tile, and its six pairs, in this order."""

OPERANDS = ("t2", "ovvv", "ovoo", "ovov", "orbitals")
_BLOCKED_AXES = {"t2": (2,), "ovvv": (1, 2), "ovoo": (1,), "ovov": (1, 3)}

Key = tuple[str, tuple[range, ...]]
"""An operand, and a block for each of its blocked axes."""


class Sizes(NamedTuple):
    occupied: int
    virtual: int
    ranks: int
    """The outer products in the disconnected term: one with t1, and one with a Fock block."""

    @property
    def orbital_elements(self) -> int:
        """The orbital energies, and then the vectors of those products."""
        return self.occupied + self.virtual * (1 + self.ranks * self.occupied)


def split(block: range, edge: int) -> list[range]:
    """Into as few parts of up to `edge` as there can be, and as even."""
    count = -(-len(block) // edge)
    return [block[len(block) * n // count : len(block) * (n + 1) // count] for n in range(count)]


def triples_in(blocks: Triple, edge: int) -> Iterator[Triple]:
    first, second, third = (split(block, edge) for block in blocks)
    for a in first:
        for b in itertools.takewhile(lambda x, a=a: x.start <= a.start, second):  # type: ignore[misc]
            yield from ((a, b, c) for c in third if c.start <= b.start)


def arrangements(blocks: Triple) -> list[Triple]:
    """One for each of `ORDERS`. Where blocks are equal, so are some of these."""
    return [(blocks[x], blocks[y], blocks[z]) for x, y, z in ORDERS]


def pairs_of(blocks: Triple) -> list[tuple[range, range]]:
    return list(dict.fromkeys(each[:2] for each in arrangements(blocks)))


def keys_of(blocks: Triple) -> list[Key]:
    singles = [(name, (x,)) for x in dict.fromkeys(blocks) for name in ("t2", "ovoo")]
    return [*singles, *[(name, xy) for xy in pairs_of(blocks) for name in ("ovvv", "ovov")]]


def region_of(name: str, blocks: Iterable[range]) -> tuple[slice, ...]:
    region = [slice(None)] * 4
    for axis, block in zip(_BLOCKED_AXES[name], blocks):
        region[axis] = as_slice(block)
    return tuple(region)


def as_slice(block: range) -> slice:
    return slice(block.start, block.stop)


class Parts:
    """The operands' parts for a triple of blocks, from which those of smaller blocks are cut."""

    def __init__(self, blocks: Triple, arrays: Mapping[Key, Any]) -> None:
        self._blocks, self._arrays = blocks, arrays

    def cut(self, name: str, *blocks: range) -> Any:
        outer = tuple([next(x for x in self._blocks if each.start in x) for each in blocks])
        inner = (range(x.start - y.start, x.stop - y.start) for x, y in zip(blocks, outer))
        return self._arrays[name, outer][region_of(name, inner)]

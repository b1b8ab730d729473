"""Packs a panel's operands into matrices, and multiplies them tile by tile, on either device.

With F running over the virtual and then the occupied orbitals,

    left[a,b,i,F]  = ovvv[i,a,b,:] and then t2[:,i,b,a]
    right[c,j,k,F] = t2[k,j,c,:] and then -ovoo[k,c,j,:]

W is the sum of the product left @ right.T over the six orders of a, b and c. No symmetry of the
operands is assumed. The disconnected term is a sum of pairs[a,b,rank,i,j] * vectors[c,rank,k].
"""

import functools
from collections.abc import Callable
from typing import Any

from hybridsched.apps.triples.blocks import (
    Parts,
    Triple,
    arrangements,
    as_slice,
    keys_of,
    pairs_of,
    split,
)
from hybridsched.apps.triples.layout import Arena, Layout


def stage(context: Any, parts: Parts, panel: Triple, arena: Arena, is_near: Any) -> Parts:
    """The panel's parts, loaded unless they are of the type `is_near`."""
    arena.clear()
    arrays = {}
    for key in keys_of(panel):
        array = arrays[key] = parts.cut(key[0], *key[1])
        if not isinstance(array, is_near):
            arrays[key] = arena.take(*array.shape)
            context.load(array, arrays[key])
    return Parts(panel, arrays)


class Panel:
    """`xp` is NumPy or CuPy. It has room in the arena at once, and its values after `pack`."""

    def __init__(self, xp: Any, layout: Layout, blocks: Triple, arena: Arena) -> None:
        self._xp, self._layout, self._arena = xp, layout, arena
        (o, _, ranks), depth = layout.sizes, layout.depth
        cut = functools.partial(split, edge=layout.tile)
        pairs = [(a, b) for x, y in pairs_of(blocks) for a in cut(x) for b in cut(y)]
        singles = [c for z in dict.fromkeys(blocks) for c in cut(z)]
        arena.clear()
        self._left = {(a, b): arena.take(len(a) * len(b) * o, depth) for a, b in pairs}
        self._right = {c: arena.take(len(c) * o * o, depth) for c in singles}
        self._pairs = {(a, b): arena.reserve(len(a) * len(b) * ranks * o * o) for a, b in pairs}

    def pack(self, context: Any, parts: Parts) -> None:
        jobs: list[Callable[[], None]] = [
            *[functools.partial(self._pack_single, parts, c) for c in self._right],
            *[functools.partial(self._pack_pair, parts, a, b) for a, b in self._left],
        ]
        context.map(lambda job: job(), jobs)

    def multiply(self, context: Any, tile: Triple, lane: Arena) -> list[int]:
        """Gives the words that describe the tile to a reducing kernel.

        They are the offsets of its six products and its six pairs, its blocks' starts and their
        lengths. Equal blocks share their products, so no multiplication is spent twice.
        """
        lane.clear()
        products, orders = {}, arrangements(tile)
        for a, b, c in dict.fromkeys(orders):
            left, right = self._left[a, b], self._right[c]
            shape = left.shape[0], right.shape[0]
            products[a, b, c] = offset = lane.reserve(shape[0] * shape[1])
            context.matmul(left, right.T, lane.at(offset, *shape))
        return [
            *[products[each] for each in orders],
            *[self._pairs[each[:2]] for each in orders],
            *[block.start for block in tile],
            *map(len, tile),
        ]

    def _pack_single(self, parts: Parts, c: range) -> None:
        xp, (o, v, _) = self._xp, self._layout.sizes
        right = self._padded(self._right[c], len(c), o, o)
        xp.copyto(right[..., :v], parts.cut("t2", c).transpose(2, 1, 0, 3), "unsafe")
        holes = right[..., v : v + o]
        xp.copyto(holes, parts.cut("ovoo", c).transpose(1, 2, 0, 3), "unsafe")
        xp.negative(holes, out=holes)

    def _pack_pair(self, parts: Parts, a: range, b: range) -> None:
        xp, (o, v, ranks) = self._xp, self._layout.sizes
        left = self._padded(self._left[a, b], len(a), len(b), o)
        t2_ba = parts.cut("t2", b)[..., as_slice(a)].transpose(3, 2, 1, 0)
        xp.copyto(left[..., :v], parts.cut("ovvv", a, b).transpose(1, 2, 0, 3), "unsafe")
        xp.copyto(left[..., v : v + o], t2_ba, "unsafe")
        terms = [
            (
                parts.cut("ovov", a, b).transpose(1, 3, 0, 2),
                parts.cut("ovov", b, a).transpose(3, 1, 2, 0),
            )
        ]
        if ranks > 1:
            terms.append((parts.cut("t2", a)[..., as_slice(b)].transpose(2, 3, 0, 1), t2_ba))
        pairs = self._arena.at(self._pairs[a, b], len(a), len(b), ranks, o, o)
        for rank, (straight, swapped) in enumerate(terms):
            xp.add(straight, swapped, out=pairs[:, :, rank], dtype="float64", casting="unsafe")

    def _padded(self, matrix: Any, *rows: int) -> Any:
        o, v, _ = self._layout.sizes
        if self._layout.depth > o + v:
            matrix[:, o + v :].fill(0)
        return matrix.reshape(*rows, self._layout.depth)

"""Which blocks a tensor has, and where they lie in its one flat buffer."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.blocks.charges import Ints, Modulus, reduced, show_symmetry
from hybridsched.model.blocks.legs import MAX_BLOCKS, Leg, digest, frozen, starts_of
from hybridsched.model.network import MAX_AXES, Shape

MAX_BLOCK_ELEMENTS = 2**31 - 1
"""Kernels address the inside of a block with 32 bits."""


class Structure:
    """Blocks lie end to end, each in C order. Nothing here ever changes.

    `sectors` has a row for each block and a column for each leg; its rows are distinct and sorted.
    """

    def __init__(self, legs: Sequence[Leg], total: tuple[int, ...], sectors: Ints) -> None:
        shapes = np.empty(sectors.shape, np.int64)
        for axis, leg in enumerate(legs):
            shapes[:, axis] = leg.sizes.take(sectors[:, axis])
        self._set(legs, total, sectors, shapes, block_starts(shapes))

    @cached_property
    def pattern(self) -> bytes:
        """Equal for structures that differ only in sizes and charges."""
        counts = repr([len(self.sectors), *[len(leg.sizes) for leg in self.legs]]).encode()
        return digest(counts, self.sectors.tobytes())

    @cached_property
    def key(self) -> bytes:
        signs = repr((self.total, [leg.direction for leg in self.legs])).encode()
        return digest(self.pattern, signs, *[leg._key for leg in self.legs])

    @property
    def modulus(self) -> Modulus:
        return self.legs[0].modulus if self.legs else ()

    @cached_property
    def strides(self) -> Ints:
        """Of each block, in elements."""
        return c_strides(self.shapes)

    @cached_property
    def conjugate(self) -> "Structure":
        total = reduced(-np.array(self.total, np.int64), self.modulus)
        return Structure([leg.dual() for leg in self.legs], tuple(total.tolist()), self.sectors)

    def block(self, data: Any, number: int) -> Any:
        return data[self.starts[number] : self.starts[number + 1]].reshape(self.shapes[number])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (self.legs, self.total, self.sectors)

    def _set(
        self, legs: Sequence[Leg], total: tuple[int, ...], sectors: Ints, shapes: Ints, starts: Ints
    ) -> None:
        self.legs, self.total = tuple(legs), total
        self.sectors = frozen(np.ascontiguousarray(sectors, np.int32))
        self.shape: Shape = tuple([leg.extent for leg in legs])
        self.shapes, self.starts, self.size = shapes, starts, int(starts[-1])


def make_structure(
    legs: Sequence[Leg], total: tuple[int, ...], sectors: Ints, shapes: Ints, starts: Ints
) -> Structure:
    """For callers that work out the blocks' shapes and starts of many structures at once."""
    structure = object.__new__(Structure)
    structure._set(legs, total, sectors, shapes, starts)
    return structure


def block_starts(shapes: Ints) -> Ints:
    """Of blocks that lie end to end, and then their end."""
    volumes = np.multiply.reduce(shapes, axis=1, dtype=float)
    if (largest := np.maximum.reduce(volumes, initial=0)) > MAX_BLOCK_ELEMENTS:
        raise InputError(
            f"a block would have {largest:,.0f} elements; the limit is {MAX_BLOCK_ELEMENTS:,}"
        )
    return starts_of(volumes.astype(np.int64))


def check_legs(legs: Any) -> tuple[Leg, ...]:
    if not isinstance(legs, Sequence) or not all(isinstance(leg, Leg) for leg in legs):
        raise InputError(f"legs must be a list of hybridsched.Leg, not {legs!r:.80}")
    if not 1 <= len(legs) <= MAX_AXES:
        raise InputError(f"a block tensor has 1 to {MAX_AXES} legs, not {len(legs)}")
    for axis, leg in enumerate(legs):
        if leg.modulus != legs[0].modulus:
            raise InputError(
                f"leg 0 has {show_symmetry(legs[0].modulus)} "
                f"but leg {axis} has {show_symmetry(leg.modulus)}"
            )
    return tuple(legs)


def block_charges(legs: Sequence[Leg], sectors: Ints) -> Ints:
    """For each row, the sum of direction times charge."""
    charges = np.zeros((len(sectors), len(legs[0].modulus)), np.int64)
    for axis, leg in enumerate(legs):
        charges += leg.direction * leg.charges[sectors[:, axis]]
    return reduced(charges, legs[0].modulus)


def allowed_sectors(legs: Sequence[Leg], total: tuple[int, ...]) -> Ints:
    """Every block that the symmetry allows, sorted. Only choices that can be completed grow."""
    modulus, sums = legs[0].modulus, np.zeros((1, len(total)), np.int64)
    moves = []
    for leg in legs:
        if (count := len(sums) * len(leg.sizes)) > MAX_BLOCKS:
            raise InputError(f"the legs' charges combine in more than {MAX_BLOCKS:,} ways")
        after = (sums[:, None] + leg.direction * leg.charges).reshape(count, len(total))
        shape = len(sums), len(leg.sizes)
        sums, state = distinct_rows(reduced(after, modulus))
        moves.append(state.reshape(shape))
    ways = [(sums == np.array(total, np.int64)).all(axis=1).astype(float)]
    for move in reversed(moves):
        ways.insert(0, ways[0][move].sum(axis=1))
    if ways[0][0] > MAX_BLOCKS:
        raise InputError(f"the legs allow {ways[0][0]:,.0f} blocks; the limit is {MAX_BLOCKS:,}")
    rows, state = np.empty((1, 0), np.int32), np.zeros(1, np.int64)
    for move, left in zip(moves, ways[1:]):
        row, sector = np.nonzero((left > 0)[move][state])
        rows, state = np.column_stack((rows[row], sector)), move[state[row], sector]
    return rows


def with_all_blocks(structure: Structure) -> Structure:
    """The structure itself if it has them."""
    legs, total = structure.legs, structure.total
    charges = tuple([(leg.charges.tobytes(), len(leg.sizes), leg.direction) for leg in legs])
    sectors = _allowed_for(charges, structure.modulus, total)
    return structure if len(sectors) == len(structure.sectors) else Structure(legs, total, sectors)


@lru_cache(maxsize=2048)
def _allowed_for(
    legs: tuple[tuple[bytes, int, int], ...], modulus: Modulus, total: tuple[int, ...]
) -> Ints:
    """Each leg is its charges, its count of sectors and its direction."""
    made = [
        Leg(np.frombuffer(data, np.int64).reshape(n, len(modulus)), [1] * n, sign or 1, modulus)
        for data, n, sign in legs
    ]
    return allowed_sectors(made, total)


def distinct_rows(rows: Ints) -> tuple[Ints, Ints]:
    """The distinct rows, sorted, and each row's place among them."""
    order = row_order(rows)
    ordered = rows[order]
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    places = np.empty(len(rows), np.int64)
    places[order] = np.cumsum(is_new) - 1
    return ordered[is_new], places


def row_order(rows: Ints) -> Ints:
    return np.lexsort(rows.T[::-1]) if rows.shape[1] else np.arange(len(rows))


def c_strides(shapes: Ints) -> Ints:
    strides = np.ones(shapes.shape, np.int64)
    np.cumprod(shapes[:, :0:-1], axis=1, out=strides[:, -2::-1])
    return strides

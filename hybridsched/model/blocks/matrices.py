"""Block tensors as block-diagonal matrices, and the factors of those as block tensors.

A band is one choice of sectors on the left legs, which is some rows of one matrix, or on the right
legs, which is some columns.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.legs import MAX_BLOCKS, Leg, make_leg, starts_of
from hybridsched.model.blocks.moves import Moves
from hybridsched.model.blocks.structure import (
    Structure,
    allowed_sectors,
    block_charges,
    block_starts,
    distinct_rows,
    make_structure,
)

_KEPT_GROUPINGS = 4096
_UNIT = np.ones(1, np.int64)


@dataclass(frozen=True, eq=False)
class _Side:
    sectors: Ints
    """A row for each band, in the order of the factor's blocks."""
    matrix: Ints
    of_block: Ints


@dataclass(frozen=True, eq=False)
class _Grouping:
    """All that does not depend on the sectors' sizes."""

    left: _Side
    right: _Side
    charges: Ints
    """A row for each matrix."""


@dataclass(frozen=True, eq=False)
class Bands:
    """The left or the right bands of all tensors, end to end."""

    sectors: Ints
    """A row for each band. Tensors with fewer legs than others are padded with sector 0."""
    shapes: Ints
    """The sizes of those sectors, which are 1 in the padding."""
    firsts: Ints
    """Each tensor's first band, and then the number of bands."""
    matrix: Ints
    sizes: Ints
    offsets: Ints
    of_block: Ints
    extents: Ints
    """For each matrix, the sum of its bands' sizes."""


@dataclass(frozen=True, eq=False)
class Places:
    """For each matrix, where its vectors lie: one after another, `pitch` apart, in one buffer."""

    source: Ints
    start: Ints
    pitch: Ints


@dataclass(frozen=True, eq=False)
class Kept:
    """For each matrix, how many of its first vectors are kept, and how many of its last."""

    leading: Ints
    trailing: Ints


class Matrices:
    """One for each charge of each tensor, or without charges, for each connected set of blocks.

    `square` ones have the same bands on both sides, and include the bands that have no block.
    """

    def __init__(self, structures: Sequence[Structure], left_axes: Sequence[int], square: bool):
        self._structures, self._left_axes = structures, left_axes
        self._groupings = [_grouping(x, n, square) for x, n in zip(structures, left_axes)]
        self.firsts = starts_of(np.array([len(each.charges) for each in self._groupings]))
        self.tensor = np.repeat(np.arange(len(structures)), np.diff(self.firsts))
        blocks = [len(each.sectors) for each in structures]
        self._block_tensor = np.repeat(np.arange(len(structures)), blocks)
        self._block_starts = np.concatenate([each.starts[:-1] for each in structures])
        self.left = self._bands(
            [each.left for each in self._groupings],
            [x.legs[:n] for x, n in zip(structures, left_axes)],
        )
        self.right = self._bands(
            [each.right for each in self._groupings],
            [x.legs[n:] for x, n in zip(structures, left_axes)],
        )
        self.rows, self.columns = self.left.extents, self.right.extents
        self.ranks = np.minimum(self.rows, self.columns)

    def charges(self, tensor: int) -> Ints:
        """A row for each of its matrices."""
        return self._groupings[tensor].charges

    def gathering(self, members: Ints, starts: Ints, pitches: Ints, flipped: Ints) -> Moves:
        """From the tensors' buffers to these matrices, each in C order or `flipped` to F order."""
        member = np.full(len(self.rows), -1)
        member[members] = np.arange(len(members))
        row, column = self.left.of_block, self.right.of_block
        at, height, width = (
            member[self.left.matrix[row]],
            self.left.sizes[row],
            self.right.sizes[column],
        )
        wanted = np.flatnonzero((at >= 0) & (height > 0) & (width > 0))
        at, height, width = at[wanted], height[wanted], width[wanted]
        down = np.where(flipped, 1, pitches)[at]
        across = np.where(flipped, pitches, 1)[at]
        corners = (
            self.left.offsets[row[wanted]] * down + self.right.offsets[column[wanted]] * across
        )
        return Moves(
            _pairs(height, width),
            self._block_starts[wanted],
            _pairs(width, 1),
            starts[at] + corners,
            _pairs(down, across),
            self._block_tensor[wanted],
        )

    def new_legs(self, kept: Kept) -> list[Leg]:
        """The left factors' last legs. A matrix of which nothing is kept gets no sector."""
        counts = kept.leading + kept.trailing
        used = counts > 0
        counts, bounds = counts[used], starts_of(used)[self.firsts].tolist()
        firsts, legs = self.firsts.tolist(), []
        for i, (x, grouping) in enumerate(zip(self._structures, self._groupings)):
            charges, sizes = grouping.charges, counts[bounds[i] : bounds[i + 1]]
            if len(sizes) < len(charges):
                charges = charges[used[firsts[i] : firsts[i + 1]]]
            legs.append(make_leg(charges, sizes, -1, x.modulus))
        return legs

    def left_factors(self, legs: Sequence[Leg], kept: Kept) -> list[Structure]:
        blocks = self._factor_blocks(self.left, kept, self._left_axes, True)
        return [
            make_structure((*x.legs[:n], leg), (0,) * len(x.total), *each)
            for x, n, leg, each in zip(self._structures, self._left_axes, legs, blocks)
        ]

    def right_factors(self, legs: Sequence[Leg], kept: Kept) -> list[Structure]:
        widths = [len(x.legs) - n for x, n in zip(self._structures, self._left_axes)]
        blocks = self._factor_blocks(self.right, kept, widths, False)
        return [
            make_structure((leg.dual(), *x.legs[n:]), x.total, *each)
            for x, n, leg, each in zip(self._structures, self._left_axes, legs, blocks)
        ]

    def _bands(self, sides: Sequence[_Side], legs: Sequence[Sequence[Leg]]) -> Bands:
        counts = np.array([len(side.matrix) for side in sides])
        firsts = starts_of(counts)
        matrix = np.concatenate([side.matrix for side in sides])
        matrix += np.repeat(self.firsts[:-1], counts)
        of_block = np.concatenate([side.of_block for side in sides]) + firsts[self._block_tensor]
        width, bounds = max(map(len, legs)), firsts.tolist()
        sectors = np.zeros((bounds[-1], width), np.int32)
        sizes_by_leg: list[Ints] = []
        for own, side, low, high in zip(legs, sides, bounds, bounds[1:]):
            sectors[low:high, : len(own)] = side.sectors
            sizes_by_leg += [leg.sizes for leg in own] + [_UNIT] * (width - len(own))
        leg_starts = starts_of(np.array(list(map(len, sizes_by_leg))))[:-1].reshape(-1, width)
        shapes = np.concatenate(sizes_by_leg)[np.repeat(leg_starts, counts, axis=0) + sectors]
        sizes = shapes.prod(axis=1)
        extents = np.bincount(matrix, sizes, self.firsts[-1]).astype(np.int64)
        order, offsets = np.argsort(matrix, kind="stable"), np.empty_like(sizes)
        offsets[order] = starts_of(sizes[order])[:-1] - starts_of(extents)[matrix[order]]
        return Bands(sectors, shapes, firsts, matrix, sizes, offsets, of_block, extents)

    def _factor_blocks(
        self, bands: Bands, kept: Kept, widths: Sequence[int], is_left: bool
    ) -> list[tuple[Ints, Ints, Ints]]:
        """For each tensor, the sectors, shapes and starts. `widths` count its legs on this side."""
        counts = kept.leading + kept.trailing
        before = starts_of(counts > 0)
        wanted = (counts[bands.matrix] > 0) & (bands.sizes > 0)
        matrix, bounds = bands.matrix[wanted], starts_of(wanted)[bands.firsts].tolist()
        sector = before[matrix] - before[self.firsts[self.tensor[matrix]]]
        sectors = np.column_stack((sector.astype(np.int32), bands.sectors[wanted]))
        shapes = np.column_stack((counts[matrix], bands.shapes[wanted]))
        starts, tables = block_starts(shapes), {}
        for width in set(widths):
            axes = [*range(1, width + 1), 0] if is_left else list(range(width + 1))
            tables[width] = sectors.take(axes, axis=1), shapes.take(axes, axis=1)
        return [
            (tables[n][0][low:high], tables[n][1][low:high], starts[low : high + 1] - starts[low])
            for n, low, high in zip(widths, bounds, bounds[1:])
        ]

    def scattering(self, kept: Kept, places: Places, is_left: bool) -> Moves:
        """Lays the factors' values end to end: for each band, its leading and trailing vectors."""
        bands = self.left if is_left else self.right
        width = (kept.leading + kept.trailing)[bands.matrix]
        starts = starts_of(width * bands.sizes)
        counts = np.stack((kept.leading, kept.trailing))[:, bands.matrix]
        is_trailing, band = np.nonzero(counts * bands.sizes)
        matrix, size, width = bands.matrix[band], bands.sizes[band], width[band]
        count, pitch = counts[is_trailing, band], places.pitch[matrix]
        first = is_trailing * (self.ranks[matrix] - count)
        sources = places.start[matrix] + first * pitch + bands.offsets[band]
        targets = starts[band] + is_trailing * (width - count) * (1 if is_left else size)
        if is_left:
            shapes, reading, writing = _pairs(size, count), _pairs(1, pitch), _pairs(width, 1)
        else:
            shapes, reading, writing = _pairs(count, size), _pairs(pitch, 1), _pairs(size, 1)
        return Moves(shapes, sources, reading, targets, writing, places.source[matrix])


def with_one_block(structure: Structure) -> Structure:
    """In place of one without elements: its smallest block that has some, if any is allowed."""
    legs = structure.legs
    if not math.prod(structure.shape):
        return structure
    if structure.modulus:
        sectors = allowed_sectors(legs, structure.total)
    else:
        sectors = np.array([[np.where(x.sizes, x.sizes, np.inf).argmin() for x in legs]])
    volumes = _volumes(legs, sectors)
    order = np.argsort(volumes, kind="stable")
    return Structure(legs, structure.total, sectors[order[volumes[order] > 0][:1]])


_groupings: dict[Hashable, _Grouping] = {}


def _grouping(structure: Structure, left_axes: int, square: bool) -> _Grouping:
    signed = [(leg.direction, leg.charges.tobytes()) for leg in structure.legs[:left_axes]]
    key = (structure.pattern, structure.modulus, square, *signed)
    if (found := _groupings.get(key)) is None:
        if len(_groupings) >= _KEPT_GROUPINGS:
            _groupings.clear()
        found = _groupings[key] = (_square if square else _oblong)(structure, left_axes)
    return found


def _oblong(structure: Structure, left_axes: int) -> _Grouping:
    left, row = distinct_rows(structure.sectors[:, :left_axes])
    right, column = distinct_rows(structure.sectors[:, left_axes:])
    # Two rows are joined where they have blocks in one column.
    row_in_column = np.empty(len(right), np.int64)
    row_in_column[column] = row
    charges, matrix = _join(structure.legs[:left_axes], left, row, row_in_column[column])
    order = np.argsort(matrix[row_in_column], kind="stable")
    return _Grouping(
        _Side(left, matrix, row),
        _Side(right[order], matrix[row_in_column[order]], np.argsort(order)[column]),
        charges,
    )


def _square(structure: Structure, left_axes: int) -> _Grouping:
    legs = structure.legs[:left_axes]
    counts = [len(leg.sizes) for leg in legs]
    if (count := math.prod(counts)) > MAX_BLOCKS:
        raise InputError(f"the sectors combine in {count:,} ways; the limit is {MAX_BLOCKS:,}")
    sectors = np.indices(counts).reshape(left_axes, count).T
    strides = np.array([math.prod(counts[axis + 1 :]) for axis in range(left_axes)])
    row = structure.sectors[:, :left_axes] @ strides
    column = structure.sectors[:, left_axes:] @ strides
    charges, matrix = _join(legs, sectors, row, column)
    return _Grouping(_Side(sectors, matrix, row), _Side(sectors, matrix, column), charges)


def _join(legs: Sequence[Leg], sectors: Ints, one: Ints, other: Ints) -> tuple[Ints, Ints]:
    """The matrices' charges and each band's matrix. `one` and `other` pair bands that share one."""
    if legs[0].modulus:
        return distinct_rows(block_charges(legs, sectors))
    root = np.arange(len(sectors))
    while not np.array_equal(here := root[one], there := root[other]):
        np.minimum.at(root, np.maximum(here, there), np.minimum(here, there))
        while not np.array_equal(above := root[root], root):
            root = above
    roots, matrix = np.unique(root, return_inverse=True)
    return np.empty((len(roots), 0), np.int64), matrix


def _volumes(legs: Sequence[Leg], sectors: Ints) -> Ints:
    volumes = legs[0].sizes[sectors[:, 0]]
    for axis in range(1, len(legs)):
        volumes *= legs[axis].sizes[sectors[:, axis]]
    return volumes


def _pairs(first: Ints | int, second: Ints | int) -> Ints:
    pairs = np.empty((np.size(second if isinstance(first, int) else first), 2), np.int64)
    pairs[:, 0], pairs[:, 1] = first, second
    return pairs

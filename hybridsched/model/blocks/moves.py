"""Rearrangements of blocks as lists of strided copies: transposing, fusing, splitting, widening."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.legs import MAX_BLOCKS, Leg, starts_of
from hybridsched.model.blocks.structure import Structure, c_strides, distinct_rows, row_order

Groups = tuple[tuple[int, ...], ...]
"""For each axis of the result, the axes that it is made of."""


@dataclass(frozen=True, eq=False)
class Moves:
    """A row for each box that is copied. Starts and strides are in elements, and not negative.

    No two boxes write the same element.
    """

    shapes: Ints
    source_starts: Ints
    source_strides: Ints
    target_starts: Ints
    target_strides: Ints
    sources: Ints | None = None
    """Which of several buffers each box is read from."""

    @property
    def elements(self) -> int:
        return int(self.shapes.prod(axis=1).sum())

    def shifted(self, elements: int) -> "Moves":
        return replace(self, target_starts=self.target_starts + elements)

    def reversed(self) -> "Moves":
        assert self.sources is None
        return Moves(
            self.shapes,
            self.target_starts,
            self.target_strides,
            self.source_starts,
            self.source_strides,
        )


def fusing(source: Structure, groups: Groups, legs: Sequence[Leg]) -> tuple[Structure, Moves]:
    """`legs` are the result's: fused ones for groups of several axes. Groups of one transpose."""
    sectors, offsets = _fused_places(source, groups, legs)
    rows, places = distinct_rows(sectors)
    target = Structure(legs, source.total, rows)
    return target, _into_fused(source, groups, target, places, offsets)


def splitting(source: Structure, axes: Sequence[int]) -> tuple[Structure, Moves]:
    """Each of these fused axes becomes its parts."""
    blocks, columns = np.arange(len(source.sectors)), np.empty((len(source.sectors), 0), np.int64)
    legs: list[Leg] = []
    groups = []
    for axis, leg in enumerate(source.legs):
        sector, fusion = source.sectors[blocks, axis], leg._fusion if axis in axes else None
        parts = fusion.parts if fusion else (leg,)
        groups.append(tuple(range(len(legs), len(legs) + len(parts))))
        legs += parts
        if fusion is None:
            columns = np.column_stack((columns, sector))
            continue
        counts = np.bincount(fusion.sectors, minlength=len(leg.sizes))
        if (count := counts[sector].sum()) > MAX_BLOCKS:
            raise InputError(f"splitting gives {count:,} blocks; the limit is {MAX_BLOCKS:,}")
        row, member = expand(starts_of(counts)[sector], counts[sector])
        combination = np.argsort(fusion.sectors, kind="stable")[member]
        inner = np.unravel_index(combination, [max(len(part.sizes), 1) for part in parts])
        blocks, columns = blocks[row], np.column_stack((columns[row], *inner))
    order = row_order(columns)
    target = Structure(legs, source.total, columns[order])
    offsets = _fused_places(target, tuple(groups), source.legs)[1]
    return target, _into_fused(target, tuple(groups), source, blocks[order], offsets).reversed()


def widening(one: Structure, other: Structure) -> tuple[Structure, Moves, Moves]:
    """The blocks of either of two tensors on the same legs, and the way there for each."""
    rows, places = distinct_rows(np.concatenate((one.sectors, other.sectors)))
    both = Structure(one.legs, one.total, rows)

    def moves(source: Structure, at: Ints) -> Moves:
        volumes = np.diff(source.starts)[:, None]
        unit = np.ones_like(volumes)
        return Moves(volumes, source.starts[:-1], unit, both.starts[at], unit)

    return both, moves(one, places[: len(one.sectors)]), moves(other, places[len(one.sectors) :])


def narrowing(source: Structure, target: Structure) -> Moves:
    """The way for the blocks that two tensors on the same sectors have in common."""
    places = distinct_rows(np.concatenate((source.sectors, target.sectors)))[1]
    count = len(source.sectors)
    _, here, there = np.intersect1d(places[:count], places[count:], True, return_indices=True)
    volumes = np.diff(source.starts)[here, None]
    unit = np.ones_like(volumes)
    return Moves(volumes, source.starts[here], unit, target.starts[there], unit)


def expand(firsts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Ranges end to end: for each value, the number of its range and the value."""
    row = np.repeat(np.arange(len(counts)), counts)
    return row, np.arange(len(row)) + (firsts - starts_of(counts)[:-1])[row]


def _fused_places(source: Structure, groups: Groups, legs: Sequence[Leg]) -> tuple[Ints, Ints]:
    """Each block's sector in each of the legs, and its offset within that sector."""
    sectors = np.empty((len(source.sectors), len(groups)), np.int64)
    offsets = np.zeros_like(sectors)
    for axis, (group, leg) in enumerate(zip(groups, legs)):
        combination = np.zeros(len(sectors), np.int64)
        for part in group:
            combination = combination * len(source.legs[part].sizes) + source.sectors[:, part]
        if len(group) == 1:
            sectors[:, axis] = combination
        else:
            assert leg._fusion is not None
            sectors[:, axis] = leg._fusion.sectors[combination]
            offsets[:, axis] = leg._fusion.offsets[combination]
    return sectors, offsets


def _into_fused(
    source: Structure, groups: Groups, target: Structure, places: Ints, offsets: Ints
) -> Moves:
    outer, strides = target.strides[places], np.empty_like(source.shapes)
    for axis, group in enumerate(map(list, groups)):
        strides[:, group] = c_strides(source.shapes[:, group]) * outer[:, axis, None]
    starts = target.starts[places] + (offsets * outer).sum(axis=1)
    return Moves(source.shapes, source.starts[:-1], source.strides, starts, strides)

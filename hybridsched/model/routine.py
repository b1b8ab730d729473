"""A task as one device runs it: the pieces that it is cut into, and the buffers that they use."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, Term
from hybridsched.model.program import Program

Region = tuple[slice, ...]
Piece = tuple[slice, ...]
"""One range for each cut."""


@dataclass(frozen=True)
class Cut:
    """A label taken `chunk` values at a time: tiles if it is in the output, else slices."""

    label: int
    extent: int
    chunk: int

    @property
    def count(self) -> int:
        return -(-self.extent // self.chunk)

    @property
    def lengths(self) -> tuple[int, ...]:
        rest = self.extent % self.chunk
        return (self.chunk, rest) if rest else (self.chunk,)

    def part(self, position: int) -> slice:
        return slice(position * self.chunk, min((position + 1) * self.chunk, self.extent))


@dataclass(frozen=True)
class Buffer:
    """Dense room in the workspace for one piece of an array that cannot be used where it lies."""

    offset_bytes: int
    nbytes: int
    copies: int
    """With two, a piece travels while the one before it computes. A third absorbs delays."""
    order: tuple[int, ...]
    """The array's axes, outermost first."""

    def address(self, turn: int) -> int:
        return self.offset_bytes + turn % self.copies * self.nbytes


@dataclass(frozen=True, eq=False)
class Routine:
    """Arrays are numbered like a program's buffers: the operands, then the output.

    The workspace starts with the arena. Cuts of the output come first, so that all the slices
    of a tile run one after another.
    """

    dtype: DType
    terms: tuple[Term, ...]
    cuts: tuple[Cut, ...]
    programs: Mapping[Shape, Program]
    """By the lengths of a piece's ranges."""
    buffers: Mapping[int, Buffer]
    packed: Mapping[int, int]
    """Byte offsets of the small operands, which travel whole and end to end in one copy."""
    workspace_bytes: int
    adds: bool = False
    """Whether a run adds to what the output holds."""
    conjugated: frozenset[int] = frozenset()
    """The operands that are conjugated on their way into a buffer or the pack."""

    @property
    def output(self) -> int:
        return len(self.terms) - 1

    @property
    def program(self) -> Program:
        """The program of a piece of full size."""
        return self.programs[tuple(cut.chunk for cut in self.cuts)]

    @cached_property
    def cut_arrays(self) -> tuple[int, ...]:
        """The arrays of which a piece sees only a part."""
        labels = {cut.label for cut in self.cuts}
        return tuple(i for i, term in enumerate(self.terms) if not labels.isdisjoint(term))

    def region(self, array: int, piece: Piece) -> Region:
        return region_of(self.terms[array], self.cuts, piece)

    def walk(self) -> Iterator[tuple[Piece, Shape, int]]:
        """Each piece as it runs, with its lengths and the first launch that it needs."""
        before = None
        for piece, moved in snake(self.cuts):
            extents, level = lengths(piece), moved + 1
            program = self.programs[extents]
            if before is not None and before is not program:
                level = min(level, program.shared_levels(before))
            yield piece, extents, bisect_left(program.levels, level)
            before = program

    def count_runs(self, extents: Shape, level: int) -> int:
        """How often a program's launches of this level run.

        Those that all lengths of an inner cut share are counted for its full length.
        """
        runs = 1
        for depth, (cut, extent) in enumerate(zip(self.cuts, extents)):
            if extent == cut.chunk:
                runs *= cut.extent // cut.chunk if depth < level else 1
            elif depth >= level:
                return 0
        return runs


def count_pieces(cuts: Sequence[Cut]) -> int:
    return math.prod(cut.count for cut in cuts)


def pieces(cuts: Sequence[Cut]) -> Iterator[Piece]:
    """Every piece, the last cut moving fastest."""
    for number in range(count_pieces(cuts)):
        ranges, rest = [], number
        for cut in reversed(cuts):
            rest, position = divmod(rest, cut.count)
            ranges.append(cut.part(position))
        yield tuple(reversed(ranges))


def snake(cuts: Sequence[Cut]) -> Iterator[tuple[Piece, int]]:
    """Every piece, with the one cut that moved to reach it, or -1 for the first.

    Inner cuts turn round at their ends, so the parts that were loaded last are used again.
    """
    counts, positions, ways = [cut.count for cut in cuts], [0] * len(cuts), [1] * len(cuts)
    piece, moved = [cut.part(0) for cut in cuts], -1
    while True:
        yield tuple(piece), moved
        for moved in reversed(range(len(cuts))):
            if 0 <= positions[moved] + ways[moved] < counts[moved]:
                break
            ways[moved] *= -1
        else:
            return
        positions[moved] += ways[moved]
        piece[moved] = cuts[moved].part(positions[moved])


def lengths(piece: Piece) -> Shape:
    return tuple(part.stop - part.start for part in piece)


def region_of(term: Term, cuts: Sequence[Cut], piece: Piece) -> Region:
    ranges = {cut.label: part for cut, part in zip(cuts, piece)}
    return tuple(ranges.get(label, slice(None)) for label in term)


def part_of(array: Any, region: Region | None) -> Any:
    """A view, even of an array without axes."""
    return array if region is None else array[(*region, ...)]


def resized(sizes: Shape, cuts: Sequence[Cut], extents: Sequence[int]) -> Shape:
    result = list(sizes)
    for cut, extent in zip(cuts, extents):
        result[cut.label] = extent
    return tuple(result)


def count_loads(term: Term, cuts: Sequence[Cut]) -> int:
    """How often the part of an array that the pieces need changes as they run."""
    loads = sweeps = 1
    for cut in cuts:
        count = cut.count
        loads += sweeps * (count - 1) if cut.label in term else 0
        sweeps *= count
    return loads


def level_of(term: Term, cuts: Sequence[Cut]) -> int:
    """How many outer cuts it takes to include all that cut this array."""
    return max((depth + 1 for depth, cut in enumerate(cuts) if cut.label in term), default=0)

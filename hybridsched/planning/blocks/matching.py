"""Which blocks of two tensors meet, and which blocks they make. Sizes play no part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.structure import row_order
from hybridsched.model.compiled import compiled
from hybridsched.model.network import Term

MAX_PAIRS = 2**24
"""In one step."""


@dataclass(frozen=True, eq=False)
class Pattern:
    """A row of sectors for each block, and a column for each label."""

    labels: Term
    rows: Ints

    def columns(self, labels: Sequence[int]) -> Ints:
        return np.array([self.labels.index(label) for label in labels], np.int64)


class Meeting(NamedTuple):
    """Blocks meet where their numbers agree."""

    left: Ints
    right: Ints
    distinct: int


class Match(NamedTuple):
    """The pairs of blocks, each with the block of the result that it adds to."""

    result: Pattern
    left: Ints
    right: Ints
    made: Ints
    families: Ints
    """Equal for blocks of the result that have the same sectors of the left factor."""


def folded_pattern(axes: Term, sectors: Ints) -> tuple[Pattern, Ints]:
    """The blocks on a tensor's diagonals, and their numbers."""
    labels = tuple(dict.fromkeys(axes))
    if labels == axes:
        return Pattern(labels, sectors.copy()), np.arange(len(sectors))
    firsts = [axes.index(label) for label in axes]
    numbers = np.flatnonzero((sectors == sectors[:, firsts]).all(axis=1))
    return Pattern(labels, np.ascontiguousarray(sectors[numbers][:, sorted({*firsts})])), numbers


def projected(pattern: Pattern, labels: Term) -> Pattern:
    firsts = np.unique(_numbers(pattern, labels)[0], return_index=True)[1]
    return Pattern(labels, np.ascontiguousarray(pattern.rows[firsts][:, pattern.columns(labels)]))


def meet(left: Pattern, right: Pattern, labels: Sequence[int] | None = None) -> Meeting:
    labels = [x for x in left.labels if x in right.labels] if labels is None else labels
    count = len(left.rows) + len(right.rows)
    numbers, table = np.empty(count, np.int64), np.zeros(2 << count.bit_length(), np.int32)
    columns = left.columns(labels), right.columns(labels)
    distinct = _number_rows(left.rows, right.rows, *columns, table, numbers)
    return Meeting(numbers[: len(left.rows)], numbers[len(left.rows) :], distinct)


def match(left: Pattern, right: Pattern, labels: Term, in_order: bool = False) -> Match:
    """`labels` are the result's. Its blocks are sorted if `in_order`, and else by family."""
    meeting = meet(left, right)
    rights, partners = grouped(meeting.right, meeting.distinct)
    if (pairs := int((partners[1:] - partners[:-1])[meeting.left].sum())) > MAX_PAIRS:
        raise InputError(
            f"a step would multiply {pairs:,} pairs of blocks; the limit is {MAX_PAIRS:,}"
        )
    family, families = _numbers(left, [x for x in labels if x in left.labels])
    member, members = _numbers(right, [x for x in labels if x not in left.labels])
    columns = np.array([(left.labels + right.labels).index(x) for x in labels], np.int64)
    rows = np.empty((min(pairs, families * members), len(labels)), np.int32)
    found = np.empty((4, pairs), np.int64)
    lefts, seen = grouped(family, families)[0], np.full(members, -1)
    sides = left.rows, lefts, family, meeting.left, right.rows, rights, member, partners
    count = _pair(*sides, columns, seen, rows, found)
    rows, made, made_family = rows[:count].copy(), found[2], found[3, :count]
    if in_order:
        order = row_order(rows)
        rows, made_family, made = rows[order], made_family[order], np.argsort(order)[made]
    return Match(Pattern(labels, rows), found[0], found[1], made, made_family)


def is_among(pattern: Pattern, others: Pattern) -> Any:
    """For each block, whether one of the others has its sectors on the labels of both."""
    meeting = meet(pattern, others)
    return np.isin(meeting.left, meeting.right)


def restricted(found: Match, only: Pattern) -> Match:
    """Without the result's other blocks, and the pairs that make those."""
    kept = is_among(found.result, only)
    pairs, result = kept[found.made], Pattern(found.result.labels, found.result.rows[kept])
    made = (np.cumsum(kept) - 1)[found.made[pairs]]
    return Match(result, found.left[pairs], found.right[pairs], made, found.families[kept])


def grouped(numbers: Ints, count: int) -> tuple[Ints, Ints]:
    """The places sorted by their numbers, and the bounds of each number's."""
    order, bounds = np.empty(len(numbers), np.int64), np.zeros(count + 2, np.int64)
    _sort(numbers, order, bounds)
    return order, bounds[:-1]


def _numbers(pattern: Pattern, labels: Sequence[int]) -> tuple[Ints, int]:
    meeting = meet(pattern, Pattern(pattern.labels, pattern.rows[:0]), labels)
    return meeting.left, meeting.distinct


@compiled
def _number_rows(
    left: Ints, right: Ints, left_columns: Ints, right_columns: Ints, table: Ints, numbers: Ints
) -> int:
    """Number the distinct rows of both by first appearance, through an open hash table."""
    mask, distinct, lefts = len(table) - 1, 0, len(left)
    for i in range(len(numbers)):
        rows, columns, row = (
            (left, left_columns, i) if i < lefts else (right, right_columns, i - lefts)
        )
        code = 0
        for c in range(len(columns)):
            code = (code + rows[row, columns[c]]) * 0x5851F42D4C957F2D
        at = code >> 32 & mask
        while table[at]:
            j = table[at] - 1
            same = True
            for c in range(len(columns)):
                seen = left[j, left_columns[c]] if j < lefts else right[j - lefts, right_columns[c]]
                same &= seen == rows[row, columns[c]]
            if same:
                numbers[i] = numbers[j]
                break
            at = at + 1 & mask
        else:
            table[at], numbers[i] = i + 1, distinct
            distinct += 1
    return distinct


@compiled
def _sort(numbers: Ints, order: Ints, bounds: Ints) -> None:
    for i in range(len(numbers)):
        bounds[numbers[i] + 2] += 1
    for i in range(2, len(bounds)):
        bounds[i] += bounds[i - 1]
    for i in range(len(numbers)):
        order[bounds[numbers[i] + 1]] = i
        bounds[numbers[i] + 1] += 1


@compiled
def _pair(
    left: Ints,
    lefts: Ints,
    family: Ints,
    meets: Ints,
    right: Ints,
    rights: Ints,
    member: Ints,
    partners: Ints,
    columns: Ints,
    seen: Ints,
    rows: Ints,
    found: Ints,
) -> int:
    """Left blocks come family by family. Within one, a right block's `member` names the result."""
    count = pair = family_start = 0
    for place in range(len(lefts)):
        i = lefts[place]
        if place and family[i] != family[lefts[place - 1]]:
            family_start = count
        for at in range(partners[meets[i]], partners[meets[i] + 1]):
            j = rights[at]
            if seen[member[j]] < family_start:
                for c in range(len(columns)):
                    own = columns[c] - left.shape[1]
                    rows[count, c] = left[i, columns[c]] if own < 0 else right[j, own]
                seen[member[j]], found[3, count] = count, family[i]
                count += 1
            found[0, pair], found[1, pair], found[2, pair] = i, j, seen[member[j]]
            pair += 1
    return count

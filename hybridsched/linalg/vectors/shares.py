"""Cuts a matrix into the rows of each member of a group, and finds who needs whose entries."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import Array
from hybridsched.model.dtypes import DType
from hybridsched.model.panels import LOWER, PLAIN, UPPER
from hybridsched.model.sparse import Sparse, all_starts, assemble
from hybridsched.runtime.machine import this_machine

_ROW_BLOCKS = 1  # what a row's entry of y costs, in blocks


class Cut(NamedTuple):
    """Where each member's entries of y and of x start, and where the last one's end."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]


class DenseShare(NamedTuple):
    """Whole rows or, of a Hermitian matrix, those of the lower triangle up to its diagonal."""

    form: int
    rows: Array


class SparseShare(NamedTuple):
    interior: Sparse
    """The blocks that multiply the member's own entries of x."""
    border: Sparse
    """The others. Its columns are the entries that come from other members, in their order."""
    coming: dict[int, slice]
    going: dict[int, Array]
    """For each member, the positions of the own entries that it needs."""


def cut_dense(shape: tuple[int, int], form: int, size: int) -> Cut:
    shares = np.arange(size + 1) / size
    shares = shares if form == PLAIN else np.sqrt(shares)
    rows, columns = (tuple(np.rint(shares * n).astype(int).tolist()) for n in shape)
    return Cut(rows, columns)


def dense_shares(a: Array, form: int, cut: Cut, dtype: DType, copies: bool) -> list[DenseShare]:
    """Unless it `copies`, a share may be a view of the matrix."""
    shares = []
    for top, bottom in pairwise(cut.rows):
        rows = a[:bottom, top:bottom].T if form == UPPER else a[top:bottom]
        rows = rows[:, :bottom] if form == LOWER else rows
        conjugates = form == UPPER and dtype.kind == "c"
        if copies or conjugates or rows.dtype != dtype or not rows.flags.c_contiguous:
            rows, source = np.empty(rows.shape, dtype), rows
            host_memory.copy(rows, source, this_machine().cpu.team)
        if conjugates:
            np.conjugate(rows, out=rows)
        shares.append(DenseShare(PLAIN if form == PLAIN else LOWER, rows))
    return shares


def cut_sparse(matrix: Sparse, size: int) -> Cut:
    """By blocks. A square matrix's x and y are cut alike, so that a solver can feed y back."""
    pattern, starts = matrix.pattern, all_starts(matrix.pattern, matrix.table)
    (height, width), shares = pattern.block, np.arange(size + 1) / size
    is_square = pattern.shape[0] == pattern.shape[1]
    step = int(np.lcm(height, width)) // height if is_square else 1
    work = (starts + _ROW_BLOCKS * np.arange(len(starts)))[::step]
    wanted = shares * work[-1]
    after = work.searchsorted(wanted)
    is_nearer = (after > 0) & (wanted - work[after - 1] < work[after] - wanted)
    rows = tuple(((after - is_nearer) * step * height).tolist())
    evenly = np.rint(shares * (pattern.shape[1] // width)).astype(int) * width
    return Cut(rows, rows if is_square else tuple(evenly.tolist()))


def sparse_shares(matrix: Sparse, cut: Cut) -> list[SparseShare]:
    """They share no memory with the matrix."""
    (height, width), starts = matrix.pattern.block, all_starts(matrix.pattern, matrix.table)
    owners = np.array(cut.columns) // width
    shares: list[SparseShare] = []
    going: list[dict[int, Array]] = [{} for _ in owners[1:]]
    for rank, (top, bottom) in enumerate(pairwise(cut.rows)):
        own_starts, (left, right) = starts[top // height : bottom // height + 1], owners[rank:][:2]
        blocks = slice(own_starts[0], own_starts[-1])
        data, columns, own_starts = (
            matrix.data[blocks],
            matrix.columns[blocks],
            own_starts - blocks.start,
        )
        is_own = (left <= columns) & (columns < right)
        needed, renumbered = np.unique(columns[~is_own], return_inverse=True)
        inner_starts = np.append(0, np.cumsum(is_own))[own_starts]
        shape = bottom - top, int(right - left) * width
        interior = assemble(shape, data[is_own], columns[is_own] - left, inner_starts)
        shape = bottom - top, len(needed) * width
        border = assemble(shape, data[~is_own], renumbered, own_starts - inner_starts)
        coming = {}
        for owner, (start, stop) in enumerate(pairwise(needed.searchsorted(owners).tolist())):
            if start < stop:
                coming[owner] = slice(start * width, stop * width)
                first = (needed[start:stop, None] - owners[owner]) * width
                going[owner][rank] = (first + np.arange(width)).ravel()
        shares.append(SparseShare(interior, border, coming, going[rank]))
    return shares


def border_entries(shares: Sequence[Any], cut: Cut) -> list[tuple[int, int]]:
    """How many each member receives from the others in one product, and how many it sends."""
    if isinstance(shares[0], SparseShare):
        return [(x.border.pattern.shape[1], sum(map(len, x.going.values()))) for x in shares]
    size, owned = len(shares), [stop - start for start, stop in pairwise(cut.columns)]
    if shares[0].form == PLAIN:
        return [(cut.columns[-1] - own, own * (size - 1)) for own in owned]
    both = [cut.columns[rank] + own * (size - 1 - rank) for rank, own in enumerate(owned)]
    return list(zip(both, both))

"""The boxes that tie one tensor, and an isometry made of it, to the rows of a workspace."""

import numpy as np

from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.legs import starts_of
from hybridsched.model.blocks.matrices import Kept, Matrices
from hybridsched.model.blocks.rows import (
    ACROSS,
    BLOCK,
    BOX_FIELDS,
    CORNER,
    COUNT,
    DOWN,
    FIRST,
    LENGTH,
    MATRIX,
    PERIOD,
    PITCH,
    REPEAT,
    Rows,
)
from hybridsched.model.blocks.structure import Structure


class Boxes:
    """A row runs along the isometry's side: it is a matrix's column if that `is_left`.

    Factors for gathering belong to the tensor's outermost leg on the other side, sector by sector.
    Matrices with one value of the charge of number `kind` make a group. In a loop sizes often
    repeat, so the last results are kept.
    """

    def __init__(self, structure: Structure, left_axes: int, is_left: bool, kind: int | None):
        self._matrices = matrices = Matrices([structure], [left_axes], False)
        self._is_left, self._count = is_left, len(matrices.ranks)
        self.group, self.groups = np.zeros(self._count, np.int64), 1
        if kind is not None:
            values, self.group = np.unique(matrices.charges(0)[:, kind], return_inverse=True)
            self.groups = len(values)
        self._gathered: tuple[bytes, Rows, Ints] | None = None
        self._scattered: tuple[tuple[Rows, bytes], Ints] | None = None
        self._made: tuple[bytes, Structure] | None = None
        sides = matrices.left, matrices.right
        self._along, down = sides if is_left else sides[::-1]
        self.n, self.m = down.extents, self._along.extents
        outermost = -1 if is_left else 0
        self._table = table = np.empty((len(structure.sectors), BOX_FIELDS), np.int64)
        table[:, BLOCK], table[:, MATRIX] = structure.starts[:-1], down.matrix[down.of_block]
        table[:, COUNT] = down.sizes[down.of_block]
        table[:, LENGTH] = self._along.sizes[self._along.of_block]
        table[:, CORNER] = self._along.offsets[self._along.of_block]
        table[:, FIRST] = structure.legs[outermost]._starts[structure.sectors[:, outermost]]
        table[:, PERIOD] = period = np.maximum(structure.shapes[:, outermost], 1)
        table[:, REPEAT] = 1 if is_left else np.maximum(table[:, COUNT] // period, 1)
        table[:, DOWN] = 1 if is_left else table[:, LENGTH]
        table[:, ACROSS] = table[:, COUNT] if is_left else 1
        self._first_rows = down.offsets[down.of_block]

    @property
    def nbytes(self) -> int:
        """Roughly, with what it keeps."""
        return 6 * self._table.nbytes

    def gathering(self, members: Ints, parts: int) -> tuple[Rows, Ints]:
        if (
            (last := self._gathered) is None
            or last[0] != members.tobytes()
            or last[1].parts != parts
        ):
            rows = Rows(members, self.n, self.m, parts)
            table, wanted = self._within(self._table, rows)
            table[:, CORNER] += self._first_rows[wanted] * rows.table[table[:, MATRIX], PITCH]
            last = self._gathered = members.tobytes(), rows, table
        return last[1:]

    def isometry(self, kept: Ints) -> Structure:
        """With so many rows of each matrix."""
        if (last := self._made) is None or last[0] != kept.tobytes():
            matrices, chosen = self._matrices, Kept(kept, np.zeros_like(kept))
            factors = matrices.left_factors if self._is_left else matrices.right_factors
            last = self._made = kept.tobytes(), factors(matrices.new_legs(chosen), chosen)[0]
        return last[1]

    def scattering(self, rows: Rows, kept: Ints) -> Ints:
        """Each matrix's rows are listed after all those of the matrices before it."""
        if (last := self._scattered) is None or last[0] != (rows, kept.tobytes()):
            last = self._scattered = (rows, kept.tobytes()), self._scattering(rows, kept)
        return last[1]

    def _scattering(self, rows: Rows, kept: Ints) -> Ints:
        bands, firsts = self._along, starts_of(self.n)
        table = np.empty((len(bands.matrix), BOX_FIELDS), np.int64)
        table[:, COUNT], table[:, LENGTH] = kept[bands.matrix], bands.sizes
        table[:, BLOCK] = starts_of(table[:, COUNT] * bands.sizes)[:-1]
        table[:, MATRIX], table[:, CORNER] = bands.matrix, bands.offsets
        table[:, FIRST] = firsts[bands.matrix]
        table[:, DOWN] = 1 if self._is_left else bands.sizes
        table[:, ACROSS] = table[:, COUNT] if self._is_left else 1
        return self._within(table, rows)[0]

    def _within(self, table: Ints, rows: Rows) -> tuple[Ints, Ints]:
        """The boxes of the workspace's matrices, with their numbers there; and which those are."""
        number = np.full(self._count, -1)
        number[rows.members] = np.arange(len(rows.members))
        number = number[table[:, MATRIX]]
        wanted = np.flatnonzero((number >= 0) & (table[:, COUNT] * table[:, LENGTH] > 0))
        table = table[wanted]
        table[:, MATRIX] = number[wanted]
        return table, wanted

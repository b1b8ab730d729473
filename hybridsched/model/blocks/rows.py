"""Matrices whose rows are rotated in place until they are orthogonal, and the tables for that.

A workspace of doubles holds each matrix's squared norm, then each row's, then the rows. A row is
its real parts and then any imaginary ones, each padded with zeros to whole cache lines.

A **box** ties a block of a tensor to some columns of some rows. Gathering multiplies row i by the
factor at `FIRST + i // REPEAT % PERIOD`. Scattering takes its row number and its factor from the
place `FIRST + i` of two lists.
"""

from dataclasses import dataclass

import numpy as np

from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.legs import starts_of
from hybridsched.model.blocks.stacks import Floats
from hybridsched.model.compiled import compiled

START, ROWS, COLUMNS, PITCH, WEIGHTS, MATRIX_FIELDS = range(6)
BLOCK, COUNT, LENGTH, DOWN, ACROSS, MATRIX, CORNER, FIRST, REPEAT, PERIOD, BOX_FIELDS = range(11)

LINE = 8
MOST_SWEEPS = 50
TOLERANCE = 5e-32
"""For a squared cosine, times the row's length: about two roundings of a sum."""
SETTLED = 1e-16
"""A sweep that changes no row by more than this share of its weight leaves the square of that."""
LEAST_WEIGHT = 1e-120
"""Products of two weights must not underflow."""
UNSETTLED = -1.0
"""Replaces the weight of a matrix on which the rotations gave up."""

GPU_LANE_DOUBLES, GPU_LEAST_LANES = 16, 8
"""On a GPU a row lies in the registers of a power of two of lanes."""


class Rows:
    """The layout of one workspace. `members` are the matrices' numbers, the largest first."""

    def __init__(self, members: Ints, n: Ints, m: Ints, parts: int) -> None:
        self.members, self.parts, count = members, parts, len(members)
        self.table = table = np.empty((count, MATRIX_FIELDS), np.int64)
        table[:, ROWS], table[:, COLUMNS] = n[members], m[members]
        table[:, PITCH] = pitches(m[members], parts)
        weights = count + starts_of(table[:, ROWS])
        self.head = int(weights[-1])
        starts = -(-self.head // LINE) * LINE + starts_of(table[:, ROWS] * table[:, PITCH])
        table[:, WEIGHTS], table[:, START], self.size = weights[:-1], starts[:-1], int(starts[-1])

    def matrix(self, workspace: Floats, number: int) -> Floats:
        """A view with the axes row, part and column."""
        start, rows, columns, pitch, _ = self.table[number].tolist()
        return workspace[start : start + rows * pitch].reshape(rows, self.parts, -1)[..., :columns]


@dataclass(frozen=True, eq=False)
class Picks:
    """What a scattering writes: each kept row at unit length, and its conjugate times a scale."""

    boxes: Ints
    rows: Ints
    factors: Floats
    scales: Floats
    """For each matrix of the workspace."""


def pitches(m: Ints, parts: int) -> Ints:
    return (m + LINE - 1) // LINE * (LINE * parts)


def gpu_lanes(pitch: Ints) -> Ints:
    return np.maximum(1 << np.frexp((pitch - 1) // GPU_LANE_DOUBLES)[1], GPU_LEAST_LANES)


@compiled
def sort_rows(
    table: Ints, head: Floats, share: float, firsts: Ints, weights: Floats, order: Ints
) -> None:
    """Lists each matrix's weights from its place in `firsts`, falling, and their row numbers.

    Rows within `share` of their matrix's weight were left alone, and count as zero. The rotations
    nearly sort the rows, so insertion is quick.
    """
    for matrix in range(len(table)):
        first, least = firsts[matrix], max(share * head[matrix], LEAST_WEIGHT)
        for row in range(table[matrix, ROWS]):
            weight, at = head[table[matrix, WEIGHTS] + row], first + row
            weight = weight if weight > least else 0.0
            while at > first and weights[at - 1] < weight:
                weights[at], order[at] = weights[at - 1], order[at - 1]
                at -= 1
            weights[at], order[at] = weight, row

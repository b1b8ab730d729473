"""Covariance tiles on the cores."""

from typing import Any

import numpy as np

from hybridsched.apps.tomography.geometry import (
    GAIN,
    NEARNESS,
    NOISE,
    TOWARDS_X,
    TOWARDS_Y,
    Tile,
    X,
    Y,
    points_of,
)
from hybridsched.apps.tomography.turbulence import BITS, LEAST_POWER, MOST_POWER, TERMS, polynomials
from hybridsched.toolkit import jitted

_STRIP_ROWS, _STRIP_COLUMNS = 128, 512
_LEAST, _MOST = 2.0**LEAST_POWER, 2.0**MOST_POWER
_SHIFT, _FIRST = 52 - BITS, (1023 + LEAST_POWER) << BITS
_REST, _ONE = (1 << _SHIFT) - 1, 1023 << 52

_at = np.uint64  # spares the test for a negative index


def fill(context: Any, tile: Tile, out: np.ndarray) -> None:
    rows, columns = points_of(tile.rows), points_of(tile.columns)
    heights, weights = np.array(tile.layers).T.copy()
    table = polynomials().ravel()

    def side(points: Any, start: int, count: int) -> tuple[np.ndarray, ...]:
        """Each layer's x and y of the points, and each slope's first point and gain."""
        starts = points.starts[start : start + count]
        own = points.table[starts[0] : starts[-1] + 2].T
        shrinking = np.maximum(1 - np.outer(heights, own[NEARNESS]), 0)
        x, y = (
            (own[place] * shrinking + np.outer(heights, own[towards])) / tile.outer_scale
            for place, towards in ((X, TOWARDS_X), (Y, TOWARDS_Y))
        )
        return x, y, starts - starts[0], points.table[starts, GAIN]

    (height, width), is_symmetric = out.shape, tile.is_symmetric(out.shape)
    lefts = range(0, width, _STRIP_COLUMNS)
    across = {j: side(columns, tile.left + j, min(_STRIP_COLUMNS, width - j)) for j in lefts}

    def strip(i: int) -> None:
        down = side(rows, tile.top + i, min(_STRIP_ROWS, height - i))
        room = np.empty((len(down[2]), _STRIP_COLUMNS))
        for j, others in across.items():
            if is_symmetric and j > i:
                return
            _differences(*down, *others, weights, table, room)
            made = room[:, : len(others[2])]
            out[i : i + _STRIP_ROWS, j : j + _STRIP_COLUMNS] = made
            if is_symmetric and j + _STRIP_COLUMNS <= i:
                out[j : j + _STRIP_COLUMNS, i : i + _STRIP_ROWS] = made.T

    context.map(strip, range(0, height, _STRIP_ROWS)[::-1])  # the longest first
    if tile.has_noise:
        both = np.arange(max(tile.top, tile.left), min(tile.top + height, tile.left + width))
        out[both - tile.top, both - tile.left] += rows.table[rows.starts[both], NOISE]


@jitted
def _differences(
    x: Any,
    y: Any,
    starts: Any,
    gains: Any,
    other_x: Any,
    other_y: Any,
    other_starts: Any,
    other_gains: Any,
    weights: Any,
    table: Any,
    out: Any,
) -> None:
    """Sums the layers for one point against all others, and differences it with the one before."""
    count, row = other_x.shape[1], 0
    before, sums = np.empty(count), np.empty(count)
    within, places = np.empty(count), np.empty(count, np.uint64)
    for p in range(x.shape[1]):
        for q in range(count):
            sums[q] = 0
        for layer in range(len(weights)):
            here_x, here_y, weight = x[layer, p], y[layer, p], weights[layer]
            for q in range(count):
                dx, dy = other_x[layer, q] - here_x, other_y[layer, q] - here_y
                bits = np.float64(min(max(dx * dx + dy * dy, _LEAST), _MOST)).view(np.int64)
                within[q] = np.int64((bits & _REST) << BITS | _ONE).view(np.float64) - 1.5
                places[q] = ((bits >> _SHIFT) - _FIRST) * TERMS
            for q in range(count):  # apart, so that the look-ups leave that loop in vectors
                at, value = places[q], table[places[q] + _at(TERMS - 1)]
                for term in range(TERMS - 2, -1, -1):
                    value = value * within[q] + table[at + _at(term)]
                sums[q] += weight * value
        if starts[row] + 1 == p:
            for j in range(len(other_starts)):
                q = other_starts[j]
                mixed = (before[q + 1] + sums[q]) - (before[q] + sums[q + 1])
                out[row, j] = mixed * (gains[row] * other_gains[j])
            row += 1
        before, sums = sums, before

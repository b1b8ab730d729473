"""Products of links along paths, compiled for the cores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.toolkit import jitted, on_threads

_MOST_STEPS, _LEAST_SHARED_SITES = 4, 4096


def add(
    out: np.ndarray,
    index: int,
    weight: float,
    steps: Sequence[Any],
    offsets: np.ndarray,
    threads: int,
) -> None:
    fields = [step.field.reshape(-1, step.field.shape[4], 9) for step in steps]
    for field in fields:  # so that Numba compiles for one type of tuple
        field.flags.writeable = False
    padded = tuple((fields * _MOST_STEPS)[:_MOST_STEPS])
    table = np.array([(step.slot, step.sign) for step in steps])
    shape, target = np.array(out.shape[:4]), out.reshape(-1, out.shape[4], 9)

    def rows(start: int, stop: int) -> None:
        _add_rows(target, index, float(weight), padded, table, offsets, shape, start, stop)

    on_threads(rows, int(shape[:3].prod()), threads if len(target) >= _LEAST_SHARED_SITES else 1)


@jitted
def _matrix(field: Any, site: int, index: int, sign: int) -> Any:
    a, b, c = field[site, index, 0], field[site, index, 1], field[site, index, 2]
    d, e, f = field[site, index, 3], field[site, index, 4], field[site, index, 5]
    g, h, i = field[site, index, 6], field[site, index, 7], field[site, index, 8]
    if sign < 0:
        a, e, i = a.conjugate(), e.conjugate(), i.conjugate()
        b, c, f, d, g, h = (
            d.conjugate(),
            g.conjugate(),
            h.conjugate(),
            b.conjugate(),
            c.conjugate(),
            f.conjugate(),
        )
    return (a, b, c), (d, e, f), (g, h, i)


@jitted
def _row_times(row: Any, matrix: Any) -> Any:
    top, middle, bottom = matrix
    return (
        row[0] * top[0] + row[1] * middle[0] + row[2] * bottom[0],
        row[0] * top[1] + row[1] * middle[1] + row[2] * bottom[1],
        row[0] * top[2] + row[1] * middle[2] + row[2] * bottom[2],
    )


@jitted
def _add_rows(
    out: Any,
    index: int,
    weight: float,
    fields: Any,
    table: Any,
    offsets: Any,
    shape: Any,
    start: int,
    stop: int,
) -> None:
    """A row is the sites that differ only in time."""
    length = shape[3]
    products = np.empty((length, 1, 9), np.complex128)
    for row in range(start, stop):
        x, y, z = row // (shape[1] * shape[2]), row // shape[2] % shape[1], row % shape[2]
        for k in range(len(table)):
            first = (x + offsets[k, 0]) % shape[0] * shape[1] + (y + offsets[k, 1]) % shape[1]
            first = (first * shape[2] + (z + offsets[k, 2]) % shape[2]) * length
            field, later = fields[k], offsets[k, 3] % length
            for t in range(length):
                site = first + t + later - length * (t + later >= length)
                m = _matrix(field, site, table[k, 0], table[k, 1])
                if k:
                    p = _matrix(products, t, 0, 1)
                    m = _row_times(p[0], m), _row_times(p[1], m), _row_times(p[2], m)
                for i in range(3):
                    for j in range(3):
                        products[t, 0, 3 * i + j] = m[i][j]
        for t in range(length):
            for i in range(9):
                out[row * length + t, index, i] += weight * products[t, 0, i]

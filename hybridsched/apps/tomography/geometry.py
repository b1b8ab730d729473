"""Where Shack-Hartmann sensors sample the pupil.

A slope is the difference of the phase between the middles of two opposite edges of a lenslet. Those
points are listed so that each slope is from one point to the next, and neighbours share one.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

ARCSEC = math.pi / 648_000

FIELDS = 8
X, Y, TOWARDS_X, TOWARDS_Y, NEARNESS, GAIN, NOISE, SLOPE = range(FIELDS)
"""Of a point: its place in metres, its star's direction in radians and reciprocal height, and of
the slope that starts there the reciprocal length, the noise's variance and the number, or -1."""


class Sensor(NamedTuple):
    diameter: float
    obstruction: float
    lenslets: int
    x: float
    y: float
    height: float
    noise: float


class Tile(NamedTuple):
    """Part of a covariance, from the slopes `top` and `left` on."""

    rows: tuple[Sensor, ...]
    columns: tuple[Sensor, ...]
    layers: tuple[tuple[float, float], ...]
    outer_scale: float
    has_noise: bool
    top: int
    left: int

    def is_symmetric(self, shape: tuple[int, ...]) -> bool:
        return (self.rows, self.top, shape[0]) == (self.columns, self.left, shape[1])


class Points(NamedTuple):
    table: np.ndarray
    """A row of fields for each."""
    starts: np.ndarray
    """The first point of each slope."""


def lit_lenslets(sensor: Sensor) -> np.ndarray:
    """Those whose centres are in the pupil. Swapping the axes changes nothing."""
    squares = (2 * np.arange(sensor.lenslets) + 1 - sensor.lenslets) ** 2
    radii = np.add.outer(squares, squares) / sensor.lenslets**2
    return (sensor.obstruction**2 <= radii) & (radii <= 1)


def count_slopes(sensors: tuple[Sensor, ...]) -> int:
    return sum(2 * int(lit_lenslets(each).sum()) for each in sensors)


def lenslet_centres(sensor: Sensor) -> np.ndarray:
    """Slopes along x go row by row, and then those along y column by column."""
    places = (np.argwhere(lit_lenslets(sensor)) + 0.5) / sensor.lenslets - 0.5
    return sensor.diameter * np.concatenate([places[:, ::-1], places])


@functools.lru_cache(maxsize=16)
def points_of(sensors: tuple[Sensor, ...]) -> Points:
    table = np.concatenate([*map(_sensor_points, sensors)])
    starts = np.flatnonzero(table[:, GAIN])
    table[:, SLOPE] = -1
    table[starts, SLOPE] = np.arange(len(starts))
    return Points(table, starts)


def _sensor_points(sensor: Sensor) -> np.ndarray:
    begins = np.pad(lit_lenslets(sensor), ((0, 0), (0, 1)))
    lines, edges = np.nonzero(begins | np.roll(begins, 1, 1))
    pitch = sensor.diameter / sensor.lenslets
    table = np.zeros((2, len(lines), FIELDS))
    table[0, :, X] = table[1, :, Y] = (edges - sensor.lenslets / 2) * pitch
    table[0, :, Y] = table[1, :, X] = (lines + 0.5 - sensor.lenslets / 2) * pitch
    table[..., TOWARDS_X], table[..., TOWARDS_Y] = sensor.x * ARCSEC, sensor.y * ARCSEC
    table[..., NEARNESS], table[..., NOISE] = 1 / sensor.height, sensor.noise**2
    table[..., GAIN] = begins[lines, edges] / pitch
    return table.reshape(-1, FIELDS)

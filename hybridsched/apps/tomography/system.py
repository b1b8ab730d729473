"""A telescope, its guide stars and targets, and the turbulence above it."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hybridsched.apps.tomography.geometry import Sensor, count_slopes, lenslet_centres, lit_lenslets
from hybridsched.checks import real
from hybridsched.errors import InputError

MOST_LENSLETS, MOST_LAYERS, MOST_STARS, MOST_TARGETS = 256, 100, 64, 1024
MOST_MEASUREMENTS, WIDEST_ARCSEC = 500_000, 3600
RING_STARS, RING_ARCSEC = 4, 20.0


@dataclass(frozen=True)
class Layer:
    """A thin sheet of turbulence, so many metres above the telescope. Weights are relative."""

    height: float
    weight: float

    def __post_init__(self) -> None:
        _set_number(self, "height", 0, 1e5, "metres")
        _set_number(self, "weight", 0, 1e12)


@dataclass(frozen=True)
class GuideStar:
    """Its direction, and the standard deviation of a slope's noise, are in arcseconds.

    A laser's has a finite height in metres. Its sensor has the system's lenslets unless told.
    """

    x: float
    y: float
    height: float = math.inf
    noise: float = 0.02
    lenslets: int | None = None

    def __post_init__(self) -> None:
        _set_number(self, "x", -WIDEST_ARCSEC, WIDEST_ARCSEC, "arcseconds")
        _set_number(self, "y", -WIDEST_ARCSEC, WIDEST_ARCSEC, "arcseconds")
        _set_number(self, "height", 1e3, math.inf, "metres")
        _set_number(self, "noise", 0, 1e3, "arcseconds")
        if self.lenslets is not None:
            _set_lenslets(self, "lenslets")


def ring(count: int, radius: float, **keywords: Any) -> tuple[GuideStar, ...]:
    angles = [2 * math.pi * i / count for i in range(count)]
    return tuple(GuideStar(radius * math.cos(x), radius * math.sin(x), **keywords) for x in angles)


# Made up, with the usual shape: most of it near the ground, and a peak at the jet stream.
_HEIGHTS = 0, 300, 900, 1800, 3000, 4500, 7000, 10000, 12500, 16000
_WEIGHTS = 45, 13, 8, 6, 5, 4, 4, 7, 5, 3


@dataclass(frozen=True)
class System:
    """Lengths are in metres, `r0` is at 500 nm, and a target is a pair of arcseconds.

    `lenslets` lie across the pupil, of whose diameter `obstruction` is the dark share. The slopes
    of a target are those of a noiseless sensor with `target_lenslets`, by default as many.
    """

    diameter: float = 8.0
    obstruction: float = 0.15
    lenslets: int = 12
    target_lenslets: int | None = None
    r0: float = 0.15
    outer_scale: float = 25.0
    layers: Sequence[Layer] = field(default_factory=lambda: [*map(Layer, _HEIGHTS, _WEIGHTS)])
    stars: Sequence[GuideStar] = field(default_factory=lambda: ring(RING_STARS, RING_ARCSEC))
    targets: Sequence[tuple[float, float]] = ((0.0, 0.0),)

    def __post_init__(self) -> None:
        _set_number(self, "diameter", 0.1, 200, "metres")
        _set_number(self, "obstruction", 0, 0.9)
        _set_number(self, "r0", 1e-3, 100, "metres")
        _set_number(self, "outer_scale", 0.1, 1e4, "metres")
        _set_lenslets(self, "lenslets")
        if self.target_lenslets is not None:
            _set_lenslets(self, "target_lenslets")
        _set_items(self, "layers", MOST_LAYERS, _instance_of(Layer))
        _set_items(self, "stars", MOST_STARS, _instance_of(GuideStar))
        _set_items(self, "targets", MOST_TARGETS, _direction)
        if not sum(layer.weight for layer in self.layers):
            raise InputError("the weights of the layers are all 0")
        for sensor in (*guide_sensors(self), target_sensor(self, (0, 0))):
            if not lit_lenslets(sensor).any():
                raise InputError(
                    f"an obstruction of {self.obstruction:g} leaves none of "
                    f"{sensor.lenslets} × {sensor.lenslets} lenslets lit"
                )
        if (count := count_slopes(guide_sensors(self))) > MOST_MEASUREMENTS:
            raise InputError(
                f"the stars' sensors measure {count:,} slopes, but may measure "
                f"{MOST_MEASUREMENTS:,}; use fewer stars or lenslets"
            )

    def centres(self, star: int | None = None) -> np.ndarray:
        """The `(x, y)` of each slope's lenslet for a star's sensor, or for a target's.

        The first half of the slopes is along x, and the second along y.
        """
        if star is not None and star not in range(-len(self.stars), len(self.stars)):
            raise InputError(f"there is no star {star!r:.80} among {len(self.stars)}")
        sensor = target_sensor(self, (0, 0)) if star is None else guide_sensors(self)[int(star)]
        return lenslet_centres(sensor)


def guide_sensors(system: System) -> tuple[Sensor, ...]:
    pupil = system.diameter, system.obstruction
    return tuple(
        Sensor(*pupil, star.lenslets or system.lenslets, star.x, star.y, star.height, star.noise)
        for star in system.stars
    )


def target_sensor(system: System, direction: tuple[float, float]) -> Sensor:
    lenslets = system.target_lenslets or system.lenslets
    return Sensor(system.diameter, system.obstruction, lenslets, *direction, math.inf, 0.0)


def _set_number(
    owner: object, name: str, least: float, most: float, unit: str = "a number"
) -> None:
    object.__setattr__(owner, name, real(getattr(owner, name), name, least, most, unit))


def _set_lenslets(owner: object, name: str) -> None:
    value = real(getattr(owner, name), name, 2, MOST_LENSLETS, "a whole number")
    if not value.is_integer():
        raise InputError(f"{name} must be a whole number, not {value:g}")
    object.__setattr__(owner, name, int(value))


def _set_items(owner: object, name: str, most: int, check: Callable[[Any, str], Any]) -> None:
    items = getattr(owner, name)
    if not isinstance(items, list | tuple) and not getattr(items, "ndim", 0):
        raise InputError(f"{name} must be a list, not {reprlib.repr(items)}")
    if not 1 <= len(items) <= most:
        raise InputError(f"there must be 1 to {most:,} {name}, not {len(items):,}")
    object.__setattr__(owner, name, tuple(check(x, f"{name}[{i}]") for i, x in enumerate(items)))


def _instance_of(kind: type) -> Callable[[Any, str], Any]:
    def check(item: Any, name: str) -> Any:
        if not isinstance(item, kind):
            raise InputError(f"{name} must be a {kind.__name__}, not {reprlib.repr(item)}")
        return item

    return check


def _direction(pair: Any, name: str) -> tuple[float, ...]:
    if not (isinstance(pair, list | tuple) or getattr(pair, "ndim", 0) == 1) or len(pair) != 2:
        raise InputError(f"{name} must be a pair (x, y), not {reprlib.repr(pair)}")
    return tuple(real(x, name, -WIDEST_ARCSEC, WIDEST_ARCSEC, "arcseconds") for x in pair)

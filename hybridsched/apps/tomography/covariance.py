"""The covariances of slopes, as rules from which any tile can be made on any device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import hybridsched as hs
from hybridsched.apps.tomography import turbulence
from hybridsched.apps.tomography.geometry import Sensor, Tile, count_slopes
from hybridsched.apps.tomography.system import System, guide_sensors, target_sensor
from hybridsched.errors import InputError

# For each layer, as the arithmetic that takes as long as the look-ups do.
_LAYER_FLOPS = {"cpu": 30, "gpu": 80}


@dataclass(frozen=True)
class Covariance(hs.Filler):
    """Between the slopes of two rows of sensors, in arcseconds²."""

    shape: tuple[int, int]
    rows: tuple[Sensor, ...]
    columns: tuple[Sensor, ...]
    layers: tuple[tuple[float, float], ...]
    """Each one's height, and its share of the variance."""
    outer_scale: float
    has_noise: bool
    name: str

    def flops(self, kind: str) -> float:
        return _LAYER_FLOPS[kind] * len(self.layers)

    def on_cpu(self, context: Any, region: tuple[slice, ...], out: Any) -> None:
        from hybridsched.apps.tomography import cpu

        if out.size:
            cpu.fill(context, self._tile(region), out)

    def on_gpu(self, context: Any, region: tuple[slice, ...], out: Any) -> None:
        from hybridsched.apps.tomography import gpu

        if out.size:
            gpu.fill(self._tile(region), out)

    def _tile(self, region: tuple[slice, ...]) -> Tile:
        top, left = (part.indices(extent)[0] for part, extent in zip(region, self.shape))
        return Tile(
            self.rows, self.columns, self.layers, self.outer_scale, self.has_noise, top, left
        )


class Covariances(NamedTuple):
    measured: hs.Filler
    """Cmm, with the noise."""
    crossed: tuple[hs.Filler, ...]
    """Cmt for each target: a row for each measurement."""
    target: hs.Filler
    """Ctt, which is the same for all."""


def covariances(system: System) -> Covariances:
    """Fillers for `hybridsched.lazy`."""
    if not isinstance(system, System):
        raise InputError(f"system must be a System, not {type(system).__name__}")
    stars, on_axis = guide_sensors(system), (target_sensor(system, (0.0, 0.0)),)
    m, t = count_slopes(stars), count_slopes(on_axis)
    scale = turbulence.variance(system.r0, system.outer_scale)
    total = sum(layer.weight for layer in system.layers)
    layers = tuple((x.height, x.weight / total * scale) for x in system.layers if x.weight)
    air = layers, system.outer_scale
    crossed = [
        Covariance((m, t), stars, (target_sensor(system, each),), *air, False, "Cmt")
        for each in system.targets
    ]
    measured = Covariance((m, m), stars, stars, *air, True, "Cmm")
    target = Covariance((t, t), on_axis, on_axis, *air, False, "Ctt")
    return Covariances(measured, tuple(crossed), target)

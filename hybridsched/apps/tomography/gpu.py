"""Covariance tiles on a GPU."""

import functools
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from hybridsched.apps.tomography import turbulence
from hybridsched.apps.tomography.geometry import Sensor, Tile, points_of

_SIDE, _THREADS = 64, 256


def fill(tile: Tile, out: Any) -> None:
    device = cupy.cuda.runtime.getDevice()
    kernel, table = _kernel(device)
    rows, height = _side(tile.rows, tile.top, out.shape[0], device)
    columns, width = _side(tile.columns, tile.left, out.shape[1], device)
    arguments = (
        *(rows, columns, np.int32(height), np.int32(width)),
        *(_layers(tile.layers, device), np.int32(len(tile.layers)), np.float64(tile.outer_scale)),
        *(table, np.int32(tile.has_noise), np.int32(tile.is_symmetric(out.shape)), out),
        *(np.int64(stride // out.itemsize) for stride in out.strides),
    )
    kernel((-(-width // (_SIDE - 1)), -(-height // (_SIDE - 1))), (_THREADS,), arguments)


def _side(sensors: tuple[Sensor, ...], start: int, count: int, device: int) -> tuple[Any, int]:
    """The points from the first slope's on, and how many there are before the last."""
    starts = points_of(sensors).starts
    first, last = int(starts[start]), int(starts[start + count - 1])
    return _points(sensors, device)[first:], last + 1 - first


@functools.lru_cache(maxsize=64)
def _points(sensors: tuple[Sensor, ...], device: int) -> Any:
    return _uploaded(points_of(sensors).table)


@functools.lru_cache(maxsize=64)
def _layers(layers: tuple[tuple[float, float], ...], device: int) -> Any:
    return _uploaded(np.array(layers))


@functools.cache
def _kernel(device: int) -> tuple[Any, Any]:
    """With its table. CuPy keeps the binary on disk."""
    names = "BITS", "TERMS", "LEAST_POWER", "MOST_POWER"
    macros = {"SIDE": _SIDE, **{name: getattr(turbulence, name) for name in names}}
    text = "".join(f"#define {name} ({value})\n" for name, value in macros.items())
    text += files(__package__).joinpath("covariance.cu").read_text(encoding="utf-8")
    kernel = cupy.RawKernel(text, "covariance", options=("--std=c++17",))
    pairs = turbulence.polynomials().reshape(-1, turbulence.TERMS // 2, 2)
    return kernel, _uploaded(pairs.swapaxes(0, 1).copy())


def _uploaded(host: np.ndarray) -> Any:
    """Outside CuPy's pool, where a lasting table would keep a large block from being freed."""
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(host.nbytes), 0)
    array = cupy.ndarray(host.shape, host.dtype, memory)
    array.set(host, cupy.cuda.get_current_stream())
    cupy.cuda.get_current_stream().synchronize()
    return array

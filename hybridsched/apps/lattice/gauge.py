"""Gauge fields, which are arrays of the shape (x, y, z, t, direction, row, column)."""

import math
from typing import Any

import numpy as np

from hybridsched.apps.lattice import paths
from hybridsched.apps.lattice.checks import as_complex, as_four, written
from hybridsched.checks import real, whole
from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.toolkit import free_host_bytes

_LINKS = (4, 3, 3)


def unit(shape: Any) -> np.ndarray:
    """The free field: every link is the identity."""
    gauge = _empty(shape)
    gauge[...] = np.eye(3)
    return gauge


def random(shape: Any, *, seed: int | None = None) -> np.ndarray:
    """Independent links from the Haar measure of SU(3)."""
    gauge, rng = _empty(shape), _generator(seed)
    for part in gauge:
        _orthonormalise(_normal(rng, part.shape), part)
    return gauge


def weak(shape: Any, *, strength: float = 0.1, seed: int | None = None) -> np.ndarray:
    """Independent links near the identity, whose elements differ from it by about `strength`."""
    strength = real(strength, "strength", 0, 1)
    gauge, rng = _empty(shape), _generator(seed)
    for part in gauge:
        noise = _normal(rng, part.shape)
        _orthonormalise(np.eye(3) + strength / 2 * (noise - paths.adjoint(noise)), part)
    return gauge


def as_gauge(value: Any) -> np.ndarray:
    gauge = as_complex(value, "the gauge field")
    if gauge.shape[4:] != _LINKS or not gauge.size:
        raise InputError(f"a gauge field has the shape (x, y, z, t, 4, 3, 3), not {gauge.shape}")
    return gauge


def check_room(shape: Any) -> None:
    needed, free = math.prod((*shape, *_LINKS)) * 16, free_host_bytes()
    if needed > free:
        raise MemoryLimitError(
            f"a gauge field of {written(shape):.80} needs {needed:,} bytes, but {free:,} are free"
        )


def third_row(first: Any, second: Any) -> Any:
    """Of an SU(3) matrix with these two rows; columns are related in the same way."""
    ahead, behind = [1, 2, 0], [2, 0, 1]
    return (
        first[..., ahead] * second[..., behind] - first[..., behind] * second[..., ahead]
    ).conj()


def _empty(shape: Any) -> np.ndarray:
    shape = as_four(shape, "the lattice's shape")
    check_room(shape)
    return np.empty((*shape, *_LINKS), np.complex128)


def _generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else whole(seed, "seed", 0))


def _normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.standard_normal((*shape, 2)).view(np.complex128)[..., 0]


def _orthonormalise(matrices: np.ndarray, out: np.ndarray) -> None:
    first, second = matrices[..., 0, :], matrices[..., 1, :]
    first = first / np.sqrt(np.vecdot(first, first).real)[..., None]
    for _ in range(2):  # once would lose digits where the rows are nearly parallel
        second = second - np.vecdot(first, second)[..., None] * first
    second = second / np.sqrt(np.vecdot(second, second).real)[..., None]
    out[..., 0, :], out[..., 1, :], out[..., 2, :] = first, second, third_row(first, second)

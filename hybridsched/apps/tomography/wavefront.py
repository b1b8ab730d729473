"""The error of the wavefront that is fitted to a sensor's slopes."""

import functools

import numpy as np

from hybridsched.apps.tomography.geometry import ARCSEC, Sensor, lit_lenslets


def error_nm(sensor: Sensor, covariance: np.ndarray) -> float:
    """The root mean square over the lit lenslets, without piston, for slopes of this covariance.

    It is NaN if the lenslets are not all joined, since slopes then fix no wavefront.
    """
    return float(np.sqrt(max(np.vdot(_weights(sensor), covariance), 0.0)))


@functools.lru_cache(maxsize=1)
def _weights(sensor: Sensor) -> np.ndarray:
    """A least-squares fit, in which neighbours differ by their mean slope times their distance."""
    from scipy import linalg, sparse

    lit = lit_lenslets(sensor)
    count, numbers = int(lit.sum()), np.cumsum(lit).reshape(lit.shape) - 1
    has_next = lit[:, :-1] & lit[:, 1:]
    links = 2 * int(has_next.sum())

    def pairs(along_x: np.ndarray, along_y: np.ndarray, width: int) -> list[sparse.csr_array]:
        ends = (
            np.concatenate([along_x[:, part][has_next], along_y[:, part][has_next]])
            for part in (slice(None, -1), slice(1, None))
        )
        rows = np.arange(links)
        return [sparse.csr_array((np.ones(links), (rows, x)), (links, width)) for x in ends]

    first, second = pairs(numbers, numbers.T, count)
    steps, sums = second - first, sum(pairs(numbers, numbers + count, 2 * count))
    laplacian = steps.T @ steps
    if count < 2 or sparse.csgraph.connected_components(laplacian)[0] > 1:
        return np.full((2 * count, 2 * count), np.nan)
    normal = laplacian.toarray() + 1  # which holds the piston at 0
    fit = linalg.cho_solve(linalg.cho_factor(normal), (steps.T @ sums).toarray())
    nm_per_arcsec = sensor.diameter / sensor.lenslets / 2 * ARCSEC * 1e9
    return fit.T @ fit * (nm_per_arcsec**2 / count)

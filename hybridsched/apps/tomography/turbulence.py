"""The von Kármán structure function, as polynomials that a kernel finds by a number's bits.

The argument is the squared distance in outer scales. Its exponent and first `BITS` bits pick an
interval, so intervals shrink towards the cusp at 0 and the relative error is that of rounding.
"""

import functools
import math

import numpy as np

from hybridsched.apps.tomography.geometry import ARCSEC

BITS, TERMS = 3, 8
LEAST_POWER, MOST_POWER = -96, 6
"""Of 2. Below and above these the function is flat, to rounding."""

_WAVELENGTH = 500e-9
_ORDER, _SERIES_TERMS = 5 / 6, 16
_VARIANCE = (math.gamma(11 / 6) * math.gamma(5 / 6) * (24 / 5 * math.gamma(6 / 5)) ** (5 / 6)) / (
    2 * math.pi ** (8 / 3)
)


def variance(r0: float, outer_scale: float) -> float:
    """Of the optical path, in (metres times arcseconds)²."""
    return _VARIANCE * (outer_scale / r0) ** (5 / 3) * (_WAVELENGTH / (2 * math.pi * ARCSEC)) ** 2


@functools.cache
def polynomials() -> np.ndarray:
    """A row for each interval, from the constant up, in the place within it from -1/2 to 1/2."""
    nodes = np.cos(np.pi * (np.arange(TERMS) + 0.5) / TERMS) / 2
    octave = 1 + (np.arange(2**BITS)[:, None] + 0.5 + nodes) / 2**BITS
    powers = 2.0 ** np.arange(LEAST_POWER, MOST_POWER + 1)
    values = _decorrelation(np.multiply.outer(powers, octave).reshape(-1, TERMS))
    return np.linalg.solve(np.vander(nodes, increasing=True), values.T).T.copy()


def _decorrelation(squares: np.ndarray) -> np.ndarray:
    """One minus the phase's correlation. Near 0 a series spares subtracting Bessel's K from 1."""
    from scipy.special import kv

    q = np.pi**2 * squares
    far = 1 - 2 / math.gamma(_ORDER) * q ** (_ORDER / 2) * kv(_ORDER, 2 * np.sqrt(q))
    rising, falling = (
        np.array([1 / (math.factorial(k) * math.gamma(k + 1 + x)) for k in range(_SERIES_TERMS)])
        for x in (_ORDER, -_ORDER)
    )
    near = q**_ORDER * np.polyval(rising[::-1], q) - q * np.polyval(falling[:0:-1], q)
    return np.where(q < 0.5, math.gamma(1 - _ORDER) * near, far)

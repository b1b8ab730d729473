"""Slope covariances written out plainly: from Bessel's K, and from the spectrum itself."""

import itertools
import math

import numpy as np
from scipy import special

RADIANS = np.radians(1 / 3600)
TO_ARCSEC = 500e-9 / (2 * np.pi) / RADIANS
SPECTRUM = math.gamma(11 / 6) ** 2 / (2 * np.pi ** (11 / 3)) * (4.8 * math.gamma(1.2)) ** (5 / 6)


def slopes(system, lenslets, x, y, height=np.inf):
    """For each: its start and end in the pupil, its direction, and its star's height."""
    d = system.diameter / lenslets
    places = [(i + 0.5) * d - system.diameter / 2 for i in range(lenslets)]
    lit = [
        (along, across)
        for across, along in itertools.product(places, places)
        if system.obstruction <= 2 * math.hypot(along, across) / system.diameter <= 1
    ]
    rows = [(u - d / 2, v, u + d / 2, v) for u, v in lit]
    rows += [(v, u - d / 2, v, u + d / 2) for u, v in lit]
    return np.array([(*row, x * RADIANS, y * RADIANS, height, d) for row in rows])


def measured(system):
    """The slopes of all stars, and each one's noise variance."""
    parts = [
        slopes(system, s.lenslets or system.lenslets, s.x, s.y, s.height) for s in system.stars
    ]
    noise = [np.full(len(part), star.noise**2) for part, star in zip(parts, system.stars)]
    return np.concatenate(parts), np.concatenate(noise)


def targeted(system, number):
    return slopes(system, system.target_lenslets or system.lenslets, *system.targets[number])


def covariance(system, first, second, structure):
    def pierced(rows, end, height):
        cone = np.clip(1 - height / rows[:, 6:7], 0, None)
        return rows[:, 2 * end : 2 * end + 2] * cone + height * rows[:, 4:6]

    total = 0
    for layer, i, j in itertools.product(system.layers, (0, 1), (0, 1)):
        gaps = pierced(first, i, layer.height)[:, None] - pierced(second, j, layer.height)
        share = layer.weight / sum(each.weight for each in system.layers)
        total -= (-1) ** (i + j) * share / 2 * structure(system, np.linalg.norm(gaps, axis=-1))
    return total * TO_ARCSEC**2 / np.outer(first[:, 7], second[:, 7])


def from_bessel(system, r):
    x = 2 * np.pi * np.maximum(r, 1e-30) / system.outer_scale
    variance = 6 * np.pi / 5 * SPECTRUM * (system.outer_scale / system.r0) ** (5 / 3)
    return (
        2 * variance * (1 - 2 ** (1 / 6) / math.gamma(5 / 6) * x ** (5 / 6) * special.kv(5 / 6, x))
    )


def from_spectrum(system, r):
    """4π ∫ f Φ(f) (1 - J₀(2π f r)) df, by Gauss's rule in u = f r, and its smooth tail exactly."""
    nodes, weights = np.polynomial.legendre.leggauss(12)
    edges = np.concatenate([[0], np.geomspace(1e-6, 0.5, 40), np.arange(1, 400.5, 0.5)])
    halves = np.diff(edges)[:, None] / 2
    u, du = (edges[:-1, None] + halves * (1 + nodes)).ravel(), (halves * weights).ravel()
    knee = (r / system.outer_scale)[..., None] ** 2
    body = (u * (u**2 + knee) ** (-11 / 6)) @ (du * (1 - special.j0(2 * np.pi * u)))
    tail = 0.6 * (edges[-1] ** 2 + knee[..., 0]) ** (-5 / 6)
    return 4 * np.pi * SPECTRUM * (r / system.r0) ** (5 / 3) * (body + tail)

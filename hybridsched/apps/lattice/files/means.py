"""The plaquette and the link trace that files state, with temporary arrays of a few slices only."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridsched.apps.lattice.files.layout import completed, spans
from hybridsched.apps.lattice.gauge import as_gauge


@dataclass(frozen=True)
class Means:
    """Of Re tr / 3."""

    plaquette: float
    link_trace: float
    norm: float  # of U·U†, so 1 for unitary links


def plaquette(gauge: Any) -> float:
    """The mean of Re tr / 3 over all squares of links, which is 1 for the free field."""
    return measure(as_gauge(gauge)).plaquette


def measure(gauge: np.ndarray, rows: int = 3) -> Means:
    """With two `rows`, of the field that a reader rebuilds from them."""
    squares = traces = norms = 0.0
    for span in spans(gauge.shape, 0):
        slab = gauge[np.arange(span.start, span.stop + 1) % len(gauge)]  # with the next slice
        slab = completed(slab[..., :2, :]) if rows == 2 else slab
        # With the sites last, a product of links is a few long loops rather than many short ones.
        links = np.ascontiguousarray(slab.transpose(4, 5, 6, 0, 1, 2, 3))
        here = links[:, :, :, :-1]
        traces += float(np.trace(here.real, axis1=1, axis2=2).sum())
        norms += _overlap(slab[:-1], slab[:-1])
        for mu, nu in itertools.combinations(range(4), 2):
            one = _product(here[mu], _ahead(links[nu], mu))
            other = _product(here[nu], _ahead(links[mu], nu))
            squares += _overlap(one, other)
    sites = math.prod(gauge.shape[:4])
    return Means(squares / (18 * sites), traces / (12 * sites), norms / (12 * sites))


def _ahead(links: np.ndarray, axis: int) -> np.ndarray:
    return links[:, :, 1:] if axis == 0 else np.roll(links[:, :, :-1], -1, 2 + axis)


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    out = np.zeros(left.shape, np.complex128)
    for row, inner in itertools.product(range(3), repeat=2):
        out[row] += left[row, inner] * right[inner]
    return out


def _overlap(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.einsum("i,i", left.ravel().view(np.float64), right.ravel().view(np.float64)))

"""What a kind of device does for a member.

A field is a flat complex array, in tiles of sites, within which each component's values lie
together. A Wilson site's components are ordered by chirality, colour and spin.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from hybridsched.apps.lattice.formulas import Formula

PLAIN, CLOVER_ON_X, CLOVER_ON_ALL = range(3)


class Sweep(NamedTuple):
    """out = a x + b (the hops of source), with the clover blocks where `mode` puts them."""

    out: Any
    source: Any
    b: float
    x: Any = None
    a: float = 0.0
    sign: float = 1.0
    """Of the γ matrices: -1 gives the Wilson hops' adjoint."""
    mode: int = PLAIN
    clover: Any = None


class Hops(Protocol):
    """Onto one parity, in one precision."""

    link_bytes: int
    """Of one site."""

    def pack(self, sweep: Sweep, packing: Any, ghosts: Any) -> None: ...

    def sweep(self, sweep: Sweep, ghosts: Any, start: int, stop: int) -> None:
        """Over whole tiles. `ghosts` is None if these sites read none."""


class Kernels(Protocol):
    tile: int

    def hops(self, table: np.ndarray, links: Sequence[Any], dtype: np.dtype[Any]) -> Hops:
        """With the links of each reach, by site, face, column and row."""

    def evaluate(
        self, formula: Formula, fields: Sequence[Any], coefficients: Sequence[float]
    ) -> np.ndarray:
        """Coefficients and the products' sums are real and imaginary parts in turn."""

    def wait(self) -> None: ...


def tiled(values: Any, tile: int, dtype: Any) -> Any:
    """A new flat array from one whose first axis is the sites."""
    swapped = values.reshape(len(values) // tile, tile, -1).swapaxes(1, 2)
    return swapped.astype(dtype, order="C").reshape(-1)

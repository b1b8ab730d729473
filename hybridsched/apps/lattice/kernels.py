"""What a kind of device does for a member.

A field is a flat complex array, in tiles of sites, within which each component's values lie
together. A Wilson site's components are ordered by chirality, colour and spin.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from hybridsched.apps.lattice.formulas import Formula
from hybridsched.apps.lattice.later import Number

PLAIN, CLOVER_ON_X, CLOVER_ON_ALL = range(3)

PRECISIONS = "half", "single", "double"
SINGLE: np.dtype[Any] = np.dtype(np.complex64)
DOUBLE: np.dtype[Any] = np.dtype(np.complex128)
PACKED, UNPACKED = np.dtype(np.uint32), np.dtype(np.uint64)
"""The fields that hop by 16-bit links, which only kernels read: in 16 bits too, or in single."""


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
    against: Any = None
    """Asks for the products against.out and out.out."""


class Hops(Protocol):
    """Onto one parity, in one precision."""

    link_bytes: int
    """Of one site."""

    def pack(self, sweep: Sweep, packing: Any, ghosts: Any) -> None: ...

    def sweep(self, sweep: Sweep, ghosts: Any, start: int, stop: int) -> list[Number]:
        """Over whole tiles. `ghosts` is None if these sites read none.

        It gives the products that are asked for, or none if they would cost a pass anyway.
        """


class Kernels(Protocol):
    tile: int

    def half(self, components: int) -> np.dtype[Any]:
        """Of the fields in the lowest precision, if a site has so many."""

    def ghost_size(self, components: int, dtype: np.dtype[Any]) -> int:
        """The elements that hold so many."""

    def packing(self, entries: np.ndarray) -> Any:
        """A halo's, as `Hops.pack` takes it."""

    def hops(
        self, table: np.ndarray, links: Sequence[Any], dtypes: Sequence[np.dtype[Any]]
    ) -> Sequence[Hops]:
        """With the links of each reach, by site, face, column and row."""

    def evaluate(
        self, formula: Formula, fields: Sequence[Any], coefficients: Sequence[Number]
    ) -> list[Number]:
        """Gives its products."""

    def wait(self) -> None: ...


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "u"


def tiled(values: Any, tile: int, dtype: Any, together: int = 1) -> Any:
    """A new flat array from one whose first axis is the sites. So many components stay together."""
    swapped = values.reshape(len(values) // tile, tile, -1, together).swapaxes(1, 2)
    return swapped.astype(dtype, order="C").reshape(-1)

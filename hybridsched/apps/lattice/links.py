"""The matrix of each hop of a member's sites, from its box of the gauge field."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.apps.lattice.fermions import Fermion, Staggered
from hybridsched.apps.lattice.geometry import FACES, Cut
from hybridsched.apps.lattice.halo import Sites


class Picker:
    """Takes the values at a member's sites from fields on its box with margins."""

    def __init__(self, xp: Any, cut: Cut, rank: int, depth: int, room: int) -> None:
        self._xp, self._cut, self._room = xp, cut, room
        margins = np.array(cut.margins(depth))
        self._corner, self._shape = cut.origin(rank) - margins, tuple(cut.box + 2 * margins)

    def at(self, field: Any, sites: Sites) -> Any:
        """Padded with zeros."""
        out = self._xp.zeros((self._room, *field.shape[4:]), field.dtype)
        by_site = field.reshape(-1, *field.shape[4:])
        out[: len(sites.places)] = by_site.take(self._places(sites, 0, 0), 0)
        return out

    def hops(
        self, links: Any, sites: Sites, reach: int, fermion: Fermion, antiperiodic: Sequence[bool]
    ) -> Any:
        """By site, face, column and row, with every sign and adjoint that the hop has.

        So each link is stored twice. A sweep reads as much either way, and now in one stream.
        """
        xp, count = self._xp, len(sites.places)
        out = xp.zeros((self._room, len(FACES), 3, 3), np.complex128)
        for face, (axis, sign) in enumerate(FACES):
            wraps = (sites.coordinates[axis] + sign * reach) // self._cut.shape[axis]
            flips = wraps * antiperiodic[axis]
            if isinstance(fermion, Staggered):
                flips = flips + sites.coordinates[:axis].sum(0) + (sign < 0)
            places = self._places(sites, axis, min(sign, 0) * reach)
            matrices = links.reshape(-1, 3, 3).take(4 * places + axis, 0)
            matrices *= xp.asarray(1.0 - 2.0 * (flips % 2))[:, None, None]
            out[:count, face] = matrices.swapaxes(1, 2) if sign > 0 else matrices.conj()
        return out

    def _places(self, sites: Sites, axis: int, distance: int) -> Any:
        local = sites.coordinates - self._corner[:, None]
        local[axis] += distance
        return self._xp.asarray(np.ravel_multi_index(tuple(local), self._shape, "wrap"))

"""How a lattice is cut into domains, and which member holds which."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from hybridsched.apps.lattice.checks import Four

EVEN, ODD = 0, 1
TILE = 32
"""Lists of sites are padded to a multiple of this, which is a warp."""

FACES = tuple((axis, sign) for axis in range(4) for sign in (1, -1))
"""The directions of hops, in the order of tables and links."""


@dataclass(frozen=True)
class Cut:
    """Each member holds a box of whole domains. All counts are along the four axes."""

    shape: Four
    grid: Four
    members: Four

    @functools.cached_property
    def box(self) -> Four:
        return tuple(n // count for n, count in zip(self.shape, self.members))

    @functools.cached_property
    def domain(self) -> Four:
        return tuple(n // count for n, count in zip(self.shape, self.grid))

    @property
    def size(self) -> int:
        return math.prod(self.members)

    def origin(self, rank: int) -> Four:
        return tuple(int(i) * n for i, n in zip(np.unravel_index(rank, self.members), self.box))

    def slices(self, rank: int) -> tuple[slice, ...]:
        return tuple(slice(start, start + n) for start, n in zip(self.origin(rank), self.box))

    def margins(self, depth: int) -> Four:
        """An axis that one member has whole needs none, since its box is periodic itself."""
        return tuple(depth * (count > 1) for count in self.members)

    def with_margins(self, field: np.ndarray, rank: int, depth: int) -> np.ndarray:
        if self.size == 1:
            return field
        sides = zip(self.origin(rank), self.box, self.margins(depth), self.shape)
        return field[np.ix_(*(np.arange(x - m, x + n + m) % whole for x, n, m, whole in sides))]


def padded(count: int) -> int:
    return -(-count // TILE) * TILE

"""How large the tiles of a matrix are: to fit the budget, and to give each device its share."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybridsched.cost.profile import Device
from hybridsched.cost.solvers import Name
from hybridsched.errors import InputError
from hybridsched.linalg.dense.needs import scratch_bytes
from hybridsched.model.dtypes import DType
from hybridsched.planning.formulas.site import NoTilesFit

# A graph of this many tiles a side takes a few seconds to plan.
_MOST_TILES = {"cholesky": 64, "lu": 256, None: 64}
# Two tasks are in flight. Each has its own tile and two that take turns to arrive, or four if the
# cache has neither operand of a product.
_TILES_IN_FLIGHT = 8
_SHARED_SIDE = {"cpu": 512, "gpu": 2048}  # smaller products fall short of a device's rate
_LARGEST_SIDE = 8192  # larger ones gain nothing, and their diagonal tiles keep others waiting
_TILES_PER_DEVICE, _GRAIN = 4, 128
_MOST_FOR_SHARING = 24  # more would take longer to plan than they save


def strongest(devices: Sequence[Device]) -> list[Device]:
    return [each for each in devices if each.kind == "gpu"] or [*devices]


@dataclass(frozen=True)
class Tiling:
    """LU's tiles are whole columns of this width, since a pivot may lie in any row."""

    factorisation: Name | None
    n: int
    dtype: DType
    team: Sequence[Device]

    @property
    def is_possible(self) -> bool:
        return self._fitting * _MOST_TILES[self.factorisation] >= self.n

    def checked(self, given: int | None, inherited: int | None = None) -> int:
        """The given side, else that of the matrix's own tiles if it fits, else the best."""
        n, most = self.n, _MOST_TILES[self.factorisation]
        if given and given * most < n:
            raise InputError(
                f"tiles of side {given} would cut a matrix of side {n:,} more than {most} times; "
                f"tile must be at least {-(-n // most)}"
            )
        if given:
            return min(given, n)
        if not self.is_possible:
            raise NoTilesFit(
                f"a matrix of side {n:,} is cut at most {most} times, and such tiles do not fit; "
                f"raise memory_limit to at least {self._least_budget_bytes()}"
            )
        if inherited and n <= inherited * most and inherited <= self._fitting:
            return inherited
        count = min(_TILES_PER_DEVICE * len(self.team), _MOST_FOR_SHARING)
        shared = max(-(-n // count), _SHARED_SIDE[self.team[0].kind])
        largest = min(self._fitting, max(min(shared, _LARGEST_SIDE), -(-n // most)))
        even = -(-n // -(-n // largest))
        rounded = even + -even % _GRAIN
        return min(rounded, n) if rounded <= min(self._fitting, 1.1 * even) else even

    def strip(self, side: int, columns: int, is_given: bool) -> int:
        """The width of `b`'s tiles. They may take the room that a small matrix leaves."""
        if is_given:
            return max(side, -(-columns // _MOST_TILES[None]))
        shared = -(-columns // (_TILES_PER_DEVICE * len(self.team)))
        return max(side, min(self._fitting**2 // side, shared))

    def _least_budget_bytes(self) -> int:
        def is_enough(nbytes: int) -> bool:
            team = [replace(each, memory_bytes=nbytes // 2) for each in self.team]
            return replace(self, team=team).is_possible

        return bisect_left(range(2**62), True, key=is_enough)

    @property
    def _fitting(self) -> int:
        n, dtype = self.n, self.dtype
        room_bytes = min(x.memory_bytes - scratch_bytes(x, n, dtype) for x in self.team)
        elements = max(room_bytes - 4096, 0) // dtype.itemsize
        square = math.isqrt(elements // _TILES_IN_FLIGHT)
        if self.factorisation != "lu":
            return square
        # A panel, its transpose and two square blocks: 2 (n + 1) w + 2 w² elements.
        return min((math.isqrt((n + 1) ** 2 + 2 * elements) - n - 1) // 2, square)

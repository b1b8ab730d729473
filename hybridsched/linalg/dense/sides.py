"""How large the tiles of a matrix are: to fit the budget, and to give each device its share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hybridsched.cost.profile import Device
from hybridsched.cost.solvers import Name
from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.linalg.dense.needs import scratch_bytes
from hybridsched.model.dtypes import DType

# A graph of this many tiles a side takes a few seconds to plan.
_MOST_TILES = {"cholesky": 48, "lu": 128, None: 128}
# Two tasks are in flight. Each has its own tile, and two that take turns to arrive.
_TILES_IN_FLIGHT = 6
_SHARED_SIDE = {"cpu": 512, "gpu": 2048}  # smaller products fall short of a device's rate
_LARGEST_SIDE = 8192  # larger ones gain nothing, and their diagonal tiles keep others waiting
_TILES_PER_DEVICE, _GRAIN = 4, 128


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

    def checked(self, given: int | None) -> int:
        """The side that was given, else the best."""
        n, most = self.n, _MOST_TILES[self.factorisation]
        if given and given * most < n:
            raise InputError(
                f"tiles of side {given} would cut a matrix of side {n:,} more than {most} times; "
                f"tile must be at least {-(-n // most)}"
            )
        if given:
            return min(given, n)
        if not self.is_possible:
            raise MemoryLimitError(
                f"a matrix of side {n:,} needs tiles of side {-(-n // most)} or more, which do not "
                f"fit a task's {min(x.memory_bytes for x in self.team):,} bytes; raise memory_limit"
            )
        shared = max(-(-n // (_TILES_PER_DEVICE * len(self.team))), _SHARED_SIDE[self.team[0].kind])
        largest = min(self._fitting, max(min(shared, _LARGEST_SIDE), -(-n // most)))
        even = -(-n // -(-n // largest))
        rounded = even + -even % _GRAIN
        return min(rounded, n) if rounded <= min(self._fitting, 1.1 * even) else even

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

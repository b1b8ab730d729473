"""Which values each tensor keeps, across all its sectors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.stacks import Floats
from hybridsched.model.compiled import compiled


@dataclass(frozen=True)
class Truncation:
    max_bond: int | None = None
    cutoff: float | None = None

    def select(
        self, magnitudes: NDArray[Any], owners: Ints, count: int, power: int
    ) -> tuple[Ints, Floats]:
        """A mask of the values that stay, and the discarded share of the weight for each owner.

        Each magnitude weighs its `power`.
        """
        stays, sums = np.ones(len(magnitudes), bool), np.zeros((4, count))
        if self.cutoff is not None or self.max_bond is not None:
            most = min(self.max_bond or len(stays), len(stays))
            order = np.argsort(magnitudes)
            cutoff = -1.0 if self.cutoff is None else self.cutoff
            _drop(magnitudes, owners, order, power == 2, most, cutoff, sums, stays)
        return stays, sums[0]


@compiled
def _drop(
    magnitudes: Floats,
    owners: Ints,
    order: Ints,
    is_squared: bool,
    max_bond: int,
    cutoff: float,
    sums: Floats,
    stays: Ints,
) -> None:
    """From the small end, so that a tail of 1e-30 is not lost in the total."""
    dropped, largest, totals, counts = sums[0], sums[1], sums[2], sums[3]
    for i in range(len(order)):
        largest[owners[i]] = max(largest[owners[i]], magnitudes[i])
        counts[owners[i]] += 1
    for is_summed in (False, True):
        for at in range(len(order)):
            i = order[at]
            owner = owners[i]
            weight = magnitudes[i] / largest[owner] if magnitudes[i] else 0.0
            weight *= weight if is_squared else 1.0
            if not is_summed:
                totals[owner] += weight
                continue
            tail = dropped[owner] + weight / max(totals[owner], 1.0)
            if counts[owner] > max_bond or (counts[owner] > 1 and tail <= cutoff):
                dropped[owner], stays[i] = tail, False
                counts[owner] -= 1

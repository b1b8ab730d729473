"""The kernels that the model likes best, varied so that one mistake cannot fill the list."""

import heapq
import math
from collections import Counter
from collections.abc import Hashable

from hybridsched.cost.tilings import Rates
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import Chip, Fused, Tiling
from hybridsched.planning.kernels import fused, tiled
from hybridsched.planning.kernels.pacing import paced

_POOL = 400
_REPEAT_LOSS = 0.012  # for each time that a trait is on the list already


def shortlist(problem: Problem, chip: Chip, rates: Rates, count: int) -> list[Tiling]:
    families = (each.candidates(problem, chip, rates) for each in (fused, tiled))
    best = [
        x for family in families for x in heapq.nsmallest(_POOL, paced(family), key=lambda x: x[0])
    ]
    pool = {tiling: (math.log(seconds), _traits(tiling)) for seconds, tiling in best}
    chosen: list[Tiling] = []
    seen = Counter[Hashable]()

    def loss(tiling: Tiling) -> float:
        predicted, traits = pool[tiling]
        return predicted + _REPEAT_LOSS * sum([seen[trait] for trait in traits])

    for _ in paced(range(min(count, len(pool)))):
        chosen.append(min(pool, key=loss))
        seen.update(pool.pop(chosen[-1])[1])
    return chosen


def _traits(tiling: Tiling) -> list[Hashable]:
    if isinstance(tiling, Fused):
        return [tiling.box, tiling.warps, (tiling.rows, tiling.columns)]
    return [tiling.box, tiling.box, tiling.warps, (tiling.staged, tiling.stages, tiling.resident)]

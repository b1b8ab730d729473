"""Which side is quicker for a step of some size, going by the steps so far."""

import math
from collections import deque

SIDES = ("cpu", "gpu")

# Before any step has been timed: seconds, and multiply-adds per second on one thread or card.
_PRIOR = {"cpu": (1.5e-3, 2e8), "gpu": (2e-3, 2e11)}
_WINDOW, _LEAST_SAMPLES, _FIRST_RETRY = 8, 2, 32
_CLOSE, _WORTH_A_MOVE = 1.3, 1.08


class Race:
    """Sizes within a factor of 2 share a class. Races between threads cost at most a sample.

    A class keeps the ratios of its recent times to the prior. The least stands for it, since
    compiling and noise only add, and for the classes near it that have none. A close loser is
    tried again at ever longer intervals.
    """

    def __init__(self, threads: int) -> None:
        self._threads = {"cpu": threads**0.7, "gpu": 1.0}
        self._samples: dict[tuple[str, int], deque[float]] = {}
        self._ratios: dict[str, dict[int, float]] = {side: {} for side in SIDES}
        self._visits: dict[int, int] = {}

    def seconds(self, side: str, multiply_adds: float) -> float:
        """A side that has never run is taken to keep to its prior as the other does."""
        size = _size(multiply_adds)
        known = self._ratios[side] or self._ratios[_other(side)] or {size: 1.0}
        nearest = [size] if size in known else sorted(known, key=lambda x: abs(x - size))[:2]
        return min(known[each] for each in nearest) * self._prior_s(side, multiply_adds)

    def choose(self, multiply_adds: float, last: str, may_try: bool) -> str:
        """A move from the `last` side costs copies and new plans."""
        stay_s, move_s = (self.seconds(side, multiply_adds) for side in (last, _other(last)))
        best, best_s = (_other(last), move_s) if _WORTH_A_MOVE * move_s < stay_s else (last, stay_s)
        if not may_try:
            return best
        size, rival = _size(multiply_adds), _other(best)
        visits = self._visits[size] = self._visits.get(size, 0) + 1
        # Two tries in a row, since the first pays for the move.
        if visits >= _FIRST_RETRY and (visits >> 1).bit_count() == 1:
            prior_ratio = self._prior_s(rival, multiply_adds) / self._prior_s(best, multiply_adds)
            if min(self.seconds(rival, multiply_adds) / best_s, prior_ratio) < _CLOSE:
                return rival
        return best

    def observe(self, side: str, multiply_adds: float, seconds: float) -> None:
        size = _size(multiply_adds)
        samples = self._samples.setdefault((side, size), deque(maxlen=_WINDOW))
        samples.append(seconds / self._prior_s(side, multiply_adds))
        if len(samples) >= _LEAST_SAMPLES:
            self._ratios[side] = self._ratios[side] | {size: min(samples)}

    def _prior_s(self, side: str, multiply_adds: float) -> float:
        fixed_s, rate = _PRIOR[side]
        return fixed_s + multiply_adds / (rate * self._threads[side])


def _size(multiply_adds: float) -> int:
    return int(math.log2(max(multiply_adds, 1)))


def _other(side: str) -> str:
    return SIDES[side == SIDES[0]]

"""Which side is quicker for kernel calls of some size, going by the steps so far."""

import math
from collections import deque

SIDES = ("cpu", "gpu")

# Before any step has been timed: a call's seconds with its Python, and multiply-adds per second
# on one thread or card.
_PRIOR = {"cpu": (1e-4, 1e9), "gpu": (1.6e-4, 3e11)}
_WINDOW, _LEAST_SAMPLES = 8, 2
_WARM_CALLS = 24  # the first ones on a side wait for copies and for new memory
_PLATEAU, _FIRST_RETRY = 12, 32
_WORTH_A_TRY, _WORTH_A_RETRY, _WORTH_A_MOVE = 1.5, 1.2, 1.04
_PATIENCE = 0.015  # the share of a plateau's time that each step of a try may waste
_MOST_DISTRUST = 6


class Race:
    """Sizes within a factor of 2 share a class. Races between threads cost at most a sample.

    A class keeps the ratios of its recent times to the prior. The least stands for it, since
    compiling and noise only add, and for the classes near it that have none. A close rival is tried
    once the size has stopped growing, and again at ever longer intervals.
    """

    def __init__(self, threads: int) -> None:
        self._threads = {"cpu": threads**0.7, "gpu": 1.0}
        self._samples: dict[tuple[str, int], deque[float]] = {}
        self._ratios: dict[str, dict[int, float]] = {side: {} for side in SIDES}
        self._plateau, self._visits = 0.0, 0

    def seconds(self, side: str, multiply_adds: float) -> float:
        """A side that has never run is taken to keep to its prior as the other does."""
        size = _size(multiply_adds)
        known = self._ratios[side] or self._ratios[_other(side)] or {size: 1.0}
        nearest = [size] if size in known else sorted(known, key=lambda x: abs(x - size))[:2]
        return min(known[each] for each in nearest) * self._prior_s(side, multiply_adds)

    def choose(self, multiply_adds: float) -> str:
        if not self._plateau / 1.5 <= multiply_adds <= self._plateau * 1.5:
            self._plateau, self._visits = multiply_adds, 0
        self._visits += 1
        size = _size(multiply_adds)
        prior = {side: self._prior_s(side, multiply_adds) for side in SIDES}
        expected = {side: self.seconds(side, multiply_adds) for side in SIDES}
        best, rival = sorted(SIDES, key=prior.__getitem__)
        is_measured = all(size in self._ratios[side] for side in SIDES)
        # Times from other classes are too rough to overturn the prior by a little.
        if expected[best] > expected[rival] * (_WORTH_A_MOVE if is_measured else _WORTH_A_TRY):
            best, rival = rival, best
        odds = expected[rival] / expected[best]
        if prior[rival] < _WORTH_A_TRY * prior[best]:  # its times may have been unlucky
            odds = min(odds, _MOST_DISTRUST) - _PATIENCE * self._visits
        elif not is_measured:
            odds -= _PATIENCE * self._visits
        if size not in self._ratios[rival] and size in self._ratios[best]:
            return rival if self._visits > _PLATEAU and odds < _WORTH_A_TRY else best
        # Two tries in a row, since the first pays for the move.
        is_due = self._visits >= _FIRST_RETRY and (self._visits >> 1).bit_count() == 1
        return rival if is_due and odds < _WORTH_A_RETRY else best

    def observe(self, side: str, multiply_adds: float, seconds: float, calls: int) -> None:
        size = _size(multiply_adds)
        samples = self._samples.setdefault((side, size), deque(maxlen=_WINDOW))
        samples.append(seconds / calls / self._prior_s(side, multiply_adds))
        if len(samples) >= min(max(_WARM_CALLS / calls, _LEAST_SAMPLES), _WINDOW):
            self._ratios[side] = self._ratios[side] | {size: min(samples)}

    def _prior_s(self, side: str, multiply_adds: float) -> float:
        fixed_s, rate = _PRIOR[side]
        return fixed_s + multiply_adds / (rate * self._threads[side])


def _size(multiply_adds: float) -> int:
    return int(math.log2(max(multiply_adds, 1)))


def _other(side: str) -> str:
    return SIDES[side == SIDES[0]]

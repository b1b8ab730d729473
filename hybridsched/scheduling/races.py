"""Which side is quicker for a step of some size, going by the steps of other sizes."""

import math
from collections import deque

SIDES = ("cpu", "gpu")

# Before any step has been timed: seconds, and multiply-adds per second on one thread or card.
_PRIOR = {"cpu": (1e-4, 3e8), "gpu": (6e-4, 2e11)}
# Beyond the sizes seen, time is taken to go as these powers of the work, downwards and upwards.
# They favour the GPU where a try costs little, and never the cores where it would cost much.
_POWERS = {"cpu": (0.8, 0.9), "gpu": (0.3, 0.3)}
_WINDOW, _LEAST_SAMPLES, _CLOSE, _FIRST_RETRY = 6, 2, 1.5, 16


class Race:
    """Sizes within a factor of 2 share a class. Races between threads cost at most a sample.

    The least of a class's recent times stands for it, since compiling and noise only add. A close
    loser is tried again at ever longer intervals.
    """

    def __init__(self, threads: int) -> None:
        self._threads = {"cpu": threads**0.7, "gpu": 1.0}
        self._samples: dict[tuple[str, int], deque[float]] = {}
        self._typical: dict[str, dict[int, float]] = {side: {} for side in SIDES}
        self._visits: dict[int, int] = {}

    def seconds(self, side: str, multiply_adds: float) -> float:
        size, known = _size(multiply_adds), self._typical[side]
        if size not in known and not (nearest := sorted(known, key=lambda x: abs(x - size))[:2]):
            return self._prior_s(side, multiply_adds)
        return min(
            known[x] * self._growth(side, size - x) * self._within(side, multiply_adds)
            for x in ([size] if size in known else nearest)
        )

    def choose(self, multiply_adds: float) -> str:
        best, rival = sorted(SIDES, key=lambda side: self.seconds(side, multiply_adds))
        size = _size(multiply_adds)
        visits = self._visits[size] = self._visits.get(size, 0) + 1
        if visits >= _FIRST_RETRY and not visits & (visits - 1):
            hope_s = min(self.seconds(rival, multiply_adds), self._prior_s(rival, multiply_adds))
            if hope_s < _CLOSE * self.seconds(best, multiply_adds):
                return rival
        return best

    def observe(self, side: str, multiply_adds: float, seconds: float) -> None:
        size = _size(multiply_adds)
        samples = self._samples.setdefault((side, size), deque(maxlen=_WINDOW))
        samples.append(seconds / self._within(side, multiply_adds))
        if len(samples) >= _LEAST_SAMPLES:
            self._typical[side] = self._typical[side] | {size: min(samples)}

    def _prior_s(self, side: str, multiply_adds: float) -> float:
        fixed_s, rate = _PRIOR[side]
        return fixed_s + multiply_adds / (rate * self._threads[side])

    def _within(self, side: str, multiply_adds: float) -> float:
        return self._growth(side, math.log2(max(multiply_adds, 1)) % 1)

    def _growth(self, side: str, doublings: float) -> float:
        return 2.0 ** (doublings * _POWERS[side][doublings > 0])


def _size(multiply_adds: float) -> int:
    return int(math.log2(max(multiply_adds, 1)))

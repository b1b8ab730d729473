"""Corrects predictions with observed times."""

import threading
from collections import deque
from collections.abc import Sequence

_WINDOW = 5
_OPTIMISM = 0.85  # an untried option gets its chance once the chosen one is within this of it
_CLOSE = 1.3
# Result blocks are touched, then pinned, in a loop's first runs; a rival inherits them.
_FIRST_SAMPLES, _RIVAL_SAMPLES = 4, 2
_FIRST_RETRY = 64


class Chooser:
    """Picks among schedules for one repeated call, by their observed times once they have any.

    The first run of each option warms it up and is not counted. A loser that is close, or was
    predicted to be, is tried again at ever longer intervals, so that a few unlucky runs do not
    decide for good. Races between threads cost at most a sample, so there is no lock.
    """

    def __init__(self, predicted_s: Sequence[float]) -> None:
        self.choice = 0
        self._predicted_s = predicted_s
        self._expected_s = [_OPTIMISM * seconds for seconds in predicted_s]
        self._samples = [deque[float](maxlen=_WINDOW) for _ in predicted_s]
        self._warm = [False] * len(predicted_s)
        self._runs = 0
        self._retry_at = _FIRST_RETRY

    def observe(self, option: int, seconds: float) -> None:
        self._runs += 1
        if not self._warm[option]:
            self._warm[option] = True
            return
        samples, expected_s = self._samples[option], self._expected_s
        samples.append(seconds)
        if len(samples) < (_RIVAL_SAMPLES if option else _FIRST_SAMPLES):
            return
        expected_s[option] = min(samples)  # noise only ever adds
        best_s = min(expected_s)
        self.choice = expected_s.index(best_s)
        if self._runs >= self._retry_at:
            self._retry_at *= 4
            for other, both_s in enumerate(zip(expected_s, self._predicted_s)):
                if other != self.choice and min(both_s) < _CLOSE * best_s:
                    self._samples[other].clear()
                    self.choice = other
                    break


class Ledger:
    """The predicted work that waits on each worker, and how each has kept to its predictions."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[object, tuple[str, float]] = {}
        self._ratios: dict[str, deque[float]] = {}

    def add(self, key: object, device: str, predicted_s: float) -> None:
        with self._lock:
            self._waiting[key] = device, predicted_s

    def remove(self, key: object) -> None:
        with self._lock:
            self._waiting.pop(key, None)

    def observe(self, device: str, modelled_s: float, actual_s: float) -> None:
        if modelled_s >= 0.005:  # shorter tasks measure the noise
            with self._lock:
                ratios = self._ratios.setdefault(device, deque(maxlen=_WINDOW))
                ratios.append(actual_s / modelled_s)

    def backlog_s(self) -> dict[str, float]:
        backlog: dict[str, float] = {}
        with self._lock:
            for device, seconds in self._waiting.values():
                backlog[device] = backlog.get(device, 0.0) + seconds
        return backlog

    def slowdown(self) -> dict[str, float]:
        """The median of the last few ratios, once there are enough to outvote a cold start."""
        with self._lock:
            return {
                device: min(max(sorted(ratios)[len(ratios) // 2], 0.25), 4.0)
                for device, ratios in self._ratios.items()
                if len(ratios) >= 3
            }

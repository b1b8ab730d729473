"""Corrects predictions with observed times."""

import threading
from collections import Counter, deque
from collections.abc import Sequence

_WINDOW = 5
_OPTIMISM = 0.85  # an untried option gets its chance once the chosen one is within this of it
_CLOSE = 1.3
# Result blocks are touched, then pinned, in a loop's first runs; a rival inherits them.
_FIRST_SAMPLES, _RIVAL_SAMPLES = 4, 2
_FIRST_RETRY = 64
_NOISE_S, _MEMORY_S, _SLOWEST = 0.002, 10.0, 50.0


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
    """The predicted work that is in flight on each device, and how each keeps to predictions."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[object, dict[object, tuple[str, float, bool]]] = {}
        self._samples: dict[str, deque[tuple[float, float]]] = {}
        self._slowdown: dict[str, tuple[float, float]] = {}

    def add(
        self, job: object, task: object, device: str, predicted_s: float, takes_slot: bool = True
    ) -> None:
        with self._lock:
            self._waiting.setdefault(job, {})[task] = device, predicted_s, takes_slot

    def remove(self, job: object, task: object = None) -> None:
        """Without a task, all of the job's."""
        with self._lock:
            if task is None:
                self._waiting.pop(job, None)
            elif (tasks := self._waiting.get(job, {})).pop(task, None) and not tasks:
                del self._waiting[job]

    def observe(self, device: str, modelled_s: float, actual_s: float, now_s: float) -> None:
        """Sums, since tasks that overlap share their time unevenly. The worst is a cold start."""
        if max(modelled_s, actual_s / _SLOWEST) < _NOISE_S:
            return
        with self._lock:
            samples = self._samples.setdefault(device, deque(maxlen=_WINDOW + 1))
            samples.append((modelled_s, actual_s))
            if len(samples) >= 2:
                counted = sorted(samples, key=lambda each: each[1] / each[0])[:-1]
                ratio = sum(x for _, x in counted) / sum(x for x, _ in counted)
                until_s = now_s + max(_MEMORY_S, 10 * actual_s)
                self._slowdown[device] = min(max(ratio, 0.25), _SLOWEST), until_s

    def backlog_s(self, without: object = None) -> dict[str, float]:
        backlog: dict[str, float] = {}
        with self._lock:
            for job, tasks in self._waiting.items():
                for device, seconds, _ in () if job is without else tasks.values():
                    backlog[device] = backlog.get(device, 0.0) + seconds
        return backlog

    def slots_taken(self, without: object) -> Counter[str]:
        with self._lock:
            others = (tasks for job, tasks in self._waiting.items() if job is not without)
            return Counter(device for x in others for device, _, takes in x.values() if takes)

    def slowdown(self, now_s: float) -> dict[str, float]:
        """It lapses, or a device that was left without work for it could never recover."""
        with self._lock:
            for device in [x for x, (_, until_s) in self._slowdown.items() if until_s < now_s]:
                del self._slowdown[device], self._samples[device]
            return {device: ratio for device, (ratio, _) in self._slowdown.items()}

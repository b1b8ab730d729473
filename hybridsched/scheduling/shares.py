"""Fair shares: whoever has had least of the devices lately goes first."""

import threading

_HALF_LIFE_S = 60.0
_NEGLIGIBLE_S, _MOST_OWNERS = 1e-3, 1024


class Shares:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._used: dict[str, tuple[float, float]] = {}
        """Seconds of work, and when they were counted."""

    def used_s(self, owner: str, now_s: float) -> float:
        seconds, then_s = self._used.get(owner, (0.0, now_s))
        return float(seconds * 0.5 ** ((now_s - then_s) / _HALF_LIFE_S))

    def charge(self, owner: str, seconds: float, now_s: float) -> None:
        with self._lock:
            if owner not in self._used and len(self._used) >= _MOST_OWNERS:
                recent = (x for x in self._used if self.used_s(x, now_s) > _NEGLIGIBLE_S)
                self._used = {x: self._used[x] for x in recent}
            self._used[owner] = self.used_s(owner, now_s) + seconds, now_s

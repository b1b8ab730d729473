"""The ready tasks that suit one kind of device, in the order in which they should start."""

import heapq
from bisect import bisect_left, insort
from dataclasses import dataclass, field

from hybridsched.scheduling.progress import Work
from hybridsched.scheduling.residency import Need

_WINDOW = 6


@dataclass(eq=False, slots=True)
class Ready:
    work: Work
    needs: list[Need]
    may_stay: bool
    best_s: float
    """On the quickest device, with its inputs on the host."""
    tail_s: float
    """The longest chain of tasks that waits for it."""
    hindering: set[object] = field(default_factory=set)
    """The teams that have proved of no help with it."""

    @property
    def place(self) -> int:
        """Ascending to the front. Additions come first, since they free memory."""
        return self.work.number if self.work.parts else -self.work.number


class Queue:
    """The graph's order is depth first and so holds least memory; a critical task overrules it."""

    def __init__(self) -> None:
        self._places: list[int] = []
        self._ready: dict[int, Ready] = {}
        self._chains: list[tuple[float, int]] = []
        self.total_s = 0.0

    def __len__(self) -> int:
        return len(self._ready)

    def add(self, ready: Ready) -> None:
        place = ready.place
        self._ready[place] = ready
        insort(self._places, place)
        heapq.heappush(self._chains, (-ready.best_s - ready.tail_s, -place))
        self.total_s += ready.best_s

    def remove(self, ready: Ready) -> None:
        del self._ready[ready.place], self._places[bisect_left(self._places, ready.place)]
        self.total_s -= ready.best_s

    def front(self, critical_s: float) -> tuple[Ready | None, list[Ready]]:
        """The task that heads a chain of at least `critical_s`, and the first few others."""
        while -self._chains[0][1] not in self._ready:
            heapq.heappop(self._chains)
        length_s, place = -self._chains[0][0], -self._chains[0][1]
        critical = self._ready[place] if length_s >= critical_s else None
        first = (self._ready[each] for each in self._places[: -_WINDOW - 1 : -1])
        return critical, [each for each in first if each is not critical]

"""Decides which of several ways to do the same work is timed next, and which is the quickest."""

import math

# The runs that an entrant gets while its best time is within each factor of the leader's. Its
# first run may load code, so even a hopeless one gets two.
_RUNS = ((1.04, 6), (1.2, 3), (math.inf, 2))


class Trials:
    """Entrants run in turn, newcomers first, so that a card that heats up slows them alike."""

    def __init__(self, entrants: int) -> None:
        self.seconds = [math.inf] * entrants
        """Each entrant's best, since noise only ever adds."""
        self._runs = [0] * entrants

    @property
    def leader(self) -> int:
        return self.seconds.index(min(self.seconds))

    def enter(self) -> None:
        self.seconds.append(math.inf)
        self._runs.append(0)

    def next(self) -> int | None:
        """Counts the run as started. None if all have had theirs."""
        owed = [i for i, runs in enumerate(self._runs) if runs < self._due(i)]
        if not owed:
            return None
        entrant = min(reversed(owed), key=self._runs.__getitem__)
        self._runs[entrant] += 1
        return entrant

    def observe(self, entrant: int, seconds: float) -> None:
        self.seconds[entrant] = min(self.seconds[entrant], seconds)

    def _due(self, entrant: int) -> int:
        best_s, own_s = min(self.seconds), self.seconds[entrant]
        return next(
            runs for factor, runs in _RUNS if own_s <= factor * best_s or factor == math.inf
        )

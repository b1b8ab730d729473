"""One card's contests, and the setting that says when they start."""

import threading
from collections.abc import Callable, Sequence

from hybridsched.backends.gpu.cuda import Card
from hybridsched.backends.gpu.generated import LIBRARY, Contest, Turn
from hybridsched.cost.profile import Profile
from hybridsched.model.problems import Problem
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.tuning.contest import TimedContest
from hybridsched.runtime.tuning.records import tuning_mode
from hybridsched.runtime.tuning.workshop import Workshop


class Tuner:
    """A `Referee`. Programs that have the same problem share its contest."""

    def __init__(self, profile: Callable[[], Profile], cores: int, card: Card) -> None:
        self.workshop = Workshop(card, profile, cores)
        self._lock, self.contests = threading.Lock(), Recent(1024)

    def __call__(self, problem: Problem, routes: Sequence[str], saving_s: float) -> Contest:
        if (mode := tuning_mode()) == "off":
            return _Uncontested()
        key = problem.key, self.workshop.chip, *routes
        with self._lock:
            if (contest := self.contests.get(key)) is None:
                contest = TimedContest(problem, routes, saving_s, self.workshop)
                self.contests.remember(key, contest, 0)
        if mode == "always":
            contest.hurry(is_thorough=False)
        return contest


class _Uncontested:
    is_over = True

    def next_turn(self) -> Turn:
        return LIBRARY

    def hurry(self) -> None:
        pass

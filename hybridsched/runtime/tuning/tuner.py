"""One card's contests, and the setting that says when they start."""

import threading
from collections.abc import Callable, Sequence

from hybridsched.backends.gpu.cuda import Card
from hybridsched.backends.gpu.generated import LIBRARY, Contest, Turn
from hybridsched.cost.profile import Profile
from hybridsched.model.problems import Problem
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.tuning.contest import TimedContest
from hybridsched.runtime.tuning.records import Choice, tuning_mode
from hybridsched.runtime.tuning.workshop import Workshop


class Tuner:
    """A `Referee`. Programs that have the same problem share its contest."""

    def __init__(self, profile: Callable[[], Profile], cores: int, card: Card) -> None:
        self.workshop = Workshop(card, profile, cores)
        self._lock, self.contests = threading.Lock(), Recent(1024)

    def choice(self, problem: Problem) -> Choice | None:
        """The most thorough that this process has made or read."""
        with self._lock:
            made = [x.choice for x in self.contests.values() if x.problem == problem]
        return max(filter(None, made), key=lambda each: each.tried, default=None)

    def __call__(self, problem: Problem, routes: Sequence[str], saving_s: float) -> Contest:
        if (mode := tuning_mode()) == "off":
            return _Uncontested()
        key = problem.key, self.workshop.chip, *routes
        with self._lock:
            if (contest := self.contests.get(key)) is None:
                contest = TimedContest(problem, routes, saving_s, self.workshop)
                self.contests.remember(key, contest, 0)
        return _Awaited(contest) if mode == "always" else contest


class _Awaited:
    def __init__(self, contest: TimedContest) -> None:
        self._contest = contest

    @property
    def is_over(self) -> bool:
        return self._contest.is_over

    def next_turn(self, runs: int = 1) -> Turn:
        self._contest.prepare(is_thorough=False)
        return self._contest.next_turn(runs)

    def prepare(self) -> None:
        self._contest.prepare()


class _Uncontested:
    is_over = True

    def next_turn(self, runs: int = 1) -> Turn:
        return LIBRARY

    def prepare(self) -> None:
        pass

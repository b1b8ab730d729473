"""The contest for one problem. Its entrants take turns at the caller's own runs, so none is wasted.

The libraries run until the time that tuning might have saved is worth a start. The shortlist is
then compiled in rounds, in the background, and each kernel enters as it arrives.
"""

import concurrent.futures
import functools
import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from hybridsched.backends.gpu.generated import GeneratedKernel, Stopwatch, Turn
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import Tiling
from hybridsched.planning.kernels.shortlist import shortlist
from hybridsched.runtime.tuning.records import Choice
from hybridsched.runtime.tuning.workshop import Built, Workshop
from hybridsched.scheduling.trials import Trials

# About what a busy caller pays for a contest, in trial runs and by sharing the interpreter.
_WORTH_A_START_S, _LEAST_SAVING_S = 0.05, 2e-6
ROUNDS, THOROUGH_ROUNDS = (3, 11), (8, 24)
"""How far down the shortlist each round goes."""
# Of the roofline's time by the calibration, whose copy is not quite the quickest: no further round
# can repay itself.
_GOOD_ENOUGH = 0.97
# Measured: in a loop, a generated kernel of milliseconds loses this much to cuBLAS against their
# single runs.
_LONG_S, _LOSS_IN_A_LOOP = 1e-3, 1.03


@dataclass
class _Entrant:
    way: GeneratedKernel | int
    built: Built | None = None


@dataclass
class _Progress:
    """Of a contest that has started."""

    shortlist: "Future[list[Tiling] | None]"
    asked: int = 0
    wants_more: bool = True
    running: int = 0
    """The trials whose times are still to come."""
    building: "list[Future[Built | None]]" = field(default_factory=list)


class TimedContest:
    def __init__(
        self, problem: Problem, routes: Sequence[str], saving_s: float, workshop: Workshop
    ) -> None:
        self.problem, self._routes, self._workshop = problem, routes, workshop
        self._lock, self._rates = threading.Lock(), workshop.rates(problem)
        self._saving_s, self._forgone_s = max(saving_s, _LEAST_SAVING_S), 0.0
        self._runs, self._rounds = 0, ROUNDS
        self._entrants = [_Entrant(number) for number in range(len(routes))]
        self._trials = Trials(len(routes))
        self._watches: list[tuple[int, Stopwatch]] = []
        self._progress: _Progress | None = None
        self._rebuilding: Future[Built | None] | None = None
        self._turn, self._tried = Turn(0), 0
        self.is_over = False
        self.choice: Choice | None = None
        if choice := workshop.choices.read(problem.key):
            self._adopt(choice)

    def prepare(self, is_thorough: bool = True) -> None:
        while True:
            with self._lock:
                self._rounds = THOROUGH_ROUNDS if is_thorough else self._rounds
                if self._tried < self._rounds[-1] and self._progress is None:
                    self._start(is_awaited=True)
                jobs: list[Future[Any] | None] = [self._rebuilding]
                if progress := self._progress:
                    self._ask(progress, is_awaited=True)
                    jobs += progress.building
                awaited = [each for each in jobs if each and not each.done()]
                awaited += [progress.shortlist] if progress and progress.wants_more else []
            if not awaited:
                return
            concurrent.futures.wait(awaited)  # without the lock, which other threads' runs need

    def next_turn(self, runs: int = 1) -> Turn:
        with self._lock:
            if self.is_over:
                return self._turn
            if self._rebuilding is not None and self._rebuilding.done():
                built, self._rebuilding = self._rebuilding.result(), None
                if built:
                    self._workshop.keep(built)
                self._enter_winner(built)
            if self._progress is not None:
                return self._trial(self._progress)
            if (
                self._tried < self._rounds[-1]
                and self._runs
                and self._forgone_s >= _WORTH_A_START_S
            ):
                self._start(is_awaited=False)
            self._runs, self._forgone_s = self._runs + runs, self._forgone_s + runs * self._saving_s
            return self._turn

    def _adopt(self, choice: Choice) -> None:
        """What another process, or a plan with other routes, has found."""
        times = [choice.routes.get(name, math.inf) for name in self._routes]
        if min(times) == math.inf and choice.best.kernel in choice.routes:
            return  # a route won that is not to be had here
        self.choice, self._turn, self._tried = choice, Turn(times.index(min(times))), choice.tried
        if choice.tiling is None or (choice.generated_s or 0) >= min(times):
            self._enter_winner(None)
        elif built := self._workshop.stored(self.problem, choice.tiling):
            self._enter_winner(built)
        else:
            job = functools.partial(self._workshop.build, self.problem, choice.tiling)
            self._rebuilding = self._workshop.start(job, is_awaited=False)

    def _enter_winner(self, built: Built | None) -> None:
        """A contest that its process cut short is taken up again, with the winner so far."""
        if self._enter(built):
            self._turn = Turn(self._entrants[-1].way)
        self.is_over = self._progress is None and self._tried >= self._rounds[-1]

    def _enter(self, built: Built | None) -> bool:
        if not (built and (kernel := self._workshop.load(self.problem, built))):
            return False
        self._entrants.append(_Entrant(kernel, built))
        self._trials.enter()
        return True

    def _start(self, is_awaited: bool) -> None:
        workshop, count = self._workshop, THOROUGH_ROUNDS[-1]
        job = functools.partial(shortlist, self.problem, workshop.chip, self._rates, count)
        self._progress, self.is_over = _Progress(workshop.start(job, is_awaited)), False

    def _trial(self, progress: _Progress) -> Turn:
        self._read_watches(progress)
        self._ask(progress, is_awaited=False)
        for future in [each for each in progress.building if each.done()]:
            progress.building.remove(future)
            self._enter(future.result())
        if (number := self._trials.next()) is not None:
            progress.running += 1
            return Turn(self._entrants[number].way, functools.partial(self._watch, number))
        if not (progress.running or progress.building or progress.wants_more):
            self._end_round(progress)
        self._turn = Turn(self._entrants[self._trials.leader].way)
        return self._turn

    def _ask(self, progress: _Progress, is_awaited: bool) -> None:
        """For the next round's kernels, if it is due."""
        if not (progress.wants_more and progress.shortlist.done()):
            return
        start, progress.asked = progress.asked, next(x for x in self._rounds if x > progress.asked)
        entered = {each.built.tiling for each in self._entrants if each.built}
        for tiling in (progress.shortlist.result() or [])[start : progress.asked]:
            if tiling not in entered:
                job = functools.partial(self._workshop.build, self.problem, tiling)
                progress.building.append(self._workshop.start(job, is_awaited))
        progress.wants_more = False

    def _end_round(self, progress: _Progress) -> None:
        """Each round is recorded, so that a process that ends early has not timed in vain."""
        times, count = self._trials.seconds, len(self._routes)
        if min(times) <= _GOOD_ENOUGH * self._rates.roofline_s(self.problem):
            progress.asked = THOROUGH_ROUNDS[-1]
        self._tried = progress.asked
        best = min(range(count, len(times)), key=times.__getitem__, default=None)
        built = None if best is None else self._entrants[best].built
        if built:
            self._workshop.keep(built)
        if built or progress.shortlist.result() == []:  # a compiler that fails is tried anew
            routes, generated_s = dict(zip(self._routes, times)), min(times[count:], default=None)
            self.choice = Choice(routes, built.tiling if built else None, generated_s, self._tried)
            stored = self._workshop.choices.read(self.problem.key)
            if stored is None or stored.tried <= self._tried:
                self._workshop.choices.write(self.problem.key, self.choice)
        if progress.asked < self._rounds[-1]:
            progress.wants_more = True
        else:
            self._progress, self.is_over = None, True

    def _watch(self, number: int, watch: Stopwatch) -> None:
        with self._lock:
            self._watches.append((number, watch))

    def _read_watches(self, progress: _Progress) -> None:
        while self._watches and (seconds := self._watches[0][1].seconds()) is not None:
            number = self._watches.pop(0)[0]
            is_long = seconds > _LONG_S and number >= len(self._routes)
            self._trials.observe(number, seconds * (_LOSS_IN_A_LOOP if is_long else 1))
            progress.running -= 1

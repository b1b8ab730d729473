"""Decides which of the jobs that wait may start: by fair share, priority and projected memory."""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from hybridsched.model.units import format_bytes

LONG_SHARE = 0.9
"""Of the budget; the rest is kept for brief jobs."""
_JOBS_PER_DEVICE = 2


@dataclass(eq=False, slots=True)
class Claim:
    id: str
    """Ascending in the order of arrival."""
    user: str
    priority: int
    nbytes: int
    is_brief: bool
    needs: frozenset[str] = frozenset()
    """Kinds of device."""
    is_alone: bool = False
    """Whether no other job may run beside it."""


def _place(claim: Claim) -> tuple[int, str]:
    return -claim.priority, claim.id


def _line(claim: Claim) -> tuple[object, ...]:
    return claim.user, claim.is_brief, claim.needs


class Admission:
    """A user's brief jobs and long ones stand in separate lines, each in order of priority.

    A job that lacks memory holds up the long jobs behind it, or smaller ones could starve it.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes, self.admitted_bytes = budget_bytes, 0
        self._lines: dict[tuple[object, ...], list[Claim]] = {}
        self._running: dict[Claim, None] = {}
        self._reasons: dict[tuple[object, ...], str] = {}

    def add(self, claim: Claim) -> None:
        insort(self._lines.setdefault(_line(claim), []), claim, key=_place)

    def remove(self, claim: Claim) -> None:
        """Whether it waits, runs or is gone."""
        if claim in self._running:
            del self._running[claim]
            self.admitted_bytes -= claim.nbytes
            return
        line = self._lines.get(_line(claim), [])
        at = bisect_left(line, _place(claim), key=_place)
        if line[at : at + 1] == [claim]:
            del line[at]
            if not line:
                del self._lines[_line(claim)]
                self._reasons.pop(_line(claim), None)

    def shrink(self, claim: Claim, nbytes: int) -> None:
        """Its plan has turned out to need less."""
        if claim in self._running and nbytes < claim.nbytes:
            self.admitted_bytes -= claim.nbytes - nbytes
            claim.nbytes = nbytes

    def reason(self, claim: Claim) -> str:
        """What a job that has not been admitted waits for."""
        return self._reasons.get(_line(claim), "its turn")

    def admit(self, kinds: Collection[str], used_s: Callable[[str], float]) -> Iterator[Claim]:
        """`kinds` has one item for each device, and `used_s` is what a user has had lately."""
        while claim := self._next(kinds, used_s):
            self.remove(claim)
            self._running[claim] = None
            self.admitted_bytes += claim.nbytes
            yield claim

    def _next(self, kinds: Collection[str], used_s: Callable[[str], float]) -> Claim | None:
        def turn(claim: Claim) -> tuple[object, ...]:
            running = sum(each.user == claim.user for each in self._running)
            return running, used_s(claim.user), *_place(claim)

        ahead: Claim | None = None
        for claim in sorted((line[0] for line in self._lines.values()), key=turn):
            reason = self._lacks_place(claim, kinds)
            if not reason and ahead and (ahead.is_alone or not claim.is_brief):
                reason = "an earlier job, which needs room"
            if not reason and (reason := self._lacks_room(claim)):
                ahead = claim
            if not reason:
                return claim
            self._reasons[_line(claim)] = reason
        return None

    def _lacks_place(self, claim: Claim, kinds: Collection[str]) -> str | None:
        if not kinds:
            return "a worker"
        if missing := claim.needs.difference(kinds):
            return f"a {min(missing).upper()} worker"
        own = [
            each
            for each in self._running
            if _line(each) == _line(claim) and each.priority >= claim.priority
        ]
        is_greedy = claim.nbytes + sum(each.nbytes for each in own) > self.budget_bytes // 2
        if len(own) >= _JOBS_PER_DEVICE * len(kinds) or (own and is_greedy):
            return "the same user's other jobs"
        return None

    def _lacks_room(self, claim: Claim) -> str | None:
        if not self._running:
            return None
        if claim.is_alone or next(iter(self._running)).is_alone:
            return "a job that must run alone"
        allowed_bytes = self.budget_bytes * (1 if claim.is_brief else LONG_SHARE)
        if (free_bytes := max(int(allowed_bytes) - self.admitted_bytes, 0)) < claim.nbytes:
            return (
                f"memory: {format_bytes(claim.nbytes)}, of which {format_bytes(free_bytes)} is free"
            )
        return None

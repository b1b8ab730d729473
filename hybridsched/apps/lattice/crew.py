"""The group that holds an operator, and its restarts from a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

import hybridsched as hs
from hybridsched.apps.lattice import commands
from hybridsched.apps.lattice.part import Problem
from hybridsched.apps.lattice.results import Progress
from hybridsched.apps.lattice.solving import Request
from hybridsched.errors import ClusterError, InputError

Result = TypeVar("Result")
_MOST_RESTARTS = 5  # without a new checkpoint in between


@dataclass
class _Checkpoint:
    xs: Sequence[Any]
    """Each member's solutions, as it stores them."""
    iterations: int = 0
    seconds: float = 0.0
    restarts: int = 0


class Crew:
    def __init__(
        self, group: "hs.Group", gauge: np.ndarray, problem: Problem, is_mortal: bool
    ) -> None:
        self.group, self.problem, self._gauge, self._is_mortal = group, problem, gauge, is_mortal
        self.link_bytes: dict[str, int] = {}
        self._is_set_up = self._is_closed = False
        self._losses = 0
        self.surviving(lambda: None)

    def close(self) -> None:
        self._is_closed = True
        self.group.close()

    def surviving(self, work: Callable[[], Result]) -> Result:
        """Does the work again, with new members, for as long as losses leave hope."""
        if self._is_closed:
            raise InputError("the Dirac operator is closed")
        self._losses = 0
        while True:
            if self.group.closed:
                self._is_set_up = False
                self.group.restart()
            try:
                self._set_up()
                return work()
            except ClusterError as error:
                if not self.group.closed:  # it is the monitor's own
                    raise
                self._losses += 1
                if self._losses > _MOST_RESTARTS:
                    raise ClusterError(f"after {_MOST_RESTARTS} restarts: {error}") from error

    def boxes(self, field: np.ndarray) -> list[np.ndarray]:
        cut = self.problem.cut
        return [np.ascontiguousarray(field[cut.slices(rank)]) for rank in range(cut.size)]

    def joined(self, boxes: Sequence[np.ndarray], leading: int = 0) -> np.ndarray:
        """The boxes may have so many axes before those of the lattice."""
        cut, first = self.problem.cut, boxes[0]
        if cut.size == 1:
            return first
        whole = np.empty(
            (*first.shape[:leading], *cut.shape, *first.shape[leading + 4 :]), first.dtype
        )
        for rank, box in enumerate(boxes):
            whole[(*[slice(None)] * leading, *cut.slices(rank))] = box
        return whole

    def solve(
        self,
        request: Request,
        sources: Sequence[Any],
        guesses: Sequence[Any],
        collect: Callable[[Any], Any],
        checkpoint_s: float,
        monitor: Callable[[Progress], object] | None,
    ) -> tuple[Progress, list[Any]]:
        """Gives what each member `collect`s of its solution."""
        saved = _Checkpoint([None] * len(sources), restarts=-1)

        def attempt() -> tuple[Progress, list[Any]]:
            saved.restarts += 1
            inputs = list(zip(sources, guesses, saved.xs))
            self.group.run(commands.begin, request, saved.iterations, each=inputs)
            while True:
                legs = self.group.run(commands.advance, checkpoint_s, self._is_mortal)
                leg = legs[0]
                seconds = saved.seconds + leg.seconds
                progress = Progress(
                    leg.residual, leg.iterations, seconds, leg.method, saved.restarts
                )
                if leg.is_last:
                    return progress, self.group.run(collect)
                if leg.iterations > saved.iterations:
                    self._losses = 0
                saved.iterations, saved.seconds = progress.iterations, progress.seconds
                saved.xs = [each.checkpoint for each in legs]
                if monitor:
                    monitor(progress)

        return self.surviving(attempt)

    def _set_up(self) -> None:
        if self._is_set_up:
            return
        problem, cut = self.problem, self.problem.cut
        boxes = [cut.with_margins(self._gauge, rank, problem.depth) for rank in range(cut.size)]
        sizes = self.group.run(commands.set_up, problem, each=boxes)
        self.link_bytes = {name: max(each[name] for each in sizes) for name in sizes[0]}
        self._is_set_up = True

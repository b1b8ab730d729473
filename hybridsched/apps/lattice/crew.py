"""The group that holds an operator, and its restarts from a checkpoint."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

import hybridsched as hs
from hybridsched.apps.lattice import commands
from hybridsched.apps.lattice.commands import Checkpoint
from hybridsched.apps.lattice.part import Problem
from hybridsched.apps.lattice.results import Progress
from hybridsched.apps.lattice.solving import Request
from hybridsched.errors import ClusterError, HybridschedError, InputError, MemoryLimitError

Result = TypeVar("Result")
_MOST_RESTARTS = 5  # without a new checkpoint in between


class Crew:
    def __init__(self, group: "hs.Group", gauge: np.ndarray, problem: Problem) -> None:
        self.group, self.problem, self._gauge = group, problem, gauge
        self.link_bytes: dict[str, int] = {}
        self.checkpoints: Sequence[Checkpoint] = ()
        """Each member's, of a solve that is under way or was cut short."""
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
        self._losses, loss = 0, "its members had ended"
        while True:
            if self.group.closed:
                self._restart(loss)
            try:
                self._set_up()
                return work()
            except MemoryError as error:
                if isinstance(error, HybridschedError):
                    raise
                raise MemoryLimitError(f"the lattice ran out of memory: {error}") from error
            except ClusterError as error:
                if not self.group.closed:  # it is the monitor's own
                    raise
                self._losses, loss = self._losses + 1, str(error)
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
        shape = *first.shape[:leading], *cut.shape, *first.shape[leading + 4 :]
        whole = np.empty(shape, first.dtype)
        for rank, box in enumerate(boxes):
            whole[(*[slice(None)] * leading, *cut.slices(rank))] = box
        return whole

    def solve(
        self,
        request: Request,
        sources: Sequence[Any],
        guesses: Sequence[np.ndarray] | None,
        collect: Callable[[Any], Any],
        checkpoint_s: float,
        monitor: Callable[[Progress], object] | None,
    ) -> tuple[Progress, str | None, list[Any]]:
        """Also gives why it failed, and what each member `collect`s of its solution."""
        self.checkpoints = [Checkpoint(each[None], None) for each in guesses or ()]
        iterations, seconds, restarts = 0, 0.0, -1

        def attempt() -> tuple[Progress, str | None, list[Any]]:
            nonlocal iterations, seconds, restarts
            restarts += 1
            inputs = list(itertools.zip_longest(sources, self.checkpoints))
            self.group.run(commands.begin, request, iterations, each=inputs)
            while True:
                legs = self.group.run(commands.advance, checkpoint_s)
                leg, seconds = legs[0], seconds + legs[0].seconds
                progress = Progress(leg.residual, leg.iterations, seconds, leg.method, restarts)
                if leg.checkpoint is None:
                    return progress, leg.failure, self.group.run(collect)
                if leg.iterations > iterations:
                    self._losses = 0
                iterations, self.checkpoints = leg.iterations, [each.checkpoint for each in legs]
                if monitor:
                    monitor(progress)

        outcome = self.surviving(attempt)
        self.checkpoints = ()
        return outcome

    def _restart(self, loss: str) -> None:
        self._is_set_up = False
        try:
            self.group.restart()
        except HybridschedError as error:
            raise ClusterError(f"{loss}, and the group could not restart: {error}") from error

    def _set_up(self) -> None:
        if self._is_set_up:
            return
        problem, cut = self.problem, self.problem.cut
        boxes = [cut.with_margins(self._gauge, rank, problem.depth) for rank in range(cut.size)]
        sizes = self.group.run(commands.set_up, problem, each=boxes)
        self.link_bytes = {name: max(each[name] for each in sizes) for name in sizes[0]}
        self._is_set_up = True

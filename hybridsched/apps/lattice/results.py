"""What solves give back."""

from dataclasses import dataclass, field

import numpy as np

from hybridsched.errors import HybridschedError


@dataclass(frozen=True)
class Progress:
    residual: float
    """Relative to the source's norm. At the end it is the true one, in double precision."""
    iterations: int
    seconds: float
    """That the members iterated, without setting up and moving fields."""
    method: str
    restarts: int
    """Of the group, after it lost a member."""


@dataclass(frozen=True, eq=False)
class Solution(Progress):
    x: np.ndarray = field(repr=False)


@dataclass(frozen=True, eq=False)
class Pion:
    correlator: np.ndarray
    """For each time slice, the sum of |S|² over space, spins and colours."""
    solves: tuple[Progress, ...]


def slice_sizes(squares: np.ndarray) -> np.ndarray:
    """To measure errors against. A slice that a symmetry makes vanish takes its neighbours'."""
    return np.maximum(squares, np.minimum(np.roll(squares, 1), np.roll(squares, -1)))


class ConvergenceError(HybridschedError):
    """A solve ended above its tolerance. `solution` is as far as it got."""

    def __init__(self, message: str, solution: Solution | None = None) -> None:
        super().__init__(message)
        self.solution = solution

"""Predicted times of the CPU's compiled kernels for batches of tiny products."""

import math

from hybridsched.cost.profile import Profile
from hybridsched.model.problems import Problem


def compiled_s(problem: Problem, profile: Profile) -> float:
    """Infinite if there is no such kernel for the problem."""
    return math.inf

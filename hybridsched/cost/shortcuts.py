"""What generated kernels are predicted to take, and what they do to a program's time."""

import math
from collections.abc import Iterator

from hybridsched.cost import batches
from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Profile, Tuned
from hybridsched.model.problems import Problem
from hybridsched.model.program import Program, Shortcut

# The shares of a plain copy's rate, and of cuBLAS's, that tuned kernels reach on an H100.
_MEMORY_SHARE, _ARITHMETIC_SHARE = 0.92, 0.88
# The libraries' times are predicted only roughly, so on a GPU the clock settles anything close.
_GPU_MARGIN, _LEAST_GPU_S = 1.25, 12e-6


def generated_s(problem: Problem, profile: Profile) -> float:
    """Infinite if the device has no generator for it."""
    if profile.kind == "cpu":
        return batches.compiled_s(problem, profile)
    if len(problem.steps) > 1 and not problem.batch:
        return math.inf
    rate = _ARITHMETIC_SHARE * multiply_add_rate(problem.dtype, profile)
    if len(problem.steps) > 1:
        rate /= 4  # a chain uses no tensor cores, and waits for shared memory
    memory_s = problem.nbytes / (_MEMORY_SHARE * profile.memory_bytes_per_s)
    return profile.direct.latency_s + max(memory_s, problem.multiply_adds / rate)


def is_worth_a_try(library_s: float, generated_s: float, profile: Profile) -> bool:
    if profile.kind == "cpu":
        return generated_s < library_s
    return library_s >= _LEAST_GPU_S and generated_s < _GPU_MARGIN * library_s


def taken(program: Program, profile: Profile) -> Iterator[tuple[Shortcut, Tuned]]:
    """The shortcuts that a loop will run, and how. A GPU's count once they have been tuned."""
    for each in program.shortcuts:
        if profile.kind == "cpu":
            yield each, Tuned("compiled", each.generated_s)
        elif tuned := profile.tuned.get(each.problem.key):
            yield each, tuned


def launch_scales(program: Program, profile: Profile) -> list[float]:
    """For each launch, the share of its predicted time that the program's shortcuts leave."""
    scales = [1.0] * len(program.launches)
    for each, tuned in taken(program, profile):
        scales[each.first : each.stop] = [tuned.seconds / each.library_s] * (each.stop - each.first)
    return scales

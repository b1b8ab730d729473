"""Predicted times of the CPU's compiled kernels for batches of tiny products."""

import math

from hybridsched.cost.profile import Profile
from hybridsched.model.entries import AVX512
from hybridsched.model.entry_stages import plan_sweeps, sweep_cycles
from hybridsched.model.problems import Problem

# A profile does not name its processor's vectors, so cycles are counted for the widest and timed
# by BLAS's rate, which is about this many multiply-adds in each. Narrower ones do no worse.
_MULTIPLY_ADDS_PER_CYCLE = 14
_CALL_S, _WAKING_S = 8e-6, 2e-5
_OVERLAP_LOSS = 0.15  # the share of the shorter of traffic and arithmetic that is not hidden


def compiled_s(problem: Problem, profile: Profile) -> float:
    """Infinite if there is no such kernel for the problem."""
    if not (sweeps := plan_sweeps(problem, AVX512)):
        return math.inf
    cycles = sweep_cycles(sweeps, AVX512)
    arithmetic_s = cycles * _MULTIPLY_ADDS_PER_CYCLE / profile.gemm["float64"].rate
    arithmetic_s *= max(profile.threads / sum(each.entries for each in sweeps), 1)
    memory_s = problem.nbytes / profile.memory_bytes_per_s
    shared_s = max(arithmetic_s, memory_s) + _OVERLAP_LOSS * min(arithmetic_s, memory_s)
    return _CALL_S * len(sweeps) + min(shared_s * profile.threads, shared_s + _WAKING_S)

"""What each sweep of DMRG does, and when the run has converged."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hybridsched.apps.mps.runs import check_start
from hybridsched.apps.mps.sweeps import Plan
from hybridsched.checks import finite, whole
from hybridsched.errors import InputError

_FIRST_BOND = 24
_NOISE = (1e-4, 1e-6, 1e-8, 0.0)
# With fewer steps, or a fixed bound on the residual, updates stop short at weak couplings and at
# the tunnelling between nearly degenerate states.
_LANCZOS_STEPS, _REDUCTION, _MOST_LANCZOS_STEPS = 40, 0.01, 1000


class Done(NamedTuple):
    """A sweep that has ended."""

    energy: float
    discarded: float
    drift: float
    """The largest change of a bond's entropy."""
    is_final: bool
    """Whether later sweeps would be given no more."""


@dataclass(frozen=True)
class Schedule:
    max_bond: int | list[int]
    noise: list[float] | None
    cutoff: float | None
    lanczos_steps: int | None
    sweeps: int
    tolerance: float
    entropy_tolerance: float
    coupling: float

    @property
    def last_bond(self) -> int:
        return self.max_bond if isinstance(self.max_bond, int) else self.max_bond[-1]

    @property
    def likely_sweeps(self) -> int:
        return min(self.sweeps, len(self.noise or _NOISE) + 2)

    def plan(self, done: int, bond: int) -> Plan:
        """After so many sweeps, which have left this bond."""
        left, limit = self.sweeps - 1 - done, self.max_bond
        if isinstance(limit, int):
            while left and (half := (limit + 1) // 2) > max(bond, _FIRST_BOND - 1) * 1.05:
                limit, left = half, left - 1
        else:
            limit = limit[: done + 1][-1]
        noise = (self.noise or _NOISE)[: done + 1][-1]
        noise = 0.0 if self.noise is None and done + 1 == self.sweeps else noise
        lanczos = (self.lanczos_steps, 0.0) if self.lanczos_steps else (_LANCZOS_STEPS, _REDUCTION)
        return Plan(done + 1, limit, self.cutoff, noise, *lanczos)

    def is_final(self, plan: Plan, bond: int) -> bool:
        """Doubling is over once the state needs less than it may have."""
        if isinstance(self.max_bond, int):
            is_free = plan.max_bond == self.max_bond or bond < plan.max_bond
        else:
            is_free = plan.number >= len(self.max_bond)
        return is_free and (plan.number >= len(self.noise) if self.noise else not plan.noise)

    def is_settled(self, history: Sequence[Done]) -> bool:
        if len(history) < 2 or not (self.tolerance and (last := history[-1]).is_final):
            return False
        allowed = self.tolerance * max(abs(last.energy), self.coupling)
        is_still = last.drift <= self.entropy_tolerance
        return is_still and abs(last.energy - history[-2].energy) <= allowed


def checked_schedule(given: Mapping[str, Any]) -> Schedule:
    """From all of `dmrg`'s arguments."""
    model, max_bond, noise = given["model"], given["max_bond"], given["noise"]
    check_start(model, given["state"], given["callback"], "DMRG")
    bonds = [whole(each, "max_bond", 1) for each in _listed(max_bond, "max_bond")]
    noises = None if noise is None else [finite(x, "noise", 0, 1) for x in _listed(noise, "noise")]
    cutoff, steps, drift = given["cutoff"], given["lanczos_steps"], given["entropy_tolerance"]
    finite(given["checkpoint_s"], "checkpoint_s", 0)
    model.mpo()
    model.check_hermitian()
    return Schedule(
        max_bond=bonds if np.ndim(max_bond) else bonds[0],
        noise=noises,
        cutoff=None if cutoff is None else finite(cutoff, "cutoff", 0, 1),
        lanczos_steps=None
        if steps is None
        else whole(steps, "lanczos_steps", 2, _MOST_LANCZOS_STEPS),
        sweeps=whole(given["sweeps"], "sweeps", 1),
        tolerance=finite(given["tolerance"], "tolerance", 0),
        entropy_tolerance=math.inf if drift is None else finite(drift, "entropy_tolerance", 0),
        coupling=model.coupling,
    )


def _listed(value: Any, name: str) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    values = list(value) if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise InputError(f"{name} needs at least one value")
    return values

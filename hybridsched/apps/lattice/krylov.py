"""CG and BiCGStab. Norms are squared, and all members see the same bits of them.

Each solver is a generator. It yields its residual's norm whenever the solution, which is in
double precision, is up to date, and goes on for as long as it is asked.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hybridsched.apps.lattice.kernels import DOUBLE, SINGLE, is_half
from hybridsched.apps.lattice.later import Later, Number, known, quotient
from hybridsched.apps.lattice.systems import System

_DROP, _HALF_DROP = 1e-4, 1e-3  # of the norm from its peak, at which a precision is corrected
MOST_UNCHECKED = 200
# Between BiCGStab's residual and its shadow. Near the critical mass, starting again below these
# took the fewest iterations.
_LEAST_COSINES = {SINGLE: 1e-6, DOUBLE: 1e-7}
_LEAST_HALF_SHARE = 1e-2  # of the cosine of two random vectors
_LEAST_FIRST_COSINE = 1e-3  # in half precision, whose rounding hides a breakdown
_NEAR_GOAL = 4.0
_DRIFT = 4.0  # of the true norm over the iterated one, beyond which directions are worthless


@dataclass
class Counter:
    """Of the iterations of a whole solve."""

    most: int
    done: int = 0
    drifts: int = 0
    """How often a true residual was far above the iterated one, which rounding does."""

    @property
    def is_spent(self) -> bool:
        return self.done >= self.most


class _Refinement:
    """Reliable updates: the iteration adds to `step` and lowers `r`, both in a low precision.

    Now and then the step goes into x and r is computed anew, while the directions are kept.
    """

    def __init__(
        self, system: System, x: Any, b: Any, goal: float, dtype: Any, counter: Counter
    ) -> None:
        self.step, self.r = system.new(SINGLE if is_half(dtype) else dtype), system.new(dtype)
        self._system, self._x, self._b, self._product = system, x, b, system.new(DOUBLE)
        self._goal, self._counter, self.has_drifted = goal, counter, False
        self._drop = 0.0 if dtype == DOUBLE else _HALF_DROP if is_half(dtype) else _DROP
        self._peak, self._checked_at = 0.0, 0
        self._iterated: Number = 0.0
        self._unseen: tuple[Number, ...] = ()

    def look(self, norm: Number, *others: Number) -> list[Any]:
        """Counts an iteration, and gives the sizes of its numbers.

        Or those of the one before, so that a GPU has work while the host decides. That is not done
        in the first iteration from a new residual, where breakdowns are, nor near the goal.
        """
        earlier, self._unseen, self._iterated = self._unseen, (norm, *others), norm
        self._counter.done += 1
        if earlier and isinstance(norm, Later) and abs(known(earlier[0])) > _NEAR_GOAL * self._goal:
            return [abs(known(each)) for each in earlier]
        return [abs(known(each)) for each in self._unseen]

    def forget(self) -> None:
        self._unseen = ()

    def is_due(self, norm: float) -> bool:
        counter, self._peak = self._counter, max(self._peak, norm)
        is_late = counter.is_spent or counter.done - self._checked_at >= MOST_UNCHECKED
        return is_late or not max(self._goal, self._drop * self._peak) < norm < math.inf

    def update(self) -> float:
        """The true norm. A step that has overflowed is dropped."""
        system, iterated = self._system, abs(known(self._iterated))
        text = "x += step; step = 0" if math.isfinite(iterated) else "step = 0"
        system.do(text, x=self._x, step=self.step)
        system.apply(self._product, self._x)
        (self._peak,) = system.do("r = b - y; r.r", r=self.r, b=self._b, y=self._product)
        self._checked_at, self._unseen = self._counter.done, ()
        self.has_drifted = not self._peak < _DRIFT * iterated < math.inf
        self._counter.drifts += self.has_drifted
        return self._peak


def cg(
    system: System, x: Any, b: Any, goal: float, dtype: Any, counter: Counter
) -> Iterator[float]:
    """For a system S that is not definite, it is CG on S S†, whose residual is still that of S."""
    state, soon = _Refinement(system, x, b, goal, dtype, counter), system.soon
    r, step, p, q = state.r, state.step, system.new(dtype), system.new(dtype)
    t = p if system.is_definite else system.new(dtype)
    norm: Number = state.update()
    yield norm
    soon("p = r", p=p, r=r)
    while True:
        if system.is_definite:
            curvature = system.products(q, p, p)[0]
        else:
            curvature = system.products(t, p, p, dagger=True)[1]
            system.apply(q, t)
        alpha, before = quotient(norm, curvature), norm
        (norm,) = soon("r -= a*q; r.r", r=r, q=q, a=alpha)
        beta = quotient(norm, before)
        if state.is_due(*state.look(norm)):
            soon("x += a*t", x=step, t=t, a=alpha)
            before = abs(known(before))
            yield (norm := state.update())
            if not state.has_drifted:
                beta = norm / before
                overlap = system.do("r.p", r=r, p=p)[0] / norm
                soon("p = a*r + b*p", p=p, r=r, a=1 - beta * overlap, b=beta)
            else:
                soon("p = r", p=p, r=r)
        elif system.is_definite:
            soon("x += a*p; p = r + b*p", x=step, p=p, r=r, a=alpha, b=beta)
        else:
            soon("x += a*t; p = r + b*p", x=step, t=t, p=p, r=r, a=alpha, b=beta)


def bicgstab(
    system: System, x: Any, b: Any, goal: float, dtype: Any, counter: Counter
) -> Iterator[float]:
    state, soon = _Refinement(system, x, b, goal, dtype, counter), system.soon
    r, step = state.r, state.step
    shadow, p, v, t = (system.new(dtype) for _ in range(4))
    usual = _LEAST_COSINES.get(dtype, _LEAST_HALF_SHARE / math.sqrt(system.unknowns))
    norm: Number = state.update()
    yield norm
    while True:  # it starts again where it breaks down, as it does at once for a point source
        soon("shadow = r; p = r", shadow=shadow, p=p, r=r)
        rho = shadow_norm = abs(known(norm))
        least_cosine = max(usual, _LEAST_FIRST_COSINE * is_half(dtype))
        state.forget()
        while True:
            slope = system.products(v, p, shadow)[0]
            alpha = quotient(rho, slope)
            soon("r -= a*v", r=r, v=v, a=alpha)
            overlap, length = system.products(t, r, r)
            omega = quotient(overlap.conjugate(), length)
            text = "x += a*p + w*r; r -= w*t; r.r; shadow.r"
            norm, rho = soon(text, x=step, p=p, r=r, t=t, shadow=shadow, a=alpha, w=omega)
            seen_norm, seen_rho, seen_omega = state.look(norm, rho, omega)
            if state.is_due(seen_norm):
                yield (norm := state.update())
                if state.has_drifted:
                    break
                (rho,) = system.do("shadow.r", shadow=shadow, r=r)
                seen_norm, seen_rho = norm, abs(rho)
            if not seen_omega or seen_rho < least_cosine * math.sqrt(seen_norm * shadow_norm):
                break
            ratio, least_cosine = quotient(rho, slope), usual
            soon("p = r + b*p - c*v", p=p, r=r, v=v, b=quotient(ratio, omega), c=ratio)

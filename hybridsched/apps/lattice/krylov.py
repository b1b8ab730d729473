"""CG and BiCGStab. Norms are squared, and all members see the same bits of them.

Each solver is a generator. It yields its residual's norm whenever the solution, which is in
double precision, is up to date, and goes on for as long as it is asked.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hybridsched.apps.lattice.part import DOUBLE, SINGLE
from hybridsched.apps.lattice.systems import System

_DROP = 1e-4  # of the norm from its peak, at which single precision is corrected
MOST_UNCHECKED = 200
# Between BiCGStab's residual and its shadow. Near the critical mass, starting again below these
# took the fewest iterations.
_LEAST_COSINES = {SINGLE: 1e-7, DOUBLE: 1e-9}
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
    """Reliable updates: the iteration adds to `step` and lowers `r`, both in its own precision.

    Now and then the step goes into x and r is computed anew, while the directions are kept.
    """

    def __init__(
        self, system: System, x: Any, b: Any, goal: float, dtype: Any, counter: Counter
    ) -> None:
        self.step, self.r = system.new(dtype), system.new(dtype)
        self._system, self._x, self._b, self._product = system, x, b, system.new(DOUBLE)
        self._goal, self._counter, self.has_drifted = goal, counter, False
        self._drop = 0.0 if dtype == DOUBLE else _DROP
        self._peak, self._checked_at, self._iterated = 0.0, 0, 0.0

    def is_due(self, norm: float) -> bool:
        """Counts an iteration."""
        counter, self._peak = self._counter, max(self._peak, norm)
        counter.done, self._iterated = counter.done + 1, norm
        is_late = counter.is_spent or counter.done - self._checked_at >= MOST_UNCHECKED
        return is_late or not max(self._goal, self._drop * self._peak) < norm < math.inf

    def update(self) -> float:
        """The true norm. A step that has overflowed is dropped."""
        system, is_sound = self._system, math.isfinite(self._iterated)
        system.do("x += step; step = 0" if is_sound else "step = 0", x=self._x, step=self.step)
        system.apply(self._product, self._x)
        (self._peak,) = system.do("r = b - y; r.r", r=self.r, b=self._b, y=self._product)
        self._checked_at = self._counter.done
        self.has_drifted = not self._peak < _DRIFT * self._iterated < math.inf
        self._counter.drifts += self.has_drifted
        return self._peak


def cg(
    system: System, x: Any, b: Any, goal: float, dtype: Any, counter: Counter
) -> Iterator[float]:
    """For a system S that is not definite, it is CG on S S†, whose residual is still that of S."""
    state, do = _Refinement(system, x, b, goal, dtype, counter), system.do
    r, step, p, q = state.r, state.step, system.new(dtype), system.new(dtype)
    t = p if system.is_definite else system.new(dtype)
    yield (norm := state.update())
    do("p = r", p=p, r=r)
    while True:
        if system.is_definite:
            system.apply(q, p)
            curvature = do("p.q", p=p, q=q)[0].real
        else:
            system.apply(t, p, dagger=True)
            system.apply(q, t)
            (curvature,) = do("t.t", t=t)
        alpha, before = norm / curvature, norm
        (norm,) = do("r -= a*q; r.r", r=r, q=q, a=alpha)
        if state.is_due(norm):
            do("x += a*t", x=step, t=t, a=alpha)
            yield (norm := state.update())
            if not state.has_drifted:
                beta = norm / before
                overlap = do("r.p", r=r, p=p)[0] / norm
                do("p = a*r + b*p", p=p, r=r, a=1 - beta * overlap, b=beta)
            else:
                do("p = r", p=p, r=r)
        elif system.is_definite:
            do("x += a*p; p = r + b*p", x=step, p=p, r=r, a=alpha, b=norm / before)
        else:
            do("x += a*t; p = r + b*p", x=step, t=t, p=p, r=r, a=alpha, b=norm / before)


def bicgstab(
    system: System, x: Any, b: Any, goal: float, dtype: Any, counter: Counter
) -> Iterator[float]:
    state, do = _Refinement(system, x, b, goal, dtype, counter), system.do
    r, step = state.r, state.step
    shadow, p, v, t = (system.new(dtype) for _ in range(4))
    least_cosine = _LEAST_COSINES[dtype]
    yield (norm := state.update())
    while True:  # it starts again where it breaks down, as it does at once for a point source
        do("shadow = r; p = r", shadow=shadow, p=p, r=r)
        rho, shadow_norm = norm, norm
        while True:
            system.apply(v, p)
            alpha, before = rho / do("shadow.v", shadow=shadow, v=v)[0], rho
            do("r -= a*v", r=r, v=v, a=alpha)
            system.apply(t, r)
            overlap, length = do("t.r; t.t", t=t, r=r)
            omega = overlap / length if length else 0.0
            text = "x += a*p + w*r; r -= w*t; r.r; shadow.r"
            norm, rho = do(text, x=step, p=p, r=r, t=t, shadow=shadow, a=alpha, w=omega)
            if state.is_due(norm):
                yield (norm := state.update())
                if state.has_drifted:
                    break
                (rho,) = do("shadow.r", shadow=shadow, r=r)
            if not omega or abs(rho) < least_cosine * math.sqrt(norm * shadow_norm):
                break
            beta = rho / before * alpha / omega
            do("p = r + b*p - c*v", p=p, r=r, v=v, b=beta, c=beta * omega)

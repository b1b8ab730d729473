"""A solve on one member: which solvers run, and when they have converged or never will."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from hybridsched.apps.lattice import krylov
from hybridsched.apps.lattice.fermions import Staggered
from hybridsched.apps.lattice.geometry import EVEN, ODD
from hybridsched.apps.lattice.part import DOUBLE, SINGLE, Part
from hybridsched.apps.lattice.systems import Normal, Schur, System

_SINGLE_REACH = 1e-12  # the squared relative residual that single precision gets to by itself
_MARGIN = 0.8  # of the squared goal, for the rounding that follows the last iteration
_MOST_DRIFTS = 8  # without a gain
_PATIENCE = 500  # iterations without a gain, after which "auto" leaves BiCGStab for CG

Solver = Callable[..., Iterator[float]]
Steps = Generator[float, None, float]
"""Yields the relative residual wherever a checkpoint may be taken, and returns the last."""


@dataclass(frozen=True)
class Request:
    tolerance: float
    method: str
    precision: str
    max_iterations: int
    shifts: tuple[float, ...] | None = None

    @property
    def dtype(self) -> Any:
        return DOUBLE if self.precision == "double" else SINGLE


class Solve:
    """`xs` are the solutions for the source `b`, on both parities. Any value is a sound start."""

    def __init__(self, part: Part, request: Request, b: Any, xs: list[Any] | None) -> None:
        self.counter, self.method = krylov.Counter(request.max_iterations), request.method
        self._part, self._request, self._b, self._is_fresh = part, request, b, xs is None
        self.xs = xs or [part.new(DOUBLE, 2) for _ in request.shifts or [0]]
        (self._norm,) = part.do("b.b", b=b)
        self._goal = _MARGIN * request.tolerance**2 * self._norm

    def steps(self) -> Steps:
        shifts = self._request.shifts
        if self.method == "auto":
            self.method = (
                "cg" if shifts or isinstance(self._part.fermion, Staggered) else "bicgstab"
            )
        if not self._norm:
            for x in self.xs:
                x.fill(0)
            return 0.0
        return (yield from self._shifted(shifts) if shifts else self._plain())

    def _plain(self) -> Steps:
        part, schur, (x,) = self._part, Schur(self._part), self.xs
        even, source = part.halves(x)[EVEN], schur.source(self._b)
        is_tentative = self._request.method == "auto" and self.method == "bicgstab"
        solver = krylov.cg if self.method == "cg" else krylov.bicgstab
        patience = _PATIENCE if is_tentative else math.inf
        residual = yield from self._converge(solver, schur, even, source, patience)
        if is_tentative and not (residual <= self._request.tolerance or self.counter.is_spent):
            self.method = "cg"
            if not residual < 1:
                even.fill(0)
            yield from self._converge(krylov.cg, schur, even, source)
        schur.complete(x, self._b)
        product = part.new(DOUBLE, 2)
        part.apply(product, x)
        return self._relative(part.do("y -= b; y.y", y=product, b=self._b)[0])

    def _shifted(self, shifts: tuple[float, ...]) -> Steps:
        """One Krylov space takes all as far as its precision allows, and CG then finishes each."""
        part, parities, b, xs = self._part, [EVEN, ODD], self._b, self.xs
        if isinstance(part.fermion, Staggered):
            parities = [x for x in parities if part.do("b.b", b=part.halves(b)[x])[0]]
        if len(parities) == 1:
            b, *xs = (part.halves(each)[parities[0]] for each in (b, *xs))
        system, dtype = Normal(part, parities), self._request.dtype
        if self._is_fresh:
            system.shift = min(shifts)
            above = [each - system.shift for each in shifts]
            goal = max(self._goal, _SINGLE_REACH * self._norm * (dtype == SINGLE))
            norms = krylov.multishift(system, xs, b, above, goal, dtype, self.counter)
            yield from map(self._relative, norms)
        residuals = []
        for system.shift, x in zip(shifts, xs):
            residuals.append((yield from self._converge(krylov.cg, system, x, b)))
        return max(residuals, key=lambda each: math.inf if math.isnan(each) else each)

    def _converge(
        self, solver: Solver, system: System, x: Any, b: Any, patience: float = math.inf
    ) -> Steps:
        """It gives up after so many iterations without a gain, or where rounding allows none.

        If that is the rounding of single precision, double takes over.
        """
        counter, best, best_at = self.counter, math.inf, self.counter.done
        for dtype in dict.fromkeys((self._request.dtype, DOUBLE)):
            drifts = counter.drifts
            for norm in solver(system, x, b, self._goal, dtype, counter):
                if norm < best / 2:
                    best, best_at, drifts = norm, counter.done, counter.drifts
                is_late = counter.is_spent or counter.done - best_at > patience
                if is_late or not self._goal < norm < math.inf:
                    return self._relative(norm)
                if counter.drifts - drifts > _MOST_DRIFTS:
                    break
                yield self._relative(norm)
        return self._relative(norm)

    def _relative(self, norm: float) -> float:
        return math.sqrt(norm / self._norm)

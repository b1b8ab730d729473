"""A solve on one member: which solvers run, and when they have converged or never will."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridsched.apps.lattice import krylov
from hybridsched.apps.lattice.fermions import Staggered
from hybridsched.apps.lattice.geometry import EVEN, ODD
from hybridsched.apps.lattice.kernels import DOUBLE, PRECISIONS, SINGLE, is_half
from hybridsched.apps.lattice.multishift import Multishift
from hybridsched.apps.lattice.part import Part
from hybridsched.apps.lattice.results import slice_sizes
from hybridsched.apps.lattice.systems import Normal, Schur, System

SPENT, ROUNDING, BREAKDOWN = "spent", "rounding", "breakdown"
"""Why a solve may end above its tolerance."""

# Norms are squared, and so are the three ratios of them here.
_SINGLE_REACH = 1e-12  # that single precision gets to by itself
_NEAR_ROUNDING = 1e-16
_MARGIN = 0.8  # of the goal, for the rounding that follows the last iteration
_SCHUR_REACH = 2e-14  # over the diagonal: the residual that the Schur complement's rounding allows
_MOST_DRIFTS = 8  # without a gain
_PATIENCE, _HALF_PATIENCE = 500, 250  # iterations without a gain
_LEAST_HALF_SITES = 2**18  # of a member; with fewer, a GPU waits for its launches anyway
_SLICE_SLACK, _LOOSEST_SLICE = 1e4, 1e-2  # a time slice's own tolerance, from that of the whole
_LEAST_NORM = 1e-270  # of a slice, near where its residual's underflows

Solver = Callable[..., Iterator[float]]
Steps = Generator[float, None, float]
"""Yields a residual's norm wherever a checkpoint may be taken, and returns the last."""


@dataclass(frozen=True)
class Request:
    tolerance: float
    method: str
    precision: str
    max_iterations: int
    shifts: tuple[float, ...] | None = None
    by_slices: bool = False
    """Whether each time slice must be accurate, however small it is."""


class Solve:
    """Improves `xs`, which like the source `b` have both parities. Any value is a sound start."""

    def __init__(self, part: Part, request: Request, b: Any, xs: list[Any], done: int) -> None:
        self.counter, self.method = krylov.Counter(request.max_iterations, done), request.method
        self.failure: str | None = None
        (self.norm,) = part.do("b.b", b=b)
        self._part, self._request, self._b, self._xs = part, request, b, xs
        self._goal = request.tolerance**2 * self.norm
        if (lowest := request.precision) == "mixed":
            lowest = "half" if math.prod(part.problem.cut.box) >= _LEAST_HALF_SITES else "single"
        self._dtypes = dict.fromkeys(part.dtypes[x] for x in PRECISIONS[PRECISIONS.index(lowest) :])
        if not self.norm:
            for x in xs:
                x.fill(0)

    def solutions(self) -> list[Any]:
        """As they stand. All members must ask together."""
        return self._xs

    def state(self) -> Any:
        """On the host: what else a restart needs, so as not to lose ground."""
        return None

    def _converge(
        self, solver: Solver, system: System, x: Any, b: Any, goal: float, is_tentative: bool
    ) -> Steps:
        """Where a precision's rounding allows no gain, the next takes over."""
        counter, best, first = self.counter, math.inf, 0.0
        start = best_at = counter.done
        for dtype in self._dtypes:
            drifts = at_first = counter.drifts
            for norm in solver(system, x, b, _MARGIN * goal, dtype, counter):
                if norm < best / 2:
                    best, best_at, drifts, first = norm, counter.done, counter.drifts, first or norm
                idle = counter.done - best_at
                is_stalled = best < _NEAR_ROUNDING * self.norm and idle > best_at - start
                is_late = idle > _PATIENCE and (is_tentative or is_stalled) and not is_half(dtype)
                if is_late or counter.is_spent or not _MARGIN * goal < norm < math.inf:
                    return norm
                if counter.drifts - drifts > _MOST_DRIFTS:
                    break
                has_drifted = counter.drifts > at_first + 1  # the first residual counts as one
                if is_half(dtype) and (has_drifted or idle > max(_HALF_PATIENCE, best_at - start)):
                    best_at = counter.done
                    break
                yield norm
            if solver is krylov.bicgstab and norm > first:  # it has diverged from its start at zero
                x.fill(0)
        return norm

    def _fail(self, norm: float) -> None:
        is_near = norm < math.sqrt(_NEAR_ROUNDING) * self.norm
        self.failure = SPENT if self.counter.is_spent else ROUNDING if is_near else BREAKDOWN


class PlainSolve(Solve):
    """In rounds, each of which corrects x by a solve of the Schur complement for its residual.

    One round mostly does. More get past that complement's rounding, and reach far time slices.
    """

    def __init__(self, part: Part, request: Request, b: Any, xs: list[Any], done: int) -> None:
        super().__init__(part, request, b, xs, done)
        self._schur, self._r, self._step = Schur(part), part.new(DOUBLE, 2), part.new(DOUBLE, 2)
        self._scale = 0.0
        """Of the round that is under way, whose source has the norm of b."""
        if self.method == "auto":
            self.method = "cg" if self._schur.is_definite else "bicgstab"

    def steps(self) -> Steps:
        part, (x,), r, before = self._part, self._xs, self._r, math.inf
        while True:
            part.apply(r, x)
            (norm,) = part.do("r = b - r; r.r", r=r, b=self._b)
            if norm > self._goal or math.isnan(norm):
                wanted, share = norm, self._goal / norm
            elif self._request.by_slices and (wanted := self._keep_rough_slices(x, r, norm)):
                share = min(self._request.tolerance, _LOOSEST_SLICE**2) ** 2
            else:
                return norm
            if self.counter.is_spent or not wanted < before / 2:
                self._fail(norm)
                return norm
            before, self._scale = wanted, math.sqrt(wanted / self.norm)
            part.do("r = a*r; step = 0", r=r, step=self._step, a=1 / self._scale)
            for within in self._round(share):
                yield norm if norm <= self._goal else within * self._scale**2
            self._add_step(x)
            self._scale = 0.0

    def solutions(self) -> list[Any]:
        if not self._scale:
            return self._xs
        self._add_step(x := self._xs[0].copy())
        return [x]

    def _round(self, share: float) -> Iterator[float]:
        schur, even = self._schur, self._part.halves(self._step)[EVEN]
        reach = _SCHUR_REACH / min(abs(self._part.fermion.diagonal), 1.0)
        source, goal = schur.source(self._r), max(share, reach**2) * self.norm
        if self.method == "bicgstab":
            is_tentative = self._request.method == "auto"
            solving = self._converge(krylov.bicgstab, schur, even, source, goal, is_tentative)
            norm = yield from solving
            is_done = norm <= max(goal, _NEAR_ROUNDING * self.norm) or self.counter.is_spent
            if is_done or not is_tentative:
                return
            self.method = "cg"
            if not norm < self.norm:
                even.fill(0)
        yield from self._converge(krylov.cg, schur, even, source, goal, False)

    def _add_step(self, x: Any) -> None:
        self._schur.complete(self._step, self._r)
        self._part.do("x += a*step", x=x, step=self._step, a=self._scale)

    def _keep_rough_slices(self, x: Any, r: Any, norm: float) -> float:
        """Zeroes the residual where it is small beside x, and gives the norm of the rest.

        Otherwise the rounding near the source would hide all that is 1e-16 of it.
        """
        part, tolerance = self._part, min(_SLICE_SLACK * self._request.tolerance, _LOOSEST_SLICE)
        sizes = slice_sizes(part.member.sum(part.squares_by_time(x)))
        bounds = (tolerance * max(abs(part.fermion.diagonal), 1.0)) ** 2
        bounds *= np.maximum(sizes, _LEAST_NORM)
        if norm <= bounds.min():
            return 0.0
        errors = part.member.sum(part.squares_by_time(r))
        part.scale_by_time(r, is_rough := errors > bounds / 100)
        return float(errors[is_rough].sum()) if (errors > bounds).any() else 0.0


class ShiftedSolve(Solve):
    """One Krylov space takes all shifts as far as its precision allows, and CG finishes each."""

    _shared: Multishift | None = None

    def steps(self, saved: Any = None, is_fresh: bool = True) -> Steps:
        part, parities, b, xs = self._part, [EVEN, ODD], self._b, self._xs
        shifts, counter = self._request.shifts or (), self.counter
        dtype = DOUBLE if self._request.precision == "double" else SINGLE
        if isinstance(part.fermion, Staggered) and self.norm:
            parities = [x for x in parities if part.do("b.b", b=part.halves(b)[x])[0]]
        if len(parities) == 1:
            b, *xs = (part.halves(each)[parities[0]] for each in (b, *xs))
        system = Normal(part, parities)
        if is_fresh or saved:
            system.shift = min(shifts)
            above = [each - system.shift for each in shifts]
            goal = max(_MARGIN * self._goal, _SINGLE_REACH * self.norm * (dtype == SINGLE))
            self._shared = Multishift(system, b, above, dtype, saved)
            yield from self._shared.steps(xs, goal, counter)
            self._shared = None
        norms, is_spent = [], is_fresh and counter.is_spent
        for system.shift, x in zip(shifts, xs):
            counter.most = counter.done + self._request.max_iterations * (not is_spent)
            norms.append((yield from self._converge(krylov.cg, system, x, b, self._goal, False)))
            if not norms[-1] <= self._goal:
                self._fail(norms[-1])
                is_spent = is_spent or counter.is_spent
        return float(np.max(norms))

    def state(self) -> Any:
        return self._shared and self._shared.state()

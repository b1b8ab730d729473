"""A Dirac operator that stays on its devices, as its caller sees it."""

import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np

import hybridsched as hs
from hybridsched.apps.lattice import commands
from hybridsched.apps.lattice.arguments import (
    as_boundaries,
    as_request,
    as_shifts,
    as_site,
    check_lattice,
)
from hybridsched.apps.lattice.checks import Four, as_choice, as_complex, written
from hybridsched.apps.lattice.costs import stencil
from hybridsched.apps.lattice.crew import Crew
from hybridsched.apps.lattice.fermions import Fermion
from hybridsched.apps.lattice.gauge import as_gauge
from hybridsched.apps.lattice.geometry import Cut
from hybridsched.apps.lattice.kernels import PRECISIONS
from hybridsched.apps.lattice.part import Problem
from hybridsched.apps.lattice.results import ConvergenceError, Pion, Progress, Solution
from hybridsched.apps.lattice.solving import BREAKDOWN, ROUNDING, SPENT, Request
from hybridsched.checks import check_callback, real, whole
from hybridsched.errors import InputError

Monitor = Callable[[Progress], object]

_MOST_SITES_PER_MEMBER = 2**27  # so that a table's entries fit 32 bits
_ADVICE = {
    SPENT: "raise the iterations or the mass",
    ROUNDING: "rounding allows no less, so raise the tolerance",
    BREAKDOWN: "the operator may be singular, so change the mass",
}


class Dirac:
    """The operator of a `fermion` on a gauge field, resident in a group until it is closed.

    `antiperiodic` names the axes that are. The cost model chooses the kind of device, the `grid`
    of domains and the number of `members` that hold them, unless they are given. A solve keeps
    a checkpoint every `checkpoint_s`, and goes on from it if a `cluster` loses a worker.
    """

    def __init__(
        self,
        gauge: Any,
        fermion: Fermion,
        *,
        antiperiodic: str = "t",
        grid: Any = None,
        members: int | None = None,
        checkpoint_s: float = 30.0,
        device: str = "auto",
        memory_limit: int | str | None = None,
        cluster: Any = None,
    ) -> None:
        gauge, signs = as_gauge(gauge), as_boundaries(antiperiodic)
        self.shape: Four = gauge.shape[:4]
        self.fermion, load = fermion, stencil(self.shape, fermion)
        self._checkpoint_s = real(checkpoint_s, "checkpoint_s", 0, math.inf)
        place: dict[str, Any] = {"memory_limit": memory_limit, "cluster": cluster}
        grid = check_lattice(self.shape, grid)
        self.decomposition = chosen = hs.decompose(
            load, grid=grid, members=members, device=device, **place
        )
        if (sites := load.sites // chosen.size) > _MOST_SITES_PER_MEMBER:
            raise InputError(
                f"a member holds at most {_MOST_SITES_PER_MEMBER:,} sites, not {sites:,}"
            )
        place |= {"device": chosen.device, "name": "lattice", "nbytes": chosen.nbytes}
        problem = Problem(fermion, Cut(self.shape, chosen.grid, chosen.members), signs)
        self._crew = Crew(hs.Group(chosen.size, **place), gauge.copy(), problem)
        self._lock = threading.Lock()
        self._user: int | None = None
        self._has_shifts = False

    @property
    def field_shape(self) -> tuple[int, ...]:
        """The lattice's, then the spin for Wilson fermions, then the colour."""
        return (*self.shape, *self.fermion.site_shape)

    @property
    def devices(self) -> tuple[str, ...]:
        """Of each member."""
        return self._crew.group.devices

    @property
    def link_bytes(self) -> dict[str, int]:
        """What a site's hops read of links, in "half", "single" and "double" precision."""
        return dict(self._crew.link_bytes)

    @property
    def checkpoint(self) -> np.ndarray | None:
        """The last one's x, of a solve that is under way or was cut short; also after `close`."""
        if not (saved := self._crew.checkpoints):
            return None
        xs = self._crew.joined([each.boxes for each in saved], leading=1).copy()
        return xs if self._has_shifts else xs[0]

    def apply(self, field: Any, *, dagger: bool = False) -> np.ndarray:
        """The operator, or its adjoint, times a field."""
        return self._crew.joined(self._each(commands.apply, field, bool(dagger)))

    def hop(
        self,
        field: Any,
        power: int = 1,
        *,
        precision: str = "double",
        report: Callable[[float], object] | None = None,
    ) -> np.ndarray:
        """A power of the operator without its diagonal, times a field.

        `report` is called with the seconds that the members took, without moving the fields.
        """
        precision = as_choice(precision, "precision", PRECISIONS)
        check_callback(report, "report", "callable")
        results = self._each(commands.hop, field, whole(power, "power", 0), precision)
        if report:
            report(max(each.seconds for each in results))
        return self._crew.joined([each.field for each in results])

    def solve(
        self,
        source: Any,
        *,
        guess: Any = None,
        method: str = "auto",
        tolerance: float = 1e-10,
        precision: str = "mixed",
        max_iterations: int = 20_000,
        monitor: Monitor | None = None,
    ) -> Solution:
        """Solve M x = source, with even-odd preconditioning, by "cg" or "bicgstab".

        `monitor` is called with the progress every `checkpoint_s`.
        """
        request = as_request(tolerance, method, precision, max_iterations)
        guesses = None if guess is None else self._boxes(guess, "the guess")
        return self._solution(request, self._boxes(source, "the source"), guesses, monitor)

    def solve_shifted(
        self,
        source: Any,
        shifts: Iterable[float],
        *,
        tolerance: float = 1e-10,
        precision: str = "double",
        max_iterations: int = 20_000,
        monitor: Monitor | None = None,
    ) -> Solution:
        """Solve (M†M + shift) x = source by multi-shift CG. The first axis of x is the shift."""
        request = as_request(tolerance, "cg", precision, max_iterations, as_shifts(shifts))
        return self._solution(request, self._boxes(source, "the source"), None, monitor)

    def pion(
        self,
        site: Any = (0, 0, 0, 0),
        *,
        method: str = "auto",
        tolerance: float = 1e-12,
        precision: str = "mixed",
        max_iterations: int = 20_000,
        monitor: Monitor | None = None,
    ) -> Pion:
        """Solve for a point source of each spin and colour.

        Each time slice is made accurate, however small it is. `monitor` is also called at the end
        of each solve.
        """
        request = replace(as_request(tolerance, method, precision, max_iterations), by_slices=True)
        site, correlator, solves = as_site(site, self.shape), np.zeros(self.shape[3]), []
        for component in range(math.prod(self.fermion.site_shape)):
            sources = [commands.Point(site, component)] * self.decomposition.size
            outcome = self._solve(request, sources, None, commands.squares_by_time, monitor)
            progress, failure, shares = outcome
            _check_converged(request, progress, failure, None)
            correlator += np.sum(shares, 0)
            solves.append(progress)
            if monitor:
                monitor(progress)
        return Pion(correlator, tuple(solves))

    def close(self) -> None:
        """Free what the members hold."""
        self._crew.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        grid, places = written(self.decomposition.grid), ", ".join(dict.fromkeys(self.devices))
        return f"<Dirac of {self.fermion} on {written(self.shape)}, cut {grid}, on {places}>"

    def _boxes(self, value: Any, name: str) -> list[np.ndarray]:
        field = as_complex(value, name)
        if field.shape != self.field_shape:
            raise InputError(f"{name} must have the shape {self.field_shape}, not {field.shape}")
        return self._crew.boxes(field)

    def _each(self, command: Callable[..., Any], field: Any, *arguments: Any) -> list[Any]:
        crew, boxes = self._crew, self._boxes(field, "the field")
        return self._alone(crew.surviving, lambda: crew.group.run(command, *arguments, each=boxes))

    def _solve(
        self, request: Request, sources: Any, guesses: Any, collect: Any, monitor: Monitor | None
    ) -> tuple[Progress, str | None, list[Any]]:
        def solve() -> Any:
            self._has_shifts = bool(request.shifts)
            return self._crew.solve(request, sources, guesses, collect, self._checkpoint_s, monitor)

        check_callback(monitor, "monitor", "callable")
        return self._alone(solve)

    def _solution(
        self, request: Request, sources: Any, guesses: Any, monitor: Monitor | None
    ) -> Solution:
        outcome = self._solve(request, sources, guesses, commands.solutions, monitor)
        progress, failure, boxes = outcome
        xs = self._crew.joined(boxes, leading=1)
        solution = Solution(**asdict(progress), x=xs if request.shifts else xs[0])
        _check_converged(request, progress, failure, solution)
        return solution

    def _alone(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The members hold one solve at a time, so calls from several threads take turns."""
        if self._user == threading.get_ident():
            raise InputError("a monitor cannot use the operator that is solving")
        with self._lock:
            self._user = threading.get_ident()
            try:
                return function(*arguments)
            finally:
                self._user = None


def _check_converged(
    request: Request, progress: Progress, failure: str | None, solution: Solution | None
) -> None:
    if failure is None:
        return
    advice = _ADVICE[failure] + ", or use cg" * (failure != ROUNDING and progress.method != "cg")
    state = f"above the tolerance {request.tolerance:g}"
    if progress.residual <= request.tolerance:
        state = "but the far time slices are not yet accurate"
    raise ConvergenceError(
        f"{progress.method} did not converge: after {progress.iterations:,} iterations the "
        f"residual is {progress.residual:.3g}, {state}; {advice}",
        solution,
    )

"""What the caller has the members of its group do."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hybridsched.apps.lattice.checks import Four
from hybridsched.apps.lattice.geometry import EVEN, ODD
from hybridsched.apps.lattice.kernels import Kernels
from hybridsched.apps.lattice.part import DOUBLE, SINGLE, Part, Problem, on_host
from hybridsched.apps.lattice.solving import Request, Solve, Steps


class Point(NamedTuple):
    """A source that members make themselves. Its component is in their order."""

    site: Four
    component: int


class Applied(NamedTuple):
    field: np.ndarray
    seconds: float


class Leg(NamedTuple):
    """Where a solve stands after a stretch of iterations."""

    is_last: bool
    residual: float
    iterations: int
    seconds: float
    method: str
    checkpoint: list[np.ndarray] | None


@dataclass
class _Running:
    solve: Solve
    steps: Steps
    scale: float
    """The source was divided by this, to suit the range of single precision."""


def set_up(member: Any, gauge: np.ndarray, problem: Problem) -> dict[str, int]:
    """Gives the bytes of a site's links in each precision."""
    member.state["part"] = part = Part(member, kernels_for(member), gauge, problem)
    return {"single": part.link_bytes(SINGLE), "double": part.link_bytes(DOUBLE)}


def kernels_for(member: Any) -> Kernels:
    if member.device == "gpu":
        from hybridsched.apps.lattice.gpu import Gpu

        return Gpu()
    from hybridsched.apps.lattice.cpu import Cpu

    return Cpu(member.threads)


def apply(member: Any, box: np.ndarray, dagger: bool) -> np.ndarray:
    part = member.state["part"]
    out = part.new(DOUBLE, 2)
    part.apply(out, part.scattered(box), dagger)
    return part.gathered(out)


def hop(member: Any, box: np.ndarray, power: int, precision: str) -> Applied:
    part, dtype = member.state["part"], SINGLE if precision == "single" else DOUBLE
    field, out = part.scattered(box, dtype), part.new(dtype, 2)
    out.fill(0)  # so that the clock does not count the system's zeroing of new pages
    start_s = _together(part)
    for _ in range(power):
        member.check()
        outs, halves = part.halves(out), part.halves(field)
        for parity in (EVEN, ODD):
            part.hop(outs[parity], parity, halves[1 - parity], 1.0)
        field, out = out, field
    seconds = _together(part) - start_s
    return Applied(part.gathered(field), seconds)


def begin(
    member: Any,
    inputs: tuple[np.ndarray | Point, np.ndarray | None, Sequence[np.ndarray] | None],
    request: Request,
    iterations: int,
) -> None:
    """The inputs are the source, a guess and a checkpoint, which has had so many iterations."""
    part, (source, guess, checkpoint) = member.state["part"], inputs
    member.state.pop("running", None)
    if isinstance(source, Point):
        b, scale = _point_source(part, source), 1.0
    else:
        b = part.scattered(source)
        scale = float(member.sum(abs(b).max() / member.size)) or 1.0
        b /= scale
    xs = None if guess is None else [part.scattered(guess) / scale]
    if checkpoint is not None:
        xs = [part.xp.array(each) for each in checkpoint]
    solve = Solve(part, request, b, xs)
    solve.counter.done = iterations
    member.state["running"] = _Running(solve, solve.steps(), scale)


def advance(member: Any, seconds: float, saves: bool) -> Leg:
    """Iterates for about so long. The solver keeps its directions, so a pause costs it nothing."""
    part, running = member.state["part"], member.state["running"]
    solve, is_last, start_s = running.solve, False, _together(part)
    with np.errstate(all="ignore"):  # the solvers look for breakdowns themselves
        try:
            residual = next(running.steps)
            while not member.sum(time.perf_counter() - start_s >= seconds):
                residual = next(running.steps)
        except StopIteration as end:
            is_last, residual = True, end.value
    spent_s = time.perf_counter() - start_s
    checkpoint = [on_host(x) for x in solve.xs] if saves and not is_last else None
    return Leg(is_last, residual, solve.counter.done, spent_s, solve.method, checkpoint)


def solutions(member: Any) -> np.ndarray:
    part, running = member.state["part"], member.state.pop("running")
    boxes = np.stack([part.gathered(x) for x in running.solve.xs])
    boxes *= running.scale
    return boxes


def squares_by_time(member: Any) -> np.ndarray:
    """This member's share of the sum of |x|² on each time slice, for a point source."""
    part, (x,) = member.state["part"], member.state.pop("running").solve.xs
    rows, length = part.by_site(x), part.problem.cut.shape[3]
    squares = on_host((rows.real**2 + rows.imag**2).sum(2))
    pairs = zip(part.sites, squares)
    return np.sum([np.bincount(s.coordinates[3], w[: len(s.places)], length) for s, w in pairs], 0)


def _point_source(part: Part, point: Point) -> Any:
    b, parity, tile = part.new(DOUBLE, 2), sum(point.site) % 2, part.kernels.tile
    is_here = np.equal(part.sites[parity].coordinates.T, point.site).all(1)
    for number in np.flatnonzero(is_here).tolist():
        tiles = part.halves(b)[parity].reshape(-1, part.components, tile)
        tiles[number // tile, point.component, number % tile] = 1
    return b


def _together(part: Part) -> float:
    """The time at which every member's device has done its work."""
    part.kernels.wait()
    part.member.sum(0)
    return time.perf_counter()

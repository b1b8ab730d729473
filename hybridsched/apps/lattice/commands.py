"""What the caller has the members of its group do."""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hybridsched.apps.lattice.checks import Four
from hybridsched.apps.lattice.geometry import EVEN, ODD
from hybridsched.apps.lattice.kernels import DOUBLE, SINGLE, Kernels
from hybridsched.apps.lattice.part import Part, Problem
from hybridsched.apps.lattice.solving import PlainSolve, Request, ShiftedSolve, Solve, Steps

_LEAST_SCALE = 1e-300  # whose inverse is finite


class Point(NamedTuple):
    """A source that members make themselves. Its component is in their order."""

    site: Four
    component: int


class Applied(NamedTuple):
    field: np.ndarray
    seconds: float


class Checkpoint(NamedTuple):
    boxes: np.ndarray
    """A member's part of each solution."""
    state: Any


class Leg(NamedTuple):
    """Where a solve stands after a stretch of iterations. The last has no checkpoint."""

    residual: float
    iterations: int
    seconds: float
    method: str
    failure: str | None
    checkpoint: Checkpoint | None


@dataclass
class _Running:
    solve: Solve
    steps: Steps
    scale: float
    """The source was divided by this, so that its norm is in range."""

    def boxes(self, part: Part) -> np.ndarray:
        boxes = np.stack([part.gathered(x) for x in self.solve.solutions()])
        boxes *= self.scale
        return boxes


def set_up(member: Any, gauge: np.ndarray, problem: Problem) -> dict[str, int]:
    """Gives the bytes of a site's links in each precision."""
    member.state["part"] = part = Part(member, kernels_for(member), gauge, problem)
    return part.link_bytes()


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
    part = member.state["part"]
    field = part.converted(part.scattered(box), part.dtypes[precision])
    out = part.new(field.dtype, 2)
    out.fill(0)  # so that the clock does not count the system's zeroing of new pages
    start_s = _together(part)
    for _ in range(power):
        member.check()
        outs, halves = part.halves(out), part.halves(field)
        for parity in (EVEN, ODD):
            part.hop(outs[parity], parity, halves[1 - parity], 1.0)
        field, out = out, field
    seconds = _together(part) - start_s
    field = part.converted(field, DOUBLE if precision == "double" else SINGLE)
    return Applied(part.gathered(field), seconds)


def begin(
    member: Any,
    inputs: tuple[np.ndarray | Point, Checkpoint | None],
    request: Request,
    iterations: int,
) -> None:
    """The inputs are the source and a checkpoint, which has had so many iterations."""
    part, (source, saved) = member.state["part"], inputs
    member.state.pop("running", None)
    if isinstance(source, Point):
        b, scale = _point_source(part, source), 1.0
    else:
        b = part.scattered(source)
        scale = max(float(member.sum(abs(b).max() / member.size)), _LEAST_SCALE)
        b /= scale
    if saved is None:
        xs = [part.new(DOUBLE, 2) for _ in request.shifts or [0]]
    else:
        with np.errstate(over="ignore"):  # a guess for a zero source, which the solve drops
            xs = [part.scattered(each) / scale for each in saved.boxes]
    if request.shifts:
        shifted = ShiftedSolve(part, request, b, xs, iterations)
        running = _Running(shifted, shifted.steps(saved and saved.state, saved is None), scale)
    else:
        plain = PlainSolve(part, request, b, xs, iterations)
        running = _Running(plain, plain.steps(), scale)
    member.state["running"] = running


def advance(member: Any, seconds: float) -> Leg:
    """Iterates for about so long. The solver keeps its directions, so a pause costs it nothing."""
    part, running = member.state["part"], member.state["running"]
    solve, is_last, start_s = running.solve, False, _together(part)
    with np.errstate(all="ignore"):  # the solvers look for breakdowns themselves
        try:
            norm = next(running.steps)
            while not member.sum(time.perf_counter() - start_s >= seconds):
                norm = next(running.steps)
        except StopIteration as end:
            is_last, norm = True, end.value
        spent_s, residual = time.perf_counter() - start_s, math.sqrt(norm / (solve.norm or 1))
        checkpoint = None if is_last else Checkpoint(running.boxes(part), solve.state())
    return Leg(residual, solve.counter.done, spent_s, solve.method, solve.failure, checkpoint)


def solutions(member: Any) -> np.ndarray:
    return member.state.pop("running").boxes(member.state["part"])


def squares_by_time(member: Any) -> np.ndarray:
    """Of the solution for a point source."""
    return member.state["part"].squares_by_time(*member.state.pop("running").solve.solutions())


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

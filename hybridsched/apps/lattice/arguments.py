"""Checks what an operator and its solves are given. The command does so before its long work."""

import math
from collections.abc import Iterable
from typing import Any

from hybridsched.apps.lattice.checks import AXES, Four, as_choice, as_four, written
from hybridsched.apps.lattice.kernels import PRECISIONS
from hybridsched.apps.lattice.solving import Request
from hybridsched.checks import check_divides, real, whole
from hybridsched.errors import InputError

_MOST_DOMAINS = 2**16  # so that a ghost's key fits 64 bits
_MOST_SHIFTS, _LARGEST_SHIFT = 256, 1e12


def check_lattice(shape: Four, grid: Any) -> Four | None:
    """Gives the grid."""
    for axis, extent in zip(AXES, shape):
        if extent % 2:
            raise InputError(
                f"the lattice {written(shape)} has an odd extent in {axis}, but even-odd "
                "preconditioning needs all four to be even"
            )
    if grid is None:
        return None
    grid = as_four(grid, "the grid")
    check_divides(grid, shape, AXES)
    if math.prod(grid) > _MOST_DOMAINS:
        raise InputError(f"a grid has at most {_MOST_DOMAINS:,} domains, not {math.prod(grid):,}")
    return grid


def as_boundaries(antiperiodic: Any) -> tuple[bool, ...]:
    if not (isinstance(antiperiodic, str) and set(antiperiodic.lower()) <= set(AXES)):
        raise InputError(
            f"antiperiodic must name axes, as 't', 'xyzt' or '' do, not be {antiperiodic!r:.80}"
        )
    return tuple(axis in antiperiodic.lower() for axis in AXES)


def as_site(value: Any, shape: Four) -> Four:
    site = as_four(value, "the source's site", 0)
    if any(x >= n for x, n in zip(site, shape)):
        raise InputError(f"the source's site {site} is outside the lattice {written(shape)}")
    return site


def as_request(
    tolerance: Any, method: Any, precision: Any, max_iterations: Any, shifts: Any = None
) -> Request:
    return Request(
        real(tolerance, "tolerance", 1e-16, 1),
        as_choice(method, "method", ("auto", "cg", "bicgstab")),
        as_choice(precision, "precision", ("mixed", *PRECISIONS)),
        whole(max_iterations, "max_iterations", 0),
        shifts,
    )


def as_shifts(shifts: Any) -> tuple[float, ...]:
    is_listed = isinstance(shifts, Iterable) and getattr(shifts, "ndim", 1) == 1
    listed = [each for each, _ in zip(shifts, range(_MOST_SHIFTS + 1))] if is_listed else []
    if not 0 < len(listed) <= _MOST_SHIFTS:
        raise InputError(f"shifts must list 1 to {_MOST_SHIFTS} numbers, not be {shifts!r:.80}")
    return tuple(real(each, "a shift", 0, _LARGEST_SHIFT) for each in listed)

"""How a lattice is best cut over the devices of this process, a cluster or a described machine."""

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybridsched.checks import check_divides, whole
from hybridsched.cost.stencils import Stencil
from hybridsched.errors import InputError
from hybridsched.runtime.groups.cutting import Decomposition, Grid, choose_cut, load_of
from hybridsched.runtime.groups.group import checked_size
from hybridsched.runtime.groups.venues import Venue, find_venue
from hybridsched.runtime.request import parse_amount, parse_options

_MOST_AXES, _MOST_EXTENT, _MOST_SITES = 8, 2**24, 2**48
_AMOUNTS = [
    "sweeps",
    "sums",
    "sweep_bytes",
    "face_bytes",
    "other_bytes",
    "kept_bytes",
    "margin_bytes",
]


def decompose(
    stencil: Stencil,
    *,
    grid: Sequence[int] | None = None,
    members: int | None = None,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
    machine: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    hosts: int | None = None,
) -> Decomposition:
    """Choose the kind of device, the number of a `Group`'s members and their boxes of a lattice.

    `grid` fixes the domains along each axis, and `members` their number of owners. With a
    `machine` and its `hosts`, as `simulate` takes them, no device of this one is looked at.
    """
    options = parse_options(None, "auto", device, memory_limit)
    stencil, size = _checked(stencil), checked_size(members)
    domains = None if grid is None else _dividing(grid, stencil.shape)
    if machine is None:
        if hosts is not None:
            raise InputError("hosts is for a described machine")
        return choose_cut(stencil, find_venue(cluster, load_of(stencil), options), domains, size)
    if cluster is not None:
        raise InputError("machine and cluster exclude each other")
    from hybridsched.formats.machine_file import load_machine
    from hybridsched.runtime.simulated import snapshot_of

    snapshot = snapshot_of(load_machine(machine, hosts, None), options, None)
    chosen = choose_cut(stencil, Venue(snapshot.devices, snapshot.absent), domains, size)
    return replace(chosen, simulated=True)


def _checked(stencil: Any) -> Stencil:
    if not isinstance(stencil, Stencil):
        raise InputError(f"stencil must be a Stencil, not {stencil!r:.80}")
    stencil = replace(stencil, shape=_extents(stencil.shape, "the shape"))
    if stencil.sites > _MOST_SITES:
        raise InputError(f"a lattice has at most {_MOST_SITES:,} sites, not {stencil.sites:,}")
    for name in _AMOUNTS:
        parse_amount(getattr(stencil, name), name)
    if not stencil.sweep_bytes:
        raise InputError("sweep_bytes must be above 0")
    whole(stencil.depth, "depth", 1, 1024)
    times = stencil.measured_s or {}
    if not isinstance(times, Mapping) or not all(
        parse_amount(each, "measured_s") for pair in times.items() for each in pair
    ):
        raise InputError(f"measured_s must map sites to seconds, both above 0, not {times!r:.80}")
    return stencil


def _extents(value: Any, name: str) -> Grid:
    try:
        extents = tuple(map(operator.index, value))
    except TypeError:
        extents = ()
    if not (0 < len(extents) <= _MOST_AXES and all(0 < n <= _MOST_EXTENT for n in extents)):
        raise InputError(
            f"{name} must be 1 to {_MOST_AXES} integers from 1 to {_MOST_EXTENT:,}, "
            f"not {value!r:.80}"
        )
    return extents


def _dividing(grid: Any, shape: Grid) -> Grid:
    counts = _extents(grid, "the grid")
    if len(counts) != len(shape):
        raise InputError(f"the grid has {len(counts)} axes, but the lattice has {len(shape)}")
    check_divides(counts, shape)
    return counts

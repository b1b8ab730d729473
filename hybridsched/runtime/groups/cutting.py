"""Chooses how a lattice is cut over a group's members. It does no I/O."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hybridsched.checks import written
from hybridsched.cost.profile import Device
from hybridsched.cost.stencils import Stencil, iteration_s, total_bytes
from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.runtime.groups.seating import Load, choose_kind, choose_seats
from hybridsched.runtime.groups.venues import Venue

Grid = tuple[int, ...]


@dataclass(frozen=True)
class Decomposition:
    grid: Grid
    """The domains along each axis."""
    members: Grid
    """The members along each axis, in C order of rank. Each holds a box of whole domains."""
    device: str
    predicted_s: float
    """For an iteration."""
    nbytes: float
    """What all members keep."""
    rejected: Mapping[str, str]
    """Why the other kind of device lost."""
    simulated: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.members)


def load_of(stencil: Stencil) -> Load:
    return Load(0, stencil.sites * stencil.kept_bytes)


def choose_cut(
    stencil: Stencil, venue: Venue, grid: Grid | None, size: int | None
) -> Decomposition:
    """The quickest. A given grid is spread over as many devices as it can be."""
    winner, rejected = choose_kind(
        venue.devices,
        lambda alike: _quickest(stencil, alike, venue.busy, grid, size),
        lambda cut: cut.predicted_s,
    )
    return replace(winner, rejected={**venue.absent, **rejected})


def _quickest(
    stencil: Stencil,
    devices: Sequence[Device],
    busy: Mapping[str, float],
    grid: Grid | None,
    size: int | None,
) -> Decomposition:
    by_size: dict[int, list[Grid]] = {}
    for members in _divisions(grid or stencil.shape, size or len(devices)):
        by_size.setdefault(math.prod(members), []).append(members)
    if size and size not in by_size:
        what = f"{'grid' if grid else 'lattice'} {written(grid or stencil.shape)}"
        raise InputError(f"the {what} cannot be divided evenly among {size} members")
    found, refusals = list[Decomposition](), list[MemoryLimitError]()
    for count in sorted(by_size, reverse=True)[: 1 if size or grid else None]:
        needs = {members: total_bytes(stencil, members) for members in by_size[count]}
        try:
            seats = choose_seats(devices, count, Load(0, min(needs.values())), busy).seats
        except MemoryLimitError as error:
            refusals.append(error)
            continue
        places = [each.device for each in seats]
        sharing = Counter(each.name for each in places)
        room_bytes = min(each.memory_bytes / sharing[each.name] for each in places)
        for members, nbytes in needs.items():
            if nbytes / count <= room_bytes or nbytes == min(needs.values()):
                seconds = iteration_s(stencil, cut := grid or members, members, places)
                found.append(Decomposition(cut, members, places[0].kind, seconds, nbytes, {}))
    if not found:
        raise refusals[0]
    # Among equals the first axes are cut, whose faces are contiguous in C order.
    return min(found, key=lambda each: (float(f"{each.predicted_s:.9g}"), each.members[::-1]))


def _divisions(extents: Grid, most: int) -> Iterator[Grid]:
    """Each divides the extents, and has a product of at most so much."""
    if not extents:
        yield ()
        return
    for count in range(1, min(extents[0], most) + 1):
        if extents[0] % count == 0:
            yield from ((count, *rest) for rest in _divisions(extents[1:], most // count))

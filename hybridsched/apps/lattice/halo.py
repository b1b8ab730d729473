"""The order of a member's sites, each one's neighbours, and the faces that domains trade.

A hop reads its own domain directly, and any other through a **ghost**: a record that the site's
owner packed. Sender and receiver sort the ghosts alike, so they need not tell each other. Since
all is in tables, domains may be odd, or thinner than the longest hop.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hybridsched.apps.lattice.geometry import EVEN, FACES, ODD, TILE, Cut, padded


class Sites(NamedTuple):
    """A member's of one parity. Those that need nothing from other members come first."""

    coordinates: np.ndarray
    """In the whole lattice, by axis."""
    places: np.ndarray
    """In the member's box, in C order."""
    interior: int
    """Rounded down to whole tiles."""


class Halo(NamedTuple):
    """Of the hops onto one parity. The ghosts that leave come first, then those that stay."""

    table: np.ndarray
    """For each site and hop, the neighbour's number, or the complement of a ghost's."""
    packing: np.ndarray
    """For each ghost that this member packs, eight times its site's number plus its face."""
    leaving: dict[int, slice]
    arriving: dict[int, slice]
    ghosts: int
    stays: bool
    """Whether any ghost passes between two domains of this member."""


def order_sites(cut: Cut, rank: int, depth: int) -> list[Sites]:
    local = np.indices(cut.box).reshape(4, -1)
    coordinates = local + np.array(cut.origin(rank))[:, None]
    border = np.zeros(local.shape[1], np.uint8)
    for axis in (3, 2, 1, 0):  # each axis's faces stay together, and with them their neighbours
        if cut.members[axis] > 1:
            border[(local[axis] < depth) | (local[axis] >= cut.box[axis] - depth)] = axis + 1
    turns = _turns_in_plane(cut, depth)[coordinates[2], coordinates[3]]
    order = np.lexsort((turns, local[1], local[0], border))
    parities = coordinates.sum(0)[order] % 2
    return [
        Sites(coordinates[:, places], places, int((border[places] == 0).sum()) // TILE * TILE)
        for places in (order[parities == EVEN], order[parities == ODD])
    ]


def room_for(sites: Sequence[Sites]) -> int:
    """The length of either parity's lists."""
    return padded(max(len(each.places) for each in sites))


def plan_halo(
    cut: Cut, rank: int, reaches: Sequence[int], sites: Sequence[Sites], parity: int
) -> Halo:
    targets, sources = sites[parity], sites[1 - parity]
    keys = _Keys(cut, max(reaches))
    numbers = np.zeros(math.prod(cut.box), np.int32)
    numbers[sources.places] = np.arange(len(sources.places))
    table = np.zeros((room_for(sites), len(FACES) * len(reaches)), np.int32)
    wanted, offered = [], []
    for hop, (face, axis, distance) in enumerate(_hops(reaches)):
        here = targets.coordinates[axis]
        there = (here + distance) % cut.shape[axis]
        places = targets.places + (there - here) * math.prod(cut.box[axis + 1 :])
        table[: len(places), hop] = numbers.take(places, mode="clip")
        rows, neighbours = _crossing(cut, targets, axis, distance)
        wanted.append((rows, keys(neighbours, face, targets.coordinates[:, rows], neighbours)))
        rows, readers = _crossing(cut, sources, axis, -distance)
        key = keys(readers, face, readers, sources.coordinates[:, rows])
        offered.append((8 * rows + face, key))

    sent, firsts = np.unique(np.concatenate([key for _, key in offered]), return_index=True)
    records = np.concatenate([record for record, _ in offered])[firsts]
    received = np.unique(np.concatenate([key for _, key in wanted]))
    outgoing, incoming = keys.by_peer(sent), keys.by_peer(received)
    # The member's own ghosts are packed last, straight into the place where they are read.
    packed = _laid_out(sorted(outgoing, key=lambda peer: peer == rank), outgoing, 0)
    packing = np.zeros(_end(packed), np.int32)
    for peer, place in packed.items():
        packing[place][: len(records[outgoing[peer]])] = records[outgoing[peer]]
    arriving = _laid_out([peer for peer in incoming if peer != rank], incoming, len(packing))
    ghosts = np.empty(len(received), np.int32)
    for peer, run in incoming.items():
        ghosts[run] = (packed if peer == rank else arriving)[peer].start + np.arange(
            len(ghosts[run])
        )
    for hop, (rows, key) in enumerate(wanted):
        table[rows, hop] = ~ghosts[np.searchsorted(received, key)]
    leaving = {peer: place for peer, place in packed.items() if peer != rank}
    count = max(len(packing), _end(arriving))
    return Halo(table, packing, leaving, arriving, count, rank in packed)


class _Keys:
    """Numbers a ghost by the other end's member, its face, its site and its reader's domain."""

    def __init__(self, cut: Cut, depth: int) -> None:
        self._cut, self._turns = cut, _turns_in_plane(cut, depth)
        self._counts = len(FACES), *cut.shape[:2], self._turns.size, *cut.grid
        self._per_peer = math.prod(self._counts)

    def __call__(
        self, other_end: np.ndarray, face: int, reader: np.ndarray, site: np.ndarray
    ) -> np.ndarray:
        cut = self._cut
        peer, domain = other_end // np.array(cut.box)[:, None], reader.T // cut.domain
        turns = self._turns[site[2], site[3]]
        within = np.ravel_multi_index((face, *site[:2], turns, *domain.T), self._counts)
        return np.ravel_multi_index(tuple(peer), cut.members) * self._per_peer + within

    def by_peer(self, ordered: np.ndarray) -> dict[int, slice]:
        found = np.unique(ordered // self._per_peer, return_index=True, return_counts=True)
        return {int(peer): slice(start, start + n) for peer, start, n in zip(*found)}


def _turns_in_plane(cut: Cut, depth: int) -> np.ndarray:
    """Of each z and t. Faces in time within a member come last, so that they have no stride."""
    times, length = np.indices(cut.shape[2:])[1].ravel(), cut.domain[3]
    is_face = (length < cut.box[3]) & ((times + depth) % length < 2 * depth)
    return np.argsort(np.argsort(is_face * (times + 1), kind="stable")).reshape(cut.shape[2:])


def _hops(reaches: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    for reach in reaches:
        for face, (axis, sign) in enumerate(FACES):
            yield face, axis, sign * reach


def _crossing(cut: Cut, sites: Sites, axis: int, distance: int) -> tuple[np.ndarray, np.ndarray]:
    """The sites from which this step leaves the domain, and where it ends."""
    line = np.arange(cut.shape[axis])
    ends = (line + distance) % len(line)
    leaves = ends // cut.domain[axis] != line // cut.domain[axis]
    rows = np.flatnonzero(leaves[sites.coordinates[axis]])
    neighbours = sites.coordinates[:, rows]
    neighbours[axis] = ends[neighbours[axis]]
    return rows, neighbours


def _laid_out(peers: Sequence[int], runs: dict[int, slice], start: int) -> dict[int, slice]:
    places = {}
    for peer in peers:
        stop = start + padded(int(runs[peer].stop - runs[peer].start))
        places[peer], start = slice(start, stop), stop
    return places


def _end(places: dict[int, slice]) -> int:
    return max((each.stop for each in places.values()), default=0)

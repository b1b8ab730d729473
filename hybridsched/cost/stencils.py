"""What an iteration over a periodic lattice costs, when members hold boxes of it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hybridsched.cost.profile import Curve, Device, Profile

_LETTER_S = 5e-5  # that a member spends on one; measured between CPU workers
_NETWORK_S = 2e-4  # for a short letter to another host, through Dask; assumed
_LAUNCHES_PER_SUM = 2  # of the kernels on vectors
_PREPARING_S = 1e-5  # in Python, before each launch
_SHARES_OF_BANDWIDTH = {"cpu": 0.8, "gpu": 0.95}  # measured on lattice QCD


@dataclass(frozen=True)
class Stencil:
    """An iteration over a periodic lattice of any dimension. Bytes are for one site.

    It makes `sweeps` passes that move `sweep_bytes` each and need the neighbours up to `depth`
    away along each axis, of which `face_bytes` travel. Beside those it moves `other_bytes` and
    makes `sums` sums over all members. The members keep `kept_bytes`, and `margin_bytes` for each
    site of a margin, `depth` thick, on the axes that are cut between them.

    `measured_s` maps numbers of sites to the time of a sweep over so many on one device, and then
    stands in for the bandwidth of its memory.
    """

    shape: tuple[int, ...]
    sweep_bytes: float
    face_bytes: float
    depth: int = 1
    sweeps: int = 1
    other_bytes: float = 0
    sums: int = 0
    kept_bytes: float = 0
    margin_bytes: float = 0
    measured_s: Mapping[int, float] | None = None

    @property
    def sites(self) -> int:
        return math.prod(self.shape)


def total_bytes(stencil: Stencil, members: Sequence[int]) -> float:
    sides = (n + 2 * stencil.depth * x * (x > 1) for n, x in zip(stencil.shape, members))
    margin = math.prod(sides) - stencil.sites
    return stencil.sites * stencil.kept_bytes + margin * stencil.margin_bytes


def iteration_s(
    stencil: Stencil, grid: Sequence[int], members: Sequence[int], devices: Sequence[Device]
) -> float:
    """`grid` counts the domains along each axis and `members` their owners, in C order of rank.

    `devices` has each one's. Every sweep waits for the slowest, and caches are left out.
    """
    shape, sites = np.array(stencil.shape), stencil.sites // len(devices)
    reach, is_cut, is_apart = 2 * stencil.depth, np.array(grid) > 1, np.array(members) > 1
    box, domain = shape // members, shape // grid
    interior = np.prod(np.maximum(1 - is_apart * reach / box, 0))
    face_bytes = stencil.face_bytes * sites * (is_cut * np.minimum(reach / domain, 2)).sum()
    sharing = Counter(each.name for each in devices)
    slowest = min(devices, key=lambda x: x.profile.streaming_bytes_per_s / sharing[x.name])
    profile, turns = slowest.profile, sharing[slowest.name]
    sweep_s = turns * _sweep_s(stencil, sites, profile)
    byte_s, launch_s = sweep_s / (sites * stencil.sweep_bytes), profile.launch_s + _PREPARING_S
    # Packing reads and writes the faces, and the sweep reads them again.
    packing_s = 3 * face_bytes * byte_s + launch_s * (is_cut.any() + is_apart.any())
    own_s, travel_s = _exchange_s(stencil, members, devices)
    overlapped_s = max(interior * sweep_s, travel_s) + (1 - interior) * sweep_s
    is_spread = any(each.host != devices[0].host for each in devices)
    sum_s = math.ceil(math.log2(len(devices))) * (_LETTER_S + is_spread * _NETWORK_S)
    sum_s += profile.call_s + _LAUNCHES_PER_SUM * launch_s
    return float(
        stencil.sweeps * (launch_s + packing_s + own_s + overlapped_s)
        + stencil.other_bytes * sites * byte_s
        + stencil.sums * sum_s
    )


def _sweep_s(stencil: Stencil, sites: int, profile: Profile) -> float:
    if not stencil.measured_s:
        bytes_per_s = _SHARES_OF_BANDWIDTH[profile.kind] * profile.streaming_bytes_per_s
        return sites * stencil.sweep_bytes / bytes_per_s
    return Curve(*zip(*sorted(stencil.measured_s.items())))(sites)


def _exchange_s(
    stencil: Stencil, members: Sequence[int], devices: Sequence[Device]
) -> tuple[float, float]:
    """What holds a member up, and what passes beside its interior. Each host has one link."""
    box = np.array(stencil.shape) // members
    ranks = np.arange(len(devices)).reshape(members)
    hosts = np.unique([each.host for each in devices], return_inverse=True)[1]
    near_bytes, far_bytes, letters = np.zeros(len(devices)), np.zeros(len(devices)), 0
    for axis, count in enumerate(members):
        layer_bytes = stencil.face_bytes * box.prod() / box[axis]
        layers = np.bincount(np.arange(stencil.depth) // box[axis] + 1)
        steps = [(x * n % count, layers[n]) for n in range(1, len(layers)) for x in (1, -1)]
        letters += len({step for step, _ in steps if step})
        for step, thickness in steps:
            is_far = hosts[np.roll(ranks, step, axis).ravel()] != hosts
            far_bytes += is_far * thickness * layer_bytes
            near_bytes += bool(step) * ~is_far * thickness * layer_bytes
    first, travel_s = devices[0], 0.0
    if far_bytes.any():
        rate = min(each.remote_bytes_per_s or math.inf for each in devices)
        travel_s = _NETWORK_S + np.bincount(hosts, far_bytes).max() / rate
    own_s = letters * (_LETTER_S + first.profile.launch_s)
    if (link := first.profile.link) is None:  # the cores copy in and out themselves
        copied_bytes = 4 * (near_bytes + far_bytes).max()
        return own_s + copied_bytes / first.profile.memory_bytes_per_s, travel_s
    if far_bytes.any():  # through pageable memory, and on the way out before the interior starts
        own_s += link.download(far_bytes.max())
        travel_s += link.upload(far_bytes.max())
    return own_s, travel_s + near_bytes.max() / (first.peer_bytes_per_s or link.upload_pinned.rate)

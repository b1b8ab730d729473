"""Chooses the devices of a group's members. It does no I/O."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Device
from hybridsched.errors import MemoryLimitError
from hybridsched.model.units import format_seconds

Plan = TypeVar("Plan")

_LAUNCHES = 8  # of an iteration: a product, its borders, and a few operations on vectors


class Load(NamedTuple):
    """Of all members together."""

    multiply_adds: float
    """In one iteration."""
    nbytes: float
    """What they keep, and read once in an iteration."""


class Seat(NamedTuple):
    device: Device
    threads: int
    predicted_s: float
    """For an iteration of all the members on this device."""
    address: str = ""


class Seating(NamedTuple):
    seats: list[Seat]
    rejected: dict[str, str]
    """Why the other kind of device lost."""


def choose_seats(
    devices: Sequence[Device], size: int | None, load: Load, busy: Mapping[str, float]
) -> Seating:
    """All are of one kind, since each iteration waits for the slowest. GPUs win without a load.

    `busy` settles between equal devices.
    """
    seats, rejected = choose_kind(
        devices,
        lambda alike: _deal(alike, size or len(alike), load, busy),
        lambda seats: max(each.predicted_s for each in seats),
        prefers_gpus=not any(load),
    )
    return Seating(seats, rejected)


def choose_kind(
    devices: Sequence[Device],
    plan_for: Callable[[list[Device]], Plan],
    iteration_s: Callable[[Plan], float],
    prefers_gpus: bool = False,
) -> tuple[Plan, dict[str, str]]:
    """The plan for the quicker kind of device that has room, and why the other lost."""
    plans, refusals = dict[str, Plan](), dict[str, MemoryLimitError]()
    for kind in ("gpu", "cpu"):
        if alike := [each for each in devices if each.kind == kind]:
            try:
                plans[kind] = plan_for(alike)
            except MemoryLimitError as error:
                refusals[kind] = error
    if not plans:
        raise MemoryLimitError("; ".join(map(str, refusals.values())))
    seconds = {kind: iteration_s(plan) for kind, plan in plans.items()}
    best = next(iter(plans)) if prefers_gpus else min(seconds, key=seconds.__getitem__)
    rejected = {x: f"an iteration would take {format_seconds(s)}" for x, s in seconds.items()}
    del rejected[best]
    return plans[best], rejected | {kind: str(why) for kind, why in refusals.items()}


def _deal(
    devices: Sequence[Device], size: int, load: Load, busy: Mapping[str, float]
) -> list[Seat]:
    counts, nbytes = Counter[str](), load.nbytes / size
    each_s = {device.name: _member_s(device, load, size) for device in devices}
    for _ in range(size):
        roomy = [x for x in devices if (counts[x.name] + 1) * nbytes <= x.memory_bytes]
        if not roomy:
            raise MemoryLimitError(
                f"{size} members need {int(nbytes):,} bytes each, but the {len(devices)} "
                f"{devices[0].kind.upper()} devices have room for {counts.total()}, with at most "
                f"{max(x.memory_bytes for x in devices):,} bytes on one; raise memory_limit"
            )
        names = (each.name for each in roomy)
        counts[min(names, key=lambda x: ((counts[x] + 1) * each_s[x], busy.get(x, 0.0)))] += 1
    # Neighbours in rank usually share a border, so they get the same device or host.
    return [
        Seat(device, max(device.profile.threads // count, 1), count * each_s[device.name])
        for device in sorted(devices, key=lambda each: each.host)
        for count in [counts[device.name]] * counts[device.name]
    ]


def _member_s(device: Device, load: Load, size: int) -> float:
    profile = device.profile
    compute_s = load.multiply_adds / multiply_add_rate(np.dtype(np.float64), profile)
    work_s = max(compute_s, load.nbytes / profile.memory_bytes_per_s) / size
    return work_s + _LAUNCHES * profile.launch_s + profile.call_s

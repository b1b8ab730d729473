"""The devices that a new group may use: this process's, or a cluster's workers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hybridsched.cost.profile import NOMINAL_CPU, Device
from hybridsched.errors import InputError
from hybridsched.model.units import MIB
from hybridsched.runtime import placement
from hybridsched.runtime.groups.seating import Load, Seating, choose_seats
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.request import Options

_TRIVIAL = Load(2**18, MIB)  # the cores have done this before a GPU has launched and answered


@dataclass(frozen=True)
class Venue:
    devices: Sequence[Device]
    absent: Mapping[str, str] = field(default_factory=dict)
    """Why a kind of device is missing."""
    busy: Mapping[str, float] = field(default_factory=dict)
    addresses: Mapping[str, str] = field(default_factory=dict)
    """Of each device's worker."""

    def seats(self, size: int | None, load: Load) -> Seating:
        seats, rejected = choose_seats(self.devices, size, load, self.busy)
        seats = [x._replace(address=self.addresses.get(x.device.name, "")) for x in seats]
        return Seating(seats, {**self.absent, **rejected})


def find_venue(cluster: Any, load: Load, options: Options) -> Venue:
    return _here(load, options) if cluster is None or cluster is False else _on(cluster, options)


def _here(load: Load, options: Options) -> Venue:
    is_small = load.multiply_adds <= _TRIVIAL.multiply_adds and load.nbytes <= _TRIVIAL.nbytes
    if is_small and (options.device == "cpu" or (options.device == "auto" and any(load))):
        machine = this_machine()
        profile = replace(NOMINAL_CPU, threads=machine.cpu.team.threads)
        return Venue([Device(CPU, profile, options.memory_limit or machine.total_bytes)])
    return Venue(placement.usable_devices(options), placement.allowed_devices(options.device)[1])


def _on(cluster: Any, options: Options) -> Venue:
    if not hasattr(cluster, "_groups"):
        raise InputError(
            "cluster must be a Cluster or a connection to a Dask scheduler, since a service's URL "
            f"runs no code of yours; it is {cluster!r:.80}"
        )
    from hybridsched.runtime import roster

    members, absent = cluster._members(options.device)
    with cluster._facilities.conductor.lock:
        busy = Counter[str](cluster._facilities.ledger.backlog_s())
    busy.update(name for each in list(cluster._groups) if not each.closed for name in each.devices)
    addresses = {each.device.name: each.address for each in members}
    return Venue(roster.devices_of(members, options.memory_limit), absent, busy, addresses)

"""What a worker says about itself when it joins, and the client's reading of it."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hybridsched.cost.profile import Device, Profile
from hybridsched.cost.records import profile_from_record, profile_to_record
from hybridsched.runtime import shared

KEY = "hybridsched"

_DISPATCH_S = 0.005  # half of Dask's round trip
_NETWORK_BYTES_PER_S = 1.7e9  # Dask's TCP between two processes; a real network is no faster


@dataclass(frozen=True)
class Member:
    address: str
    device: Device

    @property
    def is_local(self) -> bool:
        return self.device.remote_bytes_per_s is None


def introduction(profile: Profile, memory_bytes: int) -> dict[str, Any]:
    return {
        "profile": json.dumps(profile_to_record(profile)),
        "memory_bytes": memory_bytes,
        "memory_domain": shared.domain(),
    }


def members(workers: Mapping[str, Mapping[str, Any]]) -> list[Member]:
    """Our running workers among the scheduler's, by name."""
    found = []
    for address, worker in workers.items():
        said = worker.get(KEY)
        if said and worker["status"] == "running" and (profile := _profile(said["profile"])):
            rate = None if said["memory_domain"] == shared.domain() else _NETWORK_BYTES_PER_S
            device = Device(str(worker["name"]), profile, said["memory_bytes"], _DISPATCH_S, rate)
            found.append(Member(address, device))
    return sorted(found, key=lambda member: member.device.name)


@functools.lru_cache(maxsize=256)
def _profile(text: str) -> Profile | None:
    """Like workers get one object, and so share their routines."""
    return profile_from_record(json.loads(text))

"""What a worker says about itself when it joins, and the client's reading of it."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hybridsched.cost.links import peer_bytes_per_s
from hybridsched.cost.profile import Device, Profile
from hybridsched.cost.records import profile_from_record, profile_to_record
from hybridsched.runtime import shared

KEY = "hybridsched"

SCHEDULER_S = 0.002  # what Dask's scheduler spends on a task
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
            host = "" if said["memory_domain"] == shared.domain() else said["memory_domain"]
            device = Device(
                name=str(worker["name"]),
                profile=profile,
                memory_bytes=said["memory_bytes"],
                dispatch_s=_DISPATCH_S,
                remote_bytes_per_s=_NETWORK_BYTES_PER_S if host else None,
                host=host,
                peer_bytes_per_s=peer_bytes_per_s(profile),
            )
            found.append(Member(address, device))
    return sorted(found, key=lambda member: member.device.name)


def within_limit(device: Device, limit: int | None) -> Device:
    return replace(device, memory_bytes=min(device.memory_bytes, limit or device.memory_bytes))


@functools.lru_cache(maxsize=256)
def _profile(text: str) -> Profile | None:
    """Like workers get one object, and so share their routines."""
    return profile_from_record(json.loads(text))

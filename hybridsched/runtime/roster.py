"""What a worker says about itself when it joins, and the client's reading of it."""

import functools
import json
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hybridsched.cost.links import peer_bytes_per_s
from hybridsched.cost.profile import Device, Profile
from hybridsched.cost.records import profile_from_record, profile_to_record
from hybridsched.errors import DeviceError
from hybridsched.model.units import rounded_down
from hybridsched.runtime import hardware, shared
from hybridsched.runtime.tuning.records import with_tunings

KEY = "hybridsched"

LONG, BRIEF = "long", "brief"
"""The lanes of a service's workers, as Dask resources: each has threads of its own."""

_LEAST_SHARE = 64

SCHEDULER_S = 0.002  # what Dask's scheduler spends on a task
DISPATCH_S = 0.005  # half of Dask's round trip
NETWORK_BYTES_PER_S = 1.7e9  # Dask's TCP between two processes; a real network is no faster


@dataclass(frozen=True)
class Member:
    address: str
    device: Device
    worker: str = ""
    """Dask's name for the worker, which may be several devices."""
    has_lanes: bool = False

    def resources(self, lane: str) -> dict[str, float] | None:
        return {lane: 1} if self.has_lanes else None

    @property
    def is_local(self) -> bool:
        return self.device.remote_bytes_per_s is None


def offer(profile: Profile, memory_bytes: int) -> dict[str, Any]:
    """Of one device."""
    return {"profile": json.dumps(profile_to_record(profile)), "memory_bytes": memory_bytes}


def introduction(profile: Profile, memory_bytes: int, has_lanes: bool) -> dict[str, Any]:
    """Of a worker of ours, which is one device."""
    gpu = gpu_identities()[0] if profile.kind == "gpu" else None
    place = {"memory_domain": shared.domain(), "gpu": gpu, "has_lanes": has_lanes}
    return offer(profile, memory_bytes) | place


def plain_introduction(offers: Sequence[dict[str, Any]], problem: str | None) -> dict[str, Any]:
    """Of an adopted worker; `problem` is why it has no GPU."""
    return {"devices": list(offers), "memory_domain": shared.domain(), "gpu_problem": problem}


def gpu_identities() -> list[str]:
    """Of the visible GPUs. Batch jobs and containers number theirs from 0, so UUIDs are used."""
    ids = hardware.find_gpus().ids
    return [_uuid(each) if each.isdecimal() else each for each in ids]


def members(workers: Mapping[str, Mapping[str, Any]]) -> list[Member]:
    """The devices of the running workers that have introduced themselves, by name."""
    found = []
    for address, worker in workers.items():
        if not (said := worker.get(KEY)) or worker["status"] != "running":
            continue
        host = "" if said["memory_domain"] == shared.domain() else said["memory_domain"]
        name, offers = str(worker["name"]), said.get("devices", [said])
        for number, offered in enumerate(offers):
            if profile := profile_of(offered["profile"]):
                thread = f".{number}" * (len(offers) > 1)
                device = Device(
                    name=f"{profile.kind}-{name}{thread}" if "devices" in said else name,
                    profile=profile,
                    memory_bytes=offered["memory_bytes"],
                    dispatch_s=DISPATCH_S,
                    remote_bytes_per_s=NETWORK_BYTES_PER_S if host else None,
                    host=host,
                    peer_bytes_per_s=peer_bytes_per_s(profile),
                )
                found.append(Member(address, device, name, said.get("has_lanes", False)))
    return sorted(found, key=lambda member: member.device.name)


def gpu_problem(workers: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Why an adopted worker has no GPU; a failure of CUDA before any other reason."""
    problems = filter(None, (each.get(KEY, {}).get("gpu_problem") for each in workers.values()))
    return min(problems, key=lambda each: not each.startswith("CUDA failed"), default=None)


def less(member: Member, kept_bytes: int) -> Member:
    """Without the memory that groups keep there. Jobs are left enough to stream through."""
    if not kept_bytes:
        return member
    memory_bytes = member.device.memory_bytes
    left_bytes = rounded_down(max(memory_bytes - kept_bytes, memory_bytes // _LEAST_SHARE, 1))
    return replace(member, device=replace(member.device, memory_bytes=left_bytes))


def within_limit(device: Device, limit: int | None) -> Device:
    return replace(device, memory_bytes=min(device.memory_bytes, limit or device.memory_bytes))


def devices_of(members: Sequence[Member], limit: int | None) -> tuple[Device, ...]:
    return tuple(within_limit(each.device, limit) for each in members)


def team(
    everyone: Sequence[Member], device: str, gpu_problem: str | None
) -> tuple[list[Member], dict[str, str]]:
    """Those that a `device` option admits, and why each other kind is absent."""
    absent = {}
    for kind in ("cpu", "gpu"):
        if device not in ("auto", kind):
            absent[kind] = f"device={device!r} was asked for"
        elif all(each.device.kind != kind for each in everyone):
            why = f": {gpu_problem}" if kind == "gpu" and gpu_problem else ""
            absent[kind] = f"the cluster has no {kind.upper()} worker{why}"
    if device in absent:
        raise DeviceError(absent[device])
    return [each for each in everyone if each.device.kind not in absent], absent


@functools.lru_cache(maxsize=256)
def profile_of(text: str) -> Profile | None:
    """Like workers get one object, and so share their routines."""
    profile = profile_from_record(json.loads(text))
    return profile and with_tunings(profile)


def _uuid(index: str) -> str:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(int(index))))
        finally:
            pynvml.nvmlShutdown()
    except (pynvml.NVMLError, AttributeError):
        return f"{socket.gethostname()} {index}"

"""What a plan depends on beside its request, so that another process can make the same tasks."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from hybridsched.cost.profile import Device
from hybridsched.cost.records import profile_to_record
from hybridsched.runtime import roster
from hybridsched.runtime.request import Paths
from hybridsched.scheduling.router import Snapshot


@dataclass(frozen=True)
class Recipe:
    devices: tuple[Device, ...]
    absent: Mapping[str, str]
    host_bytes: int
    paths: Paths | None = None
    """Without them, paths are searched as usual."""

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(
            self.devices,
            absent=self.absent,
            host_bytes=self.host_bytes,
            scheduler_s=roster.SCHEDULER_S,
        )


def recipe_to_record(recipe: Recipe) -> dict[str, Any]:
    devices = [
        {field.name: getattr(each, field.name) for field in fields(each)}
        | {"profile": json.dumps(profile_to_record(each.profile))}
        for each in recipe.devices
    ]
    return {
        "devices": devices,
        "absent": dict(recipe.absent),
        "host_bytes": recipe.host_bytes,
        "paths": recipe.paths and recipe.paths.known,
    }


def recipe_from_record(record: Any) -> Recipe | None:
    """None if it is damaged, or its profiles are of another version."""
    try:
        devices = tuple(
            Device(**each | {"profile": roster.profile_of(each["profile"])})
            for each in record["devices"]
        )
        known = {
            key: (tuple((int(a), int(b)) for a, b in steps), tuple(map(int, slices)))
            for key, (steps, slices) in (record["paths"] or {}).items()
        }
        recipe = Recipe(devices, dict(record["absent"]), int(record["host_bytes"]), Paths(known))
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
    return recipe if devices and all(each.profile for each in devices) else None

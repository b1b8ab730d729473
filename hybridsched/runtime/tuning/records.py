"""The stored choices and binaries. Each file has a checksum; a damaged one counts as missing."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridsched.cost.profile import Profile, Tuned
from hybridsched.errors import InputError
from hybridsched.model.tilings import VARIANT_SETTING, Fused, Share, Tiled, Tiling
from hybridsched.runtime import store

FORMAT_VERSION = 1
MODE_SETTING, _MODES = "HYBRIDSCHED_TUNE", ("auto", "always", "off")
_BINARY_MAGIC = b"hybridsched kernel 1\n"


@dataclass(frozen=True)
class Choice:
    """What timing has found out about one problem on one model of GPU."""

    routes: dict[str, float]
    """The seconds of the libraries' routes, by name."""
    tiling: Tiling | None
    """Of the quickest generated kernel."""
    generated_s: float | None
    tried: int
    """How far down the shortlist the contest went, or would have gone had there been need."""

    @property
    def best(self) -> Tuned:
        ways = [Tuned(*each) for each in self.routes.items()]
        if self.generated_s is not None:
            ways.append(Tuned(f"generated: {self.tiling}", self.generated_s))
        return min(ways, key=lambda each: each.seconds)


@dataclass(frozen=True)
class Choices:
    """Those of one model of GPU. Needs no GPU, so a cluster's client can read them too."""

    model: str

    def get(self, key: str, /) -> Tuned | None:
        choice = None if tuning_mode() == "off" else self.read(key)
        return choice.best if choice else None

    def read(self, key: str) -> Choice | None:
        return choice_from_record(store.read(self._path(key)))

    def write(self, key: str, choice: Choice) -> None:
        store.write(self._path(key), choice_to_record(choice))

    def _path(self, key: str) -> Path:
        return store.location("tuning", (self.model, os.environ.get(VARIANT_SETTING), key))


def tuning_mode() -> str:
    if (mode := os.environ.get(MODE_SETTING) or "auto") not in _MODES:
        raise InputError(f"{MODE_SETTING} must be one of {', '.join(_MODES)}, not {mode!r:.80}")
    return mode


def with_tunings(profile: Profile) -> Profile:
    if profile.kind != "gpu":
        return profile
    return dataclasses.replace(profile, tuned=Choices(profile.model))


def choice_to_record(choice: Choice) -> dict[str, Any]:
    fields = json.loads(json.dumps(dataclasses.asdict(choice)))
    return {"format_version": FORMAT_VERSION, "choice": fields, "checksum": store.digest(fields)}


def choice_from_record(record: Any) -> Choice | None:
    try:
        fields = record["choice"]
        if record["format_version"] != FORMAT_VERSION or record["checksum"] != store.digest(fields):
            return None
        return Choice(**fields | {"tiling": fields["tiling"] and _tiling(**fields["tiling"])})
    except (KeyError, TypeError):
        return None


def _tiling(box: list[int], shares: list[Any] | None = None, **others: Any) -> Tiling:
    if shares is None:
        return Fused(tuple(box), **others)
    return Tiled(tuple(box), tuple(Share(*each) for each in shares), **others)


def read_binary(key: object) -> bytes | None:
    """`key` has the source and all else that the binary depends on."""
    try:
        data = _binary_path(key).read_bytes()
    except OSError:
        return None
    binary = data[len(_head(b"", key)) :]
    return binary if data.startswith(_head(binary, key)) else None


def write_binary(key: object, binary: bytes) -> None:
    store.write_bytes(_binary_path(key), _head(binary, key) + binary)


def _head(binary: bytes, key: object) -> bytes:
    return _BINARY_MAGIC + hashlib.sha256(store.digest(key).encode() + binary).digest()


def _binary_path(key: object) -> Path:
    return store.location("kernels", key).with_suffix(".bin")

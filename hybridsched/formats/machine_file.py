"""Reads and writes machine profiles."""

import difflib
import json
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml

from hybridsched.cost import datasheet
from hybridsched.cost.machines import MachineProfile
from hybridsched.cost.profile import Kind, Profile
from hybridsched.cost.records import profile_from_record
from hybridsched.errors import InputError
from hybridsched.formats import quantities
from hybridsched.formats.entries import read_version
from hybridsched.formats.literals import parse_count
from hybridsched.formats.text import parse_json, read_text, unique_keys
from hybridsched.formats.yaml_text import parse_yaml
from hybridsched.storage.files import as_path, reading, replacing

FORMAT_VERSION = 1
MAX_GPUS, MAX_HOSTS, MAX_CORES = 4096, 1024, 131072
"""Of a whole machine."""

_SUFFIXES = (".json", ".yaml", ".yml")
_KEYS = (
    *("format_version", "name", "mode", "hosts", "cores", "memory", "gpus", "cpu", "gpu"),
    *("network", "gpu_to_gpu", "scheduler_time", "price_per_hour", "devices", "seconds", "stored"),
)
_RATES = {
    "cpu": ("float64_per_core", "float32_per_core", "memory_bandwidth"),
    "gpu": ("float64", "float32", "memory_bandwidth", "pcie"),
}
_REMARK = re.compile(r"notes?|remarks?|comments?|description|[_$].*|x_.*")

Value = TypeVar("Value")


def load_machine(
    source: str | os.PathLike[str] | Mapping[str, Any],
    hosts: int | None = None,
    price_per_hour: float | None = None,
) -> MachineProfile:
    """From a file or from what one would hold. `hosts` and `price_per_hour` overrule it."""
    given = {"hosts": hosts, "price_per_hour": price_per_hour}
    overruling = {key: value for key, value in given.items() if value is not None}
    if isinstance(source, Mapping):
        with reading("the machine"):
            return _machine(source, overruling, "a machine", Path())
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"machine must be a path or a mapping, not {type(source).__name__}")
    file = Path(os.path.expanduser(as_path(source)))
    with reading(str(file)):
        return _machine(_document(file), overruling, file.stem, file.parent)


def check_machine_name(file: Path) -> None:
    if file.suffix.lower() not in _SUFFIXES:
        raise InputError("the name of a machine profile ends in .yaml, .yml or .json")


def save_machine(file: Path, record: Mapping[str, Any]) -> None:
    text = json.dumps(record, indent=1) + "\n"
    if file.suffix.lower() != ".json":
        text = yaml.safe_dump(json.loads(text), sort_keys=False, default_flow_style=None)
    with replacing(file) as stream:
        stream.write(text.encode())


class _Section:
    """A mapping whose keys may be spelled loosely. A mistyped one would change a prediction."""

    def __init__(self, value: Any, keys: tuple[str, ...], name: str = "") -> None:
        if not isinstance(value, Mapping):
            raise InputError(
                f"{name or 'it'} must be a mapping with keys like {keys[3]!r}, "
                f"not {reprlib.repr(value)}"
            )
        spelled = ((re.sub(r"[\s-]+", "_", str(x).strip().lower()), y) for x, y in value.items())
        self.entries = {x: y for x, y in unique_keys(spelled).items() if y is not None}
        self._prefix = f"{name}." * bool(name)
        self.unknown = [x for x in self.entries if x not in keys and not _REMARK.fullmatch(x)]
        self._keys = keys

    def check_keys(self) -> None:
        for key in self.unknown:
            close = difflib.get_close_matches(key[:80], self._keys, 1)
            advice = f"did you mean {close[0]!r}?" if close else "remarks go under 'notes'"
            raise InputError(f"{self._prefix + key!r:.80} is no key of a machine profile; {advice}")

    def get(self, key: str, parse: Callable[[Any, str], Value]) -> Value | None:
        return self.need(key, parse) if key in self.entries else None

    def need(self, key: str, parse: Callable[[Any, str], Value]) -> Value:
        if key not in self.entries:
            raise InputError(f"{self._prefix}{key} is missing")
        return parse(self.entries[key], self._prefix + key)


def _document(file: Path) -> Any:
    text = read_text(file)
    check_machine_name(file)
    return parse_json(text) if file.suffix.lower() == ".json" else parse_yaml(text)


def _machine(document: Any, overruling: dict[str, Any], name: str, folder: Path) -> MachineProfile:
    top = _Section(document, _KEYS)
    read_version(top.entries.get("format_version"), FORMAT_VERSION, "machine profiles")
    top.check_keys()
    top.entries |= overruling
    hosts, gpus = top.get("hosts", _positive) or 1, top.get("gpus", _count)
    if gpus is None:
        gpus = int("gpu" in top.entries)
    cpu = _cpu(top, folder)
    totals = (("hosts", 1, MAX_HOSTS), ("GPUs", gpus, MAX_GPUS), ("cores", cpu.threads, MAX_CORES))
    for what, each, most in totals:
        if hosts * each > most:
            raise InputError(f"has {hosts * each:,} {what} in all, but may have {most:,}")
    mode = top.get("mode", _mode)
    if mode == "in-process" and hosts > 1 and "hosts" not in overruling:
        raise InputError(f"{hosts} hosts cannot be in-process; write 'mode: cluster'")
    gpu, gpu_bytes = _gpu(top, folder) if gpus else (None, 0)
    return MachineProfile(
        name=str(top.entries.get("name", name)).strip()[:200],
        hosts=hosts,
        is_cluster=mode == "cluster" or hosts > 1,
        cpu=cpu,
        memory_bytes=top.need("memory", quantities.parse_size),
        gpus=gpus,
        gpu=gpu,
        gpu_memory_bytes=gpu_bytes,
        network_bytes_per_s=top.get("network", quantities.parse_byte_rate),
        peer_bytes_per_s=top.get("gpu_to_gpu", quantities.parse_byte_rate),
        scheduler_s=top.get("scheduler_time", quantities.parse_seconds),
        price_per_hour=top.get("price_per_hour", quantities.parse_price),
    )


def _cpu(top: _Section, folder: Path) -> Profile:
    section, measured = _device(top, "cpu", folder)
    if measured:
        return datasheet.on_threads(measured, top.get("cores", _positive) or measured.threads)
    cores = top.need("cores", _positive)
    double = section.need("float64_per_core", quantities.parse_flops)
    single = section.get("float32_per_core", quantities.parse_flops) or 2 * double
    memory = section.need("memory_bandwidth", quantities.parse_byte_rate)
    rates = datasheet.Rates(cores * double, cores * single, memory)
    return datasheet.cpu_profile(str(section.entries.get("model", "CPU")), cores, rates)


def _gpu(top: _Section, folder: Path) -> tuple[Profile, int]:
    section, profile = _device(top, "gpu", folder)
    if profile is None:
        rates = datasheet.Rates(
            section.need("float64", quantities.parse_flops),
            section.need("float32", quantities.parse_flops),
            section.need("memory_bandwidth", quantities.parse_byte_rate),
        )
        pcie = section.need("pcie", quantities.parse_byte_rate)
        profile = datasheet.gpu_profile(str(section.entries.get("model", "GPU")), rates, pcie)
    return profile, section.need("memory", quantities.parse_size)


def _device(top: _Section, kind: Kind, folder: Path) -> tuple[_Section, Profile | None]:
    """The section, and its calibration unless it has rates."""
    keys = ("model", "calibration", *("memory",) * (kind == "gpu"), *_RATES[kind])
    section = _Section(top.entries.get(kind, {}), keys, kind)
    section.check_keys()
    rates, given = section.entries.keys() & _RATES[kind], section.entries.get("calibration")
    if rates and given is not None:
        raise InputError(f"{kind} has both a calibration and {min(rates)}; keep one")
    if rates:
        return section, None
    if given is None and "devices" not in top.entries:
        raise InputError(f"{kind} needs a calibration, or rates such as {_RATES[kind][0]}")
    with reading(f"{kind}.calibration" if given is not None else "devices"):
        if isinstance(given, str | os.PathLike):
            with reading(str(file := folder / os.path.expanduser(str(given).strip()))):
                return section, _calibration(_document(file), kind)
        return section, _calibration(top.entries if given is None else given, kind)


def _calibration(document: Any, kind: Kind) -> Profile:
    """From a stored one, or the first of its kind among a profile's `devices`."""
    devices = document.get("devices") if isinstance(document, Mapping) else None
    for record in devices.values() if isinstance(devices, Mapping) else [document]:
        if isinstance(record, Mapping) and record.get("kind") == kind:
            if (profile := profile_from_record(record)) and profile.threads:
                return profile
            raise InputError(f"the {kind.upper()}'s calibration is damaged or of another version")
    raise InputError(f"holds no calibration of a {kind.upper()}")


def _count(value: Any, name: str) -> int:
    is_numpy = isinstance(value, numbers.Integral) and not isinstance(value, int)
    return parse_count(int(value) if is_numpy else value, name)


def _positive(value: Any, name: str) -> int:
    if not (count := _count(value, name)):
        raise InputError(f"{name} must be 1 or more")
    return count


def _mode(value: Any, name: str) -> str:
    if (mode := re.sub(r"[\s_]+", "-", str(value).strip().lower())) in ("in-process", "cluster"):
        return mode
    raise InputError(f"{name} must be 'in-process' or 'cluster', not {reprlib.repr(value)}")

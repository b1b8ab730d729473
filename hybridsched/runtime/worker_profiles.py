"""Reads the operator's worker profiles, and shares a host's cores and GPUs out among workers."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from hybridsched.checks import whole
from hybridsched.cost.profile import Kind
from hybridsched.errors import DeviceError, InputError
from hybridsched.runtime.hardware import Gpus
from hybridsched.runtime.numa import Topology

FORMAT_VERSION = 1
_BLAS_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
)


@dataclass(frozen=True)
class WorkerProfile:
    cores_per_worker: int
    tasks_at_once: int
    memory_share: float
    staging_threads: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    pin_to_node: bool = True


@dataclass(frozen=True)
class WorkerSpec:
    """What one worker process is started with."""

    name: str
    kind: Kind
    tasks_at_once: int
    memory_share: float
    staging_threads: int
    environment: Mapping[str, str]
    cores: tuple[int, ...] = ()
    """Those of the NUMA node that it keeps to, if any."""


def read_profile(kind: Kind, folder: str | os.PathLike[str] | None = None) -> WorkerProfile:
    """The shipped profile, with whatever the operator's folder sets in its place."""
    here = Path(__file__).parent
    shipped = here / "profiles" if (here / "profiles").is_dir() else here.parents[1] / "workers"
    settings = _settings(shipped / f"{kind}.yaml")
    if folder := folder or os.environ.get("HYBRIDSCHED_WORKER_PROFILES"):
        if not any(Path(folder, f"{each}.yaml").is_file() for each in ("cpu", "gpu")):
            raise InputError(f"the profile folder {folder} has neither cpu.yaml nor gpu.yaml")
        if (path := Path(folder, f"{kind}.yaml")).is_file():
            settings |= _settings(path)
    return WorkerProfile(**settings)  # type: ignore[arg-type]


def choose_gpus(wanted: int | Sequence[int] | None, found: Gpus) -> list[str]:
    """A count takes the first GPUs; a list names them by position, and may repeat one."""
    if wanted is None:
        return list(found.ids)
    positions = wanted if isinstance(wanted, Sequence) else range(whole(wanted, "gpus", 0))
    for position in positions:
        if whole(position, "each of gpus", 0) >= len(found.ids):
            reason = found.problem or f"this machine has {len(found.ids)}"
            raise DeviceError(f"gpus={wanted} cannot be had: {reason}")
    return [found.ids[position] for position in positions]


def lay_out(
    cores: int,
    gpu_ids: Sequence[str],
    cpu_workers: int | None,
    cpu: WorkerProfile,
    gpu: WorkerProfile,
    topology: Topology | None = None,
) -> list[WorkerSpec]:
    """BLAS threads add up to at most the cores, unless there are more workers than cores.

    A CPU worker is pinned to the NUMA node with the most cores left, if those are enough for it.
    """
    specs, topology = [], topology or Topology()
    spare = {node: len(own) for node, own in topology.cores.items()}
    nodes = [topology.gpu_nodes.get(each) if gpu.pin_to_node else None for each in gpu_ids]
    for number, gpu_id in enumerate(gpu_ids):
        environment = {**_threads(1), "CUDA_VISIBLE_DEVICES": gpu_id, **gpu.environment}
        staging = max(min(gpu.staging_threads, cores // len(gpu_ids)), 1)
        share = gpu.memory_share / gpu_ids.count(gpu_id)
        spec = WorkerSpec(f"gpu{number}", "gpu", gpu.tasks_at_once, share, staging, environment)
        if (node := nodes[number]) is not None and (near := topology.cores.get(node)):
            fitting = max(len(near) // nodes.count(node), 1)
            spec = replace(spec, cores=near, staging_threads=min(staging, fitting))
            spare[node] -= gpu.cores_per_worker
        specs.append(spec)
    left = max(cores - gpu.cores_per_worker * len(gpu_ids), 1)
    workers = math.ceil(left / cpu.cores_per_worker) if cpu_workers is None else cpu_workers
    for number in range(whole(workers, "cpu_workers", 0)):
        own = left // workers + (number < left % workers)
        environment = {
            **_threads(max(own // cpu.tasks_at_once, 1)),
            "CUDA_VISIBLE_DEVICES": "",
            "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
            **cpu.environment,
        }
        share = cpu.memory_share / workers / cpu.tasks_at_once
        spec = WorkerSpec(f"cpu{number}", "cpu", cpu.tasks_at_once, share, 1, environment)
        emptiest = max(spare, key=spare.__getitem__, default=-1)
        if cpu.pin_to_node and spare.get(emptiest, 0) >= own > 0:
            spec = replace(spec, cores=topology.cores[emptiest])
            spare[emptiest] -= own
        specs.append(spec)
    return specs


def _threads(threads: int) -> dict[str, str]:
    return dict.fromkeys(_BLAS_VARIABLES, str(threads))


def _settings(path: Path) -> dict[str, object]:
    """Every value is read as text, so that a variable set to `no` or `007` stays that."""
    try:
        text = (data := path.read_bytes()).decode(json.detect_encoding(data))
        document = yaml.load(text.replace("\u00a0", " "), yaml.BaseLoader) or {}  # from a web page
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold settings, such as 'cores_per_worker: 8'")
    texts = {key.strip().lower(): value for key, value in document.items()}
    if _number(version := texts.pop("format_version", "1")) != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {version}; this release reads only 1")
    return {key: _setting(key, value, f"{path}: {key}") for key, value in texts.items()}


def _setting(key: str, text: object, name: str) -> object:
    number = _number(text)
    if key in ("cores_per_worker", "tasks_at_once", "staging_threads"):
        return whole(int(number) if number.is_integer() else text, name, 1)
    if key == "memory_share":
        if not 0 < number <= 1:
            raise InputError(f"{name} must be above 0 and at most 1, not {text!r}")
        return number
    if key == "pin_to_node":
        if (word := str(text).lower()) not in ("true", "false", "yes", "no", "on", "off"):
            raise InputError(f"{name} must be true or false, not {text!r}")
        return word in ("true", "yes", "on")
    if key == "environment":
        variables = text or {}
        if not isinstance(variables, dict) or not all(
            isinstance(x, str) for x in variables.values()
        ):
            raise InputError(f"{name} must map names to text, not {text!r}")
        return variables
    raise InputError(f"{name} is not a setting")


def _number(text: object) -> float:
    try:
        return float(str(text))
    except ValueError:
        return math.nan

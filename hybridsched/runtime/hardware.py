"""The cores, memory and GPUs that this process may use. Starts no CUDA context."""

import contextlib
import math
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

NO_CUPY = "CuPy is not installed; install hybridsched with the extra cuda12 or cuda13"


@dataclass(frozen=True)
class Gpus:
    ids: tuple[str, ...]
    """Each as it would stand in CUDA_VISIBLE_DEVICES."""
    problem: str | None = None
    """Why there are none."""


@dataclass(frozen=True)
class Cgroups:
    """The limits of the process's control group and of all above it, in version 1 or 2."""

    root: Path = Path("/sys/fs/cgroup")
    membership: Path = Path("/proc/self/cgroup")

    def cores(self) -> float:
        shares = [math.inf]
        for folder in self._folders("cpu"):
            quota = _numbers(folder, "cpu.max") or _numbers(
                folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
            )
            if quota and quota[0] > 0:
                shares.append(quota[0] / quota[1])
        return min(shares)

    def memory(self) -> tuple[float, float]:
        """The limit, and what is left of it. Cached files can be dropped, so they count as left."""
        limit = left = math.inf
        for folder in self._folders("memory"):
            found = _numbers(folder, "memory.max", "memory.current") or _numbers(
                folder, "memory.limit_in_bytes", "memory.usage_in_bytes"
            )
            if found:
                words = _text(folder / "memory.stat").split()
                stat = dict(zip(words[::2], words[1::2]))
                cached = sum(int(stat.get(key, 0)) for key in ("inactive_file", "active_file"))
                limit, left = min(limit, found[0]), min(left, found[0] - found[1] + cached)
        return limit, left

    def _folders(self, controller: str) -> Iterator[Path]:
        for line in _text(self.membership).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                base = self.root / controller if controllers else self.root
                relative = Path(group.lstrip("/"))
                yield from (base / part for part in (relative, *relative.parents))


def usable_cores() -> int:
    process = psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    cores = len(allowed) if allowed else psutil.cpu_count() or 1
    return max(math.floor(min(cores, Cgroups().cores())), 1)


def host_memory() -> tuple[int, int]:
    """Total and available bytes."""
    memory, (limit, left) = psutil.virtual_memory(), Cgroups().memory()
    return int(min(memory.total, limit)), int(max(min(memory.available, left), 0))


def cpu_model() -> str:
    for line in _text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def find_gpus() -> Gpus:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not visible_ids(visible, 2**31):
        return Gpus((), f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU")
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return Gpus((), f"no NVIDIA driver answers ({error})")
    ids = tuple(map(str, range(count))) if visible is None else visible_ids(visible, count)
    if not ids:
        hint = "" if visible is None else f" that CUDA_VISIBLE_DEVICES={visible!r} names"
        return Gpus((), f"the NVIDIA driver has no GPU{hint}")
    return Gpus(ids) if find_spec("cupy") else Gpus((), NO_CUPY)


def visible_ids(setting: str, count: int) -> tuple[str, ...]:
    """As CUDA reads the setting: the list ends at the first entry that names no device."""
    ids = []
    for entry in (part.strip() for part in setting.split(",")):
        if not (entry.startswith(("GPU-", "MIG-")) or (entry.isdecimal() and int(entry) < count)):
            break
        ids.append(entry)
    return tuple(ids)


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _numbers(folder: Path, *names: str) -> list[int] | None:
    """None unless every file is there and holds only numbers, which 'max' is not."""
    texts = [_text(folder / name) for name in names]
    with contextlib.suppress(ValueError):
        return [int(word) for text in texts for word in text.split()] if all(texts) else None
    return None

"""The host's NUMA nodes, and the one that each GPU hangs on. Starts no CUDA context."""

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_SYSFS = Path("/sys")


@dataclass(frozen=True)
class Card:
    uuids: tuple[str, ...]
    """Its own, and those of its MIG slices."""
    model: str
    bus_id: str


@dataclass(frozen=True)
class Topology:
    """Empty where pinning would gain nothing, or nothing is known."""

    cores: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """For each node, those that the process may use."""
    gpu_nodes: Mapping[str, int] = field(default_factory=dict)
    """By the GPU's entry in CUDA_VISIBLE_DEVICES."""


def find_topology(gpu_ids: Sequence[str]) -> Topology:
    if not hasattr(os, "sched_getaffinity") or not (cores := node_cores(os.sched_getaffinity(0))):
        return Topology()
    in_bus_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return Topology(cores, gpu_nodes(gpu_ids, find_cards() if gpu_ids else [], in_bus_order))


def node_cores(allowed: Collection[int], sysfs: Path = _SYSFS) -> dict[int, tuple[int, ...]]:
    """Empty unless the allowed cores lie on several nodes."""
    nodes = {}
    try:
        for path in sysfs.glob("devices/system/node/node[0-9]*/cpulist"):
            spans = [each.split("-") for each in path.read_text().strip().split(",") if each]
            listed = {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
            if usable := listed.intersection(allowed):
                nodes[int(path.parent.name.removeprefix("node"))] = tuple(sorted(usable))
    except (OSError, ValueError):
        return {}
    return dict(sorted(nodes.items())) if len(nodes) > 1 else {}


def gpu_nodes(
    gpu_ids: Sequence[str], cards: Sequence[Card], in_bus_order: bool, sysfs: Path = _SYSFS
) -> dict[str, int]:
    """Those that are known.

    By default CUDA numbers the fastest card first, so among different models an index may mean any.
    """
    ordered = sorted(cards, key=lambda card: _sysfs_name(card.bus_id))
    is_ordered = in_bus_order or len({card.model for card in cards}) == 1
    found = {}
    for gpu_id in gpu_ids:
        if gpu_id.isdecimal():
            meant = ordered[int(gpu_id) : int(gpu_id) + 1] if is_ordered else ordered
        else:  # CUDA accepts the start of a UUID
            meant = [x for x in cards if any(uuid.startswith(gpu_id) for uuid in x.uuids)]
        nodes = {_node_of(card, sysfs) for card in meant}
        if len(nodes) == 1 and (node := nodes.pop()) >= 0:
            found[gpu_id] = node
    return found


def find_cards() -> list[Card]:
    """None unless all answer, since a gap would shift the indices."""
    import pynvml

    def uuids(handle: object) -> tuple[str, ...]:
        found = [pynvml.nvmlDeviceGetUUID(handle)]
        with contextlib.suppress(pynvml.NVMLError):
            for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError):
                    part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number)
                    found.append(pynvml.nvmlDeviceGetUUID(part))
        return tuple(map(_text, found))

    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [
                Card(
                    uuids(each),
                    _text(pynvml.nvmlDeviceGetName(each)),
                    _text(pynvml.nvmlDeviceGetPciInfo(each).busId),
                )
                for each in handles
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _sysfs_name(bus_id: str) -> str:
    """NVML writes capitals, and eight digits for the domain."""
    domain, _, rest = bus_id.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}"


def _node_of(card: Card, sysfs: Path) -> int:
    """Negative if unknown, as the kernel has it."""
    try:
        return int((sysfs / "bus/pci/devices" / _sysfs_name(card.bus_id) / "numa_node").read_text())
    except (OSError, ValueError):
        return -1

"""How busy a device is: what its worker sends with each heartbeat, and the reading of it."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hybridsched.cost.profile import Device
from hybridsched.model.units import KIB
from hybridsched.runtime import roster
from hybridsched.runtime.machine import CPU, this_machine

KEY = "hybridsched_vitals"

_PAUSE_S = 0.2
_AVERAGED = 4  # NVML watches PCIe for 20 ms a call, so one sample says little


@dataclass(frozen=True)
class Vitals:
    """A figure is None where the device does not tell it."""

    utilisation: float | None = None
    """From 0 to 1: the share of its cores in use, or of the time in which a kernel ran."""
    used_bytes: int | None = None
    total_bytes: int | None = None
    in_bytes_per_s: float | None = None
    out_bytes_per_s: float | None = None
    in_bytes: float | None = None
    """Over PCIe since the worker started, estimated from the samples of the rate."""
    out_bytes: float | None = None


def start(device_name: str) -> Callable[[Any], dict[str, Any]]:
    """A metric for Dask's `Worker`. It never blocks."""
    if device_name == CPU:
        cores = this_machine().cpu.team.threads
        return lambda worker: _of_process(
            worker.monitor.recent(), cores, worker.memory_manager.memory_limit
        )
    sampler = _Sampler(roster.gpu_identities()[int(device_name.removeprefix("gpu"))])
    threading.Thread(target=sampler.run, name="hybridsched-vitals", daemon=True).start()
    return lambda _: sampler.latest


def read(workers: Mapping[str, Mapping[str, Any]]) -> list[tuple[Device, Vitals]]:
    """From the scheduler's identity. An adopted worker's devices share its process's figures."""
    found = []
    for member in roster.members(workers):
        worker = workers[member.address]
        metrics = worker["metrics"]
        if KEY in metrics:
            figures = metrics[KEY]
        elif member.device.kind == "cpu":
            figures = _of_process(metrics, worker["nthreads"], worker["memory_limit"])
        else:
            figures = {}
        # A worker of a later version may send more.
        known = {name: figures.get(name) for name in Vitals.__dataclass_fields__}
        found.append((member.device, Vitals(**known)))
    return found


def _of_process(monitored: Mapping[str, Any], cores: int, limit: int | None) -> dict[str, Any]:
    return {
        "utilisation": min(monitored.get("cpu", 0) / 100 / max(cores, 1), 1.0),
        "used_bytes": monitored.get("memory"),
        "total_bytes": limit or None,
    }


class _Sampler:
    """Of the whole card, whoever uses it. Virtual machines and MIG refuse some of NVML's calls."""

    def __init__(self, uuid: str) -> None:
        self.latest: dict[str, Any] = {}
        self._uuid = uuid
        self._rates: dict[str, deque[float]] = {x: deque(maxlen=_AVERAGED) for x in ("in", "out")}
        self._moved = dict.fromkeys(self._rates, 0.0)
        self._sampled = time.monotonic()

    def run(self) -> None:
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            while True:
                self.latest = self._sample(pynvml, card)
                time.sleep(_PAUSE_S)

    def _sample(self, pynvml: Any, card: Any) -> dict[str, Any]:
        now = time.monotonic()
        elapsed_s, self._sampled = now - self._sampled, now
        figures: dict[str, Any] = {}
        with contextlib.suppress(pynvml.NVMLError):
            figures["utilisation"] = pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(card)
            figures |= {"used_bytes": memory.used, "total_bytes": memory.total}
        counters = {"in": pynvml.NVML_PCIE_UTIL_RX_BYTES, "out": pynvml.NVML_PCIE_UTIL_TX_BYTES}
        for way, rates in self._rates.items():
            with contextlib.suppress(pynvml.NVMLError):
                rates.append(pynvml.nvmlDeviceGetPcieThroughput(card, counters[way]) * KIB)
                self._moved[way] += rates[-1] * elapsed_s
                figures[f"{way}_bytes_per_s"] = sum(rates) / len(rates)
                figures[f"{way}_bytes"] = self._moved[way]
        return figures

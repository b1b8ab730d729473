"""This process's devices: their engines, calibrations and memory. Each starts when first needed."""

import contextlib
import functools
import math
import os
import platform
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hybridsched.backends.cpu.blas import blas_threads
from hybridsched.backends.cpu.engine import CpuEngine
from hybridsched.backends.host_memory import HostPool
from hybridsched.cost.profile import Profile
from hybridsched.cost.records import profile_from_record, profile_to_record
from hybridsched.errors import DeviceError
from hybridsched.model.dtypes import BLAS_DTYPES, DType
from hybridsched.runtime import hardware, store
from hybridsched.runtime.tuning.records import with_tunings

if TYPE_CHECKING:
    from hybridsched.backends.gpu.engine import GpuEngine

CPU = "cpu"
_STAGING_THREADS = 8  # for each direction; more only contend for the GIL
_AMPLE, _RECENT_S = 64, 0.25


class Machine:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self.cores = hardware.usable_cores()
        self.total_bytes = hardware.host_memory()[0]
        self.pool = HostPool(self.total_bytes // 4)
        blas = blas_threads() or self.cores
        self.cpu = CpuEngine(min(self.cores, blas), self.pool, caps_blas=blas > self.cores)
        self.staging_threads = min(self.cores, _STAGING_THREADS)
        self._found: tuple[tuple[str, ...], str | None] | None = None
        self._engines: dict[str, GpuEngine] = {}
        self._profiles: dict[str, Profile] = {}
        self._free: dict[str, tuple[float, int]] = {}

    def gpus(self) -> tuple[tuple[str, ...], str | None]:
        """The names of the usable GPUs and, if there are none, the reason."""
        if self._engines and self._pid != os.getpid():
            return (), "this process was forked after CUDA had started in its parent"
        with self._lock:
            if self._found is None:
                self._found = self._find_gpus()
            return self._found

    def keep_to(self, gpu: str | None, problem: str, host_bytes: int | None) -> None:
        """For a worker that sees more than it was given. `problem` is why it has no GPU."""
        with self._lock:
            self._found = ((gpu,), None) if gpu else ((), problem)
            self.total_bytes = min(self.total_bytes, host_bytes or self.total_bytes)
            self.pool.shrink(self.total_bytes // 4)

    @property
    def has_looked_for_gpus(self) -> bool:
        """Looking starts CUDA, which takes about a second."""
        return self._found is not None

    def gpu(self, name: str) -> "GpuEngine":
        if (engine := self._engines.get(name)) is None:
            with self._lock:
                from hybridsched.backends.gpu.engine import GpuEngine
                from hybridsched.runtime.tuning.tuner import Tuner

                if name not in self._engines:
                    tuner = functools.partial(Tuner, lambda: self.profile(name), self.cores)
                    self._engines[name] = GpuEngine(int(name[3:]), self.staging_threads, tuner)
                    self._pid = os.getpid()
                engine = self._engines[name]
        return engine

    def require_gpus(self) -> tuple[str, ...]:
        names, problem = self.gpus()
        if not names:
            raise DeviceError(f"no GPU is usable: {problem}")
        return names

    def free_bytes(self, name: str, needed_bytes: float = math.inf) -> int:
        """Asking takes up to a millisecond, so a recent answer serves if it dwarfs the need."""
        asked, free = self._free.get(name, (0.0, 0))
        if free > _AMPLE * needed_bytes and time.monotonic() - asked < _RECENT_S:
            return free
        if name == CPU:
            free = hardware.host_memory()[1] + self.pool.idle_bytes
        else:
            free = self.gpu(name).card.free_bytes()
        self._free[name] = time.monotonic(), free
        return free

    def describe(self, name: str) -> tuple[str, int]:
        """A device's model and total memory."""
        if name == CPU:
            return hardware.cpu_model(), self.total_bytes
        return self.gpu(name).card.describe()

    def profile(self, name: str) -> Profile:
        """The stored calibration; the device is measured if there is none."""
        with self._lock:
            if name not in self._profiles:
                path = self.calibration_path(name)
                if (profile := profile_from_record(store.read(path))) is None:
                    with store.exclusive("calibration"):
                        profile = profile_from_record(store.read(path)) or self._measure(name)
                self._profiles[name] = with_tunings(profile)
            return self._profiles[name]

    def calibrate(self, name: str) -> Profile:
        with self._lock, store.exclusive("calibration"):
            for dtype in BLAS_DTYPES:
                with contextlib.suppress(OSError):
                    self.solvers_path(name, dtype).unlink()
            self._profiles[name] = with_tunings(self._measure(name))
            return self._profiles[name]

    def calibration_path(self, name: str) -> Path:
        """By hardware rather than by host, so that like nodes with one home folder share it."""
        host = (hardware.cpu_model(), platform.machine(), self.cores)
        if name == CPU:
            return store.location("calibration", (host, self.cpu.team.threads, np.__version__))
        return store.location("calibration", (host, self.staging_threads, self.describe(name)))

    def solvers_path(self, name: str, dtype: DType) -> Path:
        return store.location("solvers", (self.calibration_path(name).stem, dtype.name))

    def _measure(self, name: str) -> Profile:
        from hybridsched.runtime.calibration import calibrate_cpu, calibrate_gpu

        model = self.describe(name)[0]
        if name == CPU:
            profile = calibrate_cpu(self.cpu, model)
        else:
            profile = calibrate_gpu(self.gpu(name), model, self.staging_threads)
        store.write(self.calibration_path(name), profile_to_record(profile))
        return profile

    def _find_gpus(self) -> tuple[tuple[str, ...], str | None]:
        found = hardware.find_gpus()
        if not found.ids:
            return (), found.problem
        names, problem = [], None
        for name in (f"gpu{index}" for index in range(len(found.ids))):
            try:
                self.gpu(name).card.check()
                names.append(name)
            except Exception as error:  # a broken CUDA set-up fails in many ways; all mean the CPU
                lines = str(error).strip().splitlines() or [""]
                problem = f"CUDA failed on {name} ({type(error).__name__}: {lines[0]})"
        return tuple(names), None if names else problem


def _once(make: Callable[[], Machine]) -> Callable[[], Machine]:
    lock, cached = threading.Lock(), functools.cache(make)

    def get() -> Machine:
        with lock:
            return cached()

    return get


this_machine = _once(Machine)

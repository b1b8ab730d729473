"""A workload's own task as an operation."""

import math
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from hybridsched.cost.operation import HOST, Demand, Operand
from hybridsched.cost.predict import copy_curve, multiply_add_rate
from hybridsched.cost.profile import Device
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.dtypes import DType, gpu_supports
from hybridsched.model.network import Shape
from hybridsched.model.task import Task

_ALIGNMENT = 256
# Python's part in a task of a few dozen calls. On a GPU each is a launch or a copy.
_CALLS_S = {"cpu": 5e-4, "gpu": 1.5e-3}


class Fit(NamedTuple):
    """A task's memory on one device."""

    workspace_bytes: int
    uploads: tuple[int, ...]
    """The positions of the inputs that are copied to the GPU whole, before the task starts."""
    total_bytes: int


@dataclass(frozen=True, eq=False)
class OwnTask:
    task: Task
    sizes: tuple[int, ...]
    """The elements of each input."""

    @property
    def shape(self) -> Shape:
        """One row of the job's terms."""
        return (1, *self.task.shape)

    @property
    def dtype(self) -> DType:
        return np.dtype(self.task.dtype)

    @property
    def multiply_adds(self) -> int:
        return self.task.multiply_adds

    def fit(self, device: Device, arrays: tuple[Operand, ...]) -> Fit:
        task, room_bytes = self.task, device.memory_bytes
        if device.kind == "gpu" and type(task).on_gpu is Task.on_gpu:
            raise DeviceError(f"{task.name} has no kernel for a GPU")
        nbytes = task.workspace_bytes(device.kind, threads_of(device), room_bytes)
        if nbytes > room_bytes:
            raise MemoryLimitError(
                f"{task.name} needs at least {nbytes:,} bytes on {device.name} "
                f"but may use {room_bytes:,}; allow more memory"
            )
        arriving = self._arriving(device, arrays) if device.kind == "gpu" else {}
        arriving = {i: n for i, n in arriving.items() if gpu_supports(arrays[i].dtype)}
        total_bytes = nbytes + sum(n + _ALIGNMENT for n in arriving.values())
        if total_bytes > room_bytes:
            return Fit(nbytes, (), nbytes)
        return Fit(nbytes, tuple(arriving), total_bytes)

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        """An input counts once, though a task that is short of memory may load parts again."""
        fit, profile = self.fit(device, arrays), device.profile
        compute_s = self.multiply_adds / multiply_add_rate(self.dtype, profile)
        compute_s += self.task.traffic_bytes(device.kind) / profile.memory_bytes_per_s
        compute_s += _CALLS_S[device.kind]
        arriving = self._arriving(device, arrays)
        transfer_s = sum(arriving.values()) / (device.remote_bytes_per_s or math.inf)
        if link := profile.link:
            transfer_s += sum(
                copy_curve(link, False, arrays[i].pinned)(n) for i, n in arriving.items()
            )
        moves = bool(link or device.remote_bytes_per_s)
        return Demand(
            total_s=compute_s + transfer_s,
            compute_s=compute_s,
            transfer_s=transfer_s,
            bytes_in=moves * sum(arriving.values()),
            bytes_out=moves * math.prod(self.shape) * self.dtype.itemsize,
            workspace_bytes=fit.total_bytes,
            pieces=1,
            multiply_adds=self.multiply_adds,
        )

    def routine(self, device: Device, arrays: tuple[Operand, ...]) -> NoReturn:
        raise AssertionError("a workload's task brings its own kernels")

    def _arriving(self, device: Device, arrays: tuple[Operand, ...]) -> dict[int, int]:
        """The bytes of each input that the device lacks, by position."""
        return {
            i: size * each.dtype.itemsize
            for i, (size, each) in enumerate(zip(self.sizes, arrays))
            if HOST in each.homes and device.name not in each.homes
        }


def threads_of(device: Device) -> int:
    return device.profile.threads if device.kind == "cpu" else 1

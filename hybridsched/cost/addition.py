"""The operation that adds partial sums up, which the router makes while a job runs."""

import math
from dataclasses import dataclass
from typing import NoReturn

from hybridsched.cost.operation import Demand, Operand
from hybridsched.cost.profile import Device
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape

_WORKER_BYTES_PER_S = 4e9  # adding in host memory on the one core of a GPU's worker


@dataclass(frozen=True)
class Addition:
    shape: Shape
    dtype: DType
    count: int

    @property
    def multiply_adds(self) -> int:
        return self.count * math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def fits(self, device: Device) -> bool:
        """A sum too large for a GPU is made in its worker's host memory."""
        return device.kind == "cpu" or 3 * self.nbytes <= device.memory_bytes

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        profile, nbytes = device.profile, self.nbytes
        compute_s = self.count * (profile.call_s + 3 * nbytes / profile.memory_bytes_per_s)
        transfer_s, bytes_in, bytes_out = 0.0, 0, 0
        if not self.fits(device):
            compute_s = self.count * nbytes / _WORKER_BYTES_PER_S
        elif link := profile.link:
            *inward, outward = (device.name not in each.homes for each in arrays)
            bytes_in, bytes_out = sum(inward) * nbytes, outward * nbytes
            transfer_s = sum(inward) * link.upload(nbytes) + outward * link.download(nbytes)
        if rate := device.remote_bytes_per_s:
            transfer_s += len(arrays) * nbytes / rate
        workspace_bytes = bytes_out + nbytes * (bytes_in > 0)
        times = compute_s + transfer_s, compute_s, transfer_s
        return Demand(*times, bytes_in, bytes_out, workspace_bytes, 1, self.multiply_adds)

    def routine(self, device: Device, arrays: tuple[Operand, ...]) -> NoReturn:
        raise AssertionError("an addition runs as a chain of copies that add")

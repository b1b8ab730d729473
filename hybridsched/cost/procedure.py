"""An operation that brings its own code, as the factorisations and solves do."""

import abc
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from hybridsched.cost.operation import HOST, RESIDENT_USES, Demand, Operand
from hybridsched.cost.predict import copy_curve
from hybridsched.cost.profile import Device
from hybridsched.errors import MemoryLimitError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape

_ALIGNMENT = 256


class Result(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Procedure(abc.ABC):
    """Equal ones must compare and hash equal, since routes are kept by them. It is pickled.

    Several results lie end to end in one output of bytes.
    """

    if TYPE_CHECKING:

        @property
        def name(self) -> str:
            """For the dashboard and the report."""

    @property
    @abc.abstractmethod
    def results(self) -> tuple[Result, ...]: ...

    @property
    @abc.abstractmethod
    def multiply_adds(self) -> int: ...

    @abc.abstractmethod
    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        """`arrays` are the inputs and then the output. See `priced`."""

    @abc.abstractmethod
    def run(
        self, device: Device, arrays: Sequence[Any], on_piece: Callable[[], None] | None
    ) -> None:
        """Fill the output, the last array, and return when that is done. Inputs must not change.

        Each array is NumPy's, or CuPy's on this device; an input may also be a `Reader`. Inputs
        have the caller's dtypes and strides. `on_piece` raises once the job is cancelled.
        """

    @property
    def calibrated_dtype(self) -> DType | None:
        """If its demand reads a profile's `solvers` for one, which are measured when needed."""
        return None

    @property
    def shape(self) -> Shape:
        results = self.results
        return results[0].shape if len(results) == 1 else (self.offsets_bytes[-1],)

    @property
    def dtype(self) -> DType:
        results = self.results
        return results[0].dtype if len(results) == 1 else np.dtype(np.uint8)

    @property
    def offsets_bytes(self) -> list[int]:
        """Of each of several results, and of their end."""
        offsets = [0]
        for result in self.results:
            offsets.append(offsets[-1] + aligned(result.nbytes))
        return offsets

    def views(self, output: Any) -> list[Any]:
        """Each result within a NumPy or CuPy output."""
        if len(results := self.results) == 1:
            return [output]
        return [
            output[at : at + result.nbytes].view(result.dtype).reshape(result.shape)
            for at, result in zip(self.offsets_bytes, results)
        ]

    def routine(self, device: Device, arrays: tuple[Operand, ...]) -> NoReturn:
        raise AssertionError("a procedure brings its own code")


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def is_there(operand: Operand, device: Device) -> bool:
    """Whether the device has the array when the task starts. A resident is brought to it."""
    return operand.resident or (HOST if device.kind == "cpu" else device.name) in operand.homes


def priced(
    procedure: Procedure,
    device: Device,
    arrays: tuple[Operand, ...],
    sizes_bytes: Iterable[int],
    compute_s: float,
    workspace_bytes: int,
    pieces: int = 1,
) -> Demand:
    """With the copies of the arrays, which have these sizes, that are not on the device.

    With several pieces, all but the first one's copies overlap compute.
    """
    if workspace_bytes > device.memory_bytes:
        raise MemoryLimitError(
            f"{procedure.name} needs {workspace_bytes:,} bytes on {device.name} "
            f"but may use {device.memory_bytes:,}; raise memory_limit"
        )
    link, network, output = device.profile.link, device.remote_bytes_per_s, len(arrays) - 1
    transfer_s, moved = 0.0, [0, 0]
    for i, (operand, nbytes) in enumerate(zip(arrays, sizes_bytes)):
        is_output = i == output
        if device.name in operand.homes or (is_output and operand.resident) or not nbytes:
            continue
        seconds = operand.detour_s + (nbytes / network if network else 0.0)
        if link:
            seconds += copy_curve(link, is_output, operand.pinned)(nbytes)
        transfer_s += seconds / (RESIDENT_USES if operand.resident else 1)
        moved[is_output] += nbytes * (seconds > 0)
    total_s = max(compute_s, transfer_s) + min(compute_s, transfer_s) / pieces
    return Demand(
        total_s + device.profile.call_s,
        compute_s + device.profile.call_s,
        transfer_s,
        moved[0],
        moved[1],
        workspace_bytes,
        pieces,
        procedure.multiply_adds,
    )

"""Where a call's arrays lie in this process, and which of its devices the call may use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybridsched.backends.host_memory import POOLED_BYTES
from hybridsched.cost.links import peer_bytes_per_s
from hybridsched.cost.operation import HOST, Operand
from hybridsched.cost.profile import Device
from hybridsched.errors import MemoryLimitError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Expression, Shape, dense_strides, fold
from hybridsched.model.units import rounded_down
from hybridsched.runtime.arrays import Resident, element_strides, homes, is_cupy, may_arrive
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.request import Options, check_result_fits
from hybridsched.scheduling.router import Snapshot

SHARE_OF_FREE = {"cpu": 0.8, "gpu": 0.9}


@dataclass(frozen=True)
class Planned:
    """Stands for a C-contiguous NumPy array that does not exist yet."""

    shape: Shape
    dtype: DType

    @property
    def strides(self) -> Shape:
        return tuple(n * self.dtype.itemsize for n in dense_strides(self.shape))


@dataclass(frozen=True)
class Placement:
    arrays: tuple[Operand, ...]
    """The operands, with diagonals and broadcasts folded, and then the output."""
    snapshot: Snapshot
    host_bytes: int


def allowed_devices(device: str) -> tuple[list[str], dict[str, str]]:
    """The names of the devices that the option allows, and why others are absent."""
    if device == "cpu":
        return [CPU], {"gpu": "device='cpu' was asked for"}
    if device == "gpu":
        return list(this_machine().require_gpus()), {"cpu": "device='gpu' was asked for"}
    names, problem = this_machine().gpus()
    return [CPU, *names], {"gpu": problem} if problem else {}


def usable_devices(options: Options) -> list[Device]:
    machine = this_machine()
    return [
        _device(name, _budget_of(name, machine.free_bytes(name), options))
        for name in _with_room(options.device, {})[0]
    ]


def _with_room(device: str, ceilings: Mapping[str, int]) -> tuple[list[str], dict[str, str]]:
    """The allowed devices, less the GPUs that are too full even to be calibrated."""
    names, absent = allowed_devices(device)
    full = {name: "it ran out of memory" for name in names if ceilings.get(name) == 0}
    for name in names:
        try:
            if name != CPU and name not in full:
                this_machine().profile(name)
        except MemoryLimitError as error:
            full[name] = str(error)
    if len(full) == len(names):
        raise MemoryLimitError("; ".join(f"{name}: {why}" for name, why in full.items()))
    return [name for name in names if name not in full], absent | full


def result_home(operands: Sequence[Any], out: Any) -> str | None:
    """None for a resident result, which stays where it is made."""
    if out is not None:
        return homes(out)[0]
    if any(isinstance(each, Resident) for each in operands):
        return None
    return next((homes(each)[0] for each in operands if is_cupy(each)), HOST)


def describe(
    expression: Expression, operands: Sequence[Any], out: Any, dtype: DType
) -> tuple[Operand, ...]:
    """Everything that can be told without a GPU or a calibration."""
    described = [_operand(each, axes) for each, axes in zip(operands, expression.axes)]
    network, home = expression.network, result_home(operands, out)
    output = _operand(Planned(network.shape, dtype) if out is None else out, network.output)
    if home is None:
        return (*described, replace(output, resident=True))
    return (*described, replace(output, homes=frozenset({home})))


def place(
    expression: Expression,
    operands: Sequence[Any],
    out: Any,
    dtype: DType,
    options: Options,
    afresh: bool,
    ceilings: Mapping[str, int] | None = None,
) -> Placement:
    """Unless `afresh`, small work may go by a recent reading of the free memory.

    `ceilings` bound the bytes of GPUs that had less than they seemed to; with 0, one is left out.
    """
    ceilings = ceilings or {}
    machine, network = this_machine(), expression.network
    home = result_home(operands, out)
    result_bytes = math.prod(network.shape) * dtype.itemsize if out is None else 0
    values = [*operands, Planned(network.shape, dtype) if out is None else out]
    sizes = [math.prod(each.shape) * each.dtype.itemsize for each in values]
    needed_bytes = math.inf if afresh else sum(sizes)
    free = {CPU: machine.free_bytes(CPU, needed_bytes)}
    if out is None:
        owner = CPU if home in (None, HOST) else home
        room = free.get(owner) or machine.free_bytes(owner)
        check_result_fits(network, dtype, room, "host memory" if owner == CPU else owner)
    names, absent = _with_room(options.device, ceilings)
    gpus = [name for name in names if name != CPU]
    free.update((name, machine.free_bytes(name, needed_bytes)) for name in gpus)
    arrays = list(describe(expression, operands, out, dtype))
    # Residents that would crowd a GPU, or overrun the limit, stay on the host and are streamed.
    arriving = sum(n for x, n in zip(arrays, sizes) if x.resident and x.homes == {HOST})
    fits = all(may_arrive(arriving, free[name]) for name in gpus)
    if gpus and not (fits and arriving <= (options.memory_limit or math.inf) and not ceilings):
        arrays, arriving = [replace(each, resident=False) for each in arrays], 0
    for i, (each, value, nbytes) in enumerate(zip(arrays, values, sizes)):
        if HOST not in each.homes:
            link = machine.profile(min(each.homes)).link
            assert link is not None
            curve = link.upload_pinned if i == len(operands) else link.download_pinned
            arrays[i] = replace(each, detour_s=curve(nbytes))
        elif gpus and nbytes >= POOLED_BYTES and isinstance(value, np.ndarray):
            arrays[i] = replace(each, pinned=machine.gpu(gpus[0]).is_pinned(value))
        elif nbytes >= POOLED_BYTES and out is None and i == len(operands):
            arrays[i] = replace(each, pinned=True)  # a recycled block is
    budgets = {}
    for name, nbytes in free.items():
        taken = result_bytes if name == CPU else arriving + result_bytes * (home == name)
        budgets[name] = _budget_of(name, nbytes - taken, options)
        budgets[name] = min(budgets[name], ceilings.get(name, budgets[name]))
    devices = tuple(_device(name, budgets[name]) for name in names)
    return Placement(tuple(arrays), Snapshot(devices, absent=absent), budgets[CPU])


def budget(free_bytes: float, limit: int | None) -> int:
    free = max(int(free_bytes), 1)
    return min(rounded_down(free), limit or free)


def _device(name: str, memory_bytes: int) -> Device:
    profile = this_machine().profile(name)
    return Device(name, profile, memory_bytes, peer_bytes_per_s=peer_bytes_per_s(profile))


def _budget_of(name: str, free_bytes: int, options: Options) -> int:
    return budget(SHARE_OF_FREE["cpu" if name == CPU else "gpu"] * free_bytes, options.memory_limit)


def _operand(value: Any, axes: tuple[int, ...]) -> Operand:
    strides = (Planned(value.shape, value.dtype) if isinstance(value, Resident) else value).strides
    return Operand(
        value.dtype,
        element_strides(*fold(axes, value.shape, strides), value.dtype),
        frozenset({HOST} if isinstance(value, Planned) else homes(value)),
        resident=isinstance(value, Resident),
    )

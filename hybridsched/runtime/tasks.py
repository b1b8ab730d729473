"""What runs on a worker. Every function here may run twice without harm."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from distributed import Worker, get_worker

from hybridsched.backends.host_memory import Array
from hybridsched.cost.operation import HOST, Operation
from hybridsched.cost.profile import Device
from hybridsched.errors import JobCancelledError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, Term
from hybridsched.model.routine import Region, part_of
from hybridsched.runtime import execution, roster
from hybridsched.runtime.arrays import Resident, folded, homes, may_arrive, reach
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.orders import first_equal
from hybridsched.runtime.shared import SharedArray


@dataclass(frozen=True)
class Source:
    """An input: a small array, a shared one, or the place of a dependency among the arguments."""

    value: Array | SharedArray | int
    region: Region | None = None
    axes: Term | None = None
    """If it has yet to be folded."""


@dataclass(frozen=True)
class Assignment:
    number: int
    operation: Operation
    sources: tuple[Source, ...]
    dtype: DType
    memory_bytes: int
    destination: Source | None
    """Shared memory for the result; without any, Dask carries it."""
    stays: bool


@dataclass(frozen=True)
class Joining:
    shape: Shape
    dtype: DType
    regions: tuple[Region, ...]
    destination: SharedArray | None
    written: bool
    """Whether the parts are tiles that already lie in the destination."""


@dataclass(frozen=True)
class Timing:
    worker: str
    seconds: float


@dataclass(frozen=True)
class Outcome:
    value: Array | SharedArray | Resident
    timings: Mapping[int, Timing]
    """Of this task and of all before it, by number."""

    def __sizeof__(self) -> int:
        """For Dask's accounts of memory and transfers."""
        return 256 if isinstance(self.value, SharedArray) else 256 + self.value.nbytes


def compute(assignment: Assignment, *dependencies: Any) -> Outcome:
    start, worker = time.perf_counter(), get_worker()
    device, key = _own_device(assignment.memory_bytes), worker.get_current_task()
    operation = first_equal(assignment.operation)
    arrays = [_open(source, dependencies, device) for source in assignment.sources]
    value: Any
    if assignment.destination is None:
        out = execution.new_output(device, operation.shape, assignment.dtype, assignment.stays)
        value = out if isinstance(out, np.ndarray) else Resident(homes(out)[0], out)
    else:
        out, value = _open(assignment.destination, (), device), assignment.destination.value
    execution.run_task(operation, device, [*arrays, out], lambda: stop_if_cancelled(worker, key))
    timing = Timing(str(worker.name), time.perf_counter() - start)
    return Outcome(value, {**_timings(dependencies), assignment.number: timing})


def join(joining: Joining, *parts: Outcome) -> Outcome:
    shared = joining.destination
    whole = np.empty(joining.shape, joining.dtype) if shared is None else shared.open()
    if not joining.written:
        execution.join(whole, zip(joining.regions, (host_value(part.value) for part in parts)))
    return Outcome(shared or whole, _timings(parts))


def hold(value: Array | SharedArray) -> Resident:
    """Keep an operand on this worker, and on its GPU once that has used it."""
    return Resident(HOST, host_value(value))


def stop_if_cancelled(worker: Worker, key: Any) -> None:
    if (task := worker.state.tasks.get(key)) is None or task.state == "cancelled":
        raise JobCancelledError("the job was cancelled")


def host_value(value: Array | SharedArray | Resident) -> Array:
    return value.open() if isinstance(value, SharedArray) else np.asarray(value)


def _own_device(memory_bytes: int) -> Device:
    """A task whose worker died may come to any other: of another kind, smaller, or not ours."""
    machine, name = this_machine(), CPU
    if introduce := get_worker().startup_information.get(roster.KEY):
        name = next(iter(machine.gpus()[0]), CPU)
        memory_bytes = min(memory_bytes, introduce(get_worker())["memory_bytes"])
    return Device(name, machine.profile(name), memory_bytes)


def _open(source: Source, dependencies: tuple[Any, ...], device: Device) -> Any:
    value = dependencies[source.value] if isinstance(source.value, int) else source.value
    value = value.value if isinstance(value, Outcome) else value
    if isinstance(value, Resident):
        home = HOST if device.kind == "cpu" else device.name
        fits = value.nbytes <= device.memory_bytes and may_arrive(
            value.nbytes, this_machine().free_bytes(device.name)
        )
        array = reach(value, home, fits)
    else:
        array = host_value(value)
    return part_of(array if source.axes is None else folded(array, source.axes), source.region)


def _timings(dependencies: tuple[Any, ...]) -> dict[int, Timing]:
    outcomes = (each for each in dependencies if isinstance(each, Outcome))
    return {number: timing for each in outcomes for number, timing in each.timings.items()}

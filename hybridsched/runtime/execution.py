"""Runs one task on one device of this process."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.cost.operation import HOST, ON_HOST, Operand, Operation
from hybridsched.cost.own_task import OwnTask
from hybridsched.cost.procedure import Procedure
from hybridsched.cost.profile import Device
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.reader import Reader
from hybridsched.model.routine import Routine
from hybridsched.model.units import MIB
from hybridsched.planning.chain import Chain
from hybridsched.runtime.arrays import element_strides
from hybridsched.runtime.chains import ChainRun
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.own_tasks.running import run_own_task

Run = Callable[[Sequence[Any], OnPiece], None]
"""Takes the operands and then the output."""

_ADMITTED_BYTES = 64 * MIB  # a smaller run is too short to pay for taking turns


def load(operation: Operation, device: Device, arrays: tuple[Operand, ...]) -> Run:
    loaded, nbytes = (
        _load(operation, device, arrays),
        operation.demand(device, arrays).workspace_bytes,
    )
    if device.kind == "cpu" or nbytes < min(_ADMITTED_BYTES, device.memory_bytes // 16):
        return loaded
    gpu = this_machine().gpu(device.name)

    def admitted(arrays: Sequence[Any], on_piece: OnPiece) -> None:
        with gpu.admit(nbytes, device.memory_bytes):
            loaded(arrays, on_piece)

    admitted.express = getattr(loaded, "express", None)  # type: ignore[attr-defined]
    return admitted


def as_they_lie(planned: Sequence[Operand], arrays: Sequence[Any]) -> tuple[Operand, ...]:
    """The planned operands with the strides of these arrays, which a detour may have changed."""
    return tuple(replace(each, strides=describe(x).strides) for each, x in zip(planned, arrays))


def describe(array: Any) -> Operand:
    """Of a NumPy or CuPy array or a `Reader`. Equal ones are one object."""
    gpu = None if isinstance(array, np.ndarray | Reader) else array.device.id
    return _operand(array.shape, array.strides, array.dtype, gpu)


def describe_all(arrays: Sequence[Any], pinned: Iterable[int]) -> tuple[Operand, ...]:
    """`pinned` are the positions that were planned as page-locked, which shapes a GPU's pieces."""
    operands = list(map(describe, arrays))
    for i in pinned:
        operands[i] = replace(operands[i], pinned=operands[i].homes == ON_HOST)
    return tuple(operands)


def run_task(
    operation: Operation,
    device: Device,
    operands: tuple[Operand, ...],
    arrays: Sequence[Any],
    on_piece: OnPiece,
) -> None:
    if device.kind == "cpu":
        _load(operation, device, operands)(arrays, on_piece)
        return
    nbytes = operation.demand(device, operands).workspace_bytes
    with this_machine().gpu(device.name).admit(nbytes, device.memory_bytes):
        _load(operation, device, operands)(arrays, on_piece)


def new_output(device: Device, shape: Shape, dtype: DType, on_gpu: bool) -> Any:
    machine = this_machine()
    if device.kind == "cpu":
        return machine.pool.empty(shape, dtype)
    engine = machine.gpu(device.name)
    return engine.empty(shape, dtype) if on_gpu else machine.pool.empty(shape, dtype, engine.pin)


@functools.lru_cache(maxsize=4096)
def _operand(shape: Shape, strides: Shape | None, dtype: DType, gpu: int | None) -> Operand:
    homes = ON_HOST if gpu is None else frozenset({f"gpu{gpu}"})
    return Operand(
        dtype, None if strides is None else element_strides(shape, strides, dtype), homes
    )


def _load(operation: Operation, device: Device, arrays: tuple[Operand, ...]) -> Run:
    if isinstance(operation, Chain):
        return ChainRun(operation, operation.fit(device, arrays))
    if isinstance(operation, Procedure):
        return functools.partial(operation.run, device)
    if isinstance(operation, OwnTask):
        return functools.partial(run_own_task, operation, device, arrays)
    machine, routine = this_machine(), operation.routine(device, arrays)
    if isinstance(routine, Routine):
        engine = machine.cpu if device.kind == "cpu" else machine.gpu(device.name)
        loaded: Run = engine.prepare(routine)
        return loaded
    from hybridsched.runtime.blocks.running import load_routine

    return load_routine(routine, HOST if device.kind == "cpu" else device.name)

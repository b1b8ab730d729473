"""Runs one task on one device of this process."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.backends import tracing
from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.cost.operation import HOST, ON_HOST, Operand, Operation
from hybridsched.cost.profile import Device
from hybridsched.model.bounds import region_from
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.reader import Reader
from hybridsched.model.routine import Routine, part_of
from hybridsched.model.units import MIB
from hybridsched.planning.chain import Chain, Use
from hybridsched.runtime.arrays import element_strides, folded
from hybridsched.runtime.machine import this_machine

Run = Callable[[Sequence[Any], OnPiece], None]
"""Takes the operands and then the output."""

_ADMITTED_BYTES = 64 * MIB  # a smaller run is too short to pay for taking turns
_TRACED_LINKS = 32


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

    return admitted


def as_they_lie(planned: Sequence[Operand], arrays: Sequence[Any]) -> tuple[Operand, ...]:
    """The planned operands with the strides of these arrays, which a detour may have changed."""
    return tuple(replace(each, strides=describe(x).strides) for each, x in zip(planned, arrays))


def describe(array: Any) -> Operand:
    """Of a NumPy or CuPy array or a `Reader`. Equal ones are one object."""
    gpu = None if isinstance(array, np.ndarray | Reader) else array.device.id
    return _operand(array.shape, array.strides, array.dtype, gpu)


def run_task(
    operation: Operation, device: Device, arrays: Sequence[Any], on_piece: OnPiece
) -> None:
    operands = tuple(map(describe, arrays))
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
        return functools.partial(_run_chain, operation, device, arrays)
    machine, routine = this_machine(), operation.routine(device, arrays)
    if isinstance(routine, Routine):
        engine = machine.cpu if device.kind == "cpu" else machine.gpu(device.name)
        loaded: Run = engine.prepare(routine)
        return loaded
    from hybridsched.runtime.blocks.running import load_routine

    return load_routine(routine, HOST if device.kind == "cpu" else device.name)


def _run_chain(
    chain: Chain,
    device: Device,
    operands: tuple[Operand, ...],
    arrays: Sequence[Any],
    on_piece: OnPiece,
) -> None:
    fitted, (*inputs, out) = chain.fit(device, operands), arrays
    on_gpu = device.kind == "gpu"
    for i in fitted.staged:
        host, inputs[i] = inputs[i], new_output(device, inputs[i].shape, inputs[i].dtype, True)
        this_machine().gpu(device.name).upload(host, inputs[i])
    scratch = new_output(device, (chain.scratch,), chain.dtype, on_gpu) if chain.scratch else None
    made = new_output(device, chain.shape, chain.dtype, True) if fitted.makes_output else out
    wholes, runs = [*inputs, scratch, made], dict[object, Run]()
    is_long = len(chain.links) > _TRACED_LINKS
    with _as_one_span() if is_long else contextlib.nullcontext():
        for (work, uses), planned in zip(chain.links, fitted.arrays):
            if (run := runs.get(key := (id(work), id(planned)))) is None:
                run = runs[key] = _load(work, fitted.device, planned)
            run([_view(wholes[use.array], use) for use in uses], on_piece)
    if fitted.makes_output:
        this_machine().gpu(device.name).download(made, out)


@contextlib.contextmanager
def _as_one_span() -> Any:
    """Timing each of many small steps would take longer than they do."""
    spans, tracing.active.spans, start_s = tracing.active.spans, None, perf_counter()
    try:
        yield
    finally:
        tracing.active.spans = spans
        tracing.note("compute", start_s)


def _view(array: Any, use: Use) -> Any:
    _, shape, offset, axes, bounds = use
    if offset is not None:
        array = array[offset : offset + math.prod(shape)].reshape(shape)
    if axes is not None:
        array = array.folded(axes) if isinstance(array, Reader) else folded(array, axes)
    return array if bounds is None else part_of(array, region_from(bounds))

"""Runs a job's tasks on one device, in the caller's process or on a worker."""

import contextlib
import mmap
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from hybridsched.backends import host_memory, tracing
from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.backends.host_memory import Array
from hybridsched.cost.addition import Addition
from hybridsched.cost.operation import HOST, Operand, Operation
from hybridsched.cost.profile import Device
from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.model.reader import Reader
from hybridsched.model.routine import Region, part_of
from hybridsched.model.spans import Span
from hybridsched.model.units import MIB
from hybridsched.planning.chain import Chain, adding
from hybridsched.planning.contraction import Contraction
from hybridsched.runtime import execution
from hybridsched.runtime.arrays import (
    Resident,
    folded,
    homes,
    make_room,
    may_arrive,
    on_host,
    reach,
)
from hybridsched.runtime.jobs.gate import behind
from hybridsched.runtime.jobs.mappings import let_go, sole_writer
from hybridsched.runtime.jobs.shelf import Shelf
from hybridsched.runtime.jobs.tickets import (
    Held,
    Input,
    Outcome,
    Patchwork,
    Source,
    Ticket,
    Trouble,
)
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.placement import budget
from hybridsched.runtime.shared import SharedArray
from hybridsched.scheduling.progress import is_large
from hybridsched.storage import Stored

_LEAST_RETRY_BYTES, _SHORTAGE_S = MIB, 5.0
_SHARE_OF_FREE = 0.8

_last_end_s: dict[str, float] = {}


class Neighbours(Protocol):
    """The other devices of a job. Both methods raise `Trouble` if the result is gone."""

    def on_host(self, held: Held, region: Region | None) -> Array: ...

    def on_gpu(self, held: Held, region: Region | None, gpu: str) -> Any:
        """A copy that has passed the host by; None where there is no such way."""


class Station:
    """`local` is this process's name for the device that the job knows as `name`.

    With `is_watched`, the process is ended if it grows, and mapped pages count toward that.
    """

    def __init__(
        self, name: str, local: str, shelf: Shelf, neighbours: Neighbours, is_watched: bool = False
    ) -> None:
        self.is_watched = is_watched
        self.name, self.local, self.shelf, self._neighbours = name, local, shelf, neighbours
        self._shortage = 0.0, 0
        """Until when memory is taken to be short, and what a task may have until then."""
        self._ending = threading.Lock()

    def run(self, ticket: Ticket, dependencies: Sequence[Any], on_piece: OnPiece) -> Outcome:
        start_s = time.perf_counter()
        try:
            with tracing.recording() as spans:
                self.shelf.release(ticket.releases)
                value = self._persevere(ticket, dependencies, on_piece)
        except Trouble as trouble:
            return trouble.outcome
        with self._ending:
            end_s = time.perf_counter()
            busy_s = end_s - max(start_s, _last_end_s.get(self.name, 0.0))
            _last_end_s[self.name] = end_s
        if all(span.lane != "compute" for span in spans):
            spans.append(Span("compute", start_s, end_s))
        shift_s = time.time() - time.perf_counter()
        shifted = (Span(lane, a + shift_s, b + shift_s, nbytes) for lane, a, b, nbytes in spans)
        return Outcome(value, end_s - start_s, None if ticket.gate else busy_s, tuple(shifted))

    def _persevere(
        self, ticket: Ticket, dependencies: Sequence[Any], on_piece: OnPiece
    ) -> Array | None:
        """A full GPU is first emptied of what we keep, then given ever smaller pieces."""
        machine, operation = this_machine(), ticket.operation
        local = CPU if ticket.on_cores else self.local
        while True:
            until_s, ceiling = self._shortage
            is_short = local != CPU and time.monotonic() < until_s
            memory_bytes = min(ticket.memory_bytes, ceiling) if is_short else ticket.memory_bytes
            try:
                device = Device(local, machine.profile(local), memory_bytes)
                if isinstance(operation, Addition) and not operation.fits(device):
                    device = Device(CPU, machine.profile(CPU), ticket.memory_bytes)
                return _Attempt(self, ticket, dependencies, device, not is_short).run(on_piece)
            except MemoryLimitError as error:
                if local == CPU:
                    raise
                problem = str(error)  # the traceback would keep the attempt's arrays
            self.shelf.clear_gpu()
            make_room(local)
            if is_short and memory_bytes <= _LEAST_RETRY_BYTES:
                raise Trouble("full", problem)
            less = memory_bytes // 4 if is_short else memory_bytes
            free = budget(_SHARE_OF_FREE * machine.free_bytes(local), less or 1)
            self._shortage = time.monotonic() + _SHORTAGE_S, max(free, _LEAST_RETRY_BYTES)

    def held(self, held: Held, region: Region | None, may_be_on_gpu: bool) -> Any:
        if held.device != self.name:
            return self._neighbours.on_host(held, region)
        if may_be_on_gpu and (array := self.shelf.on_gpu(held.handle)) is not None:
            return part_of(array, region)
        return part_of(own_on_host(self.shelf, held), region)

    def from_peer(self, held: Held, region: Region | None) -> Any:
        return (
            None if held.device == self.name else self._neighbours.on_gpu(held, region, self.local)
        )


def own_on_host(shelf: Shelf, held: Held, stays: bool = False) -> Array:
    """With `stays`, the store never moves it again, as another process's view of it requires."""
    try:
        array = shelf.on_host(held.handle)
    except KeyError:
        raise Trouble("lost", f"{held.device} no longer holds a result", held.device) from None
    if not stays:
        shelf.store.leave(held.handle)
    return array


class _Attempt:
    """Unless `is_roomy`, it keeps nothing on the GPU."""

    def __init__(
        self,
        station: Station,
        ticket: Ticket,
        dependencies: Sequence[Any],
        device: Device,
        is_roomy: bool,
    ) -> None:
        self._station, self._ticket, self._dependencies = station, ticket, dependencies
        self._device, self._on_gpu = device, device.kind == "gpu"
        self._keeps = self._on_gpu and is_roomy
        self._mapped: list[Array] = []

    def run(self, on_piece: OnPiece) -> Array | None:
        ticket, shelf, operation = self._ticket, self._station.shelf, self._ticket.operation
        arrays = [
            x if type(x) is np.ndarray and i not in ticket.copies else self._input(x, i)
            for i, x in enumerate(ticket.inputs)
        ]
        shape, dtype, stays = operation.shape, operation.dtype, ticket.stays and self._keeps
        if isinstance(operation, Addition):
            operation = adding(shape, dtype, operation.count)
        with contextlib.ExitStack() as at_end, contextlib.ExitStack() as on_failure:
            if ticket.destination is not None:
                out = self._open(ticket.destination, False)
                at_end.enter_context(sole_writer(ticket.destination.value, ticket.tile, on_piece))
            elif ticket.is_held and not stays:
                out = shelf.store.new(ticket.handle, shape, dtype, -1.0)
                on_failure.callback(shelf.store.drop, ticket.handle)
            else:
                out = execution.new_output(self._device, shape, dtype, stays)
            arrays.append(out)
            operands = execution.describe_all(arrays, ticket.pinned if self._on_gpu else ())
            if self._station.is_watched:
                operands, on_piece = self._sparing(operation, operands, arrays, on_piece)
                at_end.callback(let_go, self._mapped)
            if ticket.gate:
                on_piece = behind(ticket.gate, operation, self._device, operands, on_piece)
            execution.run_task(operation, self._device, operands, arrays, on_piece)
            on_failure.pop_all()
        if stays:
            shelf.keep(ticket.handle, out)
        elif ticket.is_held:
            shelf.store.leave(ticket.handle)
        return None if ticket.is_held or ticket.destination is not None else out

    def _sparing(
        self,
        operation: Operation,
        operands: tuple[Operand, ...],
        arrays: Sequence[Any],
        on_piece: OnPiece,
    ) -> tuple[tuple[Operand, ...], OnPiece]:
        """Mapped arrays beyond the budget pass through buffers, and are let go after each piece."""
        room = self._device.memory_bytes // 2
        is_dense = isinstance(operation, Contraction | Chain)
        if not is_dense or sum(each.nbytes for each in self._mapped) <= room:
            return operands, on_piece
        spared = [
            isinstance(x, np.ndarray) and any(np.may_share_memory(x, y) for y in self._mapped)
            for x in arrays
        ]
        spared[-1] &= isinstance(operation, Contraction)  # a chain adds to its output in place
        if sum(array.nbytes for array, is_spared in zip(arrays, spared) if is_spared) <= room:
            return operands, on_piece
        self._device = replace(self._device, memory_bytes=room)

        def after_piece() -> None:
            let_go(self._mapped)
            if on_piece:
                on_piece()

        buffered = (replace(x, strides=None) if y else x for x, y in zip(operands, spared))
        return tuple(buffered), after_piece

    def _input(self, given: Input, position: int) -> Any:
        if self._keeps and (handle := self._ticket.copies.get(position)) is not None:
            return self._station.shelf.copy(handle, lambda: self._load(given))
        return self._open(given, self._on_gpu)

    def _load(self, given: Input) -> Any:
        if isinstance(given, Source) and isinstance(given.value, Held):
            copy = self._station.from_peer(given.value, given.region)
            if copy is not None:
                return copy
        host, engine = self._open(given, False), this_machine().gpu(self._device.name)
        copy = engine.empty(host.shape, host.dtype)
        engine.upload(host, copy)
        return copy

    def _open(self, given: Input, may_be_on_gpu: bool) -> Any:
        if isinstance(given, Patchwork):
            return self._stitch(given)
        if not isinstance(given, Source):
            return given
        value = self._dependencies[given.value] if isinstance(given.value, int) else given.value
        if isinstance(value, Held):
            return self._station.held(value, given.region, may_be_on_gpu)
        array = self._array(value, may_be_on_gpu)
        if given.axes is not None:
            array = (
                array.folded(given.axes) if isinstance(array, Reader) else folded(array, given.axes)
            )
        return part_of(array, given.region)

    def _array(self, value: Any, may_be_on_gpu: bool) -> Any:
        if isinstance(value, np.ndarray | Reader):
            return value
        if isinstance(value, np.generic):
            return np.asarray(value)
        if isinstance(value, SharedArray):
            may_pin = self._on_gpu and not self._station.is_watched
            pin = this_machine().gpu(self._device.name).pin if may_pin else None
            self._mapped.append(value.open(pin, self._ticket.job))
            return self._mapped[-1]
        if isinstance(value, Stored):
            return self._file(value)
        device = self._device
        if not may_be_on_gpu:
            return on_host(value)
        may_move = (
            self._keeps
            and isinstance(value, Resident)
            and homes(value) == (HOST,)
            and value.nbytes <= device.memory_bytes
            and may_arrive(value.nbytes, this_machine().free_bytes(device.name, value.nbytes))
        )
        return reach(value, device.name, may_move)

    def _file(self, stored: Stored) -> Array | Reader:
        try:
            opened = stored.open()
            is_written = self._ticket.destination and self._ticket.destination.value is stored
            if not (is_written or is_large(stored.nbytes)):
                return np.array(opened)  # a map keeps its file open, and there may be thousands
        except InputError as error:
            raise Trouble("unseen", str(error)) from None
        if isinstance(opened, np.ndarray) and isinstance(opened.base, np.memmap | mmap.mmap):
            self._mapped.append(opened)
        return opened

    def _stitch(self, patchwork: Patchwork) -> Array:
        store, key = self._station.shelf.store, object()
        whole = store.new(key, patchwork.shape, patchwork.dtype, -1.0)
        store.drop(key)  # it chose between memory and disk; the task holds the array
        for region, source in patchwork.patches:
            patch = self._open(source, False)
            host_memory.copy(part_of(whole, region), patch, this_machine().cpu.team)
        return whole

"""Runs a graph in this process, with a thread for each task in flight."""

import contextlib
import functools
import queue
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from hybridsched.backends.host_memory import Array
from hybridsched.cost.profile import Device
from hybridsched.errors import InputError
from hybridsched.model.routine import Region, part_of
from hybridsched.runtime.jobs.driver import Driver, Record
from hybridsched.runtime.jobs.shelf import Shelf
from hybridsched.runtime.jobs.station import Station, own_on_host
from hybridsched.runtime.jobs.tickets import Held, Input, Outcome, Source, Ticket
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.spill import HostStore
from hybridsched.scheduling.feedback import Ledger
from hybridsched.scheduling.live import store_bytes
from hybridsched.scheduling.router import Schedule

_TICK_S = 0.05  # the router also acts on time passing, when a device is late


class _Stopped(Exception):
    """Another thread failed, or the caller was interrupted."""


def run_schedule(
    schedule: Schedule,
    operands: Sequence[Any],
    results: Mapping[int, Array],
    progress: Callable[[float], None] | None = None,
) -> Record:
    is_mixed = len({route.device.kind for route in schedule.routes}) > 1
    cores = this_machine().cpu.yielding() if is_mixed else contextlib.nullcontext()
    with (
        cores,
        contextlib.ExitStack() as stack,
        contextlib.closing(_Threads(schedule, operands)) as crew,
    ):
        driver = Driver(schedule, results, crew, Ledger(), may_use_cores=False)
        stack.callback(driver.close)
        while not driver.router.is_done:
            driver.advance()
            try:
                handle, outcome = crew.done.get(timeout=_TICK_S)
            except queue.Empty:
                continue
            if isinstance(outcome, BaseException):
                raise outcome
            if outcome.problem == "unseen":
                raise InputError(outcome.message)
            driver.hear(handle, outcome)
            if progress:
                progress(driver.router.share_done)
        return driver.record()


class _Threads:
    def __init__(self, schedule: Schedule, operands: Sequence[Any]) -> None:
        machine, devices = this_machine(), schedule.snapshot.devices
        gpus = [name for name in schedule.devices if name.startswith("gpu")]
        allocate = functools.partial(
            machine.pool.empty, pin=machine.gpu(gpus[0]).pin if gpus else None
        )
        self.store = HostStore(store_bytes(schedule.graph, schedule.snapshot), allocate)
        self._stations = {
            x.name: Station(x.name, x.name if x.kind == "gpu" else "cpu", Shelf(self.store), self)
            for x in devices
        }
        self._pool = ThreadPoolExecutor(sum(x.slots for x in devices), "hybridsched-tasks")
        self._operands, self._is_stopped = operands, False
        self._is_one_task = len(schedule.routes) == 1
        self.done: queue.SimpleQueue[tuple[int, Outcome | BaseException]] = queue.SimpleQueue()

    def operand(self, array: int, region: Region | None, device: Device) -> Input:
        value = self._operands[array]
        return value if region is None and type(value) is np.ndarray else Source(value, region)

    def source(self, array: Array, region: Region | None, device: Device) -> Source:
        return Source(array, region)

    destination = source

    def address(self, device: str) -> str:
        return ""

    def send(self, ticket: Ticket, name: str) -> None:
        if self._is_one_task:  # where Ctrl-C reaches it between any two steps
            self._run(ticket)
        else:
            self._pool.submit(self._run, ticket)

    def on_host(self, held: Held, region: Region | None) -> Array:
        array: Array = part_of(own_on_host(self._stations[held.device].shelf, held), region)
        return array

    def on_gpu(self, held: Held, region: Region | None, gpu: str) -> Any:
        from hybridsched.backends.gpu import peers

        array = self._stations[held.device].shelf.on_gpu(held.handle)
        if array is None or not (array := part_of(array, region)).flags.c_contiguous:
            return None
        engine = this_machine().gpu(gpu)
        copy = engine.empty(array.shape, array.dtype)
        peers.copy_from(engine, array.data.ptr, copy)
        return copy

    def close(self) -> None:
        self._is_stopped = True
        self._pool.shutdown(cancel_futures=True)
        for station in self._stations.values():
            station.shelf.clear()
        self._stations.clear()
        self.store.clear()

    def _run(self, ticket: Ticket) -> None:
        try:
            self.done.put(
                (ticket.handle, self._stations[ticket.device].run(ticket, (), self._check))
            )
        except BaseException as error:
            self.done.put((ticket.handle, error))

    def _check(self) -> None:
        if self._is_stopped:
            raise _Stopped

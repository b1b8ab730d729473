"""A job's tasks on a worker. Every function here may run twice without harm."""

import asyncio
import concurrent.futures
import functools
import threading
import time
import uuid
import weakref
from dataclasses import replace
from typing import Any

import numpy as np
from distributed import Worker, get_worker
from distributed.protocol.serialize import to_serialize

from hybridsched.backends import tracing
from hybridsched.backends.host_memory import Array, HostPool
from hybridsched.cost.operation import HOST, Operation
from hybridsched.errors import ClusterError
from hybridsched.model.bounds import Bounds, region_from
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.routine import Region, part_of
from hybridsched.planning.chain import Chain
from hybridsched.runtime import plain_worker, shared
from hybridsched.runtime.arrays import Resident
from hybridsched.runtime.jobs.shelf import Shelf
from hybridsched.runtime.jobs.station import Station, own_on_host
from hybridsched.runtime.jobs.tickets import Held, Outcome, Ticket, Trouble
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.on_worker import (
    dropping_locals,
    host_value,
    leave_if_lost,
    local_device,
    stop_if_cancelled,
)
from hybridsched.runtime.orders import first_equal
from hybridsched.runtime.shared import SharedArray, SharedBlock
from hybridsched.runtime.spill import HostStore

_stations: weakref.WeakValueDictionary[tuple[str, str], Station] = weakref.WeakValueDictionary()
"""Only tasks' outcomes hold a station, so it goes when Dask forgets the job, as after a kill."""
_lock = threading.Lock()
_POLL_S = 0.1


@dropping_locals()
def perform(ticket: Ticket, *dependencies: Any) -> Outcome:
    worker = get_worker()
    station, key = _station(worker, ticket), worker.get_current_task()
    ticket = replace(ticket, operation=_with_known_routines(ticket.operation))
    try:
        outcome = station.run(ticket, dependencies, lambda: stop_if_cancelled(worker, key))
    except Exception:
        leave_if_lost(worker, station.local)
        raise
    outcome.keeps = station
    return outcome


def hold(value: Array | SharedArray) -> Resident:
    """Keep an operand on this worker, and on its GPU once that has used it."""
    return Resident(HOST, host_value(value))


def _with_known_routines(operation: Operation) -> Operation:
    if not isinstance(operation, Chain):
        return first_equal(operation)
    known: dict[Any, Any] = {x: first_equal(x) for x in {link.work for link in operation.links}}
    links = tuple(link._replace(work=known[link.work]) for link in operation.links)
    return replace(operation, links=links)


def _station(worker: Worker, ticket: Ticket) -> Station:
    with _lock:
        if (station := _stations.get((ticket.job, ticket.device))) is None:
            machine, share = this_machine(), plain_worker.shares.get(worker.address)
            local = local_device(worker, ticket.kind)
            pin = None if local == CPU else machine.gpu(local).pin
            capacity_bytes = min(ticket.store_bytes, machine.free_bytes(CPU) // 4)
            capacity_bytes = min(capacity_bytes, share.store_bytes) if share else capacity_bytes
            store = HostStore(capacity_bytes, functools.partial(_shared_array, pin=pin))
            neighbours = _Workers(worker, ticket.job)
            is_watched = bool(share and worker.memory_manager.memory_limit)
            station = Station(ticket.device, local, Shelf(store), neighbours, is_watched)
            _stations[ticket.job, ticket.device] = station
            worker.handlers["hybridsched_fetch"] = _answer
        return station


@functools.cache
def _pool() -> HostPool:
    return HostPool(this_machine().total_bytes // 8, SharedBlock)


def _shared_array(shape: Shape, dtype: DType, pin: Any) -> Array:
    return np.asarray(_pool().lease(shape, dtype, pin))


class _Workers:
    """Asks a result's holder over Dask's connections. On one host, only a reference comes back."""

    def __init__(self, worker: Worker, job: str) -> None:
        self._worker, self._job = worker, job
        self._unreachable: set[str] = set()

    def on_host(self, held: Held, region: Region | None) -> Array:
        start_s = time.perf_counter()
        bounds = region and [(part.start, part.stop) for part in region]
        value = self._ask(held, "host", bounds, shared.domain())
        if not isinstance(value, SharedArray):
            tracing.note("copy in", start_s, value.nbytes)
            return np.asarray(value)
        try:
            array: Array = part_of(value.open(), region)
        except ClusterError as error:
            raise Trouble("lost", str(error), held.device) from None
        return array

    def on_gpu(self, held: Held, region: Region | None, gpu: str) -> Any:
        from hybridsched.backends.gpu import peers

        if held.device in self._unreachable:
            return None
        loan, engine = uuid.uuid4().hex, this_machine().gpu(gpu)
        bounds = region and [(part.start, part.stop) for part in region]
        if (lent := self._ask(held, "gpu", bounds, shared.domain(), loan)) is None:
            return None
        try:
            handle, offset, shape, dtype = lent
            copy = engine.empty(shape, dtype)
            if peers.copy_exported(engine, handle, offset, copy):
                return copy
            self._unreachable.add(held.device)
            return None
        finally:
            # It raises if the holder has died meanwhile, and the copy cannot be trusted.
            self._ask(held, "return", None, "", loan)

    def _ask(self, held: Held, what: str, bounds: Any, domain: str, loan: str = "") -> Any:
        worker, question = (
            self._worker,
            (self._job, held.device, held.handle, what, bounds, domain, loan),
        )
        try:
            if held.address == worker.address:
                return _give(*question)
            reply = self._call(held.address, question)
        except OSError as error:
            raise Trouble("lost", f"{held.device} does not answer: {error}", held.device) from None
        if "lost" in reply:
            raise Trouble("lost", reply["lost"], held.device)
        return reply["value"]

    def _call(self, address: str, question: tuple[Any, ...]) -> Any:
        """Dask would try a dead address for half a minute; the job's owner cancels us sooner."""
        worker = self._worker

        async def ask() -> Any:
            return await worker.rpc(address).hybridsched_fetch(question=question)

        reply = asyncio.run_coroutine_threadsafe(ask(), worker.loop.asyncio_loop)  # type: ignore[attr-defined]
        try:
            while not concurrent.futures.wait([reply], _POLL_S).done:
                stop_if_cancelled(worker, worker.get_current_task())
            return reply.result()
        finally:
            reply.cancel()


async def _answer(question: tuple[Any, ...]) -> dict[str, Any]:
    try:
        return {"value": to_serialize(await asyncio.to_thread(_give, *question))}
    except Trouble as trouble:
        return {"lost": trouble.outcome.message}


def _give(
    job: str, device: str, handle: int, what: str, bounds: Bounds | None, domain: str, loan: str
) -> Any:
    if (station := _stations.get((job, device))) is None:
        raise Trouble("lost", f"{device} no longer has the job", device)
    shelf, region = station.shelf, region_from(bounds) if bounds else None
    is_near = domain == shared.domain()
    if what == "return":
        shelf.take_back(loan)
        return None
    if what == "host":
        array = own_on_host(shelf, Held(device, "", handle), stays=is_near)
        return (is_near and shared.reference_to(array)) or np.array(
            part_of(array, region), order="C", copy=None
        )
    on_gpu = shelf.on_gpu(handle) if is_near else None
    if on_gpu is None or not (on_gpu := part_of(on_gpu, region)).flags.c_contiguous:
        return None
    from hybridsched.backends.gpu import peers

    if exported := peers.export(this_machine().gpu(station.local), on_gpu):
        shelf.lend(loan, on_gpu)
    return exported and (*exported, on_gpu.shape, on_gpu.dtype)

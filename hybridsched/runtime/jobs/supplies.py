"""Puts a job's operands within its workers' reach."""

import asyncio
import concurrent.futures
import contextlib
import math
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from distributed import Client

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import Array, HostPool, Lease
from hybridsched.errors import MemoryLimitError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, Term
from hybridsched.model.routine import Region, part_of
from hybridsched.model.units import KIB, MIB
from hybridsched.runtime import shared
from hybridsched.runtime.arrays import Resident, folded, on_host
from hybridsched.runtime.jobs import gate, tasks
from hybridsched.runtime.jobs.gate import Gate
from hybridsched.runtime.jobs.tickets import Source
from hybridsched.runtime.lazy.array import is_dask_array
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.roster import Member
from hybridsched.runtime.shared import SharedArray
from hybridsched.scheduling.router import Schedule
from hybridsched.storage import Stored

Coming = concurrent.futures.Future[Any]
"""Gives a Dask future, once its data has reached a worker."""

_TINY_BYTES, _INLINE_BYTES, _ALL_INLINE_BYTES = KIB, 16 * KIB, 256 * KIB
_UNSCATTERED_BYTES = 64 * KIB  # a scatter takes as long as sending this much through the scheduler
_GATED_BYTES = 64 * MIB
_ALIGNMENT = 256


class ClusterResident(Resident):
    """A resident in shared memory, which each worker that has used it also holds."""

    def __init__(self, owner: object, shared_array: SharedArray, array: Array) -> None:
        super().__init__("host", array)
        self._owner, self._shared = owner, shared_array
        self._held: dict[str, Coming] = {}


def lease_shared(pool: HostPool, shape: Shape, dtype: DType) -> Lease:
    nbytes, free = math.prod(shape) * dtype.itemsize, this_machine().free_bytes(CPU)
    if nbytes > free + pool.idle_bytes:
        raise MemoryLimitError(
            f"sharing with the workers needs {nbytes:,} bytes but host memory has {free:,}"
        )
    return pool.lease(shape, dtype)


class Supplies:
    """Arrays in memory are copied by `filling`, so callers may reuse them. Files are read later.

    A source's value may be a Dask future or `Coming`, which the task must then depend on.
    """

    def __init__(
        self, client: Client, pool: HostPool, operands: Sequence[Any], axes: Mapping[int, Term]
    ) -> None:
        self._client, self._axes = client, {}
        self._values: list[Any] = []
        self._shared: dict[int, SharedArray] = {}
        self._sent: dict[object, Any] = {}
        self.blind: set[str] = set()
        """The addresses of the workers that cannot see our files."""
        self.gate: Gate | None = None
        self._unfilled: dict[int, Array] = {}
        self._filled = threading.Event()
        room, large = _ALL_INLINE_BYTES, {}
        for i, value in enumerate(operands):
            if isinstance(value, ClusterResident) and value._owner is client:
                self._axes[i] = axes.get(i)
            elif is_dask_array(value):
                value = client.persist(value)
            elif not isinstance(value, Stored):
                value = folded(on_host(value), axes[i]) if i in axes else on_host(value)
                if value.nbytes <= max(min(_INLINE_BYTES, room), _TINY_BYTES):
                    value, room = np.array(value, order="C"), room - value.nbytes
                else:
                    large[i] = value
            self._values.append(value)
        self.lease = self._share(pool, large) if large else None

    @contextlib.contextmanager
    def filling(self, schedule: Schedule | None, cancel: Callable[[], None]) -> Iterator[None]:
        """The block starts the job: before the copies if its schedule allows, else after them."""
        unfilled, self._unfilled = self._unfilled, {}
        pairs = {i: (self._values[i], own) for i, own in unfilled.items()}
        is_long = sum(own.nbytes for own in unfilled.values()) >= _GATED_BYTES
        if not (schedule and is_long and (routine := gate.streamed_routine(schedule))):
            for copy, own in {id(pair[0]): pair for pair in pairs.values()}.values():
                host_memory.copy(copy, own, this_machine().cpu.team)
            self._filled.set()
            yield
            return
        assert self.lease is not None
        counter = np.ndarray((), np.int64, np.asarray(self.lease))
        counter[...] = 0
        self.gate = Gate(shared.reference(self.lease, 0, (), counter.dtype), routine.cuts)
        sources = enumerate(schedule.graph.tasks[0].sources)
        try:
            yield
            gate.fill(routine, {at: pairs[i] for at, i in sources if i in pairs}, counter)
            counter[...] = gate.ALL
        except BaseException:
            self._filled.set()
            cancel()
            raise
        self._filled.set()

    def operand(self, array: int, region: Region | None, member: Member) -> Source:
        value = self._values[array]
        if isinstance(value, np.ndarray):
            if array in self._shared and member.is_local:
                return Source(self._shared[array], region)
            if array in self._shared:
                self._filled.wait()
            return self._once(array, region, member, lambda: part_of(value, region))
        if isinstance(value, ClusterResident):
            return Source(self._held(value, member), region, self._axes[array])
        if not isinstance(value, Stored):
            if (key := (array, repr(region))) not in self._sent:
                self._sent[key] = self._client.compute(value[region] if region else value)
            return Source(self._sent[key])
        if member.address in self.blind:
            return self._once(array, region, member, lambda: part_of(value.open(), region))
        return Source(value, region)

    def send(self, array: Any, member: Member) -> Source:
        """For a worker that cannot open our memory."""
        dense = np.array(array, order="C", copy=None)
        if dense.nbytes <= _UNSCATTERED_BYTES:
            return Source(dense)
        return Source(self._scatter(dense, member))

    def forget(self, address: str) -> None:
        self._sent = {key: x for key, x in self._sent.items() if key[-1] != address}  # type: ignore[index]

    def close(self, is_in_use: bool) -> None:
        if is_in_use and self.lease is not None:
            self.lease.block.reusable = False
        self._values.clear()
        self._sent.clear()
        self.lease = None

    def _once(self, array: int, region: Region | None, member: Member, read: Any) -> Source:
        if (future := self._sent.get(key := (array, repr(region), member.address))) is not None:
            return Source(future)
        source = self.send(read(), member)
        if isinstance(source.value, concurrent.futures.Future):
            self._sent[key] = source.value
        return source

    def _share(self, pool: HostPool, arrays: Mapping[int, Array]) -> Lease:
        distinct = {id(array): array for array in arrays.values()}
        offsets, end = {}, _ALIGNMENT  # after the gate's counter
        for key, array in distinct.items():
            offsets[key], end = end, end + -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        lease = lease_shared(pool, (end,), np.dtype(np.uint8))
        memory, copies = np.asarray(lease), {}
        for key, array in distinct.items():
            copies[key] = np.ndarray(array.shape, array.dtype, memory, offsets[key])
        for i, array in arrays.items():
            self._values[i], self._unfilled[i] = copies[id(array)], array
            self._shared[i] = shared.reference(lease, offsets[id(array)], array.shape, array.dtype)
        return lease

    def _held(self, resident: ClusterResident, member: Member) -> Coming:
        client, where = self._client, {"workers": [member.address]}
        key = f"hold-operand-0{uuid.uuid4().hex[:12]}"
        if (held := resident._held.get(member.address)) is not None and _is_sound(held):
            return held
        if member.is_local:
            held = Coming()
            held.set_result(client.submit(tasks.hold, resident._shared, key=key, **where))
        else:
            held = self._scatter(
                on_host(resident), member, lambda x: client.submit(tasks.hold, x, key=key, **where)
            )
        resident._held[member.address] = held
        return held

    def _scatter(
        self, array: Array, member: Member, then: Callable[[Any], Any] = lambda sent: sent
    ) -> Coming:
        """On Dask's event loop, so that a slow or stalled worker holds up no other job."""
        client: Any = self._client

        async def scatter() -> Any:
            where = {"workers": [member.address], "hash": False, "direct": False}
            return then((await client.scatter([array], asynchronous=True, **where))[0])

        return asyncio.run_coroutine_threadsafe(scatter(), client.loop.asyncio_loop)


def _is_sound(coming: Coming) -> bool:
    if not coming.done():
        return True
    return not coming.exception() and coming.result().status in ("pending", "finished")

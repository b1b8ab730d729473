"""Carries a schedule out: puts its operands within the workers' reach and submits Dask tasks."""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from dask.utils import key_split
from distributed import Client, Future, stealing

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import Array, HostPool, Lease
from hybridsched.errors import MemoryLimitError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Expression, Shape
from hybridsched.model.routine import Region, part_of
from hybridsched.model.units import KIB
from hybridsched.planning.graphs import TASK_NAMES
from hybridsched.runtime import shared, tasks
from hybridsched.runtime.arrays import Resident, folded, on_host
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.roster import Member
from hybridsched.runtime.shared import SharedArray
from hybridsched.runtime.tasks import Assignment, Joining, Source
from hybridsched.scheduling.router import Schedule

_INLINE_BYTES, _ALL_INLINE_BYTES = 16 * KIB, 256 * KIB
_SHARED_RESULT_BYTES = 256 * KIB
_ALIGNMENT = 256


class ClusterResident(Resident):
    """A resident in shared memory, which each worker that has used it also holds."""

    def __init__(self, owner: object, lease: Lease, array: Array) -> None:
        super().__init__("host", array)
        self._owner, self._lease = owner, lease
        self._held: dict[str, Future[Any]] = {}


@dataclass
class Dispatched:
    """Holds whatever must live until the job ends."""

    task_futures: list["Future[Any]"] = field(default_factory=list)
    other_futures: list["Future[Any]"] = field(default_factory=list)
    leases: list[Lease] = field(default_factory=list)
    operands: Sequence[Any] = ()
    last: "Future[Any] | None" = None
    result: Lease | None = None


def forbid_stealing(*keys: str) -> None:
    """Runs on the scheduler. Idle workers would take our tasks, and so undo their routes."""
    stealing.fast_tasks.update(
        f"contract-{name}-{kind}" for name in TASK_NAMES for kind in ("cpu", "gpu")
    )
    stealing.fast_tasks.update(("sum-slices", "join-tiles", "hold-operand", *map(key_split, keys)))


def submit_to(client: Client, member: Member, key: Any, *call: Any) -> "Future[Any]":
    """The restriction is loose, or the tasks of a dead worker would wait for ever."""
    return client.submit(*call, key=key, workers=[member.address], allow_other_workers=True)


def lease_shared(pool: HostPool, shape: Shape, dtype: DType) -> Lease:
    nbytes, free = math.prod(shape) * dtype.itemsize, this_machine().free_bytes(CPU)
    if nbytes > free + pool.idle_bytes:
        raise MemoryLimitError(
            f"sharing with the workers needs {nbytes:,} bytes but host memory has {free:,}"
        )
    return pool.lease(shape, dtype)


class Dispatcher:
    """One job's submission. Operands are copied before `run` returns, so callers may reuse them."""

    def __init__(
        self, client: Client, pool: HostPool, members: Sequence[Member], schedule: Schedule
    ) -> None:
        self._client, self._pool, self._schedule = client, pool, schedule
        self._members: Mapping[str, Member] = {each.device.name: each for each in members}
        self._all_local = all(self._members[name].is_local for name in schedule.devices)
        self._token = f"0{uuid.uuid4().hex[:12]}"  # Dask ends a task's name at a digit
        self._job = Dispatched()
        self._inline: dict[int, Array] = {}
        self._host: dict[int, Array] = {}
        self._shared: dict[int, SharedArray] = {}
        self._residents: dict[int, ClusterResident] = {}
        self._sent: dict[object, Future[Any]] = {}
        self._made: dict[int, Future[Any]] = {}

    def run(self, expression: Expression, operands: Sequence[Any]) -> Dispatched:
        self._axes = {i: expression.axes[i] for i in expression.folded}
        self._job.operands = [each for each in operands if isinstance(each, ClusterResident)]
        try:
            self._sort_operands(operands)
            for target, numbers in self._schedule.graph.producers().items():
                self._made[target] = self._job.last = self._submit_target(target, numbers)
        except BaseException:
            for lease in self._job.leases:
                lease.block.reusable = False
            raise
        return self._job

    def _sort_operands(self, operands: Sequence[Any]) -> None:
        room = _ALL_INLINE_BYTES
        for i, operand in enumerate(operands):
            if isinstance(operand, ClusterResident) and operand._owner is self._client:
                self._residents[i] = operand
                continue
            array = on_host(operand)
            array = folded(array, self._axes[i]) if i in self._axes else array
            if array.nbytes <= min(_INLINE_BYTES, room):
                self._inline[i], room = np.array(array, order="C"), room - array.nbytes
            else:
                self._host[i] = array
        if self._host and any(self._members[name].is_local for name in self._schedule.devices):
            self._share_operands()

    def _share_operands(self) -> None:
        distinct = {id(array): array for array in self._host.values()}
        offsets, end = {}, 0
        for key, array in distinct.items():
            offsets[key], end = end, end + -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        lease = self._lease((end,), np.dtype(np.uint8))
        for key, array in distinct.items():
            copy = np.ndarray(array.shape, array.dtype, lease.block.memory, offsets[key])
            host_memory.copy(copy, array, this_machine().cpu.team)
        for i, array in self._host.items():
            self._shared[i] = shared.reference(lease, offsets[id(array)], array.shape, array.dtype)

    def _lease(self, shape: Shape, dtype: DType) -> Lease:
        self._job.leases.append(lease_shared(self._pool, shape, dtype))
        return self._job.leases[-1]

    def _room(self, shape: Shape) -> SharedArray | None:
        dtype = self._schedule.graph.dtype
        if not self._all_local or math.prod(shape) * dtype.itemsize < _SHARED_RESULT_BYTES:
            return None
        return shared.reference(self._lease(shape, dtype), 0, shape, dtype)

    def _submit_target(self, target: int, numbers: Sequence[int]) -> "Future[Any]":
        graph, routes = self._schedule.graph, self._schedule.routes
        room = None if routes[numbers[0]].stays else self._room(graph.shapes[target])
        if room is not None and target == graph.result:
            self._job.result = self._job.leases[-1]
        is_sum, parts = graph.tasks[numbers[0]].is_partial, []
        for number in numbers:
            task = graph.tasks[number]
            if is_sum:
                own = self._room(task.operation.shape)
                parts.append(self._submit_task(number, Source(own) if own else None))
            else:
                parts.append(self._submit_task(number, Source(room, task.region) if room else None))
        if len(parts) == 1:
            return parts[0]
        regions = tuple(graph.tasks[number].region for number in numbers)
        joining = Joining(
            graph.shapes[target], graph.dtype, regions, room, bool(room) and not is_sum
        )
        name, member = "sum-slices" if is_sum else "join-tiles", routes[numbers[-1]].device.name
        future = self._submit(name, target, self._members[member], tasks.join, joining, *parts)
        self._job.other_futures.append(future)
        return future

    def _submit_task(self, number: int, destination: Source | None) -> "Future[Any]":
        graph, route = self._schedule.graph, self._schedule.routes[number]
        task, member = graph.tasks[number], self._members[route.device.name]
        dependencies: list[Future[Any]] = []
        sources = tuple(
            self._source(array, region, member, dependencies)
            for array, region in zip(task.sources, task.regions)
        )
        memory_bytes = route.device.memory_bytes
        assignment = Assignment(
            number, task.operation, sources, graph.dtype, memory_bytes, destination, route.stays
        )
        name = f"contract-{task.name}-{route.device.kind}"
        future = self._submit(name, number, member, tasks.compute, assignment, *dependencies)
        self._job.task_futures.append(future)
        return future

    def _source(
        self, array: int, region: Region | None, member: Member, dependencies: list["Future[Any]"]
    ) -> Source:
        if array in self._inline:
            return Source(self._inline[array], region)
        if array in self._shared and member.is_local:
            return Source(self._shared[array], region)
        if array in self._made:
            dependencies.append(self._made[array])
        elif array in self._residents:
            dependencies.append(self._held(array, member))
            return Source(len(dependencies) - 1, region, self._axes.get(array))
        else:
            key = (array, repr(region), member.address)
            if key not in self._sent:
                self._sent[key] = self._scatter(part_of(self._host[array], region), member)
                self._job.other_futures.append(self._sent[key])
            dependencies.append(self._sent[key])
            region = None
        return Source(len(dependencies) - 1, region)

    def _held(self, array: int, member: Member) -> "Future[Any]":
        resident = self._residents[array]
        future = resident._held.get(member.address)
        if future is None or future.status not in ("pending", "finished"):
            lease = resident._lease
            value: Any = shared.reference(lease, 0, resident.shape, resident.dtype)
            value = value if member.is_local else self._scatter(on_host(resident), member)
            index = f"{array}-{member.device.name}"
            future = self._submit("hold-operand", index, member, tasks.hold, value)
            resident._held[member.address] = future
        return future

    def _scatter(self, array: Array, member: Member) -> "Future[Any]":
        dense = np.array(array, order="C", copy=None)
        return self._client.scatter([dense], workers=[member.address], hash=False, direct=False)[0]

    def _submit(self, name: str, index: object, member: Member, *call: Any) -> "Future[Any]":
        return submit_to(self._client, member, (f"{name}-{self._token}", index), *call)

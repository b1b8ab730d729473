"""A Python function as one task: its predicted time, its way to a worker and its run there."""

import math
import pickle
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import cloudpickle
import numpy as np
from dask.utils import funcname, key_split
from distributed import Future, get_worker, stealing

from hybridsched.backends.host_memory import Array, Lease
from hybridsched.cost.operation import Demand, Graph, Operand, Task
from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Device
from hybridsched.errors import ClusterError, InputError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.units import KIB
from hybridsched.runtime import shared
from hybridsched.runtime.jobs.dispatch import Facilities, key_prefix
from hybridsched.runtime.jobs.driver import Record
from hybridsched.runtime.jobs.job import Job
from hybridsched.runtime.jobs.supplies import lease_shared
from hybridsched.runtime.on_worker import (
    dropping_locals,
    host_value,
    stop_if_cancelled,
)
from hybridsched.runtime.request import parse_amount
from hybridsched.runtime.roster import LONG, Member
from hybridsched.runtime.shared import SharedArray
from hybridsched.runtime.timeline import Event, Timeline
from hybridsched.scheduling.router import Schedule

_LEAST_S = 0.02  # calls that come without an estimate must still add up to a backlog
_INLINE_BYTES = 256 * KIB
_NEWS_EVERY_S = 0.2

monitors: set[object] = set()
"""Of the functions that run in this process, which may save their work when told to stop."""


@dataclass(frozen=True)
class Estimate:
    """A function as the router sees it."""

    multiply_adds: int
    serial_s: float
    bytes_in: int
    shape: Shape = ()

    @property
    def dtype(self) -> DType:
        return np.dtype(np.float64)

    def demand(self, device: Device, arrays: tuple[Operand, ...]) -> Demand:
        rate = multiply_add_rate(self.dtype, device.profile)
        compute_s = max(self.serial_s + self.multiply_adds / rate, _LEAST_S)
        transfer_s = self.bytes_in / (device.remote_bytes_per_s or math.inf)
        return Demand(
            compute_s + transfer_s,
            compute_s,
            transfer_s,
            self.bytes_in,
            0,
            0,
            1,
            self.multiply_adds,
        )

    def routine(self, device: Device, arrays: tuple[Operand, ...]) -> NoReturn:
        raise AssertionError("a function plans its own work")


@dataclass(frozen=True)
class Parcel:
    """A function with its arguments, pickled at once so that the caller may change them."""

    name: str
    pickled: Array
    estimate: Estimate
    monitored: bool
    token: str

    @property
    def graph(self) -> Graph:
        task = Task(self.name, self.estimate, (), (), 0, (), ())
        return Graph((task,), {0: ()}, (0,))

    def prefix(self, device: Device) -> str:
        return key_prefix("call", self.name, device.kind)

    def key(self, device: Device) -> str:
        return f"{self.prefix(device)}-{self.token}"


def pack(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    name: str | None,
    multiply_adds: float,
    serial_s: float,
    monitored: bool,
) -> Parcel:
    if not callable(function):
        raise InputError(f"the function must be callable, not {type(function).__name__}")
    if not isinstance(name, str | None):
        raise InputError(f"name must be text, not {name!r}")
    multiply_adds = parse_amount(multiply_adds, "multiply_adds")
    serial_s = parse_amount(serial_s, "serial_s")
    name = name or funcname(function)
    try:
        pickled = _pickled((function, arguments, keywords))
    except Exception as error:  # each object that resists has its own way to say so
        raise InputError(f"{name} and its arguments cannot be sent to a worker: {error}") from error
    estimate = Estimate(int(multiply_adds), serial_s, pickled.nbytes)
    return Parcel(name, pickled, estimate, monitored, f"0{uuid.uuid4().hex[:12]}")


def forbid_stealing(key: str) -> None:
    """Runs on the scheduler. Idle workers would take such tasks, and so undo their routes."""
    stealing.fast_tasks.add(key_split(key))


@dataclass(frozen=True)
class Returned:
    pickled: Array
    worker: str
    start_s: float
    end_s: float

    def __sizeof__(self) -> int:
        """For Dask's accounts of memory and transfers."""
        return 256 + self.pickled.nbytes


class Sent:
    """A function on its way. Nothing is scattered, since that would die with its worker."""

    def __init__(
        self, facilities: Facilities, parcel: Parcel, schedule: Schedule, job: Job
    ) -> None:
        self._facilities, self._schedule, self._job = facilities, schedule, job
        self.has_started, self.share_done = False, 0.0
        self._parcel: Parcel | None = parcel
        self._lease: Lease | None = None
        self._future: Future[Returned] | None = None
        self._returned: tuple[str, float, float] | None = None
        self._sent_s, self._worker = time.time(), ""

    def start(self, member: Member, all_local: bool, topic: str) -> None:
        """The restriction is loose, or the function of a dead worker would wait for ever."""
        facilities, parcel, self._parcel = self._facilities, self._parcel, None
        assert parcel is not None
        pickled: Array | SharedArray = parcel.pickled
        self._worker = member.worker
        if all_local and parcel.pickled.nbytes > _INLINE_BYTES:
            self._lease = lease_shared(facilities.pool, parcel.pickled.shape, parcel.pickled.dtype)
            np.asarray(self._lease)[...] = parcel.pickled
            pickled = shared.reference(self._lease, 0, parcel.pickled.shape, parcel.pickled.dtype)
        self._future = future = facilities.client.submit(
            *(run, pickled, parcel.monitored, topic),
            key=parcel.key(member.device),
            workers=[member.address],
            resources=member.resources(LONG),
            allow_other_workers=True,
        )
        predicted_s = self._schedule.routes[0].predicted_s
        facilities.ledger.add(self, 0, member.device.name, predicted_s, takes_slot=False)
        self._job._follow(self)
        future.add_done_callback(lambda done: self._job._finish(lambda: self._collect(done)))

    def hear(self, share: float) -> None:
        """The function has started, or come further."""
        self.has_started, self.share_done = True, share

    def record(self) -> Record:
        return Record(self._schedule)

    def stop(self, has_finished: bool) -> Record:
        client, future, self._future = self._facilities.client, self._future, None
        assert future is not None
        self._facilities.ledger.remove(self)
        if self._lease is not None and not has_finished:
            self._lease.block.reusable = False  # the task may still be reading it
        if not has_finished and client.status == "running":
            client.cancel([future])
        future.release()
        self._lease = None
        return self._record() if has_finished else self.record()

    def _collect(self, future: "Future[Returned]") -> Any:
        returned = future.result()
        self._returned = returned.worker, returned.start_s, returned.end_s
        return unpickled(returned.pickled)

    def _record(self) -> Record:
        assert self._returned is not None
        (worker, start_s, end_s), schedule = self._returned, self._schedule
        route, name = schedule.routes[0], schedule.graph.tasks[0].name
        if worker == self._worker:
            worker = route.device.name
        else:
            rejected = {x: why for x, why in route.rejected.items() if x != worker}
            rejected[route.device.name] = "it left the cluster before the task ended"
            route = replace(route, device=replace(route.device, name=worker), rejected=rejected)
        event = Event(worker, "compute", name, start_s - self._sent_s, end_s - self._sent_s)
        return Record(replace(schedule, routes=(route,)), {0: end_s - start_s}, Timeline((event,)))


@dropping_locals()
def run(pickled: Array | SharedArray, monitored: bool, topic: str) -> "Returned":
    """On a worker."""
    start_s, monitor = time.time(), _Monitor(topic)
    monitor(0.0)
    function, arguments, keywords = unpickled(host_value(pickled))
    if monitored:
        keywords["monitor"] = monitor
        monitors.add(monitor)
    try:
        value = function(*arguments, **keywords)
    except (SystemExit, KeyboardInterrupt) as error:  # Dask would let these end the worker
        raise ClusterError(f"the job failed: it raised {error!r}") from None
    finally:
        monitors.discard(monitor)
    try:
        result = _pickled(value)
    except Exception as error:
        raise ClusterError(f"the job's result cannot be sent back: {error}") from None
    return Returned(result, str(get_worker().name), start_s, time.time())


def unpickled(pickled: Array) -> Any:
    return pickle.loads(pickled.data)


def _pickled(value: object) -> Array:
    return np.frombuffer(cloudpickle.dumps(value), np.uint8)


class _Monitor:
    """Raises once the job is cancelled, and tells the client what share of the work is done."""

    def __init__(self, topic: str) -> None:
        self._worker, self._topic = get_worker(), topic
        self._key = self._worker.get_current_task()
        self._told = -math.inf

    def __call__(self, share: float | None = None) -> None:
        stop_if_cancelled(self._worker, self._key)
        if share is not None and (now := time.monotonic()) - self._told >= _NEWS_EVERY_S:
            self._told = now
            self._worker.log_event(self._topic, (self._key, min(max(0.0, float(share)), 1.0)))

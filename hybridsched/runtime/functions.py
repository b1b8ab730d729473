"""A Python function as one task: its predicted time, its way to a worker and its run there."""

import math
import pickle
import re
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import cloudpickle
import numpy as np
from dask.utils import funcname
from distributed import Client, Status, get_worker

from hybridsched.backends.host_memory import Array, HostPool
from hybridsched.cost.operation import Demand, Graph, Operand, Task
from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Device
from hybridsched.errors import ClusterError, InputError, JobCancelledError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.units import KIB
from hybridsched.runtime import shared, tasks
from hybridsched.runtime.dispatch import Dispatched, lease_shared, submit_to
from hybridsched.runtime.request import parse_amount
from hybridsched.runtime.roster import Member
from hybridsched.runtime.shared import SharedArray
from hybridsched.runtime.tasks import Outcome, Timing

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
        task = Task(self.name, self.estimate, (), (), 0, (), False, ())
        return Graph((task,), {0: ()}, self.estimate.dtype, 0)

    def prefix(self, device: Device) -> str:
        """Dask ends a task's name at the first word that is not all letters."""
        return "-".join(("call", *re.findall(r"[^\W\d_]+", self.name), device.kind))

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


def send(
    parcel: Parcel, client: Client, pool: HostPool, member: Member, all_local: bool, topic: str
) -> Dispatched:
    """Nothing is scattered, since scattered data would die with its worker."""
    sent = Dispatched()
    pickled: Array | SharedArray = parcel.pickled
    if all_local and parcel.pickled.nbytes > _INLINE_BYTES:
        lease = lease_shared(pool, parcel.pickled.shape, parcel.pickled.dtype)
        np.asarray(lease)[...] = parcel.pickled
        pickled = shared.reference(lease, 0, parcel.pickled.shape, parcel.pickled.dtype)
        sent.leases.append(lease)
    key = parcel.key(member.device)
    sent.last = submit_to(client, member, key, run, pickled, parcel.monitored, topic)
    sent.task_futures.append(sent.last)
    return sent


def run(pickled: Array | SharedArray, monitored: bool, topic: str) -> Outcome:
    """On a worker."""
    start, monitor = time.perf_counter(), _Monitor(topic)
    monitor(0.0)
    function, arguments, keywords = unpickled(tasks.host_value(pickled))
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
    return Outcome(result, {0: Timing(str(get_worker().name), time.perf_counter() - start)})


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
        if self._worker.status in (Status.closing, Status.closed):
            raise JobCancelledError("the job's worker is closing")
        tasks.stop_if_cancelled(self._worker, self._key)
        if share is not None and (now := time.monotonic()) - self._told >= _NEWS_EVERY_S:
            self._told = now
            self._worker.log_event(self._topic, (self._key, min(max(0.0, float(share)), 1.0)))

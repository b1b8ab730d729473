"""Clusters: one that runs on this machine, and connections to one that runs already."""

import atexit
import contextlib
import functools
import logging
import math
import os
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import dask.config
import numpy as np
from distributed import Client, LocalCluster

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import Array, HostPool
from hybridsched.cost.operation import ON_HOST, Operand
from hybridsched.cost.profile import Device
from hybridsched.errors import ClusterError, DeviceError, InputError
from hybridsched.model.dtypes import DType, numeric_dtype
from hybridsched.model.network import Expression
from hybridsched.model.subscripts import split_arguments
from hybridsched.runtime import functions, placement, roster
from hybridsched.runtime.arrays import Blocked, as_operand, as_operands, on_host
from hybridsched.runtime.dispatch import ClusterResident, Dispatcher, forbid_stealing, lease_shared
from hybridsched.runtime.job import Job
from hybridsched.runtime.launcher import Workers
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.orders import prepare
from hybridsched.runtime.report import function_report
from hybridsched.runtime.request import check_will_end, parse_device, parse_options
from hybridsched.runtime.schedules import choose_for_workers
from hybridsched.runtime.shared import SharedBlock
from hybridsched.runtime.worker_profiles import count
from hybridsched.scheduling.feedback import Ledger
from hybridsched.scheduling.router import Snapshot, route

_DASHBOARD_PORT = 8787
_SCHEDULER_CONFIG = {
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.no-workers-timeout": "10s",  # fail, not hang, when all workers are lost
}


class Connection:
    """Submits jobs to a Dask scheduler that has hybridsched workers. Made by `connect`."""

    def __init__(self, address: str, timeout: float = 10.0) -> None:
        try:
            self.client = Client(address, timeout=timeout)
        except (OSError, ValueError) as error:
            raise ClusterError(f"no scheduler answers at {address}: {error}") from None
        self.client.run_on_scheduler(forbid_stealing)
        self._pool = HostPool(this_machine().total_bytes // 4, SharedBlock)
        self._ledger = Ledger()
        self._routing = threading.Lock()
        self._jobs: weakref.WeakSet[Job] = weakref.WeakSet()
        self._calls: weakref.WeakValueDictionary[object, Job] = weakref.WeakValueDictionary()
        self._unstolen: set[str] = set()
        self._topic = f"hybridsched-{uuid.uuid4().hex}"
        self._gpu_problem: str | None = None
        self._closed = False
        self.address: str = self.client.scheduler_info(n_workers=0)["address"]
        self.dashboard_link: str = self.client.dashboard_link
        _allow_many_open_files()
        atexit.register(self.close)

    def submit(
        self,
        *arguments: Any,
        dtype: Any = None,
        optimize: Any = "auto",
        device: str = "auto",
        memory_limit: int | str | None = None,
    ) -> Job:
        """Start `contract` on the workers. The operands are copied before this returns."""
        started = time.perf_counter()
        options = parse_options(dtype, optimize, device, memory_limit)
        subscripts, values = split_arguments(arguments)

        @functools.cache
        def team() -> tuple[list[roster.Member], dict[str, str], tuple[Device, ...]]:
            members, absent = self._members(options.device)
            limit = options.memory_limit or math.inf
            budgets = (int(min(each.device.memory_bytes, limit)) for each in members)
            devices = (replace(x.device, memory_bytes=n) for x, n in zip(members, budgets))
            return members, absent, tuple(devices)

        order = prepare(
            subscripts, as_operands(values), options, lambda: team()[2], self._free_bytes()
        )
        expression, work, operands = order.expression, order.work, order.arrays
        members, absent, devices = team()

        def deliver(array: Array) -> Any:
            return finish(np.require(array, result_dtype, "W"))

        finish, result_dtype = order.deliver, order.dtype  # a job must not hold the operands
        if expression.network.is_empty:
            job = Job(None, started, deliver, order.report)
            job._end("finished", deliver(np.zeros(work.shape, result_dtype)))
            return job
        arrays = self._describe(expression, operands, work.dtype, members)
        with self._routing:
            snapshot = Snapshot(devices, self._ledger.backlog_s(), self._ledger.slowdown(), absent)
            host_bytes = placement.budget(self._free_bytes() / 2, options.memory_limit)
            schedule = choose_for_workers(work, arrays, snapshot, host_bytes)
            check_will_end(schedule.predicted_s)
            dispatcher = Dispatcher(self.client, self._pool, members, schedule)
            job = Job(schedule, started, deliver, order.report)
            job._follow(self.client, self._ledger, dispatcher.run(expression, operands))
            self._jobs.add(job)
        return job

    def call(
        self,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        device: str = "auto",
        name: str | None = None,
        multiply_adds: float = 0,
        serial_s: float = 0.0,
        monitored: bool = False,
        **keywords: Any,
    ) -> Job:
        """Start `function(*arguments, **keywords)` on the worker where it will finish first.

        It is predicted to take `serial_s`, and `multiply_adds` at the worker's rate. If
        `monitored`, it gets the keyword `monitor`: `monitor(share=None)` sets the job's progress,
        and raises once the job is cancelled. The function runs again if its worker is lost.
        """
        started = time.perf_counter()
        members, absent = self._members(parse_device(device))
        parcel = functions.pack(
            function, arguments, keywords, name, multiply_adds, serial_s, monitored
        )
        devices, all_local = tuple(x.device for x in members), all(x.is_local for x in members)
        with self._routing:
            schedule = route(parcel.graph, Snapshot(devices, self._ledger.backlog_s(), {}, absent))
            member = next(each for each in members if each.device.name in schedule.devices)
            if not self._unstolen:
                self.client.subscribe_topic(self._topic, self._hear)
            if (prefix := parcel.prefix(member.device)) not in self._unstolen:
                self.client.run_on_scheduler(forbid_stealing, prefix)
                self._unstolen.add(prefix)
            job = Job(schedule, started, functions.unpickled, function_report, is_function=True)
            self._calls[parcel.key(member.device)] = job
            sent = functions.send(parcel, self.client, self._pool, member, all_local, self._topic)
            job._follow(self.client, self._ledger, sent)
            self._jobs.add(job)
        return job

    def put(self, array: Any) -> Any:
        """A copy that stays with the workers that use it, on their GPUs, until it is dropped."""
        self._check_open()
        if isinstance(array, Blocked):
            return array._make(array._structure, self.put(array._data))
        source = on_host(as_operand(array, "the tensor"))
        dtype = numeric_dtype(source.dtype, "the tensor").newbyteorder("=")
        lease = lease_shared(self._pool, (max(source.nbytes, 1),), np.dtype(np.uint8))
        lease.block.reusable = False  # workers may hold it a moment longer than we do
        copy = np.ndarray(source.shape, dtype, np.asarray(lease))
        host_memory.copy(copy, source, this_machine().cpu.team)
        return ClusterResident(self.client, lease, copy)

    def close(self) -> None:
        """Cancel the jobs that have not ended, and let go of the cluster."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        try:
            for job in list(self._jobs):
                job.cancel()
            self.client.close()
        finally:
            self._pool.close()
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"dashboard at {self.dashboard_link}"
        return f"<{type(self).__name__} {self.address}, {state}>"

    def _stop(self) -> None:
        """Stop what this object started."""

    def _hear(self, event: tuple[float, tuple[str, float]]) -> None:
        key, share = event[1]
        if (job := self._calls.get(key)) is not None:
            job._hear(share)

    def _check_open(self) -> None:
        if self._closed or self.client.status != "running":
            raise ClusterError(f"the connection to {self.address} is closed")

    def _free_bytes(self) -> int:
        return this_machine().free_bytes(CPU) + self._pool.idle_bytes

    def _members(self, device: str) -> tuple[list[roster.Member], dict[str, str]]:
        self._check_open()
        everyone = roster.members(self.client.scheduler_info(n_workers=-1)["workers"])
        if not everyone:
            raise ClusterError(f"no worker has joined; run `hybridsched worker {self.address}`")
        absent = {}
        for kind in ("cpu", "gpu"):
            if device not in ("auto", kind):
                absent[kind] = f"device={device!r} was asked for"
            elif all(each.device.kind != kind for each in everyone):
                why = f": {self._gpu_problem}" if kind == "gpu" and self._gpu_problem else ""
                absent[kind] = f"the cluster has no {kind.upper()} worker{why}"
        if device in absent:
            raise DeviceError(absent[device])
        return [each for each in everyone if each.device.kind not in absent], absent

    def _describe(
        self,
        expression: Expression,
        operands: Sequence[Any],
        dtype: DType,
        members: Sequence[roster.Member],
    ) -> tuple[Operand, ...]:
        """As workers will find them: dense on the host, and on the GPUs that have used them."""
        dense = [placement.Planned(each.shape, each.dtype) for each in operands]
        arrays = list(placement.describe(expression, dense, None, dtype))
        for i, operand in enumerate(operands):
            if isinstance(operand, ClusterResident) and operand._owner is self.client:
                holders = {x.device.name for x in members if x.address in operand._held}
                arrays[i] = replace(arrays[i], homes=ON_HOST | holders, resident=True)
        return tuple(arrays)


class Cluster(Connection):
    """A Dask scheduler, its dashboard and workers on this machine.

    By default there is a worker for each GPU, and CPU workers for the other cores. `gpus` is a
    count or a list of positions. `profiles` is a folder with `cpu.yaml` or `gpu.yaml`. Dask runs
    any code that a client sends, so give a `host` other than the default only on a trusted network.
    """

    def __init__(
        self,
        cpu_workers: int | None = None,
        gpus: int | Sequence[int] | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        dashboard_port: int | None = None,
        profiles: str | os.PathLike[str] | None = None,
    ) -> None:
        self._workers = Workers(cpu_workers, gpus, profiles)
        for name, number in (("port", port), ("dashboard_port", dashboard_port or 0)):
            if count(number, name) > 65535:
                raise InputError(f"{name} must be at most 65535, not {number}")
        if dashboard_port is None:
            dashboard_port = _DASHBOARD_PORT if _is_free(host, _DASHBOARD_PORT) else 0
        try:
            with dask.config.set(_SCHEDULER_CONFIG):
                self._scheduler = LocalCluster(
                    n_workers=0,
                    host=host,
                    protocol="tcp",
                    scheduler_port=port,
                    dashboard_address=f"{host}:{dashboard_port}",
                    silence_logs=logging.ERROR,
                )
        except (OSError, RuntimeError) as error:
            raise ClusterError(f"no scheduler could start on {host}:{port}: {error}") from None
        try:
            self._workers.start(self._scheduler.scheduler_address, host)
            super().__init__(self._scheduler.scheduler_address)
        except BaseException:
            self._stop()
            raise
        self._gpu_problem = self._workers.gpu_problem

    def _stop(self) -> None:
        try:
            self._workers.stop()
        finally:
            self._scheduler.close()


def connect(address: str, timeout: float = 10.0) -> Connection:
    """Use the cluster whose scheduler is at `address`, such as 'tcp://127.0.0.1:8786'."""
    return Connection(address, timeout)


def _is_free(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_server((host, port)):
        return True
    return False


def _allow_many_open_files() -> None:
    """Each waiting job holds descriptors for its shared memory."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

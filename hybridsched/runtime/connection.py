"""A connection to a Dask cluster, which takes jobs, functions and residents."""

import atexit
import logging
import math
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from distributed import Client
from distributed.utils import thread_state  # type: ignore[attr-defined]

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import HostPool
from hybridsched.errors import ClusterError
from hybridsched.model.dtypes import numeric_dtype
from hybridsched.runtime import functions, roster
from hybridsched.runtime.adoption import Recruiter
from hybridsched.runtime.arrays import Blocked, as_operand, on_host
from hybridsched.runtime.foreign.optimizers import plain_arguments
from hybridsched.runtime.functions import Sent
from hybridsched.runtime.jobs.conductor import Conductor
from hybridsched.runtime.jobs.dispatch import Facilities
from hybridsched.runtime.jobs.job import Job, Reporter
from hybridsched.runtime.jobs.submission import Submission
from hybridsched.runtime.jobs.supplies import ClusterResident, lease_shared
from hybridsched.runtime.jobs.terms import Terms
from hybridsched.runtime.lazy.running import connections
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.report import function_report
from hybridsched.runtime.request import Options, parse_device, parse_options
from hybridsched.runtime.shared import SharedBlock, reference
from hybridsched.runtime.sparse import is_sparse, resident_sparse
from hybridsched.scheduling.feedback import Ledger
from hybridsched.scheduling.router import Schedule, Snapshot, route

_ASKING_S = 2.0


class Connection:
    """Submits jobs to the workers of a Dask scheduler. Made by `connect`."""

    def __init__(self, address: Any, timeout: float = 10.0) -> None:
        self._owns_client = not isinstance(address, Client)
        try:
            self.client: Client = Client(address, timeout=timeout) if self._owns_client else address
        except (OSError, TypeError, ValueError) as error:
            is_cut = "reset by peer" in str(error) and not str(address).startswith("tls://")
            hint = "; a service with credentials is at tls://" * is_cut
            raise ClusterError(f"no scheduler answers at {address}: {error}{hint}") from None
        self._recruiter = Recruiter(self.client)
        self._facilities = Facilities(
            self.client,
            HostPool(this_machine().total_bytes // 4, SharedBlock),
            Ledger(),
            Conductor(self.client, self._everyone),
            self.client.run_on_scheduler(_patience_s),
        )
        self._jobs: weakref.WeakSet[Job] = weakref.WeakSet()
        self._calls: weakref.WeakValueDictionary[object, Sent] = weakref.WeakValueDictionary()
        self._groups: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unstolen: set[str] = set()
        self._topic = f"hybridsched-{uuid.uuid4().hex}"
        self._gpu_problem: str | None = None
        self._closed = False
        self.address: str = self.client.scheduler_info(n_workers=0)["address"]
        self.dashboard_link: str = self.client.dashboard_link
        atexit.register(self.close)
        for name in ("distributed.scheduler", "tornado.application"):
            logging.getLogger(name).addFilter(_is_not_about_exit)
        if not _is_on_worker():
            connections.append(self)

    def submit(
        self,
        *arguments: Any,
        out: Any = None,
        dtype: Any = None,
        optimize: Any = "auto",
        device: str = "auto",
        memory_limit: int | str | None = None,
        host_limit: int | str | None = None,
    ) -> Job:
        """Start `contract` on the workers or, given only lazy arrays, `compute`.

        Operands in memory are copied before this returns; workers read files themselves.
        """
        plain, optimize = plain_arguments(arguments, optimize)
        options = parse_options(dtype, optimize, device, memory_limit)
        submission = Submission(self._facilities, self._members, options, Terms())
        self._jobs.add(job := submission.start(plain, out, host_limit))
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
        with self._facilities.conductor.lock:
            backlog_s = self._facilities.ledger.backlog_s()
            schedule = route(parcel.graph, Snapshot(devices, backlog_s, {}, absent))
            member = next(each for each in members if each.device.name in schedule.devices)
            if not self._unstolen:
                self.client.subscribe_topic(self._topic, self._hear)
            if (prefix := parcel.prefix(member.device)) not in self._unstolen:
                self.client.run_on_scheduler(functions.forbid_stealing, prefix)
                self._unstolen.add(prefix)
            job = Job(schedule, started, function_report)
            sent = self._calls[parcel.key(member.device)] = Sent(
                self._facilities, parcel, schedule, job
            )
            sent.start(member, all_local, self._topic)
            self._jobs.add(job)
        return job

    def put(self, array: Any) -> Any:
        """A copy that stays with the workers that use it, on their GPUs, until it is dropped."""
        self._check_open()
        if isinstance(array, Blocked):
            return array._make(array._structure, self.put(array._data))
        if is_sparse(array):
            return resident_sparse(array, self.put)
        source = on_host(as_operand(array, "the tensor"))
        dtype = numeric_dtype(source.dtype, "the tensor").newbyteorder("=")
        lease = lease_shared(self._facilities.pool, (max(source.nbytes, 1),), np.dtype(np.uint8))
        lease.block.reusable = False  # workers may hold it a moment longer than we do
        copy = np.ndarray(source.shape, dtype, np.asarray(lease))
        host_memory.copy(copy, source, this_machine().cpu.team)
        return ClusterResident(self.client, reference(lease, 0, copy.shape, dtype), copy)

    def close(self) -> None:
        """Cancel the jobs that have not ended, end the groups, and let go of the cluster."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        if self in connections:
            connections.remove(self)
        try:
            for job in list(self._jobs):
                job.cancel()
            for group in list(self._groups):
                group._end(f"the connection to {self.address} is closed")
            if self._owns_client:
                self.client.close()
            elif self._unstolen and self.client.status == "running":
                self.client.unsubscribe_topic(self._topic)
        finally:
            self._facilities.pool.close()
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"dashboard at {self.dashboard_link}"
        return f"<{type(self).__name__} {self.address}, {state}>"

    def _repr_html_(self) -> str:
        from hybridsched.runtime.display.pages import Offer, cluster_page

        title, client = f"{type(self).__name__} {self.address}", self.client
        if not (self._is_open and client.scheduler):
            return cluster_page(f"{title}, closed", "", (), None)
        try:
            said = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=_ASKING_S)
        except OSError:
            return cluster_page(title, self.dashboard_link, (), "The scheduler does not answer.")
        workers = said["workers"]
        devices = [each.device for each in roster.members(workers)]
        offers = [Offer(x.name, x.kind, x.profile.model, x.memory_bytes) for x in devices]
        remark = None if workers else "It has no workers."
        if plain := sum(roster.KEY not in each for each in workers.values()):
            remark = f"Plain Dask workers that the next job will adopt: {plain:,}"
        elif problem := self._gpu_problem or roster.gpu_problem(workers):
            remark = remark if any(x.kind == "gpu" for x in devices) else f"No GPU: {problem}"
        return cluster_page(title, self.dashboard_link, offers, remark)

    def _submit_tasks(
        self,
        plan: Callable[[Snapshot], Schedule],
        arrays: Sequence[Any],
        options: Options,
        reporter: Reporter,
    ) -> Job:
        submission = Submission(self._facilities, self._members, options, Terms())
        self._jobs.add(job := submission.own_tasks(plan, arrays, reporter))
        return job

    def _stop(self) -> None:
        """Stop what this object started."""

    def _hear(self, event: tuple[float, tuple[str, float]]) -> None:
        key, share = event[1]
        if (sent := self._calls.get(key)) is not None:
            sent.hear(share)

    @property
    def _is_open(self) -> bool:
        return not self._closed and self.client.status == "running"

    def _check_open(self) -> None:
        if not self._is_open:
            raise ClusterError(f"the connection to {self.address} is closed")

    def _everyone(self) -> list[roster.Member]:
        return self._recruiter.present()

    def _members(self, device: str) -> tuple[list[roster.Member], dict[str, str]]:
        self._check_open()
        kept = sum((x._kept_bytes for x in list(self._groups) if not x.closed), Counter[str]())
        everyone = [roster.less(x, kept[x.device.name]) for x in self._recruiter.usable()]
        return roster.team(everyone, device, self._gpu_problem or self._recruiter.gpu_problem)


def _patience_s(dask_scheduler: Any) -> float:
    """Runs on the scheduler."""
    return dask_scheduler.no_workers_timeout or math.inf


def _is_not_about_exit(record: logging.LogRecord) -> bool:
    """Python ends Dask's thread pools before it lets us close, so pending jobs would log errors."""
    said = f"{record.msg} {record.exc_info and record.exc_info[1]}"
    return "cannot schedule new futures after" not in said


def _is_on_worker() -> bool:
    """There, one task's connection must not capture what other tasks compute."""
    return hasattr(thread_state, "execution_state")

"""Carries a job out on a cluster: submits each ticket as a Dask task, and hears what came of it."""

import contextlib
import functools
import math
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future as Scattering
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from distributed import Client, Future

from hybridsched.backends.host_memory import Array, HostPool
from hybridsched.cost.own_task import OwnTask
from hybridsched.cost.procedure import Procedure
from hybridsched.cost.profile import Device
from hybridsched.errors import ClusterError, JobCancelledError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.routine import Region, part_of
from hybridsched.runtime import shared
from hybridsched.runtime.jobs import tasks
from hybridsched.runtime.jobs.conductor import Conductor
from hybridsched.runtime.jobs.driver import Driver, Record
from hybridsched.runtime.jobs.job import Job, has_started
from hybridsched.runtime.jobs.supplies import Supplies, lease_shared
from hybridsched.runtime.jobs.terms import Terms, is_brief
from hybridsched.runtime.jobs.tickets import Input, Outcome, Patchwork, Source, Ticket
from hybridsched.runtime.request import Options
from hybridsched.runtime.roster import BRIEF, LONG, Member, within_limit
from hybridsched.runtime.spill import HostStore
from hybridsched.scheduling.feedback import Ledger
from hybridsched.scheduling.live import store_bytes
from hybridsched.scheduling.progress import is_large
from hybridsched.scheduling.router import Schedule
from hybridsched.storage import mapped


@dataclass(frozen=True)
class Facilities:
    """What the jobs of one connection share."""

    client: Client
    pool: HostPool
    ledger: Ledger
    conductor: Conductor
    patience_s: float
    """For how long a job waits without any worker."""
    brief_ledger: Ledger | None = None
    """With one, brief jobs have slots of their own, and a lane on the workers that offer it."""

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """An array that the workers of this host can write to, if it is large."""
        if not is_large(math.prod(shape) * dtype.itemsize):
            return np.empty(shape, dtype)
        return np.asarray(lease_shared(self.pool, shape, dtype))


class Dispatcher:
    """One job. All methods but `start` and those that `Job` calls need the conductor's lock."""

    def __init__(
        self,
        facilities: Facilities,
        schedule: Schedule,
        members: Sequence[Member],
        supplies: Supplies,
        results: Mapping[int, Array],
        options: Options,
        terms: Terms,
    ) -> None:
        self._facilities, self._client = facilities, facilities.client
        self._supplies, self._options, self._schedule = supplies, options, schedule
        self._members = {each.device.name: each for each in members}
        self._idle = {
            each.device.kind: schedule.snapshot.idle.get(name)
            for name, each in self._members.items()
        }
        self.store = HostStore(store_bytes(schedule.graph, schedule.snapshot), facilities.empty)
        self.rank, self._needs = (terms.owner, terms.priority), terms.needs
        self._missing = frozenset[str]()
        brief_ledger = facilities.brief_ledger if is_brief(schedule) else None
        self._lane = BRIEF if brief_ledger else LONG
        ledger, may_use_cores = brief_ledger or facilities.ledger, options.device != "gpu"
        self._driver = Driver(schedule, results, self, ledger, may_use_cores, terms.journal)
        self._flying: dict[int, tuple[Future[Any] | None, Member]] = {}
        self._latest: dict[str, Future[Any]] = {}
        """Dask keeps a worker's share of the job for as long as it keeps one of its outcomes."""
        self._submitted = 0
        self._alone_since: float | None = None
        self._has_lost = False
        self._job: Job | None = None

    def start(self, job: Job, deliver: Callable[[], Any], tidy: Callable[[], None]) -> None:
        """`deliver` gives the job's value, and `tidy` follows any end."""
        self._job = job
        self._deliver: Callable[[], Any] = deliver
        self._tidy = tidy
        is_near = all(member.is_local for member in self._members.values())
        with self._supplies.filling(self._schedule if is_near else None, job.cancel):
            job._follow(self)
            self._facilities.conductor.add(self)

    @property
    def has_started(self) -> bool:
        flying = [future for future, _ in self._flying.copy().values() if future]
        return bool(self._latest) or has_started(self._client, flying)

    @property
    def share_done(self) -> float:
        return self._driver.router.share_done

    @property
    def in_flight(self) -> int:
        return len(self._flying)

    @property
    def is_suspect(self) -> bool:
        return bool(self._driver.suspects)

    @property
    def waits_for(self) -> str | None:
        if self._flying:
            return None
        if missing := self._missing:
            return f"a {min(missing).upper()} worker"
        is_held = self._facilities.conductor.has_suspects and not self.is_suspect
        return "a job that must run alone" if is_held else "a free device"

    def record(self) -> Record:
        with self._facilities.conductor.lock:
            return self._driver.record()

    def stop(self, has_finished: bool) -> Record:
        with self._facilities.conductor.lock:
            self._facilities.conductor.remove(self)
            self._job = None
            self._driver.close()
            self._cancel(list(self._flying))
            self._latest.clear()
            self._supplies.close(is_in_use=not has_finished or self._has_lost)
        record, tidy = self._driver.record(), self._tidy
        # The driver refers to us, and the results' memory must not wait for the collector.
        self._deliver = self._tidy = lambda: None
        tidy()
        return record

    def excuse(self) -> None:
        self._driver.spare_attempts = 1

    def advance(self) -> None:
        if self._driver.router.is_done:  # an earlier run saved every task
            self._conclude()
            return
        if self._members:
            self._alone_since = None
            if sent_s := self._driver.advance():
                self._facilities.conductor.shares.charge(self.rank[0], sent_s, time.monotonic())
            return
        self._alone_since = self._alone_since or time.monotonic()
        if time.monotonic() - self._alone_since > self._facilities.patience_s:
            raise ClusterError("the job failed: no worker is left")

    def meet(self, everyone: Sequence[Member]) -> None:
        """Workers of a kind that was not asked for are taken only when no other is left."""
        wanted = [x for x in everyone if self._options.device in ("auto", x.device.kind)]
        self._missing = self._needs - {each.device.kind for each in wanted}
        present = {} if self._missing else {x.device.name: x for x in wanted or everyone}
        # Cores leave last and join first, since the router refuses a task that no device can do.
        for name, member in sorted(self._members.items(), key=lambda x: x[1].device.kind == "cpu"):
            if name not in present or present[name].address != member.address:
                del self._members[name]
                self._has_lost = True
                self._latest.pop(name, None)
                self._supplies.forget(member.address)
                self._cancel(self._driver.leave(name))
        new = present.keys() - self._members.keys()
        for name in sorted(new, key=lambda x: present[x].device.kind != "cpu"):
            self._members[name] = member = present[name]
            device = within_limit(member.device, self._options.memory_limit)
            self._driver.router.join(device, self._idle.get(device.kind))

    def fail(self, error: BaseException) -> None:
        if self._job is not None:
            self._job._fail(error)

    def operand(self, array: int, region: Region | None, device: Device) -> Input:
        return self._supplies.operand(array, region, self._members[device.name])

    def source(self, array: Array, region: Region | None, device: Device) -> Source:
        near = self.destination(array, region, device)
        return near or self._supplies.send(part_of(array, region), self._members[device.name])

    def destination(self, array: Array, region: Region | None, device: Device) -> Source | None:
        member = self._members[device.name]
        is_near = member.is_local and member.address not in self._supplies.blind
        reference = shared.reference_to(array) or mapped(array) if is_near else None
        return Source(reference, region) if reference else None

    def address(self, device: str) -> str:
        return self._members[device].address

    def send(self, ticket: Ticket, name: str) -> None:
        dependencies: list[Any] = []

        def numbered(given: Input) -> Any:
            if isinstance(given, Patchwork):
                return given._replace(patches=tuple((x, numbered(y)) for x, y in given.patches))
            if isinstance(given, Source) and isinstance(given.value, Future | Scattering):
                dependencies.append(given.value)
                return given._replace(value=len(dependencies) - 1)
            return given

        inputs = tuple(map(numbered, ticket.inputs))
        ticket = replace(ticket, inputs=inputs, gate=self._supplies.gate)
        self._flying[ticket.handle] = None, self._members[ticket.device]
        submit = functools.partial(self._submit, ticket, name, dependencies)
        if any(isinstance(x, Scattering) and x.done() and x.exception() for x in dependencies):
            self._facilities.conductor.post(self, submit)  # no roll call while tasks are assigned
        else:
            submit()

    def _submit(self, ticket: Ticket, name: str, dependencies: list[Any]) -> None:
        """Once what is scattered for it has arrived, and unless its worker has left by then."""
        conductor = self._facilities.conductor
        scattered = [each for each in dependencies if isinstance(each, Scattering)]
        if late := next((each for each in scattered if not each.done()), None):
            again = functools.partial(self._submit, ticket, name, dependencies)
            late.add_done_callback(lambda _: conductor.post(self, again))
            return
        if any(each.exception() for each in scattered):
            conductor.call_roll()
        if ticket.handle not in self._flying:
            return
        member = self._flying[ticket.handle][1]
        prefix = _prefix(ticket, name)
        key, self._submitted = (f"{prefix}-{ticket.job}", self._submitted), self._submitted + 1
        future = self._client.submit(
            functools.partial(tasks.perform, ticket),
            *[each.result() if isinstance(each, Scattering) else each for each in dependencies],
            key=key,
            workers=[member.address],
            resources=member.resources(self._lane),
            priority=int(self._lane == BRIEF),
        )
        self._flying[ticket.handle] = future, member
        assert self._client.loop is not None
        self._client.loop.add_callback(self._collect, ticket.handle, future)

    async def _collect(self, handle: int, future: "Future[Outcome]") -> None:
        """On Dask's event loop, where waiting for one worker holds up no other."""
        outcome: Outcome | BaseException
        try:
            outcome = await self._client.gather(future, asynchronous=True)
        except BaseException as error:  # Dask's cancellation is no Exception in every release
            outcome = error
        self._facilities.conductor.post(self, lambda: self._hear(handle, future, outcome))

    def _hear(self, handle: int, future: "Future[Any]", outcome: Outcome | BaseException) -> None:
        if isinstance(outcome, BaseException) and handle in self._flying:
            self._facilities.conductor.call_roll()  # its worker's end may be the cause
        if self._job is None or self._flying.get(handle, (None,))[0] is not future:
            return
        member = self._flying.pop(handle)[1]
        if isinstance(outcome, JobCancelledError):  # not by us: its worker is closing
            outcome = Outcome(problem="lost", message=str(outcome), culprit=member.device.name)
        if isinstance(outcome, BaseException):
            raise outcome
        self._latest[member.device.name] = future
        if outcome.problem == "unseen":
            self._supplies.blind.add(member.address)
        self._driver.hear(handle, outcome)
        if outcome.problem == "lost":
            self._facilities.conductor.call_roll()
        if self._driver.router.is_done:
            self._conclude()

    def _conclude(self) -> None:
        if self._job is not None:
            # Writing a file may take long, and other jobs must not wait for it.
            threading.Thread(target=self._job._finish, args=(self._deliver,)).start()
            self._facilities.conductor.remove(self)

    def _cancel(self, handles: Sequence[int]) -> None:
        futures = [x for handle in handles if (x := self._flying.pop(handle)[0])]
        if futures and self._client.status == "running":
            with contextlib.suppress(OSError):
                self._client.cancel(futures)


def key_prefix(role: str, name: str, kind: str) -> str:
    """Dask ends a task's name at the first word that is not all letters."""
    return "-".join((role, *re.findall(r"[^\W\d_]+", name), kind))


def _prefix(ticket: Ticket, name: str) -> str:
    if isinstance(ticket.operation, OwnTask | Procedure):
        return key_prefix("task", name, ticket.kind)
    return "sum-slices" if name == "sum" else f"contract-{name}-{ticket.kind}"

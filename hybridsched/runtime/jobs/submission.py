"""Plans a contraction or some lazy arrays for a cluster's workers, and starts the job."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.backends.host_memory import Array
from hybridsched.cost.operation import ON_HOST, Operand
from hybridsched.model.subscripts import Subscripts, split_arguments
from hybridsched.model.units import MIB
from hybridsched.runtime import placement, roster, shared
from hybridsched.runtime.arrays import as_operands, host_copy
from hybridsched.runtime.jobs import drafting
from hybridsched.runtime.jobs.dispatch import Dispatcher, Facilities
from hybridsched.runtime.jobs.job import Job, Reporter
from hybridsched.runtime.jobs.journal import SAVED_BYTES_PER_S
from hybridsched.runtime.jobs.supplies import ClusterResident, Supplies
from hybridsched.runtime.jobs.terms import Terms
from hybridsched.runtime.lazy.local import outs_for
from hybridsched.runtime.lazy.outputs import Outputs
from hybridsched.runtime.lazy.planner import Wanted
from hybridsched.runtime.lazy.products import roots_of
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.orders import prepare
from hybridsched.runtime.request import Options, parse_host_limit
from hybridsched.runtime.solvers.remote import ask_for_solvers
from hybridsched.scheduling.router import Schedule, Snapshot
from hybridsched.scheduling.simulator import simulate

Team = Callable[[str], tuple[list[roster.Member], dict[str, str]]]
"""The workers that a `device` option admits, and why others are absent."""

# A result in shared memory keeps two file descriptors open, which only a large one is worth.
_UNCOPIED_BYTES = 32 * MIB


class Submission:
    def __init__(self, facilities: Facilities, team: Team, options: Options, terms: Terms) -> None:
        self._facilities, self._team, self._terms = facilities, team, terms
        self._options = replace(options, paths=terms.recipe.paths) if terms.recipe else options
        self._started_s = time.perf_counter()
        self._members: list[roster.Member] = []
        self._snapshot: Snapshot | None = None

    def start(self, arguments: Sequence[Any], out: Any = None, host_limit: Any = None) -> Job:
        is_forced = out is not None or host_limit is not None
        if roots := roots_of(arguments, self._options, is_forced, out):
            wanted = Wanted(roots, self._options, parse_host_limit(host_limit))
            return self._graph(wanted, outs_for(roots, out))
        return self._contraction(*split_arguments(arguments))

    def own_tasks(
        self, plan: Callable[[Snapshot], Schedule], arrays: Sequence[Any], reporter: Reporter
    ) -> Job:
        """The job's value has a row for each task."""
        facilities, ledger = self._facilities, self._facilities.ledger
        slowdown = ledger.slowdown(time.monotonic())
        schedule = plan(replace(self._seen(), backlog_s=ledger.backlog_s(), slowdown=slowdown))
        graph, operands = schedule.graph, [*map(drafting.by_reference, arrays)]
        terms = np.empty(graph.shapes[graph.results[0]], graph.tasks[0].operation.dtype)
        supplies = Supplies(facilities.client, facilities.pool, operands, {})
        job = Job(schedule, self._started_s, reporter)
        dispatcher = self._dispatcher(schedule, supplies, {graph.results[0]: terms})
        dispatcher.start(job, lambda: terms, lambda: None)
        return job

    def _contraction(self, subscripts: str | Subscripts, values: Sequence[Any]) -> Job:
        facilities, options, free_bytes = self._facilities, self._options, self._free_bytes()
        order = prepare(
            subscripts, as_operands(values), options, lambda: self._assumed().devices, free_bytes
        )
        expression, work, snapshot = order.expression, order.work, self._assumed()
        finish, dtype = order.deliver, order.dtype  # a job must not hold the operands
        if expression.network.is_empty:
            job = Job(None, self._started_s, order.report)
            job._end("finished", finish(np.zeros(work.shape, dtype)))
            return job
        host_bytes = snapshot.host_bytes
        if not self._terms.recipe:
            ledger, now_s = facilities.ledger, time.monotonic()
            host_bytes = placement.budget(free_bytes / 2, options.memory_limit)
            snapshot = replace(
                snapshot, backlog_s=ledger.backlog_s(), slowdown=ledger.slowdown(now_s)
            )
        schedule = self._fitted(
            drafting.draft_contraction(order, snapshot, host_bytes, self._shared)
        )
        axes = {i: expression.axes[i] for i in expression.folded}
        supplies = Supplies(facilities.client, facilities.pool, order.arrays, axes)
        results = {schedule.graph.results[0]: (made := facilities.empty(work.shape, work.dtype))}
        job = Job(schedule, self._started_s, order.report)
        dispatcher = self._dispatcher(schedule, supplies, results)
        dispatcher.start(job, lambda: finish(np.require(_own(made), dtype, "W")), lambda: None)
        return job

    def _graph(self, wanted: Wanted, outs: Sequence[Any]) -> Job:
        facilities, free_bytes, is_one = self._facilities, self._free_bytes(), len(outs) == 1
        self._options = wanted.options
        snapshot = self._assumed()
        if not self._terms.recipe:
            host_bytes = placement.budget(free_bytes / 2, wanted.host_limit)
            snapshot = replace(snapshot, host_bytes=host_bytes)
        outputs = Outputs(wanted, outs, free_bytes)

        def deliver() -> Any:
            values = outputs.deliver(_own)
            return values[0] if is_one else tuple(values)

        try:
            if not wanted.nodes:
                outputs.allocate(None, np.empty, is_shared=False)
                job = Job(None, self._started_s, wanted.reporter())
                job._finish(deliver)
                return job
            if dtypes := wanted.calibrated_dtypes:
                ask_for_solvers(facilities.client, self._members, dtypes)
            planned = drafting.draft_graph(wanted, snapshot, self._shared)
            schedule = self._fitted(planned.schedule)
            operands = [*map(drafting.by_reference, wanted.leaves), *planned.compiled.constants]
            supplies = Supplies(facilities.client, facilities.pool, operands, {})
            outputs.allocate(planned.compiled, facilities.empty, is_shared=True)
            job = Job(schedule, self._started_s, wanted.reporter())
            self._dispatcher(schedule, supplies, outputs.results).start(job, deliver, outputs.abort)
        except BaseException:
            outputs.abort()
            raise
        return job

    def _seen(self) -> Snapshot:
        """Asked for once, and only after the request has proved sound."""
        if self._snapshot is None:
            self._members, absent = self._team(self._options.device)
            devices = roster.devices_of(self._members, self._options.memory_limit)
            self._snapshot = Snapshot(devices, absent=absent, scheduler_s=roster.SCHEDULER_S)
        return self._snapshot

    def _assumed(self) -> Snapshot:
        return self._terms.recipe.snapshot if self._terms.recipe else self._seen()

    def _fitted(self, schedule: Schedule) -> Schedule:
        """A recipe's schedule for the workers that there are, and for the journal if it is kept."""
        recipe, journal = self._terms.recipe, self._terms.journal
        if recipe is None:
            return schedule
        if (seen := self._seen()).devices != recipe.devices:
            idle = {x.kind: schedule.snapshot.idle.get(x.name) for x in recipe.devices}
            seen = replace(seen, host_bytes=recipe.host_bytes)
            reasons = {x.name: why for x in seen.devices if (why := idle.get(x.kind))}
            if len(reasons) < len(seen.devices):
                seen = replace(seen, idle=reasons)
            schedule = simulate(schedule.graph, seen)
        if journal is None or not journal.begin(schedule.graph, schedule.predicted_s, recipe):
            self._terms = replace(self._terms, journal=None)
            return schedule
        saving = replace(schedule.snapshot, saved_bytes_per_s=SAVED_BYTES_PER_S)
        return replace(schedule, snapshot=saving)

    def _dispatcher(
        self, schedule: Schedule, supplies: Supplies, results: Mapping[int, Array]
    ) -> Dispatcher:
        return Dispatcher(
            self._facilities, schedule, self._members, supplies, results, self._options, self._terms
        )

    def _free_bytes(self) -> int:
        return this_machine().free_bytes(CPU) + self._facilities.pool.idle_bytes

    def _shared(self, operand: Operand, value: Any) -> Operand:
        if not isinstance(value, ClusterResident) or value._owner is not self._facilities.client:
            return drafting.as_shared(operand, value)
        holders = {x.device.name for x in self._members if x.address in value._held}
        return replace(operand, homes=ON_HOST | holders, resident=True)


def _own(made: Array) -> Array:
    return host_copy(made) if made.nbytes < _UNCOPIED_BYTES and shared.reference_to(made) else made

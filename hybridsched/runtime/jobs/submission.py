"""Plans a contraction or some lazy arrays for a cluster's workers, and starts the job."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.backends.host_memory import POOLED_BYTES, Array
from hybridsched.cost.operation import ON_HOST, Operand
from hybridsched.errors import DeviceError
from hybridsched.model.subscripts import Subscripts
from hybridsched.model.units import MIB
from hybridsched.runtime import placement, roster, shared
from hybridsched.runtime.arrays import as_operands, host_copy
from hybridsched.runtime.jobs.dispatch import Dispatcher, Facilities
from hybridsched.runtime.jobs.job import Job
from hybridsched.runtime.jobs.supplies import ClusterResident, Supplies
from hybridsched.runtime.lazy.array import is_dask_array
from hybridsched.runtime.lazy.local import dense_operand, on_host_operand
from hybridsched.runtime.lazy.outputs import Outputs
from hybridsched.runtime.lazy.planner import Wanted, plan_formula
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.orders import prepare
from hybridsched.runtime.request import Options, check_will_end
from hybridsched.runtime.schedules import choose_for_workers
from hybridsched.scheduling.router import Snapshot
from hybridsched.storage import Stored, mapped

Team = Callable[[str], tuple[list[roster.Member], dict[str, str]]]
"""The workers that a `device` option admits, and why others are absent."""

# A result in shared memory keeps two file descriptors open, which only a large one is worth.
_UNCOPIED_BYTES = 32 * MIB


class Submission:
    def __init__(self, facilities: Facilities, team: Team, options: Options) -> None:
        self._facilities, self._team, self._options = facilities, team, options
        self._started_s = time.perf_counter()
        self._members: list[roster.Member] = []
        self._snapshot: Snapshot | None = None

    def contraction(self, subscripts: str | Subscripts, values: Sequence[Any]) -> Job:
        facilities, options, free_bytes = self._facilities, self._options, self._free_bytes()
        order = prepare(
            subscripts, as_operands(values), options, lambda: self._seen().devices, free_bytes
        )
        expression, work, snapshot = order.expression, order.work, self._seen()
        finish, dtype = order.deliver, order.dtype  # a job must not hold the operands
        if expression.network.is_empty:
            job = Job(None, self._started_s, order.report)
            job._end("finished", finish(np.zeros(work.shape, dtype)))
            return job
        dense = [placement.Planned(each.shape, each.dtype) for each in order.arrays]
        *inputs, output = placement.describe(expression, dense, None, work.dtype)
        arrays = (*map(self._shared, inputs, order.arrays), replace(output, pinned=True))
        ledger, host_bytes = (
            facilities.ledger,
            placement.budget(free_bytes / 2, options.memory_limit),
        )
        snapshot = replace(
            snapshot, backlog_s=ledger.backlog_s(), slowdown=ledger.slowdown(time.monotonic())
        )
        schedule = choose_for_workers(work, arrays, snapshot, host_bytes)
        check_will_end(schedule.predicted_s)
        axes = {i: expression.axes[i] for i in expression.folded}
        supplies = Supplies(facilities.client, facilities.pool, order.arrays, axes)
        results = {schedule.graph.results[0]: (made := facilities.empty(work.shape, work.dtype))}
        job = Job(schedule, self._started_s, order.report)
        dispatcher = Dispatcher(facilities, schedule, self._members, supplies, results, options)
        dispatcher.start(job, lambda: finish(np.require(_own(made), dtype, "W")), lambda: None)
        return job

    def graph(self, wanted: Wanted, outs: Sequence[Any]) -> Job:
        facilities, free_bytes, is_one = self._facilities, self._free_bytes(), len(outs) == 1
        options = self._options = wanted.options
        snapshot = replace(
            self._seen(), host_bytes=placement.budget(free_bytes / 2, wanted.host_limit)
        )
        if "gpu" in wanted.kinds and "gpu" in snapshot.absent:
            raise DeviceError(snapshot.absent["gpu"])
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
            planned = plan_formula(wanted.formula(self._describe), snapshot, options)
            check_will_end(planned.schedule.predicted_s)
            operands = [*map(_by_reference, wanted.leaves), *planned.compiled.constants]
            supplies = Supplies(facilities.client, facilities.pool, operands, {})
            outputs.allocate(planned.compiled, facilities.empty, is_shared=True)
            job = Job(planned.schedule, self._started_s, wanted.reporter())
            arguments = planned.schedule, self._members, supplies, outputs.results, options
            Dispatcher(facilities, *arguments).start(job, deliver, outputs.abort)
        except BaseException:
            outputs.abort()
            raise
        return job

    def _seen(self) -> Snapshot:
        """Asked for once, and only after the request has proved sound."""
        if self._snapshot is None:
            self._members, absent = self._team(self._options.device)
            devices = (
                roster.within_limit(x.device, self._options.memory_limit) for x in self._members
            )
            self._snapshot = Snapshot(tuple(devices), absent=absent, scheduler_s=roster.SCHEDULER_S)
        return self._snapshot

    def _free_bytes(self) -> int:
        return this_machine().free_bytes(CPU) + self._facilities.pool.idle_bytes

    def _describe(self, value: Any) -> Operand:
        """As workers will find it."""
        if isinstance(stored := _by_reference(value), Stored):
            return on_host_operand(stored.shape, stored.strides, stored.dtype)
        return self._shared(dense_operand(value.shape, value.dtype), value)

    def _shared(self, operand: Operand, value: Any) -> Operand:
        """Shared blocks are page-locked once they are reused, and before that are slow anyway."""
        if not isinstance(value, ClusterResident) or value._owner is not self._facilities.client:
            is_large = math.prod(value.shape) * value.dtype.itemsize >= POOLED_BYTES
            return _pinned(operand) if is_large and not is_dask_array(value) else operand
        holders = {x.device.name for x in self._members if x.address in value._held}
        return replace(operand, homes=ON_HOST | holders, resident=True)


@functools.lru_cache(maxsize=4096)
def _pinned(operand: Operand) -> Operand:
    return replace(operand, pinned=True)


def _by_reference(value: Any) -> Any:
    return (isinstance(value, np.ndarray) and mapped(value)) or value


def _own(made: Array) -> Array:
    return host_copy(made) if made.nbytes < _UNCOPIED_BYTES and shared.reference_to(made) else made

"""`sum_tasks`: a workload's own tasks as one job, in this process or on a cluster."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsched.checks import check_callback
from hybridsched.cost.predict import multiply_add_rate
from hybridsched.errors import InputError
from hybridsched.model.dtypes import numeric_dtype
from hybridsched.model.reader import Reader
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Resident, as_operand, is_cupy, on_host
from hybridsched.runtime.jobs.threaded import run_schedule
from hybridsched.runtime.lazy.array import Lazy, Leaf, lazy
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.own_tasks.planning import Cut, Workload
from hybridsched.runtime.report import Report, graph_report
from hybridsched.runtime.request import Options, parse_options
from hybridsched.runtime.waiting import result_of
from hybridsched.scheduling.router import Snapshot
from hybridsched.storage import Stored
from hybridsched.storage.window import Window

if TYPE_CHECKING:
    from hybridsched.runtime.jobs.job import Reporter

Progress = Callable[[float], object] | None

_CUDA_START_S = 0.5
_without_cuda_s = 0.0
"""The work so far, at the cores' best rate. CUDA is started once that would have paid for it."""


def sum_tasks(
    cut: Cut,
    operands: Sequence[Any],
    *,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
    progress: Progress = None,
    report: Callable[[Report], object] | None = None,
) -> Any:
    """Run each task of `cut(count)` where it will finish first, and add up their terms.

    `cut` may be asked for several counts, and should give about that many tasks. Operands are
    arrays, memory maps or paths. `progress` gets the share that is done, and cancels the job if it
    raises. `report` gets the routes at the end.
    """
    started_s, options = time.perf_counter(), parse_options(None, "auto", device, memory_limit)
    check_callback(progress, "progress")
    check_callback(report, "report")
    if not isinstance(operands, Iterable):
        raise InputError(f"operands must be a list of arrays, not {type(operands).__name__}")
    arrays = [_operand(each, f"operand {i}") for i, each in enumerate(operands)]
    workload = Workload(cut, arrays)
    reporter = functools.partial(graph_report, len(arrays), workload.shape, workload.dtype)
    if cluster is None or cluster is False:
        schedule = workload.schedule(_snapshot(workload, options))
        target = schedule.graph.results[0]
        terms = np.empty(schedule.graph.shapes[target], workload.dtype)
        record = run_schedule(schedule, arrays, {target: terms}, progress)  # type: ignore[arg-type]
        done = functools.partial(
            reporter, record.schedule, record.task_s, time.perf_counter() - started_s
        )
    else:
        terms, done = _on_cluster(cluster, workload, arrays, options, reporter, progress)
    if report:
        report(done())
    with np.errstate(all="ignore"):
        return terms.sum(axis=0)


def _on_cluster(
    cluster: Any,
    workload: Workload,
    arrays: Sequence[Any],
    options: Options,
    reporter: "Reporter",
    progress: Progress,
) -> tuple[Any, Any]:
    from hybridsched.runtime.connection import Connection

    if not isinstance(cluster, Connection):
        raise InputError(
            "cluster must come from hs.Cluster, or from hs.connect with a scheduler's address, "
            f"not be {type(cluster).__name__}"
        )
    # Workers cannot open what only this process has open.
    sendable = [np.asarray(each) if isinstance(each, Reader) else each for each in arrays]
    job = cluster._submit_tasks(workload.schedule, sendable, options, reporter)
    terms = result_of(job, progress)
    if progress:
        progress(1.0)
    return terms, job.report


def _snapshot(workload: Workload, options: Options) -> Snapshot:
    global _without_cuda_s
    machine, absent = this_machine(), None
    if options.device == "auto" and not machine.has_looked_for_gpus:
        rate = multiply_add_rate(workload.dtype, machine.profile(CPU))
        _without_cuda_s += workload.multiply_adds / rate
        if _without_cuda_s < _CUDA_START_S:
            options = replace(options, device=CPU)
            absent = {"gpu": "the work is shorter than starting CUDA"}
    devices = tuple(placement.usable_devices(options))
    return Snapshot(devices, absent=absent or placement.allowed_devices(options.device)[1])


def _operand(value: Any, owner: str) -> Any:
    """An array on the host, a reference to a file, or a window on a library's array."""
    if isinstance(value, str | os.PathLike | Lazy):
        value = lazy(value)
        value = value._what.value if isinstance(value._what, Leaf) else value.compute()
    if isinstance(value, Stored):
        return value
    is_loaded = isinstance(value, np.ndarray | Resident) or is_cupy(value)
    if not is_loaded and all(hasattr(value, x) for x in ("chunks", "shape", "dtype")):
        dtype, shape = numeric_dtype(value.dtype, owner).newbyteorder("="), tuple(value.shape)
        source = functools.partial(contextlib.nullcontext, value)
        ranges, axes = tuple(map(range, shape)), tuple(range(len(shape)))
        return Window(owner, source, shape, dtype, ranges, axes)
    array = on_host(as_operand(value, owner))
    numeric_dtype(array.dtype, owner)
    return array

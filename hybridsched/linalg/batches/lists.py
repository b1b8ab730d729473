"""Matrices of different sizes: the small ones share launches, and large ones are routed."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.api import compute
from hybridsched.backends.host_memory import Array
from hybridsched.backends.small_solves import LARGEST
from hybridsched.cost.operation import HOST
from hybridsched.linalg.batches import jobs
from hybridsched.linalg.batches.jobs import INT32
from hybridsched.linalg.batches.systems import Systems
from hybridsched.linalg.batches.tables import answer_together, staged_bytes
from hybridsched.linalg.dense import answer
from hybridsched.linalg.lists import launch_budget, rounds, working_home
from hybridsched.linalg.matrices import first_true, split
from hybridsched.linalg.questions import Question
from hybridsched.linalg.settings import Settings
from hybridsched.model.network import Shape
from hybridsched.model.singular import SingularError
from hybridsched.runtime.arrays import Resident, delivered, on_host
from hybridsched.runtime.lazy.array import Lazy, lazy
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.report import Report, TaskRecord
from hybridsched.runtime.request import Options
from hybridsched.runtime.waiting import result_of


def answer_list(question: Question, operands: Sequence[Any], settings: Settings) -> tuple[Any, ...]:
    systems = Systems.checked(question, operands)
    if systems.is_lazy:
        if settings.cluster is None and not question.return_info:
            entries = ([*map(lazy, each)] for each in zip(*systems.operands))
            answers = [answer(question, each, settings, dtype=systems.dtype) for each in entries]
            return tuple(map(list, zip(*answers)))
        systems = Systems.checked(question, _computed(systems.operands, settings))
    way = _in_process if settings.cluster is None or not systems.count else _on_cluster
    results, statuses = way(question, systems, settings)
    if question.return_info:
        return (*results, delivered(systems.goal, statuses))
    if (first := first_true(statuses != 0)) is not None:
        raise SingularError(question.is_positive, int(statuses[first]), (first,))
    return tuple(results)


def _computed(operands: Sequence[Any], settings: Settings) -> list[list[Any]]:
    lazies = [x for each in operands for x in each if type(x) is Lazy]
    options = settings.options
    keywords: Any = {"device": options.device, "memory_limit": options.memory_limit}
    values = iter(compute(*lazies, cluster=settings.cluster, **keywords))
    return [[next(values) if type(x) is Lazy else x for x in each] for each in operands]


def _in_process(
    question: Question, systems: Systems, settings: Settings
) -> tuple[list[list[Any]], Array]:
    count, options, goal = systems.count, settings.options, systems.goal
    home, start_s = working_home(systems.homes, systems.dtype, options), perf_counter()
    needs = staged_bytes(question, systems, home)
    budget = launch_budget(home, int(needs.sum()), options)
    is_routed = (systems.orders > LARGEST) | (needs > budget)
    results: list[list[Any]] = [[None] * count for _ in range(1 + (question.kind == "lu_factor"))]
    statuses, reports = np.zeros(count, INT32), list[Report]()
    for positions in rounds(np.flatnonzero(~is_routed), needs, budget):
        launch_s = perf_counter()
        made, statuses[positions] = answer_together(question, systems, positions, home)
        if settings.report:
            seconds = perf_counter() - launch_s
            reports.append(_report(question, systems, positions, home, needs, seconds))
        if goal is None:
            made = [[Resident(home, x) for x in each] for each in made]
        if len(positions) == count:
            results = made
            break
        for result, values in zip(results, made):
            for i, value in zip(positions.tolist(), values):
                result[i] = value
    alone = Settings(options, None, reports.append if settings.report else None)
    for i in np.flatnonzero(is_routed).tolist():
        asked = question._replace(return_info=True)
        *made, status = answer(asked, systems.entry(i), alone, dtype=systems.dtype)
        statuses[i] = status.item()
        for result, value in zip(results, made):
            result[i] = value if isinstance(value, Resident) else delivered(goal, value)
    if settings.report:
        settings.report(_joined(systems, reports, perf_counter() - start_s))
    return results, statuses


def _report(
    question: Question, systems: Systems, positions: Array, home: str, needs: Array, seconds: float
) -> Report:
    device, dtype = CPU if home == HOST else home, systems.dtype
    n, columns = systems.orders[positions], systems.columns[positions]
    profile = this_machine().profile(device)
    compute_s = jobs.predicted_s(question, n, columns, 1, dtype, profile)
    lists = [(systems.a, n * n), *([(systems.b, n * columns)] if systems.b else [])]
    sizes_bytes = [int(sizes.sum()) * dtype.itemsize for _, sizes in lists]
    bytes_in = sum(nbytes for (x, _), nbytes in zip(lists, sizes_bytes) if home not in x.homes)
    bytes_out = sizes_bytes[-1] * (systems.goal not in (None, home))
    link = profile.link
    transfer_s = bytes_in / link.upload.rate + bytes_out / link.download.rate if link else 0.0
    times = compute_s + transfer_s, seconds, compute_s, transfer_s
    task = TaskRecord(f"listed {question.kind}", device, 1, *times, bytes_in, bytes_out, {})
    work, peak_bytes = jobs.multiply_adds(question, n, columns).sum(), needs[positions].sum()
    return Report(1, (), str(dtype), int(work), int(peak_bytes), *times[:2], (), (task,))


def _joined(systems: Systems, reports: Sequence[Report], seconds: float) -> Report:
    return Report(
        systems.count * len(systems.operands),
        (systems.count,),
        str(systems.dtype),
        sum(each.multiply_adds for each in reports),
        max((each.peak_bytes for each in reports), default=0),
        sum(each.predicted_s for each in reports),
        seconds,
        (),
        tuple(task for each in reports for task in each.tasks),
    )


def _on_cluster(
    question: Question, systems: Systems, settings: Settings
) -> tuple[list[list[Any]], Array]:
    """One job, whose matrices travel end to end."""
    options, cluster, report = settings
    packed = [_packed([*map(on_host, each)]) for each in systems.operands]
    work = float(jobs.multiply_adds(question, systems.orders, systems.columns).sum())
    job = cluster.call(
        _on_worker, question, packed, options,
        device=options.device, name=f"listed {question.kind}", multiply_adds=work,
    )  # fmt: skip
    made, statuses = result_of(job)
    if report:
        report(job.report())
    return [[delivered(systems.goal, x) for x in split(*each)] for each in made], statuses


def _on_worker(
    question: Question, packed: list[tuple[Array, list[Shape]]], options: Options
) -> tuple[list[tuple[Array, list[Shape]]], Array]:
    systems = Systems.checked(question, [split(*each) for each in packed])
    results, statuses = _in_process(question, systems, Settings(options, None, None))
    return [*map(_packed, results)], statuses


def _packed(arrays: Sequence[Array]) -> tuple[Array, list[Shape]]:
    return np.concatenate(arrays, axis=None), [each.shape for each in arrays]

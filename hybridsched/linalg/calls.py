"""Routes a procedure and runs it: in this process, on a cluster, or later as part of a graph."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.cost.procedure import Procedure
from hybridsched.cost.solvers import CALIBRATED_MULTIPLY_ADDS
from hybridsched.errors import InputError
from hybridsched.linalg.settings import Settings
from hybridsched.model.network import Expression, Network
from hybridsched.planning.formulas.site import Tileable
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Resident, delivered
from hybridsched.runtime.binding import Binding
from hybridsched.runtime.calls import layout_of, recent
from hybridsched.runtime.lazy.applying import applied
from hybridsched.runtime.lazy.array import Lazy
from hybridsched.runtime.lazy.local import GraphPlan
from hybridsched.runtime.report import graph_report
from hybridsched.runtime.request import Options
from hybridsched.runtime.solvers.records import know_solvers
from hybridsched.runtime.waiting import result_of

NO_LAZY_REPORT = "a lazy result has no report yet; take it from hs.plan or from a job"


def apply(work: Procedure, operands: Sequence[Any], settings: Settings) -> Any:
    """The result, or a tuple of several: lazy if any operand is, else resident, CuPy or NumPy."""
    is_here = settings.cluster is None and Lazy not in map(type, operands)
    results = is_here and as_one_task(work, operands, settings)
    results = results or as_graph(work, operands, settings)
    return results[0] if len(results) == 1 else tuple(results)


def as_one_task(work: Procedure, operands: Sequence[Any], settings: Settings) -> list[Any] | None:
    """In this process, on arrays that exist. None if tiles may do better."""
    options, _, report = settings
    operands, layout = layout_of(operands, None)
    key = work, layout, options.device, options.memory_limit, report is None
    if (binding := recent.get(key)) is None:
        if _needs_graph(work, operands, options):
            return None
        expression = _expression(work, operands)
        binding = Binding(work, expression, work.dtype, operands, None, options, bool(report))
        recent.remember(key, binding, 0)
    made = binding(operands, None)
    if report:
        first = work.results[0]
        report(graph_report(len(operands), first.shape, first.dtype, *binding.last_run()))
    if len(work.results) == 1 or not isinstance(made, Resident):
        return work.views(made)
    ((home, array),) = made._copies.items()
    return [Resident(home, each) for each in work.views(array)]


def as_graph(work: Procedure, operands: Sequence[Any], settings: Settings) -> list[Any]:
    options, cluster, report = settings
    lazies = applied(work, operands, options)
    if cluster is None and Lazy in map(type, operands):
        if report:
            raise InputError(NO_LAZY_REPORT)
        return lazies
    if cluster is None:
        values = (plan := GraphPlan(lazies, options, None))()
        if report:
            report(plan.report())
    else:
        values = on_cluster(settings, *lazies)
    home = placement.result_home(operands, None)
    return [delivered(home, np.asarray(x)) for x in (values if len(lazies) > 1 else [values])]


def on_cluster(settings: Settings, *arguments: Any, **keywords: Any) -> Any:
    """The result of one job, which ends if the caller is interrupted."""
    options, cluster, report = settings
    device, limit = options.device, options.memory_limit
    job = cluster.submit(*arguments, **keywords, device=device, memory_limit=limit)
    values = result_of(job)
    if report:
        report(job.report())
    return values


def _needs_graph(work: Procedure, operands: Sequence[Any], options: Options) -> bool:
    """Also sees to the calibration that the work's demand reads."""
    if (dtype := work.calibrated_dtype) is not None:
        for device in placement.usable_devices(options):
            know_solvers(device.name, dtype)
    if not isinstance(work, Tileable):
        return False
    if work.tile or (work.multiply_adds < CALIBRATED_MULTIPLY_ADDS and not options.memory_limit):
        return bool(work.tile)
    placed = placement.place(_expression(work, operands), operands, None, work.dtype, options, True)
    return work.gains_from_tiles(placed.snapshot.devices, placed.arrays)


def _expression(work: Procedure, operands: Sequence[Any]) -> Expression:
    return _unrelated(*[each.shape for each in operands], work.shape)


@functools.lru_cache(maxsize=1024)
def _unrelated(*shapes: tuple[int, ...]) -> Expression:
    """A label for each axis. An empty operand is the procedure's own affair, so none is 0."""
    terms, sizes = [], list[int]()
    for shape in shapes:
        terms.append(tuple(range(len(sizes), len(sizes) + len(shape))))
        sizes += shape if len(terms) == len(shapes) else [max(extent, 1) for extent in shape]
    network = Network(tuple(terms[:-1]), terms[-1], tuple(sizes))
    return Expression(network, tuple(range(len(sizes))), shapes[:-1], network.inputs)

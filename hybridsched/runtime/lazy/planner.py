"""From lazy arrays to the quickest of their graphs, for real or simulated devices."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hybridsched.cost.operation import Operand
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.planning.formulas.formula import Applied, Entry, Formula, Product
from hybridsched.planning.formulas.graphs import Compiled, compile_formula
from hybridsched.planning.formulas.grouping import Grain
from hybridsched.planning.formulas.site import NoTilesFit
from hybridsched.planning.formulas.sizing import Sizing
from hybridsched.planning.tree import Tree
from hybridsched.runtime.lazy.array import Lazy, Leaf, in_order
from hybridsched.runtime.path_cache import find_tree
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.report import Report, graph_report
from hybridsched.runtime.request import Options
from hybridsched.scheduling.router import Schedule, Snapshot
from hybridsched.scheduling.simulator import simulate

# Cutting must promise this share of the uncut time; a cluster accepts a loss for short tasks.
_CUT_SHARE, _CUT_SHARE_ON_CLUSTER = 0.95, 1.15
_MIXED_SHARE = 0.85  # of the time on one kind of device, since busy cores slow a GPU's copies
_CHAIN_S = 0.5  # a worker waits about 12 ms for each task that needs the one before
_ENTRY_BYTES = 1000
_REFUSING_S, _LARGEST_ADVICE_BYTES = 3.0, 2**40

_plans = Recent(64)


@dataclass(frozen=True)
class Planned:
    compiled: Compiled
    schedule: Schedule


class Wanted:
    """Some lazy arrays, and the options that they and the caller ask for together."""

    def __init__(self, roots: Sequence[Lazy], options: Options, host_limit: int | None) -> None:
        self.roots = roots
        self.nodes = in_order([root for root in roots if root.size])
        self.leaves = [x._what.value for x in self.nodes if isinstance(x._what, Leaf)]
        self.products = {x._what for x in self.nodes if isinstance(x._what, Product)}
        self.applied = {x._what for x in self.nodes if isinstance(x._what, Applied)}
        asking: list[Product | Applied] = [*self.products, *self.applied]
        self.kinds = {each.only for each in asking} if options.device == "auto" else set()
        """What the contractions themselves asked for, unless the caller has overruled them."""
        device = next(iter(self.kinds)) if len(self.kinds) == 1 else None
        limits = [each.memory_limit for each in asking if each.memory_limit]
        limit = options.memory_limit or min(limits, default=None)
        self.options = replace(options, device=device or options.device, memory_limit=limit)
        self.host_limit = host_limit or limit

    @property
    def result_bytes(self) -> int:
        return sum(root.nbytes for root in self.roots)

    @property
    def calibrated_dtypes(self) -> set[DType]:
        """Those whose factorisations and solves must have been measured before it is planned."""
        return {x for each in self.applied if (x := each.work.calibrated_dtype) is not None}

    def formula(self, describe: Callable[[Any], Operand]) -> Formula:
        position = {node._token: i for i, node in enumerate(self.nodes)}
        entries = [
            Entry(
                describe(node._what.value) if isinstance(node._what, Leaf) else node._what,
                node.shape,
                node.dtype,
                tuple([position[each._token] for each in node._inputs]),
            )
            for node in self.nodes
        ]
        return Formula(tuple(entries), tuple([position[x._token] for x in self.roots if x.size]))

    def reporter(self) -> Callable[[Schedule | None, Mapping[int, float], float | None], Report]:
        """It holds no array."""
        shape: Shape = self.roots[0].shape
        return functools.partial(graph_report, max(len(self.leaves), 1), shape, self.roots[0].dtype)


def plan_formula(formula: Formula, snapshot: Snapshot, options: Options) -> Planned:
    """Kept for formulas of the same form, whatever their values, unless the job has `paths`."""
    key = formula, snapshot.devices, snapshot.host_bytes, snapshot.scheduler_s, options.memory_limit
    planned: Planned | None = None if options.paths else _plans.get(key)
    if planned is None:
        try:
            planned = _with_best_team(_best_graph(formula, snapshot, options))
        except NoTilesFit as error:
            raise MemoryLimitError(str(error)) from None
        except MemoryLimitError as error:
            raise _with_least_budget(error, formula, snapshot, options) from None
        _plans.remember(key, planned, _ENTRY_BYTES * len(formula.entries))
    return planned


def _with_least_budget(
    error: MemoryLimitError, formula: Formula, snapshot: Snapshot, options: Options
) -> MemoryLimitError:
    """The budget shapes the graph, so only planning tells which one works."""

    def works(nbytes: int) -> bool:
        devices = (replace(x, memory_bytes=max(x.memory_bytes, nbytes)) for x in snapshot.devices)
        raised = replace(
            snapshot, devices=tuple(devices), host_bytes=max(snapshot.host_bytes, nbytes)
        )
        with contextlib.suppress(MemoryLimitError):
            return bool(_best_graph(formula, raised, options))
        return False

    low = given = min(snapshot.host_bytes, *(device.memory_bytes for device in snapshot.devices))
    high, deadline_s = 2 * given, time.monotonic() + _REFUSING_S
    while not works(high):
        if (high := 2 * (low := high)) > _LARGEST_ADVICE_BYTES:
            return error
    while high - low > 1 and time.monotonic() < deadline_s:
        middle = (low + high) // 2
        low, high = (low, middle) if works(middle) else (middle, high)
    names = ["memory_limit"] * ((options.memory_limit or high) < high)
    names += ["host_limit"] * (options.memory_limit != snapshot.host_bytes < high)
    if not names:
        return error
    return MemoryLimitError(
        f"the graph's smallest pieces do not fit in {given:,} bytes; "
        f"raise {' and '.join(names)} to at least {high}"
    )


def _best_graph(formula: Formula, snapshot: Snapshot, options: Options) -> Planned:
    def tree(product: Product, dtype: DType, runs: int) -> Tree:
        own, network = replace(options, optimize=product.optimize), product.expression.network
        return find_tree(network, dtype, own, lambda: snapshot.devices, False, runs)

    sizing = Sizing(formula, snapshot.devices, tree)
    cut_share = _CUT_SHARE_ON_CLUSTER if sizing.is_remote else _CUT_SHARE
    best, best_s = None, math.inf
    for compiled in _graphs(sizing, snapshot.scheduler_s):
        schedule = simulate(compiled.graph, snapshot)
        seconds = schedule.predicted_s / (cut_share if compiled.is_cut else 1)
        if best is None or seconds < best_s:
            best, best_s = Planned(compiled, schedule), seconds
    assert best is not None
    return best


def _graphs(sizing: Sizing, scheduler_s: float) -> Iterator[Compiled]:
    for may_cut in (True, False):
        yield (plain := compile_formula(sizing, Grain(sizing.even_grains(), may_cut)))
        if sizing.is_remote and max(sizing.depth) > 1:
            chained = compile_formula(sizing, Grain(sizing.even_grains(), may_cut, _CHAIN_S))
            if chained.has_chains:
                yield chained
        if not plain.is_cut:
            break
    for grains in sizing.single_waves(scheduler_s):
        yield compile_formula(sizing, Grain(grains, may_cut=False))


def _with_best_team(planned: Planned) -> Planned:
    """Both kinds of device are used only where that is clearly quicker than either."""
    schedule, snapshot = planned.schedule, planned.schedule.snapshot
    busy_s = {"cpu": 0.0, "gpu": 0.0}
    for route in schedule.routes:
        busy_s[route.device.kind] += route.predicted_s
    best, best_s = schedule, schedule.predicted_s / _MIXED_SHARE
    for kind in busy_s if all(busy_s.values()) else ():
        why = "left idle: the job ends no sooner with it"
        idle = {device.name: why for device in snapshot.devices if device.kind != kind}
        with contextlib.suppress(DeviceError, MemoryLimitError):
            if (
                alone := simulate(schedule.graph, replace(snapshot, idle=idle))
            ).predicted_s < best_s:
                best, best_s = alone, alone.predicted_s
    return replace(planned, schedule=best)

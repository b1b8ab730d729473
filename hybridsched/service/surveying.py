"""Checks a submission, and projects its time and memory without planning it."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import NOMINAL_CPU, Device, Profile
from hybridsched.errors import LimitError, MemoryLimitError
from hybridsched.model.dtypes import DType, compute_dtype, gpu_supports, result_dtype
from hybridsched.model.network import Network, build_expression, volume
from hybridsched.model.subscripts import split_arguments
from hybridsched.model.units import MIB, format_bytes, format_seconds
from hybridsched.planning.formulas.formula import Product
from hybridsched.planning.graphs import MOST_TASKS
from hybridsched.planning.paths import EXHAUSTIVE_OPERANDS
from hybridsched.runtime.arrays import as_operands
from hybridsched.runtime.conversion import has_blocks
from hybridsched.runtime.lazy.planner import Wanted
from hybridsched.runtime.lazy.products import roots_of
from hybridsched.runtime.orders import prepare
from hybridsched.runtime.path_cache import find_tree
from hybridsched.runtime.request import Options
from hybridsched.scheduling.admission import LONG_SHARE
from hybridsched.service.requests import Survey

LIGHT_TENSORS = 128
FILED_BYTES = 16 * MIB
"""A larger dense result is written straight to its file."""
_NOMINAL = (Device("cpu", NOMINAL_CPU, 2**62),)
_VAST = 10**30
_LEAST_WORK_BYTES = 64 * MIB
_ARRAYS_AT_ONCE = 8  # operands, their permuted copies and a result, in half of the memory


def survey(arguments: Sequence[Any], options: Options, planning_s: float) -> Survey:
    """Raises for all that can be refused without the workers."""
    if roots := roots_of(arguments, options):
        return _of_graph(Wanted(roots, options, None), planning_s)
    subscripts, values = split_arguments(arguments)
    operands = as_operands(values)
    if has_blocks(operands):
        _check_searches([options], planning_s)
        return _of_blocks(subscripts, operands, options)
    network = build_expression(subscripts, [each.shape for each in operands]).network
    dtype = result_dtype([each.dtype for each in operands], options.dtype, None)
    if (result_bytes := math.prod(network.shape) * dtype.itemsize) > FILED_BYTES:
        return _of_graph(Wanted(roots_of(arguments, options, True), options, None), planning_s)
    _check_searches([options], planning_s)
    multiply_adds, traffic_bytes, largest_bytes = _costs(network, dtype, options)
    return Survey(
        result_bytes=[result_bytes],
        operand_bytes=sum(each.nbytes for each in operands),
        largest_bytes=largest_bytes,
        between_bytes=0,
        multiply_adds=multiply_adds,
        traffic_bytes=traffic_bytes,
        dtype=str(compute_dtype(dtype)),
        needs=_needs([options.device], [dtype]),
        is_graph=False,
        is_light=len(operands) <= LIGHT_TENSORS and _is_bounded(options, len(operands)),
    )


def rough_s(found: Survey, profiles: Iterable[Profile]) -> float:
    """On the quickest of these devices."""
    dtype = np.dtype(found.dtype)
    return min(
        found.multiply_adds / multiply_add_rate(dtype, each)
        + found.traffic_bytes / each.memory_bytes_per_s
        for each in profiles
    )


def held_bytes(found: Survey) -> int:
    """Operands as they were read and as they are shared, and results that are not in files."""
    results = (x for x in found.result_bytes if not found.is_graph or x <= FILED_BYTES)
    return 2 * found.operand_bytes + 2 * sum(results)


def work_bytes(found: Survey, is_brief: bool, budget_bytes: int, limit: int | None) -> int:
    """What the job's plan may use of host memory. Two fit side by side, unless one holds much."""
    allowed, held = int(LONG_SHARE * budget_bytes), held_bytes(found)
    if held >= allowed:
        raise MemoryLimitError(
            f"the job holds {format_bytes(held)} in memory, but the service has "
            f"{format_bytes(allowed)} for jobs"
        )
    partial_sums = 2 * (8 if is_brief else MOST_TASKS) * max(found.result_bytes)
    wanted = _ARRAYS_AT_ONCE * found.largest_bytes + 2 * found.between_bytes + partial_sums
    wanted = 1 << (max(wanted, _LEAST_WORK_BYTES) - 1).bit_length()  # like jobs share routines
    return min(wanted, max(allowed // 2 - held, allowed // 4), allowed - held, limit or wanted)


def is_open_search(options: Options) -> bool:
    """Whether the search for a path may take longer than the work."""
    return options.optimize == "optimal" or options.search_s is not None


def _of_graph(wanted: Wanted, planning_s: float) -> Survey:
    runs = Counter((x._what, x.dtype) for x in wanted.nodes if isinstance(x._what, Product))
    own = {x: Options(optimize=x.optimize) for x in wanted.products}
    _check_searches(own.values(), planning_s)
    made = [each.nbytes for each in wanted.nodes if each._inputs]
    multiply_adds, traffic_bytes = 0.0, float(min(2 * sum(made) + wanted.result_bytes, _VAST))
    largest_bytes = max(each.nbytes for each in (*wanted.nodes, *wanted.roots))
    for (product, dtype), count in runs.items():
        costs = _costs(product.expression.network, dtype, own[product])
        multiply_adds += count * costs[0]
        traffic_bytes += count * costs[1]
        largest_bytes = max(largest_bytes, costs[2])
    is_bounded = all(_is_bounded(own[x], len(x.expression.shapes)) for x in own)
    return Survey(
        result_bytes=[root.nbytes for root in wanted.roots],
        operand_bytes=sum(x.nbytes for x in wanted.leaves if isinstance(x, np.ndarray)),
        largest_bytes=min(largest_bytes, _VAST),
        between_bytes=min(sum(made), _VAST),
        multiply_adds=multiply_adds,
        traffic_bytes=traffic_bytes,
        dtype=str(compute_dtype(wanted.roots[0].dtype)),
        needs=_needs(
            [wanted.options.device, *wanted.kinds & {"gpu"}],
            [x.dtype for x in wanted.nodes if x._inputs],
        ),
        is_graph=True,
        is_light=is_bounded and sum(len(x._inputs) for x in wanted.nodes) <= LIGHT_TENSORS,
    )


def _of_blocks(subscripts: Any, operands: Sequence[Any], options: Options) -> Survey:
    order = prepare(subscripts, operands, _quick(options, len(operands)), lambda: _NOMINAL, _VAST)
    work, operand_bytes = order.work, sum(each.nbytes for each in order.arrays)
    result_bytes = math.prod(work.shape) * work.dtype.itemsize
    between_bytes = int(work.sizing.arena) * work.dtype.itemsize  # type: ignore[attr-defined]
    return Survey(
        result_bytes=[result_bytes],
        operand_bytes=operand_bytes,
        largest_bytes=max(result_bytes, operand_bytes),
        between_bytes=between_bytes,
        multiply_adds=work.multiply_adds,
        traffic_bytes=operand_bytes + result_bytes + between_bytes,
        dtype=str(work.dtype),
        needs=_needs([options.device], [work.dtype]),
        is_graph=False,
        is_light=False,
    )


def _costs(network: Network, dtype: DType, options: Options) -> tuple[float, float, int]:
    """Multiply-adds, traffic, and the bytes of the largest tensor."""
    dtype, quick = compute_dtype(dtype), _quick(options, len(network.inputs))
    tree = find_tree(network, dtype, quick, lambda: _NOMINAL, reused=False)
    sizes = [min(volume(term, network.sizes) * dtype.itemsize, _VAST) for term in tree.terms]
    return min(tree.multiply_adds(network.sizes), _VAST), 4.0 * sum(sizes), max(sizes)


def _quick(options: Options, operands: int) -> Options:
    """No search. A request that a search would refuse stays as it is."""
    if operands > EXHAUSTIVE_OPERANDS and (
        options.searches or (options.optimize == "optimal" and operands <= 16)
    ):
        return replace(options, optimize="greedy")
    return options


def _is_bounded(options: Options, operands: int) -> bool:
    return operands <= EXHAUSTIVE_OPERANDS or not is_open_search(options)


def _check_searches(options: Iterable[Options], planning_s: float) -> None:
    if (stated_s := sum(each.search_s or 0.0 for each in options)) > planning_s:
        raise LimitError(
            f"the search for a path would take {format_seconds(stated_s)}, but planning may take "
            f"{format_seconds(planning_s)} (max-planning)"
        )


def _needs(devices: Collection[str | None], dtypes: Iterable[DType]) -> list[str]:
    if "auto" in devices and not all(gpu_supports(compute_dtype(each)) for each in dtypes):
        devices = [*devices, "cpu"]
    return [kind for kind in ("cpu", "gpu") if kind in devices]

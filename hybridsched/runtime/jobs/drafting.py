"""Makes the schedule of a job for some workers. It needs no cluster."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.backends.host_memory import POOLED_BYTES
from hybridsched.cost.operation import Operand
from hybridsched.errors import DeviceError
from hybridsched.model.subscripts import split_arguments
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import as_operands
from hybridsched.runtime.jobs.recipe import Recipe
from hybridsched.runtime.lazy.array import is_dask_array
from hybridsched.runtime.lazy.local import dense_operand, on_host_operand
from hybridsched.runtime.lazy.planner import Planned, Wanted, plan_formula
from hybridsched.runtime.lazy.products import roots_of
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.orders import Order, prepare
from hybridsched.runtime.request import Options, check_will_end
from hybridsched.runtime.schedules import choose_for_workers
from hybridsched.scheduling.router import Schedule, Snapshot
from hybridsched.storage import Stored, mapped

Sharing = Callable[[Operand, Any], Operand]
"""How workers will find a value in memory, which lies as the operand says."""


def as_shared(operand: Operand, value: Any) -> Operand:
    """Shared blocks are page-locked once they are reused, and before that are slow anyway."""
    is_large = math.prod(value.shape) * value.dtype.itemsize >= POOLED_BYTES
    return _pinned(operand) if is_large and not is_dask_array(value) else operand


def draft_contraction(
    order: Order, snapshot: Snapshot, host_bytes: int, shared: Sharing = as_shared
) -> Schedule:
    dense = [placement.Planned(each.shape, each.dtype) for each in order.arrays]
    *inputs, output = placement.describe(order.expression, dense, None, order.work.dtype)
    arrays = (*map(shared, inputs, order.arrays), replace(output, pinned=True))
    schedule = choose_for_workers(order.work, arrays, snapshot, host_bytes)
    check_will_end(schedule.predicted_s)
    return schedule


def draft_graph(wanted: Wanted, snapshot: Snapshot, shared: Sharing = as_shared) -> Planned:
    def describe(value: Any) -> Operand:
        if isinstance(stored := by_reference(value), Stored):
            return on_host_operand(stored.shape, stored.strides, stored.dtype)
        return shared(dense_operand(value.shape, value.dtype), value)

    if "gpu" in wanted.kinds and "gpu" in snapshot.absent:
        raise DeviceError(snapshot.absent["gpu"])
    planned = plan_formula(wanted.formula(describe), snapshot, wanted.options)
    check_will_end(planned.schedule.predicted_s)
    return planned


def rehearse(arguments: Sequence[Any], options: Options, is_graph: bool, recipe: Recipe) -> None:
    """Plan as a submission will. That then finds its paths in the recipe, and searches for none."""
    options = replace(options, paths=recipe.paths)
    if roots := roots_of(arguments, options, is_graph):
        if (wanted := Wanted(roots, options, None)).nodes:
            draft_graph(wanted, recipe.snapshot)
        return
    subscripts, values = split_arguments(arguments)
    room_bytes = this_machine().total_bytes
    order = prepare(subscripts, as_operands(values), options, lambda: recipe.devices, room_bytes)
    if not order.expression.network.is_empty:
        draft_contraction(order, recipe.snapshot, recipe.host_bytes)


def by_reference(value: Any) -> Any:
    return (isinstance(value, np.ndarray) and mapped(value)) or value


@functools.lru_cache(maxsize=4096)
def _pinned(operand: Operand) -> Operand:
    return replace(operand, pinned=True)

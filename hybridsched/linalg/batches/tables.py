"""Answers some entries of lists in one launch, over a table of their addresses."""

from typing import Any

import numpy as np

from hybridsched.backends import small_solves as fields
from hybridsched.backends.host_memory import Array
from hybridsched.backends.small_solves import FACTORISES, LU, SOLVES, Job
from hybridsched.cost.operation import HOST
from hybridsched.linalg.batches import jobs
from hybridsched.linalg.batches.jobs import INT32
from hybridsched.linalg.batches.systems import Systems
from hybridsched.linalg.launches import brought, locate
from hybridsched.linalg.matrices import split
from hybridsched.linalg.questions import Question
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.runtime.arrays import check_host_room, on_host
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.moving import address, copy, empty

_ENTRY_BYTES = 8 * fields.FIELDS + 4
_SHAPES = [[(n,) * axes for n in range(fields.LARGEST + 1)] for axes in (2, 1)]
"""Of a factor and of its pivots, by order. New tuples would keep the garbage collector busy."""


def staged_bytes(question: Question, systems: Systems, home: str) -> Array:
    """The most that each entry needs in `home`, with its results if they cannot stay there."""
    n, dtype = systems.orders, systems.dtype
    factorises = bool(jobs.flags_of(question) & FACTORISES)
    squares, sides = int(systems.a.layouts_in(home, dtype) is None), 0
    leaves = systems.goal not in (None, home)
    if systems.b:
        squares += factorises and home != HOST
        sides = (systems.b.layouts_in(home, dtype) is None) + leaves
    else:
        squares += leaves
    return n * (n * squares + systems.columns * sides) * dtype.itemsize + 4 * n + _ENTRY_BYTES


def answer_together(
    question: Question, systems: Systems, positions: Array, home: str
) -> tuple[list[list[Any]], Array]:
    """The lists of results, in `home` if they are to be resident, and the statuses on the host."""
    flags, dtype, count = jobs.flags_of(question), systems.dtype, len(positions)
    goal, table = systems.goal or home, np.zeros((fields.FIELDS, count), np.int64)
    n, columns = systems.orders[positions], systems.columns[positions]
    table[fields.ORDER], table[fields.COLUMNS] = n, columns

    def room(field: int, sizes: Array, dtype: DType, is_result: bool) -> tuple[Any, Array]:
        starts = np.cumsum(sizes) - sizes
        flat = _flat(home, int(starts[-1] + sizes[-1]), dtype, is_result)
        table[field] = address(flat) + starts * dtype.itemsize
        return flat, starts

    # The first room also waits for the caller's work on a GPU.
    result, widths = (fields.SOLUTION, columns) if flags & SOLVES else (fields.FACTOR, n)
    rooms = [room(result, n * widths, dtype, True)]
    held = [locate(systems.a, positions, home, dtype, table[fields.A : fields.A + 3])]
    if systems.b:
        held.append(locate(systems.b, positions, home, dtype, table[fields.B : fields.B + 3]))
    if question.kind == "lu_factor":
        rooms.append(room(fields.PIVOTS, n, INT32, True))
    elif systems.pivots is not None:
        held.append(pivots := room(fields.PIVOTS, n, INT32, False))
        is_taken = np.zeros(systems.count, bool)
        is_taken[positions] = True
        copy(pivots[0], systems.pivots[np.repeat(is_taken, systems.orders)])
    elif flags & FACTORISES and flags & SOLVES and home != HOST:
        held.append(room(fields.FACTOR, n * n, dtype, False))
        held.append(room(fields.PIVOTS, n * bool(flags & LU), INT32, False))
    statuses = empty(home, (count,), INT32)
    table[fields.STATUS] = address(statuses) + 4 * np.arange(count)

    results: list[list[Any]] = []

    def make_views() -> None:
        shapes: list[list[Shape]]
        if systems.b:
            shapes = [[systems.operands[-1][i].shape for i in positions.tolist()]]
        else:
            shapes = [[*map(each.__getitem__, n.tolist())] for each in _SHAPES[: len(rooms)]]
        for (flat, starts), each in zip(rooms, shapes):
            results.append(split(brought(flat, flat.dtype, goal), each, starts))

    # The largest start first, so that they do not end alone.
    table = table.take(np.argsort(-n.astype(np.int16), kind="stable"), 1)
    zeros = [0] * fields.FIELDS
    job = Job(flags, dtype, count, max(int(n.max()), 1), int(columns.max()), table, zeros, zeros)
    any_failed = jobs.launch(job, home, make_views if goal == home else None)
    if goal != home:
        make_views()
    return results, on_host(statuses) if any_failed else np.zeros(count, INT32)


def _flat(home: str, size: int, dtype: DType, is_result: bool) -> Any:
    if home == HOST:
        check_host_room(size * dtype.itemsize, "the result")
    elif is_result:
        return this_machine().gpu(home).empty_for_caller((size,), dtype)
    return empty(home, (size,), dtype)

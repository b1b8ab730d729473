"""The shortest way to the kernels, for contiguous stacks that lie on a GPU in the working dtype.

The cores could not win those back across the link, and Python would take as long as 100 MB do.
"""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hybridsched.backends import small_solves as fields
from hybridsched.backends.small_solves import FACTORISES, LARGEST, LU, SOLVES, Job
from hybridsched.cost.operation import HOST
from hybridsched.linalg.batches import jobs
from hybridsched.linalg.batches.jobs import INT32
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, dense_strides
from hybridsched.model.units import GIB
from hybridsched.runtime.arrays import Resident, is_cupy
from hybridsched.runtime.machine import this_machine

if TYPE_CHECKING:
    from hybridsched.backends.gpu.small_solves import Express, Room
    from hybridsched.linalg.batches.stacks import Stack

_MOST_SCRATCH_BYTES = GIB


def hurry(work: "Stack", operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """None if anything is out of the ordinary, such as a bad pivot that must be named."""
    first, home = operands[0], None
    if type(first) is Resident:
        home = first.devices[0]
        operands = [x._copies.get(home) if type(x) is Resident else None for x in operands]
    if home == HOST or not all(map(is_cupy, operands)):
        return None
    layouts = [(x.dtype, x.strides, x.data.device_id) for x in operands]
    express = _express(work, home is None, *layouts)
    if express is None or (made := express(operands)) is None:
        return None
    return tuple(made if home is None else [Resident(home, each) for each in made])


@functools.lru_cache(maxsize=256)
def _express(
    work: "Stack", is_for_caller: bool, *layouts: tuple[DType, Shape, int]
) -> "Express | None":
    from hybridsched.backends.gpu.small_solves import Express

    question, n, dtype, count = work.question, work.n, work.working, math.prod(work.batch)
    flags, size, index = jobs.flags_of(question), dtype.itemsize, layouts[0][2]
    for shape, core, layout in zip(work.shapes, work.cores, layouts):
        strides = tuple([stride * size for stride in dense_strides(shape)])
        if shape != work.batch + core or layout != (dtype, strides, index) or 0 in shape:
            return None
    if n > LARGEST:
        return None
    scratch: list[Room]
    if flags & SOLVES:
        results, scratch = [fields.SOLUTION], [(fields.FACTOR, (count, n, n), dtype)]
        scratch += [(fields.PIVOTS, (count, n), INT32)] * bool(flags & LU)
        scratch *= bool(flags & FACTORISES)
    else:
        results, scratch = [fields.FACTOR, *[fields.PIVOTS] * bool(flags & LU)], []
    if scratch and count * n * n * size > _MOST_SCRATCH_BYTES:
        return None
    firsts, steps, columns = [0] * fields.FIELDS, [0] * fields.FIELDS, work.columns
    firsts[fields.ORDER], firsts[fields.COLUMNS] = n, columns
    firsts[fields.A_DOWN], firsts[fields.B_DOWN] = n * size, columns * size
    firsts[fields.A_ACROSS] = firsts[fields.B_ACROSS] = size
    steps[fields.A] = steps[fields.FACTOR] = n * n * size
    steps[fields.B] = steps[fields.SOLUTION] = n * columns * size
    steps[fields.PIVOTS], steps[fields.STATUS] = 4 * n, 4 * question.return_info
    rooms = [(field, *each) for field, each in zip([*results, fields.STATUS], work.results)]
    job = Job(flags, dtype, count, n, columns, None, firsts, steps)
    return Express(this_machine().gpu(f"gpu{index}").card, job, rooms, scratch, is_for_caller)

"""How a generated GPU kernel divides its problem among blocks, warps and threads."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hybridsched.model.network import Shape
from hybridsched.model.problems import Axes, Problem

VARIANT_SETTING = "HYBRIDSCHED_GPU_KERNELS"
"""Forces the kernels of an older card."""
WARP = 32
MMA_ROWS, MMA_COLUMNS, MMA_DEPTH = 16, 8, 4
VECTOR_BYTES = 16
MOST_GROWTH = 1.26
"""Of a box in shared memory, by its padding."""


@dataclass(frozen=True)
class Chip:
    """What a kernel may count on."""

    multiprocessors: int
    shared_bytes: int
    """The most for one block; a multiprocessor has about as much."""
    tensor_cores: int
    """90 or 80 for the instructions of that architecture; 0 for the portable variant."""
    scratch_bytes: int
    """For the parts of a split sum."""


class Share(NamedTuple):
    """How a block's warps share one product's tile."""

    swapped: bool
    """Whether the second operand has the rows."""
    warp_rows: int


@dataclass(frozen=True)
class Tiled:
    """Products of any size: a block sums boxes of the output, step by step."""

    box: Shape
    """For each axis, its extent in a tile or, if it is summed, in a step."""
    shares: tuple[Share, ...]
    """One for each summand."""
    warps: int
    stages: int
    """The steps that shared memory holds, so that later ones load while one is multiplied."""
    staged: bool
    """Whether a tile leaves through shared memory, in the output's order."""
    splits: int
    blocks: int
    """With fewer than there are tiles, each loads its next tile while it stores the last."""
    resident: int
    """The blocks on a multiprocessor that its registers must suffice for."""

    def __str__(self) -> str:
        return f"tiles {_shown(self.box)}" + f" in {self.splits} parts" * (self.splits > 1)


@dataclass(frozen=True)
class Fused:
    """Trees of small steps: a block takes a box of the batch's entries through all of them."""

    box: Shape
    warps: int
    rows: int
    columns: int
    """A thread's share of each step's result is at most `rows` by `columns`."""

    def __str__(self) -> str:
        return f"fused {_shown(self.box)}"


Tiling = Tiled | Fused


class Product(NamedTuple):
    """One summand seen as a product of matrices. Axes are innermost first."""

    a: int
    b: int
    factors: tuple[int, ...]
    rows: Axes
    columns: Axes
    depth: Axes


def products(problem: Problem, swapped: Sequence[bool]) -> list[Product]:
    """Rows and columns are in their operand's order, and the depth in the larger one's."""
    made, output = [], problem.axes_of(-1)
    for (a, b, *factors), swaps in zip(problem.summands or problem.steps, swapped):
        a, b = (b, a) if swaps else (a, b)
        left, right = problem.axes_of(a)[::-1], problem.axes_of(b)[::-1]
        rows, columns = (
            tuple(x for x in mine if x not in other)
            for mine, other in ((left, right), (right, left))
        )
        depth = tuple(x for x in max(left, right, key=problem.volume) if x not in output)
        made.append(Product(a, b, tuple(factors), rows, columns, depth))
    return made


class Sheet(NamedTuple):
    """One step of one operand in shared memory, in elements."""

    row_stride: int
    depth_stride: int
    size: int


def sheet(rows: int, depth: int, is_depth_fast: bool, itemsize: int) -> Sheet:
    """Padded so that a warp reads its fragments from all banks at once."""
    if is_depth_fast:
        pitch = depth + (4 - depth) % 8
        return Sheet(pitch, 1, rows * pitch)
    sector = 32 // itemsize
    pitch = rows + (sector - rows) % (2 * sector)
    return Sheet(1, pitch, depth * pitch)


def fastest_axis(problem: Problem, array: int, box: Shape) -> int | None:
    return next((x for x in reversed(problem.axes_of(array)) if box[x] > 1), None)


def box_volume(box: Shape, axes: Iterable[int]) -> int:
    return math.prod([box[x] for x in axes])


def count_boxes(problem: Problem, box: Shape, axes: Iterable[int]) -> int:
    return math.prod([-(-problem.axes[x].extent // box[x]) for x in axes])


def tile_order(problem: Problem, box: Shape) -> Axes:
    """The output's axes, the one that changes from block to block first.

    Blocks that run together share what they read of the largest array, and complete each other's
    cache lines in it and in the output. Where the output is the largest, the side with fewer
    tiles goes first.
    """
    arrays = [problem.axes_of(i) for i in (-1, *range(problem.operands))]
    largest, output = max(arrays, key=problem.volume), arrays[0]
    if largest is output and problem.operands == 2:
        sides = [[x for x in reversed(output) if x in each] for each in arrays[1:]]
        order = min(sides, key=lambda axes: count_boxes(problem, box, axes))
    else:
        order = [x for x in reversed(output) if x not in largest]
        order += [x for x in reversed(output) if box[x] < problem.axes[x].extent][:1]
    rest = (x for x in (*reversed(largest), *reversed(output)) if x in output)
    return tuple(dict.fromkeys((*order, *rest)))


def tiles_per_turn(problem: Problem, box: Shape, array: int) -> int:
    """Tiles that are a multiple of this apart read the same part of an operand."""
    order, axes = tile_order(problem, box), problem.axes_of(array)
    moving = [i for i, x in enumerate(order) if x in axes and box[x] < problem.axes[x].extent]
    return count_boxes(problem, box, order[: max(moving, default=-1) + 1])


def _shown(box: Shape) -> str:
    return "x".join(str(n) for n in box if n > 1) or "1"

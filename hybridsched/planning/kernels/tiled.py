"""Enumerates tiled kernels for a problem, each with its predicted time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from hybridsched.cost.tilings import Rates, Work, access, box_s, tiled_s
from hybridsched.model.network import Shape
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import (
    MMA_COLUMNS,
    MMA_DEPTH,
    MMA_ROWS,
    MOST_GROWTH,
    VECTOR_BYTES,
    Chip,
    Product,
    Share,
    Tiled,
    box_volume,
    count_boxes,
    fastest_axis,
    products,
    sheet,
    tiles_per_turn,
)
from hybridsched.planning.kernels.boxes import as_box, shared_boxes, side_boxes
from hybridsched.planning.kernels.occupancy import resident_blocks
from hybridsched.planning.kernels.pacing import paced

_SIDES = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 256)
_DEPTHS = (8, 16, 24, 32)
_LONGEST_ONE_STEP = 96
_WARPS = (1, 2, 3, 4, 6, 8, 12, 16)
_OTHER_REGISTERS = 44  # of a thread, beside its sums and fragments
_MOST_STAGES = 4
_LEAST_SPLIT_STEPS = 4
_BOXES = 60


class _Layout(NamedTuple):
    share: Share
    pieces: tuple[int, int]
    cost: float


def candidates(
    problem: Problem, chip: Chip, rates: Rates, count: int = _BOXES
) -> Iterator[tuple[float, Tiled]]:
    """On the `count` most promising boxes."""
    if len(problem.steps) > 1:
        return
    summands = products(problem, [False] * max(len(problem.summands), 1))
    boxes = paced(_boxes(problem, summands))
    ranked = sorted((box_s(problem, summands, box, chip, rates), box) for box in boxes)
    for number, (_, box) in enumerate(ranked):
        found = [
            each
            for warps in paced(_WARPS)
            for layouts, staged in _layouts(problem, summands, box, warps)
            for each in _schedules(problem, box, warps, layouts, staged, chip, rates)
        ]
        yield from found
        count += not found  # a small card may have no room for any of the first
        if number >= count:
            return


def _boxes(problem: Problem, summands: Sequence[Product]) -> set[Shape]:
    most = 2**14 if problem.dtype.kind == "f" else 2**13
    depths = []
    for each in summands:
        whole = problem.volume(each.depth)
        targets = (*_DEPTHS, whole) if whole <= _LONGEST_ONE_STEP else _DEPTHS
        depths.append(side_boxes(problem, each.depth, each[:2], targets, MMA_DEPTH))
    if len(summands) > 1:
        columns = [
            [each[min(i, len(each) - 1)] for each in depths] for i in range(max(map(len, depths)))
        ]
        tiles = shared_boxes(problem, summands, most // 2)
        return {as_box(problem, [x, *y]) for x in tiles for y in columns}
    ((a, b, _, rows, columns_, _),) = summands
    sides = [
        side_boxes(problem, x, (i, -1), _SIDES, MMA_COLUMNS) for i, x in ((a, rows), (b, columns_))
    ]
    return {
        as_box(problem, (x, y, z))
        for x, y in itertools.product(*sides)
        if math.prod([*x.values(), *y.values()]) <= 1.05 * most
        for z in depths[0]
    }


def _layouts(
    problem: Problem, summands: Sequence[Product], box: Shape, warps: int
) -> Iterator[tuple[list[_Layout], bool]]:
    """The summands' shares with a staged tile, and with direct stores if those coalesce."""
    most = 20 if problem.dtype.kind == "f" else 8
    options = [
        _shares(box_volume(box, x.rows), box_volume(box, x.columns), warps, most) for x in summands
    ]
    if not all(options):
        return
    best = [each[0] for each in options]
    if max(math.prod(each.pieces) for each in best) < 3 and warps > 1:
        return
    yield best, True
    if len(summands) == 1 and _suits_direct_stores(problem, summands[0], box):
        fastest = fastest_axis(problem, -1, box)
        has_pairs = access(problem, -1, box).width_bytes > problem.dtype.itemsize
        for layout in options[0]:
            rows = summands[0].columns if layout.share.swapped else summands[0].rows
            if fastest in rows or has_pairs or problem.dtype.itemsize == 16:
                yield [layout], False
                return


@cache
def _shares(rows: int, columns: int, warps: int, most_pieces: int) -> list[_Layout]:
    """The quickest first: little padding, and few reads for each product."""
    layouts = []
    for swapped, warp_rows in itertools.product((False, True), range(1, warps + 1)):
        tall, wide = (columns, rows) if swapped else (rows, columns)
        m, n = -(-tall // (MMA_ROWS * warp_rows)), -(-wide // (MMA_COLUMNS * (warps // warp_rows)))
        if warps % warp_rows == 0 and m * n <= most_pieces:
            layouts.append(_Layout(Share(swapped, warp_rows), (m, n), m * n + (2 * m + n) / 4))
    return sorted(layouts, key=lambda each: each.cost)


def _suits_direct_stores(problem: Problem, product: Product, box: Shape) -> bool:
    """Rows and columns then lie in the output's order, which must not scatter the loads."""
    output = [x for x in reversed(problem.axes_of(-1)) if box[x] > 1]
    for array, side in ((product.a, product.rows), (product.b, product.columns)):
        fastest = fastest_axis(problem, array, box)
        if fastest in side and fastest != next(x for x in output if x in side):
            return False
    return True


def _schedules(
    problem: Problem,
    box: Shape,
    warps: int,
    layouts: Sequence[_Layout],
    staged: bool,
    chip: Chip,
    rates: Rates,
) -> Iterator[tuple[float, Tiled]]:
    """Each number of stages, with a block for each tile and with as many as the card holds."""
    shares = tuple(each.share for each in layouts)
    summands = products(problem, [each.swapped for each in shares])
    works, sheets = zip(*(_work(problem, box, warps, *each) for each in zip(summands, layouts)))
    tiles, output = count_boxes(problem, box, problem.axes_of(-1)), access(problem, -1, box)
    tile_bytes = (int(MOST_GROWTH * output.box_bytes) + VECTOR_BYTES) * staged
    if not staged:
        output = output._replace(run_bytes=min(output.run_bytes, 8 * problem.dtype.itemsize))
    values = max(8 * m * n + 4 * n + 16 for m, n in (each.pieces for each in works))
    registers = values * (2 if problem.dtype.kind == "c" else 1) + _OTHER_REGISTERS
    steps, is_single = max(each.steps for each in works), len(works) == 1
    for persists in (False, True)[: 1 + is_single]:
        turn, stays = _staying(problem, box, summands[0], chip) if persists else (1, (False, False))
        deepest = 1 if not chip.tensor_cores else _MOST_STAGES if persists else steps
        for stages in range(min(deepest, 2), min(deepest, _MOST_STAGES) + 1):
            nbytes = max(sum(x * (1 if y else stages) for x, y in zip(z, stays)) for z in sheets)
            nbytes = max(nbytes, tile_bytes) if is_single and not persists else nbytes + tile_bytes
            resident = resident_blocks(chip, warps, registers, nbytes)
            slots, splits = resident * chip.multiprocessors, 1
            if not resident or (persists and tiles <= slots):
                continue
            if is_single and not persists:
                room = chip.scratch_bytes // output.whole_bytes
                most = max(min(slots // tiles, steps // _LEAST_SPLIT_STEPS, room), 1)
                splits = -(-steps // -(-steps // most))  # none is empty
            blocks = slots // turn * turn if persists else tiles * splits
            tiled = Tiled(box, shares, warps, stages, staged, splits, blocks, resident)
            kept = [works[0]._replace(stays=stays), *works[1:]]
            yield tiled_s(tiled, kept, output, tiles, chip, rates), tiled


def _work(
    problem: Problem, box: Shape, warps: int, product: Product, layout: _Layout
) -> tuple[Work, list[int]]:
    """With the bytes of a step of each operand in shared memory."""
    itemsize, arrays, warp_rows = problem.dtype.itemsize, product[:2], layout.share.warp_rows
    depth, steps = box_volume(box, product.depth), count_boxes(problem, box, product.depth)
    m, n = layout.pieces
    sides = m * MMA_ROWS * warp_rows, n * MMA_COLUMNS * (warps // warp_rows)
    are_depth_fast = (fastest_axis(problem, array, box) in product.depth for array in arrays)
    sheets = [sheet(x, depth, y, itemsize).size * itemsize for x, y in zip(sides, are_depth_fast)]
    operands = access(problem, product.a, box), access(problem, product.b, box)
    return Work(layout.pieces, depth, steps, operands, itemsize), sheets


def _staying(
    problem: Problem, box: Shape, product: Product, chip: Chip
) -> tuple[int, tuple[bool, bool]]:
    """What the blocks must be a multiple of, so that each keeps its part of which operands."""
    a, b = (tiles_per_turn(problem, box, array) for array in product[:2])
    if count_boxes(problem, box, product.depth) > 1 or min(a, b) > chip.multiprocessors:
        return 1, (False, False)
    return min(a, b), (a <= b, b <= a)

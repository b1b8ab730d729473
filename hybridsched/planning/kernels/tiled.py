"""Enumerates tiled kernels for a problem, each with its predicted time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from hybridsched.cost.tilings import Rates, Work, access, tiled_s
from hybridsched.model.network import Shape
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import (
    MMA_COLUMNS,
    MMA_DEPTH,
    MMA_ROWS,
    WARP,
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

_SIDES = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 256)
_DEPTHS = (8, 16, 24, 32)
_LONGEST_ONE_STEP = 96
_WARPS = (1, 2, 3, 4, 6, 8, 12, 16)
_REGISTERS, _MOST_REGISTERS, _OTHER_REGISTERS = 2**16, 255, 44
_MOST_THREADS, _MOST_BLOCKS, _RESERVED_BYTES = 2048, 16, 1024
_STAGING_GROWTH = 1.26
_LEAST_SPLIT_STEPS = 4
_BOXES = 60


class _Layout(NamedTuple):
    share: Share
    pieces: tuple[int, int]
    cost: float


def candidates(
    problem: Problem, chip: Chip, rates: Rates, count: int = _BOXES
) -> Iterator[tuple[float, Tiled]]:
    if len(problem.steps) > 1:
        return
    summands = products(problem, [False] * max(len(problem.summands), 1))
    boxes = sorted(
        _boxes(problem, summands), key=lambda x: _rough_s(problem, summands, x, chip, rates)
    )
    for box in boxes[:count]:
        for warps in _WARPS:
            for layouts, staged in _layouts(problem, summands, box, warps):
                yield from _schedules(problem, box, warps, layouts, staged, chip, rates)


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


def _rough_s(
    problem: Problem, summands: Sequence[Product], box: Shape, chip: Chip, rates: Rates
) -> float:
    """Before warps and stages are chosen."""
    output = access(problem, -1, box)
    tiles = count_boxes(problem, box, problem.axes_of(-1))
    moved, work = output.whole_bytes * (1 + 40 / output.run_bytes), 0.0
    cached = 0.0
    for each in summands:
        rows, columns, depth = (box_volume(box, axes) for axes in each[3:])
        steps = tiles * count_boxes(problem, box, each.depth)
        area = min(
            (x + -x % MMA_ROWS) * (y + -y % MMA_COLUMNS)
            for x, y in ((rows, columns), (columns, rows))
        )
        work += steps * area * (depth + -depth % MMA_DEPTH + 1)
        for operand in (access(problem, each.a, box), access(problem, each.b, box)):
            moved += operand.whole_bytes * (1 + 24 / operand.run_bytes)
            if operand.box_bytes < operand.whole_bytes:
                cached += steps * operand.box_bytes * (1 + 16 / operand.run_bytes)
    spread = tiles * count_boxes(problem, box, summands[0].depth) / _LEAST_SPLIT_STEPS
    idle = max(chip.multiprocessors / max(tiles, spread), 1.0)
    limits = (
        moved / rates.bytes_per_s,
        cached / (2.5 * rates.bytes_per_s),
        work / rates.multiply_adds_per_s,
    )
    return idle * sum(x**3 for x in limits) ** (1 / 3)


def _layouts(
    problem: Problem, summands: Sequence[Product], box: Shape, warps: int
) -> Iterator[tuple[list[_Layout], bool]]:
    """The summands' shares with a staged tile, and with direct stores if those coalesce."""
    most = 18 if problem.dtype.kind == "f" else 8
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
    itemsize, shares = problem.dtype.itemsize, tuple(each.share for each in layouts)
    summands = products(problem, [each.swapped for each in shares])
    tiles, output = count_boxes(problem, box, problem.axes_of(-1)), access(problem, -1, box)
    tile_bytes = int(_STAGING_GROWTH * output.box_bytes) if staged else 0
    if not staged:
        output = output._replace(run_bytes=min(output.run_bytes, 8 * itemsize))
    works, sheets, registers = [], [], 0
    for product, ((_, warp_rows), (m, n), _) in zip(summands, layouts):
        depth, steps = box_volume(box, product.depth), count_boxes(problem, box, product.depth)
        sides = m * MMA_ROWS * warp_rows, n * MMA_COLUMNS * (warps // warp_rows)
        fast = (fastest_axis(problem, array, box) in product.depth for array in product[:2])
        sheets.append([sheet(x, depth, y, itemsize).size * itemsize for x, y in zip(sides, fast)])
        operands = access(problem, product.a, box), access(problem, product.b, box)
        works.append(Work((m, n), depth, steps, operands, (False, False)))
        values = (8 * m * n + 4 * n + 16) * (2 if problem.dtype.kind == "c" else 1)
        registers = max(registers, min(values + _OTHER_REGISTERS, _MOST_REGISTERS))
    # Each of a multiprocessor's four quarters has its own registers.
    most = min(_REGISTERS // 4 // (WARP * (registers + -registers % 8)) * 4, _MOST_THREADS // WARP)
    steps, is_single = max(each.steps for each in works), len(works) == 1
    for stages, persists in itertools.product(range(1, 5), (False, True)):
        if (persists and not is_single) or (stages > steps and not persists):
            continue
        if (stages > 1) != bool(chip.tensor_cores and (persists or steps > 1)) and is_single:
            continue
        turns = [tiles_per_turn(problem, box, x) for x in summands[0][:2]] if persists else []
        turn = min((x for x in turns if x <= chip.multiprocessors and steps == 1), default=0)
        stays = (turns[0] == turn, turns[1] == turn) if turn else (False, False)
        nbytes = max(sum(x * (1 if y else stages) for x, y in zip(each, stays)) for each in sheets)
        nbytes = max(nbytes, tile_bytes) if is_single and not persists else nbytes + tile_bytes
        room = (chip.shared_bytes + _RESERVED_BYTES) // (nbytes + _RESERVED_BYTES)
        if not (resident := min(room, most // warps, _MOST_BLOCKS)):
            continue
        slots = resident * chip.multiprocessors
        splits = 1
        if is_single and not persists and tiles < slots:
            room = chip.scratch_bytes // output.whole_bytes
            splits = max(min(slots // tiles, steps // _LEAST_SPLIT_STEPS, room), 1)
            splits = -(-steps // -(-steps // splits))
        if persists and tiles <= slots:
            continue
        blocks = slots // max(turn, 1) * max(turn, 1) if persists else tiles * splits
        tiled = Tiled(box, shares, warps, stages, staged, splits, blocks, resident)
        kept = [works[0]._replace(stays=stays), *works[1:]]
        yield tiled_s(tiled, kept, output, tiles, chip, rates), tiled

"""Predicted times of generated GPU kernels. They only rank candidates: the clock decides."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hybridsched.model.fused_steps import Step
from hybridsched.model.network import Shape
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import (
    MMA_COLUMNS,
    MMA_DEPTH,
    MMA_ROWS,
    VECTOR_BYTES,
    WARP,
    Chip,
    Fused,
    Product,
    Tiled,
    box_volume,
    count_boxes,
)

_CYCLE_S = 1 / 1.7e9
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_QUARTERS = 4  # of a multiprocessor, each with its own warps and its own tensor core
_FINISH_S = 3e-6


class _Fit(NamedTuple):
    """Fitted to the times of some thousands of kernels on an H100."""

    read_bytes: float = 12
    """Memory moves this much more for each contiguous run that is read, and that is written."""
    write_bytes: float = 20
    cache_gain: float = 2.8
    """The second cache's rate over memory's, and what it moves beside each run."""
    cache_bytes: float = 58
    start_cycles: float = 5200
    """From the end of one block until the next has its first operands."""
    load_cycles: float = 1800
    step_cycles: float = 280
    tile_cycles: float = 100
    staging_cycles: float = 150
    copy_cycles: float = 1
    """For each copy that a thread starts, and for each of its stores."""
    store_cycles: float = 23
    line_cycles: float = 1
    shared_loss: float = 0.95
    tensor_loss: float = 1.22
    lonely_warps: float = 0.08
    """A multiprocessor with so many warps runs at half its speed."""
    unaligned_loss: float = 0.15
    """Of memory's rate, for an array that is copied element by element."""
    persistent_loss: float = 1.05
    power: float = 6.4
    """Limits combine as a norm with this power, since they overlap only in part."""


_FIT = _Fit()


class Rates(NamedTuple):
    multiply_adds_per_s: float
    """Of the problem's dtype."""
    bytes_per_s: float

    def roofline_s(self, problem: Problem) -> float:
        arithmetic_s = problem.multiply_adds / self.multiply_adds_per_s
        return max(problem.nbytes / self.bytes_per_s, arithmetic_s)


class Access(NamedTuple):
    """How a kernel meets one array."""

    box_bytes: int
    run_bytes: int
    """Contiguous, within a box."""
    width_bytes: int
    """Of what one thread copies at once."""
    whole_bytes: int

    def memory_bytes(self, spare_bytes: float) -> float:
        loss = _FIT.unaligned_loss * (self.width_bytes < VECTOR_BYTES)
        return self.whole_bytes * (1 + loss + spare_bytes / self.run_bytes)

    @property
    def cache_bytes(self) -> float:
        """For one box."""
        ragged = (_SECTOR_BYTES - self.width_bytes) * (self.run_bytes % _SECTOR_BYTES > 0)
        return self.box_bytes * (1 + (_FIT.cache_bytes + ragged) / self.run_bytes)

    @property
    def copies(self) -> float:
        return self.box_bytes / self.width_bytes

    @property
    def shared_cycles(self) -> float:
        """Of the unit that serves both shared memory and the first cache, for one box."""
        lines = self.box_bytes / min(self.run_bytes, _LINE_BYTES) + self.copies / WARP
        return self.box_bytes / _LINE_BYTES + _FIT.line_cycles * lines


class Work(NamedTuple):
    """One summand's share of a tile."""

    pieces: tuple[int, int]
    """Of each warp, along the rows and the columns."""
    depth: int
    steps: int
    operands: tuple[Access, Access]
    itemsize: int
    stays: tuple[bool, bool] = (False, False)
    """Whether a block loads an operand only once for all its tiles."""


def access(problem: Problem, array: int, box: Shape) -> Access:
    axes, itemsize, run = problem.axes_of(array), problem.dtype.itemsize, 1
    strides = [problem.axes[x].strides[array] for x in axes]
    for x in reversed(axes):
        if strides[-1] != run:
            break
        run = strides.pop() * box[x]
    width_bytes = math.gcd(VECTOR_BYTES, math.gcd(run, *strides) * itemsize)
    box_bytes, whole_bytes = box_volume(box, axes) * itemsize, problem.volume(axes) * itemsize
    return Access(box_bytes, run * itemsize, width_bytes, whole_bytes)


def box_s(
    problem: Problem, summands: Sequence[Product], box: Shape, chip: Chip, rates: Rates
) -> float:
    """For a tiled kernel whose warps and stages are yet to be chosen."""
    tiles = count_boxes(problem, box, problem.axes_of(-1))
    moved, cached, work = access(problem, -1, box).memory_bytes(_FIT.write_bytes), 0.0, 0
    for each in summands:
        rows, columns, depth = (box_volume(box, x) for x in (each.rows, each.columns, each.depth))
        steps = tiles * count_boxes(problem, box, each.depth)
        area = min(
            _padded(tall, MMA_ROWS) * _padded(wide, MMA_COLUMNS)
            for tall, wide in ((rows, columns), (columns, rows))
        )
        work += steps * area * (_padded(depth, MMA_DEPTH) + 1)
        for operand in (access(problem, each.a, box), access(problem, each.b, box)):
            moved += operand.memory_bytes(_FIT.read_bytes)
            cached += steps * operand.cache_bytes * (operand.box_bytes < operand.whole_bytes)
    # A sum is split into parts of a few steps at most.
    busy = tiles * max(count_boxes(problem, box, summands[0].depth) / 4, 1)
    seconds = [x / rates.bytes_per_s for x in (moved, cached / _FIT.cache_gain)]
    seconds.append(work / rates.multiply_adds_per_s)
    return max(chip.multiprocessors / busy, 1) * _norm(seconds, 3)


def tiled_s(
    tiled: Tiled, works: Sequence[Work], output: Access, tiles: int, chip: Chip, rates: Rates
) -> float:
    """The limits are memory, its cache, the tensor cores, shared memory and plain waiting."""
    units, threads = tiles * tiled.splits, WARP * tiled.warps
    persists = tiled.blocks < units
    per_cycle = rates.multiply_adds_per_s * _CYCLE_S / chip.multiprocessors
    # Bytes for the whole problem; the others are bytes and cycles for one unit.
    moved, cached, tensor = (
        tiled.splits * output.memory_bytes(_FIT.write_bytes),
        output.cache_bytes,
        0.0,
    )
    shared = output.shared_cycles + 2 * tiled.staged * output.box_bytes / _LINE_BYTES
    alone = _FIT.tile_cycles + _FIT.staging_cycles * tiled.staged
    alone += _FIT.store_cycles * output.copies / threads
    for work in works:
        (m, n), depth = work.pieces, _padded(work.depth, MMA_DEPTH)
        steps = -(-work.steps // tiled.splits)
        loaded = [each for each, stays in zip(work.operands, work.stays) if not stays]
        moved += sum([each.memory_bytes(_FIT.read_bytes) for each in work.operands])
        cached += steps * sum([each.cache_bytes for each in loaded])
        fragments = (m * MMA_ROWS + n * MMA_COLUMNS) * depth * work.itemsize * tiled.warps
        shared += steps * (fragments / _LINE_BYTES + sum([x.shared_cycles for x in loaded]))
        per_warp = m * n * MMA_ROWS * MMA_COLUMNS * depth / per_cycle
        tensor += steps * per_warp * tiled.warps
        step = per_warp * _padded(tiled.warps, _QUARTERS) + _FIT.step_cycles
        step += _FIT.copy_cycles * sum([each.copies for each in loaded]) / threads
        if tiled.stages == 1:
            step += _FIT.load_cycles * (1 if persists else 1 - 1 / steps)
        elif persists or steps > tiled.stages:
            step = max(step, _FIT.load_cycles / (tiled.stages - 1))
        alone += steps * step + _FIT.start_cycles * (not persists)
    together = min(tiled.resident, -(-tiled.blocks // chip.multiprocessors))
    turns = -(-units // tiled.blocks) if persists else -(-units // chip.multiprocessors) / together
    warps = tiled.warps * together
    cycles = (
        _FIT.tensor_loss * together * tensor * _padded(warps, _QUARTERS) / warps,
        _FIT.shared_loss * together * shared,
        alone,
    )
    limits = [x / rates.bytes_per_s for x in (moved, units * cached / _FIT.cache_gain)]
    seconds = _norm(limits + [turns * x * _CYCLE_S for x in cycles], _FIT.power)
    seconds *= (1 + _FIT.lonely_warps / warps) * (_FIT.persistent_loss if persists else 1)
    if tiled.splits > 1:
        seconds += _FINISH_S + tiled.splits * output.whole_bytes / rates.bytes_per_s
    return seconds


def fused_s(
    problem: Problem,
    fused: Fused,
    steps: Sequence[Step],
    arrays: Sequence[Access],
    resident: int,
    chip: Chip,
    rates: Rates,
) -> float:
    """The limits are memory, shared memory, issuing instructions and plain waiting."""
    operations, words = 8 if problem.dtype.kind == "c" else 2, problem.dtype.itemsize / 8
    shared, issue = sum([each.shared_cycles for each in arrays]), 0.0
    alone = _FIT.start_cycles + 10 * sum([x.copies for x in arrays]) / (WARP * fused.warps)
    for step in steps:
        warps, terms = (
            -(-math.prod(step.threads.values()) // WARP),
            box_volume(fused.box, step.summed),
        )
        rows, columns = step.rows.indices, step.columns.indices
        shared += warps * words * (terms * (rows + 1.5 * columns) + 2 * rows * columns)
        cycles = terms * (operations * rows * columns + rows + columns) + 30
        issue += warps * cycles / _QUARTERS
        alone += -(-warps // fused.warps) * 1.5 * cycles + 60
    turns = -(-count_boxes(problem, fused.box, problem.axes_of(-1)) // chip.multiprocessors)
    limits = [turns * x * _CYCLE_S for x in (shared, issue, alone / resident)]
    moved = sum([each.memory_bytes(_FIT.read_bytes) for each in arrays])
    return _norm([moved / rates.bytes_per_s, *limits], 4)


def _padded(count: int, unit: int) -> int:
    return count + -count % unit


def _norm(values: Iterable[float], power: float) -> float:
    return sum([x**power for x in values]) ** (1 / power)

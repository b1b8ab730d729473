"""Predicted times of generated GPU kernels. They only rank candidates: the clock decides.

The constants were fitted to some thousands of timed kernels on an H100.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hybridsched.model.network import Shape
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import (
    MMA_COLUMNS,
    MMA_DEPTH,
    MMA_ROWS,
    VECTOR_BYTES,
    WARP,
    Chip,
    Tiled,
    box_volume,
)

_CYCLE_S = 1 / 1.7e9
_SECTOR_BYTES, _BANK_BYTES = 32, 128
K = dict(
    read=24.0,
    write=40.0,
    l2=1.7,
    l2run=16.0,
    start=1800.0,
    latency=1100.0,
    barrier=120.0,
    store=300.0,
    staging=300.0,
    power=4.0,
    lsu=1.1,
    line=1.0,
    tensor=1.0,
    dram=1.0,
    copy=8.0,
    put=10.0,
)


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


class Work(NamedTuple):
    """One summand's share of a tile."""

    pieces: tuple[int, int]
    depth: int
    steps: int
    operands: tuple[Access, Access]
    stays: tuple[bool, bool]


def access(problem: Problem, array: int, box: Shape, most: Sequence[int] | None = None) -> Access:
    """With `most`, a run takes in only those axes."""
    axes, itemsize, run = problem.axes_of(array), problem.dtype.itemsize, 1
    strides = [problem.axes[x].strides[array] for x in axes]
    inner = 0
    for x, stride in zip(reversed(axes), reversed(strides)):
        if stride != run or (most is not None and x not in most):
            break
        run, inner = run * box[x], inner + 1
    aligned = math.gcd(run, *strides[: len(axes) - inner])
    width = math.gcd(VECTOR_BYTES, aligned * itemsize)
    nbytes = box_volume(box, axes) * itemsize
    return Access(nbytes, run * itemsize, width, problem.volume(axes) * itemsize)


def tiled_s(
    tiled: Tiled, works: Sequence[Work], output: Access, tiles: int, chip: Chip, rates: Rates
) -> float:
    """The limits are memory, its cache, the tensor cores, shared memory and plain waiting."""
    units, is_persistent = tiles * tiled.splits, tiled.blocks < tiles * tiled.splits
    slots = chip.multiprocessors * tiled.resident
    per_cycle = rates.multiply_adds_per_s * _CYCLE_S / chip.multiprocessors
    itemsize = output.box_bytes and works[0].operands[0].width_bytes
    threads = WARP * tiled.warps
    tensor = 0.0
    shared = output.box_bytes / _BANK_BYTES * (3 if tiled.staged else 1) + K["line"] * _lines(
        output
    )
    cached = output.box_bytes * _sectors(output)
    alone = (
        K["store"]
        + K["staging"] * tiled.staged
        + K["put"] * output.box_bytes / output.width_bytes / threads
    )
    memory = output.whole_bytes * tiled.splits * (1 + K["write"] / output.run_bytes)
    for (m, n), depth, whole_steps, operands, stays in works:
        steps, padded = -(-whole_steps // tiled.splits), depth + -depth % MMA_DEPTH
        step = m * n * MMA_ROWS * MMA_COLUMNS * padded * tiled.warps / per_cycle
        tensor += steps * step
        reads = (m * MMA_ROWS + n * MMA_COLUMNS) * padded * tiled.warps * 8 / _BANK_BYTES
        shared += steps * reads
        copies = 0.0
        for each, is_kept in zip(operands, stays):
            memory += each.whole_bytes * (1 + K["read"] / each.run_bytes)
            if not is_kept:
                shared += steps * (each.box_bytes / _BANK_BYTES + K["line"] * _lines(each))
                cached += steps * each.box_bytes * _sectors(each)
                copies += each.box_bytes / each.width_bytes / threads
        step = step * -(-tiled.warps // 4) * 4 / tiled.warps + K["barrier"] + K["copy"] * copies
        if tiled.stages == 1:
            alone += steps * (step + K["latency"])
        else:
            alone += steps * (
                max(step, K["latency"] / (tiled.stages - 1))
                if is_persistent or steps > tiled.stages
                else step
            )
        alone += 0 if is_persistent else K["start"] - K["latency"] * (tiled.stages == 1)
    turns = -(-units // min(tiled.blocks, slots))
    together = min(tiled.resident, -(-tiled.blocks // chip.multiprocessors))
    busiest = turns * together if is_persistent else -(-units // chip.multiprocessors)
    warps = tiled.warps * together
    limits = (
        K["dram"] * memory / rates.bytes_per_s,
        units * cached / (K["l2"] * rates.bytes_per_s),
        K["tensor"] * busiest * tensor * _CYCLE_S * -(-warps // 4) * 4 / warps,
        K["lsu"] * busiest * shared * _CYCLE_S,
        (turns if is_persistent else max(busiest / together, 1)) * alone * _CYCLE_S,
    )
    finish_s = (tiled.splits > 1) * (3e-6 + tiled.splits * output.whole_bytes / rates.bytes_per_s)
    return math.fsum(x ** K["power"] for x in limits) ** (1 / K["power"]) + finish_s


def _sectors(each: Access) -> float:
    """The bytes that the cache moves for each that is wanted."""
    spare = K["l2run"] + (_SECTOR_BYTES - each.width_bytes) * (each.run_bytes % _SECTOR_BYTES > 0)
    return 1 + spare / each.run_bytes


def _lines(each: Access) -> float:
    """The cache lines that a box's requests ask for."""
    return each.box_bytes / min(each.run_bytes, _BANK_BYTES) + each.box_bytes / (
        WARP * each.width_bytes
    )

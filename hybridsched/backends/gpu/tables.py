"""The source of our kernels and the tables that drive them. Needs no CuPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Literal

import numpy as np

from hybridsched.backends.tiles import tile
from hybridsched.model.dtypes import DType
from hybridsched.model.network import dense_strides
from hybridsched.model.program import Deep, Direct, Instruction, Loop, Thin, iterations

THREADS = 256
_TILE_ELEMENTS = 4 * THREADS
_BUSY_THREADS = 2**16
# A new block waits for its table before its data, so large steps give each block more to do.
_OUTPUTS_PER_ROUND, _MOST_ROUNDS = 2**18, 16

_REALS = {4: "float", 8: "double"}
_INTEGERS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}


def render(dtype: DType) -> str:
    if dtype.kind in "iu":
        value, total = _INTEGERS[dtype.itemsize], _INTEGERS[max(dtype.itemsize, 4)]
    elif dtype.kind == "c":
        value = total = f"Complex<{_REALS[dtype.itemsize // 2]}>"
    else:
        value = total = "Truth" if dtype.kind == "b" else _REALS[dtype.itemsize]
    body = resources.files(__package__).joinpath("kernels.cu").read_text(encoding="utf-8")
    return f"#define VALUE {value}\n#define SUM {total}\n{body}"


@dataclass(frozen=True)
class Launch:
    kernel: Literal["direct", "permute", "thin", "deep"]
    blocks: int
    index: int
    shared: bool = False


class Table:
    """One program's words, laid out as the structs of kernels.cu."""

    def __init__(self, buffers: int) -> None:
        self.words = [0] * buffers

    def add_direct(self, instructions: Sequence[Instruction]) -> Launch:
        places: list[int] = []
        blocks, shared = 0, len(instructions) > 1
        for each in instructions:
            kernel = each.kernel
            assert isinstance(kernel, Direct)
            outputs, terms = iterations(kernel.kept), iterations(kernel.summed)
            lanes, inside = _lanes(kernel)
            rounds = min(max(outputs // _OUTPUTS_PER_ROUND, 1), _MOST_ROUNDS) if lanes == 1 else 1
            count = -(-outputs // (rounds * THREADS // lanes)) * kernel.splits
            places += [len(self.words)] * (count if shared else 1)
            self.words += [*each.a, *(each.b or each.a), *each.c, kernel.has_b, outputs, terms]
            self.words += [kernel.splits, -(-terms // kernel.splits), lanes.bit_length() - 1]
            self.words += [inside, rounds, blocks, len(kernel.kept), len(kernel.summed)]
            for loop in (*kernel.kept[::-1], *kernel.summed[::-1]):
                self.words += loop
            blocks += count
        self.words += places
        return Launch("direct", blocks, len(self.words) - len(places), shared)

    def add_thin(self, instruction: Instruction, thin: Thin, most_blocks: int) -> Launch:
        assert instruction.b is not None
        a, b = (instruction.b, instruction.a) if thin.swapped else (instruction.a, instruction.b)
        index, rows = len(self.words), iterations(thin.rows)
        self.words += [*a, *b, *instruction.c, rows, len(thin.rows)]
        self.words += [iterations(thin.summed), iterations(thin.columns)]
        self.words += [word for loop in reversed(thin.rows) for word in loop]
        for loops, array in (
            (thin.summed, 1),
            (thin.summed, 2),
            (thin.columns, 2),
            (thin.columns, 3),
        ):
            self.words += _offsets(loops, array)
        return Launch("thin", min(-(-rows // THREADS), most_blocks), index)

    def add_deep(self, instruction: Instruction, deep: Deep, dtype: DType) -> Launch:
        assert instruction.b is not None and isinstance(instruction.kernel, Direct)
        index, splits = len(self.words), instruction.kernel.splits
        terms, depth = iterations(deep.summed), deep.depth(dtype)
        self.words += [*instruction.a, *instruction.b, *instruction.c, terms]
        self.words += [-(-terms // (splits * depth)) * depth, len(deep.summed)]
        self.words += [iterations(deep.rows), iterations(deep.columns), *deep.bits]
        self.words.append(depth.bit_length() - 1)
        for lines, array in ((deep.rows, 1), (deep.columns, 2)):
            self.words.append(all(abs(deep.summed[-1][array]) < abs(x[array]) for x in lines))
        self.words += [word for loop in reversed(deep.summed) for word in loop]
        rows, columns = (  # with the nearest neighbours in their operand innermost
            sorted(lines, key=lambda loop: -abs(loop.a) - abs(loop.b))
            for lines in (deep.rows, deep.columns)
        )
        for loops, array in ((rows, 1), (columns, 2), (rows, 3), (columns, 3)):
            self.words += _offsets(loops, array)
        return Launch("deep", splits, index)

    def add_permute(self, instruction: Instruction, most_blocks: int) -> Launch:
        assert hasattr(instruction.kernel, "kept")
        loops = instruction.kernel.kept
        tiling = tile(loops, _TILE_ELEMENTS)
        outer, tiles = [], 1
        for loop, extent, count in reversed(list(zip(loops, tiling.extents, tiling.counts))):
            if count > 1:
                outer.append((tiles, count, extent, loop.extent - extent, loop.a, loop.c))
                tiles *= count
        reading, writing = tiling.read_order, tiling.write_order
        in_tile = dict(zip(reading, dense_strides([tiling.extents[i] for i in reading])))
        lists = (
            tiling.offsets(reading, [loop.a for loop in loops]),
            tiling.offsets(writing, [loop.c for loop in loops]),
            tiling.offsets(writing, [in_tile[i] for i in range(len(loops))]),
        )
        index = len(self.words)
        self.words += [*instruction.a, *instruction.c, tiles, tiling.size, len(outer)]
        self.words += [word for loop in outer for word in loop] + np.concatenate(lists).tolist()
        return Launch("permute", min(tiles, most_blocks), index)


def _offsets(loops: Sequence[Loop], array: int) -> list[int]:
    offsets = [0]
    for loop in loops:
        offsets = [at + i * loop[array] for at in offsets for i in range(loop.extent)]
    return offsets


def _lanes(kernel: Direct) -> tuple[int, bool]:
    """How many threads share one sum, and whether they are neighbours, so that reads coalesce."""
    outputs, terms = iterations(kernel.kept), iterations(kernel.summed) // kernel.splits
    if terms < 8:
        return 1, False
    inside = outputs == 1
    if not inside:
        along, across = kernel.summed[-1], kernel.kept[-1]
        inside = max(abs(along.a), abs(along.b)) < max(abs(across.a), abs(across.b))
    lanes = 1
    while lanes < THREADS and 4 * lanes <= terms:
        idle = outputs * kernel.splits * lanes < _BUSY_THREADS
        if not (idle or (inside and lanes < 32)):
            break
        lanes *= 2
    return lanes, inside

"""Renders a tiled kernel: a struct for each summand, which tiled.cu runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hybridsched.backends.gpu.generator import banks, copies
from hybridsched.backends.gpu.generator.source import (
    Source,
    braced,
    digits,
    entry,
    locator,
    offset,
    preamble,
    text_of,
)
from hybridsched.model.problems import Axes, Axis, Problem
from hybridsched.model.tilings import (
    MMA_COLUMNS,
    MMA_ROWS,
    VECTOR_BYTES,
    WARP,
    Product,
    Tiled,
    box_volume,
    count_boxes,
    fastest_axis,
    products,
    sheet,
    tile_order,
    tiles_per_turn,
)

_DEVICE = "__device__ static inline"


def render(problem: Problem, tiled: Tiled, tensor_cores: int) -> Source:
    return _Kernel(problem, tiled).render(tensor_cores)


class _Kernel:
    def __init__(self, problem: Problem, tiled: Tiled) -> None:
        self._asked, self._tiled, self._box = problem, tiled, tiled.box
        self._output = problem.axes_of(-1)[::-1]
        self._problem = _with_dense_output(problem) if tiled.splits > 1 else problem
        self._threads = WARP * tiled.warps
        self._tiles = count_boxes(problem, tiled.box, self._output)
        self._is_persistent = tiled.blocks < self._tiles * tiled.splits
        self._products = [
            self._arranged(x) for x in products(problem, [x.swapped for x in tiled.shares])
        ]
        self._targets, self._tile_size = self._target()

    def render(self, tensor_cores: int) -> Source:
        problem, tiled = self._problem, self._tiled
        is_apart = self._is_persistent or len(self._products) > 1
        start, elements = self._tile_size * is_apart, problem.volume(self._output)
        macros = {
            **{"STAGES": tiled.stages, "STAGES_START": start, "STAGED": int(tiled.staged)},
            **{"TILES": f"{self._tiles}u", "SPLITS": tiled.splits, "BLOCKS": f"{tiled.blocks}u"},
            "PART_SIZE": elements * (tiled.splits > 1),
        }
        lines = preamble(self._asked, tensor_cores, macros)
        lines += locator("locate_tile", problem, self._box, tile_order(problem, self._box))
        if tiled.staged:
            walk = copies.store(problem, self._box, self._targets, self._threads)
            head = f"template <bool ADDS> {_DEVICE} void store_tile(Value* output, Place place)"
            lines += braced(head, ["const Value* const tile = memory;", *walk])
        if tiled.splits > 1:
            axes = [self._asked.axes[x] for x in self._output]
            body = digits("element", [x.extent for x in axes])
            body.append(f"return {offset(x.strides[-1] for x in axes)};")
            lines += braced(f"{_DEVICE} Index output_offset(unsigned element)", body)
        lines.append(text_of("tiled.cu"))
        size = self._tile_size
        for number, product in enumerate(self._products):
            struct, stages_size = self._summand(number, product)
            lines, size = lines + struct, max(size, start + stages_size)
        calls = [f"sum_units<Summand{i}>(arrays);" for i in range(len(self._products))]
        lines += entry(problem, self._threads, tiled.resident, calls)
        nbytes, finish = size * problem.dtype.itemsize, -(-elements // WARP) * (tiled.splits > 1)
        return Source("\n".join(lines), tiled.blocks, self._threads, nbytes, finish)

    def _arranged(self, product: Product) -> Product:
        """Without the axes of which a box has one index. Direct stores need the output's order."""
        rows, columns, depth = (
            tuple(x for x in axes if self._box[x] > 1)
            for axes in (product.rows, product.columns, product.depth)
        )
        if not self._tiled.staged:
            rows, columns = (tuple(x for x in self._output if x in y) for y in (rows, columns))
        return product._replace(rows=rows, columns=columns, depth=depth)

    def _target(self) -> tuple[dict[int, int], int]:
        """The strides that the sums are written with, and the size of a staged tile."""
        if not self._tiled.staged:
            return {x: self._problem.axes[x].strides[-1] for x in self._output}, 0
        lanes, accesses = np.arange(2 * WARP), []
        for product in self._products:
            rows, columns = ({x: self._box[x] for x in y} for y in (product.rows, product.columns))
            indices = (
                banks.lane_indices(lanes // 4, rows),
                banks.lane_indices(lanes % 4 * 2, columns),
            )
            accesses.append((1.0, {**indices[0], **indices[1]}))
        return banks.padded(self._box, self._output, self._problem.dtype.itemsize, accesses)

    def _summand(self, number: int, product: Product) -> tuple[list[str], int]:
        problem, box, tiled = self._problem, self._box, self._tiled
        warp_rows = tiled.shares[number].warp_rows
        units = MMA_ROWS * warp_rows, MMA_COLUMNS * (tiled.warps // warp_rows)
        sides = product.rows, product.columns
        pieces = [-(-box_volume(box, axes) // unit) for axes, unit in zip(sides, units)]
        depth = box_volume(box, product.depth)
        summed = [x for x in problem.axes_of(product.a)[::-1] if x not in self._output]
        steps = count_boxes(problem, box, summed)
        constants = {
            **{"M": pieces[0], "N": pieces[1], "WARP_ROWS": warp_rows},
            **{"DEPTH": depth, "STEPS": steps, "IS_SCALED": bool(product.factors)},
            **{"IS_FIRST": number == 0, "IS_LAST": number == len(self._products) - 1},
            "HAS_PAIRS": self._has_pairs(product.columns),
        }
        body, size = locator("locate_step", problem, box, summed), 0
        for name, array, axes, rows in zip("ab", product[:2], sides, np.multiply(pieces, units)):
            is_depth_fast = fastest_axis(problem, array, box) in product.depth
            room = sheet(int(rows), depth, is_depth_fast, problem.dtype.itemsize)
            stays = (
                self._is_persistent
                and steps == 1
                and tiled.blocks % tiles_per_turn(problem, box, array) == 0
            )
            values = zip(("ROW", "DEPTH", "SIZE", "STAYS"), (*room, stays))
            constants |= {f"{name.upper()}_{key}": value for key, value in values}
            size += room.size * (1 if stays else tiled.stages)
            shared = self._strides(axes, room.row_stride)
            shared |= self._strides(product.depth, room.depth_stride)
            parameters = "Value* tile, const Arrays& arrays, Place place, bool is_wanted"
            head = f"{_DEVICE} void load_{name}({parameters})"
            body += braced(head, copies.load(problem, array, box, shared, self._threads))
        factor = "Value{1}"
        for i in product.factors:
            factor = f"multiply_add({factor}, *arrays.operand[{i}], Value{{}})"
        body += braced(f"{_DEVICE} Value factor(const Arrays& arrays)", [f"return {factor};"])
        body += self._finder("row", product.rows) + self._finder("column", product.columns)
        fields = [f"static constexpr int {key} = {int(value)};" for key, value in constants.items()]
        return braced(f"struct Summand{number}", fields + body, "};"), size

    def _strides(self, axes: Sequence[int], stride: int) -> dict[int, int]:
        return {x: stride * box_volume(self._box, axes[:i]) for i, x in enumerate(axes)}

    def _finder(self, name: str, axes: Axes) -> list[str]:
        """A function that says where a row or column belongs, and whether it is to be written."""
        box, conditions = self._box, [f"number < {box_volume(self._box, axes)}"]
        if not self._tiled.staged:
            cut = [(i, x) for i, x in enumerate(axes) if self._problem.axes[x].extent % box[x]]
            conditions += [f"i{i} >= place.skip[{x}]" for i, x in cut]
        body = digits("number", [box[x] for x in axes])
        body.append(f"at = {offset(self._targets[x] for x in axes)};")
        head = f"{_DEVICE} bool {name}(unsigned number, const Place& place, Index& at)"
        return braced(head, [*body, f"return {' && '.join(conditions)};"])

    def _has_pairs(self, columns: Axes) -> bool:
        """Whether a lane's two columns can be written as one vector."""
        targets: Mapping[int, int] = self._targets
        if not columns or targets[columns[0]] != 1:
            return False
        if not self._tiled.staged:
            return copies.vector_width(self._problem, -1, self._box, columns[:1]) >= 2
        strides = [stride for x, stride in targets.items() if x != columns[0]]
        fits = 2 * self._problem.dtype.itemsize <= VECTOR_BYTES
        return fits and math.gcd(2, self._box[columns[0]], *strides) == 2


def _with_dense_output(problem: Problem) -> Problem:
    """The parts of a split sum lie densely, in the output's order."""
    output = problem.axes_of(-1)
    dense = {x: problem.volume(output[i + 1 :]) for i, x in enumerate(output)}
    axes = (Axis(n, (*steps[:-1], dense.get(x, 0))) for x, (n, steps) in enumerate(problem.axes))
    return replace(problem, axes=tuple(axes))

"""Renders a fused kernel: a box of entries goes through every step in shared memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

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
)
from hybridsched.model.fused_steps import Step, node_offsets, node_orders, steps_of
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import WARP, Fused, box_volume, count_boxes

_UNROLLED_PRODUCTS = 256


class _Room(NamedTuple):
    strides: dict[int, int]
    size: int


def render(problem: Problem, fused: Fused, tensor_cores: int) -> Source:
    box, threads, output = fused.box, WARP * fused.warps, problem.axes_of(-1)[::-1]
    steps = steps_of(problem, fused)
    rooms = [
        _Room(*banks.padded(box, order, problem.dtype.itemsize, _accesses(node, steps, fused)))
        for node, order in enumerate(node_orders(problem))
    ]
    starts, size = node_offsets(problem, [room.size for room in rooms])
    lines = preamble(problem, tensor_cores, {}) + locator("locate_tile", problem, box, output)
    lines += braced(
        "template <bool ADDS> __device__ inline void store_tile(Value* output, Place place)",
        [
            f"const Value* const tile = memory + {starts[-1]};",
            *copies.store(problem, box, rooms[-1].strides, threads),
        ],
    )
    body = ["const Place place = locate_tile(blockIdx.x);", "const bool is_wanted = true;"]
    for array in range(problem.operands):
        walk = copies.load(problem, array, box, rooms[array].strides, threads)
        body += braced("", [f"Value* const tile = memory + {starts[array]};", *walk])
    body += ["end_copies();", "await_copies<0>();"]
    for step in steps:
        body += [*_step(step, fused, rooms, starts), "__syncthreads();"]
    body += [
        "output += place.at[ARRAYS - 1];",
        "adds ? store_tile<true>(output, place) : store_tile<false>(output, place);",
    ]
    lines += entry(problem, threads, 1, body)
    blocks = count_boxes(problem, box, output)
    return Source("\n".join(lines), blocks, threads, size * problem.dtype.itemsize)


def _accesses(node: int, steps: Sequence[Step], fused: Fused) -> list[tuple[float, banks.Access]]:
    """Weighed by how often each element of the node is touched in that way."""
    accesses = []
    for step in steps:
        lanes = banks.lane_indices(np.arange(4 * WARP), step.threads)
        terms = box_volume(fused.box, step.summed)
        counts = terms / step.columns.indices, terms / step.rows.indices, 1.0
        accesses += [(n, lanes) for x, n in zip(step.nodes, counts) if x == node]
    return accesses


def _step(step: Step, fused: Fused, rooms: Sequence[_Room], starts: Sequence[int]) -> list[str]:
    """A thread's rows and columns are as far apart as there are threads along their axes."""
    box, axes = fused.box, list(step.threads)
    a, b, c = (rooms[node].strides for node in step.nodes)
    body = digits("item", list(step.threads.values()))
    for name, node in zip("abc", step.nodes):
        origin = offset([rooms[node].strides.get(x, 0) for x in axes], kind="int")
        body.append(f"Value* const {name} = memory + {starts[node]} + {origin};")
    # For each row and column: its distance from the first, and the condition that it exists.
    sides: list[list[tuple[int, str]]] = []
    for axis, count in (step.rows, step.columns):
        sides.append([(0, "")])
        for shift in range(1, count):
            assert axis is not None
            distance, left = shift * step.threads[axis], box[axis] - shift * step.threads[axis]
            sides[-1].append(
                (distance, f"i{axes.index(axis)} < {left}" * (left < step.threads[axis]))
            )
    inner = []
    for name, strides, axis, side in zip("ab", (a, b), (step.rows.axis, step.columns.axis), sides):
        term = offset([strides[x] for x in step.summed], "k", "int")
        for i, (distance, exists) in enumerate(side):
            place = f"{distance * strides[axis] if axis is not None else 0}"
            place = f"({exists} ? {place} : 0)" if exists else place
            inner.append(f"const Value {name}{i} = {name}[{place} + {term}];")
    pairs = [(i, j) for i in range(step.rows.indices) for j in range(step.columns.indices)]
    inner += [f"sums[{i}][{j}] = multiply_add(a{i}, b{j}, sums[{i}][{j}]);" for i, j in pairs]
    room = max(_UNROLLED_PRODUCTS // len(pairs), 1)
    for k, axis in enumerate(step.summed):
        unrolled = min(room, box[axis])
        loop = braced(f"for (int k{k} = 0; k{k} < {box[axis]}; k{k}++)", inner)
        inner, room = [f"#pragma unroll {unrolled}", *loop], max(room // unrolled, 1)
    body += [f"Value sums[{step.rows.indices}][{step.columns.indices}] = {{}};", *inner]
    for i, j in pairs:
        places = zip((step.rows.axis, step.columns.axis), (sides[0][i], sides[1][j]))
        target = sum(distance * c[axis] for axis, (distance, _) in places if axis is not None)
        exists = " && ".join(filter(None, (sides[0][i][1], sides[1][j][1])))
        body.append(f"{f'if ({exists}) ' * bool(exists)}c[{target}] = sums[{i}][{j}];")
    items, threads = math.prod(step.threads.values()), WARP * fused.warps
    head = f"for (unsigned item = threadIdx.x; item < {items}; item += {threads})"
    return ["#pragma unroll 1", *braced(head, body)]

"""Enumerates fused kernels for a problem, each with its predicted time."""

import itertools
import math
from collections.abc import Iterator

from hybridsched.cost.tilings import Rates, access
from hybridsched.model.fused_steps import node_offsets, steps_of
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import WARP, Chip, Fused, box_volume, count_boxes
from hybridsched.planning.kernels.boxes import batch_box

_BLOCK_BYTES = (6_000, 12_000, 24_000, 48_000, 72_000)
_SHARES = ((1, 1), (2, 2), (4, 1), (4, 2), (4, 4), (6, 3), (8, 1), (8, 2), (8, 4), (2, 8), (4, 8))
_WARPS = (1, 2, 4, 8)


def candidates(problem: Problem, chip: Chip, rates: Rates) -> Iterator[tuple[float, Fused]]:
    if not problem.batch:
        return
    itemsize = problem.dtype.itemsize
    entry = sum(
        problem.volume(set(node).difference(problem.batch))
        for node in problem.nodes
        if not set(node).isdisjoint(problem.batch)
    )
    counts = {max(nbytes // (entry * itemsize), 1) for nbytes in _BLOCK_BYTES}
    seen = set()
    for box in {batch_box(problem, n + n % 2 * (n > 1)) for n in counts} | {batch_box(problem, 2)}:
        sizes = [box_volume(box, node) for node in problem.nodes]
        nbytes = node_offsets(problem, sizes)[1] * itemsize
        if 1.26 * nbytes + 256 > chip.shared_bytes:
            continue
        blocks = count_boxes(problem, box, problem.axes_of(-1))
        arrays = [access(problem, i, box) for i in (*range(problem.operands), -1)]
        memory_s = sum(x.whole_bytes * (1 + 32 / x.run_bytes) for x in arrays) / rates.bytes_per_s
        for (rows, columns), warps in itertools.product(_SHARES, _WARPS):
            if rows * columns * itemsize > 256:
                continue
            fused = Fused(box, warps, rows, columns)
            steps = steps_of(problem, fused)
            if (key := (box, warps, *[(x.rows, x.columns) for x in steps])) in seen:
                continue
            seen.add(key)
            shared = sum(x.box_bytes / 128 + x.box_bytes / (WARP * x.width_bytes) for x in arrays)
            alone = 2200.0 + 10 * sum(x.box_bytes / x.width_bytes for x in arrays) / (WARP * warps)
            issue = 0.0
            for step in steps:
                items = -(-math.prod(step.threads.values()) // WARP)
                terms = box_volume(box, step.summed)
                r, c = step.rows.indices, step.columns.indices
                shared += items * (terms * (r + 1.5 * c) + 2 * r * c) * itemsize / 8
                work = terms * (2 * r * c * (4 if problem.dtype.kind == "c" else 1) + r + c) + 30
                issue += items * work / 4
                alone += -(-items // warps) * 1.5 * work + 60
            registers = 40 + (rows * columns + 2 * (rows + columns)) * itemsize // 4
            resident = min(
                chip.shared_bytes // (1.1 * nbytes + 1024),
                64 // warps,
                32,
                2048 // (warps * registers),
            )
            per = -(-blocks // chip.multiprocessors) / 1.7e9
            limits = memory_s, per * shared, per * issue, per * alone / max(resident, 1)
            yield sum(x**4 for x in limits) ** 0.25, fused

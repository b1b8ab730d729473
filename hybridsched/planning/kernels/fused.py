"""Enumerates fused kernels for a problem, each with its predicted time."""

import itertools
from collections.abc import Iterator

from hybridsched.cost.tilings import Rates, access, fused_s
from hybridsched.model.fused_steps import node_offsets, steps_of
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import MOST_GROWTH, VECTOR_BYTES, Chip, Fused, box_volume
from hybridsched.planning.kernels.boxes import batch_box
from hybridsched.planning.kernels.occupancy import resident_blocks

_BLOCK_BYTES = (6_000, 12_000, 24_000, 48_000, 72_000)
_SHARES = ((1, 1), (2, 2), (4, 1), (4, 2), (4, 4), (6, 3), (8, 1), (8, 2), (8, 4), (2, 8), (4, 8))
_WARPS = (1, 2, 4, 8)
_MOST_SUM_BYTES, _OTHER_REGISTERS = 256, 40  # of a thread


def candidates(problem: Problem, chip: Chip, rates: Rates) -> Iterator[tuple[float, Fused]]:
    if not problem.batch:
        return
    itemsize, batch = problem.dtype.itemsize, set(problem.batch)
    entry = sum(problem.volume(set(x) - batch) for x in problem.nodes if not batch.isdisjoint(x))
    counts = {max(nbytes // (entry * itemsize), 1) for nbytes in _BLOCK_BYTES} | {2}
    # An even count keeps entries of any size aligned for vectors.
    for box in {batch_box(problem, n + n % 2 * (n > 1)) for n in counts}:
        sizes = [box_volume(box, node) for node in problem.nodes]
        if MOST_GROWTH * sum(sizes) * itemsize + VECTOR_BYTES * len(sizes) > chip.shared_bytes:
            continue
        nbytes = node_offsets(problem, sizes)[1] * itemsize * 11 // 10
        arrays = [access(problem, i, box) for i in range(problem.operands + 1)]
        seen = set()
        for (rows, columns), warps in itertools.product(_SHARES, _WARPS):
            fused = Fused(box, warps, rows, columns)
            steps = steps_of(problem, fused)
            key = warps, *[(x.rows, x.columns) for x in steps]
            if key not in seen and rows * columns * itemsize <= _MOST_SUM_BYTES:
                seen.add(key)
                values = (rows * columns + 2 * (rows + columns)) * itemsize // 4
                resident = max(resident_blocks(chip, warps, _OTHER_REGISTERS + values, nbytes), 1)
                yield fused_s(problem, fused, steps, arrays, resident, chip, rates), fused

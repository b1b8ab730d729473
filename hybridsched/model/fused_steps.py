"""The steps of a fused GPU kernel, and the places of its nodes in shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

from hybridsched.model.problems import Axes, Problem
from hybridsched.model.tilings import Fused


class Spread(NamedTuple):
    """How many indices of which axis one thread has."""

    axis: int | None
    indices: int


class Step(NamedTuple):
    nodes: tuple[int, int, int]
    """The one with the rows, the one with the columns, and the result."""
    rows: Spread
    columns: Spread
    threads: dict[int, int]
    """Along each of the result's axes, the fastest first."""
    summed: Axes


def node_orders(problem: Problem) -> list[Axes]:
    """The axes of each node, the fastest first.

    In an intermediate, the new axes take the place of the summed ones in the larger source.
    """
    orders = [problem.axes_of(i)[::-1] for i in range(problem.operands)]
    for pair, axes in zip(problem.steps[:-1], problem.nodes[problem.operands :]):
        small, large = sorted((orders[x] for x in pair), key=problem.volume)
        first = next((i for i, x in enumerate(large) if x not in axes), 0)
        merged = (*large[:first], *(x for x in small if x not in large), *large[first:])
        orders.append(tuple(x for x in merged if x in axes))
    return [*orders, problem.axes_of(-1)[::-1]]


def steps_of(problem: Problem, fused: Fused) -> list[Step]:
    box, steps = fused.box, []
    orders = [[x for x in order if box[x] > 1] for order in node_orders(problem)]
    for made, (a, b) in enumerate(problem.steps, problem.operands):
        kept = orders[made]
        if kept and kept[0] not in orders[b]:
            a, b = b, a  # neighbouring threads have neighbouring columns
        threads, spreads = {x: box[x] for x in kept}, []
        for other, most in ((b, fused.rows), (a, fused.columns)):
            free = [x for x in reversed(kept) if x not in orders[other]]
            axis = max(free, key=lambda x: min(box[x], most), default=None)
            if axis is not None:
                threads[axis] = -(-box[axis] // most)
            spreads.append(Spread(axis, 1 if axis is None else -(-box[axis] // threads[axis])))
        summed = tuple(x for x in orders[a] if x not in kept)
        steps.append(Step((a, b, made), spreads[0], spreads[1], threads, summed))
    return steps


def node_offsets(problem: Problem, sizes: Sequence[int]) -> tuple[list[int], int]:
    """Each node at the first gap that holds it, and the room that all of them need."""
    starts, live = list[int](), set[int]()
    for node, size in enumerate(sizes):
        start = 0
        for other in sorted(live, key=starts.__getitem__):
            if start + size <= starts[other]:
                break
            start = starts[other] + sizes[other]
        starts.append(start)
        live.add(node)
        if node >= problem.operands:
            live.difference_update(problem.steps[node - problem.operands])
    return starts, max(start + size for start, size in zip(starts, sizes))

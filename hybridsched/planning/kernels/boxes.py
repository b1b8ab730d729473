"""Boxes of a problem's axes that fill a tile well and are contiguous in the arrays."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from hybridsched.model.network import Shape
from hybridsched.model.problems import Axes, Problem
from hybridsched.model.tilings import VECTOR_BYTES, Product
from hybridsched.planning.kernels.pacing import paced

Part = dict[int, int]
"""A box's extents on some axes, which have 1 if they are left out."""

_RUNS = (4, 8, 12, 16, 24, 32)
_RUN_BYTES = 32  # a run of this length costs twice its bytes
_LEAST_WEIGHT = 0.15  # a small array is read many times, if only from the cache


def side_boxes(
    problem: Problem, axes: Axes, arrays: Sequence[int], targets: Iterable[int], unit: int
) -> list[Part]:
    """For each target, the best few boxes of at most that volume, on axes that two arrays share."""
    orders = [[x for x in reversed(problem.axes_of(i)) if x in axes] for i in arrays]
    volumes = [problem.volume(problem.axes_of(i)) for i in arrays]
    weights = [max(volume / max(volumes), _LEAST_WEIGHT) for volume in volumes]
    whole, chosen = problem.volume(axes), {}

    def loss(part: Part, target: int) -> float:
        volume = math.prod(part.values())
        count = math.prod(-(-problem.axes[x].extent // part.get(x, 1)) for x in axes)
        scattered = sum(w * _scatter(problem, i, part, axes) for i, w in zip(arrays, weights))
        padding = count * (volume + -volume % unit) / whole
        return padding * (1 + scattered) * (1 + 0.3 * (1 - volume / target))

    for target in paced(targets):
        parts = {
            tuple(sorted(part.items())): part
            for (first, second), run in itertools.product(
                (orders, orders[::-1]), (*(x for x in _RUNS if x < target), target)
            )
            for part in [_grown(problem, second, target, _grown(problem, first, run, {}))]
        }
        for key in sorted(parts, key=lambda key: loss(parts[key], target))[:2]:
            chosen[key] = parts[key]
        if target >= whole:
            break
    return list(chosen.values())


def shared_boxes(problem: Problem, summands: Sequence[Product], most: int) -> Iterator[Part]:
    """Boxes of the output for several summands, each twice the last, that need the fewest loads."""
    output = problem.axes_of(-1)
    free = [x for x in output if all(x in each.rows + each.columns for each in summands)]

    def loads(part: Part) -> float:
        total = 1 + _scatter(problem, -1, part, output)
        for each in summands:
            terms = problem.volume(each.depth)
            for array, mine, other in (
                (each.a, each.rows, each.columns),
                (each.b, each.columns, each.rows),
            ):
                shared = math.prod(part.get(x, 1) for x in other)
                total += terms * (1 + _scatter(problem, array, part, mine)) / shared
        return total * math.prod(
            -(-problem.axes[x].extent // n) * n / problem.axes[x].extent for x, n in part.items()
        )

    part: Part = {}
    while math.prod(part.values()) <= most:
        yield part
        grown = [part | {x: _evenly(problem, x, 2 * part.get(x, 1))} for x in free]
        grown = [each for each in grown if math.prod(each.values()) > math.prod(part.values())]
        if not grown:
            return
        part = min(grown, key=loads)


def batch_box(problem: Problem, entries: int) -> Shape:
    """About so many entries of the batch, contiguous in the output and in the largest operand."""
    largest = max(range(problem.operands), key=lambda i: problem.volume(problem.axes_of(i)))
    first, second = (
        [x for x in reversed(problem.axes_of(i)) if x in problem.batch] for i in (-1, largest)
    )
    run = entries if first[:1] == second[:1] else math.isqrt(entries)
    part = _grown(problem, second, entries, _grown(problem, first, run, {}))
    return tuple(
        part.get(x, 1) if x in problem.batch else n for x, (n, _) in enumerate(problem.axes)
    )


def as_box(problem: Problem, parts: Iterable[Part]) -> Shape:
    extents = {x: n for part in parts for x, n in part.items()}
    return tuple([extents.get(x, 1) for x in range(len(problem.axes))])


def _grown(problem: Problem, order: Sequence[int], target: int, part: Part) -> Part:
    """With more axes, in this order, while they fit the target."""
    part = dict(part)
    for x in order:
        if x not in part and (room := target // math.prod(part.values())) > 1:
            part[x] = _evenly(problem, x, room)
    return part


def _evenly(problem: Problem, axis: int, most: int) -> int:
    """The least extent that needs no more boxes than `most` does, and keeps vectors aligned."""
    extent, strides = problem.axes[axis]
    unit = math.gcd(VECTOR_BYTES // problem.dtype.itemsize, extent) if 1 in strides else 1
    unit = unit if unit <= most else 1
    count = -(-extent // (most // unit * unit))
    return -(-extent // (count * unit)) * unit


def _scatter(problem: Problem, array: int, part: Part, axes: Axes) -> float:
    """What short runs add to an array's bytes. Axes outside `axes` count as 32 long at most."""
    run = 1
    for x in reversed(problem.axes_of(array)):
        extent, strides = problem.axes[x]
        if abs(strides[array]) != run:
            break
        run *= part.get(x, 1) if x in axes else min(extent, 32)
    return _RUN_BYTES / (run * problem.dtype.itemsize)

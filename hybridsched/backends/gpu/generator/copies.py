"""Copies a box between an array and shared memory, with every offset a constant.

A block's threads form a smaller box, which they move over the whole in rounds. Each thread works
out one address on each side, and the rounds add constants to it.
"""

import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from hybridsched.backends.gpu.generator.source import digits, offset
from hybridsched.model.network import Shape
from hybridsched.model.problems import Problem
from hybridsched.model.tilings import VECTOR_BYTES

_LINE_BYTES = 128


class _Run(NamedTuple):
    extent: int
    stride: int
    shared_stride: int
    skip: str | None
    """How many of its first indices are not live, if any may be."""

    def goes_on_in(self, outer: "_Run") -> bool:
        ends = self.extent * self.stride, self.extent * self.shared_stride
        return not self.skip and (outer.stride, outer.shared_stride) == ends


def load(
    problem: Problem, array: int, box: Shape, shared: Mapping[int, int], threads: int
) -> list[str]:
    """Statements that start to fill `tile` from the box at `place`, if that `is_wanted`.

    Terms that the box before has had become zero.
    """

    def copy(width: int, near: str, far: str, mine: list[str], live: list[str]) -> str:
        return f"start_copy<{width}>({near}, {far}, {_all(['is_wanted', *mine])}, {_all(live)});"

    summed = set(problem.axes_of(array)).difference(problem.axes_of(-1))
    origin = f"arrays.operand[{array}] + place.at[{array}]"
    return _walk(problem, array, box, shared, threads, summed, origin, copy)


def store(problem: Problem, box: Shape, shared: Mapping[int, int], threads: int) -> list[str]:
    """Statements that write `tile` to `output`, or with `ADDS` add it."""

    def copy(width: int, near: str, far: str, mine: list[str], live: list[str]) -> str:
        values = f"*(const Vector<{width}>*)({near})"
        return f"if ({_all(mine + live)}) store<ADDS, STREAMS>({far}, {values});"

    return _walk(problem, -1, box, shared, threads, problem.axes_of(-1), "output", copy)


def vector_width(problem: Problem, array: int, box: Shape, run: Sequence[int]) -> int:
    """The elements that are aligned together in every box, along axes that are contiguous."""
    if not run or problem.axes[run[0]].strides[array] != 1:
        return 1
    steps = [math.prod(box[x] for x in run)]
    for x in problem.axes_of(array):
        extent, stride = problem.axes[x].extent, problem.axes[x].strides[array]
        if x not in run and box[x] > 1:
            steps.append(stride)
        if box[x] < extent:
            steps += [box[x] * stride, extent * stride]
    return math.gcd(VECTOR_BYTES // problem.dtype.itemsize, *steps)


def _walk(
    problem: Problem,
    array: int,
    box: Shape,
    shared: Mapping[int, int],
    threads: int,
    masked: Container[int],
    origin: str,
    copy: Callable[[int, str, str, list[str], list[str]], str],
) -> list[str]:
    runs, width = _runs(problem, array, box, shared, masked)
    lanes = _lanes(runs, threads, width, problem.dtype.itemsize)
    body = [
        *digits("threadIdx.x", lanes),
        f"auto* const near = tile + {offset((x.shared_stride for x in runs), kind='int')};",
        f"auto* const far = {origin} + ({offset(x.stride for x in runs)});",
    ]
    works = [f"threadIdx.x < {math.prod(lanes)}"] * (math.prod(lanes) < threads)
    rounds = [range(0, run.extent, count) for run, count in zip(runs, lanes)]
    for starts in itertools.product(*reversed(rounds)):
        moves = list(enumerate(zip(runs, lanes, reversed(starts))))
        inside = [f"i{i} < {x.extent - at}" for i, (x, n, at) in moves if at + n > x.extent]
        live = [f"i{i} + {at} >= {x.skip}" for i, (x, _, at) in moves if x.skip]
        near = f"near + {sum(x.shared_stride * at for _, (x, _, at) in moves)}"
        far = f"far + {sum(x.stride * at for _, (x, _, at) in moves)}"
        body.append(copy(width, near, far, works + inside, live))
    return body


def _all(conditions: Sequence[str]) -> str:
    return " && ".join(conditions) or "true"


def _runs(
    problem: Problem, array: int, box: Shape, shared: Mapping[int, int], masked: Container[int]
) -> tuple[list[_Run], int]:
    """Innermost first, merged where both sides are contiguous. The first counts in vectors."""
    runs, first = list[_Run](), list[int]()
    for x in reversed(problem.axes_of(array)):
        if box[x] == 1:
            continue
        is_masked = x in masked and problem.axes[x].extent % box[x]
        skip = f"place.skip[{x}]" if is_masked else None
        run = _Run(box[x], problem.axes[x].strides[array], shared[x], skip)
        if runs and runs[-1].goes_on_in(run):
            last = runs.pop()
            run = last._replace(
                extent=last.extent * box[x], skip=skip and f"{skip} * {last.extent}"
            )
        runs.append(run)
        first += [x] * (len(runs) == 1)
    if not runs or runs[0].shared_stride != 1:
        return runs, 1
    extent, stride, _, skip = runs[0]
    width = vector_width(problem, array, box, first)
    width = math.gcd(width, *(x.shared_stride for x in runs[1:]))
    runs[0] = _Run(extent // width, stride * width, width, skip and f"{skip} / {width}")
    return runs, width


def _lanes(runs: Sequence[_Run], threads: int, width: int, itemsize: int) -> list[int]:
    """The threads along each run: few rounds, in which neighbours touch neighbouring bytes."""
    # By the threads that are left: the rounds, the contiguous elements, whether those go on.
    states: dict[tuple[int, int, bool], tuple[int, list[int]]] = {(threads, width, True): (1, [])}
    for run in runs:
        before, states = states, {}
        for (left, length, is_open), (rounds, lanes) in before.items():
            most = min(left, run.extent)
            evenly = {-(-run.extent // -(-run.extent // n)) for n in range(1, most + 1)}
            for count in sorted(evenly | {most}, reverse=True):
                goes_on = is_open and run.stride == length
                longer = length * count if goes_on else length
                key = left // count, longer, goes_on and count == run.extent
                total = rounds * -(-run.extent // count)
                if key not in states or total < states[key][0]:
                    states[key] = total, [*lanes, count]

    def cost(key: tuple[int, int, bool]) -> float:
        return states[key][0] * (1 + _LINE_BYTES / 2 / (key[1] * itemsize))

    return states[min(states, key=cost)][1]

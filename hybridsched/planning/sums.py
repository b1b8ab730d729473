"""Finds the links of a chain that one generated kernel could sum, writing their output once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybridsched.cost.operation import Operand
from hybridsched.cost.profile import Device
from hybridsched.cost.shortcuts import generated_s, is_worth_a_try
from hybridsched.model.dtypes import BLAS_DTYPES
from hybridsched.model.network import volume
from hybridsched.model.problems import Problem, fused_axes

if TYPE_CHECKING:
    from hybridsched.planning.chain import Link

_MOST_SUMMANDS = 9  # each has code of its own, which takes a fifth of a second to compile
_LEAST_ELEMENTS = 2**18  # a smaller output stays in the cache from term to term


@dataclass(frozen=True)
class Summed:
    """Its problem's operands are those of the links, in their order."""

    problem: Problem
    library_s: float
    saving_s: float


def find_sums(
    links: Sequence["Link"], arrays: Sequence[tuple[Operand, ...]], device: Device
) -> dict[int, Summed]:
    """By their first links. `arrays` are each link's, as they lie on the GPU `device`."""
    runs: list[list[int]] = []
    for number, link in enumerate(links):
        if not _is_summand(link, arrays[number], device):
            continue
        follows = runs and runs[-1][-1] == number - 1 and len(runs[-1]) < _MOST_SUMMANDS
        if follows and link.work.adds and link.uses[-1] == links[number - 1].uses[-1]:
            runs[-1].append(number)
        else:
            runs.append([number])
    sums = {}
    for run in (each for each in runs if len(each) > 1):
        problem = _problem([(links[i], arrays[i]) for i in run])
        library_s = sum(links[i].work.demand(device, arrays[i]).compute_s for i in run)
        seconds = generated_s(problem, device.profile)
        if is_worth_a_try(library_s, seconds, device.profile):
            sums[run[0]] = Summed(problem, library_s, library_s - seconds)
    return sums


def _is_summand(link: "Link", arrays: Sequence[Operand], device: Device) -> bool:
    """A product of two arrays, perhaps times some numbers, with everything in place."""
    work, terms = link.work, link.work.tree.array_terms
    if volume(terms[-1], work.sizes) < _LEAST_ELEMENTS or len(terms) < 3 or any(terms[2:-1]):
        return False
    if work.dtype not in BLAS_DTYPES or work.conjugated:
        return False
    return all(
        each.dtype == work.dtype
        and device.name in each.homes
        and each.strides is not None
        and all(
            stride and sum(x in other for other in terms) > 1
            for x, stride in zip(term, each.strides)
            if work.sizes[x] > 1
        )
        for each, term in zip(arrays, terms)
    )


def _problem(links: Sequence[tuple["Link", Sequence[Operand]]]) -> Problem:
    """The output's labels become its axes' numbers, and each link's summed ones get new ones."""
    (first, arrays), layouts, summands = links[0], list[dict[int, int]](), []
    sizes, output = list(first.work.shape), dict(enumerate(arrays[-1].strides or ()))
    for (work, _), arrays in links:
        *terms, kept = work.tree.array_terms
        numbers = {x: i for i, x in enumerate(kept)}
        for x in (*terms[0], *terms[1]):
            if x not in numbers:
                numbers[x] = len(sizes)
                sizes.append(work.sizes[x])
        summands.append(tuple(range(len(layouts), len(layouts) + len(terms))))
        for term, each in zip(terms, arrays):
            layouts.append({numbers[x]: stride for x, stride in zip(term, each.strides or ())})
    axes = fused_axes([*layouts, output], tuple(sizes))
    return Problem(first.work.dtype, axes, summands=tuple(summands))

"""Finds the runs of a program's launches that one generated kernel could replace."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hybridsched.cost.predict import kernel_s
from hybridsched.cost.profile import Profile
from hybridsched.cost.shortcuts import generated_s, is_worth_a_try
from hybridsched.model.dtypes import BLAS_DTYPES, DType
from hybridsched.model.network import Shape, volume
from hybridsched.model.problems import Problem, fused_axes
from hybridsched.model.program import Address, Shortcut
from hybridsched.planning.drafts import Draft, Tensor, last_readers

LEAST_MULTIPLY_ADDS = 2**14
"""A smaller step takes no longer than calling it does."""
_MOST_OPERANDS = 12  # of a fused chain


@dataclass(frozen=True)
class Span:
    """The launches from `first` up to `stop`, which make `result` out of `sources` alone."""

    first: int
    stop: int
    sources: tuple[Tensor, ...]
    result: Tensor
    problem: Problem
    library_s: float
    generated_s: float

    def shortcut(self, addresses: Sequence[Address]) -> Shortcut:
        times = self.library_s, self.generated_s
        return Shortcut(self.first, self.stop, self.problem, tuple(addresses), *times)


def find_spans(
    launches: Sequence[Sequence[Draft]],
    level_of: Mapping[Tensor, int],
    sizes: Shape,
    dtype: DType,
    profile: Profile,
) -> list[Span]:
    """Each large step with its permutations, and chains of steps whose entries fit on chip."""
    if dtype not in BLAS_DTYPES:
        return []
    spans, last_read = list[Span](), last_readers(launches)

    def spanning(first: int, stop: int) -> Span | None:
        if any(last_read.get(draft.c, 0) >= stop for (draft,) in launches[first : stop - 1]):
            return None  # a later launch needs what the kernel would skip
        return _span(launches, first, stop, sizes, dtype, profile)

    for first, stop in _steps(launches, level_of, sizes):
        if profile.kind == "cpu":  # its kernels need a batch, which a later sum would take away
            stop = next((i for i in range(first + 1, stop) if _only_sums(launches[i][0])), stop)
        if (span := spanning(first, stop)) is None:
            continue
        while spans and spans[-1].stop == span.first and spans[-1].result in span.sources:
            before = spans[-1]
            if level_of[before.result] != level_of[span.result]:
                break
            chain = spanning(before.first, stop)
            apart_s = sum(min(x.library_s, x.generated_s) for x in (before, span))
            if chain is None or chain.generated_s >= apart_s:
                break
            span = chain
            spans.pop()
        spans.append(span)
    return [x for x in spans if is_worth_a_try(x.library_s, x.generated_s, profile)]


def _steps(
    launches: Sequence[Sequence[Draft]], level_of: Mapping[Tensor, int], sizes: Shape
) -> Iterator[tuple[int, int]]:
    def step_of(number: int) -> object:
        draft, *others = launches[number]
        return number if others else (draft.step, level_of[draft.c])

    for step, numbers in itertools.groupby(range(len(launches)), step_of):
        if isinstance(step, tuple):
            run = list(numbers)
            drafts = (launches[number][0] for number in run)
            work = (volume(list({*x.a.labels, *x.b.labels}), sizes) for x in drafts if x.b)
            if max(work, default=0) >= LEAST_MULTIPLY_ADDS:
                yield run[0], run[-1] + 1


def _only_sums(draft: Draft) -> bool:
    return draft.b is None and len(draft.c.labels) < len(draft.a.labels)


def _span(
    launches: Sequence[Sequence[Draft]],
    first: int,
    stop: int,
    sizes: Shape,
    dtype: DType,
    profile: Profile,
) -> Span | None:
    drafts = [draft for (draft,) in launches[first:stop]]
    made, result = {draft.c for draft in drafts}, drafts[-1].c
    read = [x for draft in drafts for x in draft.sources]
    # Operands come in their own order, so that the problem does not depend on the route.
    sources = tuple(sorted((x for x in read if x not in made), key=lambda x: x.buffer or 0))
    if made.difference(read) != {result} or len(sources) > _MOST_OPERANDS:
        return None
    if any(x.splits > 1 for x in (*sources, result)):
        return None
    node, steps = {tensor: i for i, tensor in enumerate(sources)}, []
    for draft in drafts:
        if draft.b is not None:
            pair = node[draft.a], node[draft.b]
            steps.append((min(pair), max(pair)))
        node[draft.c] = len(sources) + len(steps) - 1 if draft.b else node[draft.a]
    layouts = [x.final_layout(sizes) for x in (*sources, result)]
    axes = fused_axes(layouts, sizes)
    # Labels that one array sums alone, and broadcasts, are better served by what was drafted.
    if not all(all(x.values()) for x in layouts) or any(
        sum(map(bool, axis.strides)) < 2 for axis in axes
    ):
        return None
    problem = Problem(dtype, axes, tuple(steps))
    library_s = sum(kernel_s(draft.kernel(sizes), dtype, profile) for draft in drafts)
    return Span(first, stop, sources, result, problem, library_s, generated_s(problem, profile))

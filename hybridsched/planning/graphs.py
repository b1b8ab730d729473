"""Ways to make coarse tasks of a contraction: whole, in slices and tiles, or by subtrees."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hybridsched.cost.operation import Graph, Operand, Operation, Task
from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Profile
from hybridsched.model.network import Shape, dense_strides, volume
from hybridsched.model.routine import Cut, lengths, pieces, region_of, resized
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.cutting import Cutter
from hybridsched.planning.tree import Tree

LONGEST_TASK_S = 2.0
"""Longer tasks are cut, if that is cheap, so that progress shows and a lost worker costs little."""
MOST_TASKS = 256
SUM_BYTES_PER_S = 2e9  # writing a partial result to host memory and adding it up


@dataclass(frozen=True)
class _Stage:
    """A connected part of the tree, which reads `sources` and makes `target`."""

    name: str
    work: Contraction
    sources: tuple[int, ...]
    target: int


def least_task_s(workers: int) -> float:
    """Dask takes 2 ms a task, and its scheduler must keep up with every worker."""
    return max(0.02, 0.01 * workers)


def most_tasks(workers: int) -> int:
    """For one contraction or part of a tree. Further slices are pieces of these tasks."""
    return MOST_TASKS * -(-workers // 64)


def whole_graph(work: Operation, arrays: tuple[Operand, ...]) -> Graph:
    target, region = len(arrays) - 1, (slice(None),) * len(work.shape)
    sources, regions = tuple(range(target)), (None,) * target
    task = Task(getattr(work, "name", "network"), work, sources, regions, target, region, arrays)
    return Graph((task,), {target: work.shape}, (target,))


@functools.singledispatch
def cut_graphs(
    work: Operation, arrays: tuple[Operand, ...], profile: Profile, workers: int, whole_s: float
) -> Iterator[Graph]:
    """The graphs worth routing on this many devices, of which the fastest takes `whole_s`.

    Each kind of operation that can be cut registers its own way.
    """
    return iter(())


@cut_graphs.register
def _cut_contraction(
    work: Contraction, arrays: tuple[Operand, ...], profile: Profile, workers: int, whole_s: float
) -> Iterator[Graph]:
    grain_s = least_task_s(workers)
    scale = whole_s / Cutter(work.tree, work.sizes, work.dtype, profile).total_s

    def cuts_for(stage: _Stage, per_worker: int) -> tuple[Cut, ...]:
        cutter = Cutter(stage.work.tree, work.sizes, work.dtype, profile)
        stage_s = scale * cutter.total_s
        parts = max(workers * per_worker, stage_s / LONGEST_TASK_S)
        cutter.share(int(min(parts, stage_s / grain_s, most_tasks(workers))), SUM_BYTES_PER_S)
        return cutter.cuts

    seen: list[object] = [[()]]
    stagings = [[_whole(work)]]
    if len(stages := _stages(work, profile, grain_s)) > 1:
        yield _graph(work, arrays, [(stage, ()) for stage in stages])
        stagings.append(stages)
    for stages in stagings:
        for per_worker in (1, 4):  # few tasks for equal devices, more to balance unequal ones
            cuts = [cuts_for(stage, per_worker) for stage in stages]
            if any(cuts) and cuts not in seen:
                seen.append(cuts)
                yield _graph(work, arrays, list(zip(stages, cuts)))


def _whole(work: Contraction) -> _Stage:
    return _Stage("network", work, tuple(range(work.tree.leaves)), len(work.tree.terms))


def _stages(work: Contraction, profile: Profile, grain_s: float) -> list[_Stage]:
    """Part the tree below large steps and wherever two costly subtrees meet."""
    tree, sizes, n = work.tree, work.sizes, work.tree.leaves
    rate = multiply_add_rate(work.dtype, profile)
    step_s = [min(volume(tree.involved(i), sizes), 10**250) / rate for i in range(n - 1)]
    grain_s = max(grain_s, sum(step_s) / 32)
    below_s, open_s = [0.0] * n, [0.0] * n  # under each node: in all, and in no stage yet
    roots = set()
    for step, pair in enumerate(tree.steps):
        costly = [child for child in pair if open_s[child] >= grain_s]
        if step_s[step] >= grain_s or all(below_s[child] >= grain_s for child in pair):
            roots.update(costly)
        below_s.append(step_s[step] + sum(below_s[child] for child in pair))
        open_s.append(step_s[step] + sum(open_s[child] for child in pair if child not in roots))
    last = len(tree.terms) - 1
    if not roots:
        return []
    return [_stage(work, root, roots, root == last) for root in (*sorted(roots), last)]


def _stage(work: Contraction, root: int, roots: set[int], is_last: bool) -> _Stage:
    tree, n = work.tree, work.tree.leaves
    sources, inner, pending = [], [], [root]
    while pending:
        node = pending.pop()
        if node < n or (node != root and node in roots):
            sources.append(node)
        else:
            inner.append(node)
            pending.extend(tree.steps[node - n])
    nodes = sorted(sources) + sorted(inner)
    number = {node: i for i, node in enumerate(nodes)}
    pairs = (tree.steps[node - n] for node in sorted(inner))
    steps = tuple((number[left], number[right]) for left, right in pairs)
    subtree = Tree(tuple(tree.terms[node] for node in nodes), steps, tree.terms[root], tree.slices)
    part = Contraction(subtree, work.sizes, work.dtype)
    return _Stage("root" if is_last else "subtree", part, tuple(sorted(sources)), root)


def _graph(
    work: Contraction,
    arrays: tuple[Operand, ...],
    stages: Sequence[tuple[_Stage, tuple[Cut, ...]]],
) -> Graph:
    known = dict(enumerate(arrays[:-1]))
    tasks: list[Task] = []
    terms = work.tree.terms[: work.tree.leaves]
    shapes = {i: tuple(work.sizes[label] for label in term) for i, term in enumerate(terms)}
    host_elements = 0
    for stage, cuts in stages:
        shape = shapes[stage.target] = stage.work.shape
        if stage is stages[-1][0]:
            known[stage.target] = arrays[-1]
        else:
            known[stage.target] = Operand(work.dtype, dense_strides(shape))
            host_elements += volume(stage.work.tree.output, work.sizes)
        for task in _tasks(stage, cuts, known):
            tasks.append(task)
            shape = task.operation.shape
            host_elements += (task.name == "slices") * volume(range(len(shape)), shape)
    return Graph(tuple(tasks), shapes, (tasks[-1].target,), host_elements * work.dtype.itemsize)


def _tasks(stage: _Stage, cuts: tuple[Cut, ...], known: dict[int, Operand]) -> Iterator[Task]:
    work, tree = stage.work, stage.work.tree
    labels = {cut.label for cut in cuts}
    is_partial = not labels.issubset(tree.output)
    name = "slices" if is_partial else "tile" if cuts else stage.name
    inputs = tuple(known[source] for source in stage.sources)
    operations: dict[Shape, Contraction] = {(): work}
    for piece in pieces(cuts):
        extents = lengths(piece)
        if extents not in operations:
            operations[extents] = Contraction(tree, resized(work.sizes, cuts, extents), work.dtype)
        operation = operations[extents]
        output = known[stage.target]
        if is_partial:
            output = Operand(work.dtype, dense_strides(operation.shape))
        regions = tuple(
            None if labels.isdisjoint(term) else region_of(term, cuts, piece)
            for term in tree.terms[: tree.leaves]
        )
        region = region_of(tree.output, cuts, piece)
        arrays = (*inputs, output)
        yield Task(name, operation, stage.sources, regions, stage.target, region, arrays)

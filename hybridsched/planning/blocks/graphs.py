"""Tasks of a block contraction: groups of the result's blocks, or parts of its sums."""

from collections.abc import Iterator

from hybridsched.cost.operation import Graph, Operand, Task
from hybridsched.cost.profile import Profile
from hybridsched.planning.blocks.contraction import BlockContraction, run_s
from hybridsched.planning.blocks.parts import Part
from hybridsched.planning.graphs import LONGEST_TASK_S, cut_graphs, least_task_s, most_tasks

_Timed = tuple[float, BlockContraction]
_USEFUL_SHARE = 0.9  # of a task's time, that its longer half may take
_FEW_BLOCKS = 4


@cut_graphs.register
def _cut_graphs(
    work: BlockContraction,
    arrays: tuple[Operand, ...],
    profile: Profile,
    workers: int,
    whole_s: float,
) -> Iterator[Graph]:
    """The longest task is halved again and again, so that large blocks part from small ones."""
    tasks, settled = [(run_s(work, profile), work)], list[_Timed]()
    grain_s = least_task_s(workers) * tasks[0][0] / whole_s
    by_blocks = work.part.last - work.part.first >= _FEW_BLOCKS or not work.part.is_one_network
    yielded = 1
    for per_worker in (1, 4):  # few tasks for equal devices, more to balance unequal ones
        wanted = min(max(workers * per_worker, whole_s / LONGEST_TASK_S), most_tasks(workers))
        while tasks and len(tasks) + len(settled) < wanted:
            seconds, longest = tasks.pop()
            halves = _halves(longest, profile, by_blocks) if seconds > 2 * grain_s else []
            if halves and max(each[0] for each in halves) < _USEFUL_SHARE * seconds:
                tasks = sorted(tasks + halves, key=lambda each: each[0])
            else:
                settled.append((seconds, longest))
        if len(tasks) + len(settled) > yielded:
            yielded = len(tasks) + len(settled)
            yield _graph(work, arrays, sorted(tasks + settled, key=lambda each: -each[0]))


def _halves(work: BlockContraction, profile: Profile, by_blocks: bool) -> list[_Timed]:
    ways: list[tuple[Part, Part] | None] = [work.part.by_blocks()]
    if not by_blocks:
        ways = [halves for _, halves in work.part.by_labels(work.sizing)]
    works = [[BlockContraction(part, work.dtype) for part in way] for way in ways if way]
    timed = [[(run_s(x, profile), x) for x in way] for way in works if all(x.shape[0] for x in way)]
    return min(timed, key=lambda way: max(each[0] for each in way), default=[])


def _graph(work: BlockContraction, arrays: tuple[Operand, ...], parts: list[_Timed]) -> Graph:
    sources, target = tuple(range(len(arrays) - 1)), len(arrays) - 1
    tasks = [
        Task(
            "slices" if each.part.has_windows else "tile",
            *(each, sources, (None,) * target, target, (each.part.region,)),
            arrays,
        )
        for _, each in parts
    ]
    partial_bytes = sum(x.part.has_windows for _, x in parts) * work.shape[0] * work.dtype.itemsize
    return Graph(tuple(tasks), {target: work.shape}, (target,), partial_bytes)

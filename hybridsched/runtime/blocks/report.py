"""The report of a block contraction."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from hybridsched.model.blocks.jobs import PLACE, STEP
from hybridsched.model.blocks.program import BATCHES, COLUMNS, DEPTH, KERNEL_NAMES, ROWS, TERMS
from hybridsched.planning.blocks.contraction import BlockContraction
from hybridsched.planning.blocks.skeleton import LEFT, MADE, RIGHT
from hybridsched.runtime.blocks.batch import Batch
from hybridsched.runtime.display.layout import Wire
from hybridsched.runtime.report import Report, StepRecord, make_report, term_text
from hybridsched.scheduling.router import Route, Schedule


def block_report(
    batch: Batch, schedule: Schedule | None, task_s: Mapping[int, float], actual_s: float | None
) -> Report:
    report = make_report(batch.networks[0].expression, batch.dtype, schedule, task_s, actual_s)
    if schedule is None:
        return report
    work = schedule.graph.tasks[0].operation
    assert isinstance(work, BlockContraction)
    steps, device = tuple(_steps(batch, work, schedule.routes[0])), schedule.routes[0].device
    nodes = work.skeleton.steps[: len(steps), [LEFT, RIGHT, MADE]].tolist()
    wires = [Wire(device.name, device.kind, pair, made) for *pair, made in nodes]
    return replace(report, steps=steps, _step_wires=tuple(wires * (len(batch.networks) == 1)))


def _steps(batch: Batch, work: BlockContraction, route: Route) -> Iterator[StepRecord]:
    """Of the first task, uncut. Steps that share a launch share its time by their work."""
    if (tiling := work.tiling(route.device.profile)) is None:
        return
    words, index, count = tiling.jobs.words, tiling.jobs.index, len(work.skeleton.terms)
    fields = words[index[:, PLACE, None] + [ROWS, COLUMNS, BATCHES, DEPTH, TERMS]].astype(float)
    seconds, kernels = np.zeros(count), [list[str]() for _ in range(count)]
    for launch, launch_s, tiles in zip(tiling.launches, tiling.launch_s, tiling.counts):
        jobs = launch.first_job + np.flatnonzero(tiles)
        shares = np.bincount(index[jobs, STEP], fields[jobs, :4].prod(axis=1) + 1, count)
        seconds += launch_s * shares / shares.sum()
        for step in np.flatnonzero(shares).tolist():
            kernels[step].append(KERNEL_NAMES[launch.kernel])
    pairs, blocks = (np.bincount(index[:, STEP], x, count) for x in (fields[:, 4], None))
    for step, terms in enumerate(work.skeleton.terms):
        names = batch.networks[terms.network].expression.names
        left, right, result = (term_text(each, names) for each in terms[1:])
        used = f"{' + '.join(kernels[step])}: {pairs[step]:,.0f} pairs, {blocks[step]:,} blocks"
        done = int(work.sizing.step_multiply_adds[step])
        text = f"{left},{right}->{result}"
        yield StepRecord(0, step, text, used, route.device.name, done, float(seconds[step]))

"""What was planned and what happened, as records and as tables."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from hybridsched.cost.shortcuts import taken
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Expression, Shape, Term
from hybridsched.model.program import kernel_name
from hybridsched.model.units import format_bytes, format_seconds
from hybridsched.planning.compiler import step_costs
from hybridsched.planning.contraction import Contraction
from hybridsched.runtime.display.layout import Wire
from hybridsched.runtime.display.text import Sheet, more
from hybridsched.runtime.display.text import printable as printable
from hybridsched.scheduling.router import Route, Schedule

_SHOWN_STEPS, _SHOWN_TASKS, _SHOWN_LABELS = 12, 24, 6


@dataclass(frozen=True)
class StepRecord:
    """One pairwise step, in all the pieces of the first task that runs it."""

    task: int
    step: int
    contraction: str
    kernels: str
    device: str
    multiply_adds: int
    predicted_s: float


@dataclass(frozen=True)
class TaskRecord:
    name: str
    device: str
    pieces: int
    predicted_s: float
    actual_s: float | None
    compute_s: float
    transfer_s: float
    bytes_in: int
    bytes_out: int
    rejected: dict[str, str]
    """Why each other device lost."""


@dataclass(frozen=True, repr=False)
class Report:
    simulated: ClassVar[bool] = False
    operands: int
    shape: Shape
    dtype: str
    multiply_adds: int
    peak_bytes: int
    predicted_s: float
    actual_s: float | None
    steps: tuple[StepRecord, ...]
    tasks: tuple[TaskRecord, ...]
    _task_wires: tuple[Wire, ...] = field(default=(), kw_only=True, compare=False)
    _step_wires: tuple[Wire, ...] = field(default=(), kw_only=True, compare=False)
    """For pictures: one for each task or step, or none. Steps have them if they are one tree."""

    def to_dict(self) -> dict[str, Any]:
        record = dataclasses.asdict(dataclasses.replace(self, _task_wires=(), _step_wires=()))
        del record["_task_wires"], record["_step_wires"]
        return record

    def __repr__(self) -> str:
        head = f"predicted {format_seconds(self.predicted_s)}, actual {_seconds(self.actual_s)}"
        if self.operands:
            peak = format_bytes(self.peak_bytes)
            head = f"{_count(self.multiply_adds)} multiply-adds, peak {peak}, {head}"
        head = f"{self._subject()}: {head}"
        if self.operands and not self.tasks:
            return f"{head}\nAn extent is zero or no blocks meet, so there is nothing to compute."
        sheets = self._sheets().values()
        return "\n\n".join((head, *(f"{table(x.head, x.rows)}\n{x.more}".rstrip() for x in sheets)))

    def _repr_html_(self) -> str:
        from hybridsched.runtime.display.pages import report_page

        return report_page(self)

    def _subject(self) -> str:
        if not self.operands:
            return "a function"
        return f"{self.operands} tensors -> {self.dtype}{list(self.shape)}"

    def _totals(self) -> dict[str, str]:
        times = {"predicted": _seconds(self.predicted_s), "actual": _seconds(self.actual_s)}
        sizes = {"multiply-adds": _count(self.multiply_adds), "peak": format_bytes(self.peak_bytes)}
        return sizes | times if self.operands else times

    def _sheets(self) -> dict[str, Sheet]:
        steps = {"Steps": self._step_sheet()} if self.steps else {}
        return steps | {"Tasks": self._task_sheet()} if self.tasks else steps

    def _step_sheet(self) -> Sheet:
        slowest = sorted(self.steps, key=lambda each: -each.predicted_s)[:_SHOWN_STEPS]
        rows = [
            (
                x.task,
                x.step,
                x.contraction,
                x.kernels,
                x.device,
                _count(x.multiply_adds),
                _seconds(x.predicted_s),
            )
            for x in sorted(slowest, key=lambda each: (each.task, each.step))
        ]
        head = ("task", "step", "contraction", "kernels", "device", "multiply-adds", "predicted")
        return Sheet(head, rows, more(len(self.steps) - len(rows), "quicker steps"))

    def _task_sheet(self) -> Sheet:
        rows = [
            (
                *(number, x.name, x.device, _count(x.pieces)),
                *(_seconds(x.predicted_s), _seconds(x.actual_s)),
                *(format_bytes(x.bytes_in), format_bytes(x.bytes_out)),
                "; ".join(f"{name}: {why}" for name, why in list(x.rejected.items())[:4]),
            )
            for number, x in enumerate(self.tasks[:_SHOWN_TASKS])
        ]
        head = ("task", "name", "device", "pieces", "predicted", "actual", "bytes in", "bytes out")
        rest = more(len(self.tasks) - len(rows), "tasks")
        return Sheet((*head, "why not elsewhere"), rows, rest)


def make_report(
    expression: Expression,
    dtype: DType,
    schedule: Schedule | None,
    task_s: Mapping[int, float],
    actual_s: float | None,
) -> Report:
    steps: list[StepRecord] = []
    routed, targets = zip(schedule.graph.tasks, schedule.routes) if schedule else (), set()
    for number, (task, route) in enumerate(routed):
        if task.target not in targets and isinstance(task.operation, Contraction):
            targets.add(task.target)
            steps += _steps(number, task.operation, route, expression.names)
    operands, shape = len(expression.shapes), expression.network.shape
    report = graph_report(operands, shape, dtype, schedule, task_s, actual_s)
    wires: tuple[Wire, ...] = ()
    if schedule and len(targets) == 1 and steps:
        work = schedule.graph.tasks[steps[0].task].operation
        assert isinstance(work, Contraction)
        tree, device = work.tree, schedule.routes[steps[0].task].device
        if len(steps) == len(tree.steps):
            made = enumerate(tree.steps, tree.leaves)
            wires = tuple(Wire(device.name, device.kind, pair, node) for node, pair in made)
    return dataclasses.replace(report, steps=tuple(steps), _step_wires=wires)


def graph_report(
    operands: int,
    shape: Shape,
    dtype: DType,
    schedule: Schedule | None,
    task_s: Mapping[int, float],
    actual_s: float | None,
) -> Report:
    """Without steps. The shape and the dtype are those of the first result."""
    routed = [*zip(schedule.graph.tasks, schedule.routes)] if schedule else []
    return Report(
        operands=operands,
        shape=shape,
        dtype=str(dtype),
        multiply_adds=schedule.multiply_adds if schedule else 0,
        peak_bytes=schedule.peak_bytes if schedule else 0,
        predicted_s=schedule.predicted_s if schedule else 0.0,
        actual_s=actual_s,
        steps=(),
        tasks=tuple(_task_record(x.name, y, task_s.get(i)) for i, (x, y) in enumerate(routed)),
        _task_wires=tuple(
            Wire(y.device.name, y.device.kind, x.sources, x.target) for x, y in routed
        ),
    )


def function_report(
    schedule: Schedule | None, task_s: Mapping[int, float], actual_s: float | None
) -> Report:
    """It has no operands or steps that we know of."""
    return graph_report(0, (), np.dtype(object), schedule, task_s, actual_s)


def table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Plain text, with control characters in the cells written out."""
    cells = [[printable(str(cell)) for cell in row] for row in (head, *rows)]
    widths = [max(len(row[i]) for row in cells) for i in range(len(head))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _task_record(name: str, route: Route, actual_s: float | None) -> TaskRecord:
    demand = route.demand
    return TaskRecord(
        name=name,
        device=route.device.name,
        pieces=demand.pieces,
        predicted_s=route.predicted_s,
        actual_s=actual_s,
        compute_s=demand.compute_s,
        transfer_s=demand.transfer_s,
        bytes_in=demand.bytes_in,
        bytes_out=demand.bytes_out,
        rejected=dict(route.rejected),
    )


def _steps(
    task: int, work: Contraction, route: Route, names: Sequence[Hashable]
) -> Iterator[StepRecord]:
    routine, tree = work.routine(route.device, route.arrays), work.tree
    kernels: dict[int, list[str]] = {}
    program, on_gpu = routine.program, route.device.kind == "gpu"
    for each in (each for launch in program.launches for each in launch):
        kernels.setdefault(each.step, []).append(kernel_name(each.kernel, on_gpu))
    for shortcut, tuned in taken(program, route.device.profile):
        for each, *_ in program.launches[shortcut.first : shortcut.stop]:
            kernels[each.step] = [tuned.kernel]
    for step, cost in sorted(step_costs(work, routine, route.device.profile).items()):
        inputs = [tree.terms[node] for node in (tree.steps[step] if tree.steps else (0,))]
        result = tree.terms[tree.leaves + step] if tree.steps else tree.output
        text = f"{','.join(term_text(term, names) for term in inputs)}->{term_text(result, names)}"
        used = " + ".join(kernels.get(step, ())) + (
            f", {_count(cost.runs)} times" if cost.runs > 1 else ""
        )
        yield StepRecord(
            task, step, text, used, route.device.name, cost.multiply_adds, cost.seconds
        )


def term_text(term: Term, names: Sequence[Hashable]) -> str:
    words = [str(names[label]) for label in term]
    if all(len(word) == 1 and word.isalpha() for word in words):
        return "".join(words)
    text = " ".join(words)
    return (
        f"({text})" if len(words) <= _SHOWN_LABELS and len(text) < 24 else f"({len(words)} labels)"
    )


def _count(number: int) -> str:
    return f"{number:,}" if number < 10**6 else f"{min(number, 10**300):.3g}"


def _seconds(seconds: float | None) -> str:
    return "-" if seconds is None else format_seconds(seconds)

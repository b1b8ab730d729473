"""Tunes a call's steps ahead of its runs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from hybridsched.cost.operation import Operand
from hybridsched.cost.profile import Device
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.network import dense_strides
from hybridsched.model.program import Program, Shortcut
from hybridsched.planning.contraction import Contraction
from hybridsched.runtime import placement
from hybridsched.runtime.call import Call
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.report import term_text
from hybridsched.runtime.tuning.records import Choices, tuning_mode


@dataclass(frozen=True)
class TunedStep:
    """One step, or a chain of them, at the extents of one piece."""

    contraction: str
    multiply_adds: int
    kernel: str
    """The quickest way."""
    seconds: float
    library_s: float
    """Of the quickest route through cuBLAS and the table-driven kernels."""


def tune_call(call: Call) -> tuple[TunedStep, ...]:
    steps: dict[str, TunedStep] = {}
    for work, device, arrays in _gpu_tasks(call) if tuning_mode() != "off" else ():
        from hybridsched.backends.gpu.rehearsal import rehearse

        choices, engine = Choices(device.profile.model), this_machine().gpu(device.name)
        # An arrangement that the GPU has no room for will not be run either.
        with contextlib.suppress(DeviceError, MemoryLimitError):
            for program in work.routine(device, arrays).programs.values():
                if all(each.problem.key in steps for each in program.shortcuts):
                    continue
                rehearse(engine, program, len(arrays))
                for each in program.shortcuts:
                    if choice := choices.read(each.problem.key):
                        text, count = _text(call, work, program, each), each.problem.multiply_adds
                        library_s = min(choice.routes.values())
                        steps[each.problem.key] = TunedStep(text, count, *choice.best, library_s)
    return tuple(steps.values())


def _gpu_tasks(call: Call) -> Iterator[tuple[Contraction, Device, tuple[Operand, ...]]]:
    tasks = {
        (task.operation, route.device, route.arrays): None
        for schedule in call.rivals
        for task, route in zip(schedule.graph.tasks, schedule.routes)
        if route.device.kind == "gpu" and isinstance(task.operation, Contraction)
    }
    yield from tasks
    gpus = [each for each in placement.usable_devices(call.options) if each.kind == "gpu"]
    if gpus and call.rivals:
        work, here = call.work, frozenset({gpus[0].name})
        shapes = ([work.sizes[x] for x in term] for term in work.tree.array_terms)
        yield work, gpus[0], tuple(Operand(work.dtype, dense_strides(x), here) for x in shapes)


def _text(call: Call, work: Contraction, program: Program, shortcut: Shortcut) -> str:
    tree, names = work.tree, call.expression.names
    steps = sorted({launch[0].step for launch in program.launches[shortcut.first : shortcut.stop]})
    made = [tree.leaves + step for step in steps]
    read = sorted(node for step in steps for node in tree.steps[step] if node not in made)
    sources = ",".join(term_text(tree.terms[node], names) for node in read)
    return f"{sources}->{term_text(tree.terms[made[-1]], names)}"

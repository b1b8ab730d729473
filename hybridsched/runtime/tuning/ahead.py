"""Tunes a call's steps ahead of its runs."""

import contextlib
import math
from dataclasses import dataclass

from hybridsched.cost.operation import Operand
from hybridsched.cost.profile import Device
from hybridsched.errors import DeviceError, MemoryLimitError
from hybridsched.model.dtypes import BLAS_DTYPES
from hybridsched.model.network import dense_strides
from hybridsched.model.program import Program, Shortcut
from hybridsched.planning.contraction import Contraction
from hybridsched.runtime import placement
from hybridsched.runtime.call import Call
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.report import term_text
from hybridsched.runtime.tuning.records import tuning_mode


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
    is_stored: bool
    """False if the cache cannot be written: the choice then ends with the process."""


def tune_call(call: Call) -> tuple[TunedStep, ...]:
    if tuning_mode() == "off":
        return ()
    steps: dict[str, TunedStep] = {}
    tasks = {
        (task.operation, route.device, route.arrays): None
        for schedule in call.rivals
        for task, route in zip(schedule.graph.tasks, schedule.routes)
        if route.device.kind == "gpu" and isinstance(task.operation, Contraction)
    }
    for each in tasks:
        _tune(call, *each, steps)
    work = call.work
    shapes = [[work.sizes[x] for x in term] for term in work.tree.array_terms]
    nbytes = sum(map(math.prod, shapes)) * work.dtype.itemsize
    gpu = next((x for x in placement.usable_devices(call.options) if x.kind == "gpu"), None)
    # Arrays beyond the budget, or of a dtype that a GPU lacks, will never all be there.
    if gpu and call.rivals and nbytes <= gpu.memory_bytes and work.dtype in BLAS_DTYPES:
        arrays = (Operand(work.dtype, dense_strides(x), frozenset({gpu.name})) for x in shapes)
        with contextlib.suppress(MemoryLimitError):
            _tune(call, work, gpu, tuple(arrays), steps)
    return tuple(steps.values())


def _tune(
    call: Call,
    work: Contraction,
    device: Device,
    arrays: tuple[Operand, ...],
    steps: dict[str, TunedStep],
) -> None:
    from hybridsched.backends.gpu.rehearsal import rehearse
    from hybridsched.runtime.tuning.tuner import Tuner

    engine = this_machine().gpu(device.name)
    tuner = engine.referee
    assert isinstance(tuner, Tuner)
    for program in work.routine(device, arrays).programs.values():
        if any(each.problem.key not in steps for each in program.shortcuts):
            rehearse(engine, program, len(arrays))
        for each in program.shortcuts:
            problem, text = each.problem, _text(call, work, program, each)
            if (choice := tuner.choice(problem)) is None:
                raise DeviceError(f"no kernel for {text} could be timed; the log has the cause")
            is_stored = tuner.workshop.choices.read(problem.key) is not None
            times = *choice.best, min(choice.routes.values())
            steps[problem.key] = TunedStep(text, problem.multiply_adds, *times, is_stored)


def _text(call: Call, work: Contraction, program: Program, shortcut: Shortcut) -> str:
    tree, names = work.tree, call.expression.names
    steps = sorted({launch[0].step for launch in program.launches[shortcut.first : shortcut.stop]})
    made = [tree.leaves + step for step in steps]
    read = sorted(node for step in steps for node in tree.steps[step] if node not in made)
    sources = ",".join(term_text(tree.terms[node], names) for node in read)
    return f"{sources}->{term_text(tree.terms[made[-1]], names)}"

"""Runs one of a workload's own tasks on one device of this process."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.backends.cpu.engine import OnPiece
from hybridsched.backends.cpu.own_tasks import CpuContext
from hybridsched.cost.operation import Operand
from hybridsched.cost.own_task import OwnTask, threads_of
from hybridsched.cost.profile import Device
from hybridsched.errors import InputError
from hybridsched.runtime.machine import this_machine


def run_own_task(
    operation: OwnTask,
    device: Device,
    operands: tuple[Operand, ...],
    arrays: Sequence[Any],
    on_piece: OnPiece,
) -> None:
    machine, task, fit = this_machine(), operation.task, operation.fit(device, operands)
    *inputs, out = arrays
    if device.kind == "cpu":
        workspace = machine.pool.empty((fit.workspace_bytes,), np.dtype(np.uint8))
        context = CpuContext(machine.cpu.team, threads_of(device), workspace, on_piece)
        with np.errstate(all="ignore"):  # as on a GPU
            terms = np.asarray(task.on_cpu(context, *inputs))
    else:
        from hybridsched.backends.gpu.own_tasks import run_task

        engine = machine.gpu(device.name)
        for i in fit.uploads:
            host = inputs[i]
            inputs[i] = engine.empty(host.shape, host.dtype.newbyteorder("="))
            engine.upload(host, inputs[i])
        terms = run_task(engine, task, inputs, fit.workspace_bytes, on_piece)
    if not terms.ndim or terms.shape[1:] != tuple(task.shape):
        raise InputError(
            f"{task.name} returned shape {terms.shape}, but it must return "
            f"an axis to sum over and then its own shape, {tuple(task.shape)}"
        )
    with np.errstate(all="ignore"):
        out[0] = terms.sum(axis=0)

"""Lends one of this process's devices to a task of dense linear algebra."""

from hybridsched.backends.bench import Bench, OnPiece
from hybridsched.model.dtypes import DType
from hybridsched.runtime.machine import CPU, this_machine


def bench_on(device: str, dtype: DType, on_piece: OnPiece, is_urgent: bool = False) -> Bench:
    """To be entered. The kernels of one that `is_urgent` go before those of a GPU's other tasks."""
    machine = this_machine()
    if device == CPU:
        from hybridsched.backends.cpu.bench import CpuBench

        return CpuBench(machine.cpu.team, machine.pool, dtype, on_piece)
    from hybridsched.backends.gpu.bench import GpuBench

    return GpuBench(machine.gpu(device), dtype, on_piece, is_urgent)

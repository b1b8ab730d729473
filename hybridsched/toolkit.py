"""What workloads, which may import neither the backends nor the runtime, borrow from them."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from hybridsched.backends import native
from hybridsched.backends.cpu.blas import run_on_cores
from hybridsched.backends.cpu.llvm_text import Function, Lanes, Value, Variable
from hybridsched.errors import DeviceError
from hybridsched.runtime.hardware import host_memory
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.waiting import result_of

__all__ = [
    "CpuKernel",
    "Function",
    "Lanes",
    "Value",
    "Variable",
    "free_host_bytes",
    "jitted",
    "on_threads",
    "result_of",
]


class CpuKernel:
    """A function whose threads take ranges of indices, by `Function.shares`."""

    FIRST_FIELD = 3

    def __init__(self, code: Function) -> None:
        if native.host_vectors() is None:
            raise DeviceError("this system forbids generated code, which the CPU's kernels need")
        self._run, self._team = native.compile_job(code.text()), this_machine().cpu.team

    def __call__(
        self, count: int, share: int, threads: int, integers: Sequence[int], reals: Sequence[float]
    ) -> None:
        """The job's fields from `FIRST_FIELD` on are the integers, and then the reals."""
        fields = self.FIRST_FIELD + len(integers)
        job = (ctypes.c_int64 * (fields + len(reals)))(count, share, 0, *integers)
        struct.pack_into(f"{len(reals)}d", job, 8 * fields, *reals)
        run_on_cores(self._run, ctypes.addressof(job), threads, self._team)


def jitted(function: Callable[..., Any], **options: Any) -> Any:
    """By Numba, without the GIL, and kept on disk if it finds a folder that it can write."""
    import numba

    from hybridsched.model.compiled import cached

    options |= {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
    return cached(lambda cache: numba.njit(function, cache=cache, **options))


def on_threads(function: Callable[[int, int], object], count: int, threads: int) -> None:
    """Calls it with the start and the stop of each thread's range."""
    team, parts = this_machine().cpu.team, max(min(threads, count), 1)
    team.run(lambda i: function(count * i // parts, count * (i + 1) // parts), range(parts))


def free_host_bytes() -> int:
    """Within the limits of a container or a batch job."""
    return host_memory()[1]

"""What stacks and lists share: a question as the kernels' flags, its cost, and a launch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hybridsched.backends import small_solves
from hybridsched.backends.cpu import small_solves as cpu_kernels
from hybridsched.backends.small_solves import CHOLESKY, FACTORISES, LU, SOLVES, Job
from hybridsched.cost.operation import HOST
from hybridsched.cost.predict import DTYPE_NAMES
from hybridsched.cost.profile import Profile
from hybridsched.errors import InputError
from hybridsched.linalg.questions import Question
from hybridsched.model.dtypes import DType
from hybridsched.runtime.machine import this_machine

INT32 = np.dtype(np.int32)

_FLAGS = {
    "cholesky": CHOLESKY | FACTORISES,
    "lu_factor": LU | FACTORISES,
    "solve": LU | FACTORISES | SOLVES,
    "solve_positive": CHOLESKY | FACTORISES | SOLVES,
    "cho_solve": CHOLESKY | SOLVES,
    "lu_solve": LU | SOLVES,
    "solve_triangular": SOLVES,
}
# The shares of a large product's rate that the kernels reach in Cholesky's method and in the rest.
_SHARES_OF_GEMM = {"cpu": (0.3, 0.3), "gpu": (0.2, 0.025)}
_SHARE_OF_MEMORY = 0.6
_CORE_ENTRY_S, _CORE_ELEMENT_S = 2e-8, 3e-9
_GPU_COLUMN_S = 1.5e-6  # what one matrix waits at each of its columns, however few there are
_CALL_S = 2e-5


@functools.cache
def flags_of(question: Question) -> int:
    flags = _FLAGS[question.kind]
    if not flags & LU:
        flags |= small_solves.LOWER * question.lower
    if not flags & CHOLESKY:
        flags |= small_solves.TRANSPOSED * (question.trans > 0)
        flags |= small_solves.CONJUGATED * (question.trans == 2)
    return flags | small_solves.UNIT * (question.unit_diagonal and not flags & (LU | CHOLESKY))


def multiply_adds(question: Question, n: Any, columns: Any) -> Any:
    """For one matrix, or for each of an array of sizes."""
    flags = flags_of(question)
    factorising = n * n * n // (6 if flags & CHOLESKY else 3) * bool(flags & FACTORISES)
    return factorising + n * n * columns // (1 if flags & (LU | CHOLESKY) else 2)


def predicted_s(
    question: Question, n: Any, columns: Any, repeats: int, dtype: DType, profile: Profile
) -> float:
    """For matrices of these sizes, each so many times."""
    share = _SHARES_OF_GEMM[profile.kind][question.kind != "cholesky"]
    work = repeats * float(np.sum(multiply_adds(question, n, columns)))
    arithmetic_s = work / (share * profile.gemm[DTYPE_NAMES[dtype.char]].rate)
    elements = 2 * repeats * float(np.sum(n * (n + columns)))
    memory_s = elements * dtype.itemsize / (_SHARE_OF_MEMORY * profile.memory_bytes_per_s)
    if profile.kind == "gpu":
        return _CALL_S + float(np.max(n)) * _GPU_COLUMN_S + arithmetic_s + memory_s
    entries = repeats * np.size(n)
    loops_s = (entries * _CORE_ENTRY_S + elements / 2 * _CORE_ELEMENT_S) / profile.threads
    idleness = max(profile.threads / max(entries, 1), 1)
    return _CALL_S + max((loops_s + arithmetic_s) * idleness, memory_s)


def launch(job: Job, home: str, meanwhile: Callable[[], object] | None = None) -> bool:
    """Whether any status is not 0."""
    if home != HOST:
        from hybridsched.backends.gpu import small_solves as gpu_kernels

        return gpu_kernels.run(this_machine().gpu(home).card, job, meanwhile)
    if meanwhile:
        meanwhile()
    return cpu_kernels.run(job, this_machine().cpu.team)


def check_pivot_dtype(dtype: DType, owner: str) -> None:
    if dtype.kind not in "iu":
        raise InputError(f"{owner} has dtype {dtype}, but pivots are integers")


def stray_pivot(owner: str, value: int, n: int) -> InputError:
    return InputError(f"{owner} holds {value}, but pivots must be rows from 0 to {n - 1}")

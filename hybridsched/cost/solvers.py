"""Predicted times of factorisations and solves."""

import math
from bisect import bisect_left
from typing import Literal

from hybridsched.cost.predict import DTYPE_NAMES
from hybridsched.cost.profile import Profile, Solver
from hybridsched.model.dtypes import DType

Name = Literal["cholesky", "lu", "triangular"]

ROUTINES: dict[Name, int] = {"cholesky": 6, "lu": 3, "triangular": 2}
"""A square problem of side n takes n³ over this many multiply-adds."""
CALIBRATED_MULTIPLY_ADDS = 2**20
"""Less work than this is not worth a calibration."""

# Before a dtype is measured: what each column costs in latency, and the share of a product's rate.
_COLUMN_S = {
    "cpu": {"cholesky": 1e-7, "lu": 3e-7, "triangular": 1e-7},
    "gpu": {"cholesky": 5e-7, "lu": 2.5e-6, "triangular": 3e-7},
}
_SHARE_OF_GEMM = 0.85
_LATENCY_POWER = 1.4  # how the time beyond the arithmetic grows past the measured sizes


def square_s(name: Name, n: int, dtype: DType, profile: Profile) -> float:
    rate = _SHARE_OF_GEMM * profile.gemm[DTYPE_NAMES[dtype.char]].rate * ROUTINES[name]
    if (solver := _measured(name, dtype, profile)) is None:
        return profile.launch_s + n * _COLUMN_S[profile.kind][name] + n**3 / rate
    sizes, seconds = solver.seconds.sizes, solver.seconds.seconds
    if n >= sizes[-1]:
        rate = max(rate, sizes[-1] ** 3 / seconds[-1])
        latency_s = seconds[-1] - sizes[-1] ** 3 / rate
        return n**3 / rate + latency_s * (n / sizes[-1]) ** _LATENCY_POWER
    if not (i := bisect_left(sizes, n)):
        return seconds[0] * max(n / sizes[0], 0.25)
    power = math.log(seconds[i] / seconds[i - 1]) / math.log(sizes[i] / sizes[i - 1])
    return seconds[i - 1] * (n / sizes[i - 1]) ** power


def product_s(rows: int, columns: int, depth: int, dtype: DType, profile: Profile) -> float:
    elements = (rows + columns) * depth + 2 * rows * columns
    memory_s = elements * dtype.itemsize / profile.memory_bytes_per_s
    return max(profile.gemm[DTYPE_NAMES[dtype.char]](rows * columns * depth), memory_s)


def triangular_s(n: int, columns: int, dtype: DType, profile: Profile) -> float:
    """However few the columns, the triangle is read, a block after another."""
    least_s = n * n / 2 * dtype.itemsize / profile.memory_bytes_per_s
    least_s += n * _COLUMN_S[profile.kind]["triangular"] / 2
    return max(square_s("triangular", n, dtype, profile) * columns / max(n, 1), least_s)


def panel_s(rows: int, columns: int, dtype: DType, profile: Profile) -> float:
    """LU of a tall matrix: each column waits as in a square one of its height."""
    whole_s, rate = square_s("lu", rows, dtype, profile), profile.gemm[DTYPE_NAMES[dtype.char]].rate
    latency_s = max(whole_s - rows**3 / 3 / rate, 0.0) * columns / rows
    return latency_s + (rows - columns / 3) * columns**2 / 2 / rate


def best_threads(name: Name, n: int, dtype: DType, profile: Profile) -> int:
    """LAPACK's threads wait for each other at every block, so small problems want fewer."""
    if (solver := _measured(name, dtype, profile)) is None or n > 2 * solver.seconds.sizes[-1]:
        return profile.threads if n > 128 else 1
    sizes = solver.seconds.sizes
    nearest = min(range(len(sizes)), key=lambda i: max(sizes[i] / max(n, 1), n / sizes[i]))
    return solver.threads[nearest]


def _measured(name: Name, dtype: DType, profile: Profile) -> Solver | None:
    return profile.solvers.get(DTYPE_NAMES[dtype.char], {}).get(name)

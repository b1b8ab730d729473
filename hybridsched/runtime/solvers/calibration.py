"""Measures a device's factorisations and solves through the bench that runs real work."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from hybridsched.backends.bench import Bench
from hybridsched.backends.cpu.blas import limited_blas
from hybridsched.cost.profile import Curve, Solver
from hybridsched.cost.solvers import ROUTINES, Name
from hybridsched.model.dtypes import DType
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.solvers.benches import bench_on

_SIDES = (64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096)
_LONG_ENOUGH_S = 0.02  # a curve ends at the first size that takes this long
_POINT_S, _LEAST_RUNS, _MOST_RUNS = 0.003, 2, 8
_HOPELESS = 1.5  # fewer threads that lose by this factor will not win at a larger size
_SHARE_OF_FREE = 8


def calibrate(device: str, dtype: DType) -> dict[str, Solver]:
    machine = this_machine()
    room_bytes = machine.free_bytes(device) // _SHARE_OF_FREE
    sides = [n for n in _SIDES if n * n * dtype.itemsize <= room_bytes] or [_SIDES[0]]
    most = machine.cpu.team.threads if device == CPU else 1
    counts = sorted({1, max(most // 4, 1), most})
    return {name: _solver(device, name, dtype, sides, counts) for name in ROUTINES}


def _solver(device: str, name: Name, dtype: DType, sides: list[int], counts: list[int]) -> Solver:
    seconds, threads = list[float](), list[int]()
    for n in sides:
        with bench_on(device, dtype, None) as bench:
            matrix, room = bench.copy_of(_sample(name, n, dtype)), bench.empty((n, n))
            times = {}
            for count in counts:
                with limited_blas(count) if device == CPU else contextlib.nullcontext():
                    times[count] = _least_s(bench, matrix, room, _RUNS[name])
        threads.append(min(times, key=times.__getitem__))
        seconds.append(max(times[threads[-1]], *seconds[-1:], 1e-7))
        counts = [x for x in counts if x >= threads[-1] or times[x] < _HOPELESS * seconds[-1]]
        if seconds[-1] > _LONG_ENOUGH_S and len(seconds) > 3:
            break
    return Solver(Curve(tuple(map(float, sides[: len(seconds)])), tuple(seconds)), tuple(threads))


def _sample(name: Name, n: int, dtype: DType) -> Any:
    """Windows on one random row. Only LU's needs no heavy diagonal, so that it swaps rows."""
    row = np.random.default_rng(0).uniform(-1, 1, (2 * n, 2)) @ [1, 1j if dtype.kind == "c" else 0]
    matrix = np.lib.stride_tricks.sliding_window_view(row.astype(dtype), n)[:n].copy()
    if name != "lu":
        np.fill_diagonal(matrix, 2 * n)
    return matrix


_Run = Callable[[Bench, Any, Any], object]
_RUNS: dict[Name, _Run] = {
    "cholesky": lambda bench, _, room: bench.cholesky(room, True),
    "lu": lambda bench, matrix, room: bench.factor(matrix, room),
    "triangular": lambda bench, matrix, room: bench.substitute(matrix, room, True),
}


def _least_s(bench: Bench, matrix: Any, room: Any, run: _Run) -> float:
    samples: list[float] = []
    while len(samples) < _LEAST_RUNS or (sum(samples[1:]) < _POINT_S and len(samples) < _MOST_RUNS):
        bench.load(matrix, room)
        bench.wait()
        start = time.perf_counter()
        run(bench, matrix, room)
        bench.wait()
        samples.append(time.perf_counter() - start)
    return min(samples)

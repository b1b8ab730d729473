"""The (T) energy: its share of a GPU's GEMM rate, each kind of device, and PySCF as the peer."""

import functools
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features
from threadpoolctl import threadpool_limits

import hybridsched as hs
from benchmarks.harness import (
    Row,
    Skipped,
    Target,
    Timed,
    close_to,
    measure,
    need_gpu,
    synchronised,
)
from hybridsched.apps import triples
from hybridsched.apps.triples import tasks
from hybridsched.apps.triples.blocks import Sizes, triples_in
from hybridsched.runtime.hardware import host_memory, usable_cores

Case = dict[str, np.ndarray]
LARGE, AGAINST_PYSCF, FOR_ONE_CORE = (24, 240), (24, 104), (24, 56)
_PARTS = 4


def synthetic(o: int, v: int) -> Case:
    """Random, with the symmetries of true amplitudes and integrals."""
    rng = np.random.default_rng([o, v])

    def symmetric(*shape: int, axes: tuple[int, ...]) -> np.ndarray:
        array = rng.standard_normal(shape) / v
        return array + array.transpose(axes)

    ov, vv = rng.standard_normal((o * v, 8)), symmetric(8, v, v, axes=(0, 2, 1))
    return {
        "t1": rng.standard_normal((o, v)) / v,
        "t2": symmetric(o, o, v, v, axes=(1, 0, 3, 2)),
        "ovvv": (ov @ vv.reshape(8, -1)).reshape(o, v, v, v),
        "ovoo": symmetric(o, v, o, o, axes=(0, 1, 3, 2)),
        "ovov": symmetric(o, v, o, v, axes=(2, 3, 0, 1)),
        "mo_energy": np.r_[np.sort(rng.uniform(-2, -0.4, o)), np.sort(rng.uniform(0.2, 4, v))],
    }


def separated(o: int, v: int) -> tuple[Case, float]:
    """Distant molecules, with their orbitals shuffled together, and the sum of their energies.

    That is its energy, at a size where no peer would end in time. The library cannot tell it from
    any other case, and its zeros are replaced by noise, since a GPU multiplies zeros more coolly.
    """
    rng = np.random.default_rng([o, v])
    own = {"o": rng.permutation(o).reshape(_PARTS, -1), "v": rng.permutation(v).reshape(_PARTS, -1)}
    axes = {"t1": "ov", "t2": "oovv", "ovvv": "ovvv", "ovoo": "ovoo", "ovov": "ovov"}
    case, part = {"mo_energy": np.empty(o + v)}, synthetic(o // _PARTS, v // _PARTS)
    for name, labels in axes.items():
        noise = rng.standard_normal([{"o": o, "v": v}[x] for x in labels[1:]])
        case[name] = np.multiply.outer(rng.uniform(1e-17, 2e-17, o), noise)
    for n in range(_PARTS):
        case["mo_energy"][np.r_[own["o"][n], o + own["v"][n]]] = part["mo_energy"]
        for name, labels in axes.items():
            case[name][np.ix_(*[own[x][n] for x in labels])] = part[name]
    return case, _PARTS * triples.energy(**part, device="cpu")


def flops(o: int, v: int) -> int:
    return 2 * o**3 * v**3 * (o + v)


def triples_on_gpu() -> Iterator[Row]:
    """From NumPy arrays, against the time of as many flops in one large product."""
    cupy = need_gpu()
    case, expected = separated(*LARGE)
    side, rng = 8192, cupy.random.default_rng(0)
    a, b, c = (rng.standard_normal((side, side)) for _ in range(3))
    product = synchronised(cupy, functools.partial(cupy.matmul, a, b, out=c))
    rate = 2 * side**3 / measure(product, lambda _: None, seconds=0.5).median_s
    del a, b, c, product
    ideal = Timed(flops(*LARGE) / rate, flops(*LARGE) / rate, 1)
    peer = f"a product at {rate / 1e12:.1f} TFLOP/s"
    for device, runs in (("gpu", 2), ("auto", 1)):
        timed, notes = _ours(case, expected, runs, device=device)
        yield Row(_name(LARGE, device), timed, peer, ideal, Target(0.45, 0.75), notes)
    yield Row(_name(LARGE, "both, forced"), _forced_together(case, expected), peer, ideal, None)


def triples_against_pyscf(
    devices: Sequence[str] = ("cpu", "auto"), sizes: tuple[int, int] = AGAINST_PYSCF
) -> Iterator[Row]:
    """PySCF runs once, on all cores, with all in memory and its integrals ready."""
    if not find_spec("pyscf"):
        raise Skipped("PySCF is not installed")
    settings = _best_for_pyscf()
    seconds, expected = _apart("_pyscf", *sizes, **settings)
    case, theirs = synthetic(*sizes), Timed(seconds, seconds, 1)
    if "cpu" in devices:
        triples.energy(**synthetic(4, 8), device="cpu")  # Numba compiles once for each installation
        timed, notes = _ours(case, expected, 0, device="cpu")
        yield Row(_name(sizes, "cpu"), timed, "PySCF", theirs, Target(0.7, 1.2), notes | settings)
    need_gpu()
    timed, notes = _ours(case, expected, 3, device="auto")
    yield Row(_name(sizes, "auto"), timed, "PySCF", theirs, Target(25, 100), notes)


def triples_by_device() -> Iterator[Row]:
    """One size on one core, all cores, the GPU and `auto`, each against the one core."""
    case = synthetic(*FOR_ONE_CORE)
    triples.energy(**synthetic(4, 8), device="cpu")
    seconds, expected = _apart("_one_core", *FOR_ONE_CORE, OPENBLAS_NUM_THREADS="1")
    one = Timed(seconds, seconds, 1)
    for device in ("cpu", "gpu", "auto"):
        if device == "gpu":
            need_gpu()
        timed, notes = _ours(case, expected, 1 if device == "cpu" else 9, device=device)
        yield Row(_name(FOR_ONE_CORE, device), timed, "one core", one, None, notes)


def _forced_together(case: Case, expected: float) -> Timed:
    """What `auto` declines: the cores get 0.4% of the work, which is about their share."""
    o, v = case["t1"].shape
    orbitals = np.r_[case["mo_energy"], case["t1"].T.ravel() / 2]
    operands = [case["t2"], case["ovvv"], case["ovoo"], case["ovov"], orbitals]
    first, *rest = tasks.cut(Sizes(o, v, 1), False, 35)
    halves = triples_in(first.blocks, -(-first.edge // 2))
    parts = [replace(first, blocks=each) for each in halves]

    def run() -> float:
        with ThreadPoolExecutor(1) as beside:
            on_cores = beside.submit(hs.sum_tasks, lambda _: parts[:2], operands, device="cpu")
            on_gpu = hs.sum_tasks(lambda _: parts[2:] + rest, operands, device="gpu")
            return on_gpu + on_cores.result()

    seconds, found = _once(run)
    close_to(expected)(found)
    return Timed(seconds, seconds, 1)


def _ours(case: Case, expected: float, runs: int, **options: Any) -> tuple[Timed, dict[str, Any]]:
    """The first call, and the median of so many more. Every result is checked."""
    reports: list[Any] = []
    seconds = []
    for _ in range(runs + 1):
        run = functools.partial(triples.energy, **case, **options, report=reports.append)
        elapsed_s, found = _once(run)
        close_to(expected)(found)
        seconds.append(elapsed_s)
    timed = Timed(seconds[0], statistics.median(seconds[1:] or seconds), max(runs, 1))
    return timed, {
        "TFLOP/s": round(flops(*case["t1"].shape) / timed.median_s / 1e12, 3),
        "devices": sorted({task.device for task in reports[-1].tasks}),
        "tasks": len(reports[-1].tasks),
        "predicted_s": reports[-1].predicted_s,
    }


def _once(run: Callable[[], float]) -> tuple[float, float]:
    start_s = time.perf_counter()
    value = run()
    return time.perf_counter() - start_s, value


def _name(sizes: tuple[int, int], device: str) -> str:
    return f"(T), o={sizes[0]}, v={sizes[1]}, {device}"


def _apart(function: str, o: int, v: int, **environment: str) -> tuple[float, float]:
    """In a process of its own, so that its threads are set for it and end with it."""
    code = f"from benchmarks.triples import {function}; print(*{function}({o}, {v}))"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    seconds, energy = map(float, printed.split()[-2:])
    return seconds, energy


def _best_for_pyscf() -> dict[str, str]:
    """Its wheels bring an old OpenBLAS, which takes a new processor for one without AVX."""
    threads, features = {"OMP_NUM_THREADS": str(usable_cores())}, get_host_cpu_features()
    kernels = [x for x, y in (("Haswell", "avx2"), ("SkylakeX", "avx512f")) if features.get(y)]
    options = [threads, *[threads | {"OPENBLAS_CORETYPE": name} for name in kernels]]
    return min(options, key=lambda each: _apart("_pyscf", AGAINST_PYSCF[0], 32, **each)[0])


def _one_core(o: int, v: int) -> tuple[float, float]:
    triples.energy(**synthetic(4, 8), device="cpu")
    return _once(functools.partial(triples.energy, **synthetic(o, v), device="cpu"))


def _pyscf(o: int, v: int) -> tuple[float, float]:
    """Its OpenMP threads each call BLAS, which is therefore kept to one thread."""
    from pyscf import gto, lib
    from pyscf.cc import ccsd, ccsd_t

    case = synthetic(o, v)
    solver = ccsd.CCSD(gto.M(atom="He", verbose=0).RHF())
    solver.max_memory, solver.incore_complete = math.floor(host_memory()[1] / 2e6), True
    packed = lib.pack_tril(case["ovvv"].reshape(o * v, v, v)).reshape(o, v, -1)
    eris = SimpleNamespace(ovvv=packed, ovoo=case["ovoo"], ovov=case["ovov"])
    eris.mo_energy, eris.fock = case["mo_energy"], np.diag(case["mo_energy"])
    eris.get_ovvv = lambda *slices: case["ovvv"][slices]
    with threadpool_limits(1, "blas"):
        return _once(functools.partial(ccsd_t.kernel, solver, eris, case["t1"], case["t2"], 0))

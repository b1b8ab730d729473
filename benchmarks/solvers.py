"""Factorisations of one matrix from host arrays, and beyond a GPU's budget."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.linalg
from threadpoolctl import ThreadpoolController

import hybridsched as hs
from benchmarks.harness import Row, Target, Timed, measure, need_gpu, synchronised
from hybridsched import linalg

DTYPES = ("float32", "float64", "complex64", "complex128")
SIDES = (64, 128, 256, 512, 1024, 2048, 4032, 12288)
LARGE = 4032
VAST_SIDE, LIMIT_BYTES = 40_000, 4 * 2**30

_THRESHOLD = 30
_ROUNDS = 5
_SPIN_S = 0.15  # for this long after a threaded call, OpenBLAS's threads keep their cores busy


def lu(sides: tuple[int, ...] = SIDES, dtypes: tuple[str, ...] = DTYPES) -> Iterator[Row]:
    """Against the better of SciPy, at its best number of threads, and CuPy with its copies."""
    cupy = need_gpu()
    for dtype in dtypes:
        for n in sides:
            ours, peers, device = _lu_case(cupy, _general(n, dtype))
            best = min(peers, key=lambda name: peers[name].median_s)
            target = Target(1.8, 4) if n >= LARGE else Target(1.1, 1.0, is_ratio=True)
            notes = {"on": device} | {name: each.median_s for name, each in peers.items()}
            yield Row(f"{dtype}, n = {n:,}", ours, best, peers[best], target, notes)


def _lu_case(cupy: Any, a: np.ndarray) -> tuple[Timed, dict[str, Timed], str]:
    """Close races get rounds in turn, since the libraries' threads spin after each call."""
    import cupyx.scipy.linalg

    n, check, blas = len(a), _lu_check(a), ThreadpoolController()
    most = max(each["num_threads"] for each in blas.select(user_api="blas").info())

    def with_cupy() -> tuple[np.ndarray, ...]:
        factors = cupyx.scipy.linalg.lu_factor(cupy.asarray(a), True, False)
        return tuple(each.get(order="A") for each in factors)

    def ours() -> Any:
        return linalg.lu_factor(a)

    def with_scipy() -> Any:
        return scipy.linalg.lu_factor(a, check_finite=False)

    counts = sorted({1, max(most // 4, 1), most} if n <= 1024 else {most})
    if n < LARGE:
        runs = {"ours": (ours, most), "CuPy": (with_cupy, most)}
        runs |= {f"SciPy on {threads}": (with_scipy, threads) for threads in counts}
        timed = _in_rounds(runs, check, blas)
    else:  # for long enough to outlast BLAS's threads, which spin after a check
        timed = {
            "ours": measure(ours, check, 0.4, 3, 2),
            "CuPy": measure(with_cupy, check, 0.4, 1, 0),
        }
        timed[f"SciPy on {most}"] = (
            measure(with_scipy, check, 0, 1, 0) if n == LARGE else _once(with_scipy, check)
        )
    reports: list[Any] = []
    linalg.lu_factor(a, report=reports.append)
    return timed.pop("ours"), timed, f"{reports[0].tasks[0].device} by the model"


def _in_rounds(runs: dict[str, Any], check: Any, blas: Any) -> dict[str, Timed]:
    """Ours first gets enough calls to settle its route. Each run has a number of threads."""
    samples: dict[str, list[Timed]] = {name: [] for name in runs}
    for turn, (name, (run, threads)) in itertools.product(range(_ROUNDS), runs.items()):
        checking, warm_ups = (
            check if turn == 0 else lambda _: None,
            16 * (not turn and name == "ours"),
        )
        time.sleep(_SPIN_S * (name == "ours"))  # it would else always follow SciPy's most threads
        with blas.limit(limits=threads, user_api="blas"):
            samples[name].append(measure(run, checking, 0.02, 2, warm_ups))
    return {name: _middle(each) for name, each in samples.items()}


def _once(run: Callable[[], Any], check: Callable[[Any], None]) -> Timed:
    start_s = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - start_s
    check(result)
    return Timed(seconds, seconds, 1)


def _middle(rounds: list[Timed]) -> Timed:
    median_s = float(np.median([each.median_s for each in rounds]))
    return Timed(rounds[0].first_s, median_s, sum(each.runs for each in rounds))


def _general(n: int, dtype: str) -> np.ndarray:
    real = np.finfo(dtype).dtype
    values = np.random.default_rng(n).random(
        (n, n * np.dtype(dtype).itemsize // real.itemsize), real
    )
    values -= 0.5
    return values.view(dtype)


def _lu_check(a: np.ndarray) -> Callable[[Any], None]:
    """LAPACK's scaled residual of a solve, with the infinity norm estimated from a few rows."""
    b, norm = np.linspace(1, 2, len(a), dtype=a.dtype), np.abs(a[:64]).sum(1).max()

    def check(factors: Any) -> None:
        solve = functools.partial(scipy.linalg.solve_triangular, factors[0], check_finite=False)
        swapped = b.copy()
        for row, pivot in enumerate(factors[1].tolist()):
            swapped[row], swapped[pivot] = swapped[pivot], swapped[row]
        x = solve(solve(swapped, lower=True, unit_diagonal=True))  # which copies neither order
        residual = np.abs(a @ x - b).max() / (
            norm * np.abs(x).max() * len(a) * np.finfo(a.dtype).eps
        )
        if not residual < _THRESHOLD / len(a) ** 0.5:
            raise AssertionError(f"wrong factors: scaled residual {residual:.3g}")

    return check


def cholesky_beyond_the_budget(n: int = VAST_SIDE) -> Iterator[Row]:
    """From a pageable host array to another, against cuSOLVER in place on the GPU."""
    cupy = need_gpu()
    places = cupy.asarray(np.random.default_rng(n).random(n))
    kernel = cupy.ElementwiseKernel("T x, T y", "T z", "z = exp(-30 * abs(x - y)) + (x == y)")
    there, vector = kernel(places[:, None], places), np.random.default_rng(0).standard_normal(n)
    a, expected = np.empty((n, n)), (there @ cupy.asarray(vector)).get()
    hs.contract("ab->ab", there, out=a, device="gpu")

    def check(factor: Any) -> None:
        own = cupy.get_array_module(factor).asarray(vector)
        error = np.linalg.norm(cupy.asnumpy(factor @ (own @ factor)) - expected)
        if not error < 1e-12 * np.linalg.norm(expected):
            raise AssertionError(f"wrong factor: error {error:.3g}")

    resident = _in_place(cupy, there, check)
    whole = measure(lambda: linalg.cholesky(there), check, 0, 1, 0)
    there = None
    cupy.get_default_memory_pool().free_all_blocks()
    reports: list[Any] = []
    options: Any = {"memory_limit": LIMIT_BYTES, "report": reports.append}
    with _watched(cupy) as peak_bytes:
        ours = measure(lambda: linalg.cholesky(a, **options), check, 0, 3, 1)
    if max(peak_bytes) > LIMIT_BYTES:
        raise AssertionError(
            f"{max(peak_bytes):,} bytes were allocated, of {LIMIT_BYTES:,} allowed"
        )
    tasks = reports[-1].tasks
    notes = {
        "TFLOP/s": n**3 / 3e12 / ours.median_s,
        "tasks": len(tasks),
        "peak GB": max(peak_bytes) / 1e9,
    }
    notes |= {"predicted": reports[-1].predicted_s}
    case = f"n = {n:,} from the host in {LIMIT_BYTES / 2**30:g} GiB"
    yield Row(case, ours, "cuSOLVER, resident", resident, Target(0.25, 0.6), notes)
    yield Row(f"n = {n:,} resident", whole, "cuSOLVER, resident", resident, None)


def _in_place(cupy: Any, a: Any, check: Callable[[Any], None]) -> Timed:
    """The better of cuSOLVER's two triangles, less the copy that restores the matrix."""
    from cupy_backends.cuda.libs import cusolver

    n, room, status = len(a), cupy.empty_like(a), cupy.zeros(1, np.int32)
    handle, times = cupy.cuda.device.get_cusolver_handle(), []
    for triangle in (0, 1):
        size = cusolver.dpotrf_bufferSize(handle, triangle, n, room.data.ptr, n)
        work = cupy.empty(max(size, 1))
        arguments = handle, triangle, n, room.data.ptr, n, work.data.ptr, size, status.data.ptr
        restore = synchronised(cupy, lambda: cupy.copyto(room, a))
        both = synchronised(cupy, lambda x=arguments: (cupy.copyto(room, a), cusolver.dpotrf(*x)))
        copy_s = measure(restore, lambda _: None, 0, 1, 0).median_s
        timed = measure(both, lambda _: None, 0, 1, 0)
        times.append(Timed(timed.first_s, timed.median_s - copy_s, timed.runs))
        check(cupy.tril(room) if triangle else cupy.triu(room).T)
    return min(times, key=lambda each: each.median_s)


@contextlib.contextmanager
def _watched(cupy: Any) -> Iterator[list[int]]:
    """What is in use after each allocation, on any thread."""
    pool = cupy.get_default_memory_pool()
    before, used = pool.used_bytes(), [0]

    def allocate(nbytes: int) -> Any:
        memory = pool.malloc(nbytes)
        used.append(pool.used_bytes() - before)
        return memory

    cupy.cuda.set_allocator(allocate)
    try:
        yield used
    finally:
        cupy.cuda.set_allocator(pool.malloc)


ALL = (lu, cholesky_beyond_the_budget)

"""The block-sparse Hamiltonian product: speed on each device, memory, and planning."""

import functools
import importlib
import itertools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from threadpoolctl import threadpool_limits

import hybridsched as hs
from benchmarks import hamiltonians as h
from benchmarks.harness import Row, Skipped, Target, Timed, measure, need_gpu, synchronised

BONDS, DTYPES = (100, 400, 1000, 4000), ("float64", "complex128")
CORES = os.cpu_count() or 1
SHARES = {"Heisenberg": Target(0.4, 0.7), "Hubbard": Target(0.28, 0.5)}
PROTOTYPE = "HYBRIDSCHED_PLANNER_PROTOTYPE"


def blocks_on_gpu(
    structures: Iterable[str] = h.STRUCTURES, bonds: Sequence[int] = BONDS
) -> Iterator[Row]:
    """Operands resident, plan reused, and each call waits for its result."""
    cupy = need_gpu()
    for dtype in DTYPES:
        rate = _gemm_rate(cupy, dtype)
        for structure in structures:
            paths = list(h.PATHS)
            for bond in bonds:
                rows = list(_on_gpu(cupy, structure, bond, dtype, rate, paths))
                yield from rows if dtype == "float64" else map(_without_target, rows)
                if bond == BONDS[-2]:  # at the last size TeNPy takes seconds
                    paths = [rows[0].notes["path"]]


def _without_target(row: Row) -> Row:
    return row if row.unit == "bytes" else replace(row, target=None)


def _on_gpu(
    cupy: Any, structure: str, bond: int, dtype: str, rate: float, paths: Sequence[str]
) -> Iterator[Row]:
    tensors, case = h.operands(structure, bond, dtype), h.name_of(structure, bond, dtype)
    counts = (1, 4, CORES) if bond < BONDS[-1] else (CORES,)
    peer, expected, notes = _best_tenpy(tensors, paths, counts)
    resident, check = [hs.put(each, device="gpu") for each in tensors], h.agrees_with(expected)
    plan = hs.plan(h.EQUATION, *resident)
    ours = measure(functools.partial(plan, *resident), check, 0.2, warm_ups=12)
    notes["device"] = plan.report().tasks[0].device
    yield Row(case, ours, "TeNPy", peer, Target(25, 100) if bond < 400 else Target(120, 300), notes)
    if bond < BONDS[-1]:
        merged = _best(_with_threads({"": h.with_merged_tenpy(tensors)}, counts), expected)[0]
        yield Row(case, ours, "TeNPy, operators merged beforehand", merged, None)
        loops = [synchronised(cupy, h.with_cupy(cupy, tensors, x)) for x in h.PATHS.values()]
        agrees = h.agrees_with(expected, functools.partial(h.from_cupy, like=expected))
        best = min((measure(x, agrees, 0.1, 1, 0) for x in loops), key=lambda each: each.median_s)
        yield Row(case, ours, "CuPy by blocks", best, Target(80, 300))
    else:
        in_turn = hs.plan(h.EQUATION, *resident, optimize=h.PATHS["in turn"])
        seconds = min(plan.multiply_adds, in_turn.multiply_adds) / rate
        ceiling, notes = Timed(seconds, seconds, 1), {"multiply_adds_per_s": rate}
        yield Row(case, ours, "cuBLAS's dense rate", ceiling, SHARES[structure], notes)
    yield _memory(cupy, case, resident)


def _memory(cupy: Any, case: str, resident: Sequence[Any]) -> Row:
    """Every allocation of a new plan and its first runs is counted, tables included."""

    class Counter(cupy.cuda.MemoryHook):
        name, held, peak = "counter", dict[int, int](), 0

        def malloc_postprocess(self, mem_size: int, mem_ptr: int, **_: Any) -> None:
            self.held[mem_ptr] = mem_size
            self.peak = max(self.peak, sum(self.held.values()))

        def free_postprocess(self, mem_ptr: int, **_: Any) -> None:
            self.held.pop(mem_ptr, None)

    sizes = []

    def product(a: Any, b: Any, left: str, right: str, made: str) -> Any:
        result = hs.contract(f"{left},{right}->{made}", a, b, device="gpu")
        sizes.append(result.nbytes)
        return result

    with Counter() as counter:
        plan = hs.plan(h.EQUATION, *resident, device="gpu")
        for _ in range(3):
            plan(*resident)
    h.along(plan.path, resident, product)
    inputs = sum(each.nbytes for each in resident)
    used, needed = inputs + counter.peak, inputs + sizes[-1] + sum(sorted(sizes[:-1])[-2:])
    peer, target = "inputs, output, two intermediates", Target(1.25, 1.05, is_ratio=True)
    ours, theirs = Timed(used, used, 1), Timed(needed, needed, 1)
    return Row(case, ours, peer, theirs, target, {"projected": plan.peak_bytes}, unit="bytes")


def blocks_on_cpu() -> Iterator[Row]:
    """One core against one, in a process that may use no other; then all against all."""
    code = "import benchmarks.blocks as b; b._on_one_core()"
    one = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    h.with_tenpy(h.operands("Heisenberg", BONDS[0], float))  # skips here if it must
    yield from pickle.loads(subprocess.check_output([sys.executable, "-c", code], env=one))
    yield from _on_cpu(CORES)


def _on_one_core() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    sys.stdout.buffer.write(pickle.dumps(list(_on_cpu(1))))


def _on_cpu(cores: int) -> Iterator[Row]:
    for dtype, structure, bond in itertools.product(DTYPES, h.STRUCTURES, BONDS[:-1]):
        tensors = h.operands(structure, bond, dtype)
        peer, expected, notes = _best_tenpy(tensors, list(h.PATHS), sorted({1, cores}))
        resident = [hs.put(each, device="cpu") for each in tensors]
        plan = hs.plan(h.EQUATION, *resident, device="cpu")
        ours = measure(functools.partial(plan, *resident), h.agrees_with(expected), 0.3)
        case = f"{h.name_of(structure, bond, dtype)}, {cores} core" + "s" * (cores > 1)
        yield Row(case, ours, "TeNPy", peer, Target(1.5, 5) if dtype == "float64" else None, notes)


def block_planning() -> Iterator[Row]:
    """`plan` on Hubbard operands that it has not seen: with new blocks, and with new sizes."""
    if not (folder := os.environ.get(PROTOTYPE)):
        raise Skipped(f"{PROTOTYPE} does not name the folder of the plain-Python planner")
    sys.path.insert(0, folder)
    prototype = importlib.import_module("effective_hamiltonian")
    for bond in BONDS[1:3]:
        described = prototype.load("hubbard_ladder.json", bond)[1]
        peer = measure(functools.partial(prototype.steps, described, (64, 64)), _ignore, 0, 3, 0)
        tensors = h.operands("Hubbard", bond, float)
        series = {
            "anew": ((_without_block(tensors, i) for i in range(24)), Target(10, 50)),
            "new sizes": (
                (h.operands("Hubbard", bond + 3 * i, float) for i in range(24)),
                Target(50, 400),
            ),
        }
        for name, (made, target) in series.items():
            waiting = [[hs.put(x) for x in each] for each in made]

            def check(result: tuple[Any, Any]) -> None:
                expected = h.from_peer(h.with_tenpy(result[1])["in turn"]())
                h.agrees_with(expected)(result[0](*result[1]))

            def plan(waiting: list[Any] = waiting) -> tuple[Any, Any]:
                return hs.plan(h.EQUATION, *waiting[-1]), waiting.pop()

            kept = list(waiting)  # so that no timed call frees operands
            ours = measure(plan, check, 0, len(kept) - 4, 3)
            yield Row(f"Hubbard, χ = {bond}, {name}", ours, "plain Python", peer, target)


def _without_block(tensors: Sequence[hs.BlockTensor], number: int) -> list[hs.BlockTensor]:
    """Each operand lacks another block, so that nothing matched before can serve."""
    result = []
    for each in tensors:
        blocks = each.blocks()
        del blocks[list(blocks)[(number + each.nbytes) % len(blocks)]]
        result.append(hs.BlockTensor.from_blocks(blocks, each.legs, each.total))
    return result


def _best_tenpy(
    tensors: Sequence[hs.BlockTensor], paths: Sequence[str], counts: Iterable[int]
) -> tuple[Timed, hs.BlockTensor, dict[str, Any]]:
    runs = {path: run for path, run in h.with_tenpy(tensors).items() if path in paths}
    expected = h.from_peer(runs[paths[0]]())
    best, times = _best(_with_threads(runs, counts), expected)
    path, threads = min(times, key=times.__getitem__)
    shown = {f"{path}, {threads}": seconds for (path, threads), seconds in times.items()}
    return best, expected, {"path": path, "threads": threads, "peer_s": shown}


def _with_threads(runs: dict[str, Any], counts: Iterable[int]) -> dict[tuple[str, int], Any]:
    return {(name, count): runs[name] for name, count in itertools.product(runs, counts)}


def _best(
    runs: dict[tuple[str, int], Callable[[], Any]], expected: hs.BlockTensor
) -> tuple[Timed, dict[tuple[str, int], float]]:
    check, timed = h.agrees_with(expected, h.from_peer), {}
    for (name, threads), run in runs.items():
        with threadpool_limits(threads):
            timed[name, threads] = measure(run, check, 0.15, least_runs=1, warm_ups=0)
    best = min(timed.values(), key=lambda each: each.median_s)
    return best, {key: each.median_s for key, each in timed.items()}


def _gemm_rate(cupy: Any, dtype: str, side: int = 8192) -> float:
    """Multiply-adds a second."""
    a = cupy.random.standard_normal((side, side * cupy.dtype(dtype).itemsize // 8)).view(dtype)
    return side**3 / measure(synchronised(cupy, lambda: a @ a), _ignore, 0.2).median_s


def _ignore(_: Any) -> None:
    """The check of a peer whose result is not ours to judge."""

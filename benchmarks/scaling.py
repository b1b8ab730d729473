"""Simulated scaling to 1,024 GPUs, and what planning and routing large jobs cost. Needs no GPU."""

import gc
import json
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import hybridsched as hs
from benchmarks.amplitude import LIMIT, network
from benchmarks.harness import Row, Skipped, Target, Timed, need_gpu
from hybridsched.cost.records import profile_to_record
from hybridsched.formats.machine_file import load_machine
from hybridsched.runtime.lazy.local import dense_operand
from hybridsched.runtime.lazy.planner import Wanted, plan_formula
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.request import Options
from hybridsched.runtime.simulated import snapshot_of

STORED_H100 = Path(__file__).parents[1] / "tests" / "data" / "calibration_v1.json"
AMPLITUDES, GPUS_PER_HOST, SEARCH = 1024, 8, "search:6s"
EFFICIENCIES = {8: Target(0.9, 0.98), 32: None, 128: Target(0.75, 0.95), 512: None, 1024: None}
TASKS, CHAINS, SIDE = (10**3, 10**4, 10**5), 50, 4096
LINEAR = Target(2, 1.25, is_ratio=True)
LATTICE_SIDE, BOND, LEAST_SLICES = 10, 10, 10**9


def scaling() -> Iterator[Row]:
    """The figure is the efficiency: one GPU's time over N times the time on N."""
    (inputs, sizes), rng = network(), np.random.default_rng(0)
    stacks = [_stack(rng, [sizes[label] for label in term]) for term in inputs]
    amplitudes = [
        hs.contract(
            *(each for stack, term in zip(stacks, inputs) for each in (hs.lazy(stack[i]), term)),
            [],
            optimize=SEARCH,
            device="gpu",
            memory_limit=LIMIT,
        )
        for i in range(AMPLITUDES)
    ]
    one = hs.simulate(*amplitudes, machine=_machine(1))
    for gpus, target in EFFICIENCIES.items():
        start = time.perf_counter()
        report = hs.simulate(*amplitudes, machine=_machine(gpus))
        notes = {
            "tasks": len(report.tasks),
            "busy": report.busy_share("gpu"),
            "work_over_one_gpus": report.multiply_adds / one.multiply_adds,
            "simulating_s": time.perf_counter() - start,
        }
        ours, ideal = _once(report.predicted_s), _once(one.predicted_s / gpus)
        yield Row(f"{gpus:,} GPUs, simulated", ours, f"one GPU / {gpus:,}", ideal, target, notes)


def graph_time() -> Iterator[Row]:
    """Planning includes routing every task once. The peer is the smallest graph, scaled up."""
    return _growth(_seconds, "seconds")


def graph_memory() -> Iterator[Row]:
    """The planner's and the router's. Tracing makes this five times slower than `graph_time`."""
    return _growth(_peak_bytes, "bytes")


def many_slices() -> Iterator[Row]:
    """A closed square lattice, against planning the same lattice with bonds that need no slices."""
    timed, report = {}, None
    for bond in (2, BOND):
        arguments: list[Any] = []
        for site in np.ndindex(LATTICE_SIDE, LATTICE_SIDE):
            row, column = site
            near = (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)
            bonds = [frozenset((site, x)) for x in near if min(x) >= 0 and max(x) < LATTICE_SIDE]
            arguments += (bond,) * len(bonds), bonds
        start = time.perf_counter()
        report = hs.simulate(
            *arguments,
            [],
            machine=_machine(128),
            optimize="greedy",
            device="gpu",
            memory_limit=LIMIT,
        )
        timed[bond] = _once(time.perf_counter() - start)
    assert report is not None
    slices = sum(task.pieces for task in report.tasks)
    assert slices >= LEAST_SLICES, f"the lattice has only {slices:,} slices"
    notes = {"slices": float(slices), "tasks": len(report.tasks)}
    yield Row("planning 10^9 slices, simulated", timed[BOND], "no slices", timed[2], None, notes)


def _machine(gpus: int) -> dict[str, Any]:
    try:
        need_gpu()
        calibration = profile_to_record(this_machine().profile(this_machine().require_gpus()[0]))
    except Skipped:
        calibration = json.loads(STORED_H100.read_text(encoding="utf-8"))
    return {
        "mode": "cluster",
        "hosts": -(-gpus // GPUS_PER_HOST),
        "cores": 64,
        "memory": "1 TiB",
        "gpus": min(gpus, GPUS_PER_HOST),
        "cpu": {"float64_per_core": "26 GFLOP/s", "memory_bandwidth": "200 GB/s"},
        "gpu": {"calibration": calibration, "memory": "79 GiB"},
        "network": "25 GB/s",
        "scheduler_time": "2 ms",
    }


def _stack(rng: Any, shape: list[int]) -> np.ndarray:
    """A tensor for each amplitude."""
    return rng.standard_normal((AMPLITUDES, *shape, 2), np.float32).view(np.complex64)[..., 0]


def _planning(tasks: int) -> Callable[[], None]:
    """Chains of products, each of which also reads its neighbour's last one."""
    layer = [hs.lazy(np.broadcast_to(np.ones(()), (SIDE, SIDE))) for _ in range(CHAINS)]
    for _ in range(tasks // CHAINS):
        layer = [hs.contract("ab,bc->ac", x, layer[i - 1]) for i, x in enumerate(layer)]
    options = Options(device="gpu")
    machine = load_machine(_machine(GPUS_PER_HOST) | {"mode": "in-process"})

    def plan() -> None:
        formula = Wanted(layer, options, None).formula(lambda x: dense_operand(x.shape, x.dtype))
        planned = plan_formula(formula, snapshot_of(machine, options, None), options)
        assert len(planned.schedule.routes) >= tasks, "tasks were bundled"

    return plan


def _growth(measure: Callable[[Callable[[], None]], float], unit: str) -> Iterator[Row]:
    _planning(CHAINS)()
    first = None
    for tasks in TASKS:
        amount = measure(_planning(tasks))
        first = first or amount / tasks
        ours, linear, notes = _once(amount), _once(tasks * first), {"per_task": amount / tasks}
        yield Row(f"{tasks:,} tasks, simulated", ours, "linear growth", linear, LINEAR, notes, unit)


def _seconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _peak_bytes(run: Callable[[], None]) -> int:
    gc.collect()
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _once(amount: float) -> Timed:
    return Timed(amount, amount, 1)

"""Jobs through a `Cluster` against the same in-process, and tiles that pass between workers."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hybridsched as hs
from benchmarks.harness import Row, Target, Timed, close_to, measure, need_gpu, random, simulated_s
from benchmarks.streaming import matrix

SIDE, CHAIN_SIDE, STEPS = 32768, 8192, 56
TILE = 4096, 8192
"""256 MiB."""
FLOOR_BYTES_PER_S, AIM_BYTES_PER_S = 10e9, 100e9
"""No link of the machine copies as fast as the aim."""


def cluster_jobs() -> Iterator[Row]:
    """The cluster's time includes sharing the operands with its workers."""
    cupy = need_gpu()
    a, b, vector = matrix(SIDE, SIDE), matrix(SIDE, SIDE), random(SIDE)
    product = close_to(a @ (b @ vector), lambda result: result @ vector)
    h, probe = random(CHAIN_SIDE, CHAIN_SIDE) / CHAIN_SIDE**0.5, random(CHAIN_SIDE)
    power, expected = hs.lazy(h), h @ probe
    for _ in range(STEPS):
        power, expected = hs.contract("ab,bc->ac", h, power), h @ expected
    chain = close_to(expected, lambda result: result @ probe)
    alone = {
        "chain": _measure(power.compute, chain),
        "product": _measure(lambda: hs.contract("ab,bc->ac", a, b), product),
    }
    cupy.get_default_memory_pool().free_all_blocks()
    with hs.Cluster() as cluster:
        for case, name, arguments, check in (
            (f"a chain of {STEPS} products of {CHAIN_SIDE}²", "chain", [power], chain),
            (f"a product of {SIDE}²", "product", ["ab,bc->ac", a, b], product),
        ):
            notes: dict[str, Any] = {"simulated_s": simulated_s(*arguments, mode="cluster")}
            ours = _measure(functools.partial(_run, cluster, arguments, notes), check)
            yield Row(
                case, ours, "in-process", alone[name], Target(1.2, 1.05, is_ratio=True), notes
            )


def handover() -> Iterator[Row]:
    """From the end of the maker's compute to the end of the reader, less the reader's compute.

    That includes Dask's round trip, and the copy over PCIe where one of the two has a GPU.
    """
    need_gpu()
    left, right = random(TILE[0], 16), random(16, TILE[1])
    with hs.Cluster(cpu_workers=1, gpus=[0, 0]) as cluster:
        for maker, reader in (("cpu", "gpu"), ("gpu", "cpu")):
            tile = hs.contract("ak,kb->ab", hs.lazy(left), right, device=maker)
            total = hs.contract("ab,ab->", tile, tile, device=reader)
            check = close_to(np.sum((left.T @ left) * (right @ right.T)))
            yield _handed(cluster, f"{maker} worker to {reader} worker", [total], check)
        tall, wide = random(TILE[0], TILE[0]) / TILE[0] ** 0.5, random(*TILE)
        tiles = [hs.lazy(wide), 2 * hs.lazy(wide)]
        for _ in range(24):
            tiles = [hs.contract("ak,kb->ab", tall, each, device="gpu") for each in tiles]
        total = hs.contract("ab,ab->", *tiles, device="gpu")
        check = close_to(total.compute(cluster=False))
        yield _handed(cluster, "between two workers of one GPU", [total], check)


def _measure(run: Callable[[], Any], check: Callable[[Any], None]) -> Timed:
    def check_and_rest(result: Any) -> None:
        check(result)
        time.sleep(0.15)  # for OpenBLAS's threads to stop spinning

    return measure(run, check_and_rest, 0, 3, 1)


def _run(cluster: Any, arguments: list[Any], notes: dict[str, Any]) -> Any:
    start = time.perf_counter()
    job = cluster.submit(*arguments)
    notes["submit_s"] = time.perf_counter() - start
    result, report = job.result(), job.report()
    notes.setdefault("runs_s", []).append(round(time.perf_counter() - start, 3))
    notes["tasks"] = len(report.tasks)
    notes["busy_s"] = job.timeline().busy_s()
    return result


def _handed(cluster: Any, case: str, roots: list[hs.Lazy], check: Callable[[Any], None]) -> Row:
    nbytes, samples, wholes = 8 * TILE[0] * TILE[1], [], []
    for _ in range(8):
        job = cluster.submit(*roots)
        check(job.result())
        events = job.timeline().events
        last = max(events, key=lambda each: each.end_s)
        reading = [each for each in events if each.name == last.name]
        making = [x for x in events if x.device != last.device and x.lane == "compute"]
        computing_s = sum(x.end_s - x.start_s for x in reading if x.lane == "compute")
        made_s = max(x.end_s for x in events if x.name != last.name and x.lane == "compute")
        if not making:
            raise AssertionError("one worker ran every task, so nothing was handed over")
        wholes.append(last.end_s - made_s)
        samples.append(wholes[-1] - computing_s)
    ours = Timed(samples[0], statistics.median(samples[1:]), len(samples) - 1)
    floor = Timed(*[nbytes / FLOOR_BYTES_PER_S] * 2, 1)
    notes = {"GB/s": nbytes / ours.median_s / 1e9, "with_reading_s": statistics.median(wholes[1:])}
    return Row(case, ours, "10 GB/s", floor, Target(1, AIM_BYTES_PER_S / FLOOR_BYTES_PER_S), notes)

"""Graphs of lazy arrays on pageable host memory: `device="auto"` against each device alone."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import hybridsched as hs
from benchmarks.harness import Row, Target, Timed, close_to, need_gpu, random, simulated_s
from benchmarks.streaming import matrix

SMALL, LARGE = 64, 4096
COUNTS = {"small": 2000, "vector": 64, "large": 8}
DEVICES = ("auto", "gpu", "cpu")
LEAST_RUNS, SECONDS = 7, 6.0
HOPELESS = 2
"""A device that is predicted to take this many times as long as the other is run only once."""
PAUSE_S = 0.12  # OpenBLAS's threads spin for this long, which would slow whatever is timed next

Checked = tuple[hs.Lazy, Callable[[Any], None]]


def graphs() -> Iterator[Row]:
    need_gpu()
    products = {kind: _products(kind) for kind in COUNTS}
    mixed = [each for kind in COUNTS for each in products[kind]]
    mixed = [mixed[i] for i in np.random.default_rng(0).permutation(len(mixed))]
    yield _compare("small, matrix-vector and large products", mixed, Target(1.15, 1.6))
    target = Target(1.1, 1.0, is_ratio=True)
    for kind, count in COUNTS.items():
        yield _compare(f"{count} {kind} products", products[kind], target)
    for side, steps in ((96, 200), (512, 40), (4096, 6)):
        case = f"{steps} steps of a recurrence, {side}²"
        yield _compare(case, [_recurrence(side, steps)], target)
    yield _compare("a sum of 16 products of 2048²", [_sum_of_products(2048, 16)], target)


def _products(kind: str) -> list[Checked]:
    side, made = SMALL if kind == "small" else LARGE, []
    for _ in range(COUNTS[kind]):
        a, vector = matrix(side, side), random(side)
        if kind == "vector":
            made.append((hs.contract("ab,b->a", hs.lazy(a), vector), close_to(a @ vector)))
        else:
            b = matrix(side, side)
            check = close_to(a @ (b @ vector), lambda result, v=vector: result @ v)
            made.append((hs.contract("ab,bc->ac", hs.lazy(a), b), check))
    return made


def _recurrence(side: int, steps: int) -> Checked:
    """Chebyshev's: each matrix is read by the next two."""
    h, vector = random(side, side) / (4 * side**0.5), random(side)
    lazies, vectors = [hs.lazy(np.eye(side)), hs.lazy(h)], [vector, h @ vector]
    for _ in range(steps):
        lazies.append(2 * hs.contract("ab,bc->ac", h, lazies[-1]) - lazies[-2])
        vectors.append(2 * h @ vectors[-1] - vectors[-2])
    return lazies[-1], close_to(vectors[-1], lambda result: result @ vector)


def _sum_of_products(side: int, terms: int) -> Checked:
    pairs, vector = [(matrix(side, side), matrix(side, side)) for _ in range(terms)], random(side)
    total = sum(i * hs.contract("ab,bc->ac", hs.lazy(a), b) for i, (a, b) in enumerate(pairs, 1))
    expected = sum(i * a @ (b @ vector) for i, (a, b) in enumerate(pairs, 1))
    return total, close_to(expected, lambda result: result @ vector)


def _compare(case: str, checked: Sequence[Checked], target: Target) -> Row:
    """The devices take turns, call by call. Each one's first and last result is checked."""
    lazies = [each for each, _ in checked]
    simulated = {x: simulated_s(*lazies, mode="in-process", device=x) for x in DEVICES}
    samples: dict[str, list[float]] = {device: [] for device in DEVICES}

    def run(device: str, is_checked: bool) -> float:
        start = time.perf_counter()
        results = hs.compute(*lazies, device=device)
        seconds = time.perf_counter() - start
        for result, (_, matches) in zip(results, checked, strict=True) if is_checked else ():
            matches(result)
        return seconds

    first_s = {device: run(device, True) for device in DEVICES}
    slower, quicker = sorted(("cpu", "gpu"), key=simulated.__getitem__, reverse=True)
    notes: dict[str, Any] = {"simulated_s": simulated}
    if simulated[slower] > HOPELESS * simulated[quicker]:
        notes[f"{slower}_once_s"] = first_s[slower]
        del samples[slower]
    time.sleep(PAUSE_S)
    order, end = list(samples), time.perf_counter() + SECONDS
    while len(samples["auto"]) < LEAST_RUNS or time.perf_counter() < end:
        for device in order:
            samples[device].append(run(device, False))
        order.reverse()
    for device in order:
        run(device, True)
    timed = {x: Timed(first_s[x], statistics.median(s), len(s)) for x, s in samples.items()}
    best = min(set(timed) - {"auto"}, key=lambda device: timed[device].median_s)
    notes |= {device: each.median_s for device, each in timed.items()}
    return Row(case, timed["auto"], f"device={best!r}", timed[best], target, notes)

"""Graphs of lazy arrays on pageable host memory: `device="auto"` against each device alone."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import hybridsched as hs
from benchmarks.harness import Row, Target, Timed, close_to, in_turn, need_gpu, random, simulated_s
from benchmarks.streaming import matrix

SMALL, LARGE = 64, 4096
COUNTS = {"small": 2000, "vector": 64, "large": 8}
HOPELESS = 2.5
"""A device that is predicted to take this many times as long as the other is run only once."""
PAUSE_S = 0.12  # OpenBLAS's threads spin for this long, which would slow whatever is timed next

Checked = tuple[hs.Lazy, Callable[[Any], None]]


def mixed_graph() -> Iterator[Row]:
    need_gpu()
    products = [each for kind in COUNTS for each in _products(kind)]
    order = np.random.default_rng(0).permutation(len(products))
    yield _compare(
        "small, matrix-vector and large products", [products[i] for i in order], Target(1.15, 1.6)
    )


def graph_routing() -> Iterator[Row]:
    need_gpu()
    target = Target(1.1, 1.0, is_ratio=True)
    for kind, count in COUNTS.items():
        yield _compare(f"{count} {kind} products", _products(kind), target)
    for side, steps in ((96, 200), (512, 40), (4096, 6)):
        yield _compare(
            f"{steps} steps of a recurrence, {side}²", [_recurrence(side, steps)], target
        )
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
    lazies = [each for each, _ in checked]

    def check(results: Sequence[Any]) -> None:
        for result, (_, matches) in zip(results, checked, strict=True):
            matches(result)
        time.sleep(PAUSE_S)

    runs = {x: functools.partial(hs.compute, *lazies, device=x) for x in ("auto", "gpu", "cpu")}
    start = time.perf_counter()
    check(runs["auto"]())
    first_s = time.perf_counter() - start - PAUSE_S
    simulated = {x: simulated_s(*lazies, mode="in-process", device=x) for x in runs}
    notes: dict[str, Any] = {"simulated_s": simulated}
    slower, quicker = sorted(("cpu", "gpu"), key=simulated.__getitem__, reverse=True)
    if simulated[slower] > HOPELESS * simulated[quicker]:
        start = time.perf_counter()
        results = runs.pop(slower)()
        notes[f"{slower}_once_s"] = time.perf_counter() - start
        check(results)
        del results
    timed = in_turn(runs, check, 0.05)
    best = min(set(timed) - {"auto"}, key=lambda device: timed[device].median_s)
    (plan := hs.plan(*lazies))()
    notes |= {x: each.median_s for x, each in timed.items()}
    notes["busy_s"] = plan.timeline().busy_s()
    ours = Timed(first_s, timed["auto"].median_s, timed["auto"].runs)
    return Row(case, ours, f"device={best!r}", timed[best], target, notes)

"""Timing, checking and the record of one comparison."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import hybridsched as hs

calibration: dict[str, Any] = {}
"""The output of `hybridsched calibrate --json` at the start of the run."""


class Skipped(Exception):
    """The benchmark cannot run here; the message says why."""


@dataclass(frozen=True)
class Timed:
    first_s: float
    median_s: float
    runs: int


@dataclass(frozen=True)
class Target:
    """A speed-up to reach or, with `is_ratio`, a ratio of times to stay under after some slack."""

    floor: float
    aim: float
    is_ratio: bool = False
    slack_s: tuple[float, float] = (0.0, 0.0)


@dataclass(frozen=True)
class Row:
    case: str
    ours: Timed
    peer: str
    theirs: Timed
    target: Target | None
    notes: Mapping[str, Any] = field(default_factory=dict)
    unit: str = "seconds"
    """Or "bytes" or "count", which then stand in place of the times."""

    @property
    def figure(self) -> float:
        ratio = self.ours.median_s / self.theirs.median_s
        return ratio if self.target and self.target.is_ratio else 1 / ratio

    @property
    def verdict(self) -> str:
        if (target := self.target) is None:
            return "no target"
        for name, bound, slack_s in zip(
            ("aim", "floor"), (target.aim, target.floor), target.slack_s[::-1]
        ):
            allowed_s = self.theirs.median_s * (bound if target.is_ratio else 1 / bound) + slack_s
            if self.ours.median_s <= allowed_s:
                return f"{name} met"
        return "MISSED"


def measure(
    run: Callable[[], Any],
    check: Callable[[Any], None],
    seconds: float = 0.4,
    least_runs: int = 5,
    warm_ups: int = 3,
) -> Timed:
    """The first call apart, then the median. The first and the last result are checked."""
    start = time.perf_counter()
    result = run()
    first_s = time.perf_counter() - start
    check(result)
    for _ in range(warm_ups):
        result = None
        result = run()
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < least_runs or time.perf_counter() < end:
        result = None
        start = time.perf_counter()
        result = run()
        samples.append(time.perf_counter() - start)
    check(result)
    return Timed(first_s, statistics.median(samples), len(samples))


def in_turn(
    runs: Mapping[str, Callable[[], Any]], check: Callable[[Any], None], seconds: float = 0.05
) -> dict[str, Timed]:
    """For close races: rounds in changing order, so that no side always inherits a busy machine."""
    orders = list(itertools.permutations(runs))
    rounds = [
        {
            name: measure(runs[name], check, seconds, 2, 3 if order is orders[0] else 1)
            for name in order
        }
        for order in orders * (6 // len(orders))
    ]
    return {
        name: Timed(
            rounds[0][name].first_s,
            statistics.median(each[name].median_s for each in rounds),
            sum(each[name].runs for each in rounds),
        )
        for name in runs
    }


def close_to(
    expected: Any, pick: Callable[[Any], Any] = lambda x: x, tolerance: float = 1e-10
) -> Callable[[Any], None]:
    """A check of the whole result, or of what `pick` takes from one too large to recompute."""

    def check(result: Any) -> None:
        found = pick(result.get() if hasattr(result, "get") else np.asarray(result))
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        if not error <= tolerance:
            raise AssertionError(f"wrong result: relative error {error:.3g}")

    return check


def random(*shape: int) -> np.ndarray:
    """Large arrays are scaled copies of one random slab, which is much quicker to make."""
    rng = np.random.default_rng(np.random.SeedSequence())
    if np.prod(shape) <= 2**24:
        return rng.standard_normal(shape)
    return np.multiply.outer(rng.uniform(0.5, 2, shape[0]), rng.standard_normal(shape[1:]))


def simulated_s(*arguments: Any, mode: str, **options: Any) -> float:
    """What the simulator makes of this machine's profile."""
    return hs.simulate(*arguments, machine=calibration | {"mode": mode}, **options).predicted_s


def need_gpu() -> Any:
    try:
        hs.put(0.0, device="gpu")
    except hs.DeviceError as error:
        raise Skipped(str(error)) from None
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    return cupy


def synchronised(cupy: Any, run: Callable[[], Any]) -> Callable[[], Any]:
    def wait() -> Any:
        result = run()
        cupy.cuda.runtime.deviceSynchronize()
        return result

    return wait

"""`device="auto"` over the faster of the two forced devices, for TEBD and DMRG.

Each device makes the same calls in a process of its own. In one process, whichever came second
would find the other's plans, and `auto` would learn from its rivals.
"""

import contextlib
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.harness import Row, Target, Timed, need_gpu
from benchmarks.mps_timing import (
    another_dt,
    at_bond,
    evolve,
    notes_of,
    saturated_ground_state,
    saturated_quench,
    sweep,
    timing,
    within,
)
from hybridsched.apps import mps

# By bond: the sites and steps of a TEBD call, and the sites of a DMRG sweep.
CASES = {
    **dict.fromkeys((16, 32, 64, 100), (100, 12, 32)),
    200: (100, 4, 32),
    400: (50, 3, 32),
    1000: (28, 1, 24),
}
DEVICES = ("auto", "gpu", "cpu")
TARGET = Target(1.1, 1.0, is_ratio=True)
LEAST_ROUNDS, MOST_ROUNDS, RACE_S = 7, 60, 10.0
# A forced device runs no more once it has been this much slower than the other: in its first call,
# and in the best of four.
_HOPELESS = 2.0, 1.3
_SPIN_S = 0.12  # OpenBLAS's threads would disturb the next process for this long

_Pools = dict[str, ProcessPoolExecutor]
_held: dict[str, Any] = {}


def mps_routing() -> Iterator[Row]:
    need_gpu()
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {x: stack.enter_context(ProcessPoolExecutor(1, context)) for x in DEVICES}
        for warming in [pool.submit(_warm_up) for pool in pools.values()]:
            warming.result()
        for bond, (sites, steps, _) in CASES.items():
            model = mps.xxz(sites)
            yield from _race(pools, "TEBD", model, saturated_quench(model, bond), bond, steps)
        for bond, (_, _, sites) in CASES.items():
            model = mps.xxz(sites)
            yield from _race(pools, "DMRG", model, saturated_ground_state(model, bond), bond, 0)


def _race(
    pools: _Pools, method: str, model: Any, start: Any, bond: int, steps: int
) -> Iterator[Row]:
    """The first call apart, then rounds in changing order, each continuing the one before."""
    for loading in [pool.submit(_load, model, start) for pool in pools.values()]:
        loading.result()
    samples: dict[str, list[float]] = {device: [] for device in DEVICES}
    running, firsts = set(DEVICES), []
    orders, end = itertools.cycle(itertools.permutations(DEVICES)), time.monotonic() + RACE_S
    for number, order in zip(range(MOST_ROUNDS + 1), orders):
        if number > LEAST_ROUNDS and time.monotonic() > end:
            break
        dt = another_dt()
        for device in filter(running.__contains__, order):
            call = pools[device].submit(_advance, device, bond, steps, dt, not number)
            seconds, value, notes = call.result()
            samples[device].append(seconds)
            firsts += [] if number else [value]
            if device == "auto":
                last_notes = notes
            if notes["steps"]["cpu"]:
                time.sleep(_SPIN_S)
        fast, slow = sorted(("cpu", "gpu"), key=lambda device: min(samples[device]))
        if min(samples[slow]) > _HOPELESS[number > 2] * min(samples[fast]) and (
            number or slow == "cpu"
        ):
            running.discard(slow)
    timed = {x: Timed(s[0], statistics.median(s[1:] or s), len(s)) for x, s in samples.items()}
    notes = last_notes | {
        f"{x}_quartiles_ms": np.round(np.percentile(s[1:] or s, [25, 50, 75]) * 1e3, 1).tolist()
        for x, s in samples.items()
    }
    best = min(("cpu", "gpu"), key=lambda device: timed[device].median_s)
    # With the first call, and with those in which `auto` tries the slower side.
    notes["ratio_of_totals"] = sum(samples["auto"][: len(samples[best])]) / sum(samples[best])
    yield Row(
        f"{method}, χ = {bond}", timed["auto"], f"device={best!r}", timed[best], TARGET, notes
    )
    tolerance = 1e-8 + min(start.discarded**0.5, 0.01) if steps else 1e-5
    within("the result between the devices", np.ptp(firsts, axis=0).max(), tolerance)


def _warm_up() -> None:
    """Starts CUDA and loads the kernels, with loops of other sizes than the cases'."""
    model = mps.xxz(8)
    for device in ("gpu", "cpu"):
        evolve(model, mps.neel(model), 10, 4, device)
        sweep(model, mps.neel(model), 4, device)


def _load(model: Any, state: Any) -> None:
    _held.update(model=model, state=state)


def _advance(device: str, bond: int, steps: int, dt: float, is_checked: bool) -> tuple[Any, ...]:
    """The time, Sz or the energy, and the notes. No steps mean a DMRG sweep."""
    model, state = _held["model"], _held["state"]
    if steps:
        seconds, state = timing(evolve, model, state, steps, bond, device, dt)
        value = state.expect("Sz") if is_checked else None
    else:
        seconds, (value, state) = timing(sweep, model, state, bond, device)
    _held["state"] = at_bond(state, bond)
    return seconds, value, notes_of(state, [])

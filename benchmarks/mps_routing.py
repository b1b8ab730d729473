"""`device="auto"` over the faster of the two forced devices, for TEBD and DMRG."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Row, Target, Timed, need_gpu
from benchmarks.mps_timing import (
    DT,
    another_dt,
    at_bond,
    evolve,
    gpu_utilisation,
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
    **dict.fromkeys((16, 32, 64, 100), (100, 4, 32)),
    200: (100, 2, 32),
    400: (50, 1, 32),
    1000: (28, 1, 24),
}
DEVICES = ("auto", "gpu", "cpu")
TARGET = Target(1.1, 1.0, is_ratio=True)
RACE_S, LEAST_ROUNDS, MOST_ROUNDS, SAMPLED_S = 1.5, 2, 12, 0.4
_HOPELESS = 2.5  # a forced device that is this much slower than the other runs no more
_SLOW_CPU_BOND = 400  # from here a CPU's first call has nothing left to compile

Advance = Callable[[Any, str, bool], Any]
"""The next state from a state, a device, and whether this is the call that is compared."""


def mps_routing() -> Iterator[Row]:
    need_gpu()
    for bond, (sites, steps, _) in CASES.items():
        yield from _tebd(mps.xxz(sites), steps, bond)
    for bond, (_, _, sites) in CASES.items():
        yield from _dmrg(mps.xxz(sites), bond)


def _tebd(model: Any, steps: int, bond: int) -> Iterator[Row]:
    def advance(state: Any, device: str, is_first: bool) -> Any:
        return evolve(model, state, steps, bond, device, DT if is_first else another_dt())

    row, firsts = _race(f"TEBD, χ = {bond}", saturated_quench(model, bond), advance, bond)
    yield row
    spins = np.array([state.expect("Sz") for state in firsts])
    tolerance = 1e-8 + min(firsts[0].discarded ** 0.5, 0.01)
    within("Sz between the devices", np.ptp(spins, axis=0).max(), tolerance)


def _dmrg(model: Any, bond: int) -> Iterator[Row]:
    energies = []

    def advance(state: Any, device: str, is_first: bool) -> Any:
        energy, state = sweep(model, state, bond, device)
        energies.append(energy)
        return state

    yield _race(f"DMRG, χ = {bond}", saturated_ground_state(model, bond), advance, bond)[0]
    within("the energy between the devices", np.ptp(energies[: len(DEVICES)]), 1e-5)


def _race(case: str, start: Any, advance: Advance, bond: int) -> tuple[Row, list[Any]]:
    """Each device continues its own run, in rounds of changing order. Also the first states."""
    first = {device: timing(advance, start, device, True) for device in DEVICES}
    states = {device: state for device, (_, state) in first.items()}
    samples: dict[str, list[float]] = {device: [] for device in DEVICES}
    running = set(DEVICES)
    if bond >= _SLOW_CPU_BOND and first["cpu"][0] > _HOPELESS * first["gpu"][0]:
        samples["cpu"].append(first["cpu"][0])
        running.remove("cpu")
    turns = [DEVICES[i:] + DEVICES[:i] for i in range(len(DEVICES))]
    orders = itertools.cycle([each for turn in turns for each in (turn, turn[::-1])])
    end = time.perf_counter() + RACE_S
    for rounds, order in zip(range(1, MOST_ROUNDS + 1), orders):
        for device in filter(running.__contains__, order):
            seconds, states[device] = timing(advance, states[device], device, False)
            samples[device].append(seconds)
        if rounds >= LEAST_ROUNDS:
            fast, slow = sorted(("cpu", "gpu"), key=lambda device: min(samples[device]))
            if min(samples[slow]) > _HOPELESS * min(samples[fast]):
                running.discard(slow)
            if time.perf_counter() > end:
                break
    timed = {x: Timed(first[x][0], statistics.median(s), len(s)) for x, s in samples.items()}
    best = min(("cpu", "gpu"), key=lambda device: timed[device].median_s)
    notes = {device: each.median_s for device, each in timed.items()}
    notes |= {"rounds": rounds} | _alone(at_bond(states["auto"], bond), advance)
    row = Row(case, timed["auto"], f"device={best!r}", timed[best], TARGET, notes)
    return row, [state for _, state in first.values()]


def _alone(state: Any, advance: Advance) -> dict[str, Any]:
    """The notes of `auto`, from calls of their own: NVML's window would span the rivals' too."""
    end = time.perf_counter() + SAMPLED_S
    with gpu_utilisation() as percentages:
        while time.perf_counter() < end:
            state = advance(state, "auto", False)
    return notes_of(state, percentages)

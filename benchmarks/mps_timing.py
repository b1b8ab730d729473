"""Saturated matrix product states, and the timing of runs that never repeat themselves."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pynvml

from benchmarks.harness import Skipped, Timed, need_gpu
from hybridsched.apps import mps
from hybridsched.runtime.hardware import find_gpus

DT, CUTOFF, LANCZOS_STEPS = 0.1, 1e-12, 6
REPEAT_S, MOST_REPEATS = 2.5, 5
_SAMPLE_S, _SETTLE_S = 0.05, 0.2  # NVML reports the mean of a window that has passed

_repeats = itertools.count()


@dataclass(frozen=True)
class Measured:
    timed: Timed
    first: Any
    """The state after the first call."""
    notes: dict[str, Any]


def has_gpu() -> bool:
    try:
        need_gpu()
    except Skipped:
        return False
    return True


def another_dt() -> float:
    """Within 5% of `DT`. A run with the same step would find all its plans in the caches."""
    return DT * (0.95 + 0.1 * (next(_repeats) * 0.618034 % 1))


def evolve(model: Any, state: Any, steps: int, bond: int, device: str, dt: float = DT) -> Any:
    return mps.tebd(model, state, dt, steps * dt, bond, CUTOFF, device=device)


def sweep(model: Any, state: Any, bond: int, device: str) -> tuple[float, Any]:
    options = {"sweeps": 1, "noise": 0, "lanczos_steps": LANCZOS_STEPS, "device": device}
    return mps.dmrg(model, state, [bond], None, callback=_record_bond, **options)


def saturated_quench(model: Any, bond: int, device: str = "auto") -> Any:
    """The Néel state, evolved in long steps until a little after it has filled the bond."""
    state = mps.tebd(
        *(model, mps.neel(model), 0.25, 50.0, bond, CUTOFF),
        callback=lambda step: step.bond >= bond,
        device=device,
    )
    return at_bond(evolve(model, state, 2, bond, device), bond)


def saturated_ground_state(model: Any, bond: int, device: str = "auto") -> Any:
    """Two sweeps at the full bond, after a ramp."""
    ramp = [min(16 * 2**i, bond) for i in range(max(bond // 32, 4).bit_length())]
    _, state = mps.dmrg(
        *(model, mps.neel(model), ramp, None),
        sweeps=len(ramp),
        tolerance=0,
        noise=1e-4,
        lanczos_steps=LANCZOS_STEPS,
        device=device,
    )
    for _ in range(2):
        _, state = sweep(model, state, bond, device)
    return at_bond(state, bond)


def at_bond(state: Any, bond: int) -> Any:
    if _bond(state) != bond:
        raise AssertionError(f"the largest bond is {_bond(state)}, not {bond}")
    return state


def _record_bond(sweep: mps.Sweep) -> None:
    sweep.records.append(sweep.bond)


def _bond(state: Any) -> int:
    """Reading a DMRG state's `bonds` would first make it canonical, which takes about a sweep."""
    return state.run.records[-1] if state.run.records else max(state.bonds)


def within(what: str, deviation: float, tolerance: float) -> None:
    if not deviation <= tolerance:
        raise AssertionError(f"wrong result: {what} is off by {deviation:.3g} > {tolerance:.3g}")


def timing(run: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """A run ends with a truncation on the host, so at most one product is left on a GPU."""
    start = time.perf_counter()
    result = run(*arguments)
    return time.perf_counter() - start, result


def measure_runs(first: Callable[[], Any], again: Callable[[Any], Any], bond: int) -> Measured:
    """The first call apart; then the median of `again`, which gets the state before it."""
    first_s, first_state = timing(first)
    state, samples = at_bond(first_state, bond), []
    with gpu_utilisation() as percentages:
        while not samples or (sum(samples) < REPEAT_S and len(samples) < MOST_REPEATS):
            seconds, state = timing(again, state)
            samples.append(seconds)
    timed = Timed(first_s, statistics.median(samples), len(samples))
    return Measured(timed, first_state, notes_of(at_bond(state, bond), percentages))


def notes_of(state: Any, percentages: list[int]) -> dict[str, Any]:
    seconds = state.run.seconds
    return {
        "bond": _bond(state),
        "gpu_percent": round(statistics.mean(percentages)) if percentages else None,
        **{
            f"{part}_percent": round(100 * s / sum(seconds.values())) for part, s in seconds.items()
        },
        "steps": dict(state.run.steps),
    }


@contextmanager
def gpu_utilisation() -> Iterator[list[int]]:
    """Fills a list with the first GPU's utilisation, if there is one that reports it."""
    samples: list[int] = []
    ids, done = find_gpus().ids, threading.Event()
    if not ids:
        yield samples
        return

    def sample() -> None:
        try:
            if ids[0].isdecimal():
                card = pynvml.nvmlDeviceGetHandleByIndex(int(ids[0]))
            else:
                card = pynvml.nvmlDeviceGetHandleByUUID(ids[0])
            done.wait(_SETTLE_S)
            while not done.wait(_SAMPLE_S):
                samples.append(pynvml.nvmlDeviceGetUtilizationRates(card).gpu)
        except pynvml.NVMLError:  # a MIG slice has no such figure
            pass

    pynvml.nvmlInit()
    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
        pynvml.nvmlShutdown()

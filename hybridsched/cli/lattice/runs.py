"""Solves a case on one kind of device, or on each."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridsched.apps import lattice
from hybridsched.apps.lattice.fermions import Fermion
from hybridsched.cli import output
from hybridsched.errors import DeviceError, MemoryLimitError

_NOTE_EVERY_S = 10.0


@dataclass(frozen=True, eq=False)
class Case:
    gauge: np.ndarray
    fermion: Fermion
    antiperiodic: str
    source: tuple[int, ...]
    grid: str | None


@dataclass(frozen=True)
class Run:
    decomposition: Any
    set_up_s: float
    pion: lattice.Pion


@dataclass(frozen=True)
class Outcome:
    runs: list[Run]
    skipped: dict[str, str]
    """Why a kind of device could not take part in a comparison."""


def solve(
    case: Case, settings: Mapping[str, Any], devices: Sequence[str], place: Mapping[str, Any]
) -> Outcome:
    runs, refusals = [], {}
    for device in devices:
        try:
            runs.append(_run(case, settings, device, place))
        except (DeviceError, MemoryLimitError) as error:
            refusals[device] = error
    if not runs:
        raise refusals[devices[0]]
    return Outcome(runs, {device: str(error) for device, error in refusals.items()})


def _run(case: Case, settings: Mapping[str, Any], device: str, place: Mapping[str, Any]) -> Run:
    start_s = noted_s = time.perf_counter()

    def monitor(progress: lattice.Progress) -> None:
        nonlocal noted_s
        if time.perf_counter() > noted_s + _NOTE_EVERY_S:
            noted_s = time.perf_counter()
            output.note(f"iteration {progress.iterations:,}: residual {progress.residual:.1e}")

    options: dict[str, Any] = {"antiperiodic": case.antiperiodic, "grid": case.grid, **place}
    with lattice.Dirac(case.gauge, case.fermion, device=device, **options) as dirac:
        set_up_s = time.perf_counter() - start_s
        return Run(
            dirac.decomposition, set_up_s, dirac.pion(case.source, monitor=monitor, **settings)
        )

"""Runs the cases of `tebd` and `dmrg`, in this process or as jobs."""

import math
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import hybridsched as hs
from hybridsched.apps import mps
from hybridsched.apps.mps.scans import checked
from hybridsched.cli.mps.cases import Case
from hybridsched.cli.mps.measuring import Observer, record_sweep
from hybridsched.cli.mps.outputs import Outputs
from hybridsched.cli.mps.tables import Result
from hybridsched.cli.options import check_one_place, embedded
from hybridsched.cli.output import note
from hybridsched.errors import InputError
from hybridsched.runtime.hardware import usable_cores
from hybridsched.runtime.request import parse_options

_TABLE_ROWS = 10


@dataclass(frozen=True)
class Place:
    device: str
    memory_limit: str | None
    scheduler: str | None
    in_process: bool
    cpu_workers: int | None
    gpus: int | None
    host_limit: str | None = None

    def __post_init__(self) -> None:
        parse_options(None, "auto", self.device, self.memory_limit)
        check_one_place(self.in_process, self.scheduler, self.cpu_workers, self.gpus)

    def observer(self, case: Case, names: Sequence[str], every: int = 1) -> Observer:
        """Only the run is bound to a GPU: this process may have none."""
        device = "cpu" if self.device == "cpu" else "auto"
        observer = Observer(case.model, names, device, self.memory_limit, every)
        observer.check()
        return observer

    def run(self, function: Callable[..., Any], runs: list[dict[str, Any]]) -> list[Any]:
        """For each run its result or its error, unless all fail."""
        common: dict[str, Any] = {"device": self.device, "memory_limit": self.memory_limit}
        if self.host_limit is not None:
            common["host_limit"] = self.host_limit
        common["progress"] = sys.stderr.isatty()
        asked = self.scheduler or self.cpu_workers is not None or self.gpus is not None
        if len(runs) == 1 and not asked:
            return [function(**runs[0], **common)]
        for run in runs:  # before a cluster starts, and before any run does
            checked(function, run | common)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"run \d+ failed")  # the outputs say so
            if self.in_process:
                return mps.scan(function, runs, **common)
            with self._cluster(len(runs)) as cluster:
                note(f"dashboard: {cluster.dashboard_link}")
                return mps.scan(function, runs, cluster, **common)

    def _cluster(self, runs: int) -> Any:
        if self.scheduler:
            return hs.connect(self.scheduler)
        workers = self.cpu_workers
        if workers is None and self.device != "gpu":
            workers = min(runs, usable_cores())
        return embedded(self.device, workers, self.gpus)


def evolve(
    cases: Sequence[Case],
    settings: Mapping[str, Any],
    names: Sequence[str],
    every: int | None,
    place: Place,
    outputs: Outputs,
) -> None:
    outputs.check(cases)
    if every is not None and every < 1:
        raise InputError(f"--every must be a whole number from 1, not {every}")
    if every is None and outputs.shows_everything:
        every = 1
    observers = [
        place.observer(case, names, every or _a_tenth(settings["t"], case.parameters["dt"]))
        for case in cases
    ]
    runs = [
        {**case.arguments, **settings, **outputs.checkpoints(case), "callback": observer}
        for case, observer in zip(cases, observers)
    ]
    results = []
    for case, observer, found in zip(cases, observers, place.run(mps.tebd, runs)):
        if isinstance(found, Exception):
            results.append(Result(case, error=found))
        else:
            observer.check_rows(found.run.records)
            first = observer.at(0 if settings["imaginary"] else case.state.time, case.state)
            results.append(Result(case, found, [first, *found.run.records]))
    outputs.write(results, settings)


def minimise(
    cases: Sequence[Case],
    settings: Mapping[str, Any],
    names: Sequence[str],
    place: Place,
    outputs: Outputs,
) -> None:
    outputs.check(cases)
    observers = [place.observer(case, names) for case in cases]
    runs = [
        {**case.arguments, **settings, **outputs.checkpoints(case), "callback": record_sweep}
        for case in cases
    ]
    results = []
    for case, observer, found in zip(cases, observers, place.run(mps.dmrg, runs)):
        if isinstance(found, Exception):
            results.append(Result(case, error=found))
            continue
        (energy, state), error = found, None
        row = {"energy": energy, "converged": state.run.converged, "sweeps": len(state.run.records)}
        try:
            row |= observer.measure(state)
        except hs.HybridschedError as failure:  # a variance needs more memory than the run did
            error = failure
        results.append(Result(case, state, [row], state.run.records, error))
    outputs.write(results, settings)


def _a_tenth(t: float, dt: float) -> int:
    """Of the steps. The run itself refuses a bad `t` or `dt`."""
    steps = abs(t / dt) if dt else 0.0
    return max(math.ceil(round(steps) / _TABLE_ROWS), 1) if math.isfinite(steps) else 1

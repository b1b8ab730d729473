"""Runs the cases of `tebd` and `dmrg`, in this process or as jobs."""

import math
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import hybridsched as hs
from hybridsched.apps import mps
from hybridsched.apps.mps.scans import checked
from hybridsched.cli.mps.cases import Case
from hybridsched.cli.mps.measuring import Observer, record_sweep
from hybridsched.cli.mps.outputs import Outputs
from hybridsched.cli.mps.tables import Result
from hybridsched.cli.options import embedded
from hybridsched.cli.output import note
from hybridsched.cli.place import Place
from hybridsched.errors import InputError
from hybridsched.runtime.hardware import usable_cores

_TABLE_ROWS = 10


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
        _observer(place, case, names, every or _a_tenth(settings["t"], case.parameters["dt"]))
        for case in cases
    ]
    runs = [
        {**case.arguments, **settings, **outputs.checkpoints(case), "callback": observer}
        for case, observer in zip(cases, observers)
    ]
    results = []
    for case, observer, found in zip(cases, observers, _run(place, mps.tebd, runs)):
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
    host_limit: str | None,
    outputs: Outputs,
) -> None:
    outputs.check(cases)
    observers = [_observer(place, case, names) for case in cases]
    runs = [
        {**case.arguments, **settings, **outputs.checkpoints(case), "callback": record_sweep}
        for case in cases
    ]
    results = []
    for case, observer, found in zip(
        cases, observers, _run(place, mps.dmrg, runs, host_limit=host_limit)
    ):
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


def _observer(place: Place, case: Case, names: Sequence[str], every: int = 1) -> Observer:
    """Only the run is bound to a GPU: this process may have none."""
    device = "cpu" if place.device == "cpu" else "auto"
    observer = Observer(case.model, names, device, place.memory_limit, every)
    observer.check()
    return observer


def _run(
    place: Place, function: Callable[..., Any], runs: list[dict[str, Any]], **common: Any
) -> list[Any]:
    """For each run its result or its error, unless all fail."""
    common |= {"device": place.device, "memory_limit": place.memory_limit}
    common["progress"] = sys.stderr.isatty()
    if len(runs) == 1 and not place.asks_for_cluster:
        return [function(**runs[0], **common)]
    for run in runs:  # before a cluster starts, and before any run does
        checked(function, run | common)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"run \d+ failed")  # the outputs say so
        if place.in_process:
            return mps.scan(function, runs, **common)
        with _cluster(place, len(runs)) as cluster:
            note(f"dashboard: {cluster.dashboard_link}")
            return mps.scan(function, runs, cluster, **common)


def _cluster(place: Place, runs: int) -> Any:
    if place.scheduler:
        return hs.connect(place.scheduler)
    workers = place.cpu_workers
    if workers is None and place.device != "gpu":
        workers = min(runs, usable_cores())
    return embedded(place.device, workers, place.gpus)

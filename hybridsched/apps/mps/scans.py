"""Many runs of TEBD or DMRG that differ in their arguments."""

import inspect
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hybridsched.apps.mps import evolution, ground_state
from hybridsched.apps.mps.jobs import on_cluster
from hybridsched.apps.mps.runs import console
from hybridsched.errors import InputError

Arguments = dict[str, Any]
Show = Callable[[float], None]

_POLL_S = 0.05
_ESTIMATES: dict[Any, Callable[[Arguments], tuple[float, float]]] = {
    evolution.tebd: evolution.estimate,
    ground_state.dmrg: ground_state.estimate,
}


def scan(
    function: Callable[..., Any],
    runs: Iterable[Mapping[str, Any]],
    cluster: Any = None,
    *,
    progress: bool = False,
    **common: Any,
) -> list[Any]:
    """The results of `function`, which is `tebd` or `dmrg`, for each run's arguments, in order.

    A run's own arguments override the `common` ones. On a cluster, each run is a job of its own.
    A run that fails gives a warning, and its error in place of its result. If all fail, the first
    error is raised.
    """
    from rich.progress import Progress

    if not any(function is each for each in _ESTIMATES):
        raise InputError(f"a scan runs mps.tebd or mps.dmrg, not {function!r:.80}")
    calls = _calls(function, runs, common)
    with Progress(console=console(), transient=True, disable=not progress) as bar:
        task = bar.add_task(f"{len(calls):,} runs", total=len(calls))

        def show(done: float) -> None:
            bar.update(task, completed=done)

        if cluster is None:
            results = _in_turn(function, calls, show)
        else:
            results = _as_jobs(function, cluster, calls, show)
    errors = {i: each for i, each in enumerate(results) if isinstance(each, Exception)}
    if errors and len(errors) == len(results):
        raise errors[0]
    for i, error in errors.items():
        warnings.warn(f"run {i} failed: {error}", RuntimeWarning, stacklevel=2)
    return results


def checked(function: Callable[..., Any], given: Arguments) -> tuple[Arguments, float, float]:
    """All of a run's arguments, and its estimate. Raises what the run would at its start."""
    bound = inspect.signature(function).bind(**given)
    bound.apply_defaults()
    return bound.arguments, *_ESTIMATES[function](bound.arguments)


def _calls(function: Callable[..., Any], runs: Any, common: Arguments) -> list[Arguments]:
    if isinstance(runs, Mapping) or not isinstance(runs, Iterable):
        raise InputError(f"runs must be a list of dicts of arguments, not {type(runs).__name__}")
    signature, calls, writers = inspect.signature(function), [], dict[str, int]()
    for i, run in enumerate(runs):
        if not isinstance(run, Mapping):
            raise InputError(f"run {i} must be a dict of arguments, not {type(run).__name__}")
        calls.append({**common, **run})
        try:
            signature.bind(**calls[i])
        except TypeError as error:
            raise InputError(f"run {i}: {error}") from None
        if "cluster" in run:
            raise InputError(f"run {i} names a cluster; give one to the scan instead")
        path = calls[i].get("checkpoint")
        if not isinstance(path, str | os.PathLike):
            continue
        if (first := writers.setdefault(os.path.realpath(path), i)) != i:
            raise InputError(f"runs {first} and {i} would overwrite one checkpoint, {path}")
    return calls


def _in_turn(function: Callable[..., Any], calls: list[Arguments], show: Show) -> list[Any]:
    results = []
    for arguments in calls:
        results.append(_or_error(function, **arguments))
        show(len(results))
    return results


def _as_jobs(
    function: Callable[..., Any], cluster: Any, calls: list[Arguments], show: Show
) -> list[Any]:
    """An interrupted scan cancels its jobs."""

    def submit(arguments: Arguments) -> Any:
        return on_cluster(cluster, function, *checked(function, arguments))

    entries, jobs = [], []
    try:
        for arguments in calls:
            entries.append(_or_error(submit, arguments))
            if not isinstance(entries[-1], Exception):
                jobs.append(entries[-1])
        while waiting := [job for job in jobs if not job.wait(0)]:
            show(len(calls) - len(waiting) + sum(job.progress for job in waiting))
            time.sleep(_POLL_S)
    finally:
        for job in jobs:
            job.cancel()
    return [each if isinstance(each, Exception) else _or_error(each.result) for each in entries]


def _or_error(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except Exception as error:  # also from a callback; the other runs are still wanted
        return error

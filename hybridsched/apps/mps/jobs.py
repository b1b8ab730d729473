"""Runs TEBD or DMRG as a job on one worker of a cluster."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import hybridsched as hs


def on_cluster(
    cluster: Any,
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    multiply_adds: float,
    serial_s: float,
) -> Any:
    """The job of `function(**arguments)`. Cancelled, it stops after its current step or sweep."""
    if not hasattr(cluster, "call"):
        raise hs.InputError(
            f"cluster must come from hs.Cluster or hs.connect, not be {type(cluster).__name__}"
        )
    sent = {**arguments, "progress": False}  # the bar belongs on the caller's terminal
    if sent["checkpoint"] is not None:  # a worker has a working folder of its own
        sent["checkpoint"] = os.path.abspath(sent["checkpoint"])
    return cluster.call(
        _run,
        function,
        sent,
        device=sent["device"],
        name=function.__name__,
        multiply_adds=multiply_adds,
        serial_s=serial_s,
        monitored=True,
    )


def _run(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    monitor: Callable[[float | None], None],
) -> Any:
    callback = arguments["callback"]

    def watched(stage: Any) -> Any:
        total = getattr(stage, "steps", None) or arguments.get("sweeps")
        monitor(stage.number / total if total else None)
        return None if callback is None else callback(stage)

    if arguments["device"] == "gpu" and not _has_gpu():  # the job's own worker was lost
        arguments["device"] = "auto"
    return function(**arguments | {"callback": watched})


def _has_gpu() -> bool:
    try:
        hs.put(0.0, device="gpu")
    except hs.DeviceError:
        return False
    return True

"""Options that several commands take, and the cluster that they choose."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

import hybridsched as hs
from hybridsched.cli import output
from hybridsched.errors import InputError
from hybridsched.importing import importing

_HOST = "127.0.0.1"

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="auto, cpu or gpu.")]
Limit = Annotated[str | None, typer.Option(help="For each device, such as 2GiB.")]
Out = Annotated[
    Path | None, typer.Option(help="Save the result: .npy, .h5, .zarr, or .npz for its blocks.")
]
Optimize = Annotated[
    str, typer.Option(help="auto, greedy, optimal, none, or a time to search, like search:30s.")
]
Scheduler = Annotated[str | None, typer.Option(help="A running cluster's address.")]
InProcess = Annotated[bool, typer.Option("--in-process", help="Start no cluster.")]
CpuWorkers = Annotated[int | None, typer.Option(help="By default, enough for all cores.")]
Gpus = Annotated[int | None, typer.Option(help="How many GPUs to use; by default all.")]
Protocol = Annotated[str | None, typer.Option(help="Of the embedded cluster: tcp or ucx.")]


def check_one_place(
    in_process: bool,
    scheduler: str | None,
    cpu_workers: int | None,
    gpus: int | None,
    protocol: str | None = None,
) -> None:
    if protocol is not None:
        from hybridsched.runtime.launcher import check_protocol

        if in_process or scheduler:
            raise InputError("--protocol is for an embedded cluster; an address names its own")
        check_protocol(protocol)
    if in_process + bool(scheduler) + (cpu_workers is not None or gpus is not None) > 1:
        raise InputError("--in-process, --scheduler and the worker counts exclude each other")


def opened_cluster(
    stack: ExitStack,
    device: str,
    scheduler: str | None,
    cpu_workers: int | None,
    gpus: int | None,
    protocol: str | None = None,
    is_brief: bool = False,
) -> Any:
    """A running one, or else an embedded one. It closes with the stack."""
    if scheduler:
        cluster = hs.connect(scheduler)
    else:
        cluster = embedded(device, cpu_workers, gpus, protocol or "tcp", is_brief)
    stack.enter_context(cluster)
    output.note(f"dashboard: {cluster.dashboard_link}")
    return cluster


def embedded(
    device: str,
    cpu_workers: int | None,
    gpus: int | None,
    protocol: str = "tcp",
    is_brief: bool = False,
) -> "hs.Cluster":
    """A job that one core would end before a GPU's worker had started gets one CPU worker."""
    from hybridsched.runtime.hardware import find_gpus
    from hybridsched.runtime.launcher import Workers

    if device == "gpu" and (problem := find_gpus().problem):
        raise hs.DeviceError(f"no GPU is usable: {problem}")
    if is_brief and device != "gpu" and cpu_workers is None and gpus is None:
        workers = Workers(1, 0, None)
        workers.gpu_problem = find_gpus().problem or "the job is shorter than its start"
    else:
        cpu_workers = 0 if device == "gpu" and cpu_workers is None else cpu_workers
        workers = Workers(cpu_workers, 0 if device == "cpu" and gpus is None else gpus, None)
    workers.launch(protocol, _HOST)  # before Dask is imported here, which takes them as long
    with importing():
        cluster = object.__new__(hs.Cluster)
        cluster._open(workers, protocol, _HOST, has_pages=not is_brief)
    return cluster

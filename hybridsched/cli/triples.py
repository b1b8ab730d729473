"""The `triples` command."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from hybridsched.cli import output
from hybridsched.cli.options import (
    CpuWorkers,
    Device,
    Gpus,
    InProcess,
    Json,
    Limit,
    Protocol,
    Scheduler,
    check_one_place,
    opened_cluster,
)
from hybridsched.runtime.report import Report
from hybridsched.runtime.request import parse_options

File = Annotated[Path, typer.Argument(help="An .npz with t1, t2, ovvv, ovoo, ovov and mo_energy.")]


def triples(
    file: File,
    device: Device = "auto",
    memory_limit: Limit = None,
    scheduler: Scheduler = None,
    in_process: InProcess = False,
    cpu_workers: CpuWorkers = None,
    gpus: Gpus = None,
    protocol: Protocol = None,
    json: Json = False,
) -> None:
    """Compute the closed-shell (T) energy, on an embedded cluster unless told otherwise."""
    from hybridsched.apps.triples import energy
    from hybridsched.apps.triples.files import opened

    parse_options(None, "auto", device, memory_limit)
    workers = cpu_workers, gpus, protocol
    check_one_place(in_process, scheduler, *workers)
    reports: list[Report] = []
    with opened(file) as arrays, contextlib.ExitStack() as stack:
        cluster = None if in_process else opened_cluster(stack, device, scheduler, *workers)
        link = cluster and cluster.dashboard_link
        e_t = energy(
            **arrays,
            device=device,
            memory_limit=memory_limit,
            cluster=cluster,
            progress=stack.enter_context(output.progress_bar()),
            report=reports.append,
        )
    occupied, virtual = arrays["t1"].shape
    if json:
        record = {"e_t": e_t, "occupied": occupied, "virtual": virtual, "dashboard_link": link}
        output.print_json({**record, **(reports[0].to_dict() if reports else {})})
        return
    for report in reports:
        print(report, end="\n\n")
    print(f"{occupied} occupied and {virtual} virtual orbitals: e_t = {e_t:.14g}")

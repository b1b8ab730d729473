"""The commands."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from hybridsched import __version__
from hybridsched.cli import jobs, machines, output, results, service
from hybridsched.cli.lattice.command import lattice
from hybridsched.cli.mps.commands import dmrg, tebd
from hybridsched.cli.networks import plan, run
from hybridsched.cli.options import Json
from hybridsched.cli.tomography import tomography
from hybridsched.cli.triples import triples
from hybridsched.cli.tuning import tune
from hybridsched.formats.machine_file import check_machine_name, save_machine
from hybridsched.model.units import format_bytes, format_seconds
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.report import table
from hybridsched.storage.files import reading

app = typer.Typer(
    help="Contract tensor networks on whichever of CPU and GPU finishes first.",
    add_completion=False,
    context_settings={"max_content_width": 120},  # or the commands' summaries are cut short
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"hybridsched {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show it and exit."),
    ] = False,
) -> None:
    pass


app.command()(run)
app.command()(plan)
app.command()(tune)


@app.command()
def devices(json: Json = False) -> None:
    """Show the cores, memory and GPUs that can be used, and why a GPU cannot."""
    machine = this_machine()
    gpus, problem = machine.gpus()
    records = [
        {
            "name": name,
            "model": machine.describe(name)[0],
            "cores": machine.cores if name == CPU else None,
            "total_bytes": machine.describe(name)[1],
            "free_bytes": machine.free_bytes(name),
            "calibrated": machine.calibration_path(name).exists(),
        }
        for name in (CPU, *gpus)
    ]
    if json:
        output.print_json({"devices": records, "gpu_problem": problem})
        return
    rows = [[_cell(key, value) for key, value in record.items()] for record in records]
    print(table(("device", "model", "cores", "memory", "free", "calibrated"), rows))
    if problem:
        print(f"No GPU is usable, so everything runs on the CPU: {problem}")


@app.command()
def calibrate(
    out: Annotated[
        Path | None, typer.Option(help="Save a profile for plan --machine: .yaml or .json.")
    ] = None,
    json: Json = False,
) -> None:
    """Measure this machine anew, and store the figures that routes are chosen by."""
    if out is not None:
        with reading(f"--out {out}"):
            check_machine_name(out)
        results.check_writable(out)
    machine, start = this_machine(), time.perf_counter()
    profiles = {name: machine.calibrate(name) for name in (CPU, *machine.gpus()[0])}
    seconds = time.perf_counter() - start
    paths = {name: machine.calibration_path(name) for name in profiles}
    record = machines.own_record(profiles)
    if out is not None:
        save_machine(out, record)
    if json:
        stored = {name: str(path) if path.exists() else None for name, path in paths.items()}
        output.print_json({"seconds": seconds, **record, "stored": stored})
        return
    rows = []
    for name, profile in profiles.items():
        rows.append((name, "launch", format_seconds(profile.launch_s)))
        for dtype, curve in profile.gemm.items():
            flops = curve.rate * (8 if dtype.startswith("complex") else 2)
            rows.append((name, f"{dtype} product", f"{flops / 1e9:,.0f} GFLOP/s"))
        rates = {"memory": profile.memory_bytes_per_s, "permutation": profile.permute.rate}
        if link := profile.link:
            rows.append((name, "copy latency", format_seconds(link.upload.latency_s)))
            rates |= {"copy in": link.upload.rate, "copy in, pinned": link.upload_pinned.rate}
            rates |= {"copy out": link.download.rate, "copy out, pinned": link.download_pinned.rate}
        rows += [(name, what, f"{rate / 1e9:,.1f} GB/s") for what, rate in rates.items()]
    print(table(("device", "what", "measured"), rows))
    folder = paths[CPU].parent
    kept = f"stored in {folder}" if paths[CPU].exists() else f"{folder} cannot be written"
    print(f"Measured in {format_seconds(seconds)}; {kept}")
    if out is not None:
        print(f"saved to {out}")


app.command()(service.serve)
app.command()(service.worker)
app.command()(service.credentials)
app.command()(jobs.submit)
app.command()(jobs.jobs)
app.command()(jobs.result)
app.command()(jobs.cancel)
app.command()(jobs.delete)
app.command()(tebd)
app.command()(dmrg)
app.command()(triples)
app.command()(tomography)
app.command()(lattice)


def _cell(key: str, value: Any) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format_bytes(value) if key.endswith("_bytes") else value or "-"

"""The commands that take a network file: `run` and `plan`."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import hybridsched as hs
from hybridsched.api import make_plan
from hybridsched.backends import tracing
from hybridsched.cli import loading, machines, output, results
from hybridsched.cli.options import (
    CpuWorkers,
    Device,
    Gpus,
    InProcess,
    Json,
    Limit,
    Optimize,
    Out,
    Protocol,
    Scheduler,
    check_one_place,
    opened_cluster,
)
from hybridsched.cost.profile import NOMINAL_CPU
from hybridsched.errors import InputError
from hybridsched.formats import NetworkFile
from hybridsched.importing import importing
from hybridsched.model.dtypes import compute_dtype, result_dtype
from hybridsched.model.network import build_expression
from hybridsched.model.spans import Span
from hybridsched.model.subscripts import split_arguments
from hybridsched.planning.paths import first_path, rough_s
from hybridsched.runtime.contracting import contract_other
from hybridsched.runtime.lazy.products import roots_of
from hybridsched.runtime.report import Report
from hybridsched.runtime.request import Options, parse_options
from hybridsched.runtime.timeline import Event, Timeline, check_timeline_path

File = Annotated[Path, typer.Argument(help="A network file: .npz, .json or .yaml.")]
TimelineOut = Annotated[
    Path | None,
    typer.Option(help="Save each device's work: .json for Perfetto, or .png, .svg or .pdf."),
]
ByRange = Annotated[
    bool | None,
    typer.Option(help="Read and write dense files by range; by default only large ones."),
]

Done = tuple[Any, Report, Timeline]

_BRIEF_S = 0.5  # no GPU's worker starts in less
_PAGES_S = 2.0  # a brief job that lasts this long after all gets its dashboard


def run(
    file: File,
    out: Out = None,
    device: Device = "auto",
    memory_limit: Limit = None,
    optimize: Optimize = "auto",
    scheduler: Scheduler = None,
    in_process: InProcess = False,
    cpu_workers: CpuWorkers = None,
    gpus: Gpus = None,
    protocol: Protocol = None,
    lazy: ByRange = None,
    timeline: TimelineOut = None,
    strip_exponent: Annotated[
        bool,
        typer.Option("--strip-exponent", help="Give a mantissa and a power of ten; in-process."),
    ] = False,
    json: Json = False,
) -> None:
    """Contract a network file, on an embedded cluster unless told otherwise."""
    options = parse_options(None, optimize, device, memory_limit)
    if strip_exponent and (lazy or timeline or scheduler or cpu_workers or gpus or protocol):
        raise InputError("--strip-exponent runs in this process, without --lazy and --timeline")
    check_one_place(in_process, scheduler, cpu_workers, gpus, protocol)
    if out is not None:
        results.check_writable(results.file_of(out))
    if timeline is not None:
        check_timeline_path(timeline)
    is_sink = out is not None and results.is_written_by_range(out)
    network = loading.load(file, False if strip_exponent else lazy, is_sink)
    if network.tensors is None:
        raise InputError(f"{file} has sizes but no tensors, so it can only be planned")
    if out is not None:
        results.check_target(out, network)
    if strip_exponent:
        return _run_scaled(network, options, out, json)
    if loading.may_wrap(network):
        output.note(
            f"warning: the result may exceed {loading.result_form(network)[1]} and wrap around; "
            "write one number as a float, or use --strip-exponent"
        )
    link, sink = None, out if is_sink and loading.is_lazy(network) else None
    if in_process:
        result, report, events = _run_here(network, options, sink, timeline is not None)
    else:
        with ExitStack() as stack:
            place = scheduler, cpu_workers, gpus, protocol
            cluster = opened_cluster(stack, device, *place, _is_brief(network, options))
            link = cluster.dashboard_link
            result, report, events = _run_job(cluster, network.arguments(), options, sink)
    if out is not None and sink is None:
        results.save(out, result)
    if json:
        where = {"out": out and str(out), "dashboard_link": link}
        output.print_json({"result": results.for_json(result), **where, **report.to_dict()})
    else:
        print(report, end="\n\n")
        print(results.for_text(result))
        if out is not None:
            print(f"saved to {out}")
    if timeline is not None:  # last, so that its failure loses nothing
        events.save(timeline)


def plan(
    file: File,
    device: Device = "auto",
    memory_limit: Limit = None,
    optimize: Optimize = "auto",
    machine: Annotated[
        list[Path] | None,
        typer.Option(help="Simulate the machine of this profile. Repeat it to compare several."),
    ] = None,
    hosts: Annotated[
        list[int] | None, typer.Option(help="Overrule the profile; once, or for each comparison.")
    ] = None,
    price_per_hour: Annotated[
        list[float] | None, typer.Option(help="Of each host; overrules the profile as --hosts.")
    ] = None,
    lazy: ByRange = None,
    timeline: TimelineOut = None,
    json: Json = False,
) -> None:
    """Print the steps, routes, bytes and predicted time of a network file, and run nothing."""
    options = parse_options(None, optimize, device, memory_limit)
    if machine:
        profiles = machines.load(machine, hosts, price_per_hour)
        timelines = machines.timeline_paths(timeline, len(profiles))
        machines.compare(loading.load(file, lazy).arguments(), options, profiles, timelines, json)
        return
    if hosts or price_per_hour or timeline:
        raise InputError("--hosts, --price-per-hour and --timeline need --machine")
    with output.progress_bar():
        planned = _plan_here(loading.load(file, lazy), options)
    if json:
        output.print_json({**planned.report().to_dict(), "path": getattr(planned, "path", None)})
    else:
        print(planned)


def _is_brief(file: NetworkFile, options: Options) -> bool:
    """Whether one core would contract it at once, along the first path that turns up."""
    tensors = file.tensors or ()
    if not all(isinstance(each, np.ndarray) for each in tensors) or options.memory_limit:
        return False
    if options.optimize not in ("auto", "greedy"):
        return False
    network = build_expression(file.subscripts, file.shapes).network
    dtype = compute_dtype(result_dtype([each.dtype for each in tensors], None, None))
    with importing():
        return rough_s(network, first_path(network).pairs, dtype, NOMINAL_CPU) < _BRIEF_S


def _run_scaled(network: NetworkFile, options: Options, out: Path | None, json: bool) -> None:
    with output.progress_bar():
        mantissa, exponent = contract_other(
            *split_arguments(network.arguments()), options, None, True
        )
    if out is not None:
        results.save(out, mantissa)
    if json:
        record = {"result": results.for_json(mantissa), "exponent": exponent}
        output.print_json({**record, "out": out and str(out)})
        return
    print(results.for_text(mantissa), f"times 10^{exponent}", sep="\n" if mantissa.ndim else " ")
    if out is not None:
        print(f"the mantissa is saved to {out}")


def _plan_here(network: NetworkFile, options: Options) -> "hs.Plan | hs.GraphPlan":
    if loading.is_lazy(network):
        return hs.plan(*roots_of(network.arguments(), options))
    return make_plan(network.arguments(), options, reused=False)


def _run_here(network: NetworkFile, options: Options, sink: Path | None, is_traced: bool) -> Done:
    tensors, events = network.tensors or (), Timeline(())
    with output.progress_bar() as update:
        planned = _plan_here(network, options)
        update(0.0)
        if not isinstance(planned, hs.Plan):
            result, events = planned(sink, update), planned.timeline()
        elif is_traced:
            result, events = _traced(planned, tensors, update)
        else:
            result = planned(*tensors, progress=update)
    return result, planned.report(), events


def _traced(
    planned: "hs.Plan", tensors: Sequence[Any], update: Callable[[float], None]
) -> tuple[Any, Timeline]:
    """One task runs on this thread, and only a job of several keeps a timeline of its own."""
    start_s = time.perf_counter()
    with tracing.recording() as spans:
        result = planned(*tensors, progress=update)
    end_s, tasks = time.perf_counter(), planned.report().tasks
    if len(tasks) != 1:
        return result, planned._call.timeline()
    if all(span.lane != "compute" for span in spans):
        spans.append(Span("compute", start_s, end_s))
    device, name = tasks[0].device, tasks[0].name
    events = (Event(device, lane, name, a - start_s, b - start_s, n) for lane, a, b, n in spans)
    return result, Timeline(tuple(events))


def _run_job(cluster: Any, arguments: list[Any], options: Options, sink: Path | None) -> Done:
    with output.progress_bar() as update:
        job = cluster.submit(
            *arguments,
            out=sink,
            optimize=options.optimize,
            device=options.device,
            memory_limit=options.memory_limit,
        )
        pages_s = time.monotonic() + _PAGES_S
        while not job.wait(0.1):
            update(job.progress)
            if isinstance(cluster, hs.Cluster) and time.monotonic() > pages_s:
                cluster._add_pages()
    return job.result(), job.report(), job.timeline()

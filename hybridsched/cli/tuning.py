"""The command `tune`."""

import dataclasses
import time

import hybridsched as hs
from hybridsched.api import make_plan
from hybridsched.cli import loading, output
from hybridsched.cli.networks import File
from hybridsched.cli.options import Json, Limit, Optimize
from hybridsched.model.units import format_seconds
from hybridsched.runtime import store
from hybridsched.runtime.machine import this_machine
from hybridsched.runtime.placement import Planned
from hybridsched.runtime.report import table
from hybridsched.runtime.request import parse_options
from hybridsched.runtime.tuning.records import MODE_SETTING, tuning_mode


def tune(
    file: File, memory_limit: Limit = None, optimize: Optimize = "auto", json: Json = False
) -> None:
    """Time generated GPU kernels for a network file now, and store the choices for later runs."""
    gpus, problem = this_machine().gpus()
    options = parse_options(None, optimize, "gpu" if gpus else "auto", memory_limit)
    network, start = loading.load(file, None), time.perf_counter()
    arguments = [
        Planned(each.shape, each.dtype) if isinstance(each, hs.Lazy) else each
        for each in network.arguments()
    ]
    with output.progress_bar():
        steps = make_plan(arguments, options, reused=False).tune()
    seconds = time.perf_counter() - start
    if not all(each.is_stored for each in steps):
        raise hs.InputError(f"{store.folder()} cannot be written; set HYBRIDSCHED_CACHE")
    if json:
        records = [dataclasses.asdict(each) for each in steps]
        output.print_json({"steps": records, "seconds": seconds, "gpu_problem": problem})
    elif problem:
        print(f"Only a GPU's kernels are tuned, and no GPU is usable: {problem}")
    elif tuning_mode() == "off":
        print(f"Nothing was tuned, because {MODE_SETTING} is off.")
    elif not steps:
        print("No step of this network would gain from a generated kernel.")
    else:
        rows = [
            (x.contraction, x.kernel, format_seconds(x.seconds), format_seconds(x.library_s))
            for x in steps
        ]
        print(table(("contraction", "quickest", "time", "libraries"), rows))
        print(f"Tuned in {format_seconds(seconds)}; stored in {store.folder()}")

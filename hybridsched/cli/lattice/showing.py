"""Prints, saves and draws a correlator, and what it cost."""

import dataclasses
import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hybridsched.apps import lattice
from hybridsched.apps.lattice.checks import written
from hybridsched.apps.lattice.results import slice_sizes
from hybridsched.cli import figures
from hybridsched.cli.lattice.runs import Case, Outcome, Run
from hybridsched.formats.files import replacing
from hybridsched.model.units import format_seconds
from hybridsched.runtime.report import table

RESULT_VERSION = 1
Record = Mapping[str, Any]


def record_of(case: Case, outcome: Outcome, prices: Mapping[str, float], given: Record) -> Record:
    fermion, (first, last) = case.fermion, (outcome.runs[i].pion.correlator for i in (0, -1))
    return {
        "format_version": RESULT_VERSION,
        "correlator": first.tolist(),
        "lattice": case.gauge.shape[:4],
        "plaquette": lattice.plaquette(case.gauge),
        "fermion": {"kind": type(fermion).__name__.lower(), **dataclasses.asdict(fermion)},
        "antiperiodic": case.antiperiodic,
        "source": case.source,
        **given,
        "runs": [_run_record(each, prices) for each in outcome.runs],
        "difference": _difference(first, last) if len(outcome.runs) > 1 else None,
        "skipped": outcome.skipped,
    }


def show(record: Record) -> None:
    print(f"{_title(record)}; plaquette {record['plaquette']:.8f}", end="\n\n")
    print(table(("t", "correlator"), [(t, f"{x:.9e}") for t, x in enumerate(record["correlator"])]))
    head = "device", "grid", "members", "set-up", "solver", "iterations", "residual"
    rows = [
        (
            *(run["device"], written(run["grid"]), written(run["members"])),
            *(format_seconds(run["set_up_seconds"]), run["solves"][-1]["method"]),
            f"{statistics.median_low(each['iterations'] for each in run['solves']):,}",
            f"{max(each['residual'] for each in run['solves']):.1e}",
            format_seconds(run["seconds_per_solve"]),
            "-" if run["cost_per_solve"] is None else f"{run['cost_per_solve']:.3g}",
        )
        for run in record["runs"]
    ]
    print(f"\n{table((*head, 'time per solve', 'cost per solve'), rows)}")
    if record["difference"] is not None:
        print(f"The two correlators differ by up to {record['difference']:.1e} of a slice's value")
    for device, why in record["skipped"].items():
        print(f"Not run on the {device.upper()}: {why}")


def save(record: Record, path: Path) -> None:
    rows = (f"{t},{value!r}" for t, value in enumerate(record["correlator"]))
    is_table = path.suffix.lower() == ".csv"
    text = "\n".join(["t,correlator", *rows]) if is_table else json.dumps(record, indent=2)
    with replacing(path) as stream:
        stream.write(f"{text}\n".encode())


def draw(record: Record, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure((6.4, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel="time slice", ylabel="pion correlator", title=_title(record))
    axes.semilogy(record["correlator"], "o-", linewidth=0.8, markersize=4)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figures.save(figure, path)


def _run_record(run: Run, prices: Mapping[str, float]) -> Record:
    """The median leaves out the first solve's compiling."""
    chosen, solves = run.decomposition, run.pion.solves
    seconds, price = statistics.median(each.seconds for each in solves), prices.get(chosen.device)
    return {
        "device": chosen.device,
        "grid": chosen.grid,
        "members": chosen.members,
        "rejected": chosen.rejected,
        "set_up_seconds": run.set_up_s,
        "seconds_per_solve": seconds,
        "cost_per_solve": None if price is None else price * seconds / 3600,
        "solves": [dataclasses.asdict(each) for each in solves],
    }


def _difference(one: np.ndarray, other: np.ndarray) -> float:
    return float((abs(one - other) / np.maximum(slice_sizes(one), np.finfo(float).tiny)).max())


def _title(record: Record) -> str:
    fermion = dict(record["fermion"])
    name = fermion.pop("kind").capitalize()
    numbers = ", ".join(
        f"{key} {value:g}" for key, value in fermion.items() if value or key == "mass"
    )
    return f"{name} fermions on {written(record['lattice'])}: {numbers}"

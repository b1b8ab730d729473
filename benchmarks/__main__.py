"""Runs the benchmarks, prints a table and writes JSON."""

import argparse
import dataclasses
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import (
    adoption,
    amplitude,
    batched_solves,
    batches,
    blocks,
    clusters,
    cpu,
    factorisations,
    gradients,
    graphs,
    integrals,
    kernels,
    lattice,
    matvec,
    mps,
    mps_routing,
    networks,
    overlap,
    paths,
    predictions,
    routing,
    scaling,
    service,
    solvers,
    spilling,
    streaming,
    tomography,
    triples,
)
from benchmarks.harness import Row, Skipped, calibration
from benchmarks.headline import HEADLINE
from hybridsched.model.units import format_bytes, format_seconds

BENCHMARKS = {
    each.__name__: each
    for each in (
        *(networks.networks, integrals.integrals, overlap.overlap, routing.routing),
        *(cpu.cpu_only, cpu.small_call, cpu.import_time, integrals.integrals_on_dask),
        *(blocks.blocks_on_gpu, blocks.blocks_on_cpu, blocks.block_planning),
        *(kernels.tccg, kernels.tccg_changed, kernels.tuning_in_a_loop, kernels.summed_terms),
        *(batches.batches_on_cpu, batches.batches_against_numpy, batches.batches_on_gpu),
        *(batches.mixed_sizes_on_cpu, batches.mixed_sizes_on_gpu),
        *(batches.elements_on_cpu, batches.elements_on_gpu),
        *(triples.triples_on_gpu, triples.triples_against_pyscf, triples.triples_by_device),
        *(*solvers.ALL, *batched_solves.ALL, *matvec.ALL, *tomography.ALL, *lattice.ALL),
        *(gradients.gradients_on_gpu, gradients.gradients_on_cpu, gradients.gradients_in_pytorch),
        *(gradients.gradients_in_long_loops, adoption.quimb_scripts, adoption.command_time),
        factorisations.factorisations,
        *(mps.tebd, mps.tebd_large, mps.tebd_length, mps.dmrg, mps.dmrg_on_cpu),
        mps_routing.mps_routing,
        *(streaming.streaming, amplitude.amplitude, predictions.predictions, paths.paths),
        *(graphs.graphs, clusters.cluster_jobs, clusters.handover),
        *(spilling.spilling, scaling.scaling, scaling.graph_time, scaling.many_slices),
        scaling.graph_memory,
        *(service.service_latency, service.service_throughput, service.service_wait),
        *(service.service_memory, service.service_upload),
    )
}
LINE = "{:<40} {:>9} {:>9} {:>9} {:>7} {:<10} {}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--json", type=Path, default=Path("benchmark-results.json"))
    parser.add_argument("--headline", action="store_true", help="only a few cases of every area")
    options, began = parser.parse_args(), time.perf_counter()
    chosen = HEADLINE if options.headline else BENCHMARKS
    if unknown := set(options.names) - set(chosen):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    command = [sys.executable, "-m", "hybridsched", "calibrate", "--json"]
    calibration.update(json.loads(subprocess.check_output(command)))
    record: dict[str, Any] = {"calibration": calibration}
    record |= {"rows": [], "skipped": {}, "failed": {}}
    models = ", ".join(each["model"] for each in record["calibration"]["devices"].values())
    print(f"{models}; calibrated in {format_seconds(record['calibration']['seconds'])}")
    print(LINE.format("", "first", "ours", "peer", "figure", "verdict", "against"))
    for name in options.names or chosen:
        print(name, flush=True)
        start = time.perf_counter()
        try:
            for row in chosen[name]():
                print(_line(row), flush=True)
                if row.notes:
                    print(f"      {_notes(row.notes)}", flush=True)
                summary = {"benchmark": name, "figure": row.figure, "verdict": row.verdict}
                record["rows"].append(summary | dataclasses.asdict(row))
                options.json.write_text(json.dumps(record, indent=1))
        except Skipped as reason:
            print(f"  skipped: {reason}")
            record["skipped"][name] = str(reason)
        except Exception as error:  # the other benchmarks may still be sound
            traceback.print_exc()
            record["failed"][name] = f"{type(error).__name__}: {error}"
        print(f"  took {format_seconds(time.perf_counter() - start)}")
        record["seconds"] = time.perf_counter() - began
        options.json.write_text(json.dumps(record, indent=1))
    print(f"{format_seconds(record['seconds'])} in all; JSON is in {options.json}")
    if record["failed"]:
        sys.exit(f"FAILED, so their rows do not count: {', '.join(record['failed'])}")


def _notes(notes: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, Mapping):
            return f"({_notes(value)})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "; ".join(f"{name}: {shown(value)}" for name, value in notes.items())


def _line(row: Row) -> str:
    shown = {"bytes": format_bytes, "count": "{:.3g}".format}.get(row.unit, format_seconds)
    times = map(shown, (row.ours.first_s, row.ours.median_s, row.theirs.median_s))
    figure = f"{row.figure:.2f}" + ("" if row.target and row.target.is_ratio else "x")
    return LINE.format(f"  {row.case}", *times, figure, row.verdict, row.peer)


if __name__ == "__main__":
    main()

"""The multiply-adds of our paths against those that cotengra found in the same time."""

import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cotengra

import hybridsched as hs
from benchmarks.harness import Row, Skipped, Target, Timed

SEARCH_S = 30  # what cotengra had, also on one core


def paths() -> Iterator[Row]:
    """Both paths are counted unsliced, even where ours had to be shaped for slicing."""
    folder = os.environ.get("HYBRIDSCHED_NETWORKS")
    if not folder or not (files := sorted(Path(folder).glob("*.json"))):
        raise Skipped("set HYBRIDSCHED_NETWORKS to a folder of networks with cotengra's paths")
    inputs, output, _, sizes = cotengra.utils.lattice_equation([8, 8])
    _plan({"inputs": inputs, "output": output, "sizes": sizes}, 9)  # compiles and calibrates
    for file in files:
        network = json.loads(file.read_text())
        start = time.perf_counter()
        plan = _plan(network, SEARCH_S)
        planned_s = time.perf_counter() - start
        ours, theirs = (_tree(network, x) for x in (plan.path, network["cotengra"]["path"]))
        if not math.isclose(theirs.total_flops(log=10), network["cotengra"]["log10_flops"]):
            raise AssertionError(f"{file.name}: the stored path does not have its stored cost")
        notes = {
            "planned_s": planned_s,
            "ratio_with_traffic": ours.combo_cost(factor=64) / theirs.combo_cost(factor=64),
            "log2_largest": {"ours": ours.max_size(log=2), "theirs": theirs.max_size(log=2)},
            "multiply_adds_in_this_memory": float(plan.multiply_adds),
        }
        target = Target(1.5, 0.7, is_ratio=True)
        yield Row(file.stem, _count(ours), "cotengra", _count(theirs), target, notes, "count")


def _plan(network: dict[str, Any], search_s: int) -> hs.Plan:
    arguments: list[Any] = []
    for term in network["inputs"]:
        arguments += [tuple(network["sizes"][label] for label in term), list(term)]
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, HYBRIDSCHED_CACHE=empty),
    ):
        optimize = f"search:{search_s}s"
        return hs.plan(*arguments, list(network["output"]), dtype="complex64", optimize=optimize)


def _tree(network: dict[str, Any], path: Any) -> Any:
    problem = network["inputs"], network["output"], network["sizes"]
    return cotengra.ContractionTree.from_path(*problem, path=path)


def _count(tree: Any) -> Timed:
    return Timed(float(tree.total_flops()), float(tree.total_flops()), 1)

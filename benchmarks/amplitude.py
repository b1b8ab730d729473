"""A sliced amplitude of a 53-qubit circuit, against cotengra on CuPy with the same slices."""

import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cotengra
import numpy as np

import hybridsched as hs
from benchmarks.harness import (
    Row,
    Skipped,
    Target,
    Timed,
    close_to,
    measure,
    need_gpu,
    synchronised,
)

NETWORK = "sycamore_like_53_depth12.json"
LIMIT, AMPLE_LIMIT = "8GiB", "32GiB"
PEER_LABELS = 3
"""Cotengra's slices all take as long, so it runs only those of this many labels."""
TOLERANCE = 2e-3


def amplitude() -> Iterator[Row]:
    cupy = need_gpu()
    inputs, sizes = network()
    rng = np.random.default_rng(0)
    tensors = [random_tensor(rng, [sizes[x] for x in term]) for term in inputs]
    arguments = [*(each for pair in zip(tensors, inputs) for each in pair), []]
    start = time.perf_counter()
    plan = hs.plan(*arguments, device="gpu", memory_limit=LIMIT)
    planning_s, slices = time.perf_counter() - start, plan.slices

    # With the other labels masked to one value, the amplitude is the sum of the peer's slices.
    fixed = list(slices)[PEER_LABELS:]
    check = close_to(
        plan(*map(_masked, tensors, inputs, [fixed] * len(inputs))), tolerance=TOLERANCE
    )
    tree = cotengra.ContractionTree.from_path(inputs, (), sizes, path=plan.path)
    for label in slices:
        tree.remove_ind_(label, project=0 if label in fixed else None)
    on_gpu, peers = [cupy.asarray(tensor) for tensor in tensors], {}
    for kernels in ("cotengra", "autoray"):
        run = synchronised(cupy, lambda x=kernels: tree.contract(on_gpu, implementation=x))
        peers[f"cotengra on CuPy ({kernels} kernels)"] = measure(run, check, 0, 1, 0)
    peer = min(peers, key=lambda each: peers[each].median_s)
    best, scale = peers[peer], math.prod(sizes[label] for label in fixed)
    theirs = Timed(best.first_s + (scale - 1) * best.median_s, scale * best.median_s, best.runs)
    cupy.get_default_memory_pool().free_all_blocks()

    if fixed:
        whole = hs.contract(*arguments, optimize=plan.path, device="gpu", memory_limit=AMPLE_LIMIT)
        check = close_to(whole, tolerance=TOLERANCE)
    ours = measure(lambda: plan(*tensors), check, 1.0, 1, 0)
    notes = {
        "slices": math.prod(slices.values()),
        "peer_time_scaled_by": scale,
        "multiply_adds": plan.multiply_adds,
        "peak_bytes": plan.peak_bytes,
        "predicted_s": plan.predicted_s,
        "planning_s": planning_s,
    }
    yield Row(f"amplitude in {LIMIT}", ours, peer, theirs, Target(1.5, 4), notes)


def network() -> tuple[list[list[str]], dict[str, int]]:
    folder = os.environ.get("HYBRIDSCHED_NETWORKS")
    if not folder or not (path := Path(folder, NETWORK)).is_file():
        raise Skipped(f"set HYBRIDSCHED_NETWORKS to a folder that has {NETWORK}")
    record = json.loads(path.read_text(encoding="utf-8"))
    symbols = {name: cotengra.get_symbol(i) for i, name in enumerate(record["sizes"])}
    inputs = [[symbols[name] for name in term] for term in record["inputs"]]
    return inputs, {symbols[name]: extent for name, extent in record["sizes"].items()}


def random_tensor(rng: Any, shape: list[int]) -> np.ndarray:
    """Scaled so that the amplitude is about 1."""
    values = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    return (values / math.sqrt(2) / math.prod(shape) ** 0.25).astype("complex64")


def _masked(tensor: np.ndarray, term: list[str], fixed: list[Any]) -> np.ndarray:
    index = tuple(0 if label in fixed else slice(None) for label in term)
    masked = np.zeros_like(tensor)
    masked[index] = tensor[index]
    return masked

"""Networks of many tensors with the plan reused, against cotengra on CuPy with the same path."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cotengra
import numpy as np

import hybridsched as hs
from benchmarks.harness import Row, Target, close_to, measure, need_gpu, synchronised
from hybridsched.formats import load_network

CIRCUIT = Path(__file__).parents[1] / "tests" / "data" / "grid_4x5_depth12.npz"


def networks() -> Iterator[Row]:
    cupy = need_gpu()
    circuit = load_network(CIRCUIT)
    yield from _compare(cupy, "circuit", circuit.subscripts.inputs, circuit.tensors)
    inputs, _, shapes, _ = cotengra.utils.lattice_equation([10, 10], d_min=4, d_max=4)
    rng = np.random.default_rng(0)
    yield from _compare(cupy, "10x10 lattice", inputs, [rng.random(x) / 8 for x in shapes])


def _compare(cupy: Any, name: str, inputs: Any, tensors: Any) -> Iterator[Row]:
    plan = hs.plan(*(each for pair in zip(tensors, inputs) for each in pair), [])
    sizes = {x: n for term, tensor in zip(inputs, tensors) for x, n in zip(term, tensor.shape)}
    tree = cotengra.array_contract_tree(inputs, (), sizes, optimize=plan.path)
    check = close_to(tree.contract(tensors))
    on_gpu = [cupy.asarray(tensor) for tensor in tensors]
    peers = {}
    for implementation in ("cotengra", "autoray"):
        contractor = tree.get_contractor(implementation=implementation)
        run = synchronised(cupy, lambda f=contractor: f(*on_gpu, backend="cupy"))
        peers[f"cotengra on CuPy ({implementation} kernels)"] = measure(run, check)
    peer = min(peers, key=lambda each: peers[each].median_s)
    for where, operands in (("GPU", on_gpu), ("host", tensors)):
        ours = measure(lambda x=operands: plan(*x), check)
        notes = {"multiply_adds": plan.multiply_adds, "predicted_s": plan.predicted_s}
        yield Row(
            f"{name}, our operands on the {where}", ours, peer, peers[peer], Target(1.5, 5), notes
        )

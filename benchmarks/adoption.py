"""Unchanged quimb scripts with our backend, and the time of a whole command."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import hybridsched as hs
from benchmarks.harness import (
    Row,
    Skipped,
    Target,
    Timed,
    close_to,
    in_turn,
    measure,
    need_gpu,
    random,
)
from benchmarks.networks import CIRCUIT

EXAMPLE = Path(__file__).parents[1] / "examples" / "ising_10x10.yaml"
PARTITION_FUNCTION = 4.512705173605e40
_RIVAL = 3  # a peer that is slower than this over the other one is not timed again

Script = Callable[[Callable[[Any], Any]], Any]
"""Takes what moves a network to where it is contracted."""


def quimb_scripts() -> Iterator[Row]:
    """Each script has NumPy arrays. With CuPy it moves them to the GPU, and the result back."""
    if not find_spec("quimb"):
        raise Skipped("quimb is not installed")
    import quimb.tensor as qtn

    try:
        cupy = need_gpu()
    except Skipped:
        cupy = None

    def to_gpu(network: Any) -> Any:
        network = network.copy()
        network.apply_to_arrays(cupy.asarray)
        return network

    def run(script: Script, backend: str | None, move: Any) -> Any:
        with qtn.contract_backend(backend):
            return _value(script(move))

    for name, script, is_large in _scripts(qtn):
        with_ours = functools.partial(run, script, "hybridsched", _as_it_is)
        peers = {"NumPy": functools.partial(run, script, None, _as_it_is)}
        if cupy:
            peers["CuPy"] = functools.partial(run, script, None, to_gpu)
        check = close_to(peers["CuPy" if is_large and cupy else "NumPy"](), tolerance=1e-8)
        rough = {peer: measure(each, check, 0.0, 1, 0) for peer, each in peers.items()}
        least_s = min(each.median_s for each in rough.values())
        close = {x: peers[x] for x in peers if rough[x].median_s <= _RIVAL * least_s}
        first_s = measure(with_ours, check, 0.3, 3, 0).first_s
        timed = in_turn({"ours": with_ours, **close}, check, 0.02)
        best, ours = min(close, key=lambda x: timed[x].median_s), timed.pop("ours")
        notes = {peer: each.median_s for peer, each in (rough | timed).items()}
        ours = Timed(first_s, ours.median_s, ours.runs)
        yield Row(name, ours, f"quimb on {best}", timed[best], Target(0.9, 1.5), notes)
        if cupy and is_large:
            moved: dict[int, Any] = {}

            def there(network: Any, moved: dict[int, Any] = moved) -> Any:
                return moved.get(id(network)) or moved.setdefault(id(network), to_gpu(network))

            backends = {"ours": "hybridsched", "CuPy": None}
            runs = {x: functools.partial(run, script, y, there) for x, y in backends.items()}
            timed = in_turn(runs, check, 0.02)
            yield Row(
                "  with CuPy arrays",
                timed["ours"],
                "quimb on CuPy",
                timed["CuPy"],
                Target(0.9, 1.5),
            )


def _scripts(qtn: Any) -> Iterator[tuple[str, Script, bool]]:
    pair = qtn.TensorNetwork([qtn.rand_tensor((8, 8), each) for each in ("ab", "bc")])
    yield "two 8×8 matrices", lambda move: move(pair).contract(all), False
    for sites, bond in ((30, 8), (30, 64), (30, 512)):
        state = qtn.MPS_rand_state(sites, bond, normalize=False)
        norm = state.H & state
        yield f"norm of an MPS, χ = {bond}", lambda move, x=norm: move(x).contract(all), bond > 64
    circuit = hs.load_network(CIRCUIT)
    terms = ([*map(str, term)] for term in circuit.subscripts.inputs)
    amplitude = qtn.TensorNetwork([*map(qtn.Tensor, circuit.tensors, terms)])
    yield "circuit amplitude, 373 tensors", lambda move: move(amplitude).contract(all), True
    for side, bond in ((4, 2), (9, 4)):
        grid = qtn.TN2D_rand(side, side, bond, dist="uniform")
        yield (
            f"{side}×{side} lattice of bond {bond}",
            lambda move, x=grid: move(x).contract(all),
            side > 4,
        )
    peps = qtn.TN2D_rand(6, 6, 3, dist="uniform")
    yield "6×6 by boundary MPS, with SVDs", lambda move: move(peps).contract_boundary(16), False
    n, basis = 96, random(96, 96)
    factors = [qtn.Tensor(basis, each) for each in ("pi", "qj", "rk", "sl")]
    integrals = qtn.TensorNetwork([qtn.Tensor(random(n, n, n, n), "pqrs"), *factors])
    integrals &= qtn.Tensor(random(n, n), "kl")
    yield "four-index transformation, n = 96", lambda move: move(integrals).contract(all), True


def _as_it_is(network: Any) -> Any:
    return network


def _value(result: Any) -> Any:
    data = result.data if hasattr(result, "inds") else result
    return data.get() if hasattr(data, "get") else np.asarray(data)


def command_time() -> Iterator[Row]:
    """Whole processes in turn, after a first run that fills the caches and compiles bytecode."""
    commands = {
        "ours": [sys.executable, "-m", "hybridsched", "run", str(EXAMPLE), "--json"],
        "peer": [sys.executable, "-c", "import distributed"],
    }
    samples: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        for _ in range(6):
            for name, command in commands.items():
                start = time.perf_counter()
                done = subprocess.run(command, env=environment, capture_output=True, check=True)
                samples[name].append(time.perf_counter() - start)
                if name == "ours":
                    close_to(PARTITION_FUNCTION)((record := json.loads(done.stdout))["result"])
    ours, peer = (Timed(x[0], statistics.median(x[1:]), len(x) - 1) for x in samples.values())
    notes = {"device": record["tasks"][0]["device"], "job_s": record["actual_s"]}
    target = Target(4, 2, is_ratio=True)
    yield Row("hybridsched run on the example", ours, "import distributed", peer, target, notes)

"""One or two cases from every area, which together take minutes."""

import functools
import itertools
from collections.abc import Callable, Iterator

from benchmarks import (
    adoption,
    batched_solves,
    batches,
    blocks,
    gradients,
    graphs,
    integrals,
    kernels,
    lattice,
    matvec,
    mps,
    networks,
    service,
    solvers,
    tomography,
    triples,
)
from benchmarks.harness import Row

Benchmark = Callable[[], Iterator[Row]]


def _first(benchmark: Benchmark, rows: int = 1) -> Benchmark:
    """Of a benchmark that checks each row before it gives it."""
    return lambda: itertools.islice(benchmark(), rows)


HEADLINE: dict[str, Benchmark] = {
    "command_time": adoption.command_time,
    "networks": _first(networks.networks),
    "integrals": _first(integrals.integrals),
    "tuning_in_a_loop": _first(kernels.tuning_in_a_loop),
    "batches_on_gpu": functools.partial(batches.batches_on_gpu, [(4, 4, 4), (32, 32, 32)]),
    "graphs": _first(graphs.graphs),
    "gradients_on_gpu": gradients.gradients_on_gpu,
    "quimb_scripts": adoption.quimb_scripts,
    "blocks_on_gpu": _first(functools.partial(blocks.blocks_on_gpu, ["Hubbard"], [1000])),
    "tebd_large": mps.tebd_large,
    "dmrg": functools.partial(mps.dmrg, ["Hubbard"]),
    "triples_against_pyscf": functools.partial(triples.triples_against_pyscf, ["auto"]),
    "lu": functools.partial(solvers.lu, (12_288,), ("float64",)),
    "batched_cholesky_on_gpu": functools.partial(batched_solves.batched_cholesky_on_gpu, [4, 32]),
    "sparse_vectors_on_gpu": _first(matvec.sparse_vectors_on_gpu),
    "tomography_on_gpu": _first(tomography.tomography_on_gpu),
    "lattice_on_gpu": _first(lattice.lattice_on_gpu, 8),
    "service_latency": _first(service.service_latency),
}

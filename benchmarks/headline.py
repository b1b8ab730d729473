"""One or two cases from every area, which together take minutes."""

import functools
import itertools
from collections.abc import Callable, Iterator

from benchmarks import (
    adoption,
    batched_solves,
    batches,
    blocks,
    clusters,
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
    "gradients_on_gpu": gradients.gradients_on_gpu,
    "quimb_scripts": adoption.quimb_scripts,
    "integrals": _first(integrals.integrals),
    "graphs": _first(graphs.graphs),
    "blocks_on_gpu": _first(functools.partial(blocks.blocks_on_gpu, ["Hubbard"], [1000])),
    "tebd_large": mps.tebd_large,
    "triples_against_pyscf": functools.partial(triples.triples_against_pyscf, ["auto"], (24, 80)),
    "lu": functools.partial(solvers.lu, (4032,), ("float64",)),
    "batched_cholesky_on_gpu": functools.partial(batched_solves.batched_cholesky_on_gpu, [32]),
    "sparse_vectors_on_gpu": _first(matvec.sparse_vectors_on_gpu),
    "lattice_on_gpu": _first(lattice.lattice_on_gpu, 2),
    "tuning_in_a_loop": _first(kernels.tuning_in_a_loop),
    "batches_on_gpu": functools.partial(batches.batches_on_gpu, [(4, 4, 4)]),
    "service_latency": _first(service.service_latency),
    "handover": _first(clusters.handover),
    "tomography_on_gpu": _first(tomography.tomography_on_gpu),
}

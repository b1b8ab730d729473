"""The four-index integral transformation, from host arrays to a host array."""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import dask.array
import numpy as np
import opt_einsum
import psutil
from distributed import Client
from distributed.comm import inproc
from threadpoolctl import threadpool_limits

import hybridsched as hs
from benchmarks.harness import Row, Skipped, Target, Timed, close_to, measure, need_gpu, random

EQUATION = "pqrs,pi,qj,rk,sl->ijkl"
SIZES = (128, 192)


def integrals() -> Iterator[Row]:
    cupy = need_gpu()
    for n in SIZES:
        operands, check = _problem(n)
        ours = measure(lambda x=operands: hs.contract(EQUATION, *x), check, 0, 3, 1)

        def peer(operands: Any = operands) -> Any:
            return opt_einsum.contract(EQUATION, *map(cupy.asarray, operands)).get()

        theirs = measure(peer, check, 0, 1 if n > 128 else 3, 0)
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        yield Row(f"n = {n}", ours, "opt_einsum on CuPy", theirs, Target(3, 8))


def integrals_on_dask() -> Iterator[Row]:
    """Five settings of the peer race at the first size, and the best two at the next."""
    need_gpu()
    cores = len(psutil.Process().cpu_affinity())
    settings = [*itertools.product([1], [False, True], [cores // 2, cores]), (4, True, cores)]
    for n in SIZES:
        operands, check = _problem(n)
        runs = 2 if n == SIZES[0] else 1
        peers = {each: _dask(operands, check, cores, runs, *each) for each in settings}
        settings = sorted(peers, key=lambda each: peers[each].median_s)[:2]
        best, name = settings[0], f"dask.array.einsum ({_describe(*settings[0])})"
        notes = {_describe(*each): timed.median_s for each, timed in peers.items()}
        ours = measure(lambda x=operands: hs.contract(EQUATION, *x), check, 0, 3, 1)
        yield Row(f"n = {n}, contract", ours, name, peers[best], Target(5, 20), notes)
        with hs.Cluster() as cluster:
            ours = measure(lambda x=operands: cluster.submit(EQUATION, *x).result(), check, 0, 3, 1)
        yield Row(f"n = {n}, Cluster", ours, name, peers[best], Target(5, 20))


def _problem(n: int) -> tuple[list[np.ndarray], Callable[[Any], None]]:
    """The check contracts the result with four vectors, which every element affects."""
    if psutil.virtual_memory().total < 8 * 8 * n**4:
        raise Skipped(f"n = {n} needs {64 * n**4 / 2**30:.0f} GiB of host memory")
    eri, basis, vectors = random(n, n, n, n), random(n, n), random(4, n)

    def project(tensor: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        for vector in vectors[:3]:
            tensor = vector @ tensor.reshape(n, -1)
        return tensor

    expected = project(eri, vectors @ basis.T) @ basis
    return [eri, *[basis] * 4], close_to(expected, lambda result: project(result, vectors))


def _describe(processes: int, staged: bool, chunks: int) -> str:
    return f"{processes} processes, {'four calls' if staged else 'one call'}, {chunks} chunks"


def _dask(
    operands: list[np.ndarray],
    check: Any,
    cores: int,
    runs: int,
    processes: int,
    staged: bool,
    chunks: int,
) -> Timed:
    eri, basis, n = operands[0], operands[1], len(operands[1])
    step = -(-n // max(chunks, 1))

    def lazy(array: np.ndarray) -> Any:
        future = client.scatter(array, hash=False)
        return dask.array.from_delayed(future, array.shape, array.dtype)

    def run() -> np.ndarray:
        small = dask.array.from_array(basis)
        if not staged:
            first = small.rechunk((n, step))
            return dask.array.einsum(
                EQUATION, lazy(eri), first, *[small] * 3, optimize=True
            ).compute()
        array = dask.array.concatenate([lazy(eri[at : at + step]) for at in range(0, n, step)])
        for equation in ("pqrs,sl->pqrl", "pqrl,rk->pqkl", "pqkl,qj->pjkl"):
            array = dask.array.einsum(equation, array, small, optimize=True)
        array = array.rechunk((n, step, n, n))
        return dask.array.einsum("pjkl,pi->ijkl", array, small, optimize=True).compute()

    # In one process Dask passes arrays without a copy. That transport takes no host, and would
    # open a socket toward a public address to learn its own.
    inproc.global_manager._ip = "127.0.0.1"
    with (
        threadpool_limits(max(cores // max(chunks, 1), 1)),
        Client(
            n_workers=processes,
            threads_per_worker=max(cores // processes, 1),
            processes=processes > 1,
            host="127.0.0.1" if processes > 1 else None,
            dashboard_address="127.0.0.1:0",
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as client,
    ):
        return measure(run, check, 0, runs, 0)

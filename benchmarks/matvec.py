"""Dense, Hermitian and block-sparse matrices times vectors, and iterations inside a group."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas

import hybridsched as hs
from benchmarks.batches import _against_copy, _copy_on_cpu, _copy_on_gpu, _host_data
from benchmarks.harness import Row, Target, Timed, close_to, measure, need_gpu, synchronised
from hybridsched import linalg

SIDE, SPREAD_SIDE, CPU_SIDE = 32_768, 16_384, 8_192
SPARSE_ELEMENTS, CPU_SPARSE_ELEMENTS = 2**28, 2**25
BLOCK_SIDES = (3, 4, 5, 6, 7, 8, 11, 16, 23, 32)
ITERATIONS, BORDER = 200, 1024
_SAMPLES = 48
_pointer = ctypes.c_void_p


def dense_vectors_on_gpu() -> Iterator[Row]:
    """The bytes are the matrix's for gemv, and one triangle's for symv."""
    cupy = need_gpu()
    copy = _copy_on_gpu(cupy, cupy.ones(2**27))
    for dtype in ("float64", "float32", "complex128", "complex64"):
        whole, x = _hermitian(cupy, SIDE + 1, dtype)
        cases = {dtype: whole.ravel()[: SIDE**2].reshape(SIDE, SIDE)}
        if dtype == "float64":
            cases[f"{dtype}, a view at odd offsets"] = whole[1:, 1:]
        for name, a in cases.items():
            general, hermitian = _sampled_rows(a, x[:SIDE])
            ours = measure(functools.partial(linalg.gemv, a, x[:SIDE]), general, 0.05, 9)
            yield _against_copy(f"gemv, {name}", ours, a.nbytes, copy, Target(0.9, 1.0), {})
            ours = measure(functools.partial(linalg.symv, a, x[:SIDE]), hermitian, 0.05, 9)
            theirs = measure(_cublas_symv(cupy, a, x[:SIDE]), hermitian, 0.02)
            notes = {"cuBLAS's share": a.nbytes / 2 / theirs.median_s / copy}
            yield _against_copy(
                f"symv, {name}", ours, a.nbytes // 2, copy, Target(0.7, 0.92), notes
            )
        del whole, cases, a
        cupy.get_default_memory_pool().free_all_blocks()


def sparse_vectors_on_gpu() -> Iterator[Row]:
    """The bytes are those of the blocks, their indices, x and y, once each."""
    cupy = need_gpu()
    copy, (data,) = _copy_on_gpu(cupy, cupy.ones(2**27)), _host_data(1, SPARSE_ELEMENTS)
    on_gpu = cupy.asarray(data)
    cases = [(side, _stencil) for side in BLOCK_SIDES] + [(3, _uneven), (8, _uneven)]
    for side, pattern in cases:
        a = pattern(data, side)
        x, resident = np.random.default_rng().random(a.shape[1]), hs.put(a, "gpu")
        check = _sampled_blocks(a, x)
        ours = measure(functools.partial(linalg.spmv, resident, hs.put(x, "gpu")), check, 0.03, 9)
        del resident
        theirs = measure(_cusparse_bsrmv(cupy, a, on_gpu, cupy.asarray(x)), check, 0.0, 3, 0)
        notes = {"cuSPARSE's share, with bsrmv": _bytes(a) / theirs.median_s / copy}
        name = f"{side}×{side}, {pattern.__doc__}"
        yield _against_copy(name, ours, _bytes(a), copy, Target(0.6, 0.9), notes)


def vectors_on_cpu() -> Iterator[Row]:
    (data,) = _host_data(1, CPU_SIDE**2)
    copy, a = _copy_on_cpu(data[:CPU_SPARSE_ELEMENTS]), data.reshape(CPU_SIDE, CPU_SIDE)
    x = np.random.default_rng().random(CPU_SIDE)
    check = _sampled_rows(a, x)[1]
    ours = measure(functools.partial(linalg.symv, a, x, device="cpu"), check, 0.2)
    theirs = measure(functools.partial(blas.dsymv, 1.0, a.T, x), check, 0.2)
    notes = {"share of the bandwidth": a.nbytes / 2 / ours.median_s / copy}
    yield Row(f"symv, n = {CPU_SIDE:,}", ours, "SciPy's dsymv", theirs, None, notes)
    for side in (3, 8, 32):
        a = _stencil(data[:CPU_SPARSE_ELEMENTS], side)
        x = np.random.default_rng().random(a.shape[1])
        check, resident = _sampled_blocks(a, x), hs.put(a, "cpu")
        ours = measure(functools.partial(linalg.spmv, resident, x, device="cpu"), check, 0.2)
        theirs = measure(functools.partial(a.dot, x), check, 0.0, 3, warm_ups=0)
        notes = {"share of the bandwidth": _bytes(a) / ours.median_s / copy}
        yield Row(f"spmv, {side}×{side}", ours, "SciPy, which has one thread", theirs, None, notes)


def group_iterations() -> Iterator[Row]:
    with hs.Cluster(cpu_workers=2, gpus=0) as cluster:
        yield from _against_round_trip(cluster, "two CPU workers")


def groups_sharing_a_gpu() -> Iterator[Row]:
    """The two workers take turns on one GPU, so this shows the overhead and no speed-up."""
    cupy, place = need_gpu(), "two workers sharing one GPU"
    (data,) = _host_data(1, SPREAD_SIDE**2)
    a, blocks = data.reshape(SPREAD_SIDE, SPREAD_SIDE), _stencil(data[: data.size // 2], 5)
    with hs.Cluster(cpu_workers=0, gpus=[0, 0]) as cluster:
        yield from _against_round_trip(cluster, place)
        for name, matrix in ((f"symv, n = {SPREAD_SIDE:,}", a), ("spmv, 5×5", blocks)):
            x, is_dense = np.random.default_rng().random(matrix.shape[1]), matrix is a
            check = _sampled_rows(a, x)[1] if is_dense else _sampled_blocks(blocks, x)
            product = linalg.symv if is_dense else linalg.spmv
            alone = functools.partial(product, hs.put(matrix, "gpu"), cupy.asarray(x))
            theirs = measure(alone, check, 0.05)
            del alone
            with linalg.operator(matrix, hermitian=is_dense, cluster=cluster) as spread:
                called = measure(functools.partial(spread.matvec, x), check, 0.05)
                inside = measure(functools.partial(spread.run, _products, x), check, 0.0, 2, 0)
            notes = {"from the caller, with host vectors, s": called.median_s}
            peer = "one process with the whole GPU"
            yield Row(f"{name} inside {place}", _each(inside), peer, theirs, None, notes)


ALL = (
    dense_vectors_on_gpu,
    sparse_vectors_on_gpu,
    vectors_on_cpu,
    group_iterations,
    groups_sharing_a_gpu,
)


def _against_round_trip(cluster: hs.Cluster, place: str) -> Iterator[Row]:
    """Dask's iteration is an empty task on each worker, and the wait for both."""
    client = cluster.client
    workers, numbers = list(client.scheduler_info()["workers"]), itertools.count()

    def round_trip() -> list[float]:
        tasks = [client.submit(float, 2, key=f"trip-{next(numbers)}", workers=[x]) for x in workers]
        return client.gather(tasks)

    theirs, peer = measure(round_trip, close_to([2.0, 2.0]), 0.3), "a Dask task on each"
    with hs.Group(cluster=cluster) as group:
        ours = measure(
            functools.partial(group.run, _iterate), close_to([ITERATIONS] * 2), 0.2, 3, 0
        )
        yield Row(f"an exchange of 8 KiB and a sum, {place}", _each(ours), peer, theirs, None)
        ours = measure(functools.partial(group.run, _size), close_to([2, 2]), 0.2)
        yield Row(f"a command from the caller, {place}", ours, peer, theirs, None)


def _iterate(member: hs.Member) -> float:
    other = 1 - member.rank
    own, border = member.xp.full(BORDER, member.rank, float), member.xp.zeros(BORDER)
    total = 0.0
    for _ in range(ITERATIONS):
        member.exchange({other: own}, {other: border}).wait()
        total += member.sum(border[-1])
    return total


def _size(member: hs.Member) -> int:
    return member.size


def _products(part: Any, x: Any) -> Any:
    for _ in range(ITERATIONS):
        y = part.matvec(x)
    return y


def _each(timed: Timed) -> Timed:
    return replace(timed, first_s=timed.first_s / ITERATIONS, median_s=timed.median_s / ITERATIONS)


def _hermitian(cupy: Any, n: int, dtype: str) -> tuple[Any, Any]:
    """Only the lower triangle counts. The diagonal's imaginary part does not."""
    parts = np.random.default_rng().standard_normal((3, n, 2))
    u, v, x = cupy.asarray((parts @ [1, 1j if "complex" in dtype else 0]).astype(dtype))
    return u[:, None] + v, x


def _sampled_rows(a: Any, x: Any) -> list[Callable[[Any], None]]:
    """Checks of gemv, and of symv with the lower triangle."""
    n = len(x)
    picks = np.linspace(0, n - 1, _SAMPLES).astype(int)
    rows, columns, x = (y.get() if hasattr(y, "get") else y for y in (a[picks], a[:, picks], x))
    mirrored = np.where(np.arange(n) < picks[:, None], rows, columns.T.conj())
    mirrored[range(_SAMPLES), picks] = mirrored[range(_SAMPLES), picks].real
    tolerance = 500 * float(np.finfo(x.dtype).eps)
    return [
        close_to(m @ x.astype(complex), lambda y: y[picks], tolerance) for m in (rows, mirrored)
    ]


def _stencil(data: np.ndarray, side: int) -> Any:
    """27-point stencil"""
    rows = data.size // (27 * side**2)
    edge = round(rows ** (1 / 3))
    offsets = np.array(list(itertools.product((-1, 0, 1), repeat=3))) @ [edge**2, edge, 1]
    columns = np.arange(rows, dtype=np.int32)[:, None] + offsets.astype(np.int32)
    return _matrix(data, side, columns.ravel().clip(0, rows - 1), np.full(rows, 27))


def _uneven(data: np.ndarray, side: int) -> Any:
    """rows of 0 to 100,000 blocks"""
    blocks = data.size // side**2
    lengths = np.minimum(np.random.default_rng(0).pareto(1.1, blocks // 10) * 4, 1e5).astype(int)
    lengths = lengths[: np.cumsum(lengths).searchsorted(blocks)]
    first = np.repeat(np.arange(len(lengths)) - np.cumsum(lengths) + lengths // 2, lengths)
    return _matrix(data, side, (first + np.arange(len(first))) % len(lengths), lengths)


def _matrix(data: np.ndarray, side: int, columns: np.ndarray, lengths: np.ndarray) -> Any:
    blocks = data[: len(columns) * side**2].reshape(-1, side, side)
    indices = columns.astype(np.int32), np.append(0, np.cumsum(lengths)).astype(np.int32)
    return sparse.bsr_array((blocks, *indices), (len(lengths) * side,) * 2)


def _bytes(a: Any) -> int:
    return a.data.nbytes + a.indices.nbytes + a.indptr.nbytes + sum(a.shape) * a.data.itemsize


def _sampled_blocks(a: Any, x: np.ndarray) -> Callable[[Any], None]:
    """Checks block rows all over the matrix, and the longest."""
    side, lengths = a.blocksize[0], np.diff(a.indptr)
    picks = [*np.linspace(0, len(lengths) - 1, _SAMPLES).astype(int), lengths.argmax()]
    spans = [slice(*a.indptr[row : row + 2]) for row in picks]
    rows = [np.einsum("bij,bj->i", a.data[at], x.reshape(-1, side)[a.indices[at]]) for at in spans]
    return close_to(np.array(rows), lambda y: y.reshape(-1, side)[picks])


def _library(name: str) -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


def _calling(cupy: Any, function: Any, arguments: tuple[Any, ...], y: Any) -> Callable[[], Any]:
    """Arrays among the arguments stand for their addresses."""
    addresses = [
        _pointer(x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr)
        if hasattr(x, "dtype")
        else x
        for x in arguments
    ]

    def run(_: Any = arguments) -> Any:
        if status := function(*addresses):
            raise RuntimeError(f"{function.__name__} failed with status {status}")
        return y

    return synchronised(cupy, run)


def _cublas_symv(cupy: Any, a: Any, x: Any) -> Callable[[], Any]:
    """With atomics, its quicker mode. It sees the transpose, so x and y are conjugated outside."""
    library, handle, y = _library("cublas"), _pointer(), cupy.empty_like(x)
    library.cublasCreate_v2(ctypes.byref(handle))
    library.cublasSetAtomicsMode(handle, 1)
    name = {"f": "Ssymv", "d": "Dsymv", "F": "Chemv", "D": "Zhemv"}[a.dtype.char]
    zero, one = np.array([[0], [1]], a.dtype)
    arguments = handle, 1, len(x), one, a, a.strides[0] // a.itemsize, x.conj(), 1, zero, y, 1
    run = _calling(cupy, getattr(library, f"cublas{name}_v2"), arguments, y)
    return lambda: run().conj()


def _cusparse_bsrmv(cupy: Any, a: Any, data: Any, x: Any) -> Callable[[], Any]:
    library, handle, description, y = _library("cusparse"), _pointer(), _pointer(), 0 * x
    library.cusparseCreate(ctypes.byref(handle))
    library.cusparseCreateMatDescr(ctypes.byref(description))
    side, rows = a.blocksize[0], len(a.indptr) - 1
    indices = [cupy.asarray(each.astype(np.int32)) for each in (a.indptr, a.indices)]
    matrix = description, data, *indices, side
    arguments = handle, 0, 0, rows, rows, len(a.indices), np.ones(1), *matrix, x, np.zeros(1), y
    return _calling(cupy, library.cusparseDbsrmv, arguments, y)

"""Batches of tiny products, of one size and of many, and a finite element's chain of three."""

import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import hybridsched as hs
from benchmarks.harness import Row, Target, Timed, measure, need_gpu, synchronised
from hybridsched import linalg

ELEMENTS = 2**26  # of each array: 0.5 GiB, far beyond any cache
SQUARES = [(n, n, n) for n in range(4, 33)]
OTHER_SHAPES = [(2, 2, 2), (3, 3, 3), (3, 8, 5), (16, 4, 16), (32, 8, 4), (7, 29, 13)]
PRODUCT, CHAIN = "eij,ejk->eik", "eijk,ai,bj,ck->eabc"
CHAIN_SIDES = [(3, 3), (4, 4), (5, 5), (4, 6), (8, 8)]  # nodes, and quadrature points
_SAMPLES = 64


def batches_on_cpu() -> Iterator[Row]:
    first, second = _host_data(2)
    copy = _copy_on_cpu(first)
    for shape in SQUARES + OTHER_SHAPES:
        a, b = _factors(first, second, shape)
        run = functools.partial(linalg.matmul, a, b, device="cpu")
        ours = measure(run, _sampled(PRODUCT, a, b), 0.0, 5, warm_ups=4)
        target = Target(0.5, 0.9) if shape in SQUARES else None
        yield _against_copy(_name(shape), ours, _bytes(a, b), copy, target, {})


def batches_against_numpy() -> Iterator[Row]:
    """The peer writes into an array that it has touched before; we make our result."""
    first, second, room = _host_data(3, ELEMENTS // 2)
    for n in range(2, 9):
        a, b = _factors(first, second, (n, n, n))
        out, check = room[: a.size].reshape(a.shape), _sampled(PRODUCT, a, b)
        ours = measure(functools.partial(linalg.matmul, a, b, device="cpu"), check, 0.0, 7)
        theirs = measure(functools.partial(np.matmul, a, b, out), check, 0.0, 2, warm_ups=0)
        yield Row(_name((n, n, n)), ours, "numpy.matmul", theirs, Target(3, 10))


def batches_on_gpu(shapes: Sequence[Any] = SQUARES + OTHER_SHAPES) -> Iterator[Row]:
    return _on_gpu(shapes)


def mixed_sizes_on_cpu() -> Iterator[Row]:
    (data,) = _host_data(1)
    for count, longest in ((10_000, 32), (100_000, 32), (100_000, 8)):
        a, b = _mixed(data, count, longest)
        run, check = functools.partial(linalg.matmul, a, b, device="cpu"), _sampled_list(a, b)
        ours = measure(run, check, 0.0, warm_ups=100_000 // count)
        theirs = measure(functools.partial(_loop, np, a, b), check, 0.0, 3, warm_ups=0)
        yield Row(f"{count:,} of 2 to {longest}", ours, "a loop of numpy.matmul", theirs, None)


def mixed_sizes_on_gpu() -> Iterator[Row]:
    cupy = need_gpu()
    (data,) = _device_data(cupy, 1)
    for count in (10_000, 50_000):
        a, b = _mixed(data, count, 32)
        check = _sampled_list(a, b)
        ours = measure(functools.partial(linalg.matmul, a, b), check, 0.0, warm_ups=1)
        loop = synchronised(cupy, functools.partial(_loop, cupy, a, b))
        theirs = measure(loop, check, 0.0, 1, warm_ups=0)
        yield Row(f"{count:,} of 2 to 32", ours, "a loop of cupy.matmul", theirs, None)


def elements_on_cpu() -> Iterator[Row]:
    (data,) = _host_data(1, ELEMENTS // 4)
    copy = _copy_on_cpu(data)
    for name, operands, nbytes in _chains(np, data):
        check = _sampled(CHAIN, *operands)
        ours = measure(functools.partial(hs.contract, CHAIN, *operands, device="cpu"), check, 0.0)
        peer = functools.partial(np.einsum, CHAIN, *operands, optimize=("optimal", 2**40))
        theirs = measure(peer, check, 0.0, 1, warm_ups=0)
        notes = {"share of the bandwidth": nbytes / ours.median_s / copy}
        yield Row(name, ours, "numpy.einsum, optimised", theirs, None, notes)


def elements_on_gpu() -> Iterator[Row]:
    cupy = need_gpu()
    (data,) = _device_data(cupy, 1)
    copy = _copy_on_gpu(cupy, data)
    for name, operands, nbytes in _chains(cupy, data):
        check = _sampled(CHAIN, *operands)
        run = functools.partial(hs.contract, CHAIN, *operands, device="gpu")
        ours, notes = _tuned(run, check, CHAIN, operands)
        peer = functools.partial(cupy.einsum, CHAIN, *operands, optimize=("optimal", 2**40))
        theirs = measure(synchronised(cupy, peer), check, 0.0, 3, warm_ups=0)
        notes["share of the bandwidth"] = nbytes / ours.median_s / copy
        yield Row(name, ours, "cupy.einsum, optimised", theirs, None, notes)


def _on_gpu(shapes: Sequence[tuple[int, int, int]]) -> Iterator[Row]:
    cupy = need_gpu()
    first, second = _device_data(cupy, 2)
    copy = _copy_on_gpu(cupy, first)
    for shape in shapes:
        a, b = _factors(first, second, shape)
        check, run = _sampled(PRODUCT, a, b), functools.partial(linalg.matmul, a, b, device="gpu")
        ours, notes = _tuned(run, check, PRODUCT, (a, b))
        peer = synchronised(cupy, functools.partial(cupy.matmul, a, b))
        theirs = measure(peer, check, 0.0, 3, warm_ups=0)
        notes["cupy.matmul's share"] = _bytes(a, b) / theirs.median_s / copy
        target = Target(0.75, 0.92) if shape in SQUARES else None
        yield _against_copy(_name(shape), ours, _bytes(a, b), copy, target, notes)


def _tuned(
    run: Callable[[], Any], check: Callable[[Any], None], equation: str, operands: Sequence[Any]
) -> tuple[Timed, dict[str, Any]]:
    """The first call comes before tuning, and the others after it."""
    start = time.perf_counter()
    result = run()
    first_s = time.perf_counter() - start
    check(result)
    del result
    start = time.perf_counter()
    hs.plan(equation, *operands, device="gpu").tune(*operands)
    notes = {"tuning, s": time.perf_counter() - start}
    return replace(measure(run, check, 0.02, 9), first_s=first_s), notes


def _against_copy(
    name: str, ours: Timed, nbytes: int, rate: float, target: Target | None, notes: dict[str, Any]
) -> Row:
    notes = {"GB/s": nbytes / ours.median_s / 1e9, **notes}
    ceiling = Timed(nbytes / rate, nbytes / rate, 1)
    return Row(name, ours, f"memory at {rate / 1e9:.0f} GB/s", ceiling, target, notes)


def _copy_on_cpu(source: np.ndarray) -> float:
    """The most bytes a second of three: NumPy's copy, ours that bypasses the cache, and reading."""
    cores, target = _cores(), np.empty_like(source)
    parts = [np.array_split(each, cores) for each in (target, source)]

    def check(copy: Any) -> None:
        np.testing.assert_array_equal(np.asarray(copy)[::4099], source[::4099])

    with ThreadPoolExecutor(cores) as pool:
        plain = measure(lambda: [*pool.map(np.copyto, *parts), target][-1], check, 0.2)
        with threadpool_limits(1):
            read = measure(lambda: [*pool.map(np.dot, parts[1], parts[1])], lambda _: None, 0.2)
    ours = measure(functools.partial(hs.put, source, "cpu"), check, 0.2)
    return 2 * source.nbytes / min(plain.median_s, ours.median_s, 2 * read.median_s)


def _copy_on_gpu(cupy: Any, source: Any) -> float:
    target, repeats = cupy.empty_like(source), 10
    copies = synchronised(cupy, lambda: [cupy.copyto(target, source) for _ in range(repeats)])
    return 2 * source.nbytes * repeats / measure(copies, lambda _: None, 0.05).median_s


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _host_data(count: int, elements: int = ELEMENTS) -> list[np.ndarray]:
    arrays, cores = [np.empty(elements) for _ in range(count)], _cores()
    parts = [part for each in arrays for part in np.array_split(each, cores)]
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(lambda part: np.random.default_rng().random(out=part), parts))
    return arrays


def _device_data(cupy: Any, count: int) -> list[Any]:
    """Scaled copies of a random row, whose odd length keeps neighbouring entries different."""
    rng, rows = np.random.default_rng(), 2**12
    sides = [(rng.uniform(0.5, 2, rows), rng.random(ELEMENTS // rows + 1)) for _ in range(count)]
    return [(cupy.asarray(x)[:, None] * cupy.asarray(y)).ravel()[:ELEMENTS] for x, y in sides]


def _factors(first: Any, second: Any, shape: tuple[int, int, int]) -> tuple[Any, Any]:
    m, k, n = shape
    count = first.size // max(m * k, k * n, m * n)
    return first[: count * m * k].reshape(-1, m, k), second[: count * k * n].reshape(-1, k, n)


def _mixed(data: Any, count: int, longest: int) -> tuple[list[Any], list[Any]]:
    """Views that follow each other in the data."""
    m, k, n = np.random.default_rng(0).integers(2, longest + 1, (3, count))
    shapes = np.concatenate([[m, k], [k, n]], axis=1)
    places = zip(np.cumsum(shapes.prod(0)).tolist(), *shapes.tolist())
    views = [data[end - x * y : end].reshape(x, y) for end, x, y in places]
    return views[:count], views[count:]


def _chains(library: Any, data: Any) -> Iterator[tuple[str, list[Any], int]]:
    for nodes, points in CHAIN_SIDES:
        count = data.size // points**3
        field = data[: count * nodes**3].reshape(count, nodes, nodes, nodes)
        matrices = map(library.asarray, np.random.default_rng().random((3, points, nodes)))
        nbytes = field.nbytes + count * points**3 * field.itemsize
        yield f"{count:,} elements, {nodes}³ to {points}³", [field, *matrices], nbytes


def _loop(library: Any, a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    return [*map(library.matmul, a, b)]


def _name(shape: tuple[int, int, int]) -> str:
    return "{}×{} times {}×{}".format(*shape[:2], *shape[1:])


def _bytes(a: Any, b: Any) -> int:
    return a.nbytes + b.nbytes + math.prod(a.shape[:2]) * b.shape[2] * a.itemsize


def _on_host(array: Any) -> np.ndarray:
    return array.get() if hasattr(array, "get") else array


def _sampled(equation: str, *operands: Any) -> Callable[[Any], None]:
    """Checks entries all over the batch, and those at its end."""
    count = len(operands[0])
    picks = slice(None, None, count // _SAMPLES), slice(count - _SAMPLES, None)
    expected = [
        np.einsum(
            equation, *[_on_host(x[at] if x.ndim > 2 else x) for x in operands], optimize=True
        )
        for at in picks
    ]

    def check(result: Any) -> None:
        for at, wanted in zip(picks, expected):
            np.testing.assert_allclose(_on_host(result[at]), wanted, rtol=1e-12)

    return check


def _sampled_list(a: Sequence[Any], b: Sequence[Any]) -> Callable[[Any], None]:
    picks = [*range(0, len(a), len(a) // _SAMPLES), len(a) - 1]
    expected = {i: _on_host(a[i]) @ _on_host(b[i]) for i in picks}

    def check(results: Sequence[Any]) -> None:
        for i, wanted in expected.items():
            np.testing.assert_allclose(_on_host(results[i]), wanted, rtol=1e-12)

    return check

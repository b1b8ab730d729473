"""Work that is streamed through the GPU, against what its compute and its copies take alone."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hybridsched as hs
from benchmarks.harness import Row, Target, Timed, close_to, measure, need_gpu, random, synchronised

SIDE, LIMIT_BYTES = 32768, 4 * 2**30
# On an H100, a row of this length takes about as long to multiply as to copy in and out.
ROWS, LENGTH = 65536, 8192


def streaming() -> Iterator[Row]:
    """Every run writes to an output that exists."""
    cupy = need_gpu()
    yield from _out_of_core(cupy)
    cupy.get_default_memory_pool().free_all_blocks()
    yield from _balanced(cupy)
    cupy.get_default_pinned_memory_pool().free_all_blocks()


def _out_of_core(cupy: Any) -> Iterator[Row]:
    a, b = matrix(SIDE, SIDE), matrix(SIDE, SIDE)
    out, vector = np.empty_like(a), random(SIDE)
    expected = a @ (b @ vector)
    plan = hs.plan("ab,bc->ac", a, b, device="gpu", memory_limit=LIMIT_BYTES)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        ours = measure(lambda: plan(a, b, out=out), _check(expected, vector), 0, 3, 0)
    peak_bytes = pool.total_bytes()
    pool.free_all_blocks()
    left, right = (hs.contract("ab->ab", x, out=cupy.empty(x.shape), device="gpu") for x in (a, b))
    room, matches = cupy.empty_like(left), close_to(expected)
    resident = measure(
        synchronised(cupy, lambda: cupy.matmul(left, right, out=room)),
        lambda result: matches(result @ cupy.asarray(vector)),
        *(0, 2, 0),
    )
    case = f"product of {SIDE}² from the host in {LIMIT_BYTES / 2**30:g} GiB"
    yield Row(case, ours, "cuBLAS, all resident", resident, Target(0.5, 0.85), _notes(plan))
    if peak_bytes > LIMIT_BYTES:
        raise AssertionError(f"{peak_bytes:,} bytes were allocated, of {LIMIT_BYTES:,} allowed")
    measured, planned = (Timed(n, n, 1) for n in (peak_bytes, plan.peak_bytes))
    target = Target(1.15, 1.15, is_ratio=True)
    yield Row("its peak GPU memory", measured, "plan.peak_bytes", planned, target, unit="bytes")


def _balanced(cupy: Any) -> Iterator[Row]:
    """The copies alone are CuPy's for pinned arrays, and ours, which are quicker, for pageable."""
    import cupyx

    a, factor, vector = matrix(ROWS, LENGTH), matrix(LENGTH, LENGTH), random(LENGTH)
    expected, unchanged = a @ (factor @ vector), _check(a @ vector, vector)
    pinned = [cupyx.empty_pinned(a.shape) for _ in range(2)]
    pinned[0][...] = a
    right, left = cupy.asarray(factor), cupy.asarray(pinned[0])
    room, matches = cupy.empty_like(left), close_to(expected)
    compute = measure(
        synchronised(cupy, lambda: cupy.matmul(left, right, out=room)),
        lambda result: matches(result @ cupy.asarray(vector)),
        *(0, 3, 1),
    )
    inward, outward = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))

    def both_ways() -> Any:
        room.set(pinned[0], stream=inward)
        return left.get(stream=outward, out=pinned[1], blocking=False)

    link = measure(synchronised(cupy, both_ways), unchanged, 0, 3, 1)
    pageable = [a, np.empty_like(a)]
    staged = measure(
        lambda: hs.contract("ab->ab", a, out=pageable[1], device="gpu"), unchanged, 0, 3, 1
    )
    for memory, (rows, out), copies in (("pageable", pageable, staged), ("pinned", pinned, link)):
        plan = hs.plan("ab,bc->ac", rows, right, device="gpu")
        ours = measure(
            lambda p=plan, x=rows, y=out: p(x, right, out=y), _check(expected, vector), 0, 5, 1
        )
        name, longer = max(("compute", compute), ("copies", copies), key=lambda x: x[1].median_s)
        alone = {
            "compute_s": compute.median_s,
            "copies_s": copies.median_s,
            "pinned_copies_s": link.median_s,
        }
        target = Target(1.35, 1.1, is_ratio=True)
        yield Row(
            f"balanced stream, {memory}",
            ours,
            f"the {name} alone",
            longer,
            target,
            _notes(plan) | alone,
        )


def matrix(rows: int, columns: int) -> np.ndarray:
    """A product of thin random factors, which all the cores make at once."""
    return random(rows, 16) @ random(16, columns)


def _check(expected: np.ndarray, vector: np.ndarray) -> Callable[[Any], None]:
    matches = close_to(expected, lambda result: result @ vector)

    def check(result: np.ndarray) -> None:
        matches(result)
        result[::64] = 0  # so that the next check cannot pass on this result

    return check


def _notes(plan: hs.Plan) -> dict[str, Any]:
    bytes_in = sum(task.bytes_in for task in plan.report().tasks)
    return {"predicted_s": plan.predicted_s, "slices": plan.slices, "bytes_in": bytes_in}

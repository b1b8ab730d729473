"""Sixteen products of 4096 x 4096 from host memory, against copy, compute and copy in turn."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import hybridsched as hs
from benchmarks.harness import Row, Target, close_to, measure, need_gpu, random

COUNT, N = 16, 4096


def overlap() -> Iterator[Row]:
    """Both sides write to an output that exists. A common right factor is on the GPU already."""
    cupy = need_gpu()
    import cupyx

    a, b = random(COUNT, N, N), random(COUNT, N, N)
    yield from _compare(cupy, "pageable", a, b, np.ones_like(a), Target(3, 7))
    pinned = [cupyx.empty_pinned(a.shape) for _ in range(3)]
    pinned[0][...], pinned[1][...] = a, b
    yield from _compare(cupy, "pinned", *pinned, Target(1.35, 1.6))
    del pinned
    cupy.get_default_pinned_memory_pool().free_all_blocks()


def _compare(cupy: Any, memory: str, a: Any, b: Any, out: Any, target: Target) -> Iterator[Row]:
    vector, factor = random(N, 1), cupy.asarray(b[0])
    rooms = cupy.empty((3, N, N))

    def in_turn(distinct: bool, direct: bool) -> Any:
        for i in range(COUNT):
            pair = [a[i], b[i]] if distinct else [a[i]]
            if direct:
                for room, host in zip(rooms, pair):
                    room.set(host)
            left, right = rooms[:2] if direct else [*map(cupy.asarray, pair), factor][:2]
            cupy.matmul(left, right if distinct else factor, out=rooms[2]).get(out=out[i])
        return out

    for name, equation, right, host_right in (
        ("one right factor", "bij,jk->bik", factor, b[0]),
        ("all factors distinct", "bij,bjk->bik", b, b),
    ):
        matches = close_to(a @ (host_right @ vector), lambda result: result @ vector)

        def check(result: Any, matches: Any = matches) -> None:
            matches(result)
            out[:, ::64] = 0  # so that the next check cannot pass on this result

        peers = [measure(lambda x=x, r=right: in_turn(r is b, x), check, 0, 2, 0) for x in (0, 1)]
        ours = measure(lambda e=equation, r=right: hs.contract(e, a, r, out=out), check, 0, 5, 1)
        best = min(peers, key=lambda each: each.median_s)
        yield Row(f"{memory}, {name}", ours, "CuPy in turn", best, target)

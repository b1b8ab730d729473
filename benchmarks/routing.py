"""`device="auto"` over the faster of the two forced devices."""

import functools
from collections.abc import Iterator

import hybridsched as hs
from benchmarks.harness import Row, Target, close_to, in_turn, need_gpu, random

SIZES = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
TARGET = Target(1.25, 1.05, is_ratio=True, slack_s=(20e-6, 5e-6))


def routing() -> Iterator[Row]:
    need_gpu()
    for n in SIZES:
        a, b, vector = random(n, n), random(n, n), random(n)
        check = close_to(a @ (b @ vector), lambda result, v=vector: result @ v)
        for where, make in (("host", lambda x: x), ("resident", hs.put)):
            runs = {
                device: functools.partial(hs.contract, "ab,bc->ac", make(a), make(b), device=device)
                for device in ("auto", "gpu", "cpu")
            }
            timed = in_turn(runs, check, 0.01)
            best = min(("cpu", "gpu"), key=lambda device: timed[device].median_s)
            notes = {device: each.median_s for device, each in timed.items()}
            yield Row(
                f"n = {n}, {where}", timed["auto"], f"device={best!r}", timed[best], TARGET, notes
            )

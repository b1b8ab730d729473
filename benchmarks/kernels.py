"""Awkward dense contractions on CuPy arrays, against the roofline and against other einsums."""

import json
import math
import os
import random as picking
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import hybridsched as hs
from benchmarks.harness import (
    Row,
    Skipped,
    Target,
    Timed,
    close_to,
    measure,
    need_gpu,
    random,
    synchronised,
)

TRIPLES_TERMS = [
    (f"{x}g{y},{rest}{z}g", sign)
    for (y, z), outer in ((("ed", "f"), 1), (("fd", "e"), -1), (("fe", "d"), 1))
    for x, rest, sign in (("a", "cb", outer), ("b", "ca", -outer), ("c", "ba", outer))
]


def tccg() -> Iterator[Row]:
    yield from _suite(_cases(), Target(0.58, 0.8))


def tccg_changed() -> Iterator[Row]:
    """With new extents in each run, so that nothing can have been fitted to them."""
    cases = [
        case | {"sizes": {x: n + picking.randint(-3, 3) for x, n in case["sizes"].items()}}
        for case in _cases()
    ]
    yield from _suite(cases, Target(0.48, 0.7))


def tuning_in_a_loop() -> Iterator[Row]:
    """A loop that nobody tuned ahead, on extents that are new, against the libraries alone."""
    cupy = need_gpu()
    for equation, base in (("aged,cbfg->fedcba", 18), ("aebd,ce->dcba", 64)):
        sizes = {x: base + picking.randint(0, 7) for x in equation if x.isalpha()}
        operands = _operands(cupy, equation, sizes)
        check = _check(cupy, cupy.einsum(equation, *operands))
        with mock.patch.dict(os.environ, HYBRIDSCHED_TUNE="off"):
            plan = hs.plan(equation, *operands, device="gpu")
            libraries = measure(synchronised(cupy, lambda p=plan, x=operands: p(*x)), check, 0.05)
        run = synchronised(cupy, lambda e=equation, x=operands: hs.contract(e, *x))
        ends = [time.perf_counter()]
        while ends[-1] - ends[0] < 3:
            run()
            ends.append(time.perf_counter())
        calls, last = np.diff(ends), measure(run, check, 0.05)
        ahead = np.cumsum(calls) < libraries.median_s * np.arange(1, len(calls) + 1)
        notes = {
            "longest later call, ms": 1e3 * float(calls[1:].max()),
            "first quick call after, s": ends[np.argmax(calls < 1.2 * last.median_s)] - ends[0],
            "ahead of the libraries after, s": ends[np.argmax(ahead)] - ends[0] or "never",
        }
        ours = Timed(float(calls[0]), last.median_s, last.runs)
        yield Row(equation, ours, "the libraries alone", libraries, None, notes)


def summed_terms() -> Iterator[Row]:
    """The squared norm of nine terms of a triples tile, as one graph."""
    cupy, sizes = need_gpu(), dict(zip("abcdefg", (24, 16, 16, 24, 16, 16, 24)))
    terms = [
        (f"{inputs}->fedcba", sign, [random(*[sizes[x] for x in y]) for y in inputs.split(",")])
        for inputs, sign in TRIPLES_TERMS
    ]
    on_gpu = [(text, sign, [cupy.asarray(x) for x in arrays]) for text, sign, arrays in terms]

    def norm(einsum: Callable[..., Any], terms: Sequence[Any]) -> Any:
        (text, _, arrays), *others = terms
        total = einsum(text, *arrays)
        for text, sign, arrays in others:
            total = total + sign * einsum(text, *arrays)
        return einsum("abcdef,abcdef->", total, total)

    check = close_to(norm(cupy.einsum, on_gpu).get())
    peer = measure(synchronised(cupy, lambda: norm(cupy.einsum, on_gpu)), check)
    lazies = [(text, sign, [hs.lazy(x) for x in arrays]) for text, sign, arrays in terms]
    timed = {}
    for mode in ("off", "always"):
        with mock.patch.dict(os.environ, HYBRIDSCHED_TUNE=mode):
            plan = hs.plan(norm(hs.contract, lazies), device="gpu")
            timed[mode] = measure(plan, check, warm_ups=60 if mode == "always" else 3)
    yield Row("nine terms, from the host", timed["always"], "cupy.einsum, resident", peer, None)
    yield Row("the same", timed["always"], "the libraries alone", timed["off"], None)


def _cases() -> list[dict[str, Any]]:
    if not (path := os.environ.get("HYBRIDSCHED_TCCG")):
        raise Skipped("HYBRIDSCHED_TCCG does not name a list of contractions")
    return json.loads(Path(path).read_text())


def _suite(cases: Sequence[Mapping[str, Any]], target: Target) -> Iterator[Row]:
    cupy = need_gpu()
    flops_per_s, bytes_per_s = _ceilings(cupy)
    rows = []
    for case in cases:
        rows.append(_compare(cupy, case, flops_per_s, bytes_per_s))
        yield rows[-1]
    for group in (*dict.fromkeys(case["group"] for case in cases), "all"):
        own = [row for row, case in zip(rows, cases) if group in (case["group"], "all")]
        notes = {
            name: _mean(x.notes["shares"][name] for x in own) for name in own[0].notes["shares"]
        }
        if group == "all":
            notes |= {"TFLOP/s": flops_per_s / 1e12, "GB/s": bytes_per_s / 1e9}
            notes["tuning a case, s"] = statistics.median(x.notes["tuning_s"] for x in own)
        ours = Timed(_mean(x.ours.first_s for x in own), _mean(x.ours.median_s for x in own), 0)
        roofline = Timed(0.0, ours.median_s * notes.pop("ours"), 0)
        yield Row(
            f"{group}, mean",
            ours,
            "the roofline",
            roofline,
            target if group == "all" else None,
            notes,
        )
    worst = min(rows, key=lambda row: row.figure)
    yield Row(f"worst: {worst.case}", worst.ours, worst.peer, worst.theirs, worst.target)


def _compare(cupy: Any, case: Mapping[str, Any], flops_per_s: float, bytes_per_s: float) -> Row:
    equation, sizes = case["equation"], case["sizes"]
    operands = _operands(cupy, equation, sizes)
    expected = cupy.ascontiguousarray(cupy.einsum(equation, *operands))
    check = _check(cupy, expected)
    runs = {"cupy.einsum": lambda: cupy.ascontiguousarray(cupy.einsum(equation, *operands))}
    if find_spec("torch"):
        import torch

        tensors = [torch.from_dlpack(each) for each in operands]
        runs["torch.einsum"] = lambda: torch.einsum(equation, *tensors).contiguous()
    ours = synchronised(cupy, lambda: hs.contract(equation, *operands))
    cupy.cuda.runtime.deviceSynchronize()
    start = time.perf_counter()
    result = ours()
    first_s = time.perf_counter() - start
    check(result)
    start = time.perf_counter()
    steps = hs.plan(equation, *operands).tune()
    tuning_s = time.perf_counter() - start
    timed = {name: _rested(synchronised(cupy, run), check) for name, run in runs.items()}
    peer, mine = min(timed, key=lambda name: timed[name].median_s), _rested(ours, check)
    nbytes = sum(each.nbytes for each in (*operands, expected))
    roofline_s = max(2 * math.prod(sizes.values()) / flops_per_s, nbytes / bytes_per_s)
    notes: dict[str, Any] = {
        "shares": {name: roofline_s / x.median_s for name, x in {"ours": mine, **timed}.items()},
        "extents": "x".join(map(str, sizes.values())),
        "tuning_s": tuning_s,
        **{
            x.kernel: {"alone": roofline_s / x.seconds, "libraries": roofline_s / x.library_s}
            for x in steps
        },
    }
    mine = Timed(first_s, mine.median_s, mine.runs)
    return Row(equation, mine, peer, timed[peer], Target(0.9, 1.0), notes)


def _rested(run: Callable[[], Any], check: Callable[[Any], None]) -> Timed:
    """Each side starts on a cool card, which lowers its clock within a long run."""
    time.sleep(0.05)
    return measure(run, check, seconds=0.02, least_runs=7, warm_ups=1)


def _ceilings(cupy: Any) -> tuple[float, float]:
    a = cupy.random.random((4096, 4096))
    source = cupy.random.random(2**28)
    target = cupy.empty_like(source)
    product, copy = (
        _rested(synchronised(cupy, run), lambda _: None).median_s
        for run in (lambda: a @ a, lambda: cupy.copyto(target, source))
    )
    return 2 * len(a) ** 3 / product, 2 * source.nbytes / copy


def _operands(cupy: Any, equation: str, sizes: Mapping[str, int]) -> list[Any]:
    terms = equation.split("->")[0].split(",")
    return [cupy.random.random([sizes[x] for x in term]) for term in terms]


def _check(cupy: Any, expected: Any) -> Callable[[Any], None]:
    def check(result: Any) -> None:
        found = cupy.from_dlpack(result)
        error = float(abs(found - expected).max() / abs(expected).max())
        if not (error < 1e-11 and found.flags.c_contiguous):
            raise AssertionError(f"wrong result: relative error {error:.3g}")

    return check


def _mean(values: Any) -> float:
    return statistics.geometric_mean(values)

"""The CPU alone against opt_einsum on NumPy, and what a call and an import cost."""

import functools
import math
import os
import statistics
import string
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
import opt_einsum

import hybridsched as hs
from benchmarks.harness import Row, Target, Timed, close_to, in_turn, random

CASES = {
    "product": ("ab,bc->ac", {"a": 640, "b": 640, "c": 640}),
    "large product": ("ab,bc->ac", {"a": 2048, "b": 2048, "c": 2048}),
    "transposed product": ("ba,cb->ca", {"a": 1000, "b": 1200, "c": 900}),
    "thin product": ("ab,bc->ac", {"a": 200_000, "b": 32, "c": 32}),
    "matrix and vector": ("ab,b->a", {"a": 6000, "b": 6000}),
    "batched product": ("nab,nbc->nac", {"n": 400, "a": 48, "b": 48, "c": 48}),
    "tensor times matrix": ("adb,cd->cba", {"a": 200, "b": 200, "c": 24, "d": 200}),
    "integral transformation": ("pqrs,pi,qj,rk,sl->ijkl", dict.fromkeys("pqrsijkl", 56)),
    "CCSD ring": (
        "aibk,ckdj->aicjbd",
        {"a": 24, "b": 24, "c": 20, "d": 20, "i": 8, "j": 8, "k": 8},
    ),
    "CCSD ladder": ("aebf,fdec->abcd", dict.fromkeys("abcdef", 36)),
    "CCSD(T)": ("dega,gfbc->abcdef", dict.fromkeys("abcdefg", 14)),
    "DMRG product": (
        "awb,bstc,wxps,xyqt,cyd->apqd",
        {**dict.fromkeys("abcd", 256), **dict.fromkeys("wxy", 5), **dict.fromkeys("pqst", 2)},
    ),
    "trace of a product": ("ab,ba->", {"a": 2000, "b": 2000}),
    "outer product": ("a,b->ab", {"a": 3000, "b": 3000}),
}


def cpu_only() -> Iterator[Row]:
    """The peer has its path ready. Either side may return a transposed view."""
    for name, (equation, sizes) in {**CASES, **_random_cases(12)}.items():
        shapes = [tuple(sizes[x] for x in term) for term in equation.split("->")[0].split(",")]
        operands = [random(*shape) for shape in shapes]
        runs = {
            "ours": functools.partial(hs.contract, equation, *operands, device="cpu"),
            "peer": functools.partial(opt_einsum.contract_expression(equation, *shapes), *operands),
        }
        timed = in_turn(
            runs, close_to(np.einsum(equation, *operands, optimize=("greedy", 2**40))), 0.04
        )
        yield Row(name, timed["ours"], "opt_einsum on NumPy", timed["peer"], Target(0.95, 1.5))


def _random_cases(count: int) -> dict[str, tuple[str, dict[str, int]]]:
    """Two tensors with up to three labels of each role, in any order: cases that nobody picked."""
    rng, cases = np.random.default_rng(0), {}
    while len(cases) < count:
        letters = iter(string.ascii_lowercase)
        m, n, k = ([next(letters) for _ in range(rng.integers(1, 4))] for _ in range(3))
        sizes = {x: int(2 ** rng.uniform(3, 7.5)) for x in m + n + k}
        a, b, c = ("".join(rng.permutation(term)) for term in (m + k, k + n, m + n))
        largest = max(math.prod(sizes[x] for x in term) for term in (a, b, c))
        if 2e6 < largest < 2e7 and math.prod(sizes.values()) < 4e9:
            cases[f"{a},{b}->{c}"] = f"{a},{b}->{c}", sizes
    return cases


def small_call() -> Iterator[Row]:
    a, b = random(8, 8), random(8, 8)
    runs = {
        "ours": lambda: hs.contract("ab,bc->ac", a, b),
        "peer": lambda: opt_einsum.contract("ab,bc->ac", a, b),
    }
    timed = in_turn(runs, close_to(a @ b))
    yield Row(
        "two 8x8 matrices", timed["ours"], "opt_einsum.contract", timed["peer"], Target(1.5, 5)
    )


def import_time() -> Iterator[Row]:
    """In fresh interpreters with compiled bytecode. Most of our import waits for the first call."""
    statements = (
        "import numpy",
        "import numpy, hybridsched",
        "import hybridsched; hybridsched.contract('a,a', [1.0], [2.0])",
    )
    samples: list[list[float]] = [[] for _ in statements]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        for _ in range(8):
            for statement, seconds in zip(statements, samples):
                code = f"from time import perf_counter as f; t = f(); {statement}; print(f() - t)"
                output = subprocess.check_output([sys.executable, "-c", code], env=environment)
                seconds.append(float(output))
    numpy, both, used = (Timed(x[1], statistics.median(x[1:]), len(x) - 1) for x in samples)
    target = Target(3, 1.5, is_ratio=True)
    yield Row("import, with NumPy's", both, "import numpy", numpy, target)
    yield Row("import and a first small call", used, "import numpy", numpy, target)

"""Cholesky factors and solves of many small matrices, of one size and of many."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.harness import Row, Target, Timed, measure, need_gpu, synchronised
from hybridsched import linalg

ELEMENTS = 2**25  # of a stack: 256 MiB, beyond any cache
TINY = (2, 4, 5, 8, 12, 16, 24, 31, 32)
MIXED = 2_000
_DISTINCT, _SAMPLES = 101, 24


def batched_cholesky_on_gpu(orders: Sequence[int] = (*TINY, 64, 128, 512)) -> Iterator[Row]:
    cupy = need_gpu()
    for n in orders:
        a = _stack(cupy, n, ELEMENTS * (1 if n in TINY else 4) // n**2)
        check = _checker(np.linalg.cholesky, a)
        ours = measure(functools.partial(linalg.cholesky, a), check, 0.03)
        peers = _peers(cupy, "cholesky", check, a)
        notes = {"GB/s, whole matrices in and out": 2 * a.nbytes / ours.median_s / 1e9}
        yield _row(_name(a), ours, peers, Target(2, 6) if n in TINY else None, notes)


def mixed_cholesky_on_gpu() -> Iterator[Row]:
    """The peers' batch is padded with the identity before their clock starts."""
    cupy, rng = need_gpu(), np.random.default_rng(0)
    evenly = rng.integers(2, 513, MIXED)
    mostly_small = np.rint(2 * 256 ** rng.random(MIXED)).astype(int)
    for name, orders in (("evenly", evenly), ("evenly in the logarithm", mostly_small)):
        padded = _stack(cupy, 512, MIXED)
        matrices = [each[:n, :n].copy() for each, n in zip(padded, orders.tolist())]
        is_inside = cupy.arange(512) < cupy.asarray(orders)[:, None]
        padded *= is_inside[:, :, None] & is_inside[:, None]
        padded[:, cupy.arange(512), cupy.arange(512)] += ~is_inside
        check = _checker(np.linalg.cholesky, matrices)
        ours = measure(functools.partial(linalg.cholesky, matrices), check, 0.1)
        peers = _peers(cupy, "cholesky", _checker(np.linalg.cholesky, padded), padded)
        yield _row(f"{MIXED:,} of 2 to 512, {name}", ours, peers, Target(2, 6), {})


def batched_solve_on_gpu() -> Iterator[Row]:
    cupy = need_gpu()
    for n in (4, 8, 16, 32, 128, 512):
        a, b = _systems(cupy, n, ELEMENTS // n**2)
        check = _checker(np.linalg.solve, a, b)
        ours = measure(functools.partial(linalg.solve, a, b), check, 0.03)
        yield _row(_name(a), ours, _peers(cupy, "solve", check, a, b), None, {})


def batched_solves_on_cpu() -> Iterator[Row]:
    for n in (4, 16, 32, 128):
        a, b = _systems(np, n, ELEMENTS // 4 // n**2)
        for name, operands in (("cholesky", [_stack(np, n, len(a))]), ("solve", [a, b])):
            peer = getattr(np.linalg, name)
            check = _checker(peer, *operands)
            run = functools.partial(getattr(linalg, name), *operands, device="cpu")
            ours = measure(run, check, 0.1)
            theirs = measure(functools.partial(peer, *operands), check, 0.0, 3, warm_ups=0)
            yield Row(f"{name}, {_name(a)}", ours, f"numpy.linalg.{name}", theirs, None)


ALL = [batched_cholesky_on_gpu, mixed_cholesky_on_gpu, batched_solve_on_gpu, batched_solves_on_cpu]


def _peers(cupy: Any, name: str, check: Callable[[Any], None], *operands: Any) -> dict[str, Timed]:
    """PyTorch's functions are those that do not wait to look at the statuses."""
    runs = {f"cupy.linalg.{name}": functools.partial(getattr(cupy.linalg, name), *operands)}
    if torch := _torch():
        function, tensors = getattr(torch.linalg, f"{name}_ex"), [*map(torch.from_dlpack, operands)]
        runs[f"torch.linalg.{name}_ex"] = lambda: function(*tensors)[0]
    timed = {key: measure(synchronised(cupy, x), check, 0.0, 3, 1) for key, x in runs.items()}
    if torch:
        torch.cuda.empty_cache()
    return timed


@functools.cache
def _torch() -> Any:
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def _row(
    case: str, ours: Timed, peers: dict[str, Timed], target: Target | None, notes: dict[str, Any]
) -> Row:
    best = min(peers, key=lambda name: peers[name].median_s)
    others = {f"{name}, s": each.median_s for name, each in peers.items() if name != best}
    notes = notes | ({"PyTorch": "missing"} if target and not _torch() else {})
    return Row(case, ours, best, peers[best], target, notes | others)


def _name(a: Any) -> str:
    return f"{len(a):,} of {a.shape[-1]}×{a.shape[-1]}"


def _stack(library: Any, n: int, count: int) -> Any:
    """Positive definite."""
    roots = library.asarray(np.random.default_rng(n).standard_normal((_distinct(n), n, n)))
    return _spread(library, roots @ roots.transpose(0, 2, 1) / n + library.eye(n), count)


def _systems(library: Any, n: int, count: int) -> tuple[Any, Any]:
    """General matrices, which need pivoting, with one right-hand side each."""
    rng = np.random.default_rng(n)
    a, b = (library.asarray(rng.standard_normal((_distinct(n), n, k))) for k in (n, 1))
    return _spread(library, a, count), _spread(library, b, count)


def _distinct(n: int) -> int:
    return _DISTINCT if n <= 64 else 7


def _spread(library: Any, few: Any, count: int) -> Any:
    """Copies, each with its own scale."""
    many = few[library.arange(count) % len(few)]
    many *= library.asarray(np.random.default_rng(count).uniform(0.5, 2, (count, 1, 1)))
    return many


def _on_host(array: Any) -> np.ndarray:
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else array


def _checker(reference: Callable[..., Any], *operands: Sequence[Any]) -> Callable[[Any], None]:
    """Checks entries all over the batch, and the last."""
    count = len(operands[0])
    picks = [*range(0, count, count // _SAMPLES), count - 1]
    expected = {i: reference(*[_on_host(each[i]) for each in operands]) for i in picks}

    def check(results: Any) -> None:
        for i, wanted in expected.items():
            error = np.linalg.norm(_on_host(results[i]) - wanted) / np.linalg.norm(wanted)
            if not error <= 1e-9:
                raise AssertionError(f"entry {i} is wrong: relative error {error:.3g}")

    return check

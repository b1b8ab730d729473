"""The tomographic reconstructor, against the time of its least arithmetic at a product's rate."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import hybridsched as hs
from benchmarks.harness import Row, Target, Timed, measure, need_gpu, synchronised
from hybridsched import linalg
from hybridsched.apps import tomography
from hybridsched.apps.tomography import GuideStar, Reconstruction, System

TARGETS = (0, 0), (40, 10), (-25, 35), (-10, -45)
_SAMPLES = 6


def telescope(lenslets: int, target_lenslets: int) -> System:
    """39 m, with six lasers and two natural stars, under the default ten layers."""
    turns = np.exp(2j * np.pi * np.arange(6) / 6)
    stars = [GuideStar(60 * z.real, 60 * z.imag, 90_000, 0.03) for z in turns]
    stars += [GuideStar(75, 40, noise=0.05), GuideStar(-50, -70, noise=0.05)]
    return System(39, 0.28, lenslets, target_lenslets, stars=stars, targets=TARGETS)


def tomography_on_gpu() -> Iterator[Row]:
    cupy, system = need_gpu(), telescope(66, 40)
    check, rate = _checker(system), _gemm_rate(cupy, 8192)
    run = functools.partial(tomography.reconstruct, system, device="gpu")
    ours = measure(run, check, 0.0, 3, warm_ups=1)
    yield _row(system, "one graph", ours, rate, Target(0.45, 0.8))
    errors = measure(functools.partial(run, reconstructors=False), check, 0.0, 2, warm_ups=0)
    yield _row(system, "one graph, errors only", errors, rate, None, sweeps=1)
    cupy.get_default_memory_pool().free_all_blocks()

    def made(filler: hs.Filler) -> Any:
        filler.on_gpu(None, np.s_[:, :], out := cupy.empty(filler.shape))
        cupy.cuda.runtime.deviceSynchronize()
        return out

    staged = measure(lambda: _in_stages(system, made, "gpu"), check, 0.0, 2, warm_ups=1)
    yield _row(system, "stages with barriers", staged, rate, None)


def tomography_on_cpu() -> Iterator[Row]:
    system = telescope(28, 17)
    check, rate = _checker(system), _gemm_rate(np, 4096)
    run = functools.partial(tomography.reconstruct, system, device="cpu")
    yield _row(system, "one graph", measure(run, check, 0.0, 2, warm_ups=0), rate, None)
    staged = measure(lambda: _in_stages(system, _on_cores, "cpu"), check, 0.0, 2, warm_ups=0)
    yield _row(system, "stages with barriers", staged, rate, None)


ALL = [tomography_on_gpu, tomography_on_cpu]


def _in_stages(system: System, made: Callable[[hs.Filler], Any], device: str) -> Reconstruction:
    """Each stage is on whole matrices that stay on the device, and ends before the next starts."""
    measured, crossed, target = tomography.covariances(system)
    cmm, cmts, ctt = made(measured), [*map(made, crossed)], made(target)
    factor = linalg.cholesky(cmm, device=device)
    del cmm
    whitened = [linalg.solve_triangular(factor, x, lower=True, device=device) for x in cmts]
    errors = [ctt - hs.contract("mi,mj->ij", x, x, device=device) for x in whitened]
    solved = [linalg.solve_triangular(factor, x, "T", True, device=device) for x in whitened]
    return Reconstruction(
        system, tuple(_on_host(x).T for x in solved), tuple(map(_on_host, errors))
    )


def _on_cores(filler: hs.Filler) -> np.ndarray:
    return hs.compute(hs.lazy(filler), device="cpu")[0]


def _on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else np.asarray(hs.put(array))


def _gemm_rate(library: Any, n: int) -> float:
    """Flops a second."""
    a = library.asarray(np.random.default_rng(0).standard_normal((n, n)))
    run = functools.partial(library.matmul, a, a, out=library.empty_like(a))
    run = run if library is np else synchronised(library, run)
    return 2 * n**3 / measure(run, lambda _: None, 0.3, 2, warm_ups=0).median_s


def _row(
    system: System, way: str, ours: Timed, rate: float, target: Target | None, sweeps: int = 2
) -> Row:
    """Generating the covariances and copying the results out count as no work."""
    m, t = tomography.covariances(system).crossed[0].shape
    flops = m**3 / 3 + len(system.targets) * (sweeps * m * m * t + m * t * t)
    case = f"{m:,} unknowns, {len(system.targets)} targets of {t:,} slopes, {way}"
    ceiling, notes = Timed(flops / rate, flops / rate, 1), {"TFLOP/s": flops / ours.median_s / 1e12}
    return Row(case, ours, f"GEMM at {rate / 1e12:.3g} TFLOP/s", ceiling, target, notes)


def _checker(system: System) -> Callable[[Reconstruction], None]:
    """Some columns of R Cmm = Ctm and of Ctt - R Cmt, with covariances made anew on the cores."""
    measured, crossed, target = tomography.covariances(system)
    m, t = crossed[0].shape
    rows, columns = (np.linspace(0, n - 1, _SAMPLES).astype(int).tolist() for n in (m, t))
    cmm, ctt = _lines(measured, rows, 0).T, _lines(target, columns, 1)
    ctms = [_lines(each, rows, 0).T for each in crossed]
    cmts = [_lines(each, columns, 1) for each in crossed]
    errors: list[np.ndarray] = []

    def check(result: Reconstruction) -> None:
        if result.reconstructors:
            for r, ctm in zip(result.reconstructors, ctms, strict=True):
                np.testing.assert_allclose(r @ cmm, ctm, rtol=0, atol=1e-11)
            errors[:] = [ctt - r @ cmt for r, cmt in zip(result.reconstructors, cmts)]
        for found, wanted in zip(result.error_covariances, errors, strict=True):
            np.testing.assert_allclose(found[:, columns], wanted, rtol=0, atol=1e-11)

    return check


class _OneThread:
    def map(self, function: Callable[[Any], Any], items: Any) -> list[Any]:
        return [*map(function, items)]


def _lines(filler: hs.Filler, numbers: list[int], axis: int) -> np.ndarray:
    """Some rows or columns."""
    lines = []
    for number in numbers:
        region, shape = [slice(None)] * 2, [*filler.shape]
        region[axis], shape[axis] = slice(number, number + 1), 1
        filler.on_cpu(_OneThread(), tuple(region), line := np.empty(shape))
        lines.append(line)
    return np.concatenate(lines, axis)

"""Lattice QCD: hopping terms, solver iterations, mixed precision, domains and simulated scaling.

Times are the members' own, which leave out moving fields to and from them. Bytes are the least
that the stored formats allow: each link and vector once in a pass, and no table of neighbours.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import hybridsched as hs
from benchmarks.batches import _against_copy, _copy_on_cpu, _copy_on_gpu, _host_data
from benchmarks.harness import Row, Target, Timed, close_to, need_gpu
from benchmarks.lattice_checks import hops_at, sample
from hybridsched.apps import lattice

SHAPE, STRENGTH, TOLERANCE = (32, 32, 32, 32), 0.2, 1e-10
FERMIONS = {"Wilson": lattice.Wilson(-0.2), "asqtad": lattice.Staggered(0.02)}
LARGE, GPUS = (64, 64, 64, 128), (8, 16, 32, 64, 128, 256)
PARTS = ((16, 16, 16, 16), (16, 16, 16, 32), (16, 16, 32, 32), SHAPE)
MACHINE = Path(__file__).parents[1] / "examples" / "machines" / "h100_cluster.yaml"

_ITEM_BYTES = {"single": 8, "double": 16}
# With every dot product fused into another pass: the hops onto a parity in an iteration, and the
# vectors of one parity that are read or written beside each hop's source and result.
_LEAST_WORK = {"bicgstab": (4, 17), "cg": (2, 9)}


def lattice_on_gpu() -> Iterator[Row]:
    cupy = need_gpu()
    targets = Target(0.6, 0.85), Target(0.5, 0.8), Target(1.4, 2.5), Target(1.6, 1.15, True)
    yield from _rows("gpu", _copy_on_gpu(cupy, cupy.ones(2**27)), 20, *targets)


def lattice_on_cpu() -> Iterator[Row]:
    yield from _rows("cpu", _copy_on_cpu(*_host_data(1)), 4, Target(0.3, 0.7), None, None, None)


def lattice_scaling() -> Iterator[Row]:
    """Simulated, from this GPU's times for a sweep and the links that the profile states."""
    need_gpu()
    gauges = [lattice.weak(shape, strength=STRENGTH) for shape in PARTS]
    for name, fermion in FERMIONS.items():
        sweeps_s = {}
        for gauge in gauges:
            with lattice.Dirac(gauge, fermion, device="gpu") as dirac:
                seconds = _hop(dirac, gauge, _noise(dirac), "single", 20).median_s
                sweeps_s[math.prod(dirac.shape)] = seconds
        yield from simulated(name, lattice.stencil(LARGE, fermion, sweeps_s))


def simulated(name: str, stencil: hs.Stencil) -> Iterator[Row]:
    for gpus in GPUS:
        place = {"machine": MACHINE, "hosts": gpus // 8, "device": "gpu", "members": gpus}
        best, peer = hs.decompose(stencil, **place), "itself: time has too few slices to cut alone"
        other = best
        if gpus <= LARGE[3]:
            other, peer = hs.decompose(stencil, grid=(1, 1, 1, gpus), **place), "cut in time alone"
        ours, theirs = (Timed(each.predicted_s, each.predicted_s, 1) for each in (best, other))
        case = f"simulated {name} iteration, {gpus} GPUs"
        yield Row(case, ours, peer, theirs, None, {"grid": best.grid})


def _rows(device: str, copy: float, power: int, *targets: Target | None) -> Iterator[Row]:
    hop_target, iteration_target, mixed_target, domains_target = targets
    gauge, sites = lattice.weak(SHAPE, strength=STRENGTH), math.prod(SHAPE)
    for name, fermion in FERMIONS.items():
        hops, solves = {}, {}
        with lattice.Dirac(gauge, fermion, device=device) as dirac:
            field, vector = _noise(dirac), math.prod(dirac.field_shape[4:])
            for precision, item_bytes in _ITEM_BYTES.items():
                hop_bytes = dirac.link_bytes[precision] + 2 * vector * item_bytes
                hops[precision] = ours = _hop(dirac, gauge, field, precision, power)
                case, notes = f"{name} hops, {precision}", {"bytes a site": hop_bytes}
                yield _against_copy(case, ours, sites * hop_bytes, copy, hop_target, notes)

                mode = "mixed" if precision == "single" else precision
                solves[mode], last = _solve(dirac, gauge, field, mode)
                count, vectors = _LEAST_WORK[last.method]
                nbytes = sites // 2 * (count * hop_bytes + vectors * vector * item_bytes)
                times = solves[mode].first_s, solves[mode].median_s
                ours = Timed(*(each / last.iterations for each in times), solves[mode].runs)
                case, notes = f"{name} {last.method} iteration, {mode}", {"count": last.iterations}
                yield _against_copy(case, ours, nbytes, copy, iteration_target, notes)
        yield Row(f"{name} solve, mixed", solves["mixed"], "double", solves["double"], mixed_target)
        with lattice.Dirac(gauge, fermion, device=device, grid=(2, 2, 2, 2), members=1) as dirac:
            for precision, whole in hops.items():
                ours = _hop(dirac, gauge, field, precision, power)
                case = f"{name} hops in 16 domains, {precision}"
                yield Row(case, ours, "one domain", whole, domains_target)


def _noise(dirac: lattice.Dirac) -> np.ndarray:
    values = np.random.default_rng().standard_normal((*dirac.field_shape, 2))
    return values.view(np.complex128)[..., 0]


def _hop(dirac: lattice.Dirac, gauge: np.ndarray, field: Any, precision: str, power: int) -> Timed:
    """A power is checked as the hops of the power before it."""
    times: list[float] = []
    before = dirac.hop(field, power - 1, precision=precision, report=times.append)
    sites = sample(dirac.shape)
    expected = hops_at(sites, gauge, dirac.fermion, before)
    check = close_to(expected, lambda x: x[tuple(sites)], 1e-5 if precision == "single" else 1e-12)
    for _ in range(3):
        check(dirac.hop(field, power, precision=precision, report=times.append))
    return Timed(times[0] / (power - 1), statistics.median(times[1:]) / power, len(times) - 1)


def _solve(
    dirac: lattice.Dirac, gauge: np.ndarray, source: np.ndarray, precision: str
) -> tuple[Timed, lattice.Solution]:
    sites, fermion, times = sample(dirac.shape), dirac.fermion, []

    def applied(x: np.ndarray) -> np.ndarray:
        return fermion.diagonal * x[tuple(sites)] + hops_at(sites, gauge, fermion, x)

    check: Callable[[Any], None] = close_to(source[tuple(sites)], applied, 5 * TOLERANCE)
    for _ in range(4 if dirac.decomposition.device == "gpu" else 2):
        solution = dirac.solve(source, precision=precision, tolerance=TOLERANCE)
        check(solution.x)
        times.append(solution.seconds)
    return Timed(times[0], statistics.median(times[1:]), len(times) - 1), solution


ALL = (lattice_on_gpu, lattice_on_cpu, lattice_scaling)

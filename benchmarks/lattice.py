"""Lattice QCD: hopping terms, solver iterations, mixed precision, domains and simulated scaling.

Times are the members' own, which leave out moving fields to and from them. Bytes are the least
that the stored formats allow: each link and vector once in a pass, and no table of neighbours.
"""

import dataclasses
import math
import statistics
from collections.abc import Iterator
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
_HALF_ITEM_BYTES = {"Wilson": 4, "asqtad": 8}
_HOP_ERRORS = {"half": 5e-4, "single": 1e-5, "double": 1e-12}
# With every dot product fused into another pass: the hops onto a parity in an iteration, and the
# vectors of one parity that are read or written beside each hop's source and result, and beside
# the solution, which has at least single precision.
_LEAST_WORK = {"bicgstab": (4, 15), "cg": (2, 7)}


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
        sizes = _ITEM_BYTES | ({"half": _HALF_ITEM_BYTES[name]} if device == "gpu" else {})
        with lattice.Dirac(gauge, fermion, device=device) as dirac:
            field, vector = _noise(dirac), math.prod(dirac.field_shape[4:])
            for precision, item_bytes in sizes.items():
                hop_bytes = dirac.link_bytes[precision] + 2 * vector * item_bytes
                hops[precision] = ours = _hop(dirac, gauge, field, precision, power)
                case, notes = f"{name} hops, {precision}", {"bytes a site": hop_bytes}
                yield _against_copy(case, ours, sites * hop_bytes, copy, hop_target, notes)

                # The lowest precision is what "mixed", the default, iterates in.
                mode = "mixed" if precision == min(sizes, key=dirac.link_bytes.get) else precision
                solves[mode], ours, solutions = _solve(dirac, gauge, mode)
                method, counts = solutions[0].method, [each.iterations for each in solutions]
                count, vectors = _LEAST_WORK[method]
                others = vector * (vectors * item_bytes + 2 * max(item_bytes, 8))
                nbytes = sites // 2 * (count * hop_bytes + others)
                case, notes = f"{name} {method} iteration, {precision}", {"counts": counts}
                if precision == "single":
                    notes["predicted_s"] = dirac.decomposition.predicted_s
                yield _against_copy(case, ours, nbytes, copy, iteration_target, notes)
        double = solves.pop("double")
        for mode, ours in solves.items():
            target = mixed_target if mode == "mixed" else None
            yield Row(f"{name} solve, {mode}", ours, "double", double, target)
        with lattice.Dirac(gauge, fermion, device=device, grid=(2, 2, 2, 2), members=1) as dirac:
            for precision, whole in hops.items():
                ours = _hop(dirac, gauge, field, precision, power)
                case = f"{name} hops in 16 domains, {precision}"
                yield Row(case, ours, "one domain", whole, domains_target)


def _noise(dirac: lattice.Dirac, seed: int | None = None) -> np.ndarray:
    values = np.random.default_rng(seed).standard_normal((*dirac.field_shape, 2))
    return values.view(np.complex128)[..., 0]


def _hop(dirac: lattice.Dirac, gauge: np.ndarray, field: Any, precision: str, power: int) -> Timed:
    """A power is checked as the hops of the power before it."""
    times: list[float] = []
    before = dirac.hop(field, power - 1, precision=precision, report=times.append)
    sites = sample(dirac.shape)
    expected = hops_at(sites, gauge, dirac.fermion, before)
    check = close_to(expected, lambda x: x[tuple(sites)], _HOP_ERRORS[precision])
    for _ in range(3):
        check(dirac.hop(field, power, precision=precision, report=times.append))
    return _timed([times[0] / (power - 1), *(each / power for each in times[1:])])


def _solve(
    dirac: lattice.Dirac, gauge: np.ndarray, precision: str
) -> tuple[Timed, Timed, list[lattice.Progress]]:
    """The time of a solve, and of an iteration. Each precision gets the same few sources."""
    sites, fermion, solves = sample(dirac.shape), dirac.fermion, []

    def applied(x: np.ndarray) -> np.ndarray:
        return fermion.diagonal * x[tuple(sites)] + hops_at(sites, gauge, fermion, x)

    for seed in range(6 if dirac.decomposition.device == "gpu" else 2):
        source = _noise(dirac, seed)
        solution = dirac.solve(source, precision=precision, tolerance=TOLERANCE)
        close_to(source[tuple(sites)], applied, 5 * TOLERANCE)(solution.x)
        solves.append(dataclasses.replace(solution, x=np.empty(0)))
    whole, each = [x.seconds for x in solves], [x.seconds / x.iterations for x in solves]
    return _timed(whole), _timed(each), solves


def _timed(times: list[float]) -> Timed:
    return Timed(times[0], statistics.median(times[1:]), len(times) - 1)


ALL = (lattice_on_gpu, lattice_on_cpu, lattice_scaling)

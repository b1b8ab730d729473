"""TeNPy's TEBD and DMRG at their best: no checks or measurements, on the quickest thread count."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import hamiltonians
from benchmarks.harness import Timed
from benchmarks.mps_timing import CUTOFF, DT, LANCZOS_STEPS, timing
from hybridsched.runtime.hardware import usable_cores

THREADS = sorted({min(threads, usable_cores()) for threads in (1, 4, 16)})
PROBED_BONDS = 4


@dataclass(frozen=True)
class Peer:
    name: str
    timed: Timed
    psi: Any
    outcome: float
    """The discarded weight of TEBD, or the energy of DMRG."""
    probe_s: dict[str, float]


def require() -> None:
    hamiltonians._tenpy()
    logging.getLogger("tenpy").setLevel(logging.ERROR)


def heisenberg(psi: Any) -> Any:
    model = _empty_model(psi)
    for i in range(psi.L - 1):
        model.add_local_term(0.5, [("Sp", (i, 0)), ("Sm", (i + 1, 0))], plus_hc=True)
        model.add_local_term(1.0, [("Sz", (i, 0)), ("Sz", (i + 1, 0))])
    return model


def hubbard_ladder(psi: Any, u: float) -> Any:
    model = _empty_model(psi)
    bonds = [(i, i + 1) for i in range(0, psi.L, 2)] + [(i, i + 2) for i in range(psi.L - 2)]
    for i, j in bonds:
        for create, destroy in (("Cdu", "Cu"), ("Cdd", "Cd")):
            model.add_local_term(-1.0, [(create, (i, 0)), (destroy, (j, 0))], plus_hc=True)
    model.add_onsite(u, 0, "NuNd")
    return model


def tebd(start: Any, saturated: Any, steps: int, bond: int) -> Peer:
    """From `start`, in one call that merges half steps. Threads are probed on `saturated`."""
    from tenpy.algorithms.tebd import TEBDEngine
    from tenpy.models.model import NearestNeighborModel

    terms = heisenberg(start)
    model = NearestNeighborModel(terms.lat, terms.calc_H_bond())

    def engine(psi: Any) -> Any:
        truncation = {"chi_max": bond, "trunc_cut": CUTOFF**0.5, "svd_min": None}
        made = TEBDEngine(psi.copy(), model, {"trunc_params": truncation})
        made.calc_U(2, DT)
        return made

    def probe() -> float:
        trial, centre = engine(saturated), saturated.L // 2
        bonds = range(centre - PROBED_BONDS, centre + PROBED_BONDS, 2)
        return min(timing(trial.update_bond, i, trial._U[1][i])[0] for i in bonds)

    def run() -> tuple[Any, float]:
        whole = engine(start)
        return whole.psi, whole.evolve(steps, DT).eps

    probe_s = _by_threads(probe, THREADS)
    threads = min(probe_s, key=probe_s.__getitem__)
    with threadpool_limits(threads):
        seconds, (psi, discarded) = timing(run)
    probed = {str(n): s for n, s in probe_s.items()}
    return Peer(f"TeNPy, {threads} threads", Timed(seconds, seconds, 1), psi, discarded, probed)


def dmrg(terms: Any, start: Any, bond: int) -> Peer:
    """One sweep, with its first environments. Only `run` would switch a mixer on."""
    from tenpy.algorithms.dmrg import TwoSiteDMRGEngine
    from tenpy.models.model import MPOModel

    operator = terms.calc_H_MPO()
    operator.sort_legcharges()
    model = MPOModel(terms.lat, operator)

    def engine(combine: bool) -> Any:
        options = {
            "combine": combine,
            "diag_method": "lanczos",
            "lanczos_params": {"N_min": LANCZOS_STEPS, "N_max": LANCZOS_STEPS},
            "trunc_params": {"chi_max": bond, "trunc_cut": None, "svd_min": None},
        }
        return TwoSiteDMRGEngine(start.copy(), model, options)

    def run() -> Any:
        whole = engine(combine)
        whole.sweep()
        return whole

    probe = _central_update(engine(True))
    merged_s = _by_threads(lambda: probe(True), THREADS)
    threads = min(merged_s, key=merged_s.__getitem__)
    plain_s = _by_threads(lambda: probe(False), [threads])[threads]
    combine = merged_s[threads] < plain_s
    with threadpool_limits(threads):
        seconds, done = timing(run)
    probed = {f"{n}, combine": s for n, s in merged_s.items()} | {str(threads): plain_s}
    name, energy = f"TeNPy, {threads} threads, {combine=}", done.update_stats["E_total"][-1]
    return Peer(name, Timed(seconds, seconds, 1), done.psi, float(energy), probed)


def _central_update(engine: Any) -> Callable[[bool], float]:
    """Cuts the engine's sweep down to its central update, and returns a timer of that."""
    psi, centre = engine.psi, engine.psi.L // 2 - 1
    for i in range(1, psi.L):  # left environments from this form divide by Schmidt values
        psi.set_SL(i, np.maximum(psi.get_SL(i), 1e-10))
    with threadpool_limits(THREADS[len(THREADS) // 2]):
        engine.env.get_LP(centre, store=True), engine.env.get_RP(centre + 1, store=True)
    engine.get_sweep_schedule = lambda: [(centre, True, (True, False))]
    engine.free_no_longer_needed_envs = lambda: None

    def seconds(combine: bool) -> float:
        engine.combine, samples = combine, []
        while sum(samples) < 0.4 and len(samples) < 4:
            samples.append(timing(engine.sweep)[0])
        return min(samples)

    return seconds


def _by_threads(probe: Callable[[], float], counts: Iterable[int]) -> dict[int, float]:
    seconds = {}
    for threads in counts:
        with threadpool_limits(threads):
            seconds[threads] = probe()
    return seconds


def _empty_model(psi: Any) -> Any:
    from tenpy.models.lattice import Chain
    from tenpy.models.model import CouplingModel

    return CouplingModel(Chain(psi.L, psi.sites[0], bc="open", bc_MPS="finite"))

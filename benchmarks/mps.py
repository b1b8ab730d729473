"""TEBD and DMRG beside TeNPy. A row comes before its check, so a failure loses no timing."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import mps_tenpy
from benchmarks.harness import Row, Skipped, Target, Timed, need_gpu
from benchmarks.mps_timing import (
    Measured,
    another_dt,
    evolve,
    has_gpu,
    measure_runs,
    saturated_ground_state,
    saturated_quench,
    sweep,
    within,
)
from hybridsched.apps import mps

SITES, STEPS, BOND = 100, 100, 100
LARGE_BOND, LARGE_STEPS = 400, 2
LONG_SITES, LONG_STEPS = 1000, 20
CHAIN_SITES, LADDER_SITES, U = 64, 20, 4.0
DMRG_BOND, DMRG_CPU_BOND = 1000, 200
MODELS = ("Heisenberg", "Hubbard")
_LARGEST_DEVIATION = 0.05  # the summed discarded weight of a long run is too large to bound much


def tebd() -> Iterator[Row]:
    """The standard case, whole."""
    mps_tenpy.require()
    model, peer = mps.xxz(SITES), None
    targets = {"auto": Target(12, 50), "gpu": None} if has_gpu() else {}
    for device, target in {**targets, "cpu": Target(3, 12)}.items():
        run = functools.partial(evolve, model, mps.neel(model), STEPS, BOND, device)
        ours = measure_runs(run, lambda _, run=run: run(another_dt()), BOND)
        peer = peer or mps_tenpy.tebd(
            mps.neel(model).to_tenpy(), ours.first.to_tenpy(), STEPS, BOND
        )
        yield from _compared(f"standard case, {device}", ours, peer, target)
    if not targets:
        raise Skipped("the rows of auto and gpu need a GPU")


def tebd_large() -> Iterator[Row]:
    """A few steps from a saturated state."""
    need_gpu(), mps_tenpy.require()
    model = mps.xxz(SITES)
    start = saturated_quench(model, LARGE_BOND)
    ours, psi = _steps_from(model, start, LARGE_STEPS, LARGE_BOND), start.to_tenpy()
    peer = mps_tenpy.tebd(psi, psi, LARGE_STEPS, LARGE_BOND)
    yield from _compared(f"{LARGE_STEPS} steps, χ = {LARGE_BOND}", ours, peer, Target(10, 40))


def tebd_length() -> Iterator[Row]:
    """The time of a step on the long chain over that on the standard one."""
    measured = {}
    for sites in (SITES, LONG_SITES):
        model = mps.xxz(sites)
        ours = _steps_from(model, saturated_quench(model, BOND), LONG_STEPS, BOND)
        within("the total Sz", abs(ours.first.expect("Sz").sum()) / sites, 1e-3)
        step = Timed(ours.timed.first_s / LONG_STEPS, ours.timed.median_s / LONG_STEPS, 1)
        measured[sites] = replace(step, runs=ours.timed.runs), ours.notes
    (short, short_notes), (long, notes), ratio = *measured.values(), LONG_SITES / SITES
    linear = Target(1.5 * ratio, 1.1 * ratio, is_ratio=True)
    notes |= {f"{SITES} sites": short_notes}
    yield Row(f"a step of {LONG_SITES} sites", long, f"{SITES} sites", short, linear, notes)


def dmrg(models: Sequence[str] = MODELS) -> Iterator[Row]:
    need_gpu()
    yield from _sweeps(DMRG_BOND, "auto", Target(10, 60), models)


def dmrg_on_cpu() -> Iterator[Row]:
    yield from _sweeps(DMRG_CPU_BOND, "cpu", Target(1, 3), MODELS)


def _steps_from(model: Any, start: Any, steps: int, bond: int) -> Measured:
    return measure_runs(
        lambda: evolve(model, start, steps, bond, "auto"),
        lambda state: evolve(model, state, steps, bond, "auto", another_dt()),
        bond,
    )


def _compared(
    case: str, ours: Measured, peer: mps_tenpy.Peer, target: Target | None
) -> Iterator[Row]:
    state, psi = ours.first, peer.psi
    deviations = {
        "sz_deviation": float(np.abs(state.expect("Sz") - psi.expectation_value("Sz")).max()),
        "entropy_deviation": float(np.abs(state.entropy() - psi.entanglement_entropy()).max()),
    }
    theirs = {"peer_bond": int(max(psi.chi)), "peer_discarded": float(peer.outcome)}
    theirs |= {"mean_bond": np.mean(state.bonds), "peer_mean_bond": np.mean(psi.chi)}
    notes = ours.notes | deviations | {"discarded": state.discarded, **theirs}
    yield Row(case, ours.timed, peer.name, peer.timed, target, notes | {"probe_s": peer.probe_s})
    for name, deviation in deviations.items():
        within(name, deviation, 1e-8 + min(peer.outcome**0.5, _LARGEST_DEVIATION))


def _sweeps(bond: int, device: str, target: Target, models: Sequence[str]) -> Iterator[Row]:
    mps_tenpy.require()
    ladder = functools.partial(mps_tenpy.hubbard_ladder, u=U)
    for name, model, terms in (
        (f"Heisenberg {CHAIN_SITES}", mps.xxz(CHAIN_SITES), mps_tenpy.heisenberg),
        (f"Hubbard 2×{LADDER_SITES // 2}", mps.hubbard(LADDER_SITES, U, width=2), ladder),
    ):
        if name.startswith(tuple(models)):
            yield from _sweep(f"{name}, χ = {bond}", model, terms, bond, device, target)


def _sweep(
    case: str, model: Any, terms: Any, bond: int, device: str, target: Target
) -> Iterator[Row]:
    """Our first sweep and TeNPy's start from one canonical state. Environments are timed too.

    Our later sweeps continue, and find the plans of sizes that have not changed.
    """
    rough, energies = saturated_ground_state(model, bond, device), []
    start = mps.State(rough.sites, rough.tensors, rough.schmidt)

    def again(state: Any) -> Any:
        energy, state = sweep(model, state, bond, device)
        energies.append(energy)
        return state

    ours, psi = measure_runs(lambda: again(start), again, bond), start.to_tenpy()
    peer = mps_tenpy.dmrg(terms(psi), psi, bond)
    deviation, reached = abs(energies[0] - peer.outcome), int(max(peer.psi.chi))
    notes = {"energy": energies[0], "energy_deviation": deviation, "peer_bond": reached}
    notes |= {"mean_start_bond": np.mean(start.bonds), "peer_mean_bond": np.mean(peer.psi.chi)}
    notes |= {"probe_s": peer.probe_s}
    yield Row(case, ours.timed, peer.name, peer.timed, target, ours.notes | notes)
    within("TeNPy's bond", abs(reached - bond), 0)
    within("the energy", deviation, 1e-5 * abs(peer.outcome))

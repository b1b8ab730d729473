"""DMRG against exact energies."""

import functools
import gc
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mps_reference import hamiltonian, hubbard_matrix
from scipy.sparse.linalg import eigsh

import hybridsched as hs
from hybridsched.apps import mps
from hybridsched.scheduling.races import Race

DATA = Path(__file__).parent / "data"
CASES = json.loads((DATA / "dmrg.json").read_text())["cases"]
LONE = mps.Model([mps.spin()])


def model_of(site, count, terms):
    model = mps.Model([site] * count)
    for term in terms:
        model.add(*term)
    return model


def lowest(kind, count, terms, counted=None, total=0):
    """The energy and state vector, among the states where the sum of `counted` is `total`."""
    matrix = hamiltonian([kind] * count, terms).toarray()
    allowed = np.ones(len(matrix), bool)
    if counted:
        sums = hamiltonian([kind] * count, [(1, counted, i) for i in range(count)]).diagonal()
        allowed = np.isclose(sums, total)
    values, vectors = np.linalg.eigh(matrix[allowed][:, allowed])
    vector = np.zeros(len(matrix), complex)
    vector[allowed] = vectors[:, 0]
    return values[0], vector


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['model']}{case['sites']}")
def test_the_stored_energies(device, case, one_thread):
    model = mps.hubbard(case["sites"], case["U"]) if "U" in case else mps.xxz(case["sites"], 1.0)
    energy, state = mps.dmrg(model, mps.neel(model), max_bond=case["chi"], device=device)
    assert energy == pytest.approx(case["energy_exact"], abs=1e-9) and state.run.converged


def test_a_hubbard_ladder(device):
    model = mps.hubbard(8, u=4.0, width=2)
    bonds = [(i, i + 1) for i in range(0, 8, 2)] + [(i, i + 2) for i in range(6)]
    exact = eigsh(hubbard_matrix(8, bonds, 4.0, 3, 3), 1, which="SA")[0][0]
    start = mps.product_state(model, ["up", "down", "empty", "up", "down", "empty", "up", "down"])
    energy, state = mps.dmrg(model, start, 256, device=device)
    assert (energy, state.energy(model)) == pytest.approx((exact, exact), abs=1e-9)
    assert state.variance(model) < 1e-10 and state.expect("N").sum() == pytest.approx(6)


@settings(max_examples=4)
@given(st.integers(0, 1000), st.sampled_from(["N", None]))
def test_complex_couplings_at_any_distance(device, seed, conserve):
    rng, terms = np.random.default_rng(seed), []
    for i, j in zip(*np.triu_indices(7, 1)):
        z = complex(*rng.standard_normal(2))
        terms += [(z, "Cd", i, "C", j), (z.conjugate(), "Cd", j, "C", i), (z.real, "N", i, "N", j)]
    model = model_of(mps.fermion(conserve), 7, terms)
    exact, vector = lowest("fermion", 7, terms, conserve, 4)
    energy, state = mps.dmrg(model, mps.neel(model), 16, device=device)
    assert energy == pytest.approx(exact, abs=1e-9)
    assert abs(np.vdot(vector, state.to_dense())) == pytest.approx(1, abs=1e-9)
    values = np.linalg.svd(vector.reshape(8, 16), compute_uv=False)
    assert np.sort(state.schmidt[3])[::-1][:4] == pytest.approx(values[:4], abs=1e-6)


def test_noise_leaves_a_local_minimum():
    """No term joins neighbours, so without noise no update can move a particle."""
    terms = [(-1.0, "Cd", i + x, "C", i + 3 - x) for i in range(5) for x in (0, 3)]
    model = model_of(mps.fermion(), 8, terms)
    start = mps.product_state(model, ["full"] * 3 + ["empty"] * 5)
    assert mps.dmrg(model, start, 16, noise=0)[0] == pytest.approx(0, abs=1e-12)
    assert mps.dmrg(model, start, 16)[0] == pytest.approx(lowest("fermion", 8, terms, "N", 3)[0])


@pytest.mark.parametrize("unit", [1e-12, 1e-4, 1e8])
def test_any_unit_of_energy(unit):
    model = mps.xxz(12, unit, jxy=unit)
    assert mps.dmrg(model, mps.neel(model), 64)[0] / unit == pytest.approx(
        -5.142090632841, abs=1e-9
    )


def test_particles_tunnel_to_a_deeper_well():
    potential = [0.0] * 6 + [10.0] * 6 + [-1.0] * 6
    terms = [(-1, "Cd", i + x, "C", i + 1 - x) for i in range(17) for x in (0, 1)]
    model = model_of(mps.fermion(), 18, [*terms, *[(v, "N", i) for i, v in enumerate(potential)]])
    levels = np.linalg.eigvalsh(np.diag(potential) - np.eye(18, k=-1))
    energy, _ = mps.dmrg(model, mps.product_state(model, ["full"] * 4 + ["empty"] * 14), 32)
    assert energy == pytest.approx(levels[:4].sum(), abs=1e-9)


def test_two_nearly_degenerate_states_mix(one_thread):
    """Deep in the Ising phase the ground state is a sum of both Néel states, so Sz vanishes."""
    model = mps.xxz(34, 4.0)
    state = mps.dmrg(model, mps.neel(model), 48)[1]
    assert state.run.converged and np.abs(state.expect("Sz")).max() < 1e-3


def test_the_bond_doubles_only_while_that_helps(tmp_path, one_thread):
    def bonds(sites, max_bond, **options):
        model = mps.xxz(sites)
        options["callback"] = lambda sweep: sweep.records.append(sweep.bond)
        return mps.dmrg(model, mps.neel(model), max_bond, **options)[1].run.records

    assert bonds(6, 10**18)[3:] == [8]
    assert bonds(14, 100, noise=1e-6, sweeps=4, tolerance=0, lanczos_steps=2) == [25, 50, 100, 100]
    first = bonds(14, 100, sweeps=2, checkpoint=tmp_path / "run")
    assert first[1] > 50 and bonds(14, 100, checkpoint=tmp_path / "run")[:3] == [*first, 100]


def test_an_excited_eigenstate_is_left():
    model = mps.xxz(6, conserve=None)
    energy, _ = mps.dmrg(model, mps.product_state(model, ["up"]), 8)
    assert energy == pytest.approx(-2.493577133887926, abs=1e-9)


@pytest.mark.parametrize(("sites", "bond", "exact"), [(2, 2, -0.75), (3, 2, -1.0), (6, 1, -1.25)])
def test_the_smallest_cases(sites, bond, exact):
    model = mps.xxz(sites)
    energy, state = mps.dmrg(model, mps.neel(model), bond)
    assert (energy, state.energy(model)) == pytest.approx((exact, exact))


def test_the_schedule_and_the_callback(device, capsys):
    model, seen = mps.xxz(10), []

    def callback(sweep):
        assert sweep.state.energy(model) == pytest.approx(sweep.energy, abs=1e-12)
        seen.append(sweep)
        return sweep.number == 3

    options = {"noise": [1e-3, 0], "callback": callback, "progress": True, "device": device}
    energy, state = mps.dmrg(model, mps.neel(model), [2, 5, 7, 32], **options)
    assert [(each.bond, each.noise) for each in seen] == [(2, 1e-3), (5, 0), (7, 0)]
    assert seen[2].change == energy - seen[1].energy < 0 and seen[0].change is None
    assert state.discarded == seen[2].discarded > 1e-8 and not state.run.converged
    assert "sweep 3" in capsys.readouterr().err


def test_convergence_criteria(caplog):
    model = mps.xxz(12)

    def sweeps(**options):
        records = mps.dmrg(
            model, mps.neel(model), 8, noise=0, callback=lambda x: x.records.append(1), **options
        )[1].run.records
        return len(records)

    assert sweeps(tolerance=1) == 2 < sweeps(tolerance=1, entropy_tolerance=1e-5) < 40
    assert not caplog.text
    assert sweeps(sweeps=2) == 2 and "not converged in 2 sweeps" in caplog.text


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    model, path = mps.xxz(8, jz=0.6), tmp_path / "run.npz"
    run = {"model": model, "state": mps.neel(model), "max_bond": 3, "sweeps": 4, "device": "cpu"}
    run |= {"lanczos_steps": 2, "tolerance": 0}
    first, _ = mps.dmrg(**run, checkpoint=path, callback=lambda sweep: sweep.number == 2)
    assert mps.load(path).energy(model) == pytest.approx(first, abs=1e-12)
    (energy, state), (expected, unbroken) = (mps.dmrg(**run, checkpoint=x) for x in (path, None))
    assert energy == pytest.approx(expected, abs=1e-12) and energy < first - 1e-6
    assert state.to_dense() == pytest.approx(unbroken.to_dense(), abs=1e-10)
    assert state.run.steps["cpu"] == 2 * 13
    with pytest.raises(hs.InputError, match="another noise"):
        mps.dmrg(**run, checkpoint=path, noise=0.1)
    run |= {"sweeps": 40, "tolerance": 1, "checkpoint": path}
    assert not mps.dmrg(**run)[1].run.steps["cpu"]
    assert mps.dmrg(**run, entropy_tolerance=1e-7)[1].run.steps["cpu"]


def test_the_kept_checkpoint_resumes(tmp_path):
    (path := tmp_path / "run").write_bytes((DATA / "checkpoint_dmrg_v1.npz").read_bytes())
    model = mps.xxz(6)
    energy, state = mps.dmrg(model, mps.neel(model), 8, checkpoint=path)
    assert energy == pytest.approx(-2.493577133887926, abs=1e-10) and state.run.records == [1]


def test_a_quench_from_a_ground_state_and_back(device):
    model = mps.xxz(7, jz=0.5)
    energy, state = mps.dmrg(model, mps.neel(model), 16, device=device, memory_limit="64KiB")
    later = mps.tebd(model, state, 0.1, 0.2, order=4, device=device)
    assert state.overlap(later) == pytest.approx(np.exp(-0.2j * energy), abs=1e-6)
    assert mps.dmrg(model, later, 16, device=device)[0] == pytest.approx(energy, abs=1e-10)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu", "auto"])
def test_environments_leave_a_gpu_that_is_full(device):
    import cupy

    model, pool = mps.xxz(160), cupy.get_default_memory_pool()
    options = {"cutoff": None, "sweeps": 4, "noise": 0, "tolerance": 0, "lanczos_steps": 4}
    run = functools.partial(mps.dmrg, model, mps.neel(model), [128], device=device, **options)
    expected = run()[0]
    gc.collect(), pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 24 * 2**20)  # the state and environments take 40 MiB
    try:
        energy, state = run()
        assert (energy, state.energy(model)) == pytest.approx((expected, expected), abs=1e-6)
    finally:
        pool.set_limit(0)
    assert state.run.steps["gpu"] > 100


@pytest.mark.gpu
def test_the_cores_take_over_from_a_gpu_without_room(monkeypatch):
    from hybridsched.backends.gpu.cuda import Card

    def refuse(card, nbytes):
        raise card._no_room(nbytes)

    monkeypatch.setattr(Race, "choose", lambda *_: "gpu")
    model = mps.xxz(12)
    mps.dmrg(model, mps.neel(model), 4, device="gpu", sweeps=1)  # so that it is calibrated
    monkeypatch.setattr(Card, "allocate", refuse)
    energy, state = mps.dmrg(model, mps.neel(model), 64)
    later = mps.tebd(model, state, 0.1, 0.1)
    assert energy == pytest.approx(-5.142090632841) and later.run.steps == {"cpu": 3, "gpu": 0}
    assert later.expect("Sz") == pytest.approx(0, abs=1e-6)
    with pytest.raises(hs.MemoryLimitError, match="GPU 0"):
        mps.tebd(model, state, 0.1, 0.1, device="gpu")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": mps.xxz(4).add(0.1, "Sp", 0, "Sm", 3)}, "not Hermitian.*Sp"),
        ({"model": mps.xxz(4).add(0.1, "Sx", 2)}, "Sx.*charge|charge.*Sx"),
        ({"model": LONE, "state": mps.neel(LONE)}, "at least 2 sites"),
        ({"state": mps.neel(mps.hubbard(4))}, "site 0"),
        ({"max_bond": []}, "at least one"),
        ({"max_bond": np.array(2.5)}, "max_bond"),
        ({"noise": [np.nan]}, "noise must be a finite"),
        ({"lanczos_steps": 1}, "lanczos_steps"),
        ({"sweeps": 0}, "sweeps"),
        ({"callback": 3}, "callback"),
    ],
)
def test_bad_input(change, cause):
    model = mps.xxz(4)
    with pytest.raises(hs.InputError, match=cause):
        mps.dmrg(**{"model": model, "state": mps.neel(model), "max_bond": 4} | change)


def test_a_nan_in_the_model_or_the_state_is_named():
    model = mps.xxz(4)
    tensors = [x * (np.nan if i == 2 else 1) for i, x in enumerate(mps.neel(model).tensors)]
    with pytest.raises(hs.InputError, match="tensor 2 holds NaN"):
        mps.State(model.sites, tensors, [[1.0]] * 5)
    with pytest.raises(hs.InputError, match="jz is NaN"):
        mps.xxz(4, jz=np.nan)

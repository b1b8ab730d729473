"""TEBD against state vectors, stored results and TeNPy."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mps_reference import hamiltonian
from scipy.sparse.linalg import expm_multiply

import hybridsched as hs
from hybridsched.apps import mps

DATA = Path(__file__).parent / "data"


def hopping(count, *pairs, phase=1.0):
    return [
        term
        for i in range(count - 1)
        for a, b in pairs
        for term in ((-phase, a, i, b, i + 1), (-np.conj(phase), a, i + 1, b, i))
    ]


CHAINS = {
    "spins": (
        ["spin1/2"] * 5,
        [mps.spin()] * 5,
        [*hopping(5, ("Sp", "Sm"), phase=0.5 + 0.2j), *[(0.3 * i, "Sz", i) for i in range(5)]],
    ),
    "no charges": (
        ["spin1/2", "spin1"] * 2,
        [mps.spin(0.5, None), mps.spin(1, None)] * 2,
        [*hopping(4, ("Sz", "Sz")), *[(0.7, "Sy", i) for i in range(4)]],
    ),
    "electrons": (
        ["electron"] * 3,
        [mps.electron()] * 3,
        [*hopping(3, ("Cdu", "Cu"), ("Cdd", "Cd")), *[(2.0, "NuNd", i) for i in range(3)]],
    ),
    "pairs": (
        ["fermion"] * 6,
        [mps.fermion("parity")] * 6,
        [*hopping(6, ("Cd", "C")), (0.4, "Cd", 2, "Cd", 3), (0.4, "C", 3, "C", 2)],
    ),
    "two sites": (["spin1/2"] * 2, [mps.spin()] * 2, hopping(2, ("Sp", "Sm"))),
}


def chain(name, *more):
    kinds, sites, terms = CHAINS[name]
    model = mps.Model(sites)
    for term in (*terms, *more):
        model.add(*term)
    return model, hamiltonian(kinds, [*terms, *more]).tocsc()


def evolved(matrix, state, exponent):
    vector = expm_multiply(exponent * matrix, state.to_dense().astype(complex))
    return vector / np.linalg.norm(vector)


def test_the_stored_quench(device):
    case = json.loads((DATA / "tebd.json").read_text())
    model = mps.xxz(sites=case["sites"], jz=case["jz"])
    state = mps.tebd(model, mps.neel(model), case["dt"], case["t"], 256, 1e-24, device=device)
    assert state.expect("Sz") == pytest.approx(case["sz_trotter"], abs=1e-11)
    assert state.time == 2 and state.run.steps[device] == 81


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("imaginary", [False, True])
def test_the_state_vector_with_its_phase(device, name, imaginary):
    model, matrix = chain(name)
    start = mps.neel(model)
    state = mps.tebd(
        model, start, 0.1, 0.25, None, None, order=4, imaginary=imaginary, device=device
    )
    expected = evolved(matrix, start, -0.25 if imaginary else -0.25j)
    assert np.linalg.norm(state.to_dense() - expected) < 1e-5
    first = np.diag(np.arange(model.sites[0].dimension))
    weights = np.abs(expected.reshape(len(first), -1)) ** 2
    assert state.expect(first if name != "no charges" else "Id")[0] == pytest.approx(
        (first @ weights).sum() if name != "no charges" else 1, abs=1e-5
    )
    values = np.linalg.svd(expected.reshape(len(first), -1), compute_uv=False)
    assert np.sort(state.schmidt[1])[::-1][:2] == pytest.approx(values[:2], abs=1e-5)


@pytest.mark.parametrize("order", [2, 4])
def test_the_error_falls_with_the_order(order):
    model, matrix = chain("spins")
    start = mps.neel(model)
    coarse, fine = (
        mps.tebd(model, start, dt, 0.8, cutoff=0, order=order).to_dense()
        - evolved(matrix, start, -0.8j)
        for dt in (0.4, 0.2)
    )
    assert np.linalg.norm(coarse) / np.linalg.norm(fine) == pytest.approx(2**order, rel=0.1)


def test_backwards_undoes_forwards():
    model = chain("electrons")[0]
    there = mps.tebd(model, mps.neel(model), 0.1, 0.4, cutoff=0)
    back = mps.tebd(
        model, mps.State(there.sites, there.tensors, there.schmidt), -0.1, -0.4, cutoff=0
    )
    assert back.overlap(mps.neel(model)) == pytest.approx(1, abs=1e-12)


def test_a_term_added_between_calls_counts():
    model = chain("spins")[0]
    first = mps.tebd(model, mps.neel(model), 0.1, 0.1, cutoff=0, order=4)
    second = mps.tebd(model.add(2.0, "Sz", 1), first, 0.1, 0.1, cutoff=0, order=4)
    matrix = chain("spins", (2.0, "Sz", 1))[1]
    assert second.to_dense() == pytest.approx(evolved(matrix, first, -0.1j), abs=1e-6)


def test_a_non_hermitian_evolution_is_normalised_with_a_warning(caplog):
    model, matrix = chain("spins", (0.8, "Sp", 1, "Sm", 2))
    state = mps.tebd(model, mps.neel(model), 0.1, 0.3, cutoff=0, order=4)
    assert state.to_dense() == pytest.approx(evolved(matrix, mps.neel(model), -0.3j), abs=1e-5)
    assert "does not keep the norm" in caplog.text


def test_long_imaginary_steps_do_not_overflow():
    model = mps.xxz(2, jz=1e4, jxy=1e4)
    state = mps.tebd(model, mps.neel(model), 10.0, 10.0, imaginary=True)
    assert state.energy(model) == pytest.approx(-7500) and state.time == 0


def test_truncation_is_tenpys(device):
    tenpy = pytest.importorskip("tenpy")
    model, fields = mps.xxz(14), np.linspace(0, 0.5, 14) ** 2  # so that no two values are equal
    for i, field in enumerate(fields):
        model.add(-field, "Sz", i)
    theirs = tenpy.SpinChain({"L": 14, "hz": fields, "conserve": "Sz", "bc_MPS": "finite"})
    psi = mps.neel(model).to_tenpy(theirs.lat.mps_sites())
    limits = {"chi_max": 12, "trunc_cut": 1e-4, "svd_min": None}
    engine = tenpy.TEBDEngine(psi, theirs, {"trunc_params": limits})
    engine.calc_U(2, 0.2)
    discarded = engine.evolve(15, 0.2).eps
    state = mps.tebd(model, mps.neel(model), 0.2, 3.0, 12, 1e-8, device=device)
    assert state.bonds == psi.chi and state.discarded == pytest.approx(discarded) != 0
    assert state.expect("Sz") == pytest.approx(psi.expectation_value("Sz"), abs=1e-9)
    assert state.entropy() == pytest.approx(psi.entanglement_entropy(), abs=1e-9)


def test_a_callback_sees_each_step_without_changing_the_run(device, capsys):
    model, seen = mps.xxz(9), []
    run = {"model": model, "state": mps.neel(model), "dt": 0.3, "max_bond": 3, "device": device}

    def callback(step):
        seen.append((step.number, step.steps, step.time, step.state.expect("Sz")))
        return step.number == 4

    state = mps.tebd(**run, t=3.0, callback=callback, progress=True)
    assert [each[:3] for each in seen] == [(i, 10, pytest.approx(0.3 * i)) for i in range(1, 5)]
    assert seen[1][3] == pytest.approx(mps.tebd(**run, t=0.6).expect("Sz"), abs=1e-13)
    assert state.to_dense() == pytest.approx(mps.tebd(**run, t=1.2).to_dense(), abs=1e-13)
    assert "bond 3" in capsys.readouterr().err


def test_a_memory_limit_changes_nothing(device):
    model = mps.xxz(12)
    free, limited = (
        mps.tebd(model, mps.neel(model), 0.5, 1.5, cutoff=0, device=device, memory_limit=limit)
        for limit in (None, "48KiB")
    )
    assert limited.to_dense() == pytest.approx(free.to_dense(), abs=1e-12)


KILLED = """
import os, signal, sys
from hybridsched.apps import mps
def callback(step):
    step.records.append(step.number)
    if step.number == 5:
        os.kill(os.getpid(), signal.SIGKILL)
model = mps.xxz(9, jz=0.7)
mps.tebd(model, mps.neel(model), 0.3, 2.4, 4, callback=callback, checkpoint=sys.argv[1],
         checkpoint_s=0, device="cpu")
"""


def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(tmp_path):
    path, model = tmp_path / "run.npz", mps.xxz(9, jz=0.7)
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL
    run = {"model": model, "state": mps.neel(model), "dt": 0.3, "max_bond": 4, "device": "cpu"}
    assert mps.load(path).to_dense() == pytest.approx(mps.tebd(**run, t=1.2).to_dense(), abs=1e-13)
    for t, steps in ((2.4, 8), (3.0, 10), (3.0, 10)):
        state = mps.tebd(**run, t=t, checkpoint=path, callback=lambda x: x.records.append(x.number))
        unbroken = mps.tebd(**run, t=t)
        assert state.to_dense() == pytest.approx(unbroken.to_dense(), abs=1e-12)
        assert state.discarded == pytest.approx(unbroken.discarded) and state.discarded > 1e-4
        assert state.run.records == list(range(1, steps + 1))
    assert state.run.steps == {"cpu": 1, "gpu": 0}


def test_an_interrupt_keeps_the_last_whole_step(tmp_path):
    def callback(step):
        if step.number == 3:
            raise KeyboardInterrupt

    model = mps.xxz(4)
    with pytest.raises(KeyboardInterrupt):
        mps.tebd(model, mps.neel(model), 0.1, 1, callback=callback, checkpoint=tmp_path / "run")
    assert mps.load(tmp_path / "run").time == pytest.approx(0.2)


def test_initial_states_are_told_apart_by_phases_but_not_by_gauge(tmp_path):
    model = mps.xxz(6)
    forth, back = (mps.tebd(model, mps.neel(model), x, 5 * x, cutoff=0) for x in (0.2, -0.2))
    first = mps.tebd(model, forth, 0.1, 0.1, checkpoint=tmp_path / "run")
    again = mps.tebd(model, forth.canonical(), 0.1, 0.1, checkpoint=tmp_path / "run")
    assert abs(first.overlap(again)) == pytest.approx(1) and sum(again.run.steps.values()) == 1
    with pytest.raises(hs.InputError, match="another initial state"):
        mps.tebd(model, back, 0.1, 0.1, checkpoint=tmp_path / "run")


def test_records_may_be_complex_and_others_are_refused_at_once(tmp_path):
    model, steps = mps.xxz(4), []

    def run(t, record):
        def callback(step):
            steps.append(step.number), step.records.append(record)

        return mps.tebd(
            model, mps.neel(model), 0.1, t, callback=callback, checkpoint=tmp_path / "a"
        )

    run(0.1, np.array([1 + 2j]))
    with pytest.raises(hs.InputError, match="of type set"):
        run(5.0, {1})
    assert run(0.2, "x").run.records == [[1 + 2j], "x"] and steps == [1, 2, 2]


def test_the_kept_checkpoint_resumes(tmp_path):
    (path := tmp_path / "run").write_bytes((DATA / "checkpoint_tebd_v1.npz").read_bytes())
    model = mps.xxz(5)
    state, unbroken = (
        mps.tebd(model, mps.neel(model), 0.25, 1, 3, checkpoint=x) for x in (path, None)
    )
    assert sum(state.run.steps.values()) == 5 and state.run.records == [1, 2]
    assert state.to_dense() == pytest.approx(unbroken.to_dense(), abs=1e-12)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dt": 0.2}, r"another dt \(0.25, not 0.2\)"),
        ({"model": mps.xxz(5, jz=2)}, "another model"),
        ({"state": mps.product_state(mps.xxz(5), ["up"])}, "another initial state"),
        ({"t": 0.25}, "already come to 0.5"),
        ({"checkpoint": "state_v1.npz"}, "no checkpoint"),
        ({"checkpoint": "checkpoint_dmrg_v1.npz"}, "another method"),
        ({"checkpoint": "tebd.json"}, "tebd.json"),
    ],
)
def test_another_runs_file_is_left_alone(tmp_path, change, cause):
    name, model = change.get("checkpoint", "checkpoint_tebd_v1.npz"), mps.xxz(5)
    (path := tmp_path / name).write_bytes(before := (DATA / name).read_bytes())
    run = {"model": model, "state": mps.neel(model), "dt": 0.25, "t": 1, "max_bond": 3} | change
    with pytest.raises(hs.InputError, match=cause):
        mps.tebd(**run | {"checkpoint": path})
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dt": np.nan}, "dt must be a finite"),
        ({"dt": 0}, "positive"),
        ({"t": -1}, "positive"),
        ({"dt": -0.1, "t": -1, "imaginary": True}, "positive"),
        ({"dt": 1e-12}, "the limit"),
        ({"order": 3}, "2 or 4"),
        ({"max_bond": 0}, "max_bond"),
        ({"cutoff": 2}, "cutoff"),
        ({"device": "tpu"}, "device"),
        ({"memory_limit": "lots"}, "lots"),
        ({"state": mps.neel(mps.xxz(6))}, "sites"),
        ({"state": ["up", "down"] * 2}, "from a State"),
        ({"model": mps.xxz(4).add(1, "Sz", 0, "Sz", 2)}, "nearest"),
        ({"model": mps.xxz(4).add(1, "Sx", 0)}, "Sx"),
        ({"checkpoint": "/no/such/folder/run.npz"}, "no/such/folder"),
    ],
)
def test_bad_input(change, cause):
    model = mps.xxz(4)
    with pytest.raises(hs.InputError, match=cause):
        mps.tebd(**{"model": model, "state": mps.neel(model), "dt": 0.1, "t": 1} | change)

import io
import math
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from mps_reference import embedded, hamiltonian

import hybridsched as hs
from hybridsched.apps.mps import correlations, files
from hybridsched.apps.mps.canonical import canonical_form
from hybridsched.apps.mps.model import Model
from hybridsched.apps.mps.models import hubbard, xxz
from hybridsched.apps.mps.product_states import neel, product_state
from hybridsched.apps.mps.site_kinds import boson, electron, fermion, spin
from hybridsched.apps.mps.sites import Site
from hybridsched.apps.mps.state import State
from hybridsched.apps.mps.tenpy_states import from_tenpy

SAMPLE = Path(__file__).parent / "data" / "state_v1.npz"
CLOCK = Site(list("abcd"), {"Z": np.diag([0, 1, 2, 3])}, [1, 0, 2, 1], 3, odd=["b"])


def random_tensors(sites, total=0, dtype=complex, size=2):
    """Every bond has all charges that it can reach from the left."""
    modulus, rng, tensors = sites[0].modulus, np.random.default_rng(1), []
    left = hs.Leg(np.zeros((1, len(modulus))), [1], 1, modulus)
    for i, site in enumerate(sites):
        sums = [a + b for a in left.charges for b in site.charges]
        charges = hs.Leg.from_charges(sums, 1, modulus).charges if modulus else left.charges
        right = hs.Leg(charges, [size] * len(charges), 1, modulus)
        if i == len(sites) - 1:
            right = hs.Leg(np.broadcast_to(total, (1, len(modulus))), [1], 1, modulus)
        tensors.append(hs.BlockTensor.random([left, site.leg, right.dual()], 0, dtype, rng))
        left = right
    return tensors


def random_state(sites, total=0, dtype=complex, **record):
    return State(sites, *canonical_form(random_tensors(sites, total, dtype)), **record)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_product_states():
    state = neel(hubbard(4))
    assert (len(state), state.charge, state.bonds, state.dtype) == (4, (4, 0), [1] * 3, float)
    assert state.expect("Sz").tolist() == [0.5, -0.5] * 2
    assert neel(xxz(3, spin=1)).expect("Sz").tolist() == [1, -1, 1]
    assert neel(Model([fermion(), boson(3)] * 2)).expect("N").tolist() == [1, 0, 1, 0]
    tilted = product_state(xxz(3, conserve=None), [[1e200, 1e200j], "down", 0])
    close(tilted.expect("Sy"), [0.5, 0, 0])
    close(tilted.to_dense(), np.kron([0.5**0.5, 1j * 0.5**0.5], [0, 0, 1, 0]))
    assert "3 sites, complex128" in repr(tilted)
    assert product_state(Model([spin()]), ["up"]).canonical().entropy().shape == (0,)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: product_state(xxz(4), ["up"] * 3), "3 states do not repeat"),
        (lambda: product_state(xxz(4), "up"), "list of states"),
        (lambda: product_state(xxz(4), ["up", "left"]), "site 1: .*'left'; the site has up, down"),
        (lambda: product_state(xxz(4), [2]), "from 0 to 1"),
        (lambda: product_state(xxz(4), [[1, 1]]), "superposition of the charges -1 and 1"),
        (lambda: product_state(Model([fermion(None)]), [[1, 1]]), "even and odd"),
        (lambda: product_state(xxz(4), [[math.nan, 0]]), "NaN"),
        (lambda: product_state(xxz(4), [[0, 0]]), "zero"),
        (lambda: neel(Model([CLOCK])), "use product_state"),
        (lambda: neel(xxz(4)).check_fits(xxz(5)), "4 sites but the model has 5"),
        (lambda: neel(xxz(4)).energy(xxz(4, spin=1)), "dimension: 2 in the state but 3"),
        (lambda: neel(xxz(4)).variance(xxz(4, conserve=None)), r"symmetry: U\(1\) in the state"),
        (lambda: neel(xxz(4)).overlap(neel(Model([fermion()] * 4))), "charges"),
        (lambda: neel(xxz(4)).expect("N"), "no operator 'N'; the site has Id, Sm"),
        (lambda: neel(xxz(4)).correlation("Sz", "Sz", [4]), "from 0 to 3"),
        (lambda: neel(xxz(4)).entropy(-1), "order"),
        (lambda: neel(xxz(27)).to_dense(), "more than 67,108,864"),
        (lambda: State([spin()] * 2, neel(xxz(2)).tensors, [[1], [2], [1]]), "bond 1.*norm 1"),
        (lambda: State([spin()] * 2, neel(xxz(2)).tensors[::-1], [[1]] * 3), "end bonds"),
        (lambda: canonical_form([0 * x for x in neel(xxz(2)).tensors]), "state is zero"),
        (lambda: canonical_form([math.nan * x for x in neel(xxz(2)).tensors]), "NaN"),
        (lambda: from_tenpy(None, xxz(2)), "TeNPy MPS"),
    ],
)
def test_bad_input(make, cause):
    with pytest.raises(hs.InputError, match=cause):
        make()


def test_canonical_form_keeps_the_state_at_any_scale():
    tensors, vector = random_tensors([spin()] * 6, size=5), np.ones(1)
    for tensor in tensors:
        vector = np.tensordot(vector, tensor.to_dense(), 1)
    vector = vector.ravel() / np.linalg.norm(vector)
    state = State([spin()] * 6, *canonical_form([1e200 * tensor for tensor in tensors]))
    close(state.to_dense(), vector)
    assert state.bonds == [2, 4, 8, 4, 2]
    for b in map(np.asarray, state.tensors):
        close(np.einsum("asb,csb->ac", b, b.conj()), np.eye(len(b)))
    weights = [np.linalg.svdvals(vector.reshape(2**i, -1)) ** 2 for i in range(1, 6)]
    close(state.entropy(), [-p @ np.log(p) for p in weights])
    close(state.entropy(2), [-np.log(p @ p) for p in weights])
    close(state.entropy(math.inf), [-np.log(p[0]) for p in weights])


@pytest.mark.parametrize(
    ("kind", "site", "total", "a", "b"),
    [
        ("electron", electron(), (4, 0), "Cdd", "Cd"),
        ("fermion", fermion("parity"), 1, "C", np.array([[0, 1j], [2, 0]])),
        ("spin1", spin(1), 2, "Sx", "Sy"),
        ("spin1/2", spin(conserve=None), 0, "Sy", "Sy"),
    ],
)
def test_observables_match_the_state_vector(device, kind, site, total, a, b):
    made, kinds = random_state([site] * 4, total), [kind] * 4
    state = State(made.sites, [hs.put(x, device) for x in made.tensors], made.schmidt)
    vector = made.to_dense()
    lefts, rights = ([embedded(kinds, op, i) for i in range(4)] for op in (a, b))
    close(state.expect(b), [np.vdot(vector, x @ vector) for x in rights])
    expected = np.array([[np.vdot(vector, x @ (y @ vector)) for y in rights] for x in lefts])
    found = state.correlation(a, b, device=device)
    close(found, expected)
    assert found.dtype == (float if a is b else complex)
    close(state.expect(site.operator(a) @ site.operator(b)), expected.diagonal())
    close(state.correlation(a, b, [3, 1, 3], 2, device=device), expected[[3, 1, 3], 2:3])

    terms = [(0.3 + 1j, a, 3, b, 1), (1.5, "Id", 2)]
    terms += [(-0.3 - 1j, b, 3, a, 1)] if kind == "spin1" else []
    model = Model(state.sites)
    for term in terms:
        model.add(*term)
    applied = hamiltonian(kinds, terms) @ vector
    close(energy := state.energy(model, device=device), np.vdot(vector, applied))
    close(state.variance(model, device=device), np.linalg.norm(applied - energy * vector) ** 2)
    other = random_state([site] * 4, total, float)
    close(state.overlap(other, device=device), np.vdot(vector, other.to_dense()))
    assert np.array_equal(pickle.loads(pickle.dumps(state)).to_dense(), made.to_dense())


def test_correlations_in_several_sweeps_on_mixed_sites(monkeypatch):
    monkeypatch.setattr(correlations, "_MAX_CHANNELS", 2)
    kinds = ["fermion", "boson2", "fermion", "fermion"]
    state = random_state([fermion(), boson(2), fermion(), fermion()], 2, float)
    vector = state.to_dense()
    for adjoint, op, chosen in (("Cd", "C", [0, 2, 3]), ("N", "N", range(4))):
        images = np.array([embedded(kinds, op, i) @ vector for i in chosen])
        close(
            state.correlation(adjoint, op, chosen, chosen),
            images @ images.T,
        )


def test_what_the_charge_forbids_is_zero():
    state = random_state([spin()] * 4)
    assert state.expect("Sz").dtype == float
    assert not state.expect("Sp").any()
    assert not state.correlation("Sp", "Sz").any()
    assert state.overlap(product_state(xxz(4), ["up"])) == 0


def test_energy_ignores_the_norm_and_variance_a_large_energy():
    model = xxz(40, field=1e6)
    made = product_state(model, ["up"])
    state = State(made.sites, [1.1 * tensor for tensor in made.tensors], made.schmidt)
    assert state.energy(model) == pytest.approx(39 / 4 - 2e7, rel=1e-14)
    assert 0 <= state.variance(model) < 1e-12


@pytest.mark.parametrize(
    ("site", "total", "name", "a", "b"),
    [
        (spin(), 0, "SpinHalfSite", "Sp", "Sm"),
        (spin(1.5, "parity"), 1, "SpinSite", "Sx", "Sy"),
        (spin(1, None), 0, "SpinSite", "Sz", "Sy"),
        (fermion(), 2, "FermionSite", "Cd", "C"),
        (electron(), (3, 1), "SpinHalfFermionSite", "Cdd", "Cd"),
        (electron("N"), 4, "SpinHalfFermionSite", "Cdu", "Cd"),
        (boson(2, "parity"), 1, "BosonSite", "B", "B"),
        (CLOCK, 2, "Site", "Z", "Z"),
    ],
)
def test_tenpy_both_ways(site, total, name, a, b):
    pytest.importorskip("tenpy")
    state = random_state([site] * 4, total)
    psi = state.to_tenpy()
    psi.test_sanity()
    assert type(psi.sites[0]).__name__ == name
    close(psi.norm_test(), 0)
    close(psi.entanglement_entropy(), state.entropy())
    close(psi.correlation_function(a, b), state.correlation(a, b))
    psi.convert_form(["A", "C", "Th", "B"])
    close(from_tenpy(psi, Model(state.sites)).to_dense(), state.to_dense())


def test_energies_of_tenpy_models():
    tenpy = pytest.importorskip("tenpy")
    ladder = tenpy.FermiHubbardModel({"lattice": "Ladder", "L": 2, "U": 4.0, "mu": 0.3})
    model = hubbard(4, mu=0.3, width=2)
    state = random_state(model.sites, (4, 0))
    close(ladder.H_MPO.expectation_value(state.to_tenpy()), state.energy(model))

    chain = tenpy.SpinChain({"L": 4, "Jz": 0.7, "hz": 0.2, "conserve": None})
    model, plain = xxz(4, 0.7, field=0.2), xxz(4, 0.7, field=0.2, conserve=None)
    state = random_state(model.sites, 2)
    psi = state.to_tenpy(chain.lat.mps_sites())
    close(chain.H_MPO.expectation_value(psi), state.energy(model))
    close(from_tenpy(state.to_tenpy(), plain).to_dense(), state.to_dense())
    with pytest.raises(hs.InputError, match="does not conserve"):
        from_tenpy(psi, model)
    with pytest.raises(hs.InputError, match="site 0: its states are"):
        from_tenpy(psi, Model([fermion()] * 4))


def test_a_ground_state_from_tenpy():
    tenpy = pytest.importorskip("tenpy")
    chain = tenpy.XXZChain({"L": 6, "Jxx": 1.0, "Jz": 1.0, "hz": 0.0})
    psi = tenpy.MPS.from_lat_product_state(chain.lat, [["up"], ["down"]])
    energy, _ = tenpy.TwoSiteDMRGEngine(psi, chain, {"trunc_params": {"chi_max": 8}}).run()
    state = from_tenpy(psi, xxz(6))
    close([state.energy(xxz(6)), state.variance(xxz(6))], [energy, 0])


def test_without_tenpy_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tenpy.linalg.np_conserved", None)
    with pytest.raises(ImportError, match="physics-tenpy"):
        neel(xxz(2)).to_tenpy()


@pytest.mark.parametrize("sites", [[CLOCK] * 3, [spin(1, None), fermion(None)] * 2])
def test_files_keep_everything(tmp_path, sites):
    state, path = random_state(sites, time=2.5, discarded=1e-9), tmp_path / "state"
    state.save(path)
    loaded = files.load(path)
    assert (loaded.sites, loaded.time, loaded.discarded) == (state.sites, 2.5, 1e-9)
    assert np.array_equal(loaded.to_dense(), state.to_dense())
    assert all(map(np.array_equal, loaded.schmidt, state.schmidt))
    files.write_entries(path, {**files.state_entries(state, "old_"), "step": 3})
    assert files.state_from_entries(files.read_entries(path), "old_").bonds == state.bonds
    np.savez(tmp_path / "more.npz", **files.state_entries(state), other=np.array([{}]))
    assert files.load(tmp_path / "more.npz").bonds == state.bonds


def test_the_kept_sample():
    state = files.load(SAMPLE)
    assert (state.charge, state.time, state.discarded) == ((4, 0), 1.5, 1e-10)
    close(state.entropy(), state.canonical().entropy())
    assert state.energy(hubbard(4)) == pytest.approx(4.514854015976097, abs=1e-12)


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("format", lambda x: "other", "no entry 'format'"),
        ("format_version", lambda x: 2, "format_version 2.*upgrade"),
        ("values", lambda x: x * math.nan, "values holds NaN"),
        ("values", lambda x: x[1:], "values has shape"),
        ("values", lambda x: np.array([None]), "never unpickled"),
        ("schmidt", lambda x: 2 * x, "norm 1"),
        ("sizes", lambda x: x * 10**8, "schmidt has shape"),
        ("sizes", lambda x: -x, "negative"),
        ("sector_counts", lambda x: x + 2**62, "sizes has shape"),
        ("charges", lambda x: 2 * x, "charges of block"),
        ("blocks", lambda x: x + 50, "does not exist"),
        ("sites", lambda x: x + 1, "out of range"),
        ("site_kinds", lambda x: "[{", "site_kinds: cannot be read"),
        ("time", lambda x: "soon", "must hold real numbers"),
    ],
)
def test_a_wrong_entry_is_named(tmp_path, key, change, cause):
    entries = files.read_entries(SAMPLE)
    np.savez(tmp_path / "bad.npz", **{**entries, key: change(entries[key])})
    with pytest.raises(hs.InputError, match=f"bad.npz: .*{cause}"):
        files.load(tmp_path / "bad.npz")


def test_damaged_files(tmp_path):
    path, whole, entries = tmp_path / "bad.npz", SAMPLE.read_bytes(), files.read_entries(SAMPLE)
    at = whole.index(entries["values"].tobytes())
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    for content, cause in ((b"", "empty"), (whole[:-100], "truncated"), (flipped, "CRC")):
        path.write_bytes(content)
        with pytest.raises(hs.InputError, match=cause):
            files.load(path)
    for key in entries:
        files.write_entries(path, {name: entries[name] for name in entries if name != key})
        with pytest.raises(hs.InputError, match=key):
            files.load(path)
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("discarded.npy", stream.getvalue())
    with pytest.raises(hs.InputError, match="header claims"):
        files.load(path)

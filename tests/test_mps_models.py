import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mps_reference import hamiltonian, hubbard_matrix, operators

import hybridsched as hs
from hybridsched.apps.mps.model import Model
from hybridsched.apps.mps.models import hubbard, xxz
from hybridsched.apps.mps.site_kinds import boson, electron, fermion, spin
from hybridsched.apps.mps.sites import Site

CHAINS = [
    [("spin1/2", spin())] * 5,
    [("spin1/2", spin(conserve="parity"))] * 5,
    [("spin1/2", spin(conserve=None)), ("spin1", spin(1, None))] * 2,
    [("fermion", fermion())] * 6,
    [("fermion", fermion("parity"))] * 5,
    [("fermion", fermion(None)), ("spin1/2", spin(conserve=None))] * 3,
    [("electron", electron())] * 3,
    [("electron", electron("Sz")), ("spin1/2", spin()), ("electron", electron("Sz"))],
    [("fermion", fermion()), ("boson2", boson(2)), ("electron", electron("N"))],
    [("fermion", fermion()), ("boson2", boson(2))] * 2,
]


def from_mpo(model):
    total = np.array([[[1.0, 0.0]]])
    for w in model.mpo():
        total = np.einsum("abv,vstx->asbtx", total, w.to_dense(), optimize=True)
        total = total.reshape(total.shape[0] * total.shape[1], -1, total.shape[-1])
    np.testing.assert_array_equal(total[..., 0], np.eye(len(total)))
    return total[..., 1]


def from_bonds(model):
    sizes, total = [site.dimension for site in model.sites], 0
    for i, h in enumerate(model.bond_hamiltonians()):
        before, after = np.eye(math.prod(sizes[:i])), np.eye(math.prod(sizes[i + 2 :]))
        total = total + np.kron(np.kron(before, h.reshape(sizes[i] * sizes[i + 1], -1)), after)
    return total


def channels(model):
    return max(w.shape[0] for w in model.mpo())


def random_terms(sites, rng, reach):
    """Matrices whose elements change the charge and the parity as one drawn element does."""

    def grades(site):
        rows = np.column_stack([site.charges, [name in site.odd for name in site.states]])
        return rows[:, None] - rows

    def matrix(site, grade):
        moduli = [n or 1000 for n in (*site.modulus, 2)]
        mask = ((grades(site) - grade) % moduli == 0).all(axis=-1)
        return mask * (rng.normal(size=mask.shape) + 1j * rng.normal(size=mask.shape))

    for i in rng.integers(len(sites), size=rng.integers(1, 12)):
        j = rng.integers(max(0, i - reach), min(len(sites), i + reach + 1))
        grade = grades(sites[i])[tuple(rng.integers(sites[i].dimension, size=2))]
        yield complex(*rng.normal(size=2)), matrix(sites[i], grade), i, matrix(sites[j], -grade), j
        yield rng.normal(), matrix(sites[j], 0), j


@pytest.mark.parametrize(
    ("kind", "site"),
    [
        ("spin3/2", spin(1.5)),
        ("fermion", fermion()),
        ("electron", electron()),
        ("boson3", boson(3)),
    ],
)
def test_ready_made_operators(kind, site):
    assert {*site.operators, "F"} == set(operators(kind))
    for name in site.operators:
        np.testing.assert_allclose(site.operator(name), operators(kind)[name], atol=1e-14)
    assert pickle.loads(pickle.dumps(site)) == site


def test_a_site_cannot_change():
    given_matrix = np.diag([1.0, 2.0, 3.0])
    site = Site(["a", "b", "c"], {"X": given_matrix}, [0, 4, 3], modulus=3)
    given_matrix[0, 0] = 9
    assert site.operator("X X").diagonal().tolist() == [1, 4, 9]
    assert site.charges.tolist() == [[0], [1], [0]]
    assert site.leg.sizes.tolist() == [2, 1]
    with pytest.raises(AttributeError):
        site.states = ()
    with pytest.raises(ValueError, match="read-only"):
        site.operator("X")[0, 0] = 0


@settings(max_examples=60)
@given(st.sampled_from(CHAINS), st.integers(0, 2**32), st.sampled_from([1, 9]), st.booleans())
def test_random_terms_match_the_reference(chain, seed, reach, hc):
    kinds, sites = zip(*chain)
    model, terms = Model(sites), list(random_terms(sites, np.random.default_rng(seed), reach))
    for term in terms:
        model.add(*term, hc=hc)
    expected = hamiltonian(kinds, terms).toarray()
    if hc:
        expected = expected + expected.conj().T
        model.check_hermitian()
    else:
        with pytest.raises(hs.InputError, match="not Hermitian"):
            model.check_hermitian()
    assert model.dtype == (complex if abs(expected.imag).max() > 1e-12 else float)
    np.testing.assert_allclose(from_mpo(model), expected, atol=1e-11)
    if reach == 1:
        np.testing.assert_allclose(from_bonds(model), expected, atol=1e-11)
    for w in model.mpo():
        assert w.dtype == model.dtype
        assert all(block.any() for block in w.blocks().values())
        assert w.legs[0].sizes[[0, -1]].tolist() == [1, 1]
        assert not w.legs[0].charges[[0, -1]].any()


def test_xxz_and_its_spelling_in_sx_and_sy():
    terms = [(0.7, op, i, op, i + 1) for op in ("Sx", "Sy") for i in range(3)]
    terms += [(-1.3, "Sz", i, "Sz", i + 1) for i in range(3)] + [(-0.2, "Sz", i) for i in range(4)]
    own, expected = Model([spin(1)] * 4), hamiltonian(["spin1"] * 4, terms).toarray()
    for term in terms:
        own.add(*term)
    for model in (own, xxz(4, -1.3, jxy=0.7, field=0.2, spin=1)):
        assert (model.dtype, channels(model)) == (float, 5)
        np.testing.assert_allclose(from_mpo(model), expected, atol=1e-13)
        np.testing.assert_allclose(from_bonds(model), expected, atol=1e-13)


def test_the_hubbard_ladder_in_the_occupation_basis():
    counts = np.array([operators("electron")[name].diagonal() for name in ("Nu", "Nd")]).T
    inside = [np.sum(x, axis=0).tolist() == [2, 1] for x in itertools.product(counts, repeat=4)]
    ours = from_mpo(hubbard(4, 3.0, mu=0.5, width=2))[np.ix_(inside, inside)]
    expected = hubbard_matrix(4, [(0, 1), (2, 3), (0, 2), (1, 3)], 3.0, 2, 1).toarray()
    np.testing.assert_allclose(np.linalg.eigvalsh(ours), np.linalg.eigvalsh(expected) - 1.5)


def test_one_site_terms_are_shared_and_the_others_stay_on_their_bond():
    model = Model([fermion()] * 4).add(1, "N", 0).add(2, "N", 1).add(5, "N", 1, "N", 2)
    diagonals = [h.reshape(4, 4).diagonal() for h in model.bond_hamiltonians()]
    np.testing.assert_allclose(diagonals, [[0, 1, 1, 2], [0, 0, 1, 6], [0] * 4], atol=1e-14)


def test_short_range_mpos_are_compact_and_share_tensors():
    for model, count in [(xxz(1000), 5), (hubbard(100), 6), (hubbard(100, width=2), 10)]:
        assert channels(model) == count
        assert len({id(w) for w in model.mpo()}) <= 6
    assert channels(xxz(9, jz=0)) == 4
    assert channels(Model([spin()] * 3)) == 2


@pytest.mark.parametrize("conserve", ["N", None])
def test_exponential_couplings_take_a_channel_each(conserve):
    def build(count):
        model, terms = Model([fermion(conserve)] * count), []
        for i, j in itertools.permutations(range(count), 2):
            terms.append((np.exp(-abs(i - j) / 3 + 0.4j * (i - j)), "Cd", i, "C", j))
            terms.append((0.9 ** abs(i - j) + 0.5 ** abs(i - j), "N", i, "N", j))
        for term in terms:
            model.add(*term)
        return model, terms

    assert channels(build(40)[0]) == 6
    model, terms = build(6)
    expected = hamiltonian(["fermion"] * 6, terms).toarray()
    np.testing.assert_allclose(from_mpo(model), expected, atol=1e-12)


def test_checks_look_at_the_sum():
    model = Model([fermion()] * 4).add(1j, "N", 0, "Id", 3).add(-1j, "N", 0)
    model.add(1j, "Id", 1).add(-1j, "C Cd", 2).add(-1j, "N", 2)
    model.add(1, "Cd", 0, "C", 1).add(-1, "C", 0, "Cd", 1)
    model.add(1, "C", 0, "C", 3).add(1, "C", 3, "C", 0)
    model.check_hermitian()
    expected = hamiltonian(["fermion"] * 4, [(1, "Cd", 0, "C", 1), (1, "Cd", 1, "C", 0)])
    assert model.dtype == float
    np.testing.assert_allclose(from_bonds(model), expected.toarray(), atol=1e-14)
    np.testing.assert_allclose(from_mpo(model), expected.toarray(), atol=1e-14)


@pytest.mark.parametrize(
    ("term", "method", "cause"),
    [
        ((0.5, "Sx", 2), "mpo", r"0.5 \* Sx\[2\] changes the conserved charge by -?2"),
        ((1e-9, "Sy", 1, "Sy", 2), "bond_hamiltonians", r"Sy\[1\] Sy\[2\] changes .* by -?4"),
        ((1, "Sz", 3, "Sz", 0), "bond_hamiltonians", r"Sz\[3\] Sz\[0\].*TEBD needs nearest"),
        ((1e-6, "Sp", 1, "Sm", 2), "check_hermitian", r"not Hermitian.*1e-06 \* Sp\[1\] Sm\[2\]"),
        ((1j, "Sz", 1), "check_hermitian", r"not Hermitian.*1j \* Sz\[1\]"),
        ((1j, "Id", 1), "check_hermitian", r"not Hermitian.*1j \* Id\[1\]"),
    ],
)
def test_a_bad_sum_names_a_term(term, method, cause):
    model = xxz(4)
    getattr(model, method)()
    with pytest.raises(hs.InputError, match=cause):
        getattr(model.add(*term), method)()


@pytest.mark.parametrize(
    ("term", "cause"),
    [
        ((math.nan, "N", 0), r"nan \* N\[0\]: the coefficient is NaN"),
        (("N", 1, 0), "must be a number"),
        ((1, [[math.inf, 0], [0, 0]], 0), r"matrix\[0\].*NaN or infinity"),
        ((1, np.eye(3), 0), r"shape \(3, 3\)"),
        ((1, "C", 1), "odd number of fermionic"),
        ((1, "C", 1, "N", 2), "odd number of fermionic"),
        ((1, np.ones((2, 2)), 1, np.ones((2, 2)), 2), "odd number of fermionic"),
        ((1, "N", 3), "from 0 to 2, not 3"),
        ((1, "N", -1), "from 0 to 2"),
        ((1, "N", 0, "N"), "not None"),
        ((1, "N Sz", 0), "no operator 'Sz'; the site has C, Cd, Id, N"),
    ],
)
def test_a_bad_term_is_refused_at_once(term, cause):
    with pytest.raises(hs.InputError, match=cause):
        Model([fermion()] * 3).add(*term)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: spin(0.7), "a spin is"),
        (lambda: spin(math.nan), "a spin is"),
        (lambda: boson(2, "Sz"), "can conserve 'N'"),
        (lambda: Site(["a", "a"], {}), "distinct"),
        (lambda: Site(["a", "b"], {}, [0]), "charges for 1"),
        (lambda: Site(["a"], {}, odd=["b"]), "odd state 'b'"),
        (lambda: Site(["a"], {"A B": [[1]]}), "one word"),
        (lambda: Model([spin(), electron()]), "one symmetry"),
        (lambda: Model(4), "list of sites"),
        (lambda: xxz(1), "from 2"),
        (lambda: xxz(4, jz=math.nan), "jz is NaN"),
        (lambda: hubbard(5, width=2), "rungs"),
    ],
)
def test_bad_sites_and_models(make, cause):
    with pytest.raises(hs.InputError, match=cause):
        make()


def test_fingerprints_follow_the_terms_and_not_their_order():
    one = Model([spin()] * 3).add(1, "Sz", 0).add(0.5, "Sp", 0, "Sm", 2)
    other = Model([spin()] * 3).add(0.25, "Sm", 2, "Sp", 0).add(1, np.diag([0.5, -0.5]), 0)
    assert one.fingerprint() != other.fingerprint()
    assert one.fingerprint() == other.add(0.25, "Sp", 0, "Sm", 2).fingerprint()
    assert (
        pickle.loads(pickle.dumps(one)).fingerprint()
        == one.fingerprint()
        == "36812b0abdb8f583afa6b5aa1183146a"
    )
    assert xxz(4).fingerprint() != xxz(4, conserve=None).fingerprint()

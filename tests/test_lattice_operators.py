"""Dirac operators against sparse matrices, their symmetries and the free field."""

import math

import lattice_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lattice_cases import FERMIONS, assert_close, case, check_operator, matrix_of, noise, times

import hybridsched as hs
from benchmarks.lattice_checks import hops_at, sample
from hybridsched.apps import lattice

each_fermion = pytest.mark.parametrize("name", FERMIONS)
WILSON = FERMIONS["wilson"]


@each_fermion
def test_it_is_the_sparse_matrix(name, device):
    gauge, fermion, matrix = case(name)
    with lattice.Dirac(gauge, fermion, device=device) as dirac:
        assert dirac.decomposition.device == device
        check_operator(dirac, matrix)


@pytest.mark.parametrize("antiperiodic", ["", "xZ", "xyzt"])
@pytest.mark.parametrize("name", ["clover", "staggered"])
def test_boundaries_also_where_a_hop_wraps_twice(name, antiperiodic, device):
    gauge, fermion, matrix = case(name, (2, 4, 2, 6), antiperiodic.lower())
    with lattice.Dirac(gauge, fermion, antiperiodic=antiperiodic, device=device) as dirac:
        check_operator(dirac, matrix)


@pytest.mark.parametrize("name", ["wilson", "staggered"])
def test_powers_of_the_hopping_term(name, device):
    gauge, fermion, matrix = case(name)
    seconds = []
    with lattice.Dirac(gauge, fermion, device=device) as dirac:
        expected = x = noise(dirac.field_shape)
        for power in range(4):
            assert_close(dirac.hop(x, power, report=seconds.append), expected)
            expected = times(matrix, expected) - fermion.diagonal * expected
        assert dirac.hop(x, precision="single").dtype == np.complex64
    assert len(seconds) == 4 and min(seconds) > 0


@each_fermion
def test_gauge_covariance(name, device):
    shape = (4, 2, 6, 4)
    gauge, g = lattice.random(shape, seed=1), lattice.random(shape, seed=2)[..., 0, :, :]
    ahead = np.stack([np.roll(g, -1, mu) for mu in range(4)], 4)
    other = g[..., None, :, :] @ gauge @ ahead.conj().swapaxes(-1, -2)

    def rotated(field):
        return np.einsum("xyztab,xyzt...b->xyzt...a", g, field)

    with (
        lattice.Dirac(gauge, FERMIONS[name], device=device) as one,
        lattice.Dirac(other, FERMIONS[name], device=device) as two,
    ):
        x = noise(one.field_shape)
        assert_close(two.apply(rotated(x)), rotated(one.apply(x)))
        np.testing.assert_allclose(two.pion().correlator, one.pion().correlator, 1e-9)


@pytest.mark.parametrize("name", ["wilson", "clover"])
def test_gamma5_hermiticity(name, device):
    with lattice.Dirac(*case(name)[:2], device=device) as dirac:
        x, y, gamma5 = noise(dirac.field_shape, 1), noise(dirac.field_shape, 2), lattice.GAMMA[4]
        adjoint = gamma5 @ dirac.apply(gamma5 @ y)
        assert np.vdot(y, dirac.apply(x)) == pytest.approx(np.vdot(adjoint, x), 1e-12)
        assert abs(np.vdot(y, dirac.apply(x)) - np.vdot(dirac.apply(y), x)) > 1


def test_the_staggered_hopping_term_is_antihermitian(device):
    with lattice.Dirac(*case("staggered")[:2], device=device) as dirac:
        x, y = noise(dirac.field_shape, 1), noise(dirac.field_shape, 2)
        assert np.vdot(y, dirac.hop(x)) == pytest.approx(-np.vdot(dirac.hop(y), x), 1e-12)


def test_the_clover_term_completes_the_square_of_the_dirac_operator(device):
    """For constant potentials A, the Wilson and clover terms together are -(γ·A)² / 2."""
    h = noise((4, 3, 3)) * 1e-4
    potentials = h - h.conj().swapaxes(1, 2)
    links = sum(np.linalg.matrix_power(potentials, n) / math.factorial(n) for n in range(6))
    slash = sum(np.kron(gamma, each) for gamma, each in zip(reference.GAMMAS, potentials))
    spinor, gauge = noise((12,)), np.broadcast_to(links, (2, 2, 2, 2, 4, 3, 3))
    with lattice.Dirac(gauge, lattice.Wilson(0, 1), antiperiodic="", device=device) as dirac:
        found = dirac.apply(np.broadcast_to(spinor.reshape(4, 3), dirac.field_shape))[0, 0, 0, 0]
    assert_close(found.ravel() - slash @ spinor, -slash @ slash @ spinor / 2, 1e-2)


@pytest.mark.parametrize("antiperiodic", ["t", "", "xy"])
def test_the_free_propagators_are_the_analytic_ones(antiperiodic, device):
    shape, options = (4, 6, 2, 8), {"antiperiodic": antiperiodic, "device": device}
    gauge = lattice.unit(shape)
    with lattice.Dirac(gauge, lattice.Wilson(0.3), **options) as dirac:
        source, expected = np.zeros((2, *dirac.field_shape), complex)
        source[0, 0, 0, 0, 2, 1] = 1
        propagator = reference.free_wilson(shape, 0.3, antiperiodic)
        expected[..., 1] = propagator[..., 2]
        assert_close(dirac.solve(source, tolerance=1e-13).x, expected, 1e-11)
        squares = 3 * (abs(propagator) ** 2).sum((0, 1, 2, 4, 5))
        np.testing.assert_allclose(dirac.pion().correlator, squares, 1e-9)
        np.testing.assert_allclose(dirac.pion((1, 3, 0, 5)).correlator, np.roll(squares, 5), 1e-9)
    with lattice.Dirac(gauge, lattice.Staggered(0.3), **options) as dirac:
        source, expected = np.zeros((2, *dirac.field_shape), complex)
        source[0, 0, 0, 0, 1] = 1
        expected[..., 1] = reference.free_asqtad(shape, 0.3, antiperiodic)
        assert_close(dirac.solve(source, tolerance=1e-13).x, expected, 1e-11)
        squares = 3 * (abs(expected) ** 2).sum((0, 1, 2, 4))
        moved = dirac.pion((3, 0, 1, 1)).correlator
        np.testing.assert_allclose(moved, np.roll(squares, 1), 1e-9, 1e-20)  # a slice is zero


@st.composite
def cuts(draw):
    shape = tuple(draw(st.sampled_from([2, 4, 6, 8])) for _ in range(4))
    grid = [draw(st.sampled_from([i for i in range(1, n + 1) if n % i == 0])) for n in shape]
    return shape, grid, draw(st.sampled_from([n for n in range(1, 9) if math.prod(grid) % n == 0]))


@settings(max_examples=30)
@given(cut=cuts(), name=st.sampled_from([*FERMIONS]))
def test_any_cut_gives_the_whole_operator(cut, name, device):
    (shape, grid, members), fermion = cut, FERMIONS[name]
    gauge, options = lattice.random(shape, seed=3), {"antiperiodic": "yt", "device": device}
    with (
        lattice.Dirac(gauge, fermion, **options) as whole,
        lattice.Dirac(gauge, fermion, grid=grid, members=members, **options) as parts,
    ):
        x = noise(whole.field_shape)
        assert len(parts.devices) == members
        for dagger in (False, True):
            assert_close(parts.apply(x, dagger=dagger), whole.apply(x, dagger=dagger))


@pytest.mark.parametrize("name", ["clover", "staggered"])
def test_a_lattice_with_an_interior_and_several_threads(name, device):
    gauge, fermion = lattice.weak((16, 8, 8, 16), seed=4), FERMIONS[name]
    fermion = lattice.Staggered(0.2) if name == "staggered" else fermion
    with (
        lattice.Dirac(gauge, fermion, device=device) as whole,
        lattice.Dirac(gauge, fermion, grid="2x1x2x2", members=2, device=device) as parts,
    ):
        x, sites = noise(whole.field_shape), sample(whole.shape)
        assert_close(parts.hop(x)[tuple(sites)], hops_at(sites, gauge, fermion, x))
        assert_close(whole.apply(parts.solve(x, tolerance=1e-8).x), x, 1.001e-8)


@pytest.mark.parametrize("name", ["wilson", "staggered"])
def test_links_outside_su3_are_used_as_they_are(name, device):
    shape, fermion = (2, 2, 4, 4), FERMIONS[name]
    exact = lattice.random(shape, seed=5)
    for gauge in (exact.astype(np.complex64), exact * np.exp(0.3j), exact + 0.1):
        with lattice.Dirac(gauge, fermion, device=device) as dirac:
            check_operator(dirac, matrix_of(gauge.astype(complex), fermion))


def test_the_gauge_field_may_change_afterwards():
    gauge, fermion, matrix = case("wilson")
    with lattice.Dirac(gauge := gauge.copy(), fermion) as dirac:
        gauge[...] = 0
        check_operator(dirac, matrix)


@pytest.mark.parametrize("make", [lattice.random, lattice.weak])
def test_made_fields_are_special_unitary_and_repeat(make):
    gauge = make("4x2x4x6", seed=1)
    assert gauge.shape == (4, 2, 4, 6, 4, 3, 3)
    assert abs(gauge @ gauge.conj().swapaxes(-1, -2) - np.eye(3)).max() < 1e-14
    assert abs(np.linalg.det(gauge) - 1).max() < 1e-14
    assert (gauge == make((4, 2, 4, 6), seed=1)).all() and (gauge != make("4x2x4x6", seed=2)).all()
    assert lattice.plaquette(gauge) == pytest.approx(reference.plaquette(gauge), abs=1e-14)


def test_random_links_have_the_haar_measure_and_weak_ones_their_strength():
    traces = np.trace(lattice.random("8x8x8x8", seed=1), axis1=-2, axis2=-1)
    moments = [traces.mean(), (abs(traces) ** 2).mean(), (traces**3).mean()]
    np.testing.assert_allclose(moments, [0, 1, 1], atol=0.06)
    spread = (lattice.weak("4x4x4x4", strength=0.01, seed=1) - np.eye(3))[..., 0, 1]
    assert np.sqrt((abs(spread) ** 2).mean()) == pytest.approx(0.01, rel=0.1)
    assert lattice.plaquette(lattice.unit("2x3x1x2")) == 1


def dirac_of(shape="4x4x4x4", fermion=WILSON, **options):
    return lambda: lattice.Dirac(lattice.unit(shape), fermion, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (dirac_of("4x4x3x4"), "4x4x3x4 has an odd extent in z"),
        (
            dirac_of(grid="1x1x1x3"),
            "1x1x1x3 does not divide the lattice 4x4x4x4: 4 sites in t",
        ),
        (dirac_of(grid=(8, 1, 1, 1)), "does not divide"),
        (dirac_of(grid=(2, 2)), "the grid must be four integers"),
        (dirac_of(grid=(1, 1, 0, 1)), "the grid must be four integers from 1"),
        (dirac_of(grid="2x2x1x1", members=3), "cannot be divided evenly among 3 members"),
        (dirac_of(fermion="wilson"), "must be a Wilson or a Staggered"),
        (dirac_of(antiperiodic=True), "antiperiodic must name axes"),
        (dirac_of(checkpoint_s=-1), "checkpoint_s must be a number"),
        (dirac_of(device="tpu"), "device must be"),
        (dirac_of(memory_limit="100kB"), "raise memory_limit"),
        (lambda: lattice.Dirac(np.ones((4, 2, 2, 2, 2, 3, 3)), WILSON), r"\(x, y, z, t, 4, 3, 3\)"),
        (lambda: lattice.Dirac(lattice.unit("2x2x2x2") * np.nan, WILSON), "has .*nan.* at"),
        (lambda: lattice.Dirac("file.nersc", WILSON), "must be an array of numbers"),
        (lambda: lattice.Wilson(-4), "no diagonal"),
        (lambda: lattice.Wilson(math.nan), "mass must be a number"),
        (lambda: lattice.Staggered(0), "a staggered mass must be a number from 1e-08"),
        (lambda: lattice.unit((4, 4, 4)), "must be four integers"),
        (lambda: lattice.unit([10**4] * 4), "needs .* bytes, but"),
        (lambda: lattice.random("2x2x2x2", seed=-1), "seed must be an integer"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(hs.InputError, match=message):
        call()

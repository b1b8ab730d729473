"""Small operators with their reference matrices, for the lattice tests."""

import functools

import lattice_reference as reference
import numpy as np

from hybridsched.apps import lattice

FERMIONS = {
    "wilson": lattice.Wilson(0.1),
    "clover": lattice.Wilson(-0.1, clover=1.3),
    "staggered": lattice.Staggered(0.2, u0=0.9),
}


def matrix_of(gauge, fermion, antiperiodic="t"):
    if isinstance(fermion, lattice.Staggered):
        return reference.asqtad(gauge, fermion.mass, fermion.u0, antiperiodic)
    return reference.wilson(gauge, fermion.mass, fermion.clover, antiperiodic)


@functools.cache
def case(name, shape=(4, 4, 4, 4), antiperiodic="t"):
    """A random gauge field, a fermion and their matrix."""
    gauge = lattice.random(shape, seed=7)
    return gauge, FERMIONS[name], matrix_of(gauge, FERMIONS[name], antiperiodic)


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, 2)).view(complex)[..., 0]


def times(matrix, field):
    return (matrix @ field.ravel()).reshape(field.shape)


def assert_close(found, expected, tolerance=1e-13):
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def check_operator(dirac, matrix):
    """Every kernel of hops: each precision, the adjoint, and each place of the diagonal."""
    x = noise(dirac.field_shape)
    assert_close(dirac.apply(x), times(matrix, x))
    assert_close(dirac.apply(x, dagger=True), times(matrix.conj().T, x))
    assert_close(dirac.hop(x, precision="single"), dirac.hop(x), 1e-6)
    assert_close(dirac.hop(x, precision="half"), dirac.hop(x), 2e-4)
    single, half = (dirac.solve(x, precision=each) for each in ("single", "half"))
    for solution in (single, half):
        assert_close(times(matrix, solution.x), x, 1.001e-10)
    assert half.iterations <= 1.3 * single.iterations + 2

"""The (T) energy as its formula has it, with the six-index tensors written out."""

import itertools

import numpy as np


def permuted(x):
    """The sum over the joint permutations of (i,a), (j,b) and (k,c)."""
    orders = itertools.permutations(range(3))
    return sum(x.transpose(*order, *(3 + axis for axis in order)) for order in orders)


def plain_energy(t1, t2, ovvv, ovoo, ovov, mo_energy, fock_ov=None):
    """Also gives the sum of the terms' magnitudes, by which rounding is judged."""
    particles = np.einsum("iabf,kjcf->ijkabc", ovvv, t2, optimize=True)
    w = permuted(particles - np.einsum("iajm,mkbc->ijkabc", ovoo, t2, optimize=True))
    z = w + permuted(np.einsum("iajb,kc->ijkabc", ovov, t1)) / 2
    if fock_ov is not None:
        z += permuted(np.einsum("ijab,kc->ijkabc", t2, fock_ov)) / 2
    weights = {"abc": 4, "bca": 1, "cab": 1, "acb": -2, "bac": -2, "cba": -2}
    r = sum(weight * np.einsum(f"ijk{x}->ijkabc", w) for x, weight in weights.items())
    gaps = mo_energy[: len(t1), None] - mo_energy[len(t1) :]
    i, j, k, a, b, c = np.indices(w.shape, sparse=True)
    denominators = 3 * (gaps[i, a] + gaps[j, b] + gaps[k, c])
    return (r * z / denominators).sum(), np.abs(w * z / denominators).sum()


def random_case(o, v, seed=0, with_fock=False):
    """None of the symmetries of true amplitudes and integrals."""
    rng = np.random.default_rng([o, v, seed])
    shapes = {"t1": (o, v), "t2": (o, o, v, v), "ovvv": (o, v, v, v)}
    shapes |= {"ovoo": (o, v, o, o), "ovov": (o, v, o, v)}
    if with_fock:
        shapes["fock_ov"] = o, v
    case = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    return case | {"mo_energy": np.r_[rng.uniform(-2, -0.3, o), rng.uniform(0.2, 3, v)]}


def assert_right(found, case):
    expected, scale = plain_energy(**{name: np.asarray(x, float) for name, x in case.items()})
    assert isinstance(found, float)
    assert abs(found - expected) <= 1e-13 * scale, (found, expected)

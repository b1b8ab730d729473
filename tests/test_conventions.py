"""`einsum`, `tensordot` and `ncon`, against NumPy's."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from references import assert_close, random
from strategies import FLOATS, small_cases, strided

import hybridsched as hs


@settings(max_examples=40)
@given(small_cases(), st.sampled_from([False, True, "greedy", ("optimal", 100)]))
def test_einsum(device, case, optimize):
    found = hs.einsum(case.equation, *case.operands, optimize=optimize, device=device)
    case.check(found.astype(found.dtype.newbyteorder("=")))  # a view keeps its byte order


@pytest.mark.parametrize("casting", ["no", "safe", "same_kind", "unsafe"])
def test_einsum_casts_as_numpy_does(casting):
    kinds = ["int16", "float32", "float64"]
    for own, dtype, written in itertools.product(kinds, [None, *kinds], [None, *kinds]):
        operands, outcomes = [(9 * random(3, 4)).astype(own), np.arange(4, dtype=own)], []
        for einsum in (np.einsum, hs.einsum):
            out = written and np.zeros(3, written)
            try:
                outcomes.append(einsum("ab,b", *operands, dtype=dtype, out=out, casting=casting))
            except TypeError as error:
                outcomes.append(error)
            assert out is None or outcomes[-1] is out or isinstance(outcomes[-1], TypeError)
        expected, found = outcomes
        if isinstance(expected, TypeError):
            assert isinstance(found, hs.InputError)
        else:
            assert found.dtype == expected.dtype
            np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_einsum_gives_the_order_asked_for_and_views_where_numpy_does():
    a = np.asfortranarray(random(4, 4))
    for order, flag in (("F", "F"), ("C", "C"), ("A", "F")):
        assert hs.einsum("ab,bc", a, a, order=order).flags[flag]
    hs.einsum("ii->i", a)[:] = 7
    assert np.trace(a) == 28 and np.shares_memory(hs.einsum(a, [1, 0]), a)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([*FLOATS, "int32"]))
def test_tensordot(device, seed, dtype):
    rng = np.random.default_rng(seed)
    shapes = [list(rng.choice([1, 2, 3, 12], rng.integers(5))) for _ in range(2)]
    count = rng.integers(min(map(len, shapes)) + 1)
    axes = [rng.permutation(len(shape))[:count] for shape in shapes]
    if rng.random() < 0.3:
        axes = [range(-count, 0), range(count)]
    for left, right in zip(*axes):
        shapes[1][right] = shapes[0][left]
    assume(np.prod(shapes[0]) * np.prod(shapes[1]) < 10**7)
    a, b = (strided(rng, shape, dtype) for shape in shapes)
    expected, given = np.tensordot(a, b, axes), count if isinstance(axes[0], range) else axes
    for _ in range(20):  # NumPy may run the first ones
        found = hs.tensordot(a, b, given, device=device)
        assert (type(found), found.dtype) == (np.ndarray, expected.dtype)
        assert found.shape == expected.shape and abs(found - expected).max() < 1e-3


def test_python_objects_are_multiplied_exactly():
    thirds = np.array([Fraction(1, 3), Fraction(2, 3)])
    assert hs.einsum("a,a", thirds, thirds) == hs.tensordot(thirds, thirds, 1) == Fraction(5, 9)


def test_tensordot_takes_our_own_tensors():
    a, leg = random(3, 3), hs.Leg([0, 1], [2, 3])
    assert_close(hs.tensordot(hs.put(a), a, (0, -1)), a.T @ a.T)
    assert_close(hs.tensordot(hs.lazy(a), a.tolist(), 1).compute(), a @ a)
    t = hs.BlockTensor.random([leg, leg.dual()], seed=0)
    assert_close(hs.tensordot(t, t, 1).to_dense(), t.to_dense() @ t.to_dense())


def test_ncon(device):
    a, b, c, d = random(2, 3, 4), random(4, 5, 6, 6), random(3, 5, 7), random(8)
    labels = [[-2, 2, 1], [1, 3, 4, 4], [2, 3, -1], [-3]]
    expected = np.einsum("abc,cdee,bdf,g->fag", a, b, c, d)
    for order in (None, [3, 1, 4, 2], range(1, 5)):
        assert_close(hs.ncon([a, b, c, d], labels, order, device=device), expected)
    assert_close(hs.ncon((a, b, c, d), labels, forder=[-3, -1, -2]), expected.transpose(2, 0, 1))
    assert_close(hs.ncon(b, [-2, -1, 1, 1]), np.einsum("abcc->ba", b))
    assert_close(hs.ncon([d, d, d], [[1]] * 3, check_indices=False), (d**3).sum())


def test_ncon_follows_the_order():
    """Only if the first two meet first does nothing overflow."""
    tensors, labels = (
        [np.array([1e-300]), np.array([[1e300]]), np.array([1e300])],
        [[1], [1, 2], [2]],
    )
    assert hs.ncon(tensors, labels, [1, 2]) == pytest.approx(1e300)
    assert hs.ncon(tensors, labels, [2, 1]) == np.inf


A = np.ones((2, 3))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (hs.tensordot, (A, A, 1), "do not match"),
        (hs.tensordot, (A, np.ones((1, 3)), (0, 0)), "do not match"),
        (hs.tensordot, (A, A, 3), "cannot be summed over axes=3"),
        (hs.tensordot, (A, A, ([0, -2], [0, 1])), "not distinct axes"),
        (hs.tensordot, (A, A, ([2], [0])), "not distinct axes"),
        (hs.tensordot, (A, A, "ab"), "a number or two lists"),
        (hs.ncon, ([A, A], [[1, 2]]), "2 tensors but 1 lists"),
        (hs.ncon, ([A, A], [[1, 2], [1, -1]]), "label 2 occurs 1 times"),
        (hs.ncon, ([A, A[:1]], [[1, 2], [1, 2]]), "sizes 2 and 1"),
        (hs.ncon, ([A, A], [[1, 2], [1, 2]], [1]), r"order must list each of \[1, 2\]"),
        (hs.ncon, ([A], [["a", "b"]]), "lists of integers"),
    ],
)
def test_bad_input_names_its_cause(function, arguments, message):
    with pytest.raises(hs.InputError, match=message):
        function(*arguments)

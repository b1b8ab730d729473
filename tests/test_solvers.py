"""Factorisations and solves of one matrix: directly, as one task and in tiles."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from solver_checks import (
    DTYPES,
    THRESHOLD,
    cholesky_residual,
    general,
    host,
    lu_residual,
    poisoned,
    positive,
    solve_residual,
    triangle,
    turned,
)

import hybridsched as hs
from hybridsched import linalg

pytestmark = pytest.mark.usefixtures("one_thread")

WAYS = {"plain": {}, "task": {"memory_limit": "1GiB"}, "tiles": {"tile": 4}}


def padded(a):
    larger = np.full(np.add(a.shape, 3), np.nan, a.dtype)
    view = larger[(slice(1, -2),) * a.ndim]
    view[...] = a
    return view


LAYOUTS = [
    lambda a: a,
    np.asfortranarray,
    padded,
    lambda a: np.flip(np.flip(a).copy()),
    lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    lambda a: a.astype(a.dtype.newbyteorder()),
]


@st.composite
def cases(draw):
    """A size, a dtype, the shape of b, a generator, keywords, and what makes each operand."""
    n = draw(st.sampled_from([1, 2, 7, 33, 64, 70, 131]))
    columns = draw(st.sampled_from([(), (1,), (5,), (40,)]))
    tile = max(n // draw(st.integers(1, 4)), 1)
    keywords = draw(st.sampled_from([{}, WAYS["task"], {"tile": tile}]))
    kinds = st.sampled_from(["numpy", "numpy", "put", "lazy", "there"])
    forms = draw(st.lists(st.tuples(st.sampled_from(LAYOUTS), kinds), min_size=3, max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return n, draw(st.sampled_from(DTYPES)), (n, *columns), rng, keywords, forms


def given_as(device, forms, *arrays):
    def make(array, layout, kind):
        if kind == "there" and device == "gpu":
            import cupy

            there = cupy.asarray(array)
            if layout is padded and array.ndim == 2:
                return cupy.pad(there, 1)[1:-1, 1:-1]
            return cupy.asfortranarray(there) if layout is np.asfortranarray else there
        array = array if array.dtype.kind == "i" else layout(array)
        array.flags.writeable = False
        return {"put": hs.put, "lazy": hs.lazy}.get(kind, lambda x: x)(array)

    return [make(array, *form) for array, form in zip(arrays, forms)]


@settings(max_examples=40)
@given(cases(), st.booleans())
def test_cholesky_and_its_solves(device, case, lower):
    n, dtype, shape, rng, keywords, forms = case
    a, b, keywords = positive(rng, dtype, n), general(rng, dtype, *shape), {**keywords}
    keywords["device"] = device
    half, right = given_as(device, forms, poisoned(a, lower), b)
    factor = host(linalg.cholesky(half, lower, **keywords))
    assert factor.dtype == dtype
    assert cholesky_residual(a, factor, lower) < THRESHOLD
    (factor,) = given_as(device, forms[2:], poisoned(factor, lower))
    for x in (
        linalg.cho_solve((factor, lower), right, **keywords),
        linalg.solve(half, right, lower=lower, assume_a="pos", **keywords),
    ):
        assert solve_residual(a, host(x), b) < THRESHOLD
    np.testing.assert_array_equal(host(half), poisoned(a, lower))
    np.testing.assert_array_equal(host(right), b)


@settings(max_examples=40)
@given(cases(), st.integers(0, 2))
def test_lu_and_its_solves(device, case, trans):
    n, dtype, shape, rng, keywords, forms = case
    a, b, keywords = general(rng, dtype, n, n), general(rng, dtype, *shape), {**keywords}
    keywords["device"] = device
    matrix, right = given_as(device, forms, a, b)
    lu, pivots = map(host, linalg.lu_factor(matrix, **keywords))
    assert (lu.dtype, pivots.dtype) == (dtype, np.int32)
    assert lu_residual(a, lu, pivots) < THRESHOLD
    assert solve_residual(a, scipy.linalg.lu_solve((lu, pivots), b), b) < THRESHOLD
    factors = given_as(device, forms[::-1], *scipy.linalg.lu_factor(a))
    x = linalg.lu_solve(factors, right, trans, **keywords)
    assert solve_residual(turned(a, trans), host(x), b) < THRESHOLD
    x = linalg.solve(matrix, right, transposed=trans == 1, **keywords)
    assert solve_residual(turned(a, trans % 2), host(x), b) < THRESHOLD
    np.testing.assert_array_equal(host(matrix), a)


@settings(max_examples=60)
@given(cases(), st.booleans(), st.sampled_from([0, 1, 2, "N", "T", "C"]), st.booleans())
def test_triangular_solves(device, case, lower, trans, unit):
    n, dtype, shape, rng, keywords, forms = case
    t, b = triangle(general(rng, dtype, n, n), lower) / n, general(rng, dtype, *shape)
    np.fill_diagonal(t, 1 if unit else 1 + t.diagonal() / 4)
    stored = poisoned(t, lower)
    np.fill_diagonal(stored, np.nan if unit else t.diagonal())
    operands = given_as(device, forms, stored, b)
    x = linalg.solve_triangular(*operands, trans, lower, unit, device=device, **keywords)
    trans = "NTC".index(trans) if isinstance(trans, str) else trans
    assert solve_residual(turned(t, trans), host(x), b) < THRESHOLD


@pytest.mark.parametrize("dtype", DTYPES)
def test_matrices_large_enough_for_blocks_and_threads(device, dtype):
    rng, n = np.random.default_rng(0), 730
    for side in (255, 256, 257):  # around the rows of one block of a GPU
        a = general(rng, dtype, side, side)
        assert lu_residual(a, *linalg.lu_factor(a, device=device)) < THRESHOLD
    a, spd, b = general(rng, dtype, n, n), positive(rng, dtype, n), general(rng, dtype, n, 3)
    for operand in (a, hs.put(a)):
        assert lu_residual(a, *map(host, linalg.lu_factor(operand, device=device))) < THRESHOLD
    for lower in (True, False):
        factor = linalg.cholesky(np.asfortranarray(poisoned(spd, lower)), lower, device=device)
        assert cholesky_residual(spd, factor, lower) < THRESHOLD
    assert solve_residual(a, linalg.solve(a, b, device=device), b) < THRESHOLD


@pytest.mark.parametrize("dtype", DTYPES)
def test_ties_and_scales_give_lapacks_pivots(device, dtype):
    """Rows of ±1 whose elimination is exact, scaled to where a square would overflow or vanish."""
    rng = np.random.default_rng(3)
    a = (scipy.linalg.hadamard(128) * rng.choice([1, -1], (128, 1))).astype(dtype)
    a = np.kron(np.eye(3, dtype=dtype), a)[np.roll(np.arange(384), 128)]
    expected = scipy.linalg.lu_factor(a)
    for scale in (2.0 ** (share * np.finfo(dtype).maxexp // 4) for share in (0, 3, -3)):
        lu, pivots = linalg.lu_factor(a * scale, device=device, memory_limit="1GiB")
        assert pivots.tolist() == expected[1].tolist()
        np.testing.assert_array_equal(np.tril(lu, -1) + np.triu(lu) / scale, expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "n"), [*[(x, 4301) for x in DTYPES], ("float32", 12_500), ("float64", 12_300)]
)
def test_lu_of_more_rows_than_a_cluster_has_threads(dtype, n):
    """The last is too tall for our kernel, and goes to cuSOLVER."""
    a, b = general(np.random.default_rng(n), dtype, n, n), np.ones(n, dtype)
    lu, pivots = linalg.lu_factor(a, device="gpu")
    x = scipy.linalg.lu_solve((lu, pivots), b, check_finite=False)
    assert solve_residual(a, x, b) < THRESHOLD * n**0.5
    assert np.abs(np.tril(lu[::7], -1)).max() < 1.4143


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fault", [0.0, np.nan])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_bad_pivot_is_named(device, way, fault, dtype):
    a, b, keywords = np.eye(11, dtype=dtype), np.ones(11, dtype), {**WAYS[way], "device": device}
    a[6, 6] = fault
    calls = {
        "positive definite": [
            lambda **x: linalg.cholesky(a, **x),
            lambda **x: linalg.solve(a, b, assume_a="pos", **x),
        ],
        "singular": [
            lambda **x: linalg.lu_factor(a, **x),
            lambda **x: linalg.solve(a, b, **x),
            lambda **x: linalg.solve_triangular(a, b, **x),
            lambda **x: linalg.cho_solve((a, True), b, **x),
            lambda **x: linalg.lu_solve((a, np.arange(11)), b, **x),
        ],
    }
    for fault_name, some in calls.items():
        for call in some:
            with pytest.raises(np.linalg.LinAlgError, match=f"{fault_name}: pivot 7 ") as caught:
                call(**keywords)
            error = pickle.loads(pickle.dumps(caught.value))
            assert isinstance(error, hs.InputError) and (error.pivot, error.entry) == (7, ())
            assert call(**keywords, return_info=True)[-1] == 7


@pytest.mark.parametrize("way", WAYS)
def test_an_indefinite_matrix_fails_where_lapack_says(device, way):
    a = positive(np.random.default_rng(1), "float64", 14)
    a[9, 9] = 1e-3
    expected = scipy.linalg.lapack.dpotrf(a, lower=True)[1]
    factor, status = linalg.cholesky(a, device=device, return_info=True, **WAYS[way])
    assert status == expected == 10 and np.isnan(factor[9, 9])
    factor, status = linalg.cholesky(a[:9, :9], device=device, return_info=True, **WAYS[way])
    assert status == 0 and cholesky_residual(a[:9, :9], factor, True) < THRESHOLD


def test_results_are_of_the_operands_kind(device):
    a = positive(np.random.default_rng(2), "float64", 9)
    for keywords in WAYS.values():
        lu, pivots = linalg.lu_factor(hs.put(a), device=device, **keywords)
        assert type(lu) is type(pivots) is hs.Resident
        x = linalg.lu_solve((lu, pivots), a, device=device, **keywords)
        np.testing.assert_allclose(hs.contract("ij,jk->ik", x, a), a, atol=1e-12)
        assert type(linalg.solve(a, hs.lazy(a), device=device, **keywords)) is hs.Lazy
        assert type(linalg.solve(a, a, device=device, **keywords)) is np.ndarray


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("i1", "i1", "f8"),
        ("?", "f4", "f8"),
        ("f2", "f2", "f4"),
        ("f4", "c8", "c8"),
        ("f8", "c8", "c16"),
    ],
)
def test_dtypes_are_promoted(device, way, left, right, expected):
    a, b = np.tril(np.ones((6, 6))).astype(left), np.arange(6).astype(right)
    for solve in (linalg.solve, lambda *x, **y: linalg.solve(*x, assume_a="lower triangular", **y)):
        x = solve(a, b, device=device, **WAYS[way])
        assert x.dtype == expected and x.tolist() == [0, 1, 1, 1, 1, 1]


def test_lists_of_numbers_and_empty_arrays():
    assert linalg.cholesky([[4, 0], [2, 10]]).tolist() == [[2, 0], [1, 3]]
    assert linalg.solve([[2, 0], [0, 4]], [2, 2]).tolist() == [1, 0.5]
    assert [x.shape for x in linalg.lu_factor(np.empty((0, 0)))] == [(0, 0), (0,)]
    assert linalg.solve(np.eye(3), np.empty((3, 0))).shape == (3, 0)
    assert linalg.cholesky(hs.lazy(np.empty((0, 0)))).compute().shape == (0, 0)


EYE = np.eye(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.cholesky(np.ones((3, 4))), r"square matrix, but has shape \(3, 4\)"),
        (lambda: linalg.lu_factor(2.0), "square matrix"),
        (lambda: linalg.solve(EYE, np.ones(4)), "b needs 3 rows"),
        (lambda: linalg.solve(EYE, 1.0), "b needs 3 rows"),
        (lambda: linalg.solve(EYE, np.array(["a"] * 3)), "b has dtype"),
        (lambda: linalg.solve(EYE, EYE, assume_a="banded"), "assume_a must be one of"),
        (lambda: linalg.cholesky(EYE.astype(np.longdouble)), "at most in double"),
        (lambda: linalg.cho_solve(EYE, EYE), r"the pair \(factor, lower\)"),
        (lambda: linalg.lu_solve((EYE, [0, 1]), EYE), "piv must be 3 integers"),
        (lambda: linalg.lu_solve((EYE, [1, 2, 3]), EYE), r"piv\[2\] is 3"),
        (lambda: linalg.lu_solve((EYE, [0, -1, 2]), EYE, memory_limit="1MiB"), r"piv\[1\] is -1"),
        (lambda: linalg.lu_solve((EYE, [0, 9, 2]), EYE, tile=2), r"piv\[1\] is 9"),
        (lambda: linalg.solve_triangular(EYE, EYE, trans=3), "trans must be"),
        (lambda: linalg.cholesky(EYE, tile=0), "tile must be a whole number"),
        (lambda: linalg.cholesky(np.eye(200), tile=1), "tile must be at least 4"),
        (lambda: linalg.cholesky(EYE[None], tile=2), "not for a batch"),
        (lambda: linalg.cholesky(EYE, upper=True), "cholesky has no keyword 'upper'"),
        (lambda: linalg.cholesky(hs.lazy(EYE), report=print), "no report yet"),
        (lambda: linalg.cholesky(np.broadcast_to(1.0, (10**7, 10**7))), "needs .* bytes"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(hs.InputError, match=message):
        call()


def test_a_small_solve_starts_no_calibration_and_no_dask(tmp_path):
    code = (
        "import sys; from hybridsched import linalg; linalg.solve([[2.]], [1]); print(*sys.modules)"
    )
    environment = {"HYBRIDSCHED_CACHE": str(tmp_path)}
    modules = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    assert not {b"cupy", b"distributed", b"numba"} & set(modules.split())
    assert not [*tmp_path.iterdir()]

"""Factorisations and solves of stacks and lists, against SciPy and by their residuals."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import hybridsched as hs
from hybridsched import SingularError, linalg
from hybridsched.backends.cpu import small_solves
from hybridsched.errors import InputError, MemoryLimitError

DTYPES = ["float32", "float64", "complex64", "complex128"]
KINDS = ["cholesky", "lu_factor", "solve", "positive", "cho_solve", "lu_solve", "triangular"]
THRESHOLD = 30
EXAMPLES = settings().max_examples


@pytest.fixture(params=["scipy", "loops", pytest.param("gpu", marks=pytest.mark.gpu)])
def way(request, monkeypatch):
    """The device, with the cores held to one of their two ways."""
    dtype = request.node.callspec.params.get("dtype")
    if request.param == "loops" and dtype in ("float32", "complex128") and EXAMPLES <= 100:
        pytest.skip("compiling the same loops for two more dtypes takes several seconds")
    savings = SimpleNamespace(repay=lambda _: request.param == "loops", miss=lambda _: None)
    monkeypatch.setattr(small_solves, "_savings", lambda _: savings)
    return "gpu" if request.param == "gpu" else "cpu"


def host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def random(rng, shape, dtype="float64"):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def adjoint(a):
    return a.swapaxes(-1, -2).conj()


def positive(rng, shape, dtype="float64"):
    root = random(rng, shape, dtype)
    square = root @ adjoint(root) + np.eye(shape[-1], dtype=dtype)
    return (square + adjoint(square)) / 2


def only(a, lower, unit=False):
    """With NaN wherever it must not be read."""
    is_read = np.tri(a.shape[-1], k=-unit, dtype=bool)
    return np.where(is_read if lower else is_read.T, a, np.nan).astype(a.dtype)


def assert_small(residual, *factors):
    def norm(x):
        return np.abs(x).sum(-2, dtype=float).max(-1, initial=0)

    bound = THRESHOLD * np.finfo(factors[-1].dtype).eps / 2 * max(residual.shape[-2], 1)
    for each in factors:
        bound = bound * norm(each)
    assert np.all(norm(residual) <= bound)


class Case:
    """Operands for one kind of call, and the check of its results."""

    def __init__(self, rng, kind, dtype, a_shape, b_shape, lower=True, trans=0, unit=False):
        self.kind, self.lower, self.trans, self.unit = kind, lower, trans, unit
        self.b, n = random(rng, b_shape, dtype), a_shape[-1]
        if kind in ("cholesky", "positive", "cho_solve"):
            self.matrix = positive(rng, a_shape, dtype)
            factor = np.linalg.cholesky(self.matrix)
            given = (factor if lower else adjoint(factor)) if kind == "cho_solve" else self.matrix
            self.operands = [only(given, lower)]
        elif kind == "triangular":
            part = (np.tril if lower else np.triu)(random(rng, a_shape, dtype) / (n + 1), 0)
            diagonal = np.eye(n, dtype=bool)
            self.matrix = np.where(diagonal, 1 if unit else part + 3, part).astype(dtype)
            self.operands = [only(self.matrix, lower, unit)]
        else:
            self.matrix = random(rng, a_shape, dtype)
            self.operands = [self.matrix]
        if kind == "lu_solve":
            lu, piv = np.empty_like(self.matrix), np.empty(a_shape[:-1], np.int32)
            for i in np.ndindex(a_shape[:-2] if n else 0):
                lu[i], piv[i] = scipy.linalg.lu_factor(self.matrix[i])
            self.operands = [lu, piv]
        if kind not in ("cholesky", "lu_factor"):
            self.operands.append(self.b)

    def call(self, operands=None, **keywords):
        """Always gives a tuple."""
        a, *rest = operands or self.operands
        lower, trans = self.lower, self.trans
        made = {
            "cholesky": lambda: linalg.cholesky(a, lower=lower, **keywords),
            "lu_factor": lambda: linalg.lu_factor(a, **keywords),
            "solve": lambda: linalg.solve(a, *rest, **keywords),
            "positive": lambda: linalg.solve(a, *rest, lower=lower, assume_a="pos", **keywords),
            "cho_solve": lambda: linalg.cho_solve((a, lower), *rest, **keywords),
            "lu_solve": lambda: linalg.lu_solve((a, rest[0]), rest[1], trans, **keywords),
            "triangular": lambda: linalg.solve_triangular(
                a, *rest, trans, lower, self.unit, **keywords
            ),
        }[self.kind]()
        return made if isinstance(made, tuple) else (made,)

    def check(self, values, pivots=None):
        a, x = self.matrix, host(values)
        assert x.dtype == a.dtype
        if self.kind == "cholesky":
            factor = x if self.lower else adjoint(x)
            assert x.shape == a.shape and not np.triu(factor, 1).any()
            assert_small(factor @ adjoint(factor) - a, a)
        elif self.kind == "lu_factor":
            self._check_lu(x, host(pivots))
        else:
            if self.kind in ("lu_solve", "triangular") and self.trans:
                a = adjoint(a) if self.trans == 2 else a.swapaxes(-1, -2)
            x, b = (x[..., None], self.b[:, None]) if self.b.ndim == 1 else (x, self.b)
            assert x.shape == np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:]
            assert_small(a @ x - b, a, x)

    def _check_lu(self, lu, pivots):
        a, n = self.matrix, self.matrix.shape[-1]
        assert (lu.shape, pivots.shape, pivots.dtype) == (a.shape, a.shape[:-1], np.int32)
        swapped = a.copy()
        for k in range(n):
            at = pivots[..., k, None, None]
            row = np.take_along_axis(swapped, at, -2)
            np.put_along_axis(swapped, at, swapped[..., k : k + 1, :].copy(), -2)
            swapped[..., k : k + 1, :] = row
        assert np.abs(np.tril(lu, -1)).max(initial=0) < 1.42
        assert_small((np.tril(lu, -1) + np.eye(n)) @ np.triu(lu) - swapped, a)


def relaid(array, layout):
    """The same values in other strides."""
    if layout == "fortran":
        return np.asfortranarray(array)
    if layout == "reversed":
        return array[..., ::-1].copy()[..., ::-1]
    return np.repeat(array, 2, -1)[..., ::2] if layout == "gaps" else array


def as_lists(cases):
    return [list(each) for each in zip(*(case.operands for case in cases))]


variants = st.fixed_dictionaries(
    {"lower": st.booleans(), "trans": st.integers(0, 2), "unit": st.booleans()}
)
layouts = st.sampled_from(["plain", "fortran", "reversed", "gaps"])
BATCHES = [
    ((5,), (5,)),
    ((2, 3), (2, 3)),
    ((3, 1), (4,)),
    ((4,), (2, 1)),
    ((3,), ()),
    ((3,), None),
    ((1,), (6,)),
    ((0,), (0,)),
    ((2, 0), (1,)),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_stacks(way, dtype):
    @settings(max_examples=EXAMPLES * 2 // 5)
    @given(
        st.sampled_from(KINDS),
        st.sampled_from([0, 1, 3, 4, 17, 25, 32, 33, 70]),
        st.sampled_from([1, 0, 2, 7]),
        st.sampled_from(BATCHES),
        variants,
        layouts,
        st.booleans(),
    )
    def check(kind, n, columns, batches, variant, layout, is_limited):
        b_shape = (n,) if batches[1] is None else (*batches[1], n, columns)
        case = Case(np.random.default_rng(n), kind, dtype, (*batches[0], n, n), b_shape, **variant)
        operands = [relaid(each, layout) for each in case.operands]
        limit = 6 * (n + 4) * (n + columns + 4) * case.b.itemsize if is_limited else None
        *made, info = case.call(operands, device=way, memory_limit=limit, return_info=True)
        case.check(*made)
        assert info.dtype == np.int32 and not info.any()
        assert info.shape == made[0].shape[: len(info.shape)]
        for given_, kept in zip(operands, case.operands):
            np.testing.assert_array_equal(given_, kept)

    check()


@pytest.mark.parametrize("dtype", DTYPES)
def test_lists(way, dtype):
    @settings(max_examples=EXAMPLES // 5)
    @given(
        st.sampled_from(KINDS),
        st.lists(st.tuples(st.integers(0, 70), st.integers(-1, 6)), min_size=1, max_size=6),
        variants,
        layouts,
        st.sampled_from([None, 400_000]),
    )
    def check(kind, sizes, variant, layout, limit):
        rng = np.random.default_rng(len(sizes))
        cases = [
            Case(rng, kind, dtype, (n, n), (n,) if k < 0 else (n, k), **variant) for n, k in sizes
        ]
        lists = [[relaid(x, layout) for x in each] for each in as_lists(cases)]
        *made, info = cases[0].call(lists, device=way, memory_limit=limit, return_info=True)
        assert info.tolist() == [0] * len(cases)
        for case, *results in zip(cases, *made, strict=True):
            case.check(*results)

    check()


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*zip(KINDS, itertools.cycle(["float64", "float64", "complex64", "complex64"]))],
)
def test_lists_up_to_and_past_the_kernels_sizes(way, kind, dtype):
    rng, variant = np.random.default_rng(1), {"lower": dtype == "float64", "trans": 2}
    shapes = [(2, 130), (161, 3), (512, 2), (513, 1)]
    cases = [Case(rng, kind, dtype, (n, n), (n, k), **variant) for n, k in shapes]
    for case, *results in zip(cases, *cases[0].call(as_lists(cases), device=way), strict=True):
        case.check(*results)


@pytest.mark.parametrize("kind", KINDS)
def test_stacks_past_the_kernels_sizes(device, kind):
    case = Case(np.random.default_rng(2), kind, "float64", (2, 1, 515, 515), (3, 515, 2), trans=1)
    case.check(*case.call(device=device))


@pytest.mark.parametrize(
    ("n", "dtype"),
    [(1, "float64"), (3, "float32"), (7, "complex64"), (13, "float64"), (32, "complex128")],
)
def test_long_stacks_with_failures(device, n, dtype):
    """Long enough for the kernels that keep matrices in registers."""
    for kind, lower in [("cholesky", n % 2), ("lu_factor", 1), ("solve", 1)]:
        case = Case(np.random.default_rng(n), kind, dtype, (1031, n, n), (1031, n, 1), lower)
        is_bad = np.arange(1031) % 103 == 0
        case.operands[0] = a = case.operands[0].copy()
        a[is_bad, n // 2] = a[is_bad, :, n // 2] = 0
        *made, info = case.call(device=device, return_info=True)
        np.testing.assert_array_equal(info, is_bad * (n // 2 + 1))
        assert np.isnan(made[0][is_bad]).all() == (kind != "lu_factor")
        case.matrix, case.b = case.matrix[~is_bad], case.b[~is_bad]
        case.check(*[each[~is_bad] for each in made])


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
@pytest.mark.parametrize("n", [4, 40])
@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_pivot_is_named_and_spoils_only_its_entry(way, kind, n, value):
    case = Case(np.random.default_rng(3), kind, "float64", (2, 3, n, n), (2, 3, n, 2))
    good = case.call(device=way)[0]
    case.operands[0] = a = case.operands[0].copy()
    a[1, 1] = a[1, 2] = np.eye(n)
    a[1, 1, n - 2, n - 2] = a[1, 2, 0, 0] = value
    lists = [list(each.reshape(6, *each.shape[2:])) for each in case.operands]
    limit = 24 * n * (n + 8)
    for operands, entry in ((case.operands, (1, 1)), (lists, (4,))):
        with pytest.raises(SingularError) as caught:
            case.call(operands, device=way, memory_limit=limit)
        assert (caught.value.entry, caught.value.pivot) == (entry, n - 1)
        assert caught.value.is_indefinite == (kind in ("cholesky", "positive"))
        values, *_, info = case.call(operands, device=way, return_info=True)
        assert info.ravel().tolist() == [0, 0, 0, 0, n - 1, 1]
        values = np.reshape(values, (6, n, -1))
        np.testing.assert_allclose(values[:4], good.reshape(6, n, -1)[:4], atol=1e-9)
        assert np.isnan(values[4:]).all() or kind == "lu_factor"


def test_a_shared_matrix_fails_for_all(way):
    x, info = linalg.solve(np.ones((3, 3)), np.ones((4, 3, 1)), device=way, return_info=True)
    assert np.isnan(x).all() and info.tolist() == [2] * 4


def test_singular_factors_and_pivots_are_scipys(way):
    a = np.random.default_rng(4).standard_normal((2, 5, 5))
    a[1, :, 2] = 0
    lu, piv, info = linalg.lu_factor(a, device=way, return_info=True)
    for i in range(2):
        wanted = scipy.linalg.lapack.dgetrf(a[i])
        np.testing.assert_allclose(lu[i], wanted[0], atol=1e-12)
        assert (piv[i].tolist(), info[i]) == (wanted[1].tolist(), wanted[2])


def test_dtypes_are_promoted(device):
    a, b = np.array([[[4, 2], [2, 5]]], np.int8), np.ones((1, 2, 1), ">c8")
    np.testing.assert_array_equal(linalg.cholesky(a, device=device), [[[2, 0], [1, 2]]])
    for x in (linalg.solve(a, b, device=device), linalg.solve([*a], [*b], device=device)):
        assert x[0].dtype == np.complex128
        np.testing.assert_allclose(x[0], [[3 / 16], [1 / 8]])


@pytest.mark.parametrize("kind", ["cholesky", "lu_factor", "lu_solve"])
def test_resident_and_lazy_operands(device, kind, tmp_path):
    case = Case(np.random.default_rng(5), kind, "float64", (9, 6, 6), (6,))
    made = case.call([hs.put(each, device) for each in case.operands], device=device)
    assert all(isinstance(each, hs.Resident) for each in made)
    case.check(*made)
    for i, each in enumerate(case.operands):
        np.save(tmp_path / f"{i}.npy", each)
    lazies = [hs.lazy(tmp_path / f"{i}.npy") for i in range(len(case.operands))]
    case.check(*hs.compute(*case.call(lazies), device=device))

    cases = [Case(np.random.default_rng(n), kind, "float64", (n, n), (n,)) for n in (2, 9)]
    for wrap, kind_of_array in ((lambda x: hs.put(x, device), hs.Resident), (hs.lazy, hs.Lazy)):
        made = case.call([[*map(wrap, each)] for each in as_lists(cases)], device=device)
        for each, *results in zip(cases, *made, strict=True):
            assert isinstance(results[0], kind_of_array)
            each.check(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_cupy_in_and_out(kind):
    import cupy

    rng = np.random.default_rng(6)
    for n in (35, 8):
        case = Case(rng, kind, "float64", (1030, n, n), (1030, n, 3), lower=False, trans=1)
        for order in "CF":
            made = case.call([cupy.asarray(each, order=order) for each in case.operands])
            assert all(isinstance(each, cupy.ndarray) for each in made)
            case.check(*made)
    case.operands[0][7] = 0
    for wrap in (cupy.asarray, lambda x: hs.put(x, "gpu")):
        operands = [*map(wrap, case.operands)]
        *_, info = case.call(operands, return_info=True)
        assert type(info) is type(operands[0]) and np.flatnonzero(host(info)).tolist() == [7]
        with pytest.raises(SingularError, match=r"entry \[7\]"):
            case.call(operands)
    cases = [Case(rng, kind, "float64", (n, n), (n,)) for n in (3, 50, 0, 20)]
    lists = [[*map(cupy.asarray, each)] for each in as_lists(cases)]
    for device in ("auto", "cpu"):
        for each, *results in zip(cases, *cases[0].call(lists, device=device), strict=True):
            assert isinstance(results[0], cupy.ndarray)
            each.check(*results)


def test_reports_stay_within_the_limit(device):
    a, reports = positive(np.random.default_rng(7), (300, 8, 8)).astype(">f8"), []
    for operand in (a, list(a)):
        linalg.cholesky(operand, device=device, memory_limit=40_000, report=reports.append)
        assert 20_000 < reports[-1].peak_bytes <= 40_000
        assert sum(task.pieces for task in reports[-1].tasks) >= 4
        assert reports[-1].multiply_adds == 300 * (8**3 // 6)
        assert all(task.device.startswith(device) for task in reports[-1].tasks)
    with pytest.raises(MemoryLimitError):
        linalg.cholesky(a, device=device, memory_limit=100)


def test_on_a_cluster():
    rng = np.random.default_rng(8)
    case = Case(rng, "solve", "float64", (40, 5, 5), (40, 5, 2))
    cases = [Case(rng, "lu_solve", "complex64", (n, n), (n,)) for n in (2, 7, 30)]
    with hs.Cluster(cpu_workers=1, gpus=0) as cluster:
        case.check(*case.call(cluster=cluster))
        for each, x in zip(cases, *cases[0].call(as_lists(cases), cluster=cluster), strict=True):
            each.check(x)
        for a in (np.stack([np.eye(2), -np.eye(2)]), [np.eye(2), -np.eye(3)]):
            with pytest.raises(SingularError, match=r"batch entry \[1\]"):
                linalg.cholesky(a, cluster=cluster)


@pytest.mark.parametrize("n", [3, 520])
def test_a_list_has_one_dtype_and_one_kind_whatever_its_sizes(n):
    matrices, vectors = [np.eye(2, dtype="c8"), np.eye(n, dtype="f4")], [[1, 2], np.ones(n, "f4")]
    assert {each.dtype.name for each in linalg.solve(matrices, vectors)} == {"complex128"}
    lazies = linalg.solve([hs.lazy(matrices[0]), matrices[1]], vectors)
    assert {(type(each), each.dtype.name) for each in lazies} == {(hs.Lazy, "complex128")}
    assert [each.tolist() for each in hs.compute(*lazies)] == [[1, 2], [1] * n]


def test_scipys_pair_for_a_batch():
    x = linalg.cho_solve((2 * EYES, np.zeros(2, bool)), ONES)
    np.testing.assert_array_equal(x, np.full((2, 3), 0.25))


def test_empty_lists():
    assert linalg.cholesky([]) == []
    lu, piv, info = linalg.lu_factor([], return_info=True)
    assert (lu, piv, info.shape) == ([], [], (0,))


EYES, EYE, ONES = np.stack([np.eye(3)] * 2), np.eye(3), np.ones(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.cholesky(np.ones((2, 3, 4))), "square"),
        (lambda: linalg.cholesky([EYE, np.ones((3, 4))]), r"a\[1\].*square"),
        (lambda: linalg.cholesky([EYE, ONES]), r"a\[1\].*only matrices"),
        (lambda: linalg.cholesky(EYES.astype(str)), "not numeric"),
        (lambda: linalg.solve(EYES, np.ones((2, 3))), r"3 rows; a batch of vectors"),
        (lambda: linalg.solve(EYES, 1.0), "3 rows"),
        (lambda: linalg.solve(EYES, np.ones((3, 3, 1))), "do not broadcast"),
        (lambda: linalg.solve([EYE], [ONES, ONES]), "b must be a list of 1"),
        (lambda: linalg.solve([EYE], [np.ones(4)]), r"b\[0\] has shape \(4,\)"),
        (lambda: linalg.lu_solve((EYES, np.zeros((2, 3))), ONES), "integers"),
        (lambda: linalg.lu_solve((EYES, np.zeros((2, 2), int)), ONES), "piv must have"),
        (lambda: linalg.lu_solve((EYES, np.full((2, 3), 2**32)), ONES), "holds 4294967296"),
        (lambda: linalg.lu_solve((EYES, np.full((2, 3), -1)), ONES), "holds -1"),
        (lambda: linalg.lu_solve(([EYE] * 2, [[0, 1, 2], [3, 1, 2]]), [ONES] * 2), r"piv\[1\] h"),
        (lambda: linalg.lu_solve(([EYE], [[0, 1]]), [ONES]), r"piv\[0\] has shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()

"""`linalg.matmul` against NumPy's, for arrays and for lists of matrices of different sizes."""

import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from test_batch_kernels import laid_out

import hybridsched as hs
from hybridsched import linalg
from hybridsched.backends import matrix_lists, native
from hybridsched.backends.cpu import ragged
from hybridsched.backends.gpu import ragged_source
from hybridsched.linalg import lists
from hybridsched.model.dtypes import BLAS_DTYPES
from hybridsched.model.entries import AVX2, NEON

DTYPES = ("float64", "float32", "complex128", "complex64", "int8", "int64", "bool", "float16")


def values(rng, shape, dtype="float64"):
    """Small integers, so that every order of summing is exact."""
    array = rng.integers(-2, 3, shape).astype(dtype)
    return array + 1j * rng.integers(-2, 3, shape).astype(dtype) if "complex" in dtype else array


def matrices(count, dtype="float64", longest=33):
    rng = np.random.default_rng(count)
    sides = rng.integers(0, longest + 1, (count, 3)).tolist()
    a = [values(rng, (m, k), dtype) for m, k, _ in sides]
    b = [values(rng, (k, n), dtype) if n % 3 else values(rng, (n, k), dtype).T for _, k, n in sides]
    return a, b


def assert_products(results, a, b):
    assert len(results) == len(a)
    for result, x, y in zip(results, a, b):
        found = result.get() if hasattr(result, "get") else np.asarray(result)
        np.testing.assert_array_equal(found, x @ y, strict=True)


@pytest.fixture(params=[True, False], ids=["compiled", "library"])
def compiled(request, monkeypatch):
    monkeypatch.setattr(ragged.Savings, "repay", lambda *_: request.param)


@settings(max_examples=settings().max_examples // 2)
@given(
    mutually_broadcastable_shapes(
        signature=np.matmul.signature, min_side=0, max_side=5, max_dims=2
    ),
    st.tuples(*[st.sampled_from(DTYPES)] * 2),
    st.booleans(),
)
def test_arrays_mean_what_they_do_in_numpy(device, shapes, dtypes, has_out):
    rng = np.random.default_rng(0)
    a, b = (values(rng, *each) for each in zip(shapes.input_shapes, dtypes))
    out = np.ones(shapes.result_shape, (a @ b).dtype) if has_out else None
    result = linalg.matmul(a, b, out, device=device)
    np.testing.assert_array_equal(result, a @ b, strict=True)
    assert out is None or result is out


def test_residents_lazy_arrays_and_nested_lists(device):
    a, b = values(np.random.default_rng(0), (2, 7, 3, 3))
    resident, lazy = (linalg.matmul(x(a), b, device=device) for x in (hs.put, hs.lazy))
    assert (type(resident), type(lazy)) == (hs.Resident, hs.Lazy)
    for result in (resident, lazy.compute(), linalg.matmul(a.tolist(), b.tolist())):
        np.testing.assert_array_equal(result, a @ b)
    np.testing.assert_array_equal(linalg.matmul([*a], b[0]), a @ b[0], strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_lists_of_any_sizes(device, compiled, dtype):
    a, b = matrices(40, dtype, 33 if "float" in dtype else 9)
    a[5], b[5] = values(np.random.default_rng(0), (2, 70, 70), dtype)
    assert_products(linalg.matmul(a, b, device=device), a, b)


@pytest.mark.parametrize(("dtype", "vectors"), [*zip(BLAS_DTYPES, (None, None, NEON, AVX2))])
def test_lists_keep_within_their_matrices_and_nan_within_its_own(monkeypatch, dtype, vectors):
    monkeypatch.setattr(ragged.Savings, "repay", lambda *_: True)
    monkeypatch.setattr(ragged, "_PRODUCTS_PER_THREAD", 1)
    if vectors and native.host_vectors():
        monkeypatch.setattr(native, "host_vectors", lambda: vectors)
    rng, a, b = np.random.default_rng(0), [], []
    for m, k, n in rng.choice([1, 2, 3, 5, 8, 9, 17, 31, 33, 64], (100, 3)):
        for side, shape in ((a, (m, k)), (b, (k, n))):
            side.append(laid_out(rng, shape, dtype, rng.choice(["plain", "strided"]))[0])
    b[7][...] = np.nan
    assert_products(linalg.matmul(a, b, device="cpu"), a, b)


def test_headers_say_what_attributes_do():
    a, b = matrices(30)
    mixed = [*a, *b, a[0].astype(">f4"), np.broadcast_to(1j, (3, 4)), np.eye(9)[::-2, 1::3]]
    assert matrix_lists._headers_are_known()
    found = matrix_lists.of_numpy(mixed)
    np.testing.assert_equal(found, matrix_lists.from_attributes(mixed, lambda x: x.ctypes.data))


@pytest.mark.parametrize("limit", [None, 6000])
def test_lists_promote_all_dtypes_and_fill_out(device, compiled, monkeypatch, limit):
    monkeypatch.setattr(lists, "_ROUTED_MULTIPLY_ADDS", 2500)
    a, b = matrices(30, "int8", 19)
    a = [50 * each for each in a]
    a[3] = a[3].astype(">f4")
    wide = [[each.astype("float32") for each in side] for side in (a, b)]
    assert_products(linalg.matmul(a, b, device=device, memory_limit=limit), *wide)
    out = [np.full((y.shape[1], len(x)), np.nan, "float32").T for x, y in zip(a, b)]
    assert linalg.matmul(a, b, out, device=device, memory_limit=limit) is out
    assert_products(out, *wide)
    assert {x.dtype.name for x in linalg.matmul(a, b, dtype=complex)} == {"complex128"}


def test_out_may_be_an_operand(compiled):
    a, b = ([*x] for x in values(np.random.default_rng(0), (2, 20, 9, 9)))
    before = [each.copy() for each in a]
    assert_products(linalg.matmul(a, b, a), before, b)


def test_conversions_keep_to_the_memory_limit(compiled):
    a, b = [np.ones((2, 60), "int8")] * 1000, [np.ones((60, 2))] * 1000
    peaks = []
    for limit in (None, None, 50_000):
        tracemalloc.start()
        linalg.matmul(a, b, device="cpu", memory_limit=limit)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] - 800_000


def test_lists_of_residents_and_lazy_arrays(device):
    a, b = matrices(6, longest=7)
    residents = linalg.matmul([hs.put(x, device) for x in a], [b[0].tolist(), *b[1:]])
    assert {type(each) for each in residents} == {hs.Resident}
    assert_products(residents, a, b)
    lazies = linalg.matmul([*map(hs.lazy, a)], b, device=device)
    assert_products(hs.compute(*lazies), a, b)
    assert linalg.matmul([], []) == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16"])
@pytest.mark.parametrize("where", ["auto", "cpu"])
def test_lists_of_cupy_arrays(monkeypatch, dtype, where):
    import cupy

    monkeypatch.setattr(lists, "_ROUTED_MULTIPLY_ADDS", 9000)
    a, b = matrices(50, dtype)
    x, y = [cupy.asarray(each) for each in a], [cupy.asarray(each.T.copy()).T for each in b]
    for right in (y, b, [*y[:9], *b[9:]]):
        results = linalg.matmul(x, right, device=where)
        assert {type(each) for each in results} == {cupy.ndarray}
        assert_products(results, a, b)
    out = [cupy.zeros_like(each) for each in results]
    assert_products(linalg.matmul(x, y, out, device=where, memory_limit="64KiB"), a, b)


@pytest.mark.gpu
def test_lists_wait_for_the_callers_stream():
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(3):
            a = cupy.eye(2000)
            for _ in range(10):
                a = a @ cupy.eye(2000) * 2
            (product,) = linalg.matmul([a[:3, :3].copy()], [cupy.eye(3)])
            np.testing.assert_array_equal(product.get(), 2**10 * np.eye(3))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_kernel_for_lists_compiles_for_an_old_card(tmp_path):
    (tmp_path / "k.cu").write_text(ragged_source.render(np.dtype("complex64")))
    subprocess.run(["nvcc", "-arch=sm_75", "-cubin", "k.cu"], cwd=tmp_path, check=True)
    assert b"ragged" in (tmp_path / "k.cubin").read_bytes()


EYE, WIDE = np.eye(3), np.ones((3, 4))


@pytest.mark.parametrize(
    ("a", "b", "keywords", "message"),
    [
        (2.0, EYE, {}, "a is a scalar"),
        (np.ones((3, 1)), EYE, {}, "rows of 1 cannot multiply columns of 3"),
        (np.ones((2, 3, 3)), np.ones((5, 3, 3)), {}, r"batches \(2,\) and \(5,\)"),
        (EYE, EYE, {"cluster": "here"}, "cluster must be"),
        ([EYE] * 3, [EYE] * 2, {}, "a has 3 matrices but b has 2"),
        ([EYE] * 40 + [WIDE], [EYE] * 41, {}, r"a\[40\] has shape \(3, 4\)"),
        ([EYE] * 41, [EYE] * 40 + [EYE[0]], {}, r"b\[40\] has shape \(3,\)"),
        ([EYE, None], [EYE] * 2, {}, r"a\[1\] has shape \(\)"),
        ([EYE] * 41, [EYE] * 40 + [EYE.astype(object)], {}, r"b\[40\] has dtype object"),
        ([EYE, EYE * 1j], [EYE] * 2, {"dtype": float}, r"a\[1\] is complex128"),
        ([EYE], [EYE], {"out": EYE}, "out must be a list of 1"),
        ([EYE], [WIDE], {"out": [EYE]}, r"out\[0\] has shape \(3, 3\)"),
        ([EYE], [EYE], {"out": [EYE.astype(int)]}, r"out\[0\]'s dtype int64"),
        ([EYE], [EYE], {"out": [np.broadcast_to(0.0, (3, 3))]}, r"out\[0\] must be"),
        ([EYE], [EYE], {"device": "tpu"}, "device must be"),
    ],
)
def test_bad_input_is_named(a, b, keywords, message):
    with pytest.raises(hs.InputError, match=message):
        linalg.matmul(a, b, **keywords)

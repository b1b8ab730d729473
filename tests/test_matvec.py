"""`gemv` and `symv` against NumPy, on one device and spread over the members of a group."""

import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from scipy.sparse.linalg import cg, lsqr

import hybridsched as hs
from hybridsched import linalg
from hybridsched.backends.gpu import matvec_source
from hybridsched.model.panels import UPPER
from hybridsched.model.sparse import Pattern, chunk_blocks

DTYPES = ("float64", "complex128", "float32", "complex64")


def values(rng, shape, dtype="float64"):
    """Small integers, so that every order of summing is exact."""
    array = rng.integers(-3, 4, shape).astype(dtype)
    return array + 1j * rng.integers(-3, 4, shape).astype(dtype) if "complex" in dtype else array


def hermitian(rng, shape, dtype="float64", lower=True):
    """The matrices, and copies with NaN wherever they must not be read."""
    half = np.tril(values(rng, (*shape, shape[-1]), dtype))
    whole = half + half.conj().swapaxes(-1, -2)
    is_read = np.tri(shape[-1], dtype=bool)
    spoilt = np.where(is_read if lower else is_read.T, whole, np.nan).astype(dtype)
    if "complex" in dtype:
        np.einsum("...ii->...i", spoilt.imag)[...] = np.nan
    return whole, spoilt


def times(a, x):
    return np.einsum("...ij,...j->...i", a, x)


def on(device, array):
    return sys.modules["cupy"].asarray(array) if device == "gpu" else array


def as_view(device, a, layout):
    """Within a larger array of NaN, at odd offsets."""
    if layout in ("F", "F view"):
        return as_view(device, a.swapaxes(-1, -2), layout.replace("F", "C")).swapaxes(-1, -2)
    if layout == "C":
        return on(device, np.ascontiguousarray(a))
    if layout == "reversed":
        return on(device, a[..., ::-1, ::-1].copy())[..., ::-1, ::-1]
    (rows, columns), step = a.shape[-2:], 2 if layout == "strided" else 1
    region = ..., slice(1, 1 + rows), slice(3, 3 + step * columns, step)
    whole = np.full((*a.shape[:-2], rows + 2, (step * columns + 4) | 1), np.nan, a.dtype)
    whole[region] = a
    return on(device, whole)[region]


def assert_equal(found, expected):
    found = found.get() if hasattr(found, "get") else np.asarray(found)
    np.testing.assert_array_equal(found, expected, strict=True)


LAYOUTS = st.sampled_from(["C", "F", "C view", "F view", "strided", "reversed"])


@settings(max_examples=60)
@given(
    n=st.integers(0, 40) | st.integers(90, 330),
    dtype=st.sampled_from(DTYPES[:2]),
    lower=st.booleans(),
    layout=LAYOUTS,
)
def test_symv_reads_one_triangle_of_any_view(device, n, dtype, lower, layout):
    rng = np.random.default_rng(n)
    (whole, spoilt), x = hermitian(rng, (n,), dtype, lower), values(rng, 2 * n, dtype)
    found = linalg.symv(as_view(device, spoilt, layout), on(device, x)[::2], lower, device=device)
    assert_equal(found, whole @ x[::2])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lower", [True, False])
def test_symv_of_many_tiles(device, dtype, lower):
    rng = np.random.default_rng(0)
    (whole, spoilt), x = hermitian(rng, (1203,), dtype, lower), values(rng, 1203, dtype)
    assert_equal(linalg.symv(as_view(device, spoilt, "C view"), x, lower, device=device), whole @ x)
    assert_equal(linalg.symv(np.asfortranarray(spoilt), x, lower, device=device), whole @ x)


@settings(max_examples=30)
@given(st.tuples(st.integers(0, 70), st.integers(0, 70)), st.sampled_from(DTYPES), LAYOUTS)
def test_gemv_of_any_view(device, shape, dtype, layout):
    rng = np.random.default_rng(shape)
    a, x = values(rng, shape, dtype), values(rng, shape[1], dtype)
    assert_equal(linalg.gemv(as_view(device, a, layout), x, device=device), a @ x)


@settings(max_examples=50)
@given(
    batches=mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=3),
    n=st.sampled_from([1, 5, 101]),
    layout=LAYOUTS,
    limit=st.sampled_from([None, "40KiB"]),
)
def test_leading_axes_are_a_batch(device, batches, n, layout, limit):
    rng, (left, right) = np.random.default_rng(n), batches.input_shapes
    (whole, spoilt), x = hermitian(rng, (*left, n)), values(rng, (*right, n))
    a = as_view(device, spoilt, layout)
    assert_equal(linalg.symv(a, x, device=device, memory_limit=limit), times(whole, x))
    assert_equal(linalg.gemv(whole, x, device=device), times(whole, x))


def test_lists_are_a_batch(device):
    rng = np.random.default_rng(0)
    whole, spoilt = zip(*[hermitian(rng, (n,)) for n in (3, 0, 17, 140)])
    x = [values(rng, len(each)) for each in whole]
    for found in (linalg.symv(spoilt, x, device=device), linalg.gemv(whole, x, device=device)):
        assert len(found) == len(x)
        for y, a, vector in zip(found, whole, x):
            assert_equal(y, a @ vector)
    assert_equal(linalg.symv([[2, 9], [1, 3]], [1, 1], device=device), np.array([3.0, 4.0]))
    with pytest.raises(hs.InputError, match=r"entry 1: a has shape \(0, 0\)"):
        linalg.gemv(whole[:2], [x[0], x[0]], device=device)


@pytest.mark.parametrize(
    ("matrix", "vector", "result"),
    [
        ("float32", "complex128", "complex128"),
        ("int8", "int8", "float64"),
        ("float16", "float16", "float32"),
        (">f8", "float32", "float64"),
    ],
)
def test_dtypes_are_promoted(device, matrix, vector, result):
    rng = np.random.default_rng(0)
    a, x = hermitian(rng, (200,))[0], values(rng, 200, vector)
    for product in (linalg.symv, linalg.gemv):
        assert_equal(product(a.astype(matrix), x, device=device), (a @ x).astype(result))


def test_the_result_is_of_the_operands_kind(device, tmp_path):
    rng = np.random.default_rng(0)
    (whole, spoilt), x = hermitian(rng, (150,), "complex128"), values(rng, 150, "complex128")
    for product, a in ((linalg.symv, spoilt), (linalg.gemv, whole)):
        resident = product(hs.put(a), x, device=device)
        assert isinstance(resident, hs.Resident)
        assert_equal(resident, whole @ x)
        np.save(path := tmp_path / f"{product.__name__}.npy", a)
        once = product(hs.lazy(path), hs.contract("i->i", hs.lazy(x)), device=device)
        twice = product(a, once, device=device, memory_limit="100KiB")
        assert_equal(twice.compute(cluster=False), whole @ (whole @ x))
        assert type(product(on(device, a), x, device=device)) is type(on(device, x))


@pytest.mark.parametrize("lower", [True, False])
def test_a_matrix_beyond_the_limit_is_streamed(device, lower):
    rng, reports = np.random.default_rng(0), []
    (whole, spoilt), x = hermitian(rng, (700,), "float64", lower), values(rng, 700)
    a = spoilt.astype("float16")
    options = {"device": device, "report": reports.append}
    assert_equal(linalg.symv(a, x, lower, memory_limit="600KiB", **options), whole @ x)
    ((task,),) = (each.tasks for each in reports)
    assert task.name == "symv" and task.pieces > 5 and reports[0].peak_bytes <= 600 * 1024
    with pytest.raises(hs.MemoryLimitError, match=r"symv needs [\d,]+ bytes"):
        linalg.symv(a, x, memory_limit="4KiB", device=device)


@pytest.mark.parametrize("layout", ["C view", "F view"])
@pytest.mark.parametrize("product", [linalg.symv, linalg.gemv])
def test_a_view_is_not_copied(device, product, layout):
    rng, reports = np.random.default_rng(0), []
    whole, x = hermitian(rng, (1001,))[0], values(rng, 1001)
    a, options = as_view(device, whole, layout), {"device": device, "report": reports.append}
    product(a, x, **options)
    tracemalloc.start()
    try:
        assert_equal(product(a, x, **options), whole @ x)
        assert tracemalloc.get_traced_memory()[1] < whole.nbytes / 10
    finally:
        tracemalloc.stop()
    assert reports[-1].peak_bytes < whole.nbytes / 10


def test_symv_gives_the_same_bits_every_time(device):
    from threadpoolctl import threadpool_limits

    rng = np.random.default_rng(0)
    a, x = on(device, rng.standard_normal((1500, 1500))), rng.standard_normal(1500)
    with threadpool_limits(1):
        first = np.asarray(linalg.symv(a, hs.put(x), device=device))
    for _ in range(5):
        assert_equal(linalg.symv(a, x, device=device), first)


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 9) | st.integers(200, 300), st.integers(1, 300)),
    form=st.sampled_from([None, True, False]),
    members=st.integers(1, 5),
    dtype=st.sampled_from(DTYPES[:2]),
)
def test_a_matrix_spread_over_members(device, shape, form, members, dtype):
    rng = np.random.default_rng(shape)
    if form is None:
        whole, product, options = values(rng, shape, dtype), linalg.gemv, {}
        given_matrix = whole.copy()
    else:
        whole, given_matrix = hermitian(rng, shape[:1], dtype, form)
        product, options = linalg.symv, {"hermitian": True, "lower": form}
    x = values(rng, (2, whole.shape[1]), dtype)
    with linalg.operator(given_matrix, members=members, device=device, **options) as a:
        given_matrix[...] = 0
        assert_equal(a @ x[0], whole @ x[0])
        assert_equal(product(a, x), times(whole, x))
        assert_equal(a.run(lambda part, x: part.matvec(x), x[1]), whole @ x[1])


@pytest.mark.parametrize("members", [None, 3])
def test_operators_serve_scipys_solvers(device, members):
    rng = np.random.default_rng(0)
    a, x = values(rng, (60, 40), "complex128"), values(rng, 40, "complex128")
    gram, options = a.conj().T @ a, {"members": members, "device": device}
    with linalg.operator(np.triu(gram), hermitian=True, lower=False, **options) as square:
        np.testing.assert_allclose(cg(square, gram @ x, rtol=1e-12)[0], x, atol=1e-8)
        assert_equal(square @ a.T, gram @ a.T)
    with linalg.operator(hs.put(a), **options) as tall:
        np.testing.assert_allclose(lsqr(tall, a @ x, atol=1e-12, btol=1e-12)[0], x, atol=1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.symv(np.ones((2, 3)), np.ones(3)), "square matrix"),
        (lambda: linalg.gemv(np.ones(3), np.ones(3)), "must be a matrix"),
        (lambda: linalg.gemv(np.ones((2, 3)), np.ones(1)), "must have 3 entries"),
        (lambda: linalg.symv(np.eye(2), 1.0), "must have 2 entries"),
        (lambda: linalg.symv(np.ones((2, 3, 3)), np.ones((4, 3))), "do not broadcast"),
        (lambda: linalg.symv(np.eye(2), np.ones(2), "U"), "lower must be"),
        (lambda: linalg.symv(np.eye(2), np.array(["a", "b"])), "not numeric"),
        (lambda: linalg.symv([np.eye(2)], []), "1 matrices but x has 0"),
        (lambda: linalg.symv(linalg.operator(np.eye(2)), np.ones(2)), "made for gemv"),
        (lambda: linalg.operator(np.ones((2, 2, 2))), "one matrix"),
        (lambda: linalg.operator(np.eye(2)).run(print), "with a cluster or with members"),
        (lambda: linalg.operator(np.eye(2), members=0), "1 to 1,024 members"),
        (lambda: linalg.operator(np.eye(2), members=2).H, "came from hs.put"),
        (lambda: linalg.operator(np.eye(2), members=2).run(print, np.ones(3)), "no side"),
        (lambda: linalg.operator(np.eye(99), members=2, memory_limit=9999), "raise memory_limit"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(hs.InputError, match=message):
        call()


def test_small_products_load_nothing_heavy():
    script = (
        "import sys, numpy as np, scipy.sparse as sp; from hybridsched import linalg\n"
        "a, x = np.eye(30), np.ones(30)\n"
        "linalg.gemv(a, x), linalg.symv(a, x), linalg.spmv(sp.bsr_array(a, blocksize=(3, 3)), x)\n"
        "print(*{'numba', 'cupy', 'distributed'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_kernels_compile_for_an_old_gpu(tmp_path):
    entry, value = np.dtype("complex64"), np.dtype("complex128")
    text = matvec_source.render_dense(entry, value, UPPER, True, False, matvec_source.tiling(value))
    pattern = Pattern((64, 64), (64, 64), entry, 1, 1, chunk_blocks(64, 64, entry.itemsize))
    lines = matvec_source.lines(pattern, value)
    for each in (text, matvec_source.render_sparse(entry, value, (64, 64), pattern[-1], lines)):
        (source := tmp_path / "kernel.cu").write_text(each)
        options = ["-std=c++17", "-arch=sm_75", "-cubin", "-o", tmp_path / "kernel.cubin"]
        subprocess.run(["nvcc", *options, source], check=True)

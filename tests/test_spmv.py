"""`spmv` against SciPy, on one device and spread over the members of a group."""

import pickle
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.linalg import bicg, spsolve
from test_matvec import DTYPES, assert_equal, on, values

import hybridsched as hs
from hybridsched import linalg

INDICES = st.sampled_from(["int32", "int64"])


def bsr(rng, lengths, across, block, dtype="float64", index="int32"):
    """Its block columns are unsorted, and some are repeated."""
    starts = np.cumsum([0, *lengths])
    data, columns = values(rng, (starts[-1], *block), dtype), rng.integers(0, across, starts[-1])
    matrix = sparse.bsr_array((data, columns, starts), (len(lengths) * block[0], across * block[1]))
    matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
    return matrix


def uneven(rng, rows, blocks):
    """A third of the rows are empty, and one has half of all blocks."""
    weights = rng.random(rows) ** 3 * (rng.random(rows) > 1 / 3)
    weights[rng.integers(rows)] += weights.sum() + 1e-9
    return rng.multinomial(blocks, weights / weights.sum())


def chain(rows, side):
    """Each block row meets its two neighbours, and the diagonal dominates."""
    line = sparse.diags_array([-1.0, 4.0, -2.0], offsets=[-1, 0, 1], shape=(rows, rows))
    return sparse.kron(line, np.eye(side) + np.tri(side) / side, "bsr")


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 6), max_size=9),
    block=st.sampled_from([(1, 1), (2, 2), (3, 3), (2, 5), (7, 1)]),
    dtype=st.sampled_from(DTYPES[:2]),
    index=INDICES,
    batch=st.sampled_from([(), (0,), (2, 3)]),
)
def test_small_matrices(device, lengths, block, dtype, index, batch):
    rng = np.random.default_rng(lengths)
    a, x = bsr(rng, lengths, 4, block, dtype, index), values(rng, (*batch, 4 * block[1]), dtype)
    assert_equal(linalg.spmv(a, x, device=device), x @ a.toarray().T)


@pytest.mark.parametrize(
    ("block", "matrix", "vector"),
    [
        ((3, 3), "float64", "float64"),
        ((2, 2), "complex128", "complex128"),
        ((64, 64), "float32", "float32"),
        ((5, 12), "float32", "complex64"),
        *[
            pytest.param(block, dtype, dtype, marks=pytest.mark.gpu)
            for block, dtype in [
                *zip([(n, n) for n in (1, 4, 6, 7, 8, 16, 23, 32, 61)], DTYPES * 3),
                ((64, 64), "complex128"),
            ]
        ],
    ],
)
def test_rows_of_very_uneven_length(device, block, matrix, vector):
    rng = np.random.default_rng(block)
    blocks = min(600_000 // (block[0] * block[1]), 100_000)
    for lengths in (uneven(rng, blocks // 4, blocks), 1 + uneven(rng, 9, blocks)):
        a, x = (
            bsr(rng, lengths, 50, block, matrix, "int64"),
            values(rng, (2, 50 * block[1]), vector),
        )
        assert_equal(linalg.spmv(a, x[0], device=device), a @ x[0])
        assert_equal(linalg.spmv(hs.put(a), x, device=device), (a @ x.T).T)


def test_other_formats_dtypes_and_vectors(device):
    rng = np.random.default_rng(0)
    a, x = bsr(rng, [2, 0, 3], 3, (2, 2)), values(rng, 13)
    for matrix in (sparse.bsr_matrix(a), a.tocsr(), a.astype("int8"), a.T):
        for vector in (slice(1, 7), slice(0, 12, 2)):
            found = linalg.spmv(matrix, on(device, x)[vector], device=device)
            assert_equal(found, matrix @ x[vector])
    large, x = bsr(rng, [1, 0, 2], 2, (67, 70)), values(rng, 140)
    assert_equal(linalg.spmv(large, x, device=device), large @ x)


def test_a_resident_matrix_is_a_copy_that_stays(device):
    rng, reports = np.random.default_rng(0), []
    a, x = bsr(rng, uneven(rng, 500, 3000), 500, (3, 3)), values(rng, 1500)
    resident, dense = hs.put(a), a.toarray()
    a.data[...], a.indices[...] = 0, 0
    y = linalg.spmv(resident, x, device=device)
    y = linalg.spmv(resident, y, device=device, report=reports.append)
    assert isinstance(y, hs.Resident) and reports[0].tasks[0].bytes_in == 0
    assert_equal(y, dense @ (dense @ x))
    assert (device == "gpu") == ("gpu0" in resident.devices)
    assert_equal(pickle.loads(pickle.dumps(resident)).to_scipy().toarray(), dense)
    lazy = linalg.spmv(resident, 2 * hs.lazy(x), device=device)
    assert_equal(lazy.compute(cluster=False), dense @ (2 * x))


def test_a_matrix_beyond_the_limit(device):
    rng, reports = np.random.default_rng(0), []
    a, x = bsr(rng, uneven(rng, 300, 40_000), 300, (3, 3)), values(rng, 900)
    found = linalg.spmv(a, x, device=device, memory_limit="400KiB", report=reports.append)
    assert_equal(found, a @ x)
    assert reports[0].peak_bytes <= 400 * 1024 < a.data.nbytes
    with pytest.raises(hs.MemoryLimitError, match="spmv needs"):
        linalg.spmv(a, x, device=device, memory_limit="1KiB")


def test_the_same_bits_every_time(device):
    rng = np.random.default_rng(0)
    a, x = bsr(rng, uneven(rng, 300, 60_000), 300, (3, 3)), rng.standard_normal(900)
    first = linalg.spmv(a, x, device=device)
    for _ in range(5):
        assert_equal(linalg.spmv(a, x, device=device), first)


@pytest.mark.parametrize(
    ("name", "damaged", "message"),
    [
        ("indices", [0, 3, 1], r"indices\[1\] is 3, but there are 3 block columns"),
        ("indices", [0, 1, -1], r"indices\[2\] is -1"),
        ("indices", [0, 2**32, 1], r"indices\[1\] is 4294967296"),
        ("indices", [0, 1], "indices has 2 entries"),
        ("indices", [0.0, 1.0, 2.0], "vector of integers"),
        ("indptr", [0, 2, 1, 3], "must not fall, but does after entry 1"),
        ("indptr", [1, 1, 2, 3], "must start with 0"),
        ("indptr", [0, 1, 2, 4], "indptr ends at 4"),
        ("indptr", [0, 1, 3], "indptr has 3 entries"),
        ("data", np.ones((2, 2, 2)), "data 2 blocks"),
        ("data", np.ones((3, 4, 2)), "no blocks of a matrix"),
    ],
)
def test_damaged_arrays_are_refused(name, damaged, message):
    a = sparse.bsr_array(np.eye(6), blocksize=(2, 2))
    setattr(a, name, np.array(damaged))
    for use in (lambda: linalg.spmv(a, np.ones(6)), lambda: hs.put(a), lambda: linalg.operator(a)):
        with pytest.raises(hs.InputError, match=message):
            use()


def test_bad_input_is_named():
    a = chain(3, 2)
    for call, message in (
        (lambda: linalg.spmv(np.eye(6), np.ones(6)), "must be SciPy's"),
        (lambda: linalg.spmv(a.tocoo(), np.ones(6)), "tobsr"),
        (lambda: linalg.spmv(a, np.ones((6, 2))), "last axis of x must have 6"),
        (lambda: linalg.gemv(a, np.ones(6)), "for spmv"),
        (lambda: linalg.operator(a, hermitian=True), "both triangles"),
    ):
        with pytest.raises(hs.InputError, match=message):
            call()


@settings(max_examples=40)
@given(
    rows=st.integers(1, 30),
    across=st.none() | st.integers(1, 20),
    block=st.sampled_from([(2, 2), (3, 3), (2, 5)]),
    members=st.integers(1, 5),
)
def test_a_matrix_spread_over_members(device, rows, across, block, members):
    rng = np.random.default_rng(rows)
    if across is None:
        rows, across = rows * block[1], rows * block[0]
    a = bsr(rng, uneven(rng, rows, 3 * rows), across, block)
    x = values(rng, (2, a.shape[1]), "complex128")
    with linalg.operator(a, members=members, device=device) as spread:
        assert_equal(spread @ x[0].real, a @ x[0].real)
        assert_equal(linalg.spmv(spread, x), (a @ x.T).T)


def test_members_get_equal_blocks_and_only_the_entries_they_need(device):
    a, reports = chain(9000, 3), []
    x = np.random.default_rng(0).standard_normal(27_000)
    with linalg.operator(a, members=3, device=device, report=reports.append) as spread:
        for _ in range(2):
            np.testing.assert_allclose(spread @ x, a @ x, atol=1e-12)
    first, later = (sum(task.bytes_in for task in each.tasks) for each in reports)
    assert later == x.nbytes + 4 * 3 * 8 and first > later + a.data.nbytes
    skewed = bsr(np.random.default_rng(0), [99] * 10 + [1] * 490, 500, (2, 2))
    with linalg.operator(skewed, members=2, device=device) as spread:
        assert spread.run(lambda part: part.rows) == slice(0, 20)


@pytest.mark.parametrize("members", [None, 2])
def test_an_operator_and_its_adjoint_serve_scipy(device, members):
    a, b = chain(40, 3) * (1 + 0.5j), np.exp(1j * np.arange(120.0) ** 2)
    with linalg.operator(hs.put(a), members=members, device=device) as operator:
        x, status = bicg(operator, b, rtol=1e-9)
    assert status == 0
    np.testing.assert_allclose(x, spsolve(a.tocsc(), b), atol=1e-7)


def test_a_lazy_product_keeps_the_matrix_as_it_was_checked():
    a, x = chain(6, 2), np.arange(12.0)
    y, expected = linalg.spmv(a, hs.lazy(x)), a @ x
    a.indices[3], a.data[0] = 2**30, 7
    assert_equal(y.compute(cluster=False), expected)


def test_rows_are_joined_inside_any_container(device):
    pair, x = namedtuple("pair", "rows count"), np.arange(12.0)
    with linalg.operator(chain(6, 2), members=2, device=device) as a:
        found = a.run(lambda _, own: {"a": [pair(own, 3)]}, x)["a"][0]
    assert (found.rows.tolist(), found.count) == (x.tolist(), 3)


def test_what_is_not_dense_is_named():
    a = chain(6, 2)
    with pytest.raises(hs.InputError, match="dense array, not of type ResidentSparse"):
        hs.contract("ab,b", hs.put(a), np.ones(12))
    with pytest.raises(hs.InputError, match="keeps the lower triangle"):
        linalg.symv(linalg.operator(np.eye(2), hermitian=True), np.ones(2), lower=False)


def test_the_example_converges():
    script = Path(__file__).parents[1] / "examples" / "reaction_diffusion.py"
    command = [sys.executable, script, "--side", "7", "--workers", "0"]
    residuals = [
        float(line.split()[-1])
        for line in subprocess.check_output(command, text=True).splitlines()
        if "residual" in line
    ]
    assert len(residuals) == 2 and max(residuals) < 1e-7

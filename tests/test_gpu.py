"""What only a GPU has: CuPy arrays, streams, pinned memory and the pipeline."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import assert_close, random
from strategies import blas_cases, small_cases

import hybridsched as hs
from hybridsched.runtime.machine import this_machine

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:overflow encountered")]


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


def scattered(cupy, array, style):
    """The array on the GPU: contiguous, in Fortran order, reversed or with gaps."""
    array = array.astype(array.dtype.newbyteorder("="))
    if style == "gaps":
        return cupy.asarray(np.stack([array, array], -1))[..., 1]
    if style == "reversed" and array.ndim and array.size:
        return cupy.asarray(array[::-1].copy())[::-1]
    return cupy.asarray(array.T.copy()).T if style == "fortran" else cupy.asarray(array.copy())


@given(blas_cases() | small_cases(), st.sampled_from(["gpu", "gpu", "cpu"]), st.data())
def test_cupy_operands_and_out(cupy, case, device, data):
    styles = st.sampled_from(["plain", "fortran", "reversed", "gaps"])
    operands = [
        scattered(cupy, x, data.draw(styles)) if i == 0 or data.draw(st.booleans()) else x
        for i, x in enumerate(case.operands)
    ]
    options = {"device": device, "memory_limit": data.draw(st.sampled_from([None, "64KiB"]))}
    result = hs.contract(case.equation, *operands, **options)
    case.check(result.get())
    out = scattered(cupy, np.ones(result.shape, result.dtype), data.draw(styles))
    assert hs.contract(case.equation, *operands, out=out, **options) is out
    case.check(out.get())


def test_waits_for_the_callers_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(3):
            a = cupy.eye(3000)
            for _ in range(20):
                a = a @ cupy.eye(3000) * 2
            assert hs.contract("ab->", a).item() == 3000 * 2**20


@pytest.mark.parametrize("limit", [None, "24MiB"])
@pytest.mark.parametrize("pinned", [False, True])
def test_pipeline(cupy, pinned, limit):
    import cupyx

    empty = cupyx.empty_pinned if pinned else np.empty
    a, b, out = empty((5, 1531, 1500)), empty((5, 1500, 1409)), empty((5, 1531, 1409))
    plan = hs.plan("nab,nbc->nac", a, b, device="gpu", memory_limit=limit)
    a[...], b[...] = random(*a.shape), random(*b.shape)
    expected = a @ b
    for run in range(3):  # fresh pages, then a recycled block, then the caller's array
        assert_close(plan(a, b, out=out if run == 2 else None), expected)
    task = plan.report().tasks[0]
    assert task.pieces > 1 or not limit
    assert task.bytes_in >= a.nbytes + b.nbytes
    assert task.bytes_out == out.nbytes


def test_memory_limit_holds(cupy):
    a, limit = random(3000, 3000), 32 * 2**20
    plan = hs.plan("ab,bc,cd->ad", a, a, a[:, :700], device="gpu", memory_limit=limit)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        result = plan(a, a, a[:, :700])
    assert plan.peak_bytes <= pool.total_bytes() < plan.peak_bytes + 512 <= limit + 512
    assert_close(result, a @ (a @ a[:, :700]))


@pytest.mark.parametrize("equation", ["ab,ab->ab", "ab,ba->ab", "abc,ba->ab", "ab->a", "ab->b"])
def test_large_direct_steps(equation):
    shapes = [(1201, 1201, 3)[: len(term)] for term in equation.split("->")[0].split(",")]
    operands = [(1000 * random(*shape)).astype("int64") for shape in shapes]
    result = hs.contract(equation, *operands, device="gpu")
    np.testing.assert_array_equal(result, np.einsum(equation, *operands))


def test_residents_are_streamed_once_the_gpu_is_full(cupy):
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 2**28)
    try:
        this_machine().free_bytes("gpu0")  # a reading from before the limit would hold for a while
        count = (pool.get_limit() - pool.used_bytes()) // (8 * 2**22) + 3
        residents = [hs.put(np.full((2048, 2048), float(i))) for i in range(count)]
        for i, each in enumerate(residents):
            assert (np.asarray(hs.contract("ab->a", each, device="gpu")) == 2048 * i).all()
    finally:
        pool.set_limit(0)
    assert {each.devices for each in residents} == {("gpu0", "host"), ("host",)}


def test_residents_leave_a_gpu_that_is_full(cupy):
    pool, a = cupy.cuda.MemoryPool(), random(2048, 2048)
    pool.set_limit(size=a.nbytes)
    with cupy.cuda.using_allocator(pool.malloc):
        idle = hs.put(a, device="gpu")
        assert_close(hs.contract("ab,bc->ac", a, a, device="gpu", memory_limit="30MiB"), a @ a)
    assert idle.devices == ("host",)


def test_single_precision_is_not_tf32():
    a = random(1024, 1024).astype("float32")
    assert_close(hs.contract("ab,bc->ac", a, a, device="gpu"), a.astype(float) @ a, 1e-5)


def test_more_than_2_to_the_31_elements(cupy):
    n = 47_001
    if cupy.cuda.runtime.memGetInfo()[0] < 3 * n * n:
        pytest.skip("needs 7 GB on the GPU")
    row = cupy.arange(n).astype("uint8")
    outer = hs.contract("a,b->ab", row, row + 1, device="gpu")
    transposed = hs.contract("ab->ba", outer, device="gpu")
    for i in (0, n // 2, n - 1):
        assert (transposed[i] == row * (row[i] + 1)).all()


def test_auto_uses_each_device_where_it_wins():
    small, large = (
        hs.plan("ab,bc", (8, 8), (8, 8)),
        hs.plan("ab,bc", *[(4096, 4096)] * 2, dtype="f4"),
    )
    assert [plan.report().tasks[0].device for plan in (small, large)] == ["cpu", "gpu0"]
    assert "would finish" in small.report().tasks[0].rejected["gpu0"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_reads_results_and_uses_the_cpu():
    a = random(600, 600)
    for _ in range(3):  # the last result lies in a pinned block
        result = None
        result = hs.contract("ab->ba", a, device="gpu")
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if (hs.contract("ab->ba", result[:500]) == a[:, :500]).all() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0

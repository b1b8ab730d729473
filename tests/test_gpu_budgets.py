"""A GPU's memory: what is measured, what happens when it runs out, and very large tensors."""

import numpy as np
import pytest
from references import assert_close, random

import hybridsched as hs
from hybridsched.backends import host_memory
from hybridsched.runtime.machine import this_machine

pytestmark = pytest.mark.gpu

MIB = 2**20
ROWS, COLUMNS = 2**16 + 3, 2**15 + 1


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy")
    yield module
    module.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("dtype", ["complex64", "complex128", "float32", "int16"])
@pytest.mark.parametrize("terms, columns", [(2, 1), (1, 3), (3, 4), (5, 11)])
def test_thin_steps(dtype, terms, columns):
    def values(*shape):
        parts = (4 * random(2, *shape)).round()
        return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)

    a, b = values(181, terms, 183, 2), values(columns, 2, terms)
    for equation, operands in (("xkyl,nlk->nxy", (a, b)), ("nlk,xkyl->xny", (b, a))):
        plan = hs.plan(equation, *operands, device="gpu")
        assert dtype != "int16" or "thin" in plan.report().steps[0].kernels
        np.testing.assert_array_equal(plan(*operands), np.einsum(equation, *operands))


def test_the_pool_holds_what_was_planned(cupy):
    a, limit = random(1500, 1500), 24 * MIB
    plan = hs.plan("ab,bc,cd,da->", a, a, a, a, device="gpu", memory_limit=limit)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        result = plan(a, a, a, a)
    assert plan.peak_bytes <= pool.total_bytes() <= min(1.15 * plan.peak_bytes, limit + 512)
    assert_close(result, np.trace(np.linalg.matrix_power(a, 4)))


@pytest.fixture
def shortage(cupy, monkeypatch):
    """Makes allocations above a size fail while the GPU still reports its memory as free."""
    card = this_machine().gpu("gpu0").card
    allocate = card.allocate

    def above(most_bytes):
        monkeypatch.setattr(card, "allocate", lambda n: allocate(n if n <= most_bytes else 2**50))

    return above


def test_a_run_is_cut_smaller_until_it_fits(shortage):
    a = random(1200, 1200)
    plan = hs.plan("ab,bc->ac", a, a, device="gpu")
    assert plan.peak_bytes > 3 * MIB
    shortage(3 * MIB)
    assert_close(plan(a, a), a @ a)
    assert plan.peak_bytes <= 3 * MIB and plan.report().tasks[0].device == "gpu0"


def test_the_cpu_takes_over_from_a_full_gpu(shortage):
    a = random(1200, 1200)
    left = hs.put(a, device="gpu")
    plans = [hs.plan("ab,bc->ac", left, left, device=each) for each in ("auto", "gpu")]
    assert plans[0].report().tasks[0].device == "gpu0"
    shortage(0)
    assert_close(plans[0](left, left), a @ a)
    assert plans[0].report().tasks[0].device == "cpu"
    with pytest.raises(hs.MemoryLimitError, match="could not allocate"):
        plans[1](left, left)


def test_a_run_adapts_to_a_limit_on_the_pool(cupy):
    a, pool = random(2000, 2000), cupy.get_default_memory_pool()
    plan = hs.plan("ab,bc->ac", a, a, device="gpu")
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 16 * MIB)
    try:
        assert_close(plan(a, a), a @ a)
    finally:
        pool.set_limit(0)


def test_allocations_outside_the_pool_fail_with_our_error(cupy):
    card = this_machine().gpu("gpu0").card
    with pytest.raises(hs.MemoryLimitError), card.current():
        cupy.cuda.runtime.malloc(2**50)


@pytest.fixture(scope="module")
def huge(gpu_problem):
    """More than 2^31 small integers, as the products of a column and a row."""
    if gpu_problem:
        pytest.skip(gpu_problem)
    machine = this_machine()
    if min(machine.free_bytes("cpu"), machine.free_bytes("gpu0")) < 30 * 2**30:
        pytest.skip("needs 30 GiB on the host and on the GPU")
    column, row = (np.arange(n, dtype="float32") % m for n, m in ((ROWS, 7), (COLUMNS, 5)))
    array = np.empty((ROWS, COLUMNS), "float32")
    repeated = np.multiply.outer(column[:7], row)
    for i in range(7):
        host_memory.copy(
            array[i::7], np.broadcast_to(repeated[i], array[i::7].shape), machine.cpu.team
        )
    return array, column, row


@pytest.mark.parametrize("resident", [False, True], ids=["streamed", "resident"])
def test_more_than_2_to_the_31_elements(cupy, huge, resident):
    array, column, row = huge
    factor = np.arange(COLUMNS * 40, dtype="float32").reshape(COLUMNS, 40) % 3
    if resident:
        array = cupy.asarray(column)[:, None] * cupy.asarray(row)
    options = {"device": "gpu", "memory_limit": None if resident else "1GiB"}
    sums = hs.contract("ab->a", array, **options)
    np.testing.assert_array_equal(cupy.asnumpy(sums), column * row.sum())
    total = hs.contract("ab->", array, dtype="float64", **options)
    assert float(total) == float(column.sum()) * float(row.sum())
    product = hs.contract("ab,bc->ac", array, factor, **options)
    np.testing.assert_array_equal(cupy.asnumpy(product), np.multiply.outer(column, row @ factor))
    transposed = hs.contract("ab->ba", array, **options)
    for i in (1, COLUMNS // 2, COLUMNS - 2, COLUMNS - 1):
        np.testing.assert_array_equal(cupy.asnumpy(transposed[i]), row[i] * column)

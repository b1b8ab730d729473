"""Contractions of block tensors through the public functions."""

import gc
import itertools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from block_strategies import (
    HEFF,
    assert_close,
    dense_product,
    hamiltonian,
    networks,
    random_tensor,
    stored_hamiltonian,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import hybridsched as hs
from hybridsched.planning.blocks import skeleton
from hybridsched.runtime.calls import recent
from hybridsched.runtime.contracting import own_types

FEW = settings(max_examples=settings.default.max_examples // 3)


def check(case, found):
    dtype = np.result_type(*case.dense)
    assert found.dtype == dtype
    assert isinstance(found, np.generic if case.equation.endswith(">") else hs.BlockTensor)
    assert_close(found, case.expected(), dtype)
    if isinstance(found, hs.BlockTensor):  # the result keeps the symmetry that it claims
        hs.BlockTensor.from_blocks(found.blocks(), found.legs, found.total)


@given(networks(), st.booleans(), st.sampled_from(["auto", "greedy", "none"]))
def test_equals_einsum(device, case, resident, optimize):
    operands = [hs.put(x, device) for x in case.operands] if resident else case.operands
    check(case, hs.contract(case.equation, *operands, device=device, optimize=optimize))


@FEW
@given(networks(sizes=(1, 4, 9, 14), most_operands=3, most_labels=4))
def test_larger_blocks_equal_einsum(device, case):
    check(case, hs.contract(case.equation, *case.operands, device=device))


@FEW
@given(networks(sizes=(0, 3, 9, 14), most_operands=3, most_labels=4), st.booleans())
def test_cut_to_a_third_of_its_memory(device, one_thread, case, resident):
    operands = [hs.put(x, device) for x in case.operands] if resident else case.operands
    limit = max(hs.plan(case.equation, *operands, device=device).peak_bytes // 3, 16384)
    plan = hs.plan(case.equation, *operands, device=device, memory_limit=limit)
    check(case, plan(*operands))
    assert plan.peak_bytes <= limit


@FEW
@given(
    st.lists(networks(dtypes=("float64", "complex128")), max_size=5),
    st.booleans(),
    st.sampled_from([None, 8192]),
)
def test_many_at_once_equal_einsum(device, cases, resident, limit):
    put = (lambda x: hs.put(x, device)) if resident else (lambda x: x)
    items = [(case.equation, *map(put, case.operands)) for case in cases]
    results = hs.contract_many(
        [*items, ("a,a->", [1, 2], [3, 4])], device=device, memory_limit=limit
    )
    assert results.pop() == 11
    for case, found in zip(cases, results, strict=True):
        check(case, found)


@pytest.mark.parametrize("memory_limit", [None, "40KiB"])
def test_many_at_once_share_their_launches(device, memory_limit):
    batch = [hamiltonian([2, size, 9, 3]) for size in range(5, 11)]
    items = [(HEFF, *each) for each in batch]
    results = hs.contract_many(items, device=device, memory_limit=memory_limit)
    for tensors, found in zip(batch, results):
        assert_close(found, dense_product(tensors))
    ((_, call),) = recent[next(reversed(recent))]
    launches = call.batch.work.tiling(call.binding.schedule.routes[0].device.profile).launches
    assert len(launches) < len(batch) < len(call.batch.work.skeleton.steps)


@pytest.mark.parametrize("resident", [False, True])
def test_stored_hamiltonian_product(device, resident):
    tensors, expected = stored_hamiltonian()
    operands = [hs.put(each, device) for each in tensors] if resident else tensors
    found = hs.contract(HEFF, *operands, device=device)
    assert abs(found.to_dense() - expected).max() < 1e-12
    assert found.devices == ("gpu0" if resident and device == "gpu" else "host",)
    assert (found.legs, found.total) == (tensors[1].legs, tensors[1].total)


def test_unsorted_sectors(device):
    leg, rng = hs.Leg([1, -1, 0], [2, 1, 3]), np.random.default_rng(0)
    a, dense_a = random_tensor(rng, [leg, leg.dual()], total=[0], kept=1)
    dense_b = random_tensor(rng, [leg, leg.dual()], total=[1], kept=1)[1]
    b = hs.BlockTensor.from_dense(dense_b, [[1, 1, -1, 0, 0, 0]] * 2, [1, -1], 1)
    found = hs.contract("ab,bc->ac", a, b, device=device)
    assert found.total == (1,) and (dense_a @ dense_b).any()
    assert_close(found, dense_a @ dense_b)


def test_no_matching_blocks_give_zeros(device):
    leg = hs.Leg([0, 1], [2, 3])
    a = hs.BlockTensor.from_blocks({(0, 0): np.ones((2, 2))}, [leg, leg.dual()])
    b = hs.BlockTensor.from_blocks({(1, 1): np.ones((3, 3))}, [leg, leg.dual()])
    for left in (a, hs.put(a, device), hs.BlockTensor.from_blocks({}, a.legs)):
        product = hs.contract("ab,bc->ac", left, b, device=device)
        assert np.array_equal(product.to_dense(), np.zeros((5, 5)))
        assert hs.contract("ab,ba->", left, b, device=device) == 0
    assert hs.plan("ab,bc->ac", a, b).multiply_adds == 0


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (hs.Leg([0, 2, 1], [2, 1, 3]), "position 2 has charge -1 in operand 0 but 2 in operand 1"),
        (hs.Leg([0, -1, 1], [2, 2, 2]), "sector 1 has size 1 in operand 0 but 2 in operand 1"),
        (hs.Leg([0, -1, 1], [2, 1, 4]), "sector 2 has size 3 in operand 0 but 4 in operand 1"),
        (hs.Leg([0], [1]), "extent is 6 in operand 0 but 1 in operand 1"),
        (hs.Leg([0, -1, 1], [2, 1, 3], -1), "both have direction -1 in operands 0 and 1"),
        (hs.Leg([0, 2, 1], [2, 1, 3], 1, 3), r"is U\(1\) in operand 0 but Z_3 in operand 1"),
        (hs.Leg.plain([3, 3]), "sector 0 has size 2 in operand 0 but 3 in operand 1"),
    ],
)
def test_legs_that_disagree(other, message):
    leg = hs.Leg([0, -1, 1], [2, 1, 3])
    a, b = (hs.BlockTensor.random(legs) for legs in ([leg, leg.dual()], [other, other.dual()]))
    with pytest.raises(hs.InputError, match=f"index 'j'.*{message}"):
        hs.contract("ij,jk->ik", a, b)
    with pytest.raises(hs.InputError, match=f"contraction 1: .*index 'j'.*{message}"):
        hs.contract_many([("ij,jk->ik", a, a), ("ij,jk->ik", a, b)])


def test_other_bad_calls():
    a = hs.BlockTensor.random([hs.Leg([0, 1], [2, 3]), hs.Leg([0, 1], [2, 3], -1)])
    for call, message in (
        (lambda: hs.contract("ab,bc->ac", a, a, out=np.empty((5, 5))), "takes no out"),
        (lambda: hs.contract("ab,b->a", a, np.ones(1)), "size 1 in operand 1 but 5"),
        (lambda: hs.contract("abc,bc->a", a, a), r"shape \(5, 5\), so 2 axes"),
        (lambda: hs.contract("ab,bc->ac", a, a, dtype=int), "cannot hold"),
        (lambda: hs.contract("ab,bc->ac", a, a, memory_limit=64), "raise memory_limit"),
        (lambda: hs.contract_many(["ab,bc->ac", a, a]), "item 0 is not a tuple"),
        (lambda: hs.plan("ab,bc->ac", (5, 5), (5, 5))(a, a), "planned as dense"),
        (lambda: hs.plan("ab,bc->ac", a, a)(a), "takes 2 operands"),
    ):
        with pytest.raises(hs.InputError, match=message):
            call()


def test_a_dense_vector_keeps_the_charges_and_a_dense_matrix_loses_them():
    leg = hs.Leg.from_charges([1, 0, 1, -1])
    a, values = hs.BlockTensor.random([leg, leg.dual()], 1, seed=0), np.arange(16.0).reshape(4, 4)
    scaled, mixed = hs.contract("ab,b->ab", a, values[1]), hs.contract("ab,bc->ac", a, values)
    assert (scaled.legs, scaled.total, mixed.total) == (a.legs, (1,), ())
    assert_close(scaled, a.to_dense() * values[1])
    assert_close(mixed, a.to_dense() @ values)


def test_a_dense_matrix_takes_only_the_blocks_that_it_fills():
    leg = hs.Leg(range(300), [1] * 300)
    t, shift = hs.BlockTensor.random([leg, leg.dual()], seed=0), np.eye(300, k=1, dtype=int)
    plan = hs.plan("ab,bc,cd,de,ef", t, np.eye(300), t, np.eye(300), t)
    for dense, total in ((np.eye(300), (0,)), (shift, (-2,)), (shift + shift.T, ())):
        expected = np.linalg.multi_dot([t.to_dense(), dense] * 2 + [t.to_dense()])
        operands = t, dense, t, dense, t
        for found in (
            plan(*operands),
            hs.contract("ab,bc,cd,de,ef", *operands),
            *hs.contract_many([("ab,bc,cd,de,ef", *operands)]),
        ):
            assert found.total == total and len(found.blocks()) < 900
            assert_close(found, expected)


def test_an_operand_without_blocks_does_not_spoil_the_path():
    bond, spin = hs.Leg(range(-3, 4), [2] * 7), hs.Leg([-1, 1], [1, 1])
    site = hs.BlockTensor.random([bond, spin, bond.dual()], seed=0)
    kets = [x for i in range(30) for x in (site, [("up", i), i, ("up", (i + 1) % 30)])]
    bras = [x for i in range(30) for x in (site.conj(), [("low", i), i, ("low", (i + 1) % 30)])]
    bras[-2] = hs.BlockTensor.from_blocks({}, site.conj().legs)
    assert hs.contract(*kets, *bras, []) == 0


def test_an_empty_operand_may_lie_elsewhere(device):
    leg = hs.Leg([0, 1], [0, 2])
    full = hs.put(hs.BlockTensor.random([leg, leg.dual()]), device)
    empty = hs.BlockTensor.from_blocks({(0, 0): np.ones((0, 0), "float32")}, full.legs)
    assert hs.contract("ab,ba", full, empty, device=device) == 0


def test_optimal_means_optimal_for_these_very_sizes():
    def path(*sizes):
        legs = [hs.Leg.plain([size] * 2) for size in sizes]
        tensors = map(hs.BlockTensor.zeros, itertools.pairwise(legs))
        return hs.plan("ab,bc,cd", *tensors, optimize="optimal").path[0]

    assert (path(9, 10, 10, 10), path(10, 10, 10, 9)) == ((0, 1), (1, 2))


def test_a_loop_with_new_sizes_keeps_a_bounded_memory(monkeypatch):
    monkeypatch.setattr(recent, "_most_bytes", 2**20)
    tracemalloc.start()
    gc.disable()
    try:
        for size in range(40):
            leg = hs.Leg.plain([1] * 19 + [size + 20])
            hs.contract("ab,bc->ac", *[hs.BlockTensor.zeros([leg, leg])] * 2)
            if size == 9:
                settled = tracemalloc.get_traced_memory()[0]
        assert tracemalloc.get_traced_memory()[0] < settled + 2**20
    finally:
        gc.enable()
        tracemalloc.stop()


def test_a_plan_that_regroups_pickles():
    split, whole = hs.Leg([0, 0], [1, 1]), hs.Leg([0], [2])
    a, b = (hs.BlockTensor.random([leg, leg.dual()]) for leg in (split, whole))
    assert_close(
        pickle.loads(pickle.dumps(hs.plan("ab,bc", a, b)))(a, b), a.to_dense() @ b.to_dense()
    )


def test_the_path_follows_the_blocks_not_the_extents():
    """Densely, a times b is far the cheaper start; but b and c hardly meet."""
    wide, narrow = hs.Leg.plain([20] * 10), hs.Leg.plain([40])
    a, b = hs.BlockTensor.random([narrow, wide]), hs.BlockTensor.random([wide, wide])
    c = hs.BlockTensor.from_blocks({(0, 0): np.ones((20, 1))}, [wide, hs.Leg.plain([1, 999])])
    plan = hs.plan("ij,jk,kl->il", a, b, c)
    assert hs.plan("ij,jk,kl->il", a.shape, b.shape, c.shape).path == [(0, 1), (0, 1)]
    assert plan.path == [(1, 2), (0, 1)]
    assert plan.multiply_adds == 200 * 20 + 40 * 200
    assert_close(plan(a, b, c), a.to_dense() @ b.to_dense() @ c.to_dense())


def test_a_network_of_many_tensors(device):
    bond, spin = hs.Leg([-1, 0, 1], [2, 3, 2], modulus=3), hs.Leg([0, 1], [1, 2], modulus=3)
    sites = [hs.BlockTensor.random([bond, spin, bond.dual()], seed=i) for i in range(7)]
    arguments, transfer = [], np.eye(49)
    for i, site in enumerate(sites):
        arguments += [site, [("up", i), i, ("up", (i + 1) % 7)]]
        arguments += [site.conj(), [("down", i), i, ("down", (i + 1) % 7)]]
        transfer = transfer @ np.einsum("asb,csd->acbd", *[site.to_dense()] * 2).reshape(49, 49)
    assert hs.contract(*arguments, [], device=device) == pytest.approx(np.trace(transfer), 1e-12)


def test_new_sizes_reuse_the_matching(device, monkeypatch):
    plan = hs.plan(HEFF, *hamiltonian([3, 8, 12, 8, 3]), device=device)
    monkeypatch.setattr(skeleton, "match", None)
    for sizes in ([2, 9, 13, 7, 4], [0, 11, 14, 0, 5]):
        tensors = hamiltonian(sizes)
        assert_close(hs.contract(HEFF, *tensors, device=device), dense_product(tensors))
        assert_close(plan(*tensors), dense_product(tensors))


def test_a_growing_bond_gets_the_path_that_suits_it():
    few, many = hs.Leg.plain([6, 6]), hs.Leg.plain([10, 10])

    def path(size):
        leg = hs.Leg.plain([size, size])
        pairs = (leg, many), (many, many), (many, few)
        return hs.plan("ij,jk,kl->il", *map(hs.BlockTensor.zeros, pairs)).path[0]

    assert [path(size) for size in (4, 9, 4)] == [(0, 1), (1, 2), (0, 1)]


def test_a_plan_pickles_prints_and_takes_other_dtypes(device):
    real, other = hamiltonian([2, 5, 3]), hamiltonian([4, 1, 3, 2], complex)
    plan = pickle.loads(pickle.dumps(hs.plan(HEFF, *real, device=device)))
    for tensors in (real, other, [*real[:2], *other[2:4], real[4]]):
        assert_close(plan(*tensors), dense_product(tensors))
    report = plan.report()
    assert report.shape == (10, 2, 2, 10) and "pairs" in str(plan)
    assert sum(step.multiply_adds for step in report.steps) == plan.multiply_adds > 0


def test_a_loop_feeds_its_results_back(device):
    tensors = hamiltonian([3, 8, 5])
    operands = [hs.put(each, device) for each in tensors]
    plan, kept, expected = hs.plan(HEFF, *operands, device=device), [], []
    for _ in range(5):
        operands[1] = plan(*operands) / 50
        tensors[1] = dense_product(tensors) / 50
        kept.append(operands[1])
        expected.append(tensors[1])
    for pair in zip(kept, expected):
        assert_close(*pair)


def test_threads_share_a_plan(device):
    tensors = [hs.put(each, device) for each in hamiltonian([5, 30, 21])]
    plan, expected = hs.plan(HEFF, *tensors, device=device), dense_product(tensors)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: plan(tensors[0] * i, *tensors[1:]), range(24)))
    for i, found in enumerate(results):
        assert_close(found, i * expected)


@pytest.mark.parametrize("resident", [False, True])
def test_a_step_beyond_the_budget_is_cut(device, resident):
    tensors, shares = hamiltonian([10, 40, 50, 20]), []
    operands = [hs.put(each, device) for each in tensors] if resident else tensors
    limit = hs.plan(HEFF, *operands, device=device).peak_bytes // 8
    plan = hs.plan(HEFF, *operands, device=device, memory_limit=limit)
    assert_close(plan(*operands, progress=shares.append), dense_product(tensors))
    assert plan.peak_bytes <= limit and len(shares) > 4 and shares[-1] == 1


def test_the_projected_memory_is_what_the_cpu_takes():
    tensors = hamiltonian([20, 60, 70, 30])
    whole = hs.plan(HEFF, *tensors, device="cpu").peak_bytes
    plan = hs.plan(HEFF, *tensors, device="cpu", memory_limit=whole // 4)
    output = plan(*tensors).nbytes
    tracemalloc.start()
    plan(*tensors)
    taken = tracemalloc.get_traced_memory()[1] - output
    tracemalloc.stop()
    assert plan.peak_bytes / 2 < taken < plan.peak_bytes + 100_000  # Python's own objects


@pytest.mark.gpu
@pytest.mark.parametrize("resident", [False, True])
def test_the_gpu_keeps_within_the_limit(resident):
    import cupy

    tensors, limit = hamiltonian([20, 60, 70, 30]), 400_000
    operands = [hs.put(each, "gpu") for each in tensors] if resident else tensors
    held, totals = {}, []

    class Counter(cupy.cuda.MemoryHook):
        name = "counter"

        def malloc_postprocess(self, mem_size, mem_ptr, **_):
            held[mem_ptr] = mem_size
            totals.append(sum(held.values()))

        def free_postprocess(self, mem_ptr, **_):
            held.pop(mem_ptr, None)

    plan = hs.plan(HEFF, *operands, device="gpu", memory_limit=limit)
    with Counter():
        found = plan(*operands)
    assert_close(found, dense_product(tensors))
    assert plan.report().tasks[0].pieces > 4
    assert max(totals) <= limit + resident * found.nbytes + 8 * 512  # the pool rounds sizes up


def test_a_hopeless_budget_is_refused():
    a = hs.BlockTensor.zeros([hs.Leg.plain([2000])] * 2)
    with pytest.raises(hs.MemoryLimitError, match="more than 4,096 pieces"):
        hs.plan("ab,bc,cd->ad", a, a, a, memory_limit=4000)


def test_a_forced_device_as_the_first_block_contraction_of_a_process():
    leg = hs.Leg([0, 1], [2, 3])
    t = hs.put(hs.BlockTensor.random([leg, leg.dual()], seed=0))
    own_types.discard(type(t))
    square = hs.contract("ab,bc->ac", t, t, device="cpu")
    np.testing.assert_allclose(square.to_dense(), t.to_dense() @ t.to_dense())

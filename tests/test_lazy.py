"""Lazy arrays in the caller's process."""

import copy
import gc
import pickle
import tracemalloc
import weakref
from dataclasses import replace

import dask
import dask.array as da
import h5py
import lazy_cases
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from references import assert_close, random

import hybridsched as hs
from hybridsched.runtime import placement, spill
from hybridsched.runtime.lazy import local


def product(a, b, **options):
    return hs.contract("ab,bc->ac", a, b, **options)


@settings(max_examples=60)
@given(case=lazy_cases.graphs())
def test_graphs_agree_with_numpy(device, case):
    case.check(hs.compute(*case.roots, device=device, cluster=False))


def test_any_budget_grain_or_number_of_devices_gives_the_same_result(device, monkeypatch):
    usable = placement.usable_devices
    monkeypatch.setattr(local, "_TRIVIAL_MULTIPLY_ADDS", 0)

    @settings(max_examples=60)
    @given(
        lazy_cases.graphs(sides=(7, 20)),
        st.sampled_from([None, 5000, 12_000, 40_000]),
        st.sampled_from([1e-9, 2e-5, 1e-4]),
        st.integers(0, 3),
    )
    def check(case, limit, grain_s, cores):
        def devices(options):
            cpu = usable(replace(options, device="cpu"))[0]
            return [*usable(options), *(replace(cpu, name=f"cpu{i}") for i in range(cores))]

        with pytest.MonkeyPatch.context() as patch:
            lazy_cases.treat_as_large(patch, grain_s)
            patch.setattr(placement, "usable_devices", devices)
            plan = hs.plan(*case.roots, device=device, memory_limit=limit)
            results = plan()
        case.check(results if len(case.roots) > 1 else [results])
        assert plan.peak_bytes <= (limit or np.inf)

    check()


def test_common_subexpressions_run_once():
    a, b = random(30, 30), random(30, 30) + 1
    first, again = product(hs.lazy(a), b), hs.contract("jk,ij->ik", b, hs.lazy(a))
    plan = hs.plan(first + 2 * hs.contract("ab->ba", again), product(first.conj(), 3 * again))
    assert_close(plan()[1], 3 * (a @ b) @ (a @ b))
    assert 2 * 30**3 <= plan.multiply_adds < 2.2 * 30**3


@pytest.mark.gpu
def test_sums_and_shared_arrays_stay_on_the_gpu():
    arrays = [random(1500, 1500) + i for i in range(4)]
    shared = product(hs.lazy(arrays[0]), arrays[1])
    plan = hs.plan(sum(i * product(shared, x) for i, x in enumerate(arrays, 1)), device="gpu")
    assert_close(plan(), arrays[0] @ arrays[1] @ sum(i * x for i, x in enumerate(arrays, 1)))
    moved = {"copy in": 0, "compute": 0, "copy out": 0}
    for event in plan.timeline().events:
        moved[event.lane] += event.nbytes
    assert moved["copy out"] == arrays[0].nbytes and moved["copy in"] < 6.1 * arrays[0].nbytes


def test_dask_functions(tmp_path):
    a, computed = random(6, 6), []
    source = da.from_array(a, chunks=4).map_blocks(lambda x: computed.append(x.size) or x, meta=a)
    v = product(hs.lazy(source), a)
    w = v + 2 * hs.contract("ab->ba", v)
    expected = a @ a + 2 * (a @ a).T
    assert dask.is_dask_collection(w) and not computed
    found = dask.compute({"w": w, "others": [v, hs.lazy(a)]})[0]
    assert sum(computed) == a.size
    assert_close(found["w"], expected)
    assert_close(np.array(found["others"]), np.array([a @ a, a]))
    for made in (w.persist(), dask.persist(w)[0]):
        computed.clear()
        assert_close((made + made).compute(), 2 * expected)
        assert not computed
    assert_close(dask.compute(w, optimize_graph=False)[0], expected)
    assert_close(w.compute(scheduler="sync"), expected)
    assert_close(dask.optimize(w)[0].compute(), expected)
    assert_close(dask.delayed(np.trace)(w).compute(), np.trace(expected))
    assert_close(dask.compute(w, source.sum())[1], a.sum())
    names = sorted(dask.utils.key_split(key) for key in w.__dask_graph__())
    assert names == ["array", "array", "contract", "contract", "sum", "sum"]


def test_visualize():
    pytest.importorskip("graphviz")
    from dask.dot import to_graphviz

    v = product(hs.lazy(np.eye(2)), np.ones((2, 2)))
    assert to_graphviz(dict((v + v).__dask_graph__())).source.count("label=contract") == 1


def test_an_unevenly_chunked_dask_array_as_both_operands(device):
    a = random(37, 53)
    x = hs.lazy(da.from_array(a, chunks=((1, 20, 16), (50, 2, 1))))
    for limit in (None, "8KiB"):
        assert_close(
            hs.contract("ik,jk->ij", x, x, device=device, memory_limit=limit).compute(), a @ a.T
        )


def test_files_in_and_out(device, tmp_path):
    a = random(90, 90)
    np.save(tmp_path / "a.npy", a)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("g/a", data=a, chunks=(7, 40), compression="gzip")
    zarr.create_array(tmp_path / "a.zarr", data=a, chunks=(32, 32))
    sources = [tmp_path / "a.npy", f"{tmp_path}/a.h5:/g/a", tmp_path / "a.zarr"]
    u, v, w, x = map(hs.lazy, [*sources, np.load(sources[0], mmap_mode="r")])
    result, expected = product(u, v) - hs.contract("aa,bc->cb", w, x), a @ a - np.trace(a) * a.T
    for name in ("r.npy", "a.h5:/r", "r.zarr", "a.npy"):
        saved = result.compute(f"{tmp_path}/{name}", device=device, memory_limit="48KiB")
        assert_close(np.asarray(saved), expected)
    assert_close(np.load(tmp_path / "a.npy"), expected)
    hs.contract("ab,bc->ac", a, a, out=tmp_path / "direct.npy")
    assert_close(np.load(tmp_path / "direct.npy"), a @ a)
    assert not list(tmp_path.glob(".*"))


def test_out_may_be_an_input_strided_or_wider():
    a, b = random(300, 300), random(300, 300) + 1
    expected, wide = a @ b + a, np.zeros((300, 600), complex)[:, ::2]
    total = product(hs.lazy(a), b) + a
    first, second, third = hs.compute(
        total, total, total, out=[wide, a, None], memory_limit="256KiB"
    )
    assert first is wide and second is a and not np.shares_memory(third, a)
    for each in (first.real, second, third):
        assert_close(each, expected)


def test_a_failed_run_leaves_the_file_alone(tmp_path):
    np.save(tmp_path / "r.npy", [1.0])
    broken = da.ones((4, 4)).map_blocks(lambda x: 1 / 0, meta=np.empty(0))
    with pytest.raises(ZeroDivisionError):
        product(hs.lazy(broken), np.eye(4)).compute(tmp_path / "r.npy")
    assert np.load(tmp_path / "r.npy") == 1 and len(list(tmp_path.iterdir())) == 1


def test_intermediates_beyond_the_budget_wait_on_disk(monkeypatch):
    a, limit, spilt, on_disk = random(300, 300) / 17, 4 * 2**20, [], spill.on_disk
    monkeypatch.setattr(spill, "on_disk", lambda *x: spilt.append(x) or on_disk(*x))
    powers, expected = [hs.lazy(a)], [a]
    for _ in range(24):
        powers.append(product(powers[-1], a))
        expected.append(expected[-1] @ a)
    total = sum(product(x, y) for x, y in zip(powers, powers[::-1]))
    plan = hs.plan(total, device="cpu", memory_limit=limit)
    tracemalloc.start()
    result = plan()
    peak_bytes = tracemalloc.get_traced_memory()[1] - result.nbytes
    tracemalloc.stop()
    assert_close(result, 25 * expected[-1] @ a)
    assert len(spilt) > 12 and peak_bytes < limit


def test_long_chains_need_no_recursion():
    x = one = hs.lazy(np.ones(2))
    for _ in range(1500):
        x = hs.contract("a,a->a", x, one) + one
    assert list(pickle.loads(pickle.dumps(x)).compute()) == [1501, 1501]


def test_arithmetic_follows_numpy():
    small, half = np.arange(100, 104, dtype=np.int8), np.full(4, 0.1, np.float16)
    flags, none = np.array([True, False, True, False]), np.empty((0, 4))
    for function in (
        lambda u, *_: u(small) / 8 + 2 * u(small),
        lambda u, *_: small - u(half) * np.float16(3),
        lambda u, *_: u(flags) + flags[::-1],
        lambda u, *_: -u(small.astype(np.uint8)) * u(np.array(3, np.uint8)),
        lambda u, *_: u(np.array(2.0, np.float32)) + 1,
        lambda u, *_: 2 * u(none),
        lambda u, contract: contract("ab,ac->bc", u(none), none) + np.eye(4),
    ):
        found, expected = function(hs.lazy, hs.contract).compute(), function(np.asarray, np.einsum)
        assert type(found) is type(expected) and found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=2e-3)


def test_residents_and_other_entry_points(device):
    a = random(200, 200)
    held = hs.put(a, device)
    v, eager = hs.contract_many([("ab,bc->ac", hs.lazy(held), held), ("ab->ba", a)], device=device)
    assert isinstance(v, hs.Lazy) and isinstance(eager, np.ndarray)
    assert_close(hs.plan("ab,bc->ac", v, a)(), a @ a @ a)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda u: u + np.ones(3), r"shapes \(2, 2\) and \(3,\)"),
        (lambda u: u * u, "use contract"),
        (lambda u: u / 0, "other than 0"),
        (lambda u: bool(u), "no truth value"),
        (lambda u: product(u, np.ones((3, 3))), "size 2 in operand 0"),
        (lambda u: product(u, "a.npy"), "operand 1 is text"),
        (lambda u: product(u, hs.BlockTensor.random([hs.Leg([0], [2])] * 2)), "cannot be lazy"),
        (lambda u: hs.lazy("missing.npy"), "missing.npy"),
        (lambda u: hs.compute(u, 3), "argument 1 is of type int"),
        (lambda u: hs.compute(u, u, out=np.ones((2, 2))), "each of the 2 results"),
        (lambda u: u.compute(np.ones((2, 2), int)), "cannot hold"),
        (lambda u: u.compute(memory="1GiB"), "no option 'memory'"),
        (lambda u: u.compute(scheduler="sync", device="cpu"), "cannot go with"),
        (
            lambda u: hs.contract("a,b,c->abc", *[hs.lazy(np.ones(10**5))] * 3).compute(),
            "give a file",
        ),
        (lambda u: hs.contract("ab,bc,cd->ad", u, u, u).compute(memory_limit=8), "at least"),
    ],
)
def test_refusals(wrong, message):
    with pytest.raises(hs.InputError, match=message):
        wrong(hs.lazy(np.eye(2)))


def test_large_factors_stay_with_their_operands(device):
    u = hs.lazy(np.full((4, 4), 1e12, "f4")) / 1e12
    assert hs.contract("ab,bc,cd,da->", u, u, u, u).compute(device=device) == pytest.approx(256)
    tiny, huge = np.full(4, 1e-20, "f4"), np.full((4, 2), 1e30, "f4")
    scaled = 1e-30 * hs.contract("a,ab->b", hs.lazy(tiny), huge)
    np.testing.assert_allclose(scaled.compute(device=device), 4e-20, 1e-5)


def test_the_least_budget_that_is_named_works(device):
    a = random(5, 5)
    total = product(hs.lazy(a), a) + hs.contract("ab->ba", hs.lazy(a)) + 2 * hs.lazy(a)
    for name in ("memory_limit", "host_limit")[: 1 + (device == "cpu")]:
        with pytest.raises(hs.MemoryLimitError, match=f"raise {name} to") as refusal:
            total.compute(device=device, **{name: 1})
        least = int(str(refusal.value).split()[-1])
        assert_close(total.compute(device=device, **{name: least}), a @ a + a.T + 2 * a)
        with pytest.raises(hs.MemoryLimitError):
            total.compute(device=device, **{name: least - 1})


def test_copies_and_persisted_arrays_are_their_own():
    a, calls = np.ones(3), iter(range(99))
    u = hs.lazy(a)
    old = copy.deepcopy(u)
    a += 1
    assert list((u - old).compute()) == [1, 1, 1]
    counting = da.zeros(1).map_blocks(lambda x: x + next(calls), meta=a)
    fresh, kept = hs.lazy(counting), hs.lazy(counting.persist())
    assert kept.compute() == kept.compute() != fresh.compute()


def test_two_results_cannot_share_a_file(tmp_path):
    u = hs.lazy(np.ones(2))
    with pytest.raises(hs.InputError, match="2 results have"):
        hs.compute(u, 2 * u, out=[tmp_path / "r.h5", f"{tmp_path}/r.h5:result"])
    assert not list(tmp_path.iterdir())


def test_operands_and_results_go_without_the_collector():
    gc.disable()
    try:
        a = random(300, 300)
        result = (2 * product(hs.lazy(a), a) + a).compute()
        references = [weakref.ref(a), weakref.ref(result)]
        del a, result
        assert not any(each() is not None for each in references)
    finally:
        gc.enable()

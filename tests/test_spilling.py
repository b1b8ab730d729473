"""Resident tensors that exceed a budget wait in host memory and on disk."""

import contextlib
import functools
import gc
import tracemalloc

import numpy as np
import psutil
import pytest

import hybridsched as hs
from hybridsched.apps import mps

KIB = 2**10
LEG = hs.Leg([0, 1], [64, 64])
TENSOR = 64 * KIB
LIMIT, MODEL = 160 * KIB, mps.xxz(60)


def tensors(count, device="cpu"):
    """Each is only on that device."""
    made = (hs.BlockTensor.random([LEG, LEG.dual()], seed=seed) for seed in range(count))
    return [1 * hs.put(each, device) for each in made]


def places(held):
    return [
        "gpu" if "gpu0" in x.devices else "disk" if x._data._is_on_disk else "host" for x in held
    ]


def assert_intact(held):
    for found, expected in zip(held, tensors(len(held))):
        np.testing.assert_array_equal(found.to_dense(), expected.to_dense())


def plain(state):
    """With no resident tensors, which one run would leave on a GPU or on disk for the next."""
    copies = [hs.BlockTensor.from_blocks(x.blocks(), x.legs) for x in state.tensors]
    return mps.State(state.sites, copies, state.schmidt)


@functools.cache
def rough_state():
    settings = {"sweeps": 2, "noise": 1e-6, "tolerance": 0, "lanczos_steps": 3, "device": "cpu"}
    return plain(mps.dmrg(MODEL, mps.neel(MODEL), [12, 32], None, **settings)[1])


def ground_state(device, **options):
    """Without noise, whose effect depends on the signs that rounding gives to singular vectors."""
    settings = {"sweeps": 1, "noise": 0, "lanczos_steps": 3, "device": device}
    return mps.dmrg(MODEL, rough_state(), [32], None, **settings | options)


@functools.cache
def unlimited(device):
    energy, state = ground_state(device)
    assert state.run.spilt_bytes == {"host": 0, "disk": 0}
    return (
        energy,
        state.entropy(),
        sum(5 * 8 * x.legs[0].sizes @ x.legs[0].sizes for x in state.tensors),
    )


@contextlib.contextmanager
def pool_readings():
    """What CuPy's pool has handed out since the start, after each allocation."""
    import cupy

    gc.collect()
    pool, readings = cupy.get_default_memory_pool(), []
    before = pool.used_bytes()

    def allocate(nbytes):
        memory = pool.malloc(nbytes)
        readings.append(pool.used_bytes() - before)
        return memory

    cupy.cuda.set_allocator(allocate)
    try:
        yield readings
    finally:
        cupy.cuda.set_allocator(pool.malloc)


def test_what_is_needed_last_goes_to_disk_once():
    held, loop = tensors(6), hs.Loop("order", "cpu", host_limit=4 * TENSOR)
    assert loop.arrange(held[:1], [None, *held[:0:-1]], TENSOR) is None
    assert places(held) == ["host"] * 3 + ["disk"] * 3
    loop.arrange(held[-1:], held[:-1], TENSOR)
    assert places(held) == ["disk"] + ["host"] * 2 + ["disk"] * 3
    assert loop.spilt_bytes == {"host": 0, "disk": 4 * TENSOR}
    assert_intact(held)


def test_memory_is_really_given_up():
    tensors(1)
    tracemalloc.start()
    try:
        held = tensors(20)
        before = tracemalloc.get_traced_memory()[0]
        hs.Loop("freed", "cpu", host_limit=2 * TENSOR).arrange([], held, 0)
        assert before - tracemalloc.get_traced_memory()[0] > 17 * TENSOR
    finally:
        tracemalloc.stop()


def test_a_tensor_that_is_no_longer_listed_leaves_first():
    held, loop = tensors(4), hs.Loop("forgotten", "cpu", host_limit=3 * TENSOR)
    loop.arrange(held[1:2], [], 0)
    loop.arrange(held[:1], held[2:], 0)
    assert places(held) == ["host", "disk", "host", "host"]


def test_views_of_one_buffer_count_and_leave_together(device):
    (t,) = tensors(1, device)
    views = hs.contract_many([("ab,bc->ac", t, t)] * 8, device=device)[:2]
    loop = hs.Loop("views", device, memory_limit=6 * TENSOR)
    loop.arrange([t], views, 0)
    assert set(places(views)) == {"disk" if device == "cpu" else "host"}
    assert views[1].to_dense() == pytest.approx(t.to_dense() @ t.to_dense())


def test_many_tensors_share_few_files_that_go_with_them():
    gc.collect()
    held, process = [hs.put(np.full(1000, float(i))) for i in range(600)], psutil.Process()
    loop, before = hs.Loop("files", "cpu", host_limit=1), process.num_fds()
    loop.arrange([], held, 0)
    assert before < process.num_fds() < before + 20
    assert all((np.asarray(each) == i).all() for i, each in enumerate(held))
    del held
    assert process.num_fds() <= before


def test_a_folder_that_refuses_loses_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("HYBRIDSCHED_SCRATCH", str(tmp_path / "missing"))
    held = tensors(2)
    with pytest.raises(hs.InputError, match="HYBRIDSCHED_SCRATCH"):
        hs.Loop("refused", "cpu", host_limit=1).arrange([], held, 0)
    assert_intact(held)


@pytest.mark.gpu
def test_three_tiers():
    held = tensors(8, "gpu")
    loop = hs.Loop("tiers", "gpu", memory_limit=5 * TENSOR, host_limit=2 * TENSOR)
    assert loop.arrange(held[:1], held[:0:-1], 0) == 5 * TENSOR // 4
    assert places(held) == ["gpu"] * 3 + ["host"] * 2 + ["disk"] * 3
    assert loop.spilt_bytes == {"host": 2 * TENSOR, "disk": 3 * TENSOR}
    loop.arrange(held[-1:], held[-2::-1], 0)
    assert places(held) == ["gpu"] * 2 + ["host"] * 2 + ["disk"] * 3 + ["gpu"]
    written = loop.spilt_bytes
    loop.arrange(held[:1], held[:0:-1], TENSOR)
    assert places(held)[-1] == "disk" and loop.spilt_bytes == written
    assert_intact(held)


def test_dmrg_with_environments_beyond_the_budget(device, caplog, one_thread):
    expected, entropy, environment_bytes = unlimited(device)
    energy, state = ground_state(device, memory_limit=LIMIT)
    assert environment_bytes > 3 * LIMIT and not caplog.records
    assert state.run.spilt_bytes["disk"] > environment_bytes
    assert energy == pytest.approx(expected, abs=1e-9)
    assert state.entropy() == pytest.approx(entropy, abs=1e-6)


@pytest.mark.gpu
def test_dmrg_keeps_the_gpu_within_the_budget(tmp_path):
    expected, kept = unlimited("gpu")[0], []
    options = {"callback": kept.append, "checkpoint": tmp_path / "run", "checkpoint_s": 0}
    with pool_readings() as readings:
        energy, state = ground_state("gpu", memory_limit=LIMIT, host_limit="1GiB", **options)
    assert LIMIT / 2 < max(readings) <= LIMIT
    assert state.run.spilt_bytes["host"] > LIMIT and not state.run.spilt_bytes["disk"]
    assert energy == pytest.approx(expected, abs=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize(("noise", "steps", "phase"), [(1e-4, 3, 1j), (0, 20, 1)])
def test_the_tightest_budget_that_is_accepted_holds(noise, steps, phase):
    model = mps.xxz(12)
    model.add(0.1 * phase, "Sp", 5, "Sm", 6)
    model.add(0.1 * np.conj(phase), "Sm", 5, "Sp", 6)
    start = plain(mps.dmrg(model, mps.neel(model), 32, device="cpu")[1])
    options = {"sweeps": 1, "noise": noise, "lanczos_steps": steps, "device": "gpu"}
    run = functools.partial(mps.dmrg, model, start, 32, **options)
    expected, limit = run()[0], 128 * KIB
    while True:
        with contextlib.suppress(hs.MemoryLimitError), pool_readings() as readings:
            assert run(memory_limit=limit)[0] == pytest.approx(expected, abs=1e-9 + noise)
            break
        assert max(readings, default=0) <= limit < 2048 * KIB
        limit += limit // 8
    assert max(readings) <= limit


def test_two_sites_that_do_not_fit(device, caplog):
    model = mps.xxz(8)
    run = functools.partial(mps.dmrg, model, mps.neel(model), 16, noise=0, memory_limit="64KiB")
    if device == "gpu":
        with pytest.raises(hs.MemoryLimitError, match=r"need [\d,]+ bytes.* is 65,536"):
            run(device=device, lanczos_steps=200)
    else:
        assert run(device=device, lanczos_steps=200)[0] == pytest.approx(-3.374932598688)
        assert caplog.text.count("is 65,536; raise memory_limit") == 1


def test_bad_arguments():
    with pytest.raises(hs.InputError, match="host_limit"):
        mps.dmrg(MODEL, mps.neel(MODEL), 8, host_limit="lots")
    with pytest.raises(hs.InputError, match="nbytes"):
        hs.Loop("bad").arrange([], [], -1)
    with pytest.raises(hs.InputError, match="'cpu' or 'gpu'"):
        hs.Loop("bad").arrange([], [], 0, device="auto")

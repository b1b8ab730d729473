"""Discovery, worker profiles, stored records and host memory."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import DATA, circuit
from strategies import values

import hybridsched as hs
from hybridsched.backends import host_memory, native
from hybridsched.backends.cpu import blas, permute
from hybridsched.backends.cpu.batched_blas import batched
from hybridsched.backends.gpu.tables import render
from hybridsched.backends.threads import Team
from hybridsched.cost.records import profile_from_record, profile_to_record
from hybridsched.model.program import Gemm, Loop
from hybridsched.model.units import parse_bytes
from hybridsched.planning import paths
from hybridsched.planning.arena import Arena
from hybridsched.runtime import hardware, path_cache
from hybridsched.runtime.machine import Machine
from hybridsched.runtime.worker_profiles import choose_gpus, lay_out, read_profile


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/cpu.max": "250000 100000",
                "job/step/cpu.max": "max 100000",
                "job/step/memory.max": "max",
                "job/memory.max": "1000",
                "job/memory.current": "700",
                "job/memory.stat": "anon 500\ninactive_file 200",
            },
        ),
        (
            "4:cpu,cpuacct:/outside\n3:memory:/outside",
            {
                "cpu/cpu.cfs_quota_us": "250000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "500",
            },
        ),
    ],
)
def test_container_limits(tmp_path, membership, files):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    groups = hardware.Cgroups(tmp_path, tmp_path / "self")
    assert (groups.cores(), groups.memory()) == (2.5, (1000, 500))


def test_visible_devices_end_at_the_first_bad_entry():
    assert hardware.visible_ids("2, GPU-ab12,7,1", 4) == ("2", "GPU-ab12")
    assert hardware.visible_ids("-1", 4) == ()
    found = hardware.Gpus(("2", "3"))
    assert (choose_gpus(1, found), choose_gpus([1, 1], found)) == (["2"], ["3", "3"])
    with pytest.raises(hs.DeviceError, match="this machine has 2"):
        choose_gpus(3, found)


@given(st.integers(1, 200), st.integers(0, 8), st.none() | st.integers(1, 20))
def test_workers_never_oversubscribe(cores, gpus, cpu_workers):
    ids = list(map(str, range(gpus)))
    specs = lay_out(cores, ids, cpu_workers, read_profile("cpu"), read_profile("gpu"))
    threads = sum(int(spec.environment["OPENBLAS_NUM_THREADS"]) for spec in specs)
    assert threads == max(cores, len(specs))
    assert [x.environment["CUDA_VISIBLE_DEVICES"] for x in specs if x.kind == "gpu"] == ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cores_per_worker: 0", "from 1"),
        ("cores: 4", "cores is not a setting"),
        ("memory_share: 80", "at most 1"),
        ("format_version: 2", "format_version 2"),
        ("[", "cannot be read"),
    ],
)
def test_bad_profiles(tmp_path, text, message):
    (tmp_path / "cpu.yaml").write_text(text)
    with pytest.raises(hs.InputError, match=message):
        hs.Cluster(profiles=tmp_path)


def test_profile_values_stay_as_typed(tmp_path):
    text = 'Cores_Per_Worker:\u00a0"4"\r\nenvironment:\r\n  A: no\r\n  B: 007\r\n  C:\r\n'
    (tmp_path / "cpu.yaml").write_text(text, encoding="utf-16")
    profile = read_profile("cpu", tmp_path)
    assert (profile.cores_per_worker, profile.memory_share) == (4, 0.8)
    assert profile.environment == {"A": "no", "B": "007", "C": ""}


def test_stored_formats_of_version_1():
    record = json.loads((DATA / "calibration_v1.json").read_text())
    assert json.loads(json.dumps(profile_to_record(profile_from_record(record)))) == record
    assert profile_from_record(record | {"format_version": 2}) is None
    assert profile_from_record(record | {"direct": {"sizes": [1], "seconds": [0]}}) is None
    path = json.loads((DATA / "path_v1.json").read_text())
    assert path_cache.path_from_record(path, 4) == paths.Found(((1, 2), (0, 4), (3, 5)), 0.5, (2,))
    assert path_cache.path_from_record(path, 5) is None


def test_a_damaged_calibration_is_measured_again_and_then_kept():
    path = Machine().calibration_path("cpu")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"format_version": 1, "kind": "cp')
    first = Machine().profile("cpu")
    assert profile_to_record(Machine().profile("cpu")) == profile_to_record(first)


def test_a_searched_path_is_stored(steady_search, monkeypatch):
    monkeypatch.setattr("hybridsched.planning.effort._REUSE_SEARCH_S", 0.5)
    arguments, _ = circuit()
    plan = hs.plan(*arguments, device="cpu")
    assert plan.multiply_adds < hs.plan(*arguments, optimize="greedy").multiply_adds
    monkeypatch.setattr(path_cache, "_found", {})
    monkeypatch.setattr(paths, "first_path", None)
    assert hs.plan(*arguments, device="cpu").path == plan.path


@pytest.mark.parametrize(
    ("text", "nbytes"), [("2GiB", 2**31), (" 1.5 kb", 1500), ("1e3", 1000), (4e6, 4_000_000)]
)
def test_sizes(text, nbytes):
    assert parse_bytes(text) == nbytes


@given(st.lists(st.tuples(st.integers(1, 20_000), st.booleans())))
def test_live_intermediates_never_overlap(requests):
    arena, live = Arena(), []
    for nbytes, frees in requests:
        offset = arena.take(nbytes)
        assert offset + nbytes <= arena.nbytes
        assert all(offset + nbytes <= at or at + size <= offset for at, size in live)
        live.append((offset, nbytes))
        if frees:
            arena.give(*live.pop(nbytes % len(live)))


def test_a_block_is_reused_only_after_its_last_view():
    pool, shape, dtype = host_memory.HostPool(2**24), (2**18,), np.dtype(float)
    view = pool.empty(shape, dtype)[:1]
    address = view.ctypes.data
    other = pool.empty(shape, dtype)
    assert other.ctypes.data != address
    del view
    assert pool.empty(shape, dtype).ctypes.data == address
    pool.close()
    assert pool.idle_bytes == 0


@pytest.mark.parametrize("start", [0, 1, 63])
def test_streamed_copies_at_any_alignment(start):
    source = np.random.default_rng(0).integers(1, 255, (3, 6_000_011), np.uint8)
    room = np.zeros((3, 6_000_100), np.uint8)
    host_memory.copy(room[:, start : start + source.shape[1]], source, Team(2, "test"))
    assert np.count_nonzero(room) == source.size
    assert (room[:, start : start + source.shape[1]] == source).all()


@pytest.mark.parametrize("threads", ["blas", "ours", "numpy"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
def test_large_permutations_on_each_kind_of_thread(monkeypatch, threads, dtype):
    if threads == "ours":
        monkeypatch.setattr(permute, "run_on_blas_threads", lambda *_: False)
    elif threads == "numpy":
        monkeypatch.setattr(native, "loops", lambda: None)
    a = np.random.default_rng(0).integers(0, 100, (131, 3, 67, 101)).astype(dtype)[::-1]
    out = np.zeros((101, 3, 131, 67), dtype)
    hs.contract("abcd->dbac", a, out=out, device="cpu")
    np.testing.assert_array_equal(out, a.transpose(3, 1, 0, 2))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize("dtype", ["bool", "int8", "complex128"])
def test_kernels_compile_for_an_old_card(tmp_path, dtype):
    (tmp_path / "k.cu").write_text(render(np.dtype(dtype)))
    subprocess.run(["nvcc", "-arch=sm_75", "-cubin", "k.cu"], cwd=tmp_path, check=True)
    assert b"permute" in (tmp_path / "k.cubin").read_bytes()


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("equation", ["zak,zkb->zab", "kza,zybk->yzab", "zak,kb->zab"])
def test_a_batch_on_the_threads_of_blas(equation, dtype):
    if blas.spawner(2) is None:
        pytest.skip("this BLAS has no threads to lend")
    sizes, rng = {"z": 5, "y": 2, "a": 7, "b": 3, "k": 40}, np.random.default_rng(0)
    terms = equation.replace("->", ",").split(",")
    a, b, c = (values(rng, [sizes[x] for x in term], dtype) for term in terms)

    def loop(label):
        arrays = zip(terms, (a, b, c))
        steps = (dict(zip(term, x.strides)).get(label, 0) // x.itemsize for term, x in arrays)
        return Loop(sizes[label], *steps)

    gemm = Gemm(*map(loop, "abk"), tuple(loop(x) for x in "yz" if x in equation))
    assert batched(gemm, a.dtype, 2)(a, b, c)
    np.testing.assert_allclose(c, np.einsum(equation, a, b), atol=300 * np.finfo(dtype).eps)
    with blas.limited_blas(1):
        assert not batched(gemm, a.dtype, 2)(a, b, c)

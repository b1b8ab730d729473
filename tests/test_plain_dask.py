"""Clusters that Dask started, whose workers know nothing of us."""

import os

import dask
import distributed
import numpy as np
import pytest
from distributed import Client, LocalCluster
from references import assert_close, random
from waiting import until

import hybridsched as hs
from hybridsched.runtime import adoption

LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}
NO_GPU = {"env": {"CUDA_VISIBLE_DEVICES": ""}}
WITHOUT_US = "import sys; sys.modules['hybridsched'] = None"


def in_threads(**options):
    return LocalCluster(processes=False, **LOOPBACK | options)


def products(count=6, side=700):
    arrays = [random(side, side) + number for number in range(count)]
    lazies = [hs.contract("ab,bc->ac", hs.lazy(a), a) for a in arrays]
    return sum(lazies), sum(a @ a for a in arrays)


def devices_of(connection):
    return [member.device for member in connection._members("auto")[0]]


def test_each_thread_is_a_device_within_the_workers_limit():
    limit = 2 * 2**30
    options = {"n_workers": 1, "threads_per_worker": 2, "memory_limit": limit}
    with LocalCluster(**options, **LOOPBACK, **NO_GPU) as cluster, hs.connect(cluster) as ours:
        total, expected = products()
        job = ours.submit(total)
        assert_close(job.result(60), expected)
        assert {task.device for task in job.report().tasks} == {"cpu-0.0", "cpu-0.1"}
        devices = devices_of(ours)
        assert [device.profile.threads for device in devices] == [1, 1]
        assert sum(device.memory_bytes for device in devices) < 0.6 * limit
        call = ours.call(os.getpid)
        assert call.result(60) != os.getpid()
        assert "left" not in str(call.report())
        with pytest.raises(hs.DeviceError, match="hides every GPU"):
            ours.submit("a", [1.0], device="gpu")


def test_dask_computes_lazy_arrays_on_its_only_thread():
    options = {"n_workers": 1, "threads_per_worker": 1}
    with LocalCluster(**options, **LOOPBACK, **NO_GPU) as cluster, Client(cluster) as client:
        total, expected = products(3, 100)
        assert_close(dask.compute(total)[0], expected)
        assert_close(client.compute(2 * total).result(60), 2 * expected)
        assert "hybridsched" in next(iter(client.scheduler_info()["workers"].values()))


@pytest.mark.parametrize("protocol", ["tcp://", "inproc://"])
def test_workers_that_are_threads_of_this_process(protocol, monkeypatch):
    # Dask's inproc takes its host only in this way, and would otherwise ask the network for one.
    monkeypatch.setattr(distributed.comm.inproc.global_manager, "_ip", "127.0.0.1")
    options = {"n_workers": 2, "threads_per_worker": 1, "protocol": protocol}
    options |= {"host": None} if protocol == "inproc://" else {}
    with in_threads(**options) as cluster, Client(cluster) as client, hs.connect(client) as ours:
        total, expected = products(4, 500)
        assert_close(ours.submit(total, device="cpu").result(60), expected)
        a = random(200, 200)
        assert_close(ours.submit("ab,bc", ours.put(a), a, device="cpu").result(60), a @ a)
        assert_close(dask.compute(total)[0], expected)


def test_a_worker_that_joins_takes_up_a_running_job():
    with in_threads(n_workers=1, threads_per_worker=1) as cluster, hs.connect(cluster) as ours:
        tall = np.ones((100_000, 8))
        options = {"optimize": False, "memory_limit": "8MiB"}
        job = ours.submit("ak,bk,al,bl->", tall, tall, tall, tall, **options)
        cluster.scale(2)
        until(lambda: len(cluster.workers) == 2 and cluster.workers[1].state.executing)
        job.cancel()


def test_an_adaptive_cluster_starts_a_worker_for_the_first_job():
    with in_threads(n_workers=0, threads_per_worker=1) as cluster, hs.connect(cluster) as ours:
        with pytest.raises(hs.ClusterError, match="no worker has joined"):
            ours.submit("a->", [1.0])
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        assert ours.submit("a->", [1.0, 2.0]).result(60) == 3


def test_a_worker_without_hybridsched_is_named():
    options = {"n_workers": 1, "threads_per_worker": 1, "preload": [WITHOUT_US]}
    with (
        LocalCluster(**options, **LOOPBACK) as cluster,
        hs.connect(cluster) as ours,
        pytest.raises(hs.ClusterError, match=r"127.0.0.1:\d+: hybridsched cannot be imported"),
    ):
        ours.submit("a", [1.0])


def test_a_gpu_goes_to_one_worker():
    with in_threads(n_workers=3, threads_per_worker=1) as cluster, Client(cluster) as client:
        first, second, third = client.nthreads()

        def claim(address, *gpus):
            return client.run_on_scheduler(adoption._claim, address, gpus)

        assert claim(first, "b", "a") == claim(first, "b", "a") == 0
        assert claim(second, "b", "a") == 1
        assert claim(third, "a", "b") is None


def test_protocol_is_checked_before_anything_starts():
    with pytest.raises(hs.InputError, match="'tcp' or 'ucx'"):
        hs.Cluster(protocol="udp")


@pytest.mark.gpu
def test_one_of_the_plain_workers_takes_the_gpu():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    options = {"n_workers": 2, "threads_per_worker": 2, "env": {"CUDA_VISIBLE_DEVICES": visible}}
    with LocalCluster(**options, **LOOPBACK) as cluster, hs.connect(cluster) as ours:
        assert sorted(device.kind for device in devices_of(ours)) == ["cpu", "cpu", "gpu"]
        total, expected = products(3, 100)
        for kind in ("gpu", "cpu"):
            job = ours.submit(total, device=kind)
            assert_close(job.result(120), expected)
            assert {task.device[:3] for task in job.report().tasks} == {kind}
        with pytest.raises(hs.DeviceError, match="another worker has taken"):
            ours.call(hs.put, 0.0, "gpu", device="cpu").result(60)


def test_a_file_beyond_a_plain_workers_limit_passes_in_pieces(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", float, (1_000_000, 80))
    rows[::1000] = 1
    del rows
    options = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": "550MB"}
    with LocalCluster(**options, **LOOPBACK, **NO_GPU) as cluster, hs.connect(cluster) as ours:
        before, x = ours.client.run(os.getpid), hs.lazy(tmp_path / "rows.npy")
        assert (ours.submit("ki,kj->ij", x, x).result(60) == 1000).all()
        assert ours.client.run(os.getpid) == before

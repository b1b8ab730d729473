"""Functions, and scans of MPS runs, as jobs on real clusters."""

import functools
import os
import signal
import sys
import threading
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
from waiting import until

import hybridsched as hs
from hybridsched import linalg
from hybridsched.apps import mps
from hybridsched.apps.mps.jobs import on_cluster
from hybridsched.apps.mps.scans import checked
from hybridsched.cost.profile import NOMINAL_CPU, Device, linear_curve
from hybridsched.runtime import functions
from hybridsched.scheduling.router import Snapshot, route


@pytest.fixture(scope="module")
def cluster():
    """The last test takes one of its workers."""
    with hs.Cluster(cpu_workers=2, gpus=0) as cluster:
        yield cluster


def worker_of(job):
    return job.report().tasks[0].device


def test_matmul_of_arrays_and_of_lists(cluster):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (2, 50, 4, 4)) * 1.0
    np.testing.assert_array_equal(linalg.matmul(a, b, cluster=cluster), a @ b)
    out = np.empty_like(a)
    assert linalg.matmul(hs.lazy(a), b, out, cluster=cluster) is out
    np.testing.assert_array_equal(out, a @ b)
    left, right = [x[: i % 5] for i, x in enumerate(a)], [x.T[:, i % 3 :] for i, x in enumerate(b)]
    for values in (left, [hs.put(x) for x in left], [*left[:-1], hs.lazy(left[-1])]):
        results = linalg.matmul(values, right, cluster=cluster)
        np.testing.assert_equal([*map(np.asarray, results)], [*map(np.matmul, left, right)])


def test_a_function_gets_copies_of_its_arguments(cluster):
    for n in (3, 300):  # in the graph, and in shared memory
        a = np.arange(n * n, dtype=float).reshape(n, n)
        expected = 2 * a @ a
        job = cluster.call(lambda x, by: by * hs.contract("ab,bc->ac", x, x), a, by=2, name="χ² x2")
        a[...] = 0
        np.testing.assert_allclose(job.result(60), expected)
        assert job.result().flags.writeable
    assert (job.status, job.progress, repr(job)) == ("finished", 1, "<Job finished: χ² x2>")
    assert job.report().tasks[0].actual_s > 0 and "would finish" in str(job.report())
    assert cluster.call(functools.partial(dict, device=1, name=2)).result(30) == {
        "device": 1,
        "name": 2,
    }
    prefixes = cluster.client.run_on_scheduler(
        lambda dask_scheduler: [*dask_scheduler.task_prefixes]
    )
    assert "call-dict-cpu" in prefixes


def test_short_jobs_avoid_the_worker_of_a_long_one(cluster, tmp_path):
    gate = tmp_path / "open"
    long = cluster.call(until, gate.exists, serial_s=100)
    short = [cluster.call(time.sleep, 0.03) for _ in range(4)]
    assert all(job.wait(30) for job in short)
    assert worker_of(long) not in map(worker_of, short)
    gate.touch()
    long.result(30)
    gate.unlink()
    jobs = [cluster.call(until, gate.exists) for _ in range(6)]
    gate.touch()
    assert all(job.wait(30) for job in jobs)
    assert sorted(map(worker_of, jobs)) == ["cpu0"] * 3 + ["cpu1"] * 3


def test_heavy_jobs_queue_for_a_gpu_and_light_ones_do_not():
    card = replace(NOMINAL_CPU, kind="gpu", gemm={"float64": linear_curve(1e-5, 2e13)})
    devices = (Device("cpu0", NOMINAL_CPU, 2**30), Device("gpu0", card, 2**30))
    for multiply_adds, expected in ((1e9, "cpu0"), (1e14, "gpu0")):
        parcel = functions.pack(print, (), {}, None, multiply_adds, 1.0, False)
        assert route(parcel.graph, Snapshot(devices, {"gpu0": 60.0})).devices == {expected}


def test_errors(cluster):
    with pytest.raises(hs.InputError, match="size 2 in operand 0"):
        cluster.call(hs.contract, "a,a", np.ones(2), np.ones(3)).result(30)
    with pytest.raises(hs.ClusterError, match="ZeroDivisionError") as caught:
        cluster.call(divmod, 1, 0).result(30)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(hs.ClusterError, match="SystemExit"):
        cluster.call(sys.exit, 3).result(30)
    with pytest.raises(hs.ClusterError, match="result cannot be sent back"):
        cluster.call(lambda: threading.Lock()).result(30)
    with pytest.raises(hs.DeviceError, match="hides every GPU"):
        cluster.call(lambda: hs.put(0.0, device="gpu")).result(30)
    for arguments, keywords, message in (
        ([3], {}, "must be callable"),
        ([print, threading.Lock()], {}, "cannot be sent to a worker"),
        ([print], {"serial_s": float("nan")}, "serial_s must be"),
        ([print], {"multiply_adds": -1}, "multiply_adds must be"),
        ([print], {"device": "gpu"}, "no GPU worker"),
    ):
        with pytest.raises(hs.InputError, match=message):
            cluster.call(*arguments, **keywords)


def test_a_cancelled_function_keeps_no_arrays(cluster, tmp_path):
    def work(monitor):
        array = np.ones(1000)
        weakref.finalize(array, (tmp_path / "freed").touch)
        while True:
            monitor(0.5), time.sleep(0.01)

    job = cluster.call(work, monitored=True)
    until(lambda: job.progress)
    job.cancel()
    until((tmp_path / "freed").exists, 5)


def test_a_monitored_function_shows_progress_and_stops(cluster, tmp_path):
    def endless(monitor):
        try:
            until(lambda: monitor(0.25))
        except hs.JobCancelledError:
            (tmp_path / "stopped").touch()

    job = cluster.call(endless, monitored=True)
    until(lambda: job.progress == 0.25)
    assert job.status == "running"
    job.cancel()
    until((tmp_path / "stopped").exists)
    with pytest.raises(hs.JobCancelledError):
        job.result()


def dimer(jz):
    model = mps.xxz(2, jz)
    return {"model": model, "state": mps.neel(model)}


@pytest.mark.parametrize("as_jobs", [False, True])
def test_a_scan_keeps_its_order_and_survives_failures(cluster, as_jobs):
    def record(step):
        step.records.append(os.getpid())

    runs = [{"t": 0.5}, {"t": 1.0, "callback": lambda _: 1 / 0}, {"t": 1.5}, {"t": 1, "order": 3}]
    with pytest.warns(RuntimeWarning, match="run [13] failed"):
        first, broken, second, refused = mps.scan(
            mps.tebd, runs, cluster if as_jobs else None, **dimer(1.0), dt=0.5, callback=record
        )
    assert "division by zero" in str(broken) and isinstance(refused, hs.InputError)
    for state, t in ((first, 0.5), (second, 1.5)):
        assert state.expect("Sz")[0] == pytest.approx(np.cos(t) / 2)
        assert len(state.run.records) == 2 * t and (os.getpid() in state.run.records) != as_jobs


def test_ground_states_as_jobs(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [{**dimer(jz), "checkpoint": f"{jz}.npz"} for jz in (0.0, 1.0, 2.0)]
    found = mps.scan(mps.dmrg, runs, cluster, max_bond=4)
    assert [energy for energy, _ in found] == pytest.approx([-0.5, -0.75, -1.0])
    assert len(list(tmp_path.glob("*.npz"))) == 3
    assert mps.dmrg(**dimer(3.0), max_bond=4, cluster=cluster)[0] == pytest.approx(-1.25)


def test_scans_that_are_refused(tmp_path):
    common = {**dimer(1.0), "dt": 0.1, "t": 0.1}
    twins = [{"checkpoint": tmp_path / "a"}, {"checkpoint": f"{tmp_path}/./a"}]
    for function, runs, message in (
        (print, [{}], "mps.tebd or mps.dmrg"),
        (mps.tebd, {"t": 1}, "list of dicts"),
        (mps.tebd, [{}, {"steps": 3}], "run 1: .*steps"),
        (mps.tebd, twins, "runs 0 and 1 would overwrite"),
        (mps.tebd, [{"order": 3}], "order"),
    ):
        with pytest.raises(hs.InputError, match=message):
            mps.scan(function, runs, **common)


def test_a_cancelled_run_stops_at_its_next_step(cluster, tmp_path):
    mark = tmp_path / "running"
    run = {**dimer(1.0), "dt": 0.1, "t": 1e5, "callback": lambda _: mark.touch()}
    job = on_cluster(cluster, mps.tebd, *checked(mps.tebd, run))
    until(lambda: job.progress > 0)
    assert mark.exists() and job.report().tasks[0].name == "tebd"
    job.cancel()
    until(
        lambda: (
            not any(
                cluster.client.run(lambda dask_worker: dask_worker.state.executing_count).values()
            )
        )
    )


def test_closing_lets_a_monitored_function_save_its_work(tmp_path):
    def work(monitor):
        try:
            while True:
                (tmp_path / "started").touch(), monitor(), time.sleep(0.01)
        finally:
            time.sleep(0.5), (tmp_path / "saved").touch()

    with hs.Cluster(cpu_workers=1, gpus=0) as own:
        own.call(work, monitored=True)
        until((tmp_path / "started").exists)
    assert (tmp_path / "saved").exists()


@pytest.mark.gpu
def test_each_worker_sees_only_its_own_device():
    def gpus():
        from hybridsched.runtime.machine import this_machine

        return this_machine().gpus()[0]

    with hs.Cluster(cpu_workers=1, gpus=1) as both:
        assert both.call(gpus, device="cpu").result(60) == ()
        heavy = [both.call(gpus, multiply_adds=1e15) for _ in range(3)]
        assert [job.result(60) for job in heavy] == [("gpu0",)] * 3


def test_the_job_of_a_lost_worker_moves(cluster, tmp_path):
    def first_waits(ballast):
        if not any(tmp_path.iterdir()):
            (tmp_path / str(os.getpid())).touch()
            time.sleep(60)
        return ballast.sum()

    job = cluster.call(first_waits, np.ones(10**5))
    first = worker_of(job)
    until(lambda: any(tmp_path.iterdir()))
    os.kill(int(next(tmp_path.iterdir()).name), signal.SIGKILL)
    assert job.result(60) == 10**5
    assert worker_of(job) != first and "left the cluster" in str(job.report())

"""Lazy arrays on real clusters, whose workers come, go and run out of memory."""

import json
import os
import signal
import subprocess
import sys
import time

import dask
import dask.array as da
import lazy_cases
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from references import assert_close, random
from waiting import until

import hybridsched as hs
from hybridsched.planning.formulas.sizing import Sizing
from hybridsched.runtime import roster, schedules, shared, spill
from hybridsched.runtime.jobs import gate, supplies, tasks
from hybridsched.runtime.jobs.dispatch import Dispatcher
from hybridsched.runtime.jobs.mappings import sole_writer


def product(a, b, **options):
    return hs.contract("ab,bc->ac", a, b, **options)


def pretend_elsewhere(monkeypatch):
    """The workers then share memory with each other, but not with us."""
    monkeypatch.setattr(shared, "domain", lambda: "another host")


def powers(a, count):
    """Two chains that meet at every step, and the sum that they end in."""
    made = []
    for wrap, times in ((hs.lazy, product), (np.asarray, np.matmul)):
        x, y = wrap(a), wrap(a.T)
        for _ in range(count):
            x, y = times(x, y), times(y, a)
        made.append(x + y)
    return made


def rotation(side):
    return np.linalg.qr(random(side, side))[0]


@pytest.mark.parametrize("is_remote", [False, True])
def test_any_tiling_gives_the_same_result(cluster, kind, monkeypatch, is_remote):
    lazy_cases.treat_as_large(monkeypatch, chain_s=is_remote * 0.5)
    monkeypatch.setattr(roster, "SCHEDULER_S", 0.0)
    if is_remote:
        pretend_elsewhere(monkeypatch)

    @settings(max_examples=15)
    @given(lazy_cases.graphs(sides=(20,), most_steps=6), st.sampled_from([None, 20_000]))
    def check(case, limit):
        case.check(hs.compute(*case.roots, device=kind, memory_limit=limit))

    check()


def test_files_dask_arrays_and_residents(cluster, tmp_path):
    a = random(300, 300)
    np.save(tmp_path / "a.npy", a)
    zarr.create_array(tmp_path / "a.zarr", data=a, chunks=(64, 300))
    chunked = da.from_array(a, chunks=((1, 200, 99), (290, 10)))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")[::-1]
    u, v, w, x, y = map(
        hs.lazy, (tmp_path / "a.npy", tmp_path / "a.zarr", chunked, mapped, cluster.put(a))
    )
    total = product(u, v) + hs.contract("ik,jk->ij", w, w) - product(x, y)
    expected = a @ a + a @ a.T - a[::-1] @ a
    job = cluster.submit(total, 2 * total, out=[tmp_path / "r.npy", None])
    assert_close(job.result()[1], 2 * expected)
    assert_close(np.load(tmp_path / "r.npy"), expected)
    job.timeline().save(tmp_path / "trace.json")
    assert any(
        x["ph"] == "X" for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    )
    small = cluster.submit("ab->ba", a[:3, :2], out=tmp_path / "small.npy").result()
    assert_close(small.compute(), a[:3, :2].T)
    assert_close(cluster.submit("ab,b->a", total.persist(), a[0]).result(), expected @ a[0])


def test_dask_computes_on_the_cluster(cluster):
    a = random(200, 200)
    v = product(hs.lazy(da.from_array(a, chunks=150)), a)
    w = v + 2 * hs.contract("ab->ba", v)

    def routed(dask_scheduler):
        prefixes = dask_scheduler.task_prefixes.values()
        return sum(x.state_counts["memory"] for x in prefixes if x.name.endswith(("-cpu", "-gpu")))

    for compute in (
        lambda: dask.compute(v, w)[1],
        lambda: dask.persist(w)[0].compute(),
        lambda: cluster.client.compute(w).result(),
    ):
        before = cluster.client.run_on_scheduler(routed)
        assert_close(compute(), a @ a + 2 * (a @ a).T)
        assert cluster.client.run_on_scheduler(routed) > before


def test_a_chain_of_steps_is_few_tasks(cluster, monkeypatch):
    monkeypatch.setattr(Sizing, "grain_s", 1e-9)
    monkeypatch.setattr(Sizing, "parts", lambda *_: 1)
    a = rotation(200)
    x, y = hs.lazy(a), hs.lazy(a.T)
    for _ in range(6):
        x, y = product(x, y) - y, x
    job, (x, y) = cluster.submit(x), (a, a.T)
    for _ in range(6):
        x, y = x @ y - y, x
    assert_close(job.result(), x)
    assert {each.name for each in job.report().tasks} == {"batch"}


@pytest.mark.parametrize("is_cut_alike", [True, False])
def test_a_job_starts_while_its_operands_are_copied(cluster, kind, monkeypatch, is_cut_alike):
    copy, gates, send = gate.host_memory.copy, [], Dispatcher.send

    def sent(self, ticket, name):
        gates.append(self._supplies.gate)
        self._supplies.gate = gates[-1] if is_cut_alike else gates[-1]._replace(cuts=())
        send(self, ticket, name)

    monkeypatch.setattr(supplies, "_GATED_BYTES", 0)
    monkeypatch.setattr(schedules, "cut_schedule", lambda *_, **__: None)
    monkeypatch.setattr(gate.host_memory, "copy", lambda *x: time.sleep(0.02) or copy(*x))
    monkeypatch.setattr(Dispatcher, "send", sent)
    for shift in (0, 1):  # the second finds the first one's values in its shared block
        a, b = random(200, 200, 8).astype("f4") + shift, random(200, 200) - shift
        expected = np.einsum("abk,bc->cak", a, b)
        job = cluster.submit("abk,bc->cak", a, b, device=kind, memory_limit="1MiB")
        a[...] = 0
        assert_close(job.result(), expected, 1e-6)
    assert len(gates) == 2 and all(gates)


def test_tiles_pass_between_workers_by_reference_or_over_the_network(cluster, kind, monkeypatch):
    lazy_cases.treat_as_large(monkeypatch)
    pretend_elsewhere(monkeypatch)
    total, expected = powers(rotation(400), 3)

    def received_bytes():
        job = cluster.submit(total, device=kind)
        assert_close(job.result(), expected)
        assert len({task.device for task in job.report().tasks}) == 2
        return sum(x.nbytes for x in job.timeline().events if x.lane == "copy in")

    near = received_bytes()

    def part(is_apart):
        module = tasks.shared
        module.domain, module.real = (os.getpid, module.domain) if is_apart else (module.real, None)

    cluster.client.run(part, True)
    try:
        assert received_bytes() > near or kind == "gpu"
    finally:
        cluster.client.run(part, False)
    until(lambda: not any(cluster.client.run(lambda: len(tasks._stations)).values()))


def test_a_worker_that_cannot_see_a_file_is_sent_its_range(cluster, tmp_path):
    a = random(200, 200)
    np.save(tmp_path / "hidden.npy", a)

    def hide(is_hidden):
        from hybridsched.storage import Stored

        def refuse(_):
            raise hs.InputError("cannot be seen")

        Stored.open, Stored.real = (refuse, Stored.open) if is_hidden else (Stored.real, None)

    cluster.client.run(hide, True)
    try:
        assert_close(product(hs.lazy(tmp_path / "hidden.npy"), a).compute(), a @ a)
    finally:
        cluster.client.run(hide, False)


def test_results_that_die_with_a_worker_are_made_again(monkeypatch):
    lazy_cases.treat_as_large(monkeypatch)
    pretend_elsewhere(monkeypatch)
    total, expected = powers(rotation(200), 20)

    def stall_after(count):
        run, calls = tasks.Station.run, iter(range(1000))
        tasks.Station.run = lambda *x: run(*x) if next(calls) < count else signal.pause()

    with hs.Cluster(cpu_workers=1, gpus=0) as cluster:
        (first,) = cluster.client.run(os.getpid).values()
        cluster.client.run(stall_after, 10)
        job = cluster.submit(total)
        command = [sys.executable, "-m", "hybridsched", "worker", cluster.address]
        options = ["--cpu-workers", "1", "--gpus", "0"]
        with subprocess.Popen(command + options, stdout=subprocess.PIPE) as joined:
            assert joined.stdout.readline().startswith(b"joined")
            until(lambda: 0.15 < job.progress < 1)
            os.kill(first, signal.SIGKILL)
            assert_close(job.result(60), expected)
            assert "cpu0" not in {task.device for task in job.report().tasks}
            cluster.close()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks")
def test_a_tile_has_one_writer_at_a_time():
    array, waits = spill.on_disk((4,), np.dtype(float)), []
    block = shared.reference_to(array)

    def give_up():
        waits.append(None)
        if len(waits) == 3:
            raise TimeoutError

    with sole_writer(block, 7, None):
        with sole_writer(block, 8, give_up):
            assert len(waits) == 1
        with pytest.raises(TimeoutError), sole_writer(block, 7, give_up):
            pass
    with sole_writer(block, 7, give_up):
        assert len(waits) == 4


def test_waiting_jobs_pass_a_stalled_worker_by(cluster, kind):
    a, (address, *_) = random(64, 64), sorted(cluster.client.nthreads())
    stalled = cluster.client.run(os.getpid)[address]
    os.kill(stalled, signal.SIGSTOP)
    try:
        jobs = [cluster.submit("ab,bc->ac", a * i, a, device=kind) for i in range(1, 11)]
        until(lambda: sum(job.wait(0) for job in jobs) >= len(jobs) - 2)
        assert all(job.status in ("queued", "running", "finished") for job in jobs)
    finally:
        os.kill(stalled, signal.SIGCONT)
    for i, job in enumerate(jobs, 1):
        assert_close(job.result(60), i * a @ a)

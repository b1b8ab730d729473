"""Kills, a full disk and a lost GPU, on real services."""

import contextlib
import gc
import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import pytest
from distributed import Client, WorkerPlugin
from references import assert_close, random
from serving import long_work, serving
from waiting import until

import hybridsched as hs
from benchmarks import faults
from benchmarks.served import clique
from hybridsched.backends.host_memory import Lease

STARTUP = Path(__file__).parent / "startup" / "sitecustomize.py"
ONE_CPU = "--cpu-workers", "1", "--gpus", "0"

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def saved_tasks(service, job):
    return len(list(service.state.glob(f"jobs/{job.id}/tasks/*.npy")))


def stored(service, column):
    with contextlib.closing(sqlite3.connect(service.state / "jobs.sqlite")) as database:
        return [each for (each,) in database.execute(f"SELECT {column} FROM jobs ORDER BY id")]


TASK_S = 0.4
SHORT_TASKS = f"from hybridsched.planning import graphs; graphs.LONGEST_TASK_S = {TASK_S}"


def customise(folder, monkeypatch, code):
    """Have the processes that start from now on run this first."""
    (folder / "sitecustomize.py").write_text(STARTUP.read_text() + code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def sliced(connection, tasks):
    """A job of at least so many tasks, which depends on the workers' speed, and its value."""
    for step in range(8):
        arguments, expected = long_work(1.5**step * TASK_S * tasks)
        job = connection.submit(*arguments, optimize="greedy")
        until(lambda job=job: job.info()["predicted_s"], 60)
        if len(job.report().tasks) >= tasks:
            return job, expected
        job.delete()
    pytest.fail("long work is not cut into tasks")


def test_random_kills():
    summary = faults.run(jobs=24, clients=8, kills=4, seed=1, extent=300)
    assert summary["kills"] == {"worker": 2, "server": 1, "joined worker": 1}


def test_a_sliced_job_keeps_its_slices_through_every_kind_of_end(tmp_path, monkeypatch):
    customise(tmp_path, monkeypatch, SHORT_TASKS)
    with serving(tmp_path, *ONE_CPU) as service:
        job, expected = sliced(service.connect(), 8)
        until(lambda: saved_tasks(service, job) >= 1, 60)
        service.workers()[0].kill()
        for number, saved in ((signal.SIGKILL, 2), (signal.SIGTERM, 3)):
            until(lambda saved=saved: saved_tasks(service, job) >= saved, 60)
            family = service.family()
            assert service.stop(number) == (0 if number == signal.SIGTERM else -number)
            assert not psutil.wait_procs(family, 20)[1]
            assert number == signal.SIGKILL or json.loads(*stored(service, "info"))["progress"] > 0
            service.start(waits=False)
        assert_close(job.result(120), expected)
        info, tasks = job.info(), job.report().tasks
        assert info["starts"] == 3 and 3 <= info["restored_tasks"] < len(tasks)
        ran = {event.name for event in job.timeline().events}
        assert len(ran) <= len(tasks) - info["restored_tasks"] + 2  # and the sums


def test_a_worker_killed_before_it_has_joined_is_started_again(tmp_path):
    with serving(tmp_path, *ONE_CPU, in_server=0) as service:
        connection = service.connect()
        service.stop(signal.SIGKILL)
        service.start(waits=False)
        until(service.workers)
        service.workers()[0].kill()
        assert connection.submit("a->", np.ones(3)).result(60) == 3
        assert service.process.poll() is None


class Poison(WorkerPlugin):
    """Stands for a kernel that crashes: here, that of any sum over slices."""

    def transition(self, key, start, finish, **_):
        if finish == "executing" and key[0].startswith("contract-slices"):
            os._exit(1)


def test_a_task_that_kills_every_worker_fails_only_its_job(tmp_path):
    a = random(500, 500)
    with serving(tmp_path, "--cpu-workers", "2", "--gpus", "0") as service:
        with Client(service.scheduler) as client:
            client.register_plugin(Poison())
        connection = service.connect()
        poisoned, others = connection.submit(*long_work(20)[0]), []
        while not poisoned.wait(0.3):
            others.append(connection.submit("ab,bc->ac", a, a))
        with pytest.raises(hs.ClusterError, match="failed 5 times: its worker left"):
            poisoned.result()
        assert others
        for job in others:
            assert_close(job.result(60), a @ a)


class SlowDeaths(WorkerPlugin):
    """Five times, the worker hangs in its first task and then dies. A file counts them."""

    def __init__(self, tally):
        self.tally = tally

    def transition(self, key, start, finish, **_):
        if finish == "executing" and len(deaths := self.tally.read_text() + "x") <= 5:
            self.tally.write_text(deaths)
            time.sleep(1.5 if len(deaths) in (1, 5) else 0.3)
            os._exit(1)


def test_a_worker_that_an_ended_job_has_doomed_is_not_the_next_jobs_fault(tmp_path):
    a, tally = random(50, 50), tmp_path / "deaths"
    tally.touch()
    with serving(tmp_path, *ONE_CPU, in_server=0) as service:
        with Client(service.scheduler) as client:
            client.register_plugin(SlowDeaths(tally))
        connection = service.connect()
        first = connection.submit("ab,bc->ac", a, a)
        until(tally.read_text)  # so that it is the older, and has its fifth attempt first
        second = connection.submit("ab,bc->ac", a, a)
        until(lambda: len(tally.read_text()) == 5, 60)
        first.cancel()
        assert_close(second.result(60), a @ a)


def test_a_job_that_has_killed_the_server_too_often_fails(tmp_path):
    with serving(tmp_path, "--cpu-workers", "0", "--gpus", "0") as service:
        jobs = [service.connect().submit("a->", np.ones(3)) for _ in range(2)]
        assert jobs[0].info()["waits_for"] == "a worker"
        service.stop(signal.SIGKILL)
        with sqlite3.connect(service.state / "jobs.sqlite") as database:
            database.execute("UPDATE jobs SET strikes = 10 WHERE id = ?", [jobs[0].id])
        service.start()
        with pytest.raises(hs.ClusterError, match="died 10 times"):
            jobs[0].result(30)
        assert jobs[1].status == "queued"


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "state").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", folder]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    with pytest.raises(OSError, match="No space"), (folder / "filler").open("ab", 0) as filler:
        while True:
            filler.write(bytes(4096))


def test_a_full_disk_refuses_and_fails_clearly_and_loses_nothing(tmp_path, small_disk):
    a, (arguments, _) = random(1000), long_work(2.5)
    with serving(tmp_path, *ONE_CPU) as service:
        connection = service.connect()
        kept, spare = (connection.submit("a,b->ab", a, a) for _ in range(2))
        assert kept.wait(60) and spare.wait(60)
        doomed = connection.submit(arguments[0].replace("->", ",x,y->xy"), *arguments[1:], a, a)
        fill(small_disk)
        with pytest.raises(hs.ClusterError, match="disk is too full"):
            connection.submit("a->", a)
        with pytest.raises(hs.HybridschedError, match=r"No space|disk"):
            doomed.result(90)
        assert_close(kept.result(), np.outer(a, a))
        fill(small_disk)
        spare.delete()
        (small_disk / "filler").unlink()
        assert_close(connection.submit("a->", a).result(), a.sum())
        until(lambda: "failed" in stored(service, "status"))
        service.stop(signal.SIGKILL)
        service.start()
        assert [job.status for job in connection.jobs()] == ["finished", "failed", "finished"]


def test_an_end_that_cannot_be_recorded_is_recorded_later(tmp_path):
    with serving(tmp_path, *ONE_CPU) as service:
        connection, server = service.connect(), psutil.Process(service.process.pid)
        job = connection.submit(*long_work(100)[0])
        until(lambda: job.info()["left_s"])
        limits = server.rlimit(resource.RLIMIT_FSIZE)
        server.rlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        with pytest.raises(hs.ClusterError, match="cannot be written"):
            connection.submit("a->", np.ones(3))
        job.cancel()
        assert [each.status for each in connection.jobs()] == ["cancelled"]
        assert json.loads(service.http("GET", "/health").data) == {"status": "degraded"}
        server.rlimit(resource.RLIMIT_FSIZE, limits)
        until(lambda: service.http("GET", "/health").said == {"status": "ok"})
        assert stored(service, "status") == ["cancelled"]


def test_a_file_that_changes_during_its_job_fails_the_job(tmp_path):
    (equation, first, *others), _ = long_work(2)
    np.save(path := tmp_path / "first.npy", first)
    with serving(tmp_path, *ONE_CPU, "--root", str(tmp_path)) as service:
        job = service.connect().submit(equation, hs.lazy(path), *others, by_path=True)
        until(lambda: job.info()["predicted_s"], 60)
        np.save(tmp_path / "next.npy", 2 * first)
        os.replace(tmp_path / "next.npy", path)
        with pytest.raises(hs.InputError, match=r"first\.npy: changed while the job ran"):
            job.result(60)


SLOW_DISK = """
import os, sqlite3, time, functools

class Slow(sqlite3.Connection):
    def commit(self):
        open(os.environ["COMMITTING"], "w").close()
        time.sleep(1.5)
        super().commit()

sqlite3.connect = functools.partial(sqlite3.connect, factory=Slow)
"""


def test_a_stop_while_a_job_is_being_recorded_keeps_its_upload(tmp_path, monkeypatch):
    customise(tmp_path, monkeypatch, SLOW_DISK)
    monkeypatch.setenv("COMMITTING", str(mark := tmp_path / "committing"))
    a = random(500, 500)
    with serving(tmp_path, *ONE_CPU) as service, ThreadPoolExecutor(1) as thread:
        submitted = thread.submit(service.connect().submit, "ab->b", a)
        until(mark.exists, 60)
        service.stop()
        (tmp_path / "sitecustomize.py").unlink()
        service.start()
        assert_close(submitted.result().result(60), a.sum(axis=0))
        waiting = service.connect().submit("a->", a[0], device="gpu")  # its host may rejoin yet
        assert waiting.info()["waits_for"] == "a GPU worker"


def test_long_searches_hold_up_no_submission(tmp_path):
    ring = [x for i in range(40) for x in (np.ones((2, 2)), [i, (i + 1) % 40])]
    with serving(tmp_path, "--cpu-workers", "2", "--gpus", "0") as service:
        connection = service.connect()
        jobs = [connection.submit(*ring, optimize="search:100s") for _ in range(4)]
        until(lambda: all(job.info()["waits_for"] == "its plan" for job in jobs))
        answer = service.http("POST", "/api/v1/jobs", "equation: a->\ntensors: [[1, 2]]")
        assert answer.status == 201
        assert all(job.info()["waits_for"] == "its plan" for job in jobs)


def test_a_client_gives_up_on_a_service_that_stays_away(tmp_path):
    with serving(tmp_path, "--cpu-workers", "0", "--gpus", "0") as service:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("hybridsched.remote.link._PATIENCE_S", 0.5)
            job = service.connect().submit("a->", np.ones(3))
        service.process.send_signal(signal.SIGSTOP)
        assert not job.wait(0.1)
        service.stop(signal.SIGKILL)
        assert not job.wait(0.1)
        with pytest.raises(hs.ClusterError, match=r"has not answered for 0\.5 s.*go on"):
            job.result()
        with pytest.raises(hs.ClusterError, match="no service answers"):
            hs.connect(service.url, timeout=0.2)
        service.start(waits=False)
        with hs.connect(service.url, timeout=60) as early:  # it does not listen yet
            assert early.jobs()[0].id == job.id


def lose_context():
    import cupy

    cupy.RawKernel('extern "C" __global__ void end() { asm("trap;"); }', "end")((1,), (1,), ())


@pytest.mark.gpu
def test_a_lost_gpu_context_costs_only_its_tasks(tmp_path):
    arguments, expected = long_work(10, device="gpu")
    with serving(tmp_path, "--cpu-workers", "0", "--gpus", "1") as service:
        job, (worker,) = service.connect().submit(*arguments), service.workers()
        until(lambda: job.progress > 0, 120)
        with Client(service.scheduler) as client:
            client.run(lose_context, on_error="ignore")
        assert job.status == "running"
        assert_close(job.result(150), expected)
        assert not worker.is_running()
        assert "has lost its GPU context" in service.errors.read_text()


@pytest.mark.gpu
def test_a_job_waits_for_the_kind_of_worker_that_it_needs(tmp_path):
    (equation, *tensors), value = clique(4, 220)
    only_cpu = [equation, *(each.astype(np.longdouble) for each in tensors)], value
    with serving(tmp_path, "--cpu-workers", "1", "--gpus", "1") as service:
        for kind, device, (arguments, expected) in (
            ("cpu", "auto", only_cpu),
            ("gpu", "gpu", long_work(3, device="gpu")),
        ):
            job = service.connect().submit(*arguments, device=device)
            until(lambda job=job: job.info()["left_s"], 60)
            service.workers(kind)[0].kill()
            reason = f"a {kind.upper()} worker"
            until(lambda job=job, reason=reason: job.info()["waits_for"] == reason)
            assert_close(np.float64(job.result(120)), expected)
            assert {task.device for task in job.report().tasks} == {f"{kind}0"}


def held_bytes(device):
    """On a worker."""
    if device == "gpu":
        import cupy

        return cupy.get_default_memory_pool().total_bytes()
    return sum(each.block.memory.nbytes for each in gc.get_objects() if type(each) is Lease)


def test_cancelling_frees_the_memory(tmp_path, device):
    flags = ONE_CPU if device == "cpu" else ("--cpu-workers", "0", "--gpus", "1")
    with serving(tmp_path, *flags) as service, Client(service.scheduler) as client:
        job = service.connect().submit(*long_work(100, device=device)[0])
        until(lambda: max(client.run(held_bytes, device).values()) > 2**25, 120)
        job.cancel()
        until(lambda: max(client.run(held_bytes, device).values()) < 2**25)

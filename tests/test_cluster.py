"""Real Dask clusters with real worker processes."""

import os
import signal
import subprocess
import sys
import urllib.request

import block_strategies as blocks
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from references import assert_close, circuit, hamiltonian_product, random
from strategies import blas_cases, small_cases
from waiting import until

import hybridsched as hs
from hybridsched.planning import graphs
from hybridsched.planning.blocks import graphs as block_graphs
from hybridsched.runtime import roster, schedules, shared
from hybridsched.scheduling.feedback import Ledger

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")

LONG_JOB = {"optimize": False, "memory_limit": "8MiB"}


def long_job(cluster):
    """Minutes of work on operands of a few megabytes."""
    tall = np.ones((100_000, 8))
    return cluster.submit("ak,bk,al,bl->", tall, tall, tall, tall, **LONG_JOB)


@pytest.fixture(scope="module")
def both(gpu_problem):
    """Two GPU workers, which share one GPU, and a CPU worker."""
    if gpu_problem:
        pytest.skip(gpu_problem)
    with hs.Cluster(cpu_workers=1, gpus=[0, 0]) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["cpus", pytest.param("both", marks=pytest.mark.gpu)])
def cluster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def fine_grain(monkeypatch):
    """Cut even tiny jobs, and let Dask's latency count for nothing."""
    for module in (graphs, block_graphs, schedules):
        monkeypatch.setattr(module, "least_task_s", lambda workers: 1e-7)
    monkeypatch.setattr(roster, "SCHEDULER_S", 0.0)
    monkeypatch.setattr(block_graphs, "_USEFUL_SHARE", 2)
    monkeypatch.setattr(schedules, "_LIKE_DEVICES", 1e6)
    monkeypatch.setattr(schedules, "_MIXED_DEVICES", 1e7)


def test_block_tensors(cluster):
    tensors, expected = blocks.stored_hamiltonian()
    for operands in (tensors, [cluster.put(each) for each in tensors]):
        for device in ("auto", *{each[:3] for each in names(cluster)}):
            job = cluster.submit(blocks.HEFF, *operands, device=device)
            assert abs(job.result().to_dense() - expected).max() < 1e-12
            assert job.report().shape == expected.shape and "pairs" in str(job.report())


@settings(max_examples=25)
@given(case=blocks.networks(dtypes=("float64",)))
def test_block_networks_cut_into_tasks(cluster, fine_grain, case):
    blocks.assert_close(cluster.submit(case.equation, *case.operands).result(), case.expected())


def test_groups_of_blocks_go_to_several_workers(cluster, fine_grain, monkeypatch):
    monkeypatch.setattr(Ledger, "slowdown", lambda *_: {})  # a worker that compiled looks slow
    monkeypatch.setattr(Ledger, "backlog_s", lambda *_, **__: {})
    tensors, kind = blocks.hamiltonian([20, 70, 90, 40]), max(names(cluster))[:3]
    expected = blocks.dense_product(tensors)
    tiles = cluster.submit(blocks.HEFF, *tensors, device=kind, memory_limit="1MiB")
    blocks.assert_close(tiles.result(), expected)
    sums = cluster.submit(f"{blocks.HEFF[:-6]},apqd->", *tensors, tensors[1].conj(), device=kind)
    assert sums.result() == pytest.approx(np.vdot(tensors[1].to_dense(), expected), 1e-10)
    for job, name in ((tiles, "tile"), (sums, "slices")):
        tasks = job.report().tasks
        assert {x.name for x in tasks} == {name} and len({x.device for x in tasks}) == 2


def test_known_answers(cluster):
    for arguments, expected in (circuit(), hamiltonian_product()):
        for device in ("auto", *{each[:3] for each in names(cluster)}):
            job = cluster.submit(*arguments, device=device)
            assert_close(job.result(), expected)
            assert job.status == "finished" and job.progress == 1
            assert all(task.actual_s > 0 for task in job.report().tasks)


def names(cluster):
    return [each["name"] for each in cluster.client.scheduler_info()["workers"].values()]


def test_sliced_circuit(cluster, fine_grain):
    arguments, amplitude = circuit()
    job = cluster.submit(*arguments, memory_limit="8MiB")
    assert_close(job.result(), amplitude)
    assert len(job.report().tasks) > 1 and job.report().peak_bytes <= 8 * 2**20


@pytest.mark.parametrize("remote", [False, True])
def test_any_cut_gives_the_same_result(cluster, fine_grain, monkeypatch, remote):
    if remote:
        monkeypatch.setattr(shared, "domain", lambda: "another host")

    @settings(max_examples=25)
    @given(blas_cases() | small_cases())
    def check(case):
        case.check(cluster.submit(case.equation, *case.operands).result())
        held = cluster.put(case.operands[0])
        case.check(np.asarray(cluster.submit(case.equation, held, *case.operands[1:]).result()))

    check()


def test_large_product_is_tiled_over_both_workers(cpus):
    a = random(3000, 3000)
    expected = a @ a[:, 0]
    job = cpus.submit("ab,bc->ac", a, a)
    a[...] = 0  # the job has its own copy
    assert_close(job.result()[:, 0], expected)
    tasks = job.report().tasks
    assert {task.device for task in tasks} == {"cpu0", "cpu1"}
    assert "would finish" in tasks[0].rejected["cpu1" if tasks[0].device == "cpu0" else "cpu0"]
    prefixes = cpus.client.run_on_scheduler(lambda dask_scheduler: [*dask_scheduler.task_prefixes])
    assert "contract-tile-cpu" in prefixes
    moved = cpus.client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
    assert max(moved.values()) < a.nbytes / 4


def test_independent_subtrees(cluster, fine_grain, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_TASKS", 1)
    a, b = random(500, 500), random(500, 500).T
    job = cluster.submit("ab,bc,cd,de->ae", a, a, b, b, optimize=[(0, 1), (0, 1), (0, 1)])
    assert_close(job.result(), a @ a @ b @ b)
    assert [task.name for task in job.report().tasks] == ["subtree", "subtree", "root"]


@pytest.mark.gpu
def test_put_stays_on_the_gpu(both):
    a = random(2000, 2000)
    x = both.put(a)
    jobs = [both.submit("ab,b->a", x, a[0], device="gpu")]
    jobs[0].wait()
    jobs.append(both.submit("ab,b->a", x, a[1], device="gpu"))
    assert_close(jobs[1].result(), a @ a[1])
    assert [job.report().tasks[0].bytes_in > a.nbytes for job in jobs] == [True, False]


def test_many_jobs_at_once(cpus):
    a = random(400, 400)
    jobs = [cpus.submit("ab,bc->ac", a * i, a) for i in range(1, 13)]
    for i, job in enumerate(jobs, 1):
        assert_close(job.result(), i * a @ a)


def test_idle_workers_do_not_steal_tasks(cpus, monkeypatch):
    everyone = roster.members
    monkeypatch.setattr(roster, "members", lambda workers: everyone(workers)[:1])
    a = random(1200, 1200)
    jobs = [cpus.submit("ab,bc,ca->", a, a, a) for _ in range(24)]
    assert all(job.wait(60) for job in jobs)
    assert {task.device for job in jobs for task in job.report().tasks} == {"cpu0"}


def test_cancel_frees_the_workers(cpus):
    job = long_job(cpus)
    until(lambda: job.status == "running")
    with pytest.raises(TimeoutError):
        job.result(0.01)
    job.cancel()
    assert job.status == "cancelled"
    with pytest.raises(hs.JobCancelledError):
        job.result()
    assert cpus.submit("a,a", [1, 2], [3, 4]).result(20) == 11


def test_refusals_come_from_submit(cpus):
    with pytest.raises(hs.DeviceError, match="no GPU worker: gpus=0"):
        cpus.submit("a", [1.0], device="gpu")
    with pytest.raises(hs.MemoryLimitError):
        cpus.submit("a,b,c->abc", *[np.ones(10**5)] * 3)
    with pytest.raises(hs.InputError, match="size 2 in operand 0"):
        cpus.submit("a,a", np.ones(2), np.ones(3))


def test_dashboard_answers_on_loopback(cpus):
    assert cpus.address.startswith("tcp://127.0.0.1:")
    assert cpus.dashboard_link.startswith("http://127.0.0.1:")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"Dask" in opener.open(cpus.dashboard_link).read()
    for pid in cpus.client.run(os.getpid).values():
        assert {each.laddr.ip for each in psutil.Process(pid).net_connections()} == {"127.0.0.1"}


def test_workers_join_and_die(tmp_path):
    (tmp_path / "cpu.yaml").write_text("environment: {MARK: 7}\n")
    with hs.Cluster(cpu_workers=0, gpus=0) as cluster:
        with pytest.raises(hs.ClusterError, match="no worker has joined"):
            cluster.submit("a", [1.0])
        command = [sys.executable, "-m", "hybridsched", "worker", cluster.address]
        options = ["--cpu-workers", "2", "--gpus", "0", "--profiles", tmp_path]
        with subprocess.Popen(command + options, stdout=subprocess.PIPE) as joined:
            assert joined.stdout.readline().startswith(b"joined")
            assert list(cluster.client.run(os.getenv, "MARK").values()) == ["7", "7"]
            first, second = cluster.client.run(os.getpid).values()
            a = random(3000, 3000)
            with hs.connect(cluster.address) as other:
                job = other.submit("ab,bc->ac", a, a)
                os.kill(first, signal.SIGKILL)
                assert_close(job.result(60)[:, 0], a @ a[:, 0])
            job = long_job(cluster)
            os.kill(second, signal.SIGKILL)
            with pytest.raises(hs.ClusterError):
                job.result(60)
            assert job.status == "failed"
    with pytest.raises(hs.ClusterError, match="closed"):
        cluster.submit("a", [1.0])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_script_leaves_nothing_behind(tmp_path, how):
    script, scratch = tmp_path / "no_main_guard.py", tmp_path / "tmp"
    scratch.mkdir()
    script.write_text(
        "import numpy, hybridsched as hs\n"
        "cluster, x = hs.Cluster(cpu_workers=1, gpus=0), numpy.ones((100_000, 8))\n"
        f"job = cluster.submit('ak,bk,al,bl->', x, x, x, x, **{LONG_JOB})\n"
        "print('submitted', flush=True)\n"
        "job.result()\n"
    )
    before = set(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else None
    with subprocess.Popen(
        [sys.executable, script],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == b"submitted\n"
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
    assert children
    until(lambda: not any(x.is_running() and x.status() != "zombie" for x in children), 10)
    assert before is None or set(os.listdir("/dev/shm")) <= before
    assert not list(scratch.glob("hybridsched-*/worker-*"))

"""A real service, through its Python client and its commands."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import lazy_cases
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from references import assert_close, circuit, hamiltonian_product, random
from serving import long_work, serving
from strategies import blas_cases, small_cases
from test_cli import BLOCKS, EXAMPLE, command
from waiting import until

import hybridsched as hs

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")


@pytest.fixture(scope="module")
def service(tmp_path_factory, device, gpu_problem):
    if device == "gpu" and gpu_problem:
        pytest.skip(gpu_problem)
    flags = ("--cpu-workers", "1", "--gpus", "1" if device == "gpu" else "0")
    with serving(tmp_path_factory.mktemp("service"), *flags) as service:
        yield service


@pytest.fixture
def connection(service):
    with service.connect() as connection:
        yield connection


@pytest.fixture(scope="module")
def lasting(service):
    with service.connect() as connection:
        yield connection


@pytest.fixture
def cli(service):
    return lambda *words, code=0: command(*words, "--url", service.url, code=code)


@settings(max_examples=60)
@given(small_cases() | blas_cases())
def test_all_of_einsum(lasting, device, case):
    case.check(lasting.submit(case.equation, *case.operands, device=device).result())


@settings(max_examples=25)
@given(lazy_cases.graphs())
def test_graphs(lasting, device, case):
    results = lasting.submit(*case.roots, device=device).result()
    case.check(results if len(case.roots) > 1 else [results])


def test_a_small_job_stays_in_the_server_and_a_large_one_goes_to_workers(connection, device):
    a = random(8, 8)
    small = connection.submit("ab,bc->ac", a, a, name="small")
    assert_close(small.result(), a @ a)
    assert [task.device for task in small.report().tasks] == ["server"]
    assert small.timeline().busy_s()["server"]["compute"] == small.report().actual_s
    arguments, expected = long_work(1)
    large = connection.submit(*arguments, device=device)
    assert_close(large.result(), expected)
    assert {task.device for task in large.report().tasks} == {f"{device}0"}
    assert list(large.timeline().busy_s()) == [f"{device}0"]
    assert (large.status, large.progress, connection.client) == ("finished", 1, None)


def test_a_network_of_many_tensors_with_any_labels(connection):
    arguments, expected = circuit()
    assert_close(connection.submit(*arguments, [], optimize="greedy").result(), expected)


def test_options_reach_the_plan(connection):
    a, b, c = random(3, 40), random(40, 50), random(50, 60)
    job = connection.submit("ab,bc,cd->ad", a, b, c, optimize=[(1, 2), (0, 1)], dtype="complex128")
    assert_close(job.result(), a @ b @ c)
    assert job.result().dtype == np.complex128
    assert job.report().multiply_adds == 40 * 50 * 60 + 3 * 40 * 60
    arguments, expected = long_work(0.01)
    job = connection.submit(*arguments, memory_limit="1MiB")
    assert_close(job.result(), expected)
    assert job.report().peak_bytes <= 2**20


def test_large_operands_and_results_go_by_file(connection, service, device, tmp_path):
    a, b = random(2200, 2100), random(2100, 1000)
    np.save(tmp_path / "a.npy", a)
    job = connection.submit("ab,bc->ac", hs.lazy(tmp_path / "a.npy"), b, device=device)
    assert_close(job.result(), a @ b)
    job.download(tmp_path / "c.npy")
    assert_close(np.load(tmp_path / "c.npy"), a @ b)
    folder = service.state / "jobs" / job.id
    until(lambda: [each.name for each in folder.iterdir()] == ["result-0.npy"])
    job.delete()
    assert not folder.exists()
    with pytest.raises(hs.UnknownJobError, match=job.id):
        connection.job(job.id)


def test_out_is_filled_here(connection, tmp_path):
    a, out = random(30, 30), np.zeros((30, 30), complex)
    assert connection.submit("ab,bc->ac", a, a, out=out).result() is out
    assert_close(out, a @ a)
    square = hs.contract("ab,bc->ac", hs.lazy(a), connection.put(a))
    before = len(connection.jobs())
    square.compute(tmp_path / "c.h5")
    assert len(connection.jobs()) == before + 1
    with h5py.File(tmp_path / "c.h5") as file:
        assert_close(file["result"][...], a @ a)
    with pytest.raises(hs.InputError, match="shape"):
        connection.submit("ab,bc->ac", a, a, out=out[1:])


def test_out_is_promoted_with_the_operands(connection, service):
    a, equation = np.full((2, 2), 100, np.int8), "ab,bc->ac"
    with hs.connect(service.scheduler) as cluster:
        for contract in (
            lambda out: connection.submit(equation, a, a, out=out).result(),
            lambda out: cluster.submit(equation, a, a, out=out).result(),
            lambda out: hs.contract(equation, hs.lazy(a), a, out=out),
        ):
            assert contract(np.zeros((2, 2), np.int64)).tolist() == [[20_000] * 2] * 2


def test_a_job_outlives_its_client(service):
    arguments, expected = long_work(1)
    with service.connect() as first:
        job = first.submit(*arguments, name="left alone", priority=3)
    with pytest.raises(hs.ClusterError, match="closed"):
        job.report()
    with service.connect() as second:
        assert_close(second.job(job.id).result(), expected)
        info = second.jobs(limit=1)[0].info()
    assert (info["id"], info["name"], info["priority"]) == (job.id, "left alone", 3)


def test_one_key_makes_one_job(connection):
    arguments, gate = long_work(0.5)[0], threading.Barrier(6)

    def submit(_):
        gate.wait()
        return connection.submit(*arguments, key="once/ü").id

    with ThreadPoolExecutor(6) as threads:
        (only,) = set(threads.map(submit, range(6)))
    assert connection.job(only).wait(60)
    assert connection.submit(*arguments, key="once/ü").id == only
    for other in ({"priority": 1}, {"device": "cpu"}):
        with pytest.raises(hs.InputError, match=f"belongs to job {only}"):
            connection.submit(*arguments, key="once/ü", **other)


def test_a_brief_job_passes_a_long_one_and_cancelling_frees_the_worker(connection, service, device):
    long = connection.submit(*long_work(100, device=device)[0], device=device)
    until(lambda: long.info()["left_s"] is not None)
    a = random(400, 400)
    brief = connection.submit("ab,bc->ac", a, a, device=device)
    assert_close(brief.result(30), a @ a)
    assert brief.report().tasks[0].device == f"{device}0"
    assert long.status == "running" and not long.wait(0.05)
    with pytest.raises(TimeoutError, match="still running"):
        long.result(0)
    long.cancel()
    with pytest.raises(hs.JobCancelledError):
        connection.job(long.id).result()
    assert long.report().tasks
    (worker,) = service.workers(device)
    until(lambda: worker.cpu_percent(0.2) < 25)
    until(lambda: b"\nhybridsched_admitted_bytes 0.0" in service.http("GET", "/metrics").data)
    until(lambda: not any(service.state.glob(f"jobs/{long.id}/[!d]*")))


def test_bad_input_is_refused_and_leaves_no_job(connection, device):
    a, before = random(3, 4), len(connection.jobs())
    with pytest.raises(hs.InputError, match="size 4"):
        connection.submit("ab,bc->ac", a, a)
    with pytest.raises(hs.InputError, match="priority"):
        connection.submit("ab->", a, priority=10**6)
    with pytest.raises(hs.InputError, match="data only"):
        connection.call(print)
    if device == "cpu":
        with pytest.raises(hs.DeviceError, match="no GPU worker"):
            connection.submit("ab->", a, device="gpu")
    assert len(connection.jobs()) == before


def test_commands(cli, tmp_path):
    job = json.loads(cli("submit", EXAMPLE, "--optimize", "greedy", "--json").stdout)["id"]
    said = json.loads(cli("result", job, "--out", tmp_path / "z.npy", "--json").stdout)
    exact = yaml.safe_load(EXAMPLE.read_text())["exact_partition_function"]
    assert said["result"] == np.load(tmp_path / "z.npy") == pytest.approx(exact, 1e-10)
    newest = json.loads(cli("jobs", "--json").stdout)[0]
    assert (newest["id"], newest["name"], newest["status"]) == (job, EXAMPLE.name, "finished")
    assert "why not elsewhere" in cli("jobs", job).stdout
    assert cli("cancel", job).stdout == f"{job}: finished\n"
    cli("delete", job)
    assert "there is no job" in cli("result", job, code=2).stderr


def test_commands_with_blocks_and_other_formats(cli, connection, tmp_path):
    job = cli("submit", BLOCKS, "--name", "\x1b[2J\nname").stdout.strip()
    cli("result", job, "--out", tmp_path / "blocks.npz")
    assert_close(hs.load(tmp_path / "blocks.npz").to_dense(), hamiltonian_product()[1])
    assert_close(connection.job(job).result().to_dense(), hamiltonian_product()[1])
    assert r"\x1b[2J\nname" in cli("jobs", "--limit", "1").stdout
    job = connection.submit("ab->ba", a := random(5, 6))
    cli("result", job.id, "--out", tmp_path / "t.h5:/t")
    with h5py.File(tmp_path / "t.h5") as file:
        assert_close(file["t"][...], a.T)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["blocks.npz", "t.h5"]


def test_a_second_service_is_told_what_is_taken(service, tmp_path):
    free = "--port", "0", "--http-port"
    taken = command("serve", "--state", tmp_path, *free, service.url.rpartition(":")[2], code=1)
    assert "(--http-port): Address already in use" in taken.stderr
    assert "another service" in command("serve", "--state", service.state, *free, 0, code=2).stderr

"""A workload's own tasks: their routes, their run on real clusters, and (T) as such a workload."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from references import DATA
from triples_reference import assert_right, random_case
from waiting import until

import hybridsched as hs
from hybridsched.apps import triples
from hybridsched.apps.triples import tasks
from hybridsched.apps.triples.blocks import Sizes
from hybridsched.cost.profile import NOMINAL_CPU, Device, linear_curve
from hybridsched.cost.records import profile_from_record
from hybridsched.runtime.machine import Machine
from hybridsched.runtime.own_tasks import planning, summing
from hybridsched.runtime.placement import Planned
from hybridsched.scheduling.router import Snapshot

WATER = DATA / "water_ccpvdz.npz"
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests


@dataclass(frozen=True)
class Gram(hs.Task):
    """x.T @ x for some rows of x."""

    rows: range
    name, shape = "gram 2", (3, 3)

    @property
    def inputs(self):
        return [(0, (slice(self.rows.start, self.rows.stop), slice(None)))]

    @property
    def multiply_adds(self):
        return 9 * len(self.rows)

    def workspace_bytes(self, kind, threads, room_bytes):
        return 8 * (9 + 3 * len(self.rows))

    def on_cpu(self, context, x):
        memory = context.workspace.view(np.float64)
        out, rows = memory[:9].reshape(3, 3), memory[9:].reshape(-1, 3)
        context.load(x, rows)
        context.matmul(rows.T, rows, out)
        return out[None]


class GramAnywhere(Gram):
    on_gpu = Gram.on_cpu


@dataclass(frozen=True)
class Waiting(Gram):
    """The first run of the first task leaves its process's number, and waits to be stopped."""

    folder: Path

    def on_cpu(self, context, x):
        if self.rows.start == 0 and not any(self.folder.iterdir()):
            (self.folder / str(os.getpid())).touch()
            try:
                while True:
                    context.map(time.sleep, [0.01])
            finally:
                (self.folder / "stopped").touch()
        return super().on_cpu(context, x)


X = np.random.default_rng(0).standard_normal((4000, 3)).astype(np.float32)
GRAM = X.T.astype(float) @ X


def fifths(kind, *arguments):
    return lambda _: [kind(range(at, at + 800), *arguments) for at in range(0, 4000, 800)]


@pytest.fixture(scope="module")
def cluster():
    """The last test takes one of its workers."""
    with hs.Cluster(cpu_workers=2, gpus=0) as cluster:
        yield cluster


def test_terms_are_summed(device):
    reports = []
    found = hs.sum_tasks(fifths(GramAnywhere), [X], device=device, report=reports.append)
    np.testing.assert_allclose(found, GRAM, rtol=1e-12)
    assert [(x.name, x.device[:3]) for x in reports[0].tasks] == [("gram 2", device)] * 5


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"inputs": [(1, (slice(None),) * 2)]}, "reads operand 1 of 1"),
        ({"inputs": [(0, (slice(0, 8, 2), slice(None)))]}, "one slice without a step"),
        ({"shape": (9,)}, r"returned shape \(1, 3, 3\)"),
        ({"workspace_bytes": lambda *_: 2**61}, "needs at least 2,305"),
    ],
)
def test_faulty_tasks_are_named(changes, message):
    with pytest.raises(hs.InputError, match=message):
        hs.sum_tasks(fifths(type("Faulty", (Gram,), changes)), [X], device="cpu")
    with pytest.raises(hs.InputError, match="must give one or more"):
        hs.sum_tasks(lambda _: [], [X])


H100 = profile_from_record(json.loads((DATA / "calibration_v1.json").read_text()))
CORES = Device(
    "cpu", replace(NOMINAL_CPU, threads=16, gemm={"float64": linear_curve(2e-6, 2e11)}), 2**36
)


def routed(o, v, gpu_rate, gpu_bytes=2**36):
    shapes = (o, o, v, v), (o, v, v, v), (o, v, o, o), (o, v, o, v), (o + v + o * v,)
    operands = [Planned(shape, np.dtype(float)) for shape in shapes]
    workload = planning.Workload(lambda n: tasks.cut(Sizes(o, v, 1), False, n), operands)
    gpu = Device("gpu0", replace(H100, gemm={"float64": linear_curve(1e-5, gpu_rate)}), gpu_bytes)
    return workload.schedule(Snapshot((CORES, gpu)))


def test_cores_are_left_idle_win_or_help():
    fast = routed(24, 240, 3e13)
    assert fast.devices == {"gpu0"} and "left idle" in fast.routes[0].rejected["cpu"]
    assert sum(x.demand.bytes_in for x in fast.routes[1:]) < 2 * 8 * 24 * 240**3  # parts stay
    assert routed(3, 8, 3e13).devices == {"cpu"}
    assert routed(24, 240, 3e13, gpu_bytes=2**20).devices == {"cpu"}
    shared = routed(24, 240, 2e11)
    assert (
        shared.devices == {"cpu", "gpu0"} and shared.predicted_s < 0.6 * 24**3 * 240**3 * 264 / 2e11
    )


def test_a_task_without_a_gpu_kernel_needs_cores():
    workload, gpu = planning.Workload(fifths(Gram), [X]), Device("gpu0", H100, 2**30)
    assert workload.schedule(Snapshot((gpu, CORES))).devices == {"cpu"}
    with pytest.raises(hs.DeviceError, match="no kernel for a GPU"):
        workload.schedule(Snapshot((gpu,)))


def test_cuda_is_started_only_once_the_work_would_pay_for_it(monkeypatch):
    monkeypatch.setattr(Machine, "has_looked_for_gpus", False)
    monkeypatch.setattr(summing, "_without_cuda_s", 0.0)
    reports = []
    for kind in (Gram, type("Long", (Gram,), {"multiply_adds": 10**13})):
        hs.sum_tasks(fifths(kind), [X], report=reports.append)
    assert ["starting CUDA" in str(each) for each in reports] == [True, False]


def test_triples_on_a_cluster(cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(planning, "_count", lambda *_: 10)
    reports = []
    found = triples.from_file(WATER, cluster=cluster, report=reports.append)
    assert found == pytest.approx(np.load(WATER)["e_t"], abs=1e-11)
    assert len({task.device for task in reports[0].tasks}) == 2
    prefixes = cluster.client.run_on_scheduler(
        lambda dask_scheduler: [*dask_scheduler.task_prefixes]
    )
    assert "task-triples-cpu" in prefixes
    case = random_case(3, 13)
    np.save(tmp_path / "ovvv.npy", case["ovvv"])
    for ovvv in (np.load(tmp_path / "ovvv.npy", mmap_mode="r"), tmp_path / "ovvv.npy"):
        found = triples.energy(**case | {"ovvv": ovvv}, cluster=cluster, memory_limit="48KiB")
        assert_right(found, case)


@pytest.mark.gpu
def test_triples_on_a_gpu_worker(monkeypatch):
    monkeypatch.setattr(planning, "_count", lambda *_: 10)
    case = random_case(5, 24)
    with hs.Cluster(cpu_workers=0, gpus=1) as cluster:
        found = triples.from_file(WATER, cluster=cluster)
        assert found == pytest.approx(np.load(WATER)["e_t"], abs=1e-11)
        assert_right(triples.energy(**case, cluster=cluster), case)


def test_the_command(cluster, tmp_path):
    def command(*arguments):
        line = [sys.executable, "-m", "hybridsched", "triples", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True)

    record = json.loads(command(WATER, "--scheduler", cluster.address, "--json").stdout)
    assert record["e_t"] == pytest.approx(np.load(WATER)["e_t"], abs=1e-11)
    assert (record["occupied"], record["tasks"][0]["name"]) == (5, "triples")
    np.savez(tmp_path / "spins.npz", t1a=0, t1b=0)
    done = command(tmp_path / "spins.npz")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "open-shell" in done.stderr


def test_an_error_in_progress_cancels_running_tasks(cluster, tmp_path):
    def progress(_):
        if any(tmp_path.iterdir()):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hs.sum_tasks(fifths(Waiting, tmp_path), [X], cluster=cluster, progress=progress)
    until((tmp_path / "stopped").exists)


def test_a_lost_workers_tasks_run_again(cluster, tmp_path):
    def kill():
        until(lambda: any(tmp_path.iterdir()))
        os.kill(int(next(tmp_path.iterdir()).name), signal.SIGKILL)

    threading.Thread(target=kill).start()
    reports = []
    found = hs.sum_tasks(fifths(Waiting, tmp_path), [X], cluster=cluster, report=reports.append)
    np.testing.assert_allclose(found, GRAM, rtol=1e-12)
    assert "left the cluster" in str(reports[0])

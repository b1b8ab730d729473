"""Factorisations in graphs: with contractions and fillers, under budgets, and on clusters."""

import json
import os
import pickle
import signal
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import cloudpickle
import dask
import numpy as np
import pytest
import scipy.linalg
from solver_checks import (
    DTYPES,
    THRESHOLD,
    cholesky_residual,
    general,
    lu_residual,
    poisoned,
    positive,
    solve_residual,
)
from waiting import until

import hybridsched as hs
from hybridsched import linalg
from hybridsched.cost.records import solvers_from_record, solvers_to_record
from hybridsched.cost.solvers import square_s
from hybridsched.linalg.dense.sides import Tiling
from hybridsched.runtime import shared
from hybridsched.runtime.machine import CPU, this_machine

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests

H100 = Path(__file__).parents[1] / "examples" / "machines" / "h100.yaml"
rng = np.random.default_rng(0)


class Decay(hs.Filler):
    """0.5 ** |i - j|, which is positive definite. Its last rows wait for any `gate`, a file."""

    name = "decay"

    def __init__(self, rows, columns=None, gate=None):
        self.shape, self.gate = (rows, columns or rows), gate

    def on_cpu(self, context, region, out):
        if self.gate and region[0].stop == self.shape[0]:
            import time

            Path(f"{self.gate}.asked").touch()
            while not os.path.exists(self.gate):
                time.sleep(0.01)
        self.fill(np, region, out)

    def on_gpu(self, context, region, out):
        import cupy

        self.fill(cupy, region, out)

    def fill(self, xp, region, out):
        rows, columns = (xp.arange(part.start, part.stop) for part in region)
        out[...] = 0.5 ** abs(rows[:, None] - columns)


class OnlyOnCores(hs.Filler):
    shape, dtype = (300, 200), "int16"

    def on_cpu(self, context, region, out):
        out[...] = np.arange(300)[region[0], None]


def decay(rows, columns=None):
    return scipy.linalg.toeplitz(0.5 ** np.arange(rows), 0.5 ** np.arange(columns or rows))


def names(report):
    return Counter(task.name for task in report.tasks)


@pytest.mark.parametrize("tile", [None, 200])
def test_one_graph_of_contractions_factorisations_and_solves(device, tile):
    x, b = general(rng, "complex128", 520, 600), general(rng, "complex128", 520, 230)
    u = hs.lazy(x)
    gram = hs.contract("ik,jk->ij", u, u.conj()) + 3 * np.eye(520)
    factor = linalg.cholesky(gram, tile=tile)
    first = linalg.cho_solve((factor, True), 2 * hs.lazy(b).conj())
    lu, pivots = linalg.lu_factor(gram - 1j * factor, tile=tile)
    second = linalg.lu_solve((lu, pivots), first)
    plan = hs.plan(hs.contract("ij,ik->jk", second, first), first - second, device=device)
    product, difference = plan()
    dense = x @ x.conj().T + 3 * np.eye(520)
    one = np.linalg.solve(dense, 2 * b.conj())
    two = np.linalg.solve(dense - 1j * np.linalg.cholesky(dense), one)
    np.testing.assert_allclose(product, two.T @ one, atol=1e-13)
    np.testing.assert_allclose(difference, one - two, atol=1e-11)
    counts = names(plan.report())
    assert counts["cholesky diagonal" if tile else "cholesky"] == (3 if tile else 1)
    assert counts["lu panel" if tile else "lu_factor"] == (3 if tile else 1)


def test_only_the_tiles_that_are_read_are_made(device):
    x = linalg.cho_solve((linalg.cholesky(hs.lazy(Decay(800)), tile=200), True), np.ones(800))
    plan = hs.plan(x, device=device)
    assert solve_residual(decay(800), plan(), np.ones(800)) < THRESHOLD
    assert names(plan.report()) == {
        "decay": 10,
        "cholesky diagonal": 4,
        "cholesky tile": 6,
        "solve tile": 8,
    }


def test_fillers_are_lazy_arrays_like_any_other(device):
    a, rows = hs.lazy(Decay(300, 200)), hs.lazy(OnlyOnCores())
    assert a is hs.lazy(Decay(300, 200)) and a is not hs.lazy(Decay(300, 201))
    mixed = hs.contract("ij,ik->jk", 2 * a, rows)
    values = hs.compute(a, rows, mixed, a - rows, device=device, memory_limit="2MiB", cluster=False)
    numbers = np.arange(300)[:, None].repeat(200, 1)
    expected = decay(300, 200), numbers, 2 * decay(300, 200).T @ numbers, decay(300, 200) - numbers
    for found, wanted in zip(values, expected):
        np.testing.assert_allclose(found, wanted)
    assert values[1].dtype == "int16"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": 3}, "needs a shape"),
        ({"shape": (-1, 2)}, "negative extent"),
        ({"dtype": "U3"}, "not numeric"),
        ({"flops": lambda kind: "many"}, "flops must be a finite number"),
        ({"gate": (x for x in ())}, "cannot be pickled"),
    ],
)
def test_faulty_fillers_are_named(changes, message):
    vars(filler := Decay(3)).update(changes)
    with pytest.raises(hs.InputError, match=f"Decay.*{message}"):
        hs.lazy(filler)


def test_lazy_solves_pickle_and_are_dask_collections_but_no_graph_files(tmp_path):
    x = linalg.solve(hs.lazy(Decay(20)), hs.lazy(np.ones(20)), tile=8)
    for value in (
        pickle.loads(pickle.dumps(x)).compute(cluster=False),
        *dask.compute(x, scheduler="sync"),
    ):
        assert solve_residual(decay(20), value, np.ones(20)) < THRESHOLD
    with pytest.raises(hs.InputError, match="only contractions and sums"):
        hs.save_graph(tmp_path / "graph.npz", x)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("tile", [None, 100])
def test_files_in_and_out(device, tmp_path, tile):
    import h5py

    a, b = positive(rng, "float64", 250), general(rng, "float32", 250)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for name, array in (("a", a), ("b", b)):
            file.create_dataset(name, data=array, compression="gzip")
    matrix, vector = (hs.lazy(f"{tmp_path}/in.h5:/{name}") for name in "ab")
    lazies = linalg.cholesky(matrix, tile=tile), linalg.solve(matrix, vector, tile=tile)
    _, x = hs.compute(*lazies, out=[tmp_path / "l.npy", None], device=device, cluster=False)
    assert cholesky_residual(a, np.load(tmp_path / "l.npy"), True) < THRESHOLD
    assert solve_residual(a, x, b) < THRESHOLD


def test_a_budget_on_the_cores_is_kept():
    a, b, limit, reports = general(rng, "float64", 1100, 1100), np.ones(1100), 6 * 2**20, []
    linalg.solve(a, b, device="cpu", memory_limit=limit)  # which calibrates and plans
    tracemalloc.start()
    try:
        x = linalg.solve(a, b, device="cpu", memory_limit=limit, report=reports.append)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert solve_residual(a, x, b) < THRESHOLD
    assert names(reports[0])["lu panel"] > 1 and max(peak_bytes, reports[0].peak_bytes) <= limit


def test_a_hopeless_budget_is_refused_with_one_that_works():
    a, b = general(rng, "float64", 120, 120), np.ones(120)
    with pytest.raises(hs.MemoryLimitError, match="raise memory_limit to at least") as caught:
        linalg.solve(a, b, device="cpu", memory_limit=2_000)
    x = linalg.solve(a, b, device="cpu", memory_limit=int(str(caught.value).split()[-1]))
    assert solve_residual(a, x, b) < THRESHOLD


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_matrix_beyond_a_gpus_budget(dtype):
    import cupy

    n, reports, pool = 1500, [], cupy.cuda.MemoryPool()
    a, spd, b = general(rng, dtype, n, n), positive(rng, dtype, n), general(rng, dtype, n, 2)
    keywords = {"device": "gpu", "memory_limit": 3 * a.nbytes // 4, "report": reports.append}
    linalg.cholesky(spd, device="gpu")  # which calibrates
    peak_bytes = [0]

    def allocate(nbytes):
        memory = pool.malloc(nbytes)
        peak_bytes.append(pool.used_bytes())
        return memory

    cupy.cuda.set_allocator(allocate)
    try:
        factor = linalg.cholesky(poisoned(spd, True), **keywords)
        lu, x = linalg.lu_factor(a, **keywords), linalg.solve(a, b, **keywords)
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    assert cholesky_residual(spd, factor, True) < THRESHOLD
    assert lu_residual(a, *lu) < THRESHOLD and solve_residual(a, x, b) < THRESHOLD
    assert 0 < max(peak_bytes) <= keywords["memory_limit"]
    assert all(len(report.tasks) > 3 for report in reports)


def test_every_copy_is_in_the_report(device):
    a, reports = general(rng, "complex64", 300, 300), []
    linalg.lu_factor(a, device=device, report=reports.append)
    ((task,),) = [each.tasks for each in reports]
    assert (task.name, task.device[:3]) == ("lu_factor", device) and task.actual_s > 0
    moved = (a.nbytes, a.nbytes + 4 * 300) if device == "gpu" else (0, 0)
    assert (task.bytes_in, task.bytes_out) == moved


def simulated(n, dtype, **options):
    a = hs.lazy(np.broadcast_to(np.ones((), dtype), (n, n)))
    return hs.simulate(linalg.cholesky(a), machine=H100, **options)


def test_routes_on_a_simulated_h100():
    assert {task.device[:3] for task in simulated(64, "float64").tasks} == {"cpu"}
    assert [task.device[:3] for task in simulated(12_000, "complex64").tasks] == ["gpu"]
    report = simulated(40_000, "float64", memory_limit="4GiB")
    assert report.peak_bytes <= 2**32
    assert all(
        task.device[:3] == ("cpu" if task.name == "zeros" else "gpu") for task in report.tasks
    )
    # The second diagonal tile does not wait for the rest of the first column.
    assert [task.name[9:] for task in report.tasks[:4]] == ["diagonal", "tile", "diagonal", "tile"]


def test_lu_takes_narrower_tiles_than_its_input_has():
    a = hs.lazy(np.broadcast_to(1.0, (40_000, 40_000)))
    x = linalg.solve(linalg.cholesky(a), np.ones(40_000))
    assert hs.simulate(x, machine=H100, memory_limit="4GiB", device="gpu").peak_bytes <= 2**32


def test_a_wide_right_side_gets_few_strips():
    t, b, reports = np.tril(np.ones((8, 8))), general(rng, "float64", 8, 20_000), []
    x = linalg.solve_triangular(t, b, lower=True, tile=4, report=reports.append)
    np.testing.assert_allclose(t @ x, b, atol=1e-12)
    assert len(reports[0].tasks) == 2 * 64


def test_a_fillers_temporaries_stay_within_the_budget():
    product, limit = hs.contract("ab,b->a", hs.lazy(Decay(1500)), np.ones(1500)), 8 * 2**20
    plan = hs.plan(product, device="cpu", memory_limit=limit)
    plan()  # which loads what it needs
    tracemalloc.start()
    try:
        found, peak_bytes = plan(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(found, decay(1500).sum(1))
    assert peak_bytes <= limit


@pytest.mark.parametrize("name", ["cholesky", "lu"])
def test_tiles_are_even_and_no_more_than_the_budget_needs(name):
    from hybridsched.cost.profile import NOMINAL_CPU, Device

    for n, budget in zip(rng.integers(2000, 9000, 50), rng.integers(10**7, 10**8, 50)):
        side = Tiling(
            name, int(n), np.dtype(float), [Device(CPU, NOMINAL_CPU, int(budget))]
        ).checked(None)
        assert 8 * (2 * side * (n + side) if name == "lu" else 6 * side**2) <= budget
        assert (
            8 * (4 * side * (n + side) if name == "lu" else 32 * side**2) > budget or side >= n / 4
        )


def test_each_dtype_is_calibrated_by_itself_and_stored(device):
    machine, name = this_machine(), "gpu0" if device == "gpu" else CPU
    for dtype in map(np.dtype, ("float32", "complex128")):
        linalg.cholesky(positive(rng, dtype, 400), device=device)
        stored = solvers_from_record(json.loads(machine.solvers_path(name, dtype).read_text()))
        assert stored == machine.profile(name).solvers[dtype.name]
        sizes, seconds = stored["lu"].seconds.sizes, stored["lu"].seconds.seconds
        assert square_s("lu", sizes[2], dtype, machine.profile(name)) == pytest.approx(seconds[2])
    assert machine.profile(name).solvers["float32"] != machine.profile(name).solvers["complex128"]


def test_the_kept_sample_of_a_calibration_opens():
    record = json.loads((Path(__file__).parent / "data" / "solvers_v1.json").read_text())
    assert json.loads(json.dumps(solvers_to_record(solvers_from_record(record)))) == record
    for damage in ({"format_version": 2}, {"lu": None}, {"lu": record["lu"] | {"threads": [1]}}):
        assert solvers_from_record(record | damage) is None


@pytest.mark.parametrize("is_far", [False, True])
def test_tiles_over_workers(cluster, kind, monkeypatch, is_far):
    if is_far:
        monkeypatch.setattr(shared, "domain", lambda: "another host")
    n, reports = 800, []
    a, spd, b = general(rng, "complex64", n, n), positive(rng, "float64", n), np.ones((n, 3))
    keywords = {"device": kind, "cluster": cluster, "tile": 200, "report": reports.append}
    assert cholesky_residual(spd, linalg.cholesky(spd, False, **keywords), False) < THRESHOLD
    assert lu_residual(a, *linalg.lu_factor(a, **keywords)) < THRESHOLD
    x = linalg.solve(cluster.put(spd), b, assume_a="pos", **keywords)
    assert solve_residual(spd, np.asarray(x), b) < THRESHOLD
    assert len({task.device for report in reports for task in report.tasks}) == 2


def test_one_task_on_a_cluster_and_its_errors(cluster, kind):
    a, keywords = positive(rng, "float64", 300), {"device": kind, "cluster": cluster}
    assert lu_residual(a, *linalg.lu_factor(a, **keywords)) < THRESHOLD
    members = [each for each in cluster._everyone() if each.device.kind == kind]
    assert all("float64" in each.device.profile.solvers for each in members)
    with pytest.raises(hs.InputError, match="cluster must be a Cluster"):
        linalg.cholesky(a, cluster=cluster.client)
    a[250, 250] = -1
    for tile in (None, 100):
        with pytest.raises(hs.SingularError, match="pivot 251 "):
            linalg.cholesky(a, tile=tile, **keywords)


def test_a_lost_workers_tiles_are_made_again(tmp_path):
    gate, b = tmp_path / "gate", np.ones((1000, 200))
    factor = linalg.cholesky(hs.lazy(Decay(1000, gate=str(gate))), tile=200)
    with hs.Cluster(2, 0) as cluster:
        job = cluster.submit(linalg.cho_solve((factor, True), b))
        until(lambda: Path(f"{gate}.asked").exists() and job.progress > 0)
        os.kill(min(cluster.client.run(os.getpid).values()), signal.SIGKILL)
        gate.touch()
        assert solve_residual(decay(1000), job.result(), b) < THRESHOLD

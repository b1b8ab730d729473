"""The router and the cost model, on a stored H100 calibration and no device."""

import json
from dataclasses import replace

import numpy as np
import pytest
from references import DATA, assert_close, random

from hybridsched.backends.cpu.engine import CpuEngine
from hybridsched.backends.host_memory import HostPool
from hybridsched.cost.operation import Operand
from hybridsched.cost.profile import NOMINAL_CPU, Device, linear_curve
from hybridsched.cost.records import profile_from_record
from hybridsched.model.network import build_expression, dense_strides
from hybridsched.model.program import Gemm
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.graphs import cut_graphs, whole_graph
from hybridsched.planning.paths import left_to_right
from hybridsched.planning.reversal import reversal
from hybridsched.planning.tapes import reverse
from hybridsched.planning.tree import build_tree
from hybridsched.runtime.jobs.threaded import run_schedule
from hybridsched.runtime.schedules import choose_for_workers
from hybridsched.scheduling.feedback import Chooser, Ledger
from hybridsched.scheduling.router import Snapshot, route
from hybridsched.scheduling.simulator import simulate

ROOM = 2**36
H100 = profile_from_record(json.loads((DATA / "calibration_v1.json").read_text()))
CPU, GPU = Device("cpu", NOMINAL_CPU, ROOM), Device("gpu0", H100, ROOM)
BOTH = Snapshot((CPU, GPU))
TWO_SUBTREES = ("ab,bc,cd,de->ae", 4, ((0, 1), (2, 3), (4, 5)))


def problem(equation, shapes, pairs=None, dtype="float64", **placed):
    network, dtype = build_expression(equation, shapes).network, np.dtype(dtype)
    tree = build_tree(network, pairs or left_to_right(len(shapes)))
    arrays = tuple(Operand(dtype, dense_strides(x), **placed) for x in (*shapes, network.shape))
    return Contraction(tree, network.sizes, dtype), arrays


def routed(snapshot, *arguments, **options):
    return route(whole_graph(*problem(*arguments, **options)), snapshot).routes[0]


def test_small_work_stays_on_the_cpu_and_large_work_leaves_it():
    small, large = (routed(BOTH, "ab,bc", [(n, n)] * 2) for n in (16, 2048))
    assert (small.device, large.device) == (CPU, GPU)
    assert "copies" in small.rejected["gpu0"]
    assert (large.demand.bytes_in, large.demand.bytes_out) == (2 * 8 * 2048**2, 8 * 2048**2)


def test_work_goes_to_its_data():
    shapes = [(2000, 2000), (2000,)]
    assert routed(BOTH, "ab,b", shapes).device == CPU
    there = routed(BOTH, "ab,b", shapes, homes=frozenset({"gpu0"}), detour_s=1e-3)
    assert there.device == GPU and there.demand.bytes_in == 0


def test_queues_and_slowdowns_count():
    shapes = [(1024, 1024)] * 2
    waiting = routed(replace(BOTH, backlog_s={"gpu0": 5.0}), "ab,bc", shapes)
    assert waiting.device == CPU and "wait 5 s" in waiting.rejected["gpu0"]
    assert routed(replace(BOTH, slowdown={"gpu0": 1e3}), "ab,bc", shapes).device == CPU


def test_a_device_that_cannot_do_the_work_says_so():
    tight = Snapshot((CPU, replace(GPU, memory_bytes=8)))
    assert "may use 8" in routed(tight, "ab,bc", [(64, 64)] * 2).rejected["gpu0"]
    if np.dtype(np.longdouble).itemsize > 8:
        assert "no float" in routed(BOTH, "ab,bc", [(64, 64)] * 2, dtype="g").rejected["gpu0"]


def test_cores_stay_idle_beside_a_gpu_and_two_gpus_share():
    work = problem("nab,nbc->nac", [(16, 4096, 4096)] * 2)
    assert choose_for_workers(*work, BOTH, ROOM).devices == {"gpu0"}
    three = Snapshot((CPU, GPU, replace(GPU, name="gpu1")))
    assert choose_for_workers(*work, three, ROOM).devices == {"gpu0", "gpu1"}


def test_copies_overlap_compute():
    demand = routed(
        Snapshot((GPU,)), "nab,bc->nac", [(16, 4096, 4096), (4096, 4096)], pinned=True
    ).demand
    assert demand.pieces > 4 and demand.total_s < 0.75 * (demand.compute_s + demand.transfer_s)


def test_long_work_comes_in_short_pieces():
    demand = routed(Snapshot((CPU,)), "ab,bc", [(16384, 16384)] * 2).demand
    assert demand.total_s / demand.pieces < 4 and demand.multiply_adds == 16384**3


def test_an_intermediate_waits_on_the_gpu_that_reads_it():
    equation, count, pairs = TWO_SUBTREES
    work, arrays = problem(equation, [(16384, 16384)] * count, pairs)
    graph = next(cut_graphs(work, arrays, H100, 2, 1.0))
    first, second, root = simulate(graph, Snapshot((GPU, replace(GPU, name="gpu1")))).routes
    assert first.device.name != second.device.name
    assert first.demand.bytes_out == second.demand.bytes_out == 0
    assert root.demand.bytes_in == 8 * 16384**2  # only the other GPU's


@pytest.mark.parametrize("device", [CPU, GPU], ids=["cpu", "gpu"])
def test_integral_transformation_needs_no_permutation(device):
    work, arrays = problem(
        "pqrs,pi,qj,rk,sl->ijkl", [(96,) * 4, *[(96, 96)] * 4], homes=frozenset({"host", "gpu0"})
    )
    launches = work.routine(device, arrays).program.launches
    assert [type(launch[0].kernel) for launch in launches] == [Gemm] * 4


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bea,dec->dbac", [(2, 128, 2), (2, 128, 1024)]),
        ("zaxby,zxcy->zabc", [(4, 4, 16, 2, 1024), (4, 16, 4, 1024)]),
    ],
)
def test_complex_sums_go_to_blas_even_if_they_must_be_permuted(dtype, equation, shapes):
    """NumPy's loops are calibrated on real values, and take ten times as long on these."""
    measured = {"direct": linear_curve(4e-6, 3.5e9), "permute": linear_curve(2e-6, 1.2e10)}
    cpu = replace(CPU, profile=replace(NOMINAL_CPU, **measured))
    work, arrays = problem(equation, shapes, dtype=dtype)
    launches = work.routine(cpu, arrays).program.launches
    assert Gemm in [type(launch[0].kernel) for launch in launches]


def test_the_parts_of_gradients_long_sums_do_not_pile_up():
    terms = ["z" + chr(200), *[chr(200 + i) + chr(201 + i) for i in range(40)]]
    forward, arrays = problem(",".join(terms), [(4096, 8), *[(8, 8)] * 40])
    work = reversal(
        reverse(forward.tree, forward.sizes, range(41), 3), forward.sizes, forward.dtype
    )
    program = work.routine(GPU, (*arrays, Operand(work.dtype, (1,)))).program
    assert any(getattr(each.kernel, "splits", 1) > 1 for x in program.launches for each in x)
    assert program.arena_bytes <= 12 * 4096 * 8 * 8


def test_tiny_steps_share_launches():
    terms = [chr(200 + i) + chr(201 + i) for i in range(256)]
    balanced = tuple((2 * i, 2 * i + 1) for i in range(255))
    work, arrays = problem(",".join(terms), [(2, 2)] * 256, balanced)
    assert len(work.routine(GPU, arrays).program.launches) == 8


@pytest.mark.parametrize("second", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("equation", ["ab,bc,cd,de->ae", "ab,bc,cd,da->"])
def test_every_graph_gives_the_same_result_on_threads(second, equation):
    operands = [random(301, 301) + i for i in range(4)]
    work, arrays = problem(equation, [(301, 301)] * 4, TWO_SUBTREES[2])
    other = replace(CPU, name="cpu1") if second == "cpu" else GPU
    slow = replace(
        NOMINAL_CPU, gemm={"float64": replace(NOMINAL_CPU.gemm["float64"], seconds=(1e-6, 9.0))}
    )
    names = set()
    for graph in cut_graphs(work, arrays, slow, 2, 1.0):
        for slowdown in (1.0, 4.0):
            schedule = simulate(graph, Snapshot((CPU, other), slowdown={other.name: slowdown}))
            out = np.full(work.shape, np.nan)
            record = run_schedule(schedule, operands, {graph.results[0]: out})
            assert len(record.task_s) == len(graph.tasks)
            assert_close(out, np.einsum(equation, *operands, optimize=True))
        names |= {task.name for task in graph.tasks}
    assert names >= {"subtree", "root", "tile"}


@pytest.mark.parametrize("shape", [(4096, 300, 1), (1, 300, 4096), (300, 301, 302), (5, 9000, 7)])
def test_products_in_strips_beside_a_gpu(shape):
    (m, k, n), engine = shape, CpuEngine(4, HostPool(0))
    a, b, out = random(m, 8 * k), random(8 * k, n), np.full((m, n), np.nan)
    work, arrays = problem("ab,bc->ac", [a.shape, b.shape])
    with engine.yielding():
        engine.prepare(work.routine(CPU, arrays))([a, b, out], None)
    assert_close(out, a @ b)


def settle(predicted_s, actual_s):
    chooser, choices = Chooser(predicted_s), []
    for _ in range(100):
        choices.append(chooser.choice)
        chooser.observe(choices[-1], actual_s[choices[-1]])
    return choices


def test_the_clock_overrules_a_wrong_prediction():
    assert settle([1.0, 1.5], [4.0, 1.5])[:60] == [0] * 5 + [1] * 55
    assert set(settle([1.0, 2.9], [1.0, 2.9])) == {0}
    assert settle([1.0, 1.1], [1.0, 1.5]).count(1) < 10


def test_ledger():
    ledger = Ledger()
    for key, seconds in enumerate((1.0, 2.0, 4.0)):
        ledger.add("job", key, "gpu0", seconds)
        ledger.observe("gpu0", 1.0, 100.0 if key == 0 else 2.0, now_s=0.0)
        assert ledger.slowdown(0.0) == ({"gpu0": 2.0} if key else {})
    ledger.remove("job", 1)
    assert (ledger.backlog_s(), ledger.backlog_s(without="job")) == ({"gpu0": 5.0}, {})
    assert ledger.slowdown(1000.0) == {}

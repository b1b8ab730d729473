"""Routes and launches by the sizes of blocks, on a stored H100 calibration and no device."""

import json
from dataclasses import replace

import numpy as np
from block_strategies import HEFF, assert_close, dense_product, hamiltonian
from references import DATA

import hybridsched as hs
from hybridsched.cost.operation import Operand
from hybridsched.cost.profile import NOMINAL_CPU, Device, linear_curve
from hybridsched.cost.records import profile_from_record
from hybridsched.model.blocks.program import KERNEL_NAMES
from hybridsched.planning.blocks import graphs as block_graphs
from hybridsched.planning.graphs import cut_graphs, whole_graph
from hybridsched.runtime.blocks.batch import Batch, make_request
from hybridsched.runtime.jobs.threaded import run_schedule
from hybridsched.runtime.placement import Planned
from hybridsched.runtime.request import Options
from hybridsched.runtime.schedules import choose_for_workers
from hybridsched.scheduling.router import Snapshot, route
from hybridsched.scheduling.simulator import simulate

ROOM = 2**36
H100 = profile_from_record(json.loads((DATA / "calibration_v1.json").read_text()))
CPU, GPU = Device("cpu", NOMINAL_CPU, ROOM), Device("gpu0", H100, ROOM)


def problem(equation, *tensors):
    batch = Batch([make_request(equation, tensors, Options())], Options(), list, reused=False)
    return batch, (Operand(batch.dtype, (1,)),) * (len(tensors) + 1)


def diagonal_product(sizes):
    """Without values, so that the blocks may be huge."""
    leg = hs.Leg(range(len(sizes)), sizes)
    structure = hs.BlockTensor.from_blocks({}, [leg, leg.dual()])._structure
    structure = type(structure)(
        structure.legs, (0,), np.repeat(range(len(sizes)), 2).reshape(-1, 2)
    )
    tensor = hs.BlockTensor._make(structure, Planned((structure.size,), np.dtype(float)))
    batch, arrays = problem("ab,bc->ac", tensor, tensor)
    return batch.work, arrays


def test_the_sizes_of_blocks_decide_the_device_not_their_extent():
    snapshot = Snapshot((CPU, GPU))
    scattered, large = (
        whole_graph(*diagonal_product(x)) for x in ([20] * 3 + [0] * 997, [500] * 2)
    )
    assert route(scattered, snapshot).devices == {"cpu"}
    assert route(large, snapshot).devices == {"gpu0"}
    assert route(whole_graph(*diagonal_product([1] * 4000)), snapshot).devices == {"gpu0"}


def test_a_class_of_sizes_gets_a_launch_only_where_that_pays():
    def launches(sizes):
        tiling = diagonal_product(sizes)[0].tiling(H100)
        return [KERNEL_NAMES[each.kernel] for each in tiling.launches]

    assert launches([2000, 1500, 20, 3]) == ["large"]
    assert launches([2000, *[20] * 20_000]) == ["large", "small"]
    assert launches([3] * 100) == ["thin"]


def test_the_hamiltonian_product_takes_one_launch_a_step_or_fewer():
    work = problem(HEFF, *hamiltonian([2, 19, 65, 114, 114, 65, 19, 2]))[0].work
    assert len(work.tiling(H100).launches) == 3 < len(work.skeleton.steps)


def test_large_blocks_go_to_a_slow_gpu_and_small_ones_to_the_cores():
    rates = {name: linear_curve(3e-6, 3e10) for name in H100.gemm}
    slow = replace(GPU, profile=replace(H100, gemm=rates))
    work, arrays = diagonal_product([3000, *[500] * 120])
    schedule = choose_for_workers(work, arrays, Snapshot((CPU, slow)), ROOM)
    owners = {
        x.operation.part.first: y.device.name for x, y in zip(schedule.graph.tasks, schedule.routes)
    }
    assert owners[0] == "gpu0" and "cpu" in owners.values()
    assert schedule.multiply_adds == work.multiply_adds


def test_cores_are_left_idle_beside_a_fast_gpu():
    work, arrays = diagonal_product([6000] * 4)
    assert choose_for_workers(work, arrays, Snapshot((CPU, GPU)), ROOM).devices == {"gpu0"}


def test_intermediates_too_large_for_the_kernels_are_cut():
    tall, wide = hs.Leg.plain([50_000]), hs.Leg.plain([1])
    tensors = [hs.BlockTensor.zeros([tall, wide])] * 4
    options = Options(optimize=((0, 1), (0, 2), (0, 1)))
    request = make_request("ak,bk,al,bl->", tensors, options)
    work = Batch([request], options, list, reused=False).work
    demand = work.demand(GPU, (Operand(work.dtype, (1,)),) * 5)
    assert demand.pieces > 1 and demand.multiply_adds >= 2 * 50_000**2


def test_every_way_of_cutting_gives_the_product(monkeypatch):
    monkeypatch.setattr(block_graphs, "least_task_s", lambda workers: 1e-9)
    tensors = hamiltonian([4, 30, 41, 9])
    batch, arrays = problem(HEFF, *tensors)
    graphs = list(cut_graphs(batch.work, arrays, NOMINAL_CPU, 2, 1e-3))
    assert [len(graph.tasks) for graph in graphs] == [2, 8]
    for graph in graphs:
        out = np.full(batch.work.shape, np.nan)
        schedule = simulate(graph, Snapshot((CPU,)))
        run_schedule(schedule, batch.buffers(tensors), {graph.results[0]: out})
        assert_close(batch.result(out), dense_product(tensors))

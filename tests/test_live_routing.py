"""The router while a job runs, on made-up tasks and devices."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from test_routing import H100

from hybridsched.cost.operation import Demand, Graph, Operand, Task
from hybridsched.cost.profile import NOMINAL_CPU, Device
from hybridsched.scheduling.cache import Cache, Entry
from hybridsched.scheduling.live import Router
from hybridsched.scheduling.router import Snapshot
from hybridsched.scheduling.simulator import Simulation, simulate

MIB, DOUBLE = 2**20, np.dtype(float)
DENSE = Operand(DOUBLE, (1,))
OPERAND = 10**6


@dataclass(frozen=True)
class Timed:
    """Each input that is not on the GPU takes `copy_s`."""

    gpu_s: float
    cpu_s: float
    nbytes: int = 8
    copy_s: float = 0.0
    dtype = DOUBLE
    multiply_adds = 1

    @property
    def shape(self):
        return (self.nbytes // 8,)

    def demand(self, device, arrays):
        if device.kind == "cpu":
            return Demand(self.cpu_s, self.cpu_s, 0, 0, 0, 0, 1, 1)
        away = sum(device.name not in each.homes for each in arrays[:-1])
        copies_s = away * self.copy_s
        return Demand(self.gpu_s + copies_s, self.gpu_s, copies_s, away, 0, 0, 1, 1)


def graph_of(*steps):
    """Each step is an operation, its sources and its target. Unread targets are the results."""
    tasks = tuple(
        Task(
            "step",
            x,
            sources,
            (None,) * len(sources),
            target,
            (slice(None),),
            (DENSE,) * (len(sources) + 1),
        )
        for x, sources, target in steps
    )
    shapes = {task.target: task.operation.shape for task in tasks}
    read = {source for task in tasks for source in task.sources}
    results = tuple(target for target in shapes if target not in read)
    return Graph(tasks, shapes | dict.fromkeys(read - set(shapes), (MIB // 8,)), results, 2**30)


def gpus(count, per_host=None, memory_bytes=2**30):
    hosts = [str(i // per_host or "") if per_host else "" for i in range(count)]
    return tuple(
        Device(f"gpu{i}", H100, memory_bytes, 0.0, 25e9 if host else None, host, 50e9)
        for i, host in enumerate(hosts)
    )


CPU = Device("cpu", NOMINAL_CPU, 2**30)


def counts(schedule):
    return Counter(route.device.name for route in schedule.routes)


def test_the_critical_path_starts_first():
    step = Timed(1.0, 99.0)
    loose = [(step, (), 100 + i) for i in range(8)]
    chain = [(step, (i - 1,) * (i > 0), i) for i in range(8)]
    assert simulate(graph_of(*loose, *chain), Snapshot(gpus(2))).predicted_s <= 10


def test_a_slow_device_helps_but_never_finishes_last():
    for tasks in (1, 2, 3, 5, 9, 40):
        graph = graph_of(*[(Timed(1.0, 3.0), (), i) for i in range(tasks)])
        schedule = simulate(graph, Snapshot((CPU, *gpus(1))))
        assert (
            max(schedule.routes, key=lambda x: x.finish_s + (x.device != CPU) * 1e-6).device != CPU
        )
        assert schedule.predicted_s <= tasks
    assert schedule.predicted_s <= 32


def test_no_task_queues_behind_a_long_one_while_another_device_is_sooner():
    steps = [(Timed(9.0, 99.0), (), 0), *[(Timed(1.0, 1.1), (), i) for i in range(1, 7)]]
    assert simulate(graph_of(*steps), Snapshot((CPU, *gpus(1)))).predicted_s == 9


def test_each_kind_gets_the_work_that_suits_it():
    steps = [(Timed(1.0, 40.0) if i % 2 else Timed(3.0, 1.0), (), i) for i in range(20)]
    routes = simulate(graph_of(*steps), Snapshot((CPU, *gpus(1)))).routes
    assert [route.device.kind for route in routes] == ["cpu", "gpu"] * 10


def test_a_device_that_slows_down_gets_less_work():
    graph = graph_of(*[(Timed(0.1, 9.0), (), i) for i in range(300)])

    def pace(name, now_s):
        return 8.0 if name == "gpu1" and now_s > 2 else 1.0

    schedule = Simulation(graph, Snapshot(gpus(2)), pace).run()
    ideal_s = 2 + 26 / (1 + 1 / 8)
    assert counts(schedule)["gpu1"] < 55 and schedule.predicted_s < 1.04 * ideal_s


def test_idle_cores_step_in_for_a_faltering_gpu():
    graph = graph_of(*[(Timed(0.1, 0.5), (), i) for i in range(50)])
    snapshot = Snapshot((CPU, *gpus(1)), idle={"cpu": "not worth it"})
    assert "cpu" not in counts(simulate(graph, snapshot))
    assert (
        counts(Simulation(graph, snapshot, lambda x, _: 1 if x == "cpu" else 30).run())["cpu"] > 35
    )


def test_inputs_are_copied_once_and_chains_stay_on_their_gpu():
    step = Timed(1.0, 99.0, MIB, copy_s=0.5)
    steps = [
        (step, (OPERAND + c, 10 * c + i - 1)[: 1 + (i > 0)], 10 * c + i)
        for c in range(4)
        for i in range(5)
    ]
    schedule = simulate(graph_of(*steps), Snapshot(gpus(4)))
    assert sum(route.demand.bytes_in for route in schedule.routes) == 4


def test_the_cache_gives_up_what_is_needed_last():
    uses = {"soon": 1, "later": 5, "last": 9, "pinned": 99}
    cache = Cache(40, uses.get)
    for key in uses:
        cache.add(key, Entry(0, 10, pins=key == "pinned"))
    assert cache.victims(15, 3) == ["last", "later"] and cache.victims(15, 7) is None


def test_partial_sums_are_added_within_a_host_first():
    graph = graph_of(*[(Timed(1.0, 99.0, MIB), (), 0)] * 64)
    router, now_s, crossings = Router(graph, Snapshot(gpus(16, per_host=4))), 0.0, 0
    while not router.is_done:
        for each in router.assign(now_s, {}, {}):
            crossings += sum(part.host != each.route.device.host for part in each.work.parts)
        first = min(router.in_flight.values(), key=lambda each: each.route.finish_s)
        router.finish(first, now_s := max(now_s, first.route.finish_s))
    assert crossings == 3


@st.composite
def tangles(draw):
    steps = []
    for target in range(draw(st.integers(1, 12))):
        choices = [*range(target), OPERAND, OPERAND + 1]
        sources = tuple(draw(st.lists(st.sampled_from(choices), max_size=3)))
        times = st.sampled_from([0.01, 0.1, 1.0])
        step = Timed(draw(times), draw(times), draw(st.sampled_from([8, MIB, 3 * MIB])), 0.05)
        steps += [(step, sources, target)] * draw(st.sampled_from([1, 1, 2, 7]))
    return graph_of(*steps)


@given(tangles(), st.integers(0, 999))
def test_any_job_survives_devices_that_come_go_and_fail(graph, seed):
    """Stands in for the devices: each must find every input where the router says that it is."""
    rng, pool = random.Random(seed), (CPU, *gpus(5, per_host=2, memory_bytes=8 * MIB))
    router, now_s = Router(graph, Snapshot(pool[:4])), 0.0
    stored, inputs, upsets = {}, {}, 6
    while not router.is_done:
        now_s += rng.random()
        for each in router.assign(now_s, {}, {}):
            tiles = [
                x for s in each.work.task.sources for x in router.progress.tiles.get(s, {}).values()
            ]
            assert all(tile.is_complete for tile in tiles)
            inputs[each.handle] = [*each.work.parts, *(tile.parts[0] for tile in tiles)]
            assert all(part.handle in stored for part in inputs[each.handle])
        for seat in router.seats.values():
            cache = seat.residency.cache
            assert len(seat.running) <= seat.device.slots
            assert cache.used_bytes == sum(x.nbytes for x in cache.entries.values()) <= 4 * MIB
        assert router.in_flight or any(x.full_until_s >= now_s for x in router.seats.values())
        upset = rng.choice(["leave", "join", "full", *[None] * 6]) if upsets else None
        upsets -= upset is not None
        device = rng.choice(pool)
        if upset == "leave" and device.name in router.seats and len(router.seats) > 1:
            router.leave(device.name)
            stored = {handle: x for handle, x in stored.items() if x != device.name}
        elif upset == "join" and device.name not in router.seats:
            router.join(device)
        elif router.in_flight:
            each = rng.choice(list(router.in_flight.values()))
            if upset == "full" and router.pass_over(each, now_s):
                continue
            if (
                any(part.handle not in stored for part in inputs[each.handle])
                and rng.random() < 0.7
            ):
                router.fail(each, now_s)
                continue
            router.finish(each, now_s)
            stored[each.handle] = each.route.device.name if each.is_held else None
            for part in router.progress.spent:
                stored.pop(part.handle, None)
    for target in graph.results:
        for tile in router.progress.tiles[target].values():
            assert sorted(tile.parts[0].covers) == tile.tasks and tile.parts[0].holder is None


def test_a_slow_scheduler_shows_in_the_forecast():
    graph = graph_of(*[(Timed(0.001, 1.0), (), i) for i in range(500)])
    devices = tuple(replace(each, dispatch_s=0.005) for each in gpus(64))
    assert 1.0 <= simulate(graph, Snapshot(devices, scheduler_s=0.002)).predicted_s < 1.05

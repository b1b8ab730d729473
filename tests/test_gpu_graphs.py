"""Graphs on a GPU whose memory is short."""

import contextlib

import numpy as np
import pytest
from references import assert_close, random

import hybridsched as hs

pytestmark = pytest.mark.gpu
MIB = 2**20


def mirrored_sum(side, count):
    """Every power is needed again at the end, so all are alive at once."""
    a = np.linalg.qr(random(side, side))[0]
    powers = [hs.lazy(a)]
    for _ in range(count):
        powers.append(hs.contract("ab,bc->ac", powers[-1], a))
    total = sum(hs.contract("ab,bc->ac", x, y) for x, y in zip(powers, powers[::-1]))
    return total, (count + 1) * np.linalg.matrix_power(a, count + 2)


@contextlib.contextmanager
def own_pool(limit_bytes=0):
    """For all threads. Gives a list whose last item is the most that was in use."""
    import cupy

    pool, peaks = cupy.cuda.MemoryPool(), [0]
    pool.set_limit(size=limit_bytes)

    def allocate(nbytes):
        memory = pool.malloc(nbytes)
        peaks.append(max(peaks[-1], pool.used_bytes()))
        return memory

    cupy.cuda.set_allocator(allocate)
    try:
        yield peaks
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)


@pytest.mark.parametrize("limit", [100 * MIB, 300 * MIB])
def test_the_cache_evicts_to_keep_to_the_budget(limit):
    total, expected = mirrored_sum(1400, 20)
    plan = hs.plan(total, device="gpu", memory_limit=limit)
    with own_pool() as peaks:
        assert_close(plan(), expected)
    moved_out = sum(x.nbytes for x in plan.timeline().events if x.lane == "copy out")
    assert moved_out > 5 * expected.nbytes
    assert 0.85 * plan.peak_bytes <= peaks[-1] <= min(limit, 1.15 * plan.peak_bytes)


@pytest.mark.parametrize("room", [80 * MIB, 6 * MIB, 1])
def test_a_graph_goes_on_when_the_card_is_taken(room):
    total, expected = mirrored_sum(1200, 5)
    plan = hs.plan(total)
    assert {task.device for task in plan.report().tasks} == {"gpu0"}
    with own_pool(room):
        assert_close(plan(), expected)
    assert ("cpu" in {task.device for task in plan.report().tasks}) or room > 1


def test_a_cluster_job_goes_on_when_the_card_is_taken():
    def take_all_but(nbytes):
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_memory_pool().set_limit(size=nbytes)

    total, expected = mirrored_sum(1200, 3)
    with hs.Cluster(cpu_workers=0, gpus=1) as cluster:
        for room in (40 * MIB, 1):
            cluster.client.run(take_all_but, room)
            assert_close(total.compute(), expected)
        with pytest.raises(hs.MemoryLimitError):
            total.compute(device="gpu")

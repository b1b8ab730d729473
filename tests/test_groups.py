"""Groups of long-lived tasks: as threads, and on real workers of one host and of several."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from test_matvec import assert_equal, hermitian, values
from test_spmv import bsr, chain, uneven
from waiting import until

import hybridsched as hs
from hybridsched import linalg
from hybridsched.cost.profile import NOMINAL_CPU, Device
from hybridsched.runtime import shared
from hybridsched.runtime.groups.seating import Load, choose_seats


@pytest.fixture(scope="module")
def gpus(gpu_problem):
    """Two workers share one GPU."""
    if gpu_problem:
        pytest.skip(gpu_problem)
    with hs.Cluster(cpu_workers=0, gpus=[0, 0]) as cluster:
        yield cluster


@contextlib.contextmanager
def apart(cluster):
    """Every process takes itself for another host."""

    def part(is_apart):
        from hybridsched.runtime import shared

        shared.domain, shared.real = (os.getpid, shared.domain) if is_apart else (shared.real, None)

    cluster.client.run(part, True)
    try:
        yield
    finally:
        cluster.client.run(part, False)


@pytest.fixture(params=["threads", "one host", "several hosts"])
def where(request, device):
    """The keywords that put a group there."""
    if request.param == "threads":
        yield {"device": device}
        return
    cluster = request.getfixturevalue(f"{device}s")
    with apart(cluster) if request.param == "several hosts" else contextlib.nullcontext():
        yield {"device": device, "cluster": cluster}


def diffusion(steps):
    """On a ring. Functions are made here so that they travel by value."""

    def diffuse(member, own):
        xp, left, right = (
            member.xp,
            (member.rank - 1) % member.size,
            (member.rank + 1) % member.size,
        )
        u = xp.zeros((len(own), own.shape[1] + 2))
        u[:, 1:-1] = xp.asarray(own)
        for _ in range(steps):
            rightward = member.exchange({right: u[:, -2]}, {left: u[:, 0]})
            leftward = member.exchange({left: u[:, 1]}, {right: u[:, -1]})
            total = member.sum(u[:, 1:-1].sum())
            leftward.wait()
            rightward.wait()
            u[:, 1:-1] = u[:, :-2] + 2 * u[:, 2:]
        return u[:, 1:-1].tolist(), total

    return diffuse


def tasks_of(cluster):
    return cluster.client.run_on_scheduler(
        lambda dask_scheduler: {x: y.state for x, y in dask_scheduler.tasks.items() if "group" in x}
    )


def assert_no_members(where):
    until(lambda: not any(x.name.startswith("hybridsched-member") for x in threading.enumerate()))
    if cluster := where.get("cluster"):
        until(lambda: not tasks_of(cluster))
        busy = lambda dask_worker: len(dask_worker.state.long_running)  # noqa: E731
        until(lambda: not any(cluster.client.run(busy).values()))


@pytest.mark.parametrize(("size", "height"), [(1, 3), (2, 900), (5, 3)])
def test_borders_and_sums_on_a_ring(where, size, height):
    u = values(np.random.default_rng(0), (height, 2 * size))
    with hs.Group(size, **where) as group:
        parts, totals = zip(*group.run(diffusion(9), each=np.hsplit(u, size)))
    for _ in range(9):
        total, u = u.sum(), np.roll(u, 1, 1) + 2 * np.roll(u, -1, 1)
    assert_equal(np.hstack(parts), u)
    assert totals == (total,) * size
    assert_no_members(where)


def test_sums_are_in_order_of_rank_and_state_stays(where):
    terms = np.random.default_rng(0).standard_normal((3, 700)) * [[1e16], [1], [-1e16]]
    with hs.Group(3, **where) as group:
        group.run(lambda member, own: member.state.update(own=member.xp.array(own)), each=terms)
        for _ in range(6):
            for found in group.run(lambda member: member.sum(member.state["own"])):
                assert_equal(found, (terms[0] + terms[1]) + terms[2])
        assert group.run(lambda member, step: member.sum(step * member.rank), step=2) == [6] * 3


def test_each_place_has_its_transport(where, request):
    def describe(member):
        link = member._post.links[1 - member.rank]
        return type(link).__name__, 1 - member.rank in member._gpu_slots

    place = request.node.callspec.params["where"]
    link = {"threads": "ThreadLink", "one host": "PipeLink", "several hosts": "WireLink"}[place]
    with hs.Group(2, **where) as group:
        is_on_gpu = where["device"] == "gpu" and link != "WireLink"
        assert group.run(describe) == [(link, is_on_gpu)] * 2


def test_large_arrays_travel_and_results_are_the_callers(where):
    def swap(member, own):
        own, other = member.xp.asarray(own), member.xp.empty(own.shape)
        member.exchange({1 - member.rank: own}, {1 - member.rank: other}).wait()
        return other.get() if member.device == "gpu" else other

    with hs.Group(2, **where) as group:
        sizes = (0, 1000, 1000, 1000, 30_000, 4_400_000)
        sent = [np.arange(2.0 * n).reshape(2, n) + i for i, n in enumerate(sizes)]
        received = [group.run(swap, each=each) for each in sent]
    for found, expected in zip(received, sent):
        assert np.array_equal(found, expected[::-1]) and found[0].flags.writeable


def test_spread_products(where):
    rng = np.random.default_rng(0)
    (whole, spoilt), x = hermitian(rng, (120,), "complex128"), values(rng, 120, "complex128")
    blocks = bsr(rng, uneven(rng, 40, 200), 40, (3, 3))
    for a, expected in ((whole, whole), (spoilt, whole), (blocks, blocks)):
        with linalg.operator(a, hermitian=a is spoilt, members=3, **where) as spread:
            assert_equal(spread @ x, expected @ x)


def test_a_krylov_loop_runs_inside_without_the_scheduler(device, request):
    def conjugate_gradients(part, b, steps):
        x, r, p = 0 * b, b, b
        norm = part.dot(r, r)
        for _ in range(steps):
            q = part.matvec(p)
            step = norm / part.dot(p, q)
            x, r = x + step * p, r - step * q
            before, norm = norm, part.dot(r, r)
            p = r + norm / before * p
        return x, norm

    cluster, a, b = request.getfixturevalue(f"{device}s"), chain(50, 2), np.ones(100)
    a, reports = (a + a.T).tobsr((2, 2)), []
    transitions = lambda dask_scheduler: dask_scheduler.transition_counter  # noqa: E731
    until(lambda: not tasks_of(cluster))
    with linalg.operator(a, cluster=cluster, report=reports.append) as spread:
        assert len(set(spread.devices)) == 2
        before = cluster.client.run_on_scheduler(transitions)
        x, norm = spread.run(conjugate_gradients, b, steps=50)
        np.testing.assert_allclose(spread @ x, b, atol=1e-9)
        assert norm < 1e-16 and cluster.client.run_on_scheduler(transitions) == before
        assert tuple(task.device for task in reports[0].tasks) == spread.devices
        assert all(key.startswith(f"group-spmv-{device}") for key in tasks_of(cluster))
        assert list(tasks_of(cluster).values()) == ["processing"] * 2


def test_residents_are_spread_until_they_are_dropped(device, request):
    cluster, rng = request.getfixturevalue(f"{device}s"), np.random.default_rng(0)
    (whole, spoilt), x = hermitian(rng, (90,)), values(rng, 90)
    blocks = bsr(rng, uneven(rng, 30, 99), 30, (3, 3))
    cases = (linalg.gemv, whole, whole), (linalg.symv, spoilt, whole), (linalg.spmv, blocks, blocks)
    for product, a, expected in cases:
        resident, reports = cluster.put(a), []
        assert_equal(product(a, x, cluster=cluster), expected @ x)
        y = product(resident, x, cluster=cluster)
        keys = tasks_of(cluster).keys()
        y = product(resident, y, cluster=cluster, report=reports.append)
        assert_equal(y, expected @ (expected @ x))
        assert tasks_of(cluster).keys() == keys and len({x.device for x in reports[0].tasks}) == 2
        del resident
        gc.collect()
        assert_no_members({"cluster": cluster})


def test_an_exception_ends_the_group(where):
    class Diverged(Exception):
        pass

    def divide(member):
        if member.rank == 2:
            raise Diverged("at step 7")
        return member.sum(1)

    group = hs.Group(3, **where)
    with pytest.raises(Diverged) as raised:
        group.run(divide)
    assert "member 2" in raised.value.__notes__[0] and group.closed
    with pytest.raises(hs.ClusterError, match="ended, after Diverged: at step 7"):
        group.run(divide)
    assert_no_members(where)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m: m.rank or m.sum(1), hs.InputError, "member 1's sum; member 1 has returned"),
        (
            lambda m: m.exchange({0: np.ones(1)}, {}).wait() if m.rank else m.sum(1),
            hs.InputError,
            "member 1's sum; member 1 waits for member 0's exchange",
        ),
        (
            lambda m: m.exchange({1 - m.rank: np.ones(2)}, {1 - m.rank: np.ones(3)}).wait(),
            hs.InputError,
            r"expects float64\[3\] from member \d, which sent float64\[2\]",
        ),
        (lambda m: m.sum(np.ones(m.rank + 1)), hs.InputError, "one of shape"),
        (lambda m: m.exchange({2: np.ones(1)}, {}), hs.InputError, "ranks are 0 to 1"),
        (lambda m: sys.exit(3), hs.ClusterError, r"SystemExit\(3\) was raised by member"),
        (lambda m: threading.Lock(), hs.ClusterError, "cannot be sent back"),
    ],
)
def test_mistakes_are_named_and_never_hang(cpus, function, error, message):
    with pytest.raises(error, match=message):
        hs.Group(2, cluster=cpus).run(function)


def test_bad_calls_leave_the_group_as_it_is(cpus):
    with hs.Group(cluster=cpus) as group:
        for call, message in (
            (lambda: group.run(print, threading.Lock()), "cannot be sent to a worker"),
            (lambda: group.run(print, each=[1]), "each of 2 members"),
            (lambda: group.run(3), "callable"),
            (lambda: hs.Group(1.5), "1 to 1,024 members"),
            (lambda: hs.Group(cluster="tcp://127.0.0.1:1"), "cluster must be"),
            (lambda: hs.Group(cluster=cpus, device="gpu"), "no GPU worker"),
            (lambda: hs.Group(cluster=cpus, nbytes=1e9, memory_limit=1e6), "raise memory_limit"),
        ):
            with pytest.raises(hs.InputError, match=message):
                call()
        assert group.run(lambda member: member.rank) == [0, 1]


def test_a_slow_member_is_no_deadlock_and_waiting_takes_no_core(cpus):
    def dawdle(member):
        time.sleep(0.8 * member.rank)
        start_s = time.thread_time()
        return member.sum(1), time.thread_time() - start_s

    with hs.Group(2, cluster=cpus) as group:
        assert all(total == 2 and busy_s < 0.1 for total, busy_s in group.run(dawdle))


def test_groups_and_jobs_share_the_workers(cpus):
    def count(group):
        return group.run(lambda member: sum(member.sum(1) for _ in range(50)))

    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(lambda size: hs.Group(size, cluster=cpus), (3, 4)))
        assert_equal(cpus.submit("ab->", np.ones((2, 2))).result(), np.float64(4))
        assert list(pool.map(count, groups)) == [[150] * 3, [200] * 4]
    del groups
    assert_no_members({"cluster": cpus})


def test_ctrl_c_ends_the_members(where):
    def loop(member, caller):
        if member.sum(1) and not member.rank:
            os.kill(caller, signal.SIGINT)
        while True:
            member.sum(1)

    group = hs.Group(2, **where)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            group.run(loop, os.getpid())
    finally:
        signal.signal(signal.SIGINT, before)
    assert group.closed
    assert_no_members(where)


def test_a_broken_connection_between_members_is_an_error(cpus):
    def cut(member):
        from distributed import get_worker

        member.sum(1)
        worker = get_worker()
        for comm, purpose in list(worker._comms.items())[::-1]:
            if member.rank and purpose == "hybridsched_group":  # the newest is the peer's
                worker.loop.add_callback(comm.abort)
                break
        while True:
            member.sum(1)

    with apart(cpus), pytest.raises(hs.ClusterError, match="of the group was lost to"):
        hs.Group(cluster=cpus).run(cut)


def test_a_caller_on_another_host(cpus, monkeypatch):
    monkeypatch.setattr(shared, "domain", lambda: "another host")
    with hs.Group(cluster=cpus) as group:
        found = group.run(lambda member, x: member.sum(x), np.ones(5000))
    assert_equal(found, np.full((2, 5000), 2.0))


def test_members_end_with_their_connection_or_their_callers_process(cpus):
    with hs.connect(cpus.address) as connection, ThreadPoolExecutor(1) as pool:
        group = hs.Group(cluster=connection)
        endless = pool.submit(group.run, lambda member: all(member.sum(1) for _ in iter(int, 1)))
        until(group._lock.locked)
        connection.close()
        with pytest.raises(hs.ClusterError, match="is closed"):
            endless.result()
    script = "import os, sys, hybridsched as hs; g = hs.Group(cluster=hs.connect(sys.argv[1]))"
    ended = subprocess.run([sys.executable, "-c", f"{script}; os._exit(7)", cpus.address])
    assert ended.returncode == 7
    assert_no_members({"cluster": cpus})


def test_seats_follow_the_costs():
    gpu = replace(NOMINAL_CPU, kind="gpu", launch_s=1e-5, memory_bytes_per_s=2e12)
    devices = [Device(f"gpu{i}", gpu, 10**9) for i in range(2)]
    devices.append(Device("cpu", replace(NOMINAL_CPU, threads=8), 10**10))

    def names(size, nbytes, busy=()):
        seats = choose_seats(devices, size, Load(0, nbytes), dict(busy)).seats
        return [(each.device.name, each.threads) for each in seats]

    assert names(None, 0) == names(None, 1e9) == [("gpu0", 1), ("gpu1", 1)]
    assert names(2, 1e4) == names(2, 3e9) == [("cpu", 4)] * 2
    assert names(1, 1e8, {"gpu0": 1}) == [("gpu1", 1)]


def test_narrow_integers_are_summed_wide_and_each_is_a_list():
    with hs.Group(3, device="cpu") as group:
        assert group.run(lambda member: member.sum(np.int32(2**30))) == [3 * 2**30] * 3
        for each in (dict.fromkeys(range(3)), np.array(3)):
            with pytest.raises(hs.InputError, match="each must be a list"):
                group.run(print, each=each)


def test_a_failed_group_restarts_with_empty_states_but_a_closed_one_does_not(cpus):
    for cluster in (None, cpus):
        group = hs.Group(3, device="cpu", cluster=cluster)
        for has_failed in (True, False):
            group.run(lambda member: member.state.update(old=1))
            if has_failed:
                with pytest.raises(ZeroDivisionError):
                    group.run(lambda member: 1 / member.rank)
            group.restart()
            assert group.run(lambda member: (member.sum(1), member.state)) == [(3, {})] * 3
        group.close()
        with pytest.raises(hs.ClusterError, match="the group is closed"):
            group.restart()


def test_what_a_group_keeps_is_not_given_out_again(cpus):
    nbytes = 1.2 * min(each.device.memory_bytes for each in cpus._everyone())
    with hs.Group(cluster=cpus, nbytes=nbytes), pytest.raises(hs.MemoryLimitError):
        hs.Group(cluster=cpus, nbytes=nbytes)
    hs.Group(cluster=cpus, nbytes=nbytes).close()


def test_a_product_just_after_a_death_finds_the_workers_that_are_left():
    with hs.Cluster(cpu_workers=2, gpus=0) as cluster:
        a, x, everyone = hs.put(np.eye(9)), np.arange(9.0), cluster._recruiter.usable()
        linalg.gemv(a, x, cluster=cluster)
        os.kill(min(cluster.client.run(os.getpid).values()), signal.SIGKILL)
        until(lambda: len(cluster.client.nthreads()) == 1)
        stale, usable = [everyone], cluster._recruiter.usable
        cluster._recruiter.usable = lambda: stale.pop() if stale else usable()
        assert_equal(linalg.gemv(a, x, cluster=cluster), x)
        assert not stale
        stale.append(everyone)
        with hs.Group(2, cluster=cluster) as group:
            assert len(set(group.run(lambda member: os.getpid()))) == 1 and not stale


def test_a_workers_death_is_an_error_and_residents_move(cpus):
    """Last, since it costs the cluster a worker."""

    def die(member):
        if member.rank:
            os.kill(os.getpid(), signal.SIGKILL)
        member.sum(1)

    a, x = cpus.put(np.eye(9)), np.arange(9.0)
    linalg.symv(a, x, cluster=cpus)
    idle, group = hs.Group(cluster=cpus), hs.Group(cluster=cpus)
    survivor = group.run(lambda member: os.getpid())[0]
    with pytest.raises(hs.ClusterError, match=r"member 1 (of the group was lost|is gone)"):
        group.run(die)
    until(lambda: idle.closed)
    assert_equal(linalg.symv(a, x, cluster=cpus), x)
    assert psutil.pid_exists(survivor)

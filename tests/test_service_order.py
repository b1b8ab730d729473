"""Which job starts when: the rules alone, and on a real service."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving import long_work, serving
from waiting import until

import hybridsched as hs
from benchmarks.served import joined
from hybridsched.scheduling.admission import LONG_SHARE, Admission, Claim
from hybridsched.scheduling.shares import Shares

BUDGET = 1000
_ids = map("{:08}".format, itertools.count())


def claim(user="a", priority=0, nbytes=10, is_brief=False, **more):
    return Claim(next(_ids), user, priority, nbytes, is_brief, **more)


def admitted(admission, *claims, kinds=("cpu",), used=None):
    for each in claims:
        admission.add(each)
    return list(admission.admit(kinds, lambda user: (used or {}).get(user, 0.0)))


claims = st.builds(
    claim,
    st.sampled_from("abc"),
    st.integers(-1, 1),
    st.integers(0, int(LONG_SHARE * BUDGET)),
    st.booleans(),
    is_alone=st.sampled_from([False] * 9 + [True]),
)


@given(st.lists(claims | st.integers(0, 99), max_size=60))
def test_the_budget_holds_and_every_job_starts_once(events):
    admission, running, started = Admission(BUDGET), [], []
    for event in [*events, *[0] * len(events)]:
        if isinstance(event, Claim):
            admission.add(event)
        elif running:
            admission.remove(running.pop(event % len(running)))
        running += (new := admitted(admission))
        started += new
        assert admission.admitted_bytes == sum(each.nbytes for each in running) <= BUDGET
        assert len(running) == 1 or not any(each.is_alone for each in running)
    assert sorted(x.id for x in started) == [x.id for x in events if isinstance(x, Claim)]


def test_the_user_who_has_had_least_goes_first_whatever_the_priorities():
    greedy, modest = claim("a", 1000, 600), claim("b", -5, 600)
    assert admitted(Admission(BUDGET), greedy, modest, used={"a": 9, "b": 1}) == [modest]


def test_small_jobs_do_not_starve_a_large_one_but_brief_ones_pass_it():
    admission, large = Admission(BUDGET), claim("b", nbytes=800)
    (first,) = admitted(admission, claim("a", nbytes=300))
    assert not admitted(admission, large, later := claim("c", nbytes=10))
    assert "memory" in admission.reason(large) and "earlier job" in admission.reason(later)
    assert admitted(admission, brief := claim("c", is_brief=True)) == [brief]
    admission.shrink(first, 50)
    assert admitted(admission) == [large, later]


def test_a_job_that_needs_a_gpu_holds_up_no_other():
    admission, waiting, other = Admission(BUDGET), claim(needs=frozenset({"gpu"})), claim()
    assert admitted(admission, waiting, other) == [other]
    assert admission.reason(waiting) == "a GPU worker"
    assert admitted(admission, kinds=("cpu", "gpu")) == [waiting]


def test_past_use_fades():
    shares = Shares()
    shares.charge("a", 8.0, now_s=0.0)
    shares.charge("a", 1.0, now_s=60.0)
    assert (shares.used_s("a", 120.0), shares.used_s("b", 120.0)) == (2.5, 0.0)


def test_a_service_orders_limits_and_forgets_its_jobs(tmp_path):
    flags = "--cpu-workers", "0", "--gpus", "0", "--memory", "100MiB", "--retention", "4s"
    with serving(tmp_path, *flags, max_queued=4) as service:
        connection, arguments = service.connect(), long_work(0.01)[0]
        jobs = [connection.submit(*arguments, priority=each) for each in (0, 5, -5, 5)]
        with pytest.raises(hs.LimitError, match="max-queued"):
            connection.submit(*arguments)
        jobs.pop().cancel()
        with pytest.raises(hs.MemoryLimitError, match="90 MiB"):
            connection.submit(*[each * hs.lazy(np.ones(2**21, np.int64)) for each in (2, 3, 4)])
        with joined(service):
            assert all(job.wait(60) for job in jobs)
        infos = sorted((job.info() for job in jobs), key=lambda info: info["started_at"])
        assert [(x["priority"], x["status"]) for x in infos] == [
            (x, "finished") for x in (5, 0, -5)
        ]
        for before, after in itertools.pairwise(infos):  # two do not fit
            assert before["ended_at"] <= after["started_at"]
        until(lambda: not connection.jobs())
        until(lambda: not any((service.state / "jobs").iterdir()))


def test_users_share_a_worker_however_many_jobs_each_has(tmp_path):
    with serving(tmp_path, "--cpu-workers", "0", "--gpus", "0", tokens=True) as service:
        alice, bob, arguments = service.connect("alice"), service.connect("bob"), long_work(0.2)[0]
        flood = [alice.submit(*arguments, priority=1000) for _ in range(10)]
        late = bob.submit(*arguments)
        with joined(service):
            assert all(job.wait(90) for job in (*flood, late))
        assert sum(job.info()["ended_at"] < late.info()["ended_at"] for job in flood) <= 4

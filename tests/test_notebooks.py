"""What Jupyter shows, awaiting jobs, and scripts without a main guard."""

import asyncio
import dataclasses
import json
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from serving import serving
from waiting import until

import hybridsched as hs
from hybridsched.runtime.display.layout import Wire
from hybridsched.runtime.timeline import Event

HOSTILE = '<img src="x"> & \x1b'
SHOWN = HOSTILE.replace("\x1b", r"\x1b")
MACHINE = Path(__file__).parents[1] / "examples" / "machines" / "h100_cluster.yaml"
A = np.random.default_rng(0).random((40, 40))
TREE, GRAPH, TIMELINE = "the contraction's tree", "the graph of tasks", "the timeline"

SCRIPT = """
import asyncio, json, os, time
import dask, numpy as np
import hybridsched as hs

class Ones(hs.Filler):
    shape = 6, 6
    def on_cpu(self, context, region, out):
        out[...] = 1

class Total(hs.Task):
    name, shape, multiply_adds = "total", (), 1
    inputs = [(0, (slice(None), slice(None)))]
    def workspace_bytes(self, kind, threads, room_bytes):
        return 0
    def on_cpu(self, context, x):
        return np.sum(x)[None]

async def main():
    a, total = np.ones((6, 6)), hs.contract("ab->", hs.lazy(Ones()))
    sums = [hs.contract("ab->", a), total.compute(), *dask.compute(total)]
    cluster = hs.Cluster(1, 0)
    sums += [await cluster.submit(total), total.compute(), *dask.compute(total)]
    sums.append(hs.sum_tasks(lambda count: [Total()], [a], cluster=cluster))
    sums += hs.Group(1, cluster=cluster).run(lambda member: member.sum(a.size))
    pids = [*cluster.client.run(os.getpid).values()]
    print(json.dumps([[*map(float, sums)], pids, cluster._repr_html_()]))
    job = cluster.call(time.sleep, 600)
    while job.status == "queued":
        await asyncio.sleep(0.01)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service"), "--cpu-workers", "1", "--gpus", "0") as served:
        yield served


def parsed(thing):
    """It must be well formed, small, and free of anything that runs or loads."""
    html = thing if isinstance(thing, str) else thing._repr_html_()
    root = ElementTree.fromstring(html)
    assert len(html) < 250_000 and not {x.tag for x in root.iter()} & {"script", "img", "style"}
    return root


def text(thing):
    return " ".join(parsed(thing).itertext())


def picture(thing, label):
    (found,) = [x for x in parsed(thing).iter("svg") if x.get("aria-label") == label]
    return found


def titles(svg):
    return [each.text for each in svg.iter("title")]


def test_a_tree_has_each_step_above_what_it_reads():
    shapes = (2, 3), (3, 50), (50, 60), (60, 70)
    report = hs.plan("ab,bc,cd,de->ae", *shapes, optimize=[(0, 1), (0, 1), (0, 1)]).report()
    discs = {x[0].text.split(":")[0]: x for x in picture(report, TREE).iter("circle") if len(x)}
    first, second, last = (float(discs[f"step {i}"].get("cy")) for i in range(3))
    assert last < first == second
    assert all(step.contraction in text(report) for step in report.steps)


def test_what_pictures_need_stays_out_of_records():
    report = hs.plan("ab,bc->ac", A, A).report()
    assert not [key for key in report.to_dict() if key.startswith("_")]
    older = pickle.loads(pickle.dumps(report))
    del vars(older)["_task_wires"], vars(older)["_step_wires"]
    assert older == report and "ab,bc->ac" in text(older)


def test_labels_stay_text():
    report = hs.plan(A, ["<img>", "&\x1b"], A, ["&\x1b", "k"], optimize="greedy").report()
    assert r"(<img> &\x1b)" in text(report) and "<img>" in titles(picture(report, TREE))[0]


def test_nothing_to_compute():
    assert "float64[3, 3]" in text(hs.plan("ab,bc->ac", (3, 0), (0, 3)))
    assert "0 events" in text(hs.Timeline(()))


def test_a_long_chain_is_cut_short():
    arguments = [x for i in range(300) for x in ((2, 2), [i, i + 1])]
    found = titles(picture(hs.plan(*arguments, optimize="none").report(), TREE))
    assert len(found) == 101 and sum("under" in each for each in found) == 1


def test_thousands_of_tasks_and_events_are_merged():
    report, count = hs.plan("ab,bc->ac", A, A).report(), 5000
    names = [f"{HOSTILE * 50}gpu{i % 100}" for i in range(count)]
    tasks = [dataclasses.replace(report.tasks[0], name=x, device=x) for x in names]
    wires = [Wire(x, "gpu", [i // 2, i // 3], i + 1) for i, x in enumerate(names)]
    large = dataclasses.replace(report, tasks=tuple(tasks), _task_wires=tuple(wires))
    merged = [re.search(r"and ([\d,]+) more", x) for x in titles(picture(large, GRAPH))[:-1]]
    assert sum(1 + int(x[1].replace(",", "")) if x else 1 for x in merged) == count
    events = hs.Timeline(tuple(Event(x, "compute", x, i, i + 1) for i, x in enumerate(names)))
    assert 100 < len(titles(picture(events, TIMELINE))) <= 400 and "68 more devices" in text(events)


def test_a_graph_gains_a_timeline_once_it_has_run():
    plan = hs.plan(hs.linalg.cholesky(hs.lazy(np.eye(16)), tile=8), device="cpu")
    assert len(titles(picture(plan, GRAPH))) == len(plan.report().tasks) + 1
    assert "Timeline" not in text(plan)
    plan()
    assert len(titles(picture(plan, TIMELINE))) == len(plan.timeline().events)


def test_a_simulation_says_so_and_colours_its_devices():
    report = hs.simulate("ab,bc->ac", *[(60_000, 60_000)] * 2, machine=MACHINE, hosts=1)
    fills = {x.get("fill") for x in picture(report, GRAPH).iter("circle")} - {"currentColor"}
    assert len(fills) == min(len({x.device for x in report.tasks}), 6) > 1
    assert fills == {x.get("fill") for x in picture(report, TIMELINE).iter("rect")}
    assert "Timeline (simulated)" in text(report)


def test_a_script_without_a_guard_runs_in_a_loop_and_leaves_no_worker(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=150)
    assert (done.returncode, done.stderr) == (0, "")
    sums, pids, html = json.loads(done.stdout)
    assert sums == [36] * 8 and "cpu0" in text(html)
    assert len(pids) == 1 and not psutil.pid_exists(pids[0])


def test_a_clusters_jobs_are_awaited_and_shown(service):
    def fail(message):
        raise ValueError(message)

    def spin(monitor):
        while True:
            monitor(0.5)
            time.sleep(0.01)

    async def main():
        with hs.connect(service.scheduler) as cluster:
            np.testing.assert_allclose(await (job := cluster.submit("ab,bc->ac", A, A)), A @ A)
            assert "finished" in text(job) and titles(picture(job, TIMELINE))
            with pytest.raises(hs.ClusterError, match="ValueError"):
                await (job := cluster.call(fail, HOSTILE, name=HOSTILE))
            assert text(job).count(SHOWN) == 2
            job = cluster.call(spin, monitored=True)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(job, 0.05)
            until(lambda: "50%" in text(job))
            assert "running" in text(job) and "CPU" in text(cluster)
            waiting = asyncio.gather(job, asyncio.ensure_future(job), return_exceptions=True)
            asyncio.get_running_loop().call_later(0.01, job.cancel)
            assert [*map(type, await waiting)] == [hs.JobCancelledError] * 2
        assert "closed" in text(cluster)

    asyncio.run(main())


def test_a_services_jobs_are_awaited_and_shown_also_once_it_is_gone(service):
    async def main():
        job = connection.submit("ab,bc->ac", A, A, name='<img src="x">')
        np.testing.assert_allclose(await connection.job(job.id), A @ A)
        return job

    connection = service.connect()
    job = asyncio.run(main())
    assert all(each in text(job) for each in ("finished", '<img src="x">', "ab,bc->ac"))
    assert connection.info()["devices"][0]["name"] in text(connection)
    service.stop()
    assert "As last seen" in text(job) and "does not answer" in text(connection)

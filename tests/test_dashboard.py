"""The dashboard's pages in a real browser, on real services."""

import base64
import contextlib
import re
import zlib

import numpy as np
import psutil
import pytest
from browser import browsing
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from serving import long_work, serving
from waiting import until

import hybridsched as hs
from benchmarks.served import workers_of
from hybridsched.runtime.display.bars import bars_of
from hybridsched.runtime.launcher import Workers
from hybridsched.service.dashboard.graph import graph_of
from hybridsched.service.dashboard.predictions import timings_of
from hybridsched.service.records import EventInfo, TaskInfo

# Each would add an element of the class x, or show as something else, if it were not text.
NAME = '"></script><img class=x src=x onerror=alert(1)>{{7*7}}$$a$$'
LABEL, WORKER = "<i class=x>", '<b class="x">'
DEVICES = ["cpu0", f"{WORKER}cpu0"]
SMALL = "ab,bc->ac", np.eye(3), np.eye(3)
TIME = r"[\d.]+ (us|ms|s|min)"


@pytest.fixture(scope="module")
def chromium():
    with browsing() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    chromium.errors()
    yield chromium
    errors = chromium.errors()
    chromium.driver.get("about:blank")
    assert not [each for each in errors if "status of 401" not in each]  # that is the login form


def look(browser, panel, *texts):
    for text in texts:
        browser.await_text(panel, text)
    assert not browser.run("return document.querySelector('.x')")


def row(job):
    return f'tr[data-job="{job.id}"]'


def cancel(browser, job):
    browser.find(f'[data-cancel="{job.id}"]').click()
    return browser.driver.switch_to.alert


def done(job):
    return [task for task in job.report().tasks if task.actual_s is not None]


def job_of_many_tasks(connection, seconds):
    """So many that some still wait when others are done, and so few that each has its own node.

    Their number follows the workers' calibration, which may have met a busy machine.
    """
    job = connection.submit(*long_work(seconds)[0], name=NAME, memory_limit="100MB")
    until(lambda: job.report().tasks, 60)
    if 20 <= (count := len(job.report().tasks)) <= 80:
        return job
    job.cancel()
    return job_of_many_tasks(connection, seconds * 40 / count)


@contextlib.contextmanager
def halted(service):
    """So that a running job stays as it is, however slow the browser."""
    workers = service.workers() + workers_of(psutil.Process())
    for worker in workers:
        worker.suspend()
    try:
        yield
    finally:
        for worker in workers:
            worker.resume()


class TestWithoutTokens:
    @pytest.fixture(scope="class")
    @staticmethod
    def service(chromium, tmp_path_factory):
        folder, guest = tmp_path_factory.mktemp("open"), Workers(1, 0, None)
        with serving(folder, "--cpu-workers", "1", "--gpus", "0") as service:
            try:
                guest.start(service.scheduler, "127.0.0.1", WORKER, for_service=True)
                connection = service.connect()
                until(lambda: len(connection.info()["devices"]) == 2)
                yield service
            finally:
                guest.stop()

    def test_every_page_shows_a_running_job(self, browser, service, request):
        browser.open(f"{service.url}/devices")
        job = job_of_many_tasks(service.connect(), 35)
        request.addfinalizer(job.cancel)
        until(lambda: job.progress and {x.device for x in done(job)} == {*DEVICES}, 120)
        until(lambda: max(browser.drawn("utilisation", "busy"), default=0) > 0.05)
        with halted(service):
            look(browser, "#devices", *DEVICES, "%", "MiB of", "n/a")
            look(browser, "#pcie", "no GPU")
            assert max(browser.drawn("memory", "memory")) > 0.02
            colours = {*browser.drawn("memory", "colour")}
            assert len(colours) == 2

            browser.follow('.navbar a[href="jobs"]')
            look(browser, row(job), NAME, "running", f"{job.progress:.0%}")
            assert re.search(rf"%\s+{TIME}\s+{TIME}\s+Cancel", browser.text(row(job)))

            browser.follow(f"{row(job)} a")
            tasks, count = job.report().tasks, len(done(job))
            look(browser, "#heading", NAME, "running", "Time left")
            look(browser, "#steps", "6 tensors", f"in {len(tasks)} tasks")
            look(browser, "#graph", *DEVICES)
            until(lambda: {*browser.drawn("graph", "state")} == {"done", "running", "waiting"})
            assert {*browser.drawn("graph", "colour")} == colours

            browser.follow('#tabs a[href^="timeline"]')
            look(browser, "#lanes", *DEVICES)
            until(lambda: browser.drawn("timeline", "row"))
            assert {(x, "compute") for x in DEVICES} <= {
                *map(tuple, browser.drawn("timeline", "row"))
            }

            browser.follow('#tabs a[href^="predictions"]')
            look(browser, "#tallies", *DEVICES)
            look(browser, "#predictions", f"{count} tasks")
            until(lambda: browser.drawn("predictions", "y") == [x.actual_s for x in done(job)])
            assert browser.drawn("predictions", "x") == [x.predicted_s for x in done(job)]

            browser.follow('#tabs a[href^="routes"]')
            reasons = [f"{device}: {why}" for device, why in tasks[0].rejected.items()]
            assert any("would finish" in reason for reason in reasons)
            look(browser, "#routes tbody tr", tasks[0].device, "done", *reasons)
            until(lambda: browser.drawn("graph", "task"))
            browser.point_at("graph", 1).perform()
            until(lambda: all(device in browser.tooltip() for device in DEVICES))
            browser.point_at("graph", 1).click().perform()
            look(browser, "#routes", "to see all tasks")
            assert browser.text("#routes td") == "1"
        until(lambda: browser.drawn("graph", "state").count("done") > count, 120)
        cancel(browser, job).accept()
        look(browser, "#heading", "cancelled")
        until(lambda: {*browser.drawn("graph", "state")} == {"done", "not done"})
        assert job.status == "cancelled"

    def test_a_page_without_an_id_follows_the_latest_job(self, browser, service):
        connection, square = service.connect(), np.eye(3)
        small = connection.submit(square, [LABEL, "b"], square, ["b", "c"])
        browser.open(f"{service.url}/job")
        look(browser, "#heading", small.id, "finished", "float64[3, 3]")
        look(browser, "#steps", LABEL, "direct", "server")
        until(lambda: browser.drawn("timeline", "right") == [small.info()["actual_s"]])

        failed = connection.submit(*long_work(3)[0], memory_limit=8)
        look(browser, "#heading", failed.id, "failed", "MemoryLimitError", "raise memory_limit")
        look(browser, "#graph", "Nothing was recorded")

        product = hs.contract("ab,bc->ac", hs.lazy(square), square)
        connection.submit(product + hs.contract("ab,bc->ca", product, product), name="lazy")
        look(browser, "#heading", "lazy", "finished")
        until(lambda: {*browser.drawn("graph", "state")} == {"done"})

    def test_a_worker_name_is_text_in_the_metrics(self, service):
        families = text_string_to_metric_families(service.http("GET", "/metrics").data.decode())
        [used] = (x for x in families if x.name == "hybridsched_device_memory_used_bytes")
        assert {sample.labels["device"] for sample in used.samples} == {*DEVICES}

    def test_ended_jobs_are_filtered_and_paged(self, browser, service):
        connection = service.connect()
        for _ in range(27):
            connection.submit(*SMALL).result()
        connection.submit(*long_work(3)[0], memory_limit=8).wait()
        shown = "return [...document.querySelectorAll('tr[data-job]')].map(x => x.dataset.job)"
        browser.open(f"{service.url}/jobs?status=finished")
        first = browser.run(shown)
        browser.follow('a[href*="before="]')
        assert len(first) == 25
        assert first + browser.run(shown) == [job.id for job in connection.jobs("finished")]


class TestWithTokens:
    @pytest.fixture(scope="class")
    @staticmethod
    def service(chromium, tmp_path_factory):
        """Without workers, so that jobs stay queued."""
        flags = "--cpu-workers", "0", "--gpus", "0"
        with serving(tmp_path_factory.mktemp("secure"), *flags, tokens=True, in_server=0) as found:
            yield found

    def test_the_login_form_leads_to_the_page_that_was_asked_for(self, browser, service):
        browser.driver.execute_cdp_cmd("Network.clearBrowserCookies", {})
        browser.driver.get(f"{service.url}/devices")
        for token in ("wrong", service.tokens["alice"]):
            look(browser, "form", "needs your token")
            browser.find("[name=token]").send_keys(token)
            browser.leave_by("button")
        browser.await_live()
        look(browser, "#devices", "No worker has joined")
        assert browser.driver.current_url.startswith("https://")

        browser.leave_by('.navbar a[href="status"]')
        until(lambda: browser.run("return window.Bokeh?.documents[0]?.roots().length"))
        links = browser.run("return [...document.querySelectorAll('.navbar a')].map(x => x.href)")
        ours = "jobs", "devices", "job", "timeline", "predictions", "routes"
        assert {f"{service.url}/{path}" for path in ours} <= {*links}

    def test_users_see_and_cancel_only_their_own_jobs(self, browser, service):
        alice, bob = service.connect("alice"), service.connect("bob")
        kept, hers = (alice.submit(*SMALL, name=NAME) for _ in range(2))
        his = bob.submit(*SMALL, name="bob's secret")
        browser.open(f"{service.url}/job?id={his.id}&token={service.tokens['alice']}")
        assert browser.driver.current_url == f"{service.url}/job?id={his.id}"
        look(browser, "#heading", "You have no job")

        browser.follow('#tabs a[href="jobs"]')
        look(browser, row(hers), NAME, "alice", "queued", "waits for a worker")
        assert his.id not in browser.driver.page_source
        cancel(browser, kept).dismiss()
        # As the button would, if she had one. Messages keep their order, so the next waits for it.
        browser.run("Bokeh.documents[0].get_model_by_name('panels').tags = [arguments[0]]", his.id)
        cancel(browser, hers).accept()
        look(browser, f"#ended {row(hers)}", "cancelled")
        assert [job.status for job in (kept, hers, his)] == ["queued", "cancelled", "queued"]

        browser.open(f"{service.url}/jobs?token={service.tokens['root']}")
        look(browser, "#active", NAME, "bob's secret")
        cancel(browser, his).accept()
        until(lambda: his.status == "cancelled")

    def test_an_open_page_comes_back_after_a_restart(self, browser, service):
        job = service.connect("bob").submit(*SMALL)
        browser.open(f"{service.url}/job?token={service.tokens['bob']}")
        assert not browser.find("#lost").is_displayed()
        service.stop()
        until(browser.find("#lost").is_displayed)
        service.start()
        job.cancel()
        look(browser, "#heading", job.id, "cancelled")
        assert all("/health" in each for each in browser.errors())

    @pytest.mark.parametrize("path", ["jobs", "job", "devices", "status"])
    @pytest.mark.parametrize("header", ["Cookie", "Authorization"])
    def test_no_token_is_in_a_page(self, service, path, header):
        token = service.tokens["alice"]
        value = f"hybridsched-token={token}" if header == "Cookie" else f"Bearer {token}"
        page = service.http("GET", f"/{path}", headers={header: value}).data.decode()
        # Bokeh packs the request's headers and cookies into the key of the page's socket.
        key = base64.urlsafe_b64decode(re.search(r'"token":"([\w-]+)', page)[1] + "==").decode()
        packed = re.search(r'"__bk__zlib_": "([\w-]+)', key)[1]
        request = zlib.decompress(base64.urlsafe_b64decode(packed + "==")).decode()
        assert "user alice" in request
        assert token not in page + key + request


def task(device, reads, makes):
    figures = dict.fromkeys(("pieces", "predicted_s", "actual_s", "compute_s"), 1)
    figures |= dict.fromkeys(("transfer_s", "bytes_in", "bytes_out"), 0)
    where = {"device": device, "kind": "cpu", "rejected": {}}
    return TaskInfo(name="t", state="done", reads=reads, makes=makes, **where, **figures)


@settings(max_examples=25)
@given(
    st.sampled_from([1, 2, 7, 61, 130]), st.sampled_from([1, 3, 81]), st.sampled_from([1, 3, 50])
)
def test_a_graph_of_any_size_has_each_task_in_one_of_few_nodes(depth, width, devices):
    tasks = [
        task(f"cpu{place % devices}", [layer - 1] * bool(layer), layer)
        for layer in range(depth)
        for place in range(width)
    ]
    graph = graph_of(tasks)
    nodes, edges = graph.layout.nodes, graph.layout.edges
    assert sorted(x for node in nodes for x in node.tasks) == list(range(len(tasks)))
    assert len(nodes) <= 400 and len(edges) <= 1200
    assert all(nodes[a].layer < nodes[b].layer for a, b in edges)
    assert all(0 < node[axis] < 1 for node in (*graph.nodes, graph.result) for axis in "xy")
    last = {x for node in graph.layout.last for x in nodes[node].tasks}
    assert last >= set(range(len(tasks) - width, len(tasks)))
    if depth <= 7 and width <= 3:
        assert (len(nodes), len(edges)) == (len(tasks), (depth - 1) * width**2)
    if devices <= 3:
        assert all(len({tasks[x].device for x in node.tasks}) == 1 for node in nodes)
    timings = timings_of(tasks)
    assert min(len(tasks), 250) <= len(timings.sample) <= 500
    assert sum(tally.tasks for tally in timings.by_device.values()) == len(tasks)


@pytest.mark.parametrize(("count", "devices"), [(0, 1), (1500, 2), (1600, 1), (9000, 40)])
def test_a_timeline_of_any_size_has_few_bars_that_cover_its_events(count, devices):
    names, lanes = [f"gpu{i}" for i in range(devices)], ("copy in", "compute", "copy out")
    events = [
        EventInfo(
            device=names[i % devices], lane=lanes[i % 3], name="t", start_s=i, end_s=i + 1, nbytes=8
        )
        for i in range(count)
    ]
    found = bars_of(events, names)
    assert min(count, 1000) <= len(found.bars) <= 1500
    assert (found.is_merged, found.hidden_devices) == (count > 1500, max(devices - 32, 0))
    spans = {each: [] for each in found.rows}
    for bar in found.bars:
        spans[found.rows[bar["row"]]].append((bar["left"], bar["right"]))
    for x in events:
        covers = (a <= x.start_s and x.end_s <= b for a, b in spans.get((x.device, x.lane), ()))
        assert any(covers) == (x.device in names[:32])

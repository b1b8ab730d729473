"""The service over HTTP against bare Dask, and the server's memory."""

import contextlib
import functools
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from logging import CRITICAL
from pathlib import Path
from typing import Any

import dask.config
import numpy as np
import psutil
from distributed import Client, LocalCluster

import hybridsched as hs
from benchmarks.harness import Row, Target, Timed, close_to, measure, random
from benchmarks.served import Served, clique

SIDE, CLIENTS, RUSH_S, BARE_TASKS = 16, 32, 5.0, 3000
LONG_S, UPLOAD_BYTES = 600, 2 * 10**9
ON_WORKERS = {"in_server": 0}
SECOND, MEGABYTE = Timed(1, 1, 1), Timed(10**6, 10**6, 1)


def service_latency() -> Iterator[Row]:
    """Dask's task does nothing, and is not written to a disk."""
    with _bare(1, 1) as client:
        theirs = measure(lambda: client.submit(int, pure=False).result(), _is_zero, 2.0)
    a, b = random(SIDE, SIDE), random(SIDE, SIDE)
    for case, settings, user in (
        ("a small job", {}, None),
        ("with a token and TLS", {}, "user"),
        ("forced through a worker", ON_WORKERS, None),
    ):
        with _service(settings, user) as service:
            run = functools.partial(_product, service.connect(user), a, b)
            ours = measure(run, close_to(a @ b), 2.0)
        yield Row(case, ours, "a bare Dask round trip", theirs, Target(5, 2, is_ratio=True))


def service_throughput() -> Iterator[Row]:
    """Each client waits for its result before its next job. Dask gets all its tasks at once.

    Dask's queue at the scheduler is off, which makes it several times faster at empty tasks.
    """
    with dask.config.set({"distributed.scheduler.worker-saturation": "inf"}):
        rates = {f"{x}x{y}": _bare_rate(x, y) for x, y in ((2, 4), (4, 4), (8, 1), (8, 4))}
    theirs = Timed(*[1 / max(rates.values())] * 2, BARE_TASKS)
    for case, settings in (("small jobs", {}), ("forced through workers", ON_WORKERS)):
        with _service(settings) as service, _crowd() as crowd:
            first, rate = (crowd(service.url, None, seconds) for seconds in (1.0, RUSH_S))
        notes = {"jobs_per_s": rate, "dask_tasks_per_s_by_workers_and_threads": rates}
        ours = Timed(1 / first, 1 / rate, round(rate * RUSH_S))
        yield Row(f"{case}, {CLIENTS} clients", ours, "bare Dask", theirs, Target(0.2, 0.6), notes)


def service_wait() -> Iterator[Row]:
    """The longest time to a result, from the long job's submission until it has run for a while."""
    a = random(SIDE, SIDE)
    for case, settings in (("a small job", {}), ("forced through a worker", ON_WORKERS)):
        with _service(settings) as service:
            connection, check = service.connect(), close_to(a @ a)
            measure(functools.partial(_product, connection, a, a), check)
            extent = _extent_for(connection, LONG_S)
            long = connection.submit(*clique(5, extent)[0])
            waits, running_since = list[float](), None
            while running_since is None or time.monotonic() < running_since + 10:
                start = time.perf_counter()
                result = _product(connection, a, a)
                waits.append(time.perf_counter() - start)
                check(result)
                time.sleep(0.05)
                if running_since is None and long.info()["predicted_s"]:
                    running_since = time.monotonic()
            assert long.status == "running"
            busy = sorted({x.device for x in long.report().tasks})
            notes = {"median_s": statistics.median(waits), "long_job_on": ", ".join(busy)}
            notes["long_job_predicted_s"] = long.info()["predicted_s"]
        ours = Timed(waits[0], max(waits), len(waits))
        yield Row(f"{case}, worst", ours, "a second", SECOND, Target(2, 0.2, is_ratio=True), notes)


def service_memory() -> Iterator[Row]:
    """The resident size of the server's process."""
    for case, settings in (("small jobs", {}), ("forced through workers", ON_WORKERS)):
        with _service(settings) as service, _crowd() as crowd:
            server, sizes = psutil.Process(service.process.pid), []
            for jobs in (1000, 9000):
                crowd(service.url, jobs, None)
                sizes.append(server.memory_info().rss)
        after, before = (Timed(x, x, 1) for x in sizes[::-1])
        target, notes = Target(1.1, 1.02, is_ratio=True), {"growth": sizes[1] / sizes[0] - 1}
        yield Row(f"{case}, job 10,000", after, "job 1,000", before, target, notes, "bytes")


def service_upload() -> Iterator[Row]:
    """The server and the helpers that read for it, sampled every 5 ms until the job has ended."""
    with _service({}) as service:
        connection, columns = service.connect(), 10_000
        vector, path = random(columns), service.state.with_name("matrix.npy")
        found = []
        for rows in (1000, UPLOAD_BYTES // 8 // columns):  # the first starts a helper
            matrix = random(rows, columns)
            np.save(path, matrix)
            with _extra_bytes(service) as extra:
                start = time.perf_counter()
                job = connection.submit("ab,b->a", hs.lazy(path), vector)
                seconds = time.perf_counter() - start
                close_to(matrix @ vector)(job.result())
            found.append(max(extra))
        target, notes = Target(256, 64, is_ratio=True), {"bytes_per_s": UPLOAD_BYTES / seconds}
        yield Row("a 2 GB upload", Timed(*found, 1), "a megabyte", MEGABYTE, target, notes, "bytes")


@contextlib.contextmanager
def _service(settings: dict[str, Any], user: str | None = None) -> Iterator[Served]:
    with tempfile.TemporaryDirectory() as folder:
        service = Served(Path(folder), settings=settings)
        if user:
            service.secure("--user", user)
        with service:
            yield service


@contextlib.contextmanager
def _bare(workers: int, threads: int) -> Iterator[Client]:
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": CRITICAL}
    options["threads_per_worker"] = threads
    with LocalCluster(n_workers=workers, **options) as cluster, Client(cluster) as client:
        yield client


def _bare_rate(workers: int, threads: int) -> float:
    with _bare(workers, threads) as client:
        run = lambda: client.gather(client.map(int, [0] * BARE_TASKS, pure=False))  # noqa: E731
        timed = measure(run, lambda results: _is_zero(sum(results)), 0, 1, 0)
    return BARE_TASKS / min(timed.first_s, timed.median_s)


def _is_zero(result: int) -> None:
    assert result == 0


def _product(connection: Any, a: np.ndarray, b: np.ndarray) -> Any:
    return connection.submit("ab,bc->ac", a, b).result()


def _extent_for(connection: Any, seconds: float) -> int:
    """That of a five-clique which the service predicts to take at least so long."""
    extent = 300
    while True:
        job = connection.submit(*clique(5, extent)[0])
        while not (predicted_s := job.info()["predicted_s"]):
            if job.wait(0.05):
                job.result()
        job.cancel()
        if predicted_s >= seconds:
            return extent
        extent = int(extent * (1.2 * seconds / predicted_s) ** 0.2)


@contextlib.contextmanager
def _crowd() -> Iterator[Callable[[str, int | None, float | None], float]]:
    """Gives a function that runs so many jobs, or for so long, and returns jobs a second."""
    processes = 8 if (psutil.cpu_count() or 1) >= 8 else 1

    def crowd(url: str, jobs: int | None, seconds: float | None) -> float:
        share, start = jobs and jobs // processes, time.time() + 0.5
        rush = functools.partial(_rush, url, CLIENTS // processes, share, start, seconds)
        return sum(pool.map(rush, range(processes))) / (time.time() - start)

    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_import, range(processes)))
        yield crowd


def _import(_: int) -> None:
    import hybridsched.remote.connection  # noqa: F401

    time.sleep(1)  # so that each process gets a call


def _rush(
    url: str, clients: int, jobs: int | None, start: float, seconds: float | None, seed: int
) -> int:
    """Each job has other values, and one of 16 shapes."""

    def client(number: int) -> int:
        rng, done = np.random.default_rng([seed, number]), 0
        share = jobs and jobs // clients + (number < jobs % clients)
        with hs.connect(url) as connection:
            time.sleep(max(start - time.time(), 0))
            while done < share if share is not None else time.time() < start + (seconds or 0):
                a, b = rng.random((SIDE + done % 16, SIDE)), rng.random((SIDE, SIDE))
                close_to(a @ b)(_product(connection, a, b))
                done += 1
        return done

    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(client, range(clients)))


@contextlib.contextmanager
def _extra_bytes(service: Served) -> Iterator[list[int]]:
    workers, done = set(service.workers()), threading.Event()

    def size() -> int:
        total = 0
        for process in {psutil.Process(service.process.pid), *service.family()} - workers:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def sample() -> None:
        while not done.wait(0.005):
            extra.append(size() - before)

    before, extra = size(), [1]
    (sampler := threading.Thread(target=sample)).start()
    try:
        yield extra
    finally:
        done.set()
        sampler.join()

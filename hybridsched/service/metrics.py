"""Prometheus metrics, beside Dask's at /metrics. No label names a job or a user."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, get_args

from distributed import Scheduler
from distributed.http.scheduler.prometheus.core import PrometheusHandler
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hybridsched.runtime import vitals
from hybridsched.service.records import ENDED, JobInfo, Status

if TYPE_CHECKING:
    from hybridsched.service.jobs import Jobs

_BUCKETS_S = (0.001, 0.005, 0.02, 0.1, 0.5, 2, 10, 60, 300, 1800, 7200, 43200)


def install(scheduler: Scheduler, jobs: "Jobs") -> None:
    registry = CollectorRegistry()  # Dask's is one for all the schedulers of a process
    registry.register(_Present(scheduler, jobs))
    jobs.listeners.append(_Ends(registry).add)
    route = ("/metrics", _Handler, {"dask_server": scheduler, "registry": registry})
    scheduler.http_application.add_handlers(".*", [route])


class _Handler(PrometheusHandler):
    def __init__(self, *args: Any, registry: CollectorRegistry, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._registry = registry

    def get(self) -> None:
        super().get()
        self.write(generate_latest(self._registry))


class _Ends:
    def __init__(self, registry: CollectorRegistry) -> None:
        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"hybridsched_{name}", text, buckets=_BUCKETS_S, registry=registry)

        ended = Counter("hybridsched_jobs_ended", "Jobs that ended", ["status"], registry=registry)
        self._ended = {status: ended.labels(status) for status in sorted(ENDED)}
        self._wait = histogram("job_wait_seconds", "From a job's submission to its start")
        self._run = histogram("job_run_seconds", "From a finished job's start to its end")

    def add(self, job: JobInfo) -> None:
        self._ended[job.status].inc()
        if job.started_at is not None:
            self._wait.observe(max(job.started_at - job.submitted_at, 0.0))
            if job.status == "finished" and job.ended_at is not None:
                self._run.observe(max(job.ended_at - job.started_at, 0.0))


class _Present(Collector):
    def __init__(self, scheduler: Scheduler, jobs: "Jobs") -> None:
        self._scheduler, self._jobs = scheduler, jobs

    def collect(self) -> Iterator[Metric]:
        jobs = self._jobs
        kept, counts = _gauge("jobs", "Jobs that the service keeps", "status"), jobs.counts()
        for status in get_args(Status):
            kept.add_metric([status], counts.get(status, 0))
        yield kept
        for name, text, value in (
            ("admitted_bytes", "Projected memory of the running jobs", jobs.admitted_bytes),
            ("budget_bytes", "Memory that running jobs may take together", jobs.budget_bytes),
            ("state_free_bytes", "Free space for the state folder", jobs.free_disk_bytes()),
        ):
            yield GaugeMetricFamily(f"hybridsched_{name}", text, value)
        yield from self._devices()

    def _devices(self) -> Iterator[Metric]:
        one, way = ("device", "kind"), ("device", "kind", "direction")
        count = _gauge("devices", "Devices that can take tasks", "kind")
        busy = _gauge("device_utilisation_ratio", "Share of the cores, or of the GPU's time", *one)
        used = _gauge("device_memory_used_bytes", "Memory in use", *one)
        total = _gauge("device_memory_total_bytes", "The card's memory, or a worker's limit", *one)
        rate = _gauge("device_pcie_bytes_per_second", "PCIe traffic in the last second", *way)
        moved = CounterMetricFamily(
            "hybridsched_device_pcie_bytes", "PCIe traffic, estimated from samples", labels=way
        )
        readings = vitals.read(self._scheduler.identity(n_workers=-1)["workers"])
        for kind in ("cpu", "gpu"):
            count.add_metric([kind], sum(device.kind == kind for device, _ in readings))
        for device, now in readings:
            for family, value, *direction in (
                (busy, now.utilisation),
                (used, now.used_bytes),
                (total, now.total_bytes),
                (rate, now.in_bytes_per_s, "in"),
                (rate, now.out_bytes_per_s, "out"),
                (moved, now.in_bytes, "in"),
                (moved, now.out_bytes, "out"),
            ):
                if value is not None:
                    family.add_metric([device.name, device.kind, *direction], value)
        yield from (count, busy, used, total, rate, moved)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"hybridsched_{name}", text, labels=labels)

"""Prometheus metrics of a real service, and the vitals behind them."""

import sys
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import long_work, serving
from waiting import until

from hybridsched.cost.profile import NOMINAL_CPU
from hybridsched.runtime import roster, vitals


def scrape(service):
    """By a sample's name without our prefix, followed by its labels' values."""
    families = text_string_to_metric_families(service.http("GET", "/metrics").data.decode())
    return {
        (x.name.removeprefix("hybridsched_"), *x.labels.values()): x.value
        for family in families
        for x in family.samples
    }


def of_devices(found, name, *labels):
    return max((x for key, x in found.items() if key[0] == name and {*labels} <= {*key}), default=0)


def test_metrics_follow_jobs_and_devices(tmp_path):
    with serving(tmp_path, "--cpu-workers", "1", "--gpus", "0") as service:
        connection, name = service.connect(), 'secret"} 1 {'
        assert scrape(service)["jobs", "running"] == 0
        connection.submit("ab,bc->ac", np.eye(2), np.eye(2), name=name).result()
        job = connection.submit(*long_work(100)[0], name=name)
        until(lambda: job.status == "running")
        until(lambda: of_devices(scrape(service), "device_utilisation_ratio", "cpu") > 0.05)
        found = scrape(service)
        assert found["jobs", "running"] == found["devices", "cpu"] == 1
        assert 0 < found["admitted_bytes",] <= found["budget_bytes",]
        assert of_devices(found, "device_memory_used_bytes") > 2**20 < found["state_free_bytes",]
        assert not any("pcie" in key[0] for key in found)

        job.cancel()
        until(lambda: scrape(service)["jobs_ended_total", "cancelled"] == 1)
        found = scrape(service)
        assert found["jobs_ended_total", "finished"] == found["job_run_seconds_count",] == 1
        assert found["job_wait_seconds_count",] == 2
        assert ("dask_scheduler_clients",) in found
        assert "secret" not in str(found)


@pytest.mark.gpu
def test_metrics_show_a_busy_gpu(tmp_path):
    a = np.random.default_rng(0).random((8192, 8192))
    wanted = {
        ("device_memory_used_bytes",): a.nbytes,
        ("device_utilisation_ratio",): 0,
        ("device_pcie_bytes_per_second", "in"): 1e8,  # an idle card moves some MB a second
        ("device_pcie_bytes_total", "in"): 1e8,
        ("device_pcie_bytes_total", "out"): 0,
    }
    most = dict.fromkeys(wanted, 0)

    def short():
        found = scrape(service)
        most.update({x: max(most[x], of_devices(found, *x, "gpu")) for x in wanted})
        return [key for key in wanted if most[key] <= wanted[key]]

    with serving(tmp_path, "--cpu-workers", "0") as service:
        connection = service.connect()
        for _ in range(10):  # PCIe is watched for a twelfth of the time
            job = connection.submit("ab,bc,cd,de->ae", a, a, a, a, device="gpu", memory_limit="1GB")
            until(lambda job=job: (short(), job.status)[1] not in ("queued", "running"), 120)
            assert job.status == "finished", job.result()
            if not short():
                break
        assert not short(), most


def test_a_gpu_tells_what_nvml_supports(monkeypatch):
    def refuse(card):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def throughput(card, counter):
        assert card == "the card GPU-b"
        return 3000 if counter == pynvml.NVML_PCIE_UTIL_RX_BYTES else 0

    monkeypatch.setattr(roster, "gpu_identities", lambda: ["GPU-a", "GPU-b"])
    # The sampler keeps the module that it imported, and so never gives this card to the driver.
    fake = SimpleNamespace(**vars(pynvml))
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: f"the card {uuid}",
        "nvmlDeviceGetUtilizationRates": refuse,
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(used=5, total=8),
        "nvmlDeviceGetPcieThroughput": throughput,
    }.items():
        setattr(fake, name, function)
    metric = vitals.start("gpu1")
    until(lambda: metric(None).get("in_bytes", 0) > 3e5)
    found = vitals.Vitals(**metric(None))
    assert (found.utilisation, found.used_bytes, found.total_bytes) == (None, 5, 8)
    assert (found.in_bytes_per_s, found.out_bytes_per_s) == (3000 * 1024, 0)


def test_an_adopted_worker_has_the_figures_of_dask():
    said = roster.plain_introduction([roster.offer(NOMINAL_CPU, 2**20)], None)
    worker = {"name": "w", "status": "running", "nthreads": 4, "memory_limit": 0, roster.KEY: said}
    [(device, found)] = vitals.read({"tcp://w": worker | {"metrics": {"cpu": 100, "memory": 7}}})
    assert (device.name, found) == ("cpu-w", vitals.Vitals(utilisation=0.25, used_bytes=7))

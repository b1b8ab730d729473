"""Machine profiles, and predictions for them."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from references import DATA

import hybridsched as hs
from hybridsched.formats.machine_file import load_machine
from hybridsched.runtime.machine import Machine

MACHINES = Path(__file__).parents[1] / "examples" / "machines"
CPU_NODE, H100, CLUSTER = (MACHINES / f"{x}.yaml" for x in ("cpu_node", "h100", "h100_cluster"))
SAMPLE = DATA / "machine_v1.yaml"
SIDE = 40_000
PRODUCT = "ab,bc->ac", (SIDE, SIDE), (SIDE, SIDE)


def h100(**changes):
    return yaml.safe_load(H100.read_text()) | changes


def traces(count):
    """Long work on operands that take no memory here."""
    arrays = [hs.lazy(np.broadcast_to(np.ones(()), (2000, 2000))) for _ in range(count)]
    return [hs.contract(x, [0, 1], x, [1, 2], x, [2, 0], [], dtype=complex) for x in arrays]


@pytest.fixture(autouse=True)
def _no_real_device(monkeypatch):
    for method in ("profile", "gpus"):
        monkeypatch.setattr(Machine, method, lambda *_: pytest.fail("a real device was asked"))


def test_the_kept_sample():
    machine = load_machine(SAMPLE)
    assert (machine.name, machine.hosts, machine.gpus, machine.cpu.threads) == (
        "two hosts",
        2,
        2,
        18,
    )
    assert (machine.memory_bytes, machine.gpu_memory_bytes) == (2**39, 80e9)
    assert (machine.network_bytes_per_s, machine.peer_bytes_per_s) == (25e9, 300e9)
    assert (machine.scheduler_s, machine.price_per_hour) == (0.002, 7.5)
    assert "H100" in machine.gpu.model
    assert machine.cpu.gemm["float32"].rate == pytest.approx(18 * 40e9 / 2, 0.05)


@pytest.mark.parametrize(("machine", "flops"), [(CPU_NODE, 64 * 26e9), (H100, 62e12)])
def test_a_large_product_nears_the_datasheet(machine, flops):
    report = hs.simulate(*PRODUCT, machine=machine, price_per_hour=36)
    assert 1 < report.predicted_s / (2 * SIDE**3 / flops) < 1.5
    assert report.cost == pytest.approx(report.predicted_s / 100)
    assert 0.75 < max(report.busy.values()) <= 1
    assert report.simulated and report.timeline().simulated and report.actual_s is None
    assert max(x.end_s for x in report.timeline().events) == pytest.approx(report.predicted_s)
    assert str(report).startswith("simulated")
    assert json.loads(json.dumps(report.to_dict()))["simulated"] is True


@pytest.mark.parametrize("side", [300, 2000, 10_000])
def test_rates_agree_with_the_calibration_that_they_summarise(side):
    measured = h100(gpu={"calibration": DATA / "calibration_v1.json", "memory": "79 GiB"})
    product = "ab,bc->ac", (side, side), (side, side)
    one, other = (hs.simulate(*product, machine=x, device="gpu") for x in (H100, measured))
    assert 0.6 < one.predicted_s / other.predicted_s < 1.6


def test_hosts_shorten_the_time_and_multiply_the_price():
    work, machine = traces(256), yaml.safe_load(SAMPLE.read_text()) | {"gpus": 0}
    one, four = (hs.simulate(*work, machine=machine, hosts=x) for x in (1, 4))
    assert 3 < one.predicted_s / four.predicted_s <= 4.01
    assert four.cost == pytest.approx(4 * 7.5 * four.predicted_s / 3600)
    assert len(four.busy) == 4 * len(one.busy) and min(four.busy.values()) > 0.5
    for slower in ({"network": "10 MB/s"}, {"scheduler_time": "900 ms"}):
        slow = hs.simulate(*work, machine=machine | slower, hosts=4)
        assert slow.predicted_s > 1.1 * four.predicted_s


@pytest.mark.parametrize("machine", [H100, SAMPLE])
def test_blocks_and_empty_networks(machine):
    network = hs.load_network(DATA / "heisenberg_chain.npz")
    blocks = hs.simulate(*network.arguments(), machine=machine)
    dense = hs.simulate(*network.arguments(shapes_only=True), machine=machine)
    assert 0 < blocks.multiply_adds < dense.multiply_adds / 2
    assert "nothing to compute" in str(hs.simulate("ab,b", (0, 3), (3,), machine=machine))


def test_the_limits_are_the_simulated_machines():
    with pytest.raises(hs.DeviceError, match="CPU node has no GPU"):
        hs.simulate(*PRODUCT, machine=CPU_NODE, device="gpu")
    with pytest.raises(hs.MemoryLimitError):
        hs.simulate(*PRODUCT, machine=h100(memory="1 GiB"))
    assert hs.simulate(*PRODUCT, machine=H100, memory_limit="1GiB").peak_bytes <= 2**30


@pytest.mark.parametrize("rate", ["25GB/s", "200 Gbit/s", "200 Gbps", "200 Gb/s", "2.5e10", 25e9])
def test_rates_as_people_write_them(rate):
    assert load_machine(h100(**{"Network ": rate})).network_bytes_per_s == 25e9


def test_a_file_from_windows(tmp_path):
    file = tmp_path / "M.YML"
    file.write_bytes(H100.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert load_machine(file).gpu_memory_bytes == 79 * 2**30


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2, "new": 1}, "format_version 2"),
        ({"netwrok": "1 GB/s"}, "did you mean 'network'"),
        ({"network": 25}, "network must be a rate like"),
        ({"memory": None}, "memory is missing"),
        ({"hosts": 0}, "hosts must be 1 or more"),
        ({"hosts": 10**12}, "may have 1,024"),
        ({"hosts": 2, "mode": "in-process"}, "cannot be in-process"),
        ({"price_per_hour": float("nan")}, "price_per_hour must be"),
        ({"gpu": {"memory": "1 GiB"}}, "gpu needs a calibration"),
        ({"gpu": {"float64": 1e12}}, "gpu.float32 is missing"),
        ({"gpu": {"calibration": {"kind": "gpu"}}}, "damaged"),
        ({"cpu": {"calibration": DATA / "calibration_v1.json"}}, "no calibration of a CPU"),
        ({"cpu": "fast"}, "cpu must be a mapping"),
    ],
)
def test_bad_profiles(changes, cause):
    with pytest.raises(hs.InputError, match=cause):
        hs.simulate("a", (1,), machine=h100(**changes))

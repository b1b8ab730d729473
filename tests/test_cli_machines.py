"""Simulated plans, timelines, and networks that stay in their files, as a shell runs them."""

import json

import h5py
import numpy as np
import pytest
from references import assert_close, random
from test_cli import BLOCKS, EXAMPLE, command
from test_simulation import CLUSTER, CPU_NODE, H100

import hybridsched as hs
from hybridsched.cli import loading


def lanes(path):
    return {x["cat"] for x in json.loads(path.read_text())["traceEvents"] if x["ph"] == "X"}


@pytest.fixture
def product(tmp_path):
    a, b = random(60, 50), random(50, 40)
    np.save(tmp_path / "a.npy", a)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("b", data=b, compression="gzip")
    (tmp_path / "n.yaml").write_text("equation: ab,bc->ac\ntensors: [a.npy, 'b.h5:/b']\n")
    return tmp_path / "n.yaml", a @ b


def test_machines_are_compared(tmp_path):
    file = tmp_path / "n.yaml"
    file.write_text("equation: ab,bc->ac\nsizes: {a: 30000, b: 30000, c: 30000}\n")
    machines = "--machine", CPU_NODE, "--machine", H100
    head, cpu, gpu = command("plan", file, *machines, "--device", "gpu").stdout.splitlines()
    assert "simulated time" in head and "has no GPU" in cpu and gpu.startswith("one H100")
    options = "--hosts", 1, "--hosts", 2, "--price-per-hour", 3, "--timeline", tmp_path / "t.json"
    done = command("plan", file, "--machine", CLUSTER, *options, "--json")
    for hosts, record in enumerate(json.loads(done.stdout)["machines"], 1):
        assert record["simulated"] and record["gpus"] == 8 * hosts
        assert record["cost"] == pytest.approx(3 * hosts * record["predicted_s"] / 3600)
        assert "copy in" in lanes(tmp_path / f"t-{hosts}.json")


def test_a_calibration_is_a_profile(tmp_path):
    done = command("calibrate", "--json", "--out", tmp_path / "m.yaml", CUDA_VISIBLE_DEVICES="")
    (tmp_path / "m.json").write_text(done.stdout)
    product = "ab,bc", (4000, 4000), (4000, 4000)
    printed, saved = (hs.simulate(*product, machine=tmp_path / x) for x in ("m.json", "m.yaml"))
    assert printed.predicted_s == saved.predicted_s
    record = json.loads(done.stdout)
    larger = hs.simulate(*product, machine=record | {"cores": 4 * record["cores"]})
    assert larger.predicted_s == pytest.approx(saved.predicted_s / 4, 0.1)


@pytest.mark.parametrize(
    ("out", "options"),
    [
        ("r.h5:/group/r", ["--lazy", "--cpu-workers", "1"]),
        ("r.npy", ["--lazy", "--in-process"]),
        ("r.zarr", ["--in-process"]),
    ],
)
def test_results_go_to_files(product, out, options, tmp_path):
    file, expected = product
    targets = "--out", tmp_path / out, "--timeline", tmp_path / "t.json"
    done = command("run", file, *targets, *options, "--device", "cpu", "--json")
    assert bool(json.loads(done.stdout)["steps"]) == ("--lazy" not in options)
    assert_close(hs.lazy(tmp_path / out).compute(), expected)
    assert "compute" in lanes(tmp_path / "t.json")


def test_only_large_files_are_read_by_range(product, monkeypatch):
    assert not loading.is_lazy(loading.load(product[0], None, True))
    monkeypatch.setattr(loading, "host_memory", lambda: (200_000, 200_000))
    assert not loading.is_lazy(loading.load(product[0], None, False))
    assert loading.is_lazy(loading.load(product[0], None, True))


def test_the_timeline_of_blocks(tmp_path):
    command("run", BLOCKS, "--in-process", "--timeline", tmp_path / "t.json")
    assert "compute" in lanes(tmp_path / "t.json")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", EXAMPLE, "--timeline", "t.gif"], "ends in .json"),
        (["run", EXAMPLE, "--protocol", "udp"], "'tcp' or 'ucx'"),
        (["plan", EXAMPLE, "--hosts", "2"], "need --machine"),
        (["plan", EXAMPLE, "--machine", EXAMPLE], "no key of a machine profile"),
    ],
)
def test_bad_input_gives_one_line(arguments, cause):
    (line,) = command(*arguments, code=2).stderr.splitlines()
    assert cause in line

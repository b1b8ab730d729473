"""The commands, as a shell runs them."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from references import CIRCUIT, DATA, assert_close, circuit, hamiltonian_product

import hybridsched as hs

COMMAND = [sys.executable, "-m", "hybridsched"]
EXAMPLE = Path(__file__).parents[1] / "examples" / "ising_10x10.yaml"
BLOCKS = DATA / "heisenberg_chain.npz"


def command(*arguments, code=0, **environment):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def test_a_malformed_file_of_settings_is_named(tmp_path):
    (file := tmp_path / "dask.yaml").write_text("hybridsched:\n\tservice: {}")
    done = command("serve", "--state", tmp_path / "state", code=2, DASK_CONFIG=str(file))
    assert str(file) in done.stderr and "line 2" in done.stderr


def test_the_version():
    assert command("--version").stdout == f"hybridsched {hs.__version__}\n"


@pytest.mark.parametrize(
    ("count", "one", "warns"), [(70, 1, True), (62, 1, False), (70, 1.0, False)]
)
def test_integers_that_may_wrap_are_warned_of(tmp_path, count, one, warns):
    ring = {"inputs": [[i, (i + 1) % count] for i in range(count)]}
    (file := tmp_path / "n.json").write_text(
        json.dumps(ring | {"tensors": [[[one] * 2] * 2] * count})
    )
    done = command("run", file, "--in-process", "--json", "--device", "cpu")
    assert ("int64" in done.stderr) == warns
    assert json.loads(done.stdout)["result"] == (0 if warns else 2**count)


def test_the_example_gives_kaufmans_value():
    done = command("run", EXAMPLE)
    exact = yaml.safe_load(EXAMPLE.read_text())["exact_partition_function"]
    assert float(done.stdout.split("result:")[1]) == pytest.approx(exact, 1e-10)
    assert "dashboard: http://127.0.0.1:" in done.stderr


@pytest.mark.parametrize("where", [[], ["--in-process"]])
def test_circuit(device, where, tmp_path):
    out = tmp_path / "my result"
    record = json.loads(
        command("run", CIRCUIT, "--device", device, "--out", out, "--json", *where).stdout
    )
    assert_close(np.load(out), circuit()[1])
    assert complex(**record["result"]) == np.load(out)
    assert {task["device"][:3] for task in record["tasks"]} == {device}


def test_run_on_a_running_cluster(tmp_path):
    (tmp_path / "n.json").write_text('{"equation": "ab,b", "tensors": [[[1, 2], [3, 4]], [1, 1]]}')
    with hs.Cluster(cpu_workers=1, gpus=0) as cluster:
        done = command("run", tmp_path / "n.json", "--scheduler", cluster.address, "--json")
    assert json.loads(done.stdout)["result"] == [3, 7]


@pytest.mark.parametrize(("name", "where"), [("r.npz", []), ("r.npy", ["--in-process"])])
def test_block_network(device, name, where, tmp_path):
    out = tmp_path / name
    done = command("run", BLOCKS, "--device", device, "--out", out, *where)
    found = hs.load(out).to_dense() if name == "r.npz" else np.load(out)
    assert_close(found, hamiltonian_product()[1], 1e-12)
    assert "result: <BlockTensor float64[40, 2, 2, 40]" in done.stdout


def test_plan_counts_only_blocks():
    record = json.loads(command("plan", BLOCKS, "--json").stdout)
    dense = hs.plan(*hamiltonian_product()[0])
    assert len(record["path"]) == 4 and 0 < record["multiply_adds"] < dense.multiply_adds / 2


@pytest.mark.parametrize(("equation", "expected"), [("ab,bc", [[7, 0], [0, 9]]), ("ab,ba", 16)])
def test_small_block_results_are_shown(equation, expected, tmp_path):
    left = hs.BlockTensor.from_dense([[1, 2, 0], [0, 0, 3]], [[0, 1], [0, 0, 1]], [1, -1])
    right = hs.BlockTensor.from_dense([[1, 0], [3, 0], [0, 3]], [[0, 0, 1], [0, 1]], [1, -1])
    hs.save_network(tmp_path / "n.npz", equation, left, right)
    done = command("run", tmp_path / "n.npz", "--in-process", "--json", "--out", tmp_path / "r.npz")
    assert json.loads(done.stdout)["result"] == expected
    assert (
        np.asarray((hs.load if np.ndim(expected) else np.load)(tmp_path / "r.npz")).tolist()
        == expected
    )


def test_a_result_of_terabytes_stays_in_blocks(tmp_path):
    leg, block = hs.Leg([0, 1], [2, 10**6]), np.array([[1.0, 2], [3, 4]])
    tensor = hs.BlockTensor.from_blocks({(0, 0): block}, [leg, leg.dual()])
    hs.save_network(file := tmp_path / "n.npz", "ab,bc->ac", tensor, tensor)
    (line,) = command("run", file, "--out", tmp_path / "r.npy", code=2).stderr.splitlines()
    assert "TiB" in line and ".npz saves only the blocks" in line
    done = command("run", file, "--in-process", "--json", "--out", tmp_path / "r.npz")
    assert json.loads(done.stdout)["result"] is None
    assert_close(hs.load(tmp_path / "r.npz").blocks()[0, 0], block @ block)


def test_plan_from_sizes(tmp_path):
    file = tmp_path / "n.yaml"
    file.write_text("equation: ab,bc,cd->ad\nsizes: {a: 1000, b: 1000, c: 1000, d: 1000}\n")
    record = json.loads(command("plan", file, "--json", "--memory-limit", "1MiB").stdout)
    assert record["peak_bytes"] <= 2**20 and record["multiply_adds"] >= 2e9
    assert len(record["path"]) == 2 and record["actual_s"] is None
    assert "can only be planned" in command("run", file, code=2).stderr


def test_devices_and_calibrate(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HYBRIDSCHED_CACHE": str(tmp_path)}
    assert "hides every GPU" in command("devices", **hidden).stdout
    assert "GFLOP/s" in command("calibrate", **hidden).stdout
    (cpu,) = json.loads(command("devices", "--json", **hidden).stdout)["devices"]
    assert cpu["calibrated"] and 1 <= cpu["cores"] <= os.cpu_count()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "missing.npz"], "missing.npz"),
        (["run", EXAMPLE, "--device", "gpu"], "hides every GPU"),
        (["run", EXAMPLE, "--memory-limit", "some"], "'some'"),
        (["run", EXAMPLE, "--out", "no/such/folder.npy"], "no folder"),
        (["run", EXAMPLE, "--in-process", "--gpus", "1"], "exclude each other"),
        (["worker", "tcp://127.0.0.1:1", "--cpu-workers", "-1"], "cpu_workers"),
    ],
)
def test_bad_input_gives_one_line(arguments, cause):
    (line,) = command(*arguments, code=2, CUDA_VISIBLE_DEVICES="").stderr.splitlines()
    assert cause in line


def test_no_scheduler_at_the_address():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        with pytest.raises(hs.ClusterError, match="no scheduler answers"):
            hs.connect(f"tcp://127.0.0.1:{taken.getsockname()[1]}", timeout=0.3)


def test_progress_then_ctrl_c(tmp_path):
    tall = np.ones((200_000, 8))
    np.savez(tmp_path / "long.npz", equation="ak,bk,al,bl->", t0=tall, t1=tall, t2=tall, t3=tall)
    options = ["--optimize", "none", "--memory-limit", "8MiB", "--device", "cpu"]
    with subprocess.Popen(
        [*COMMAND, "run", tmp_path / "long.npz", *options],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stderr.readline().startswith("dashboard")
        assert any(line.startswith("contracting") for line in process.stderr)
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert workers and not any(worker.is_running() for worker in workers)

"""`hybridsched tebd` and `dmrg`, against free fermions and exact results."""

import csv
import json
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from hybridsched import cli
from hybridsched.apps import mps
from hybridsched.cli.mps import plots

FREE = ["--sites", 6, "--jz", 0, "--dt", 0.1, "--order", 4, "--cutoff", 1e-20]
NEEL = [1, 0, 1, 0, 1, 0]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """In this process, which has its kernels loaded, and in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["hybridsched", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        assert ended.value.code == code, printed.err
        return printed

    return run


def free_spins(ups, t, jxy=1.0):
    """Sz of the XX chain, from the propagator of one fermion."""
    levels, modes = np.linalg.eigh(jxy / 2 * (np.eye(len(ups), k=1) + np.eye(len(ups), k=-1)))
    return abs(modes * np.exp(-1j * levels * t) @ modes.T) ** 2 @ ups - 0.5


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def spins(row, sites=6):
    return [float(row[f"Sz_{i}"]) for i in range(sites)]


def test_tebd_writes_every_output_and_continues_from_its_state(command):
    files = ["--out", "a.csv", "--plot", "a.png", "--save", "a.npz"]
    printed = command("tebd", *FREE, "--t", 0.5, "--every", 2, *files)
    rows = read_csv("a.csv")
    assert [row["time"] for row in rows] == ["0.0", "0.2", "0.4", "0.5"]
    for row in rows:
        assert spins(row) == pytest.approx(free_spins(NEEL, float(row["time"])), abs=1e-6)
    assert f"{float(rows[-1]['Sz_3']):.6g}" in printed.out.splitlines()[-1]
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    again = command("tebd", *FREE[2:], "--t", 0.2, "--state", "a.npz", "--json")
    last = json.loads(again.out)["runs"][0]["rows"][-1]
    assert last["time"] == 0.7 and last["Sz"] == pytest.approx(free_spins(NEEL, 0.7), abs=1e-6)


def test_no_time_at_all_measures_the_initial_state(command):
    run = json.loads(
        command("tebd", "--sites", 4, "--t", 0, "--state", "domain-wall", "--json").out
    )
    assert [row["Sz"] for row in run["runs"][0]["rows"]] == [[0.5, 0.5, -0.5, -0.5]]


def test_a_resumed_run_has_its_whole_table(command, monkeypatch):
    from hybridsched.cli.mps.measuring import Observer

    arguments = ["tebd", *FREE, "--t", 0.4, "--state", "up,up,down", "--out", "a.json"]
    arguments += ["--checkpoint", "run.npz", "--checkpoint-s", 0]
    measure, seen = Observer.__call__, []

    def interrupted_once(observer, step):
        seen.append(step.number)
        if seen == [1, 2, 3]:
            raise KeyboardInterrupt
        measure(observer, step)

    monkeypatch.setattr(Observer, "__call__", interrupted_once)
    command(*arguments, code=130)
    command(*arguments)
    rows = json.loads(Path("a.json").read_text())["runs"][0]["rows"]
    assert seen == [1, 2, 3, 3, 4] and [row["time"] for row in rows] == [0, 0.1, 0.2, 0.3, 0.4]
    assert rows[-1]["Sz"] == pytest.approx(free_spins([1, 1, 0] * 2, 0.4), abs=1e-6)
    for longer in ([], ["--t", 0.6]):
        assert "observed Sz" in command(*arguments, *longer, "--observe", "energy", code=2).err


def test_dmrg_on_a_ladder(command):
    options = ["--model", "hubbard", "--sites", 6, "--width", 2, "--u", 0, "--hopping", 2]
    observed = ["--observe", "N", "--observe", "variance"]
    run = json.loads(command("dmrg", *options, *observed, "--json").out)["runs"][0]
    levels = np.add.outer(2 * np.cos(np.pi * np.arange(1, 4) / 4), [-1, 1])
    (row,) = run["rows"]
    assert row["energy"] == pytest.approx(2 * 2 * levels[levels < 0].sum(), abs=1e-8)
    assert row["converged"] and row["variance"] < 1e-8 and row["N"] == pytest.approx([1] * 6, 1e-4)
    assert len(run["sweeps"]) == row["sweeps"]


def test_a_sweep_runs_on_an_embedded_cluster(command):
    options = ["--sites", "2,4", "--jz", 0, "--jz", 1, "--cpu-workers", 1, "--gpus", 0]
    printed = command("dmrg", *options, "--out", "e.csv", "--plot", "e.svg", "--save", "g.npz")
    assert "dashboard: http://127.0.0.1:" in printed.err
    exact = {(2, 0): -0.5, (2, 1): -0.75, (4, 0): -(5**0.5) / 2, (4, 1): -0.75 - 3**0.5 / 2}
    found = {(int(x["sites"]), float(x["jz"])): float(x["energy"]) for x in read_csv("e.csv")}
    assert found == pytest.approx(exact, abs=1e-9)
    assert mps.load("g-sites=4,jz=1.0.npz").energy(mps.xxz(4)) == pytest.approx(exact[4, 1])


def test_failures_lose_nothing_else(command, monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: 1 / 0)
    options = ["--t", 0.2, "--jxy", "1,2", "--max-bond", "7,8", "--in-process", "--no-conserve"]
    options += ["--checkpoint", "run.npz"]
    for jxy in (1, 2):
        Path(f"run-jxy={jxy}.0,max_bond=7.npz").write_text("another program's")
    observed = ["--observe", "Sz", "--observe", "Sp"]
    printed = command(
        "tebd", *FREE, *options, *observed, "--out", "a.csv", "--plot", "a.png", code=1
    )
    assert "jxy=2.0,max_bond=7: " in printed.err and "a.png could not" in printed.err
    rows = read_csv("a.csv")
    assert len(rows) == 6 and abs(float(rows[-1]["Sp_0_imag"])) < 1e-12
    assert spins(rows[-1]) == pytest.approx(free_spins(NEEL, 0.2, jxy=2), abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tebd --model ising", "xxz or hubbard"),
        ("tebd --u 3", "--u is no option of --model xxz"),
        ("tebd --jz 1,x", "--jz takes numbers"),
        ("tebd --jz nan", "finite"),
        ("tebd --jz 1,1.0", "same value twice"),
        ("tebd --sites 1", "sites"),
        ("tebd --dt 0", "dt"),
        ("tebd --dt 0.1,0", "dt"),
        ("tebd --order 3", "order"),
        ("tebd --every 0", "--every"),
        ("tebd --observe Sq", "no operator 'Sq'"),
        ("tebd --state sideways", "no state 'sideways'"),
        ("tebd --state missing.npz", "missing.npz"),
        ("tebd --out a.txt", "must end in .csv or .json"),
        ("tebd --plot a.csv", "must end in .png"),
        ("tebd --plot a.png", "needs matplotlib"),
        ("dmrg --save nowhere/a.npz", "there is no folder"),
        ("dmrg --save a.npz --checkpoint a.npz", "the same file"),
        ("dmrg --model hubbard --sites 5 --width 2", "rungs"),
        ("dmrg --device tpu", "device must be"),
        ("dmrg --in-process --gpus 0", "exclude each other"),
    ],
)
def test_bad_input_gives_one_line(command, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    printed = command(*arguments.split(), code=2)
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_the_light_cone_example(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "light_cone.py"))
    times, found = example["melt"](8, 0.0, 2.0)
    assert found[-1] == pytest.approx(free_spins([1] * 4 + [0] * 4, 2.0), abs=2e-3)
    example["draw"](times, found, 0.0).savefig(tmp_path / "cone.png")

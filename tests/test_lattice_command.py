"""The `lattice` command."""

import json

import lattice_reference as reference
import numpy as np
import pytest
from lattice_cases import matrix_of
from test_cli import command
from typer.testing import CliRunner

import hybridsched as hs
from hybridsched.apps import lattice
from hybridsched.cli.commands import app


def invoke(text, *more):
    arguments = ["lattice", *text.split(), *map(str, more)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_the_free_pion_on_four_domains():
    options = "--unit 4x4x4x8 --fermion wilson --mass 0.1 --grid 1x1x2x2 --json"
    record = json.loads(command("lattice", *options.split()).stdout)
    squares = abs(reference.free_wilson((4, 4, 4, 8), 0.1)) ** 2
    np.testing.assert_allclose(record["correlator"], 3 * squares.sum((0, 1, 2, 4, 5)), 1e-10)
    assert record["runs"][0]["grid"] == [1, 1, 2, 2] and len(record["runs"][0]["solves"]) == 12


@pytest.mark.parametrize(
    ("options", "fermion"),
    [
        ("--fermion clover", lattice.Wilson(0.3, 1)),
        ("--csw 1.5", lattice.Wilson(0.3, 1.5)),
        ("--fermion Staggered --u0 0.8", lattice.Staggered(0.3, 0.8)),
    ],
)
def test_a_saved_field_gives_the_correlator_of_a_dense_inverse(options, fermion, tmp_path):
    path, out = tmp_path / "my config.ildg", tmp_path / "pion.csv"
    invoke("--weak 2x2x2x4 --strength 0.4 --seed 5 --save-gauge", path)
    text = invoke(f"{options} --mass 0.3 --antiperiodic none --source 1,0,0,2", path, "--out", out)
    gauge = lattice.weak("2x2x2x4", strength=0.4, seed=5)
    inverse = np.linalg.inv(matrix_of(gauge, fermion, "").toarray())
    columns = inverse.reshape(8, 4, -1, 2, 2, 2, 4, len(inverse) // 32)[:, :, :, 1, 0, 0, 2]
    times, values = np.loadtxt(out, delimiter=",", skiprows=1).T
    np.testing.assert_allclose(values, (abs(columns) ** 2).sum((0, 2, 3)), 1e-9)
    assert times.tolist() == [0, 1, 2, 3] and f"{values[3]:.9e}" in text
    assert f"plaquette {reference.plaquette(gauge):.8f}" in text


def test_prices_give_each_devices_cost_and_a_plot_is_drawn(tmp_path, gpu_problem):
    pytest.importorskip("matplotlib")
    out, plot = tmp_path / "pion.json", tmp_path / "pion.svg"
    text = invoke("--random 2x2x2x4 --cpu-price 0.9 --gpu-price 36 --out", out, "--plot", plot)
    record, per_second = json.loads(out.read_text()), {"cpu": 0.00025, "gpu": 0.01}
    assert [run["device"] for run in record["runs"]] == ["cpu", "gpu"][: 1 if gpu_problem else 2]
    for run in record["runs"]:
        expected = per_second[run["device"]] * run["seconds_per_solve"]
        assert run["cost_per_solve"] == pytest.approx(expected) and f"{expected:.3g}" in text
    assert record["difference"] is None if gpu_problem else record["difference"] < 1e-8
    assert record["gauge"] == {"random": "2x2x2x4"} and record["solver"]["tolerance"] == 1e-12
    assert ("Not run on the GPU" in text) == bool(gpu_problem)
    assert "pion correlator" in plot.read_text()


def test_on_a_running_cluster(cpus):
    options = "--random 4x2x2x4 --seed 1 --fermion asqtad --json"
    here = json.loads(invoke(options))
    there = json.loads(invoke(options, "--grid", "2x1x1x2", "--scheduler", cpus.address))
    assert np.prod(there["runs"][0]["members"]) == 2
    np.testing.assert_allclose(there["correlator"], here["correlator"], 1e-9)


def test_failures_exit_with_one_line(tmp_path):
    done = command("lattice", "--unit", "4x4x4x4", "--max-iterations", 2, code=1)
    assert done.stderr.startswith("error: bicgstab did not converge: after 2 iterations")
    lattice.save(path := tmp_path / "damaged", lattice.random("2x2x2x2", seed=1))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    done = command("lattice", path, code=2)
    assert "checksum" in done.stderr and done.stderr.count("\n") == 1 and not done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give one gauge field"),
        ("--unit 4x4x4x4 --weak 4x4x4x4", "give one gauge field"),
        ("--unit 4x4x4", "--unit must be four integers"),
        ("--unit 4x4x5x4", "odd extent in z"),
        ("--unit 4x4x4x8 --grid 1x1x3x2", "does not divide the lattice"),
        ("--unit 999x999x999x999", "odd extent in x"),
        ("--unit 1000x1000x1000x1000", "needs .* bytes"),
        ("--unit 4x4x4x4 --seed 1", "--seed is for"),
        ("--unit 4x4x4x4 --u0 0.9", "--u0 is for staggered"),
        ("--unit 4x4x4x4 --fermion overlap", "--fermion must be"),
        ("--unit 4x4x4x4 --cpu-price -1", "--cpu-price must be"),
        ("--unit 4x4x4x4 --compare --device cpu", "takes no --device"),
        ("--unit 4x4x4x4 --out pion.xls", "must end in .csv or .json"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(hs.InputError, match=message):
        invoke(options)

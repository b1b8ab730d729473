"""The tomographic reconstructor, its files and its command."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import tomography_reference as reference
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import hybridsched as hs
from hybridsched.apps import tomography
from hybridsched.apps.tomography import GuideStar, Layer, System
from hybridsched.cli.commands import app

EXAMPLE = Path(__file__).parents[1] / "examples" / "tomography.yaml"
SMALL = System(
    diameter=4.2,
    obstruction=0.28,
    lenslets=7,
    target_lenslets=6,
    layers=[Layer(0, 5), Layer(4000, 3), Layer(15_000, 2)],
    stars=[
        GuideStar(20, 5, noise=0.03),
        GuideStar(-12, 15, 90_000, 0.01),
        GuideStar(-4, -18, 13_500, 0.05, lenslets=4),
    ],
    targets=[(0, 0), (10, -7)],
)


def filled(filler, device, region=None):
    """Into part of a wider array, whose border must stay as it is."""
    region = region or tuple(slice(0, extent) for extent in filler.shape)
    library = pytest.importorskip("cupy") if device == "gpu" else np
    room = library.full([part.stop - part.start + 2 for part in region], 7.0)
    context = SimpleNamespace(map=lambda function, items: [*map(function, items)], threads=1)
    getattr(filler, f"on_{device}")(context, region, room[1:-1, 1:-1])
    room = room.get() if device == "gpu" else room
    assert (room[[0, -1]] == 7).all() and (room[:, [0, -1]] == 7).all()
    return room[1:-1, 1:-1]


def direct(system):
    """Each target's reconstructor and error covariance."""
    stars, noise = reference.measured(system)
    cmm = reference.covariance(system, stars, stars, reference.from_bessel) + np.diag(noise)
    for number in range(len(system.targets)):
        target = reference.targeted(system, number)
        ctm = reference.covariance(system, target, stars, reference.from_bessel)
        ctt = reference.covariance(system, target, target, reference.from_bessel)
        r = scipy.linalg.solve(cmm, ctm.T).T
        yield r, ctt - ctm @ r.T - r @ ctm.T + r @ cmm @ r.T


def assert_matches(result, expected):
    for r, error, wanted in zip(result.reconstructors, result.error_covariances, expected):
        np.testing.assert_allclose(r, wanted[0], atol=1e-8)
        np.testing.assert_allclose(error, wanted[1], atol=1e-10)


@pytest.fixture(scope="module")
def expected():
    return list(direct(SMALL))


@pytest.mark.parametrize("outer_scale", [2.0, 25.0, 1e4])
def test_covariances_are_integrals_of_the_spectrum(device, outer_scale):
    system = replace(SMALL, outer_scale=outer_scale)
    (stars, noise), target = reference.measured(system), reference.targeted(system, 1)
    cmm, (_, cmt), ctt = tomography.covariances(system)
    for filler, rows, columns in ((cmm, stars, stars), (cmt, stars, target), (ctt, target, target)):
        some = np.s_[:: len(rows) // 5, :: len(columns) // 5]
        wanted = reference.covariance(
            system, rows[some[0]], columns[some[1]], reference.from_spectrum
        )
        wanted += np.diag(noise)[some] if filler is cmm else 0
        np.testing.assert_allclose(filled(filler, device)[some], wanted, atol=1e-5 * wanted.max())


def test_any_region_of_any_system(device):
    angles = st.floats(-60, 60)
    heights, counts = st.sampled_from([np.inf, 9e4, 1e4]), st.integers(2, 13)
    stars = st.builds(GuideStar, angles, angles, heights, st.floats(0, 0.1), counts)
    layers = st.builds(Layer, st.floats(0, 2e4), st.floats(0.1, 1))

    @settings(max_examples=15)
    @given(
        st.lists(stars, min_size=1, max_size=3), st.lists(layers, min_size=1, max_size=3), st.data()
    )
    def check(stars, layers, data):
        system = replace(SMALL, stars=stars, layers=layers)
        (slopes, noise), cmm = reference.measured(system), tomography.covariances(system).measured
        ends = st.sets(st.integers(0, len(slopes)), min_size=2, max_size=2).map(sorted)
        rows, columns = region = slice(*data.draw(ends)), slice(*data.draw(ends))
        wanted = reference.covariance(system, slopes[rows], slopes[columns], reference.from_bessel)
        wanted += np.diag(noise)[region]
        np.testing.assert_allclose(filled(cmm, device, region), wanted, atol=1e-11)

    check()


def test_a_noiseless_covariance_is_symmetric_and_positive_definite(device):
    stars = [GuideStar(x, y, noise=0) for x, y in ((0, 0), (0.5, 0), (0, 30))]
    system = System(diameter=39, lenslets=16, outer_scale=1e4, stars=stars)
    cmm = filled(tomography.covariances(system).measured, device)
    np.testing.assert_allclose(cmm, cmm.T, rtol=0, atol=1e-13)
    lopsided = filled(tomography.covariances(system).measured, device, np.s_[1 : len(cmm), 0:1100])
    np.testing.assert_allclose(cmm[1:, :1100], lopsided, rtol=0, atol=1e-13)
    assert np.linalg.cholesky(cmm).diagonal().min() > 1e-4


@pytest.mark.parametrize("keywords", [{}, {"tile": 40}, {"memory_limit": "64MiB", "tile": 100}])
def test_the_reconstructor_is_scipys(device, expected, keywords):
    reports = []
    result = tomography.reconstruct(SMALL, device=device, report=reports.append, **keywords)
    assert_matches(result, expected)
    assert len(reports) == 1 and all(x.device.startswith(device) for x in reports[0].tasks[:1])
    wanted = [np.sqrt(error.diagonal().mean()) for _, error in expected]
    np.testing.assert_allclose(result.slope_error_arcsec, wanted)


def test_on_a_cluster_and_without_reconstructors(expected):
    with hs.Cluster(cpu_workers=1, gpus=0) as cluster:
        assert_matches(tomography.reconstruct(SMALL, cluster=cluster, tile=64), expected)
        alone = replace(SMALL, targets=SMALL.targets[:1])
        result = tomography.reconstruct(alone, cluster=cluster, reconstructors=False)
    assert result.reconstructors is None
    np.testing.assert_allclose(result.error_covariances[0], expected[0][1], atol=1e-10)


def test_the_error_vanishes_for_a_noiseless_star_on_the_target(device):
    def errors_nm(noise):
        stars = [GuideStar(10, -7, noise=noise, lenslets=6), *SMALL.stars]
        return tomography.reconstruct(replace(SMALL, stars=stars), device=device).wavefront_error_nm

    away, on_target = np.transpose([errors_nm(noise) for noise in (1e-2, 1e-4, 0)])
    assert away.min() > 30 and on_target[0] > 10
    assert on_target[1] < on_target[0] / 50 and on_target[2] < 1e-3


def test_the_wavefront_error_of_a_known_shape():
    """The fit is exact for a quadratic."""
    x, y = SMALL.centres().T
    half = len(x) // 2
    slopes = np.concatenate([(0.3 + 0.2 * x + 0.1 * y)[:half], (0.1 * x - 0.4 * y)[half:]])
    path_m = (0.3 * x + 0.1 * x**2 + 0.1 * x * y - 0.2 * y**2) * reference.RADIANS
    result = tomography.Reconstruction(SMALL, None, (np.outer(slopes, slopes),))
    np.testing.assert_allclose(result.wavefront_error_nm, [1e9 * path_m.std()])
    ends = reference.targeted(SMALL, 0)
    np.testing.assert_allclose(SMALL.centres(), (ends[:, :2] + ends[:, 2:4]) / 2, atol=1e-14)


def test_lenslets_that_are_not_joined_fix_no_wavefront():
    result = tomography.reconstruct(
        tomography.System(lenslets=8, target_lenslets=3, obstruction=0.8)
    )
    assert np.isnan(result.wavefront_error_nm).all() and (result.slope_error_arcsec > 0).all()
    with pytest.raises(hs.InputError, match="no star 70"):
        SMALL.centres(70)


def test_the_kept_sample_of_a_system_opens():
    system = tomography.load(Path(__file__).parent / "data" / "tomography_v1.yaml")
    assert (system.lenslets, system.r0, system.layers[3].height) == (14, 0.14, 11_000)
    assert (system.stars[0].height, system.stars[5].lenslets) == (90_000, 7)
    assert system.targets[2] == (-15, 25)


def test_noiseless_stars_that_see_the_same_are_refused():
    system = replace(SMALL, stars=[GuideStar(0, 0, noise=0)] * 2)
    with pytest.raises(hs.InputError, match="give the guide stars some noise"):
        tomography.reconstruct(system)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format_version: 2", "upgrade"),
        ("[1]", "must be a mapping"),
        ("diamter: 8", "did you mean 'diameter'"),
        ("diameter: eight", "diameter must be metres"),
        ("r0: .nan", "r0 must be"),
        ("r0: true", "r0 must be"),
        ("lenslets: 100000000000", "from 2 to 256"),
        ("lenslets: 7.5", "whole number"),
        ("{lenslets: 2, obstruction: 0.9}", "leaves none"),
        ("{lenslets: 256, stars: [" + "{x: 0, y: 0}," * 6 + "]}", "may measure 500,000"),
        ("stars: []", "1 to 64 stars"),
        ("stars: 4", "must be a list"),
        ("stars: [{x: 1}]", r"stars\[0\].*y is missing"),
        ("stars: [{x: 1, y: 2, height: 90}]", "height must be metres from 1000"),
        ("layers: [{height: 0, weight: 0}]", "all 0"),
        ("targets: [[1, 2, 3]]", "pair"),
    ],
)
def test_bad_files(tmp_path, text, cause):
    (file := tmp_path / "system.yaml").write_text(text)
    with pytest.raises(hs.InputError, match=f"system.yaml.*{cause}"):
        tomography.load(file)


def test_files_as_editors_save_them(tmp_path):
    system, text = tomography.load(EXAMPLE), EXAMPLE.read_text()
    assert (system.stars[0], system.stars[-1].lenslets) == (GuideStar(18, 18, 90_000, 0.03), 7)
    loose = text.replace("outer_scale: 25", "Outer Scale: 2.5e1").replace("\n", "\r\n")
    for name, each in (("a.YML", loose), ("a.json", json.dumps(yaml.safe_load(text)))):
        (tmp_path / name).write_bytes(each.encode("utf-8-sig"))
        assert tomography.load(tmp_path / name) == system


def test_the_command_saves_and_plots(tmp_path):
    pytest.importorskip("matplotlib")
    out, plot = tmp_path / "r.npz", tmp_path / "error.svg"
    options = "--lenslets 4 --stars 3 --noise 1e-2 --laser-height 9e4 --grid 2 --field 10 --json"
    arguments = ["tomography", *options.split(), "--out", str(out), "--plot", str(plot)]
    record = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    turns = np.exp(2j * np.pi * np.arange(3) / 3)
    stars = [GuideStar(20 * z.real, 20 * z.imag, 9e4, 0.01) for z in turns]
    system = System(lenslets=4, stars=stars, targets=[(-5, -5), (5, -5), (-5, 5), (5, 5)])
    with np.load(out) as saved:
        for i, (r, error) in enumerate(direct(system)):
            np.testing.assert_allclose(saved[f"reconstructor_{i}"], r, atol=1e-8)
            np.testing.assert_allclose(saved[f"error_covariance_{i}"], error, atol=1e-10)
            assert record["targets"][i]["wavefront_error_nm"] == saved["wavefront_error_nm"][i]
    assert record["measurements"] == 72 and "residual wavefront error" in plot.read_text()


def test_the_command_refuses_bad_input():
    command = [sys.executable, "-m", "hybridsched", "tomography", "--stars", "1000000000"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        "error: --stars must be from 1 to 64, not 1000000000\n",
    )

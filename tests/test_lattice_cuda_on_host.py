"""The lattice's CUDA kernels and their launches, run by a C++ compiler in place of a GPU."""

import importlib.util
import shutil
import sys

import host_cuda
import lattice_reference as reference
import numpy as np
import pytest
from lattice_cases import FERMIONS, assert_close, case, check_operator, matrix_of, noise, times

from hybridsched.apps import lattice
from hybridsched.apps.lattice import krylov
from hybridsched.apps.lattice.kernels import PACKED, SINGLE

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)
SHAPE = (2, 4, 2, 8)


@pytest.fixture(scope="module", autouse=True)
def _members_use_the_stand_in():
    spec = importlib.util.find_spec("hybridsched.apps.lattice.gpu")
    gpu = importlib.util.module_from_spec(spec)  # a copy, so that the real one keeps CuPy

    def kernels_for(member):
        member.xp = host_cuda.cupy
        return gpu.Gpu()

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", host_cuda.cupy)
        spec.loader.exec_module(gpu)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hybridsched.apps.lattice.commands.kernels_for", kernels_for)
        for module in (gpu, gpu.gpu_source):  # the threads take turns here, so fewer are quicker
            patch.setattr(module, "FORMULA_THREADS", 128)
            patch.setattr(module, "TOTAL_THREADS", 64)
        yield


@pytest.mark.parametrize("name", FERMIONS)
def test_domains_with_compressed_links(name):
    gauge, fermion, matrix = case(name, SHAPE, "xt")
    options = {"antiperiodic": "xt", "grid": "2x2x2x2", "members": 2, "device": "cpu"}
    with lattice.Dirac(gauge, fermion, **options) as dirac:
        reals = 8 * (18 + 12 if name == "staggered" else 12)
        assert dirac.link_bytes == {"half": 2 * reals, "single": 4 * reals, "double": 8 * reals}
        check_operator(dirac, matrix)


def test_links_from_a_single_precision_file_are_whole_in_double():
    gauge, fermion = case("wilson", SHAPE)[0].astype(np.complex64), FERMIONS["wilson"]
    with lattice.Dirac(gauge, fermion, device="cpu") as dirac:
        assert dirac.link_bytes == {"half": 8 * 12 * 2, "single": 8 * 12 * 4, "double": 8 * 18 * 8}
        check_operator(dirac, matrix_of(gauge.astype(complex), fermion))


def test_far_time_slices():
    with lattice.Dirac(lattice.unit("2x2x2x12"), lattice.Wilson(300), device="cpu") as dirac:
        expected = reference.free_wilson_pion(dirac.shape, 300)
        for precision in ("half", "mixed"):
            np.testing.assert_allclose(dirac.pion(precision=precision).correlator, expected, 1e-7)


def test_mixed_is_half_on_large_lattices_and_single_starts_afresh_where_that_diverges(monkeypatch):
    starts, bicgstab = [], krylov.bicgstab

    def watched(system, x, b, goal, dtype, counter):
        starts.append((dtype, x.get().any()))
        return bicgstab(system, x, b, goal, dtype, counter)

    monkeypatch.setattr(krylov, "bicgstab", watched)
    monkeypatch.setattr("hybridsched.apps.lattice.solving._LEAST_HALF_SITES", np.prod(SHAPE))
    gauge, fermion = lattice.weak(SHAPE, strength=0.35, seed=1), lattice.Wilson(-2.5)
    with lattice.Dirac(gauge, fermion, device="cpu") as dirac:
        b = noise(dirac.field_shape)
        assert_close(times(matrix_of(gauge, fermion), dirac.solve(b).x), b, 1e-10)
    assert starts[:2] == [(PACKED, False), (SINGLE, False)]


def test_packed_values_keep_their_size_at_every_power_of_two():
    with lattice.Dirac(*case("wilson", SHAPE)[:2], device="cpu") as dirac:
        sites, rng = np.prod(SHAPE), np.random.default_rng(0)
        edges = rng.choice([0, 1, -1, 1 - 2**-24, 2**-24 - 1, 1 - 2**-14, 0.7], (sites, 24))
        sizes = 2.0 ** np.linspace(-105, 115, sites).round()[:, None]
        field = (edges * sizes).view(complex).reshape(dirac.field_shape)
        errors = (dirac.hop(field, 0, precision="half") - field).reshape(sites, -1)
    assert (abs(errors.view(float)) <= 2**-13 * sizes).all()


def test_shifts_and_the_pion():
    gauge, fermion, matrix = case("staggered", SHAPE)
    with lattice.Dirac(gauge, fermion, device="cpu") as dirac:
        b = noise(dirac.field_shape)
        for shift, x in zip([2, 1], dirac.solve_shifted(b, [2, 1], precision="mixed").x):
            assert_close(times(matrix.conj().T @ matrix, x) + shift * x, b, 1e-10)
        inverse = np.linalg.inv(matrix.toarray()).reshape(*dirac.field_shape, *dirac.field_shape)
        squares = (abs(inverse[..., 1, 3, 0, 7, :]) ** 2).sum((0, 1, 2, 4, 5))
        np.testing.assert_allclose(dirac.pion((1, 3, 0, 7)).correlator, squares, 1e-9)

"""The (T) energy of PySCF's objects, against its own."""

import copy

import numpy as np
import pytest

import hybridsched as hs
from hybridsched.apps import triples

pyscf = pytest.importorskip("pyscf")
cc = pytest.importorskip("pyscf.cc")

WATER = "O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587"


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """OpenMP's threads spin, which slows tests that share the cores."""
    with pyscf.lib.with_omp_threads(1):
        yield


def molecule(**options):
    return pyscf.M(**{"atom": WATER, "basis": "6-31g", "verbose": 0} | options)


@pytest.fixture(scope="module")
def rhf():
    return molecule().RHF().run()


@pytest.fixture(scope="module")
def ccsd(rhf):
    return cc.CCSD(rhf).run()


def assert_agrees(ccsd, **options):
    expected = ccsd.ccsd_t()
    assert abs(expected) > 1e-5
    assert triples.from_pyscf(ccsd, **options) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("frozen", [None, 1, [0, 2, 12]])
def test_frozen_orbitals(device, rhf, frozen):
    assert_agrees(cc.CCSD(rhf, frozen=frozen).run(), device=device)


def test_density_fitting():
    assert_agrees(cc.CCSD(molecule().RHF().density_fit().run(), frozen=1).run())


def test_point_group_symmetry():
    """With symmetry, PySCF's own value is off by a little of what the SCF has left unconverged."""
    ccsd = cc.CCSD(molecule(symmetry=True).RHF().run(conv_tol=1e-13)).run()
    assert triples.from_pyscf(ccsd) == pytest.approx(ccsd.ccsd_t(), abs=1e-10)
    ccsd.mol.symmetry = False
    assert_agrees(ccsd)


def test_integrals_out_of_core(ccsd, monkeypatch, tmp_path):
    monkeypatch.setenv("HYBRIDSCHED_SCRATCH", str(tmp_path))
    ccsd = copy.copy(ccsd)
    ccsd.max_memory = 0
    eris = ccsd.ao2mo()
    assert not isinstance(eris.ovvv, np.ndarray)
    seen = []
    assert_agrees(
        ccsd, eris=eris, memory_limit="1MiB", progress=lambda _: seen.extend(tmp_path.iterdir())
    )
    assert seen and not any(tmp_path.iterdir())


def test_orbitals_that_are_not_hartree_focks():
    """The Fock matrix then couples occupied and virtual orbitals."""
    ccsd = cc.RCCSD(molecule().RHF().run(max_cycle=2)).run()
    assert abs(ccsd.ao2mo().fock[:5, 5:]).max() > 1e-3
    assert_agrees(ccsd)


def test_open_shells_are_refused_by_name(rhf):
    radical = molecule(atom="O 0 0 0; H 0 0 1", basis="sto-3g", spin=1).ROHF().run()
    for name, ccsd in (
        ("UCCSD", cc.UCCSD(rhf)),
        ("GCCSD", cc.GCCSD(rhf)),
        ("ROHF", cc.CCSD(radical)),
        ("ROHF", cc.ccsd.CCSD(radical)),
    ):
        with pytest.raises(hs.InputError, match=f"open-shell.*{name}"):
            triples.from_pyscf(ccsd)


def test_other_objects_are_refused(rhf, ccsd):
    for message, given, eris in (
        ("takes a restricted CCSD object.*not RHF", rhf, None),
        ("takes a restricted CCSD object.*not NoneType", None, None),
        ("not QCISD", rhf.QCISD(), None),
        ("no amplitudes", cc.CCSD(rhf), None),
        ("has not converged", cc.CCSD(rhf).run(max_cycle=1), None),
        ("eris must come from", ccsd, "eris"),
        ("were other orbitals frozen", ccsd, cc.CCSD(rhf, frozen=1).ao2mo()),
    ):
        with pytest.raises(hs.InputError, match=message):
            triples.from_pyscf(given, eris)

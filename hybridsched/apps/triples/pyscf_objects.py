"""The (T) energy of a converged PySCF calculation. PySCF itself is not imported."""

import contextlib
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.triples.correction import energy
from hybridsched.apps.triples.files import scratch_file
from hybridsched.apps.triples.inputs import open_shell
from hybridsched.toolkit import free_host_bytes

_OPEN_SHELL = ("UCCSD", "GCCSD", "ROHF", "UHF", "GHF")
_SHARE_OF_FREE = 0.25  # a cluster takes a copy, and the work needs room


def from_pyscf(ccsd: Any, eris: Any = None, **options: Any) -> float:
    """What `ccsd.ccsd_t(eris=eris)` gives. The keywords are those of `energy`.

    Without `eris`, PySCF transforms the integrals again.
    """
    _check(ccsd)
    eris = ccsd.ao2mo(ccsd.mo_coeff) if eris is None else eris
    if not all(hasattr(eris, name) for name in ("get_ovvv", "ovoo", "ovov", "mo_energy", "fock")):
        raise hs.InputError(f"eris must come from ccsd.ao2mo(), not be {type(eris).__name__}")
    o, v = ccsd.t1.shape
    if tuple(eris.ovov.shape) != (o, v, o, v):
        raise hs.InputError(
            f"the amplitudes have {o} occupied and {v} virtual orbitals but the integrals "
            f"{eris.ovov.shape[0]} and {eris.ovov.shape[1]}; were other orbitals frozen?"
        )
    with contextlib.ExitStack() as stack:
        ovvv = _room_for_ovvv((o, v, v, v), options.get("memory_limit") is not None, stack)
        for i in range(o if v else 0):
            ovvv[i : i + 1] = eris.get_ovvv(slice(i, i + 1))
        integrals = ovvv, np.asarray(eris.ovoo), np.asarray(eris.ovov)
        fock_ov = eris.fock[:o, o:]
        return energy(ccsd.t1, ccsd.t2, *integrals, eris.mo_energy, fock_ov=fock_ov, **options)


def _check(ccsd: Any) -> None:
    name, reference = type(ccsd).__name__, getattr(ccsd, "_scf", None)
    kinds = [each.__name__ for x in (ccsd, reference) for each in type(x).__mro__]
    if found := [each for each in _OPEN_SHELL if each in kinds]:
        spin = getattr(getattr(ccsd, "mol", None), "spin", 0)
        hint = " (PySCF also makes UCCSD of an ROHF reference)" * ("UCCSD" in found)
        raise open_shell(f"this is {' on '.join(found)}, with spin {spin}{hint}")
    modules = {each.__module__ for each in type(ccsd).__mro__ if each.__name__ == "CCSD"}
    is_periodic = hasattr(ccsd, "kpts")
    if "pyscf.cc.ccsd" not in modules or "QCISD" in kinds or is_periodic:
        raise hs.InputError(
            f"from_pyscf takes a restricted CCSD object, such as pyscf.cc.CCSD(rhf).run(), "
            f"not {name}{' with k-points' * is_periodic}"
        )
    if not np.isin(ccsd.mo_occ, (0, 2)).all():
        raise open_shell("some orbitals are partly occupied, as in ROHF")
    if ccsd.t1 is None or ccsd.t2 is None:
        raise hs.InputError(f"the {name} object has no amplitudes; call its run() first")
    if not ccsd.converged:
        raise hs.InputError(
            f"{name} has not converged; run it again, perhaps with a larger max_cycle"
        )
    if any(np.iscomplexobj(each) for each in (ccsd.mo_coeff, ccsd.t1, ccsd.t2)):
        raise hs.InputError("the orbitals are complex, but only real ones are supported")


def _room_for_ovvv(shape: tuple[int, ...], is_limited: bool, stack: contextlib.ExitStack) -> Any:
    """PySCF keeps one triangle of it. The whole goes to disk if memory is limited or scarce."""
    nbytes = 8 * int(np.prod(shape))
    is_ample = nbytes <= _SHARE_OF_FREE * free_host_bytes()
    if not nbytes or (is_ample and not is_limited):
        return np.empty(shape)
    path = stack.enter_context(scratch_file(nbytes))
    return np.lib.format.open_memmap(path, "w+", np.float64, shape)

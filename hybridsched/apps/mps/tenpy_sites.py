"""TeNPy's site for one of ours, and which of its states is which."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from hybridsched.apps.mps import site_kinds
from hybridsched.apps.mps.sites import Array, Site, graded_parts, signs
from hybridsched.errors import InputError


def tenpy_site(site: Site) -> Any:
    from tenpy.networks import site as classes

    for ours, name, arguments in _ready_made(site):
        if ours == site:
            return getattr(classes, name)(*arguments)
    return _generic(site)


def tenpy_indices(site: Site, theirs: Any) -> Array:
    """TeNPy's index of each of our states: by name, or by order if its site has no names."""
    if theirs.dim != site.dimension:
        raise InputError(f"it has {site.dimension} states here but {theirs.dim} in TeNPy")
    if not (labels := theirs.state_labels):
        return np.argsort(theirs.perm)
    found = [labels.get(name, labels.get(_decimal(name))) for name in site.states]
    if None in found or len(set(found)) < len(found):
        raise InputError(f"its states are {list(site.states)} here but {list(labels)} in TeNPy")
    return np.array(found)


def _decimal(name: str) -> str:
    """TeNPy writes a spin's -1/2 as -0.5."""
    with suppress(ValueError, ArithmeticError):
        return str(float(Fraction(*map(int, name.split("/", 1)))))
    return name


def _ready_made(site: Site) -> Iterator[tuple[Site, str, tuple[Any, ...]]]:
    """Our sites that it may be, each with TeNPy's class and arguments."""
    most = site.dimension - 1
    if most and site.states[0] == "up":
        name, size = ("SpinHalfSite", ()) if most == 1 else ("SpinSite", (most / 2,))
        for kept in ("Sz", "parity", None):
            yield site_kinds.spin(most / 2, kept), name, (*size, kept)
    for kept in ("N", "parity", None):
        if most and site.states[0] == "0":
            yield site_kinds.boson(most, kept), "BosonSite", (most, kept)
        if site.states[0] == "empty":
            yield site_kinds.fermion(kept), "FermionSite", (kept,)
            for spin in ("Sz", None):
                conserved = [each for each in (kept, spin) if each]
                yield site_kinds.electron(conserved), "SpinHalfFermionSite", (kept, spin)


def _generic(site: Site) -> Any:
    """With the operators that TeNPy can hold: those of one charge and a name free in Python."""
    from tenpy.linalg.np_conserved import ChargeInfo, LegCharge
    from tenpy.networks.site import Site as TenpySite

    leg = LegCharge.from_qflat(ChargeInfo([n or 1 for n in site.modulus]), site.charges)
    made = TenpySite(leg, site.states, sort_charge=False, JW=np.diag(signs(site)))
    for name, matrix in site.operators.items():
        grades = list(graded_parts(site, matrix))
        if len(grades) == 1 and name.isidentifier() and not hasattr(made, name):
            made.add_op(name, matrix, need_JW=grades[0][1])
    made.sort_charge()
    return made

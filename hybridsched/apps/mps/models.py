"""Ready-made models, all with open ends."""

import math
import numbers
from typing import Any

from hybridsched.apps.mps import site_kinds
from hybridsched.apps.mps.model import Model
from hybridsched.apps.mps.site_kinds import Conserve
from hybridsched.checks import whole
from hybridsched.errors import InputError

MAX_SITES = 10**6


def xxz(
    sites: int,
    jz: float = 1.0,
    *,
    jxy: float = 1.0,
    field: float = 0.0,
    spin: float = 0.5,
    conserve: Conserve = "Sz",
) -> Model:
    """The sum of jxy (Sx Sx + Sy Sy) + jz Sz Sz over neighbours, and of -field Sz over sites."""
    _check_real(jz=jz, jxy=jxy, field=field)
    model = Model([site_kinds.spin(spin, conserve)] * whole(sites, "sites", 2, MAX_SITES))
    for i in range(sites - 1):
        model.add(jxy / 2, "Sp", i, "Sm", i + 1, hc=True).add(jz, "Sz", i, "Sz", i + 1)
    for i in range(sites if field else 0):
        model.add(-field, "Sz", i)
    return model


def hubbard(
    sites: int,
    u: float = 4.0,
    *,
    t: float = 1.0,
    mu: float = 0.0,
    width: int = 1,
    conserve: Conserve = ("N", "Sz"),
) -> Model:
    """Hopping -t between neighbours, and u NuNd - mu N on each site.

    With a `width`, site number width * x + y lies on rung x and leg y.
    """
    _check_real(u=u, t=t, mu=mu)
    model = Model([site_kinds.electron(conserve)] * whole(sites, "sites", 2, MAX_SITES))
    if sites % whole(width, "width", 1):
        raise InputError(f"{sites:,} sites do not fill rungs of width {width:,}")
    along = [(i, i + width) for i in range(sites - width)]
    across = [(i - 1, i) for i in range(sites) if i % width]
    for i, j in along + across:
        model.add(-t, "Cdu", i, "Cu", j, hc=True).add(-t, "Cdd", i, "Cd", j, hc=True)
    for i in range(sites):
        model.add(u, "NuNd", i)
        if mu:
            model.add(-mu, "N", i)
    return model


def _check_real(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Real):
            raise InputError(f"{name} must be a real number, not {value!r:.80}")
        if not math.isfinite(value):
            raise InputError(f"{name} is {'NaN' if math.isnan(value) else 'infinite'}")

"""To and from TeNPy's finite MPS, block by block. Both use the same Jordan-Wigner order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.canonical import canonical_form
from hybridsched.apps.mps.model import Model, check_model
from hybridsched.apps.mps.sites import Array, Charge, Site, charged_leg, reduced
from hybridsched.apps.mps.state import State
from hybridsched.apps.mps.tenpy_sites import tenpy_indices, tenpy_site
from hybridsched.errors import InputError

_LABELS = ["vL", "p", "vR"]


@dataclass(frozen=True, eq=False)
class _Bond:
    """A leg with one sector for each charge, made of another leg's sectors."""

    leg: hs.Leg
    places: dict[int, tuple[int, slice]]
    """For each old sector that the state reaches, its new sector and its range in that."""
    origins: Array
    """The old dense index of each element."""


def to_tenpy(state: State, sites: Sequence[Any] | None = None) -> Any:
    hs.to_tenpy(hs.BlockTensor.zeros([hs.Leg.plain([1])]))  # its error says what to install
    from tenpy.linalg.np_conserved import LegCharge
    from tenpy.networks.mps import MPS
    from tenpy.networks.site import Site as TenpySite

    if sites is None:
        made = {site: tenpy_site(site) for site in set(state.sites)}
        sites = [made[site] for site in state.sites]
    if not (isinstance(sites, Sequence) and all(isinstance(x, TenpySite) for x in sites)):
        raise InputError(f"sites must be a list of TeNPy's sites, not {sites!r:.80}")
    indices, info = _indices(state.sites, sites), sites[0].leg.chinfo
    legs = [hs.Leg(x.leg.charges, np.diff(x.leg.slices), 1, x.leg.chinfo.mod) for x in sites]
    tensors, bonds = _recharged(state.tensors, legs, indices)
    arrays = [hs.to_tenpy(tensor, _LABELS) for tensor in tensors]
    for array, site in zip(arrays, sites):  # the site's charges have names
        left, _, right = (LegCharge(info, x.slices, x.charges, x.qconj) for x in array.legs)
        array.chinfo, array.legs = info, [left, site.leg, right]
    schmidt = [values[bond.origins] for values, bond in zip(state.schmidt, bonds)]
    return MPS(sites, arrays, schmidt, "finite", "B", unit_cell_width=len(sites))


def from_tenpy(psi: Any, model: Model, *, device: str = "auto") -> State:
    """A finite TeNPy MPS in any form, normalised, on the model's sites.

    It must conserve at least the model's charges.
    """
    sites = check_model(model).sites
    if not hasattr(psi, "get_B"):
        raise InputError(f"from_tenpy takes a TeNPy MPS, not {type(psi).__name__}")
    if psi.bc != "finite":
        raise InputError(f"only a finite MPS can be converted, but this one is {psi.bc!r}")
    indices, tensors = _indices(sites, psi.sites), []
    for i in range(psi.L):
        # The powers of the Schmidt values on a bond must sum to 1; most forms need no division.
        known = i > 0 and None not in psi.form
        array = psi.get_B(i, (1 - psi.form[i - 1][1], None) if known else None)
        if array.rank != 3:
            raise InputError(f"site {i} has the legs {array.get_leg_labels()}, not {_LABELS}")
        tensors.append(hs.from_tenpy(array.transpose(_LABELS)))
    tensors, _ = _recharged(tensors, [x.leg for x in sites], [np.argsort(x) for x in indices])
    return State(sites, *canonical_form(tensors, device=device))


def _indices(ours: Sequence[Site], theirs: Sequence[Any]) -> list[Array]:
    if len(ours) != len(theirs):
        raise InputError(f"there are {len(ours):,} sites here but {len(theirs):,} in TeNPy")
    found = []
    for i, pair in enumerate(zip(ours, theirs)):
        try:
            found.append(tenpy_indices(*pair))
        except InputError as error:
            raise InputError(f"site {i}: {error}") from None
    return found


def _recharged(
    tensors: Sequence[hs.BlockTensor], legs: Sequence[hs.Leg], indices: Sequence[Array]
) -> tuple[list[hs.BlockTensor], list[_Bond]]:
    """The same state on other physical legs, with old state s of site i at `indices[i][s]`.

    The bonds' charges follow from the new legs, so the old ones may be shifted, or be more kinds.
    """
    modulus, result = legs[0].modulus, []
    bonds = [_merged(tensors[0].legs[0], {0: (0,) * len(modulus)}, modulus)]
    for i, (tensor, leg, index) in enumerate(zip(tensors, legs, indices)):
        left, old, pieces = bonds[-1], tensor.legs[1], []
        moved = np.split(index[old.positions], np.cumsum(old.sizes)[:-1])
        sectors = np.split(leg.positions, np.cumsum(leg.sizes)[:-1])
        homes = {s: (n, at) for n, each in enumerate(sectors) for at, s in enumerate(each.tolist())}
        charges: dict[int, Charge] = {}
        for (a, p, b), block in tensor.blocks().items():
            for s in np.flatnonzero(block.any(axis=(0, 2)) & (a in left.places)).tolist():
                place, home = left.places[a], homes[moved[p][s]]
                charge = tuple(reduced(left.leg.charges[place[0]] + leg.charges[home[0]], modulus))
                if charges.setdefault(b, charge) != charge:
                    raise InputError(
                        f"the state does not conserve the charge of the new sites, as site {i} "
                        "shows; use sites that conserve no more than the old ones"
                    )
                pieces.append((place, home, b, block[:, s]))
        if not pieces:
            raise InputError(f"the state is zero: nothing is left of it at site {i}")
        right, blocks = _merged(tensor.legs[2], charges, modulus), {}
        for (a, rows), (p, s), b, values in pieces:
            sector, columns = right.places[b]
            if (a, p, sector) not in blocks:
                shape = left.leg.sizes[a], leg.sizes[p], right.leg.sizes[sector]
                blocks[a, p, sector] = np.zeros(shape, tensor.dtype)
            blocks[a, p, sector][rows, s, columns] = values
        result.append(hs.BlockTensor.from_blocks(blocks, [left.leg, leg, right.leg.dual()]))
        bonds.append(right)
    return result, bonds


def _merged(old: hs.Leg, charges: dict[int, Charge], modulus: tuple[int, ...]) -> _Bond:
    """Sorted as TeNPy sorts, by the last kind of charge first."""
    order = sorted(charges, key=lambda sector: (charges[sector][::-1], sector))
    sizes: dict[Charge, int] = {}
    places, members = {}, np.split(old.positions, np.cumsum(old.sizes)[:-1])
    for sector in order:
        start = sizes.get(charges[sector], 0)
        sizes[charges[sector]] = end = start + len(members[sector])
        places[sector] = len(sizes) - 1, slice(start, end)
    leg = charged_leg(list(sizes), list(sizes.values()), modulus)
    return _Bond(leg, places, np.concatenate([members[sector] for sector in order]))

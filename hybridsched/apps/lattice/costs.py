"""A solver's iteration, as the cost model sees it."""

import math
from collections.abc import Mapping
from typing import Any

import hybridsched as hs
from hybridsched.apps.lattice.checks import as_four
from hybridsched.apps.lattice.fermions import Fermion, Staggered, Wilson
from hybridsched.errors import InputError

_COMPLEX_BYTES, _CLOVER_COMPONENTS = 8, 36
# The peak of a site, with each precision's links, what they are built from and a solve; and that
# of a site in the margin, which only the building needs.
_WILSON_BYTES, _CLOVER_BYTES, _STAGGERED_BYTES = (4200, 600), (6000, 1500), (7500, 2100)


def stencil(
    shape: Any, fermion: Fermion, measured_s: Mapping[int, float] | None = None
) -> "hs.Stencil":
    """An iteration of the default solver in single precision, for `decompose`.

    That is BiCGStab or, for staggered fermions, CG. `measured_s` has the times of a single `hop`
    for some numbers of sites.
    """
    check_fermion(fermion)
    # A sweep or a pass is over one parity, so a site of the lattice has half of its bytes.
    each = _COMPLEX_BYTES / 2
    vector = math.prod(fermion.site_shape) * each
    if isinstance(fermion, Staggered):
        link, sweeps, passes, sums, kept = 9 + 6, 2, 11, 2, _STAGGERED_BYTES
    else:
        link, sweeps, passes, sums, kept = 6, 4, 20, 3, _WILSON_BYTES
    clover = 0.0
    if isinstance(fermion, Wilson) and fermion.clover:
        clover, kept = _CLOVER_COMPONENTS * each, _CLOVER_BYTES
    if isinstance(measured_s, Mapping):
        measured_s = {sites: seconds / 2 for sites, seconds in measured_s.items()}
    return hs.Stencil(
        shape=as_four(shape, "the lattice's shape"),
        sweep_bytes=8 * link * each + 2 * vector,
        face_bytes=fermion.face_components * each,
        depth=max(fermion.reaches),
        sweeps=sweeps,
        other_bytes=passes * vector + sweeps * clover,
        sums=sums,
        kept_bytes=kept[0],
        margin_bytes=kept[1],
        measured_s=measured_s,
    )


def check_fermion(fermion: Any) -> None:
    if not isinstance(fermion, Wilson | Staggered):
        raise InputError(f"fermion must be a Wilson or a Staggered, not {fermion!r:.80}")

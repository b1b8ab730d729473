"""A solver's iteration, as the cost model sees it."""

import math
from collections.abc import Mapping
from typing import Any

import hybridsched as hs
from hybridsched.apps.lattice.checks import as_four
from hybridsched.apps.lattice.fermions import Fermion, Staggered, Wilson
from hybridsched.errors import InputError

_COMPLEX_BYTES, _CLOVER_COMPONENTS = 8, 36
# The peaks for one site, with both precisions' links, what they are built from, and a solve.
_WILSON_BYTES, _CLOVER_BYTES, _STAGGERED_BYTES = 4200, 5500, 7500


def stencil(
    shape: Any, fermion: Fermion, measured_s: Mapping[int, float] | None = None
) -> "hs.Stencil":
    """An iteration of the default solver in single precision, for `decompose`.

    That is BiCGStab or, for staggered fermions, CG. A sweep is the hops onto both parities, and
    `measured_s` has its times for some numbers of sites.
    """
    check_fermion(fermion)
    vector = math.prod(fermion.site_shape) * _COMPLEX_BYTES
    if isinstance(fermion, Staggered):  # passes over vectors are counted for one parity
        links, sweeps, passes, sums, kept = 9 + 6, 1, 11, 2, _STAGGERED_BYTES
    else:
        links, sweeps, passes, sums, kept = 6, 2, 20, 3, _WILSON_BYTES
    other_bytes = passes * vector / 2
    if isinstance(fermion, Wilson) and fermion.clover:
        other_bytes, kept = (
            other_bytes + sweeps * _CLOVER_COMPONENTS * _COMPLEX_BYTES,
            _CLOVER_BYTES,
        )
    return hs.Stencil(
        shape=as_four(shape, "the lattice's shape"),
        sweep_bytes=8 * links * _COMPLEX_BYTES + 2 * vector,
        face_bytes=fermion.face_components * _COMPLEX_BYTES,
        depth=max(fermion.reaches),
        sweeps=sweeps,
        other_bytes=other_bytes,
        sums=sums,
        kept_bytes=kept,
        measured_s=measured_s,
    )


def check_fermion(fermion: Any) -> None:
    if not isinstance(fermion, Wilson | Staggered):
        raise InputError(f"fermion must be a Wilson or a Staggered, not {fermion!r:.80}")

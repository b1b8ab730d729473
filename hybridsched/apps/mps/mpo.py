"""A Hamiltonian as a matrix product operator with the fewest channels.

A sweep from the left carries, for each open channel, its couplings to the sites still to come.
Channels are orthonormal sums of the operators passed, so the singular values of those couplings
are the ones of the whole coupling matrix across the bond.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.expansion import Basis, Expansion
from hybridsched.apps.mps.sites import Array, Charge, Site, charged_leg, digest, signs

_RANK_TOLERANCE = 1e-13  # of the largest singular value; well above what rounding accumulates


@dataclass(frozen=True, eq=False)
class _Channels:
    grades: tuple[tuple[Charge, bool], ...]
    """Each one's charge and whether it is odd, sorted."""
    couplings: Array
    """By channel, site from the next one on, and that site's basis matrix."""


def build_mpo(expansion: Expansion) -> list[hs.BlockTensor]:
    places, pairs, width = expansion.places, expansion.pairs, expansion.singles.shape[1]
    coupled = pairs.any(axis=(1, 2))
    places, pairs = places[coupled], pairs[coupled]
    starts = np.searchsorted(places[:, 0], np.arange(len(expansion.sites) + 1))
    channels, tensors, steps = _Channels((), np.zeros((0, 1, width), pairs.dtype)), [], {}
    for i, (site, basis) in enumerate(zip(expansion.sites, expansion.bases)):
        own, single = slice(*starts[i : i + 2]), expansion.singles[i]
        gaps, waiting = places[own, 1] - i - 1, channels.couplings[:, 1:]
        reach = max(waiting.shape[1], gaps.max(initial=0) + 1)
        rows = np.zeros((len(waiting) + width, reach, width), pairs.dtype)
        rows[: len(waiting), : waiting.shape[1]] = waiting
        rows[len(waiting) :, gaps] = pairs[own].swapaxes(0, 1)
        values = digest(rows.tobytes(), channels.couplings[:, 0].tobytes(), single.tobytes())
        if (key := (basis, channels.grades, values)) not in steps:
            mixing, after = _compress(channels, basis, rows)
            steps[key] = _tensor(site, basis, single, channels, mixing, after), after
        tensor, channels = steps[key]
        tensors.append(tensor)
    return tensors


def _compress(before: _Channels, basis: Basis, rows: Array) -> tuple[Array, _Channels]:
    """Rows are the open channels and then the site's matrices. Gives their shares in the new."""
    grades = [*before.grades, *zip(map(tuple, basis.charges.tolist()), basis.odd.tolist())]
    flat, groups = rows.reshape(len(rows), -1), dict[tuple[Charge, bool], list[int]]()
    for row in np.flatnonzero(flat.any(axis=1)).tolist():
        groups.setdefault(grades[row], []).append(row)
    mixing, kept = np.zeros((len(rows), len(rows)), rows.dtype), list[tuple[Charge, bool]]()
    for grade, members in sorted(groups.items()):
        span = _column_span(flat[members])
        mixing[members, len(kept) : len(kept) + span.shape[1]] = span
        kept += [grade] * span.shape[1]
    mixing = mixing[:, : len(kept)]
    return mixing, _Channels(tuple(kept), np.tensordot(mixing.conj(), rows, (0, 0)))


def _column_span(matrix: Array) -> Array:
    """The identity if the rows are independent, which keeps the finite-state form."""
    if len(matrix) > 1:
        u, s, _ = np.linalg.svd(matrix[:, matrix.any(axis=0)], full_matrices=False)
        if (rank := np.count_nonzero(s > _RANK_TOLERANCE * s[0])) < len(matrix):
            return u[:, :rank]
    return np.eye(len(matrix))


def _tensor(
    site: Site, basis: Basis, single: Array, before: _Channels, mixing: Array, after: _Channels
) -> hs.BlockTensor:
    count, identity = len(before.grades), np.eye(site.dimension)
    w = np.zeros((count + 2, len(after.grades) + 2, *identity.shape), mixing.dtype)
    w[0, 0] = w[-1, -1] = identity
    w[0, -1] = np.tensordot(single, basis.matrices, 1)
    w[0, 1:-1] = np.tensordot(mixing[count:], basis.matrices, (0, 0))
    w[1:-1, -1] = np.tensordot(before.couplings[:, 0], basis.matrices, 1)
    for row, (_, is_odd) in enumerate(before.grades):
        w[row + 1, 1:-1] = mixing[row, :, None, None] * (identity * (signs(site) if is_odd else 1))
    left, right = (_leg(channels, site.modulus) for channels in (before, after))
    legs = [left, site.leg, site.leg.dual(), right.dual()]
    return hs.BlockTensor.from_dense(w.transpose(0, 2, 3, 1), legs)


def _leg(channels: _Channels, modulus: tuple[int, ...]) -> hs.Leg:
    counts, zero = Counter(charge for charge, _ in channels.grades), (0,) * len(modulus)
    return charged_leg([zero, *counts, zero], [1, *counts.values(), 1], modulus)

"""The diagonal term of the Wilson-clover operator: two Hermitian 6×6 blocks at each site.

A block's index is twice the colour plus the spin within its chirality. Packed, a block is 18
complex numbers: three pairs of its diagonal, and then its lower triangle by rows.
"""

import itertools
from typing import Any

import numpy as np

from hybridsched.apps.lattice.fermions import GAMMA, Wilson
from hybridsched.apps.lattice.paths import add_path, adjoint, walk, zeros
from hybridsched.errors import InputError

_ROWS, _COLUMNS = np.tril_indices(6, -1)
LOWER: list[tuple[int, int]] = list(zip(_ROWS.tolist(), _COLUMNS.tolist()))
_PLANES = list(itertools.combinations(range(4), 2))
_SITES_AT_ONCE = 2**15


def field_strength(xp: Any, gauge: Any, threads: int) -> Any:
    """The sum of the four leaves in each plane; its anti-Hermitian part is 4 F."""
    leaves = zeros(xp, gauge, len(_PLANES))
    for index, (mu, nu) in enumerate(_PLANES):
        square = [(mu, 1), (nu, 1), (mu, -1), (nu, -1)]
        for turn in range(4):
            add_path(leaves, index, 1.0, walk(gauge, *square[turn:], *square[:turn]), threads)
    return leaves


def packed_blocks(xp: Any, leaves: Any, fermion: Wilson, is_inverse: bool) -> Any:
    """From the leaves of some sites; its axes are the site, the packed place and the block."""
    spins = np.array([GAMMA[mu] @ GAMMA[nu] for mu, nu in _PLANES]) * (-fermion.clover / 16)
    spins = xp.asarray(np.stack([spins[:, :2, :2], spins[:, 2:, 2:]], 1).reshape(6, 8).T.copy())
    packed = xp.empty((len(leaves), 18, 2), np.complex128)
    lower, identity = xp.asarray(6 * _ROWS + _COLUMNS), fermion.diagonal * xp.eye(6)
    for start in range(0, len(leaves), _SITES_AT_ONCE):
        some, out = (each[start : start + _SITES_AT_ONCE] for each in (leaves, packed))
        terms = spins @ (some - adjoint(some)).transpose(1, 0, 2, 3).reshape(6, -1)
        blocks = terms.reshape(2, 2, 2, -1, 3, 3).transpose(3, 0, 4, 1, 5, 2).reshape(-1, 6, 6)
        blocks = blocks + identity
        flat = (_inverse(xp, blocks) if is_inverse else blocks).reshape(-1, 2, 36).swapaxes(1, 2)
        out[:, :3] = flat[:, 0::14].real + 1j * flat[:, 7::14].real
        out[:, 3:] = flat.take(lower, 1)
    return packed


def _inverse(xp: Any, blocks: Any) -> Any:
    try:
        inverse = xp.linalg.inv(blocks)
    except np.linalg.LinAlgError:
        inverse = None
    if inverse is None or not bool(xp.isfinite(inverse).all()):  # CuPy raises nothing
        raise InputError("the clover term is singular at some site; change the mass or `clover`")
    return inverse

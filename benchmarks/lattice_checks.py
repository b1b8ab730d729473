"""The hops of Dirac operators at a few sites, path by path, to check large lattices against."""

import itertools

import numpy as np

from hybridsched.apps import lattice

_SITES = 64


def sample(shape: tuple[int, ...]) -> np.ndarray:
    """By axis. The corners are among them, where the boundaries meet."""
    sites = np.random.default_rng().integers(0, shape, (_SITES, 4))
    sites[0], sites[1] = 0, np.array(shape) - 1
    return sites.T


def hops_at(
    sites: np.ndarray,
    gauge: np.ndarray,
    fermion: lattice.Wilson | lattice.Staggered,
    field: np.ndarray,
) -> np.ndarray:
    """Time is antiperiodic, and there is no clover term or tadpole factor."""
    total = np.zeros_like(field[tuple(sites)], np.complex128)
    for mu, sign in itertools.product(range(4), (1, -1)):
        if isinstance(fermion, lattice.Wilson):
            projector = np.eye(4) - sign * lattice.GAMMA[mu]
            total -= projector @ _carried(sites, gauge, field, [(mu, sign)]) / 2
            continue
        sideways = [(nu, way) for nu in range(4) if nu != mu for way in (1, -1)]
        paths = [([(mu, sign)] * 3, -1 / 24)]
        detours = [([move, move], -1 / 16) for move in sideways]
        for length, weight in enumerate([5 / 8, 1 / 16, 1 / 64, 1 / 384]):
            ways = itertools.permutations(sideways, length)
            detours += [([*way], weight) for way in ways if len(dict(way)) == length]
        paths += [([*way, (mu, sign), *[(n, -s) for n, s in way[::-1]]], w) for way, w in detours]
        phase = sign * (-1.0) ** sites[:mu].sum(0)[:, None] / 2
        total += phase * sum(weight * _carried(sites, gauge, field, way) for way, weight in paths)
    return total


def _carried(
    sites: np.ndarray, gauge: np.ndarray, field: np.ndarray, path: list[tuple[int, int]]
) -> np.ndarray:
    """The field at the path's end, brought back to its start."""
    shape, place, product = np.array(gauge.shape[:4])[:, None], sites.copy(), np.eye(3)
    for mu, sign in path:
        place[mu] += min(sign, 0)
        link = gauge[(*place % shape, mu)]
        product = product @ (link if sign > 0 else link.conj().swapaxes(1, 2))
        place[mu] += max(sign, 0)
    product = product * (-1.0) ** (place[3] // shape[3])[:, None, None]
    return np.einsum("nab,n...b->n...a", product, field[tuple(place % shape)])

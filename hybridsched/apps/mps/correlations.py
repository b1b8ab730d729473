"""Two-point functions. One sweep carries many left operators, each as a channel of one leg."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.observables import (
    BATCH_BYTES,
    Limit,
    even_part,
    grown,
    is_hermitian,
    site_matrices,
)
from hybridsched.apps.mps.sites import Array, Charge, Site, graded_parts, signs
from hybridsched.checks import whole

if TYPE_CHECKING:
    from hybridsched.apps.mps.state import State

_MAX_CHANNELS = 64  # passing channels on costs their number squared


@dataclass(frozen=True, eq=False)
class _Channel:
    """A part of an operator that has one charge and parity, and the last site that needs it."""

    site: int
    matrix: Array
    charge: Charge
    is_odd: bool
    until: int
    is_a: bool
    is_b: bool


def correlation(
    state: "State", a: Any, b: Any, sites: Any, others: Any, device: str, memory_limit: Limit
) -> Array:
    chain = state.sites
    rows, columns = _chosen(sites, len(chain)), _chosen(others, len(chain))
    of_a, of_b = site_matrices(chain, rows, a), site_matrices(chain, columns, b)
    row_of, column_of = ({i: n for n, i in enumerate(sorted(set(x)))} for x in (rows, columns))
    matrices = [*of_a.values(), *of_b.values()]
    values = np.zeros((len(row_of), len(column_of)), np.result_type(state.dtype, float, *matrices))
    for i in row_of.keys() & column_of.keys():
        product = even_part(chain[i], of_a[chain[i]] @ of_b[chain[i]])
        values[row_of[i], column_of[i]] = (product.T * state._densities()[i]).sum()
    channels = list(_channels(chain, of_a, of_b, set(rows), set(columns)))
    count = min(_MAX_CHANNELS, max(1, BATCH_BYTES // max(1, *(x.nbytes for x in state.tensors))))
    for start in range(0, len(channels), count):
        batch = channels[start : start + count]
        for j, rhos in _sweep(state, batch, {*rows, *columns}, device, memory_limit):
            site = chain[j]
            as_a, as_b = (_closed(site, x.get(site), rhos) for x in (of_a, of_b))
            for n, channel in enumerate(batch[: len(rhos)]):
                i, odd = channel.site, int(channel.is_odd)
                if channel.is_a and j in column_of:
                    values[row_of[i], column_of[j]] += as_b[odd][n]
                if channel.is_b and j in row_of:
                    values[row_of[j], column_of[i]] += (-1) ** odd * as_a[odd][n]
    values = values.real if _is_real(of_a, of_b) else values
    return values[np.ix_([row_of[i] for i in rows], [column_of[j] for j in columns])]


def _chosen(given: Any, count: int) -> list[int]:
    if given is None:
        return list(range(count))
    listed = given if isinstance(given, Iterable) else [given]
    return [whole(i, "a site number", 0, count - 1) for i in listed]


def _is_real(of_a: dict[Site, Array], of_b: dict[Site, Array]) -> bool:
    """Whether every product is Hermitian."""
    products = {site: of_a[site] @ of_b[site] for site in of_a.keys() & of_b.keys()}
    return all(
        is_hermitian(matrix) and np.array_equal(matrix, even_part(site, matrix))
        for site, matrix in [*of_a.items(), *of_b.items(), *products.items()]
    )


def _channels(
    chain: Sequence[Site],
    of_a: dict[Site, Array],
    of_b: dict[Site, Array],
    rows: set[int],
    columns: set[int],
) -> Iterator[_Channel]:
    """Site by site. Where both operators are equal, one channel serves both."""
    last_row, last_column = max(rows, default=0), max(columns, default=0)
    for i, site in enumerate(chain):
        is_a, is_b = i in rows and i < last_column, i in columns and i < last_row
        roles = [(True, False)] * is_a + [(False, True)] * is_b
        if is_a and is_b and np.array_equal(of_a[site], of_b[site]):
            roles = [(True, True)]
        for as_a, as_b in roles:
            until = max(last_column * as_a, last_row * as_b)
            for (charge, odd), part in graded_parts(site, (of_a if as_a else of_b)[site]).items():
                matrix = part * signs(site) if odd else part
                yield _Channel(i, matrix, charge, odd, until, as_a, as_b)


def _sweep(
    state: "State", channels: Sequence[_Channel], wanted: set[int], device: str, limit: Limit
) -> Iterator[tuple[int, Array]]:
    """For each wanted site, its density matrix under each channel that began before it.

    The leg's element 0 has no operator, and gives the norm.
    """
    first, last, tensors = channels[0].site, max(x.until for x in channels), state.tensors
    leg, bond = _leg([], state.sites[0].modulus), tensors[first].legs[0]
    weights = np.split(state.schmidt[first][bond.positions] ** 2, np.cumsum(bond.sizes)[:-1])
    blocks = {(n, 0, n): np.diag(each)[:, None] for n, each in enumerate(weights)}
    environment = hs.put(hs.BlockTensor.from_blocks(blocks, [bond.dual(), leg.dual(), bond]))
    for j in range(first + 1, last + 1):
        w = _passing(state.sites[j - 1], leg, [x for x in channels if x.site < j])
        environment, leg = grown(environment, tensors[j - 1], w, device, limit), w.legs[3].dual()
        if j in wanted:
            rhos = hs.contract(
                "asb,ctb,avc->vst",
                *(tensors[j], tensors[j].conj(), environment),
                optimize=[(0, 1), (0, 1)],
                device=device,
                memory_limit=limit,
            ).to_dense()
            yield j, rhos[1:] / np.trace(rhos[0]).real


def _passing(site: Site, left: hs.Leg, channels: Sequence[_Channel]) -> hs.BlockTensor:
    """The MPO tensor that passes the left leg's channels on, and begins the rest."""
    dtype, size = np.result_type(*{x.matrix.dtype for x in channels}), site.dimension
    w = np.zeros((left.extent, size, size, len(channels) + 1), dtype)
    w[0, :, :, 0] = identity = np.eye(size)
    string = np.diag(signs(site))
    for n, channel in enumerate(channels, 1):
        if n < left.extent:
            w[n, :, :, n] = string if channel.is_odd else identity
        else:
            w[0, :, :, n] = channel.matrix
    legs = [left, site.leg, site.leg.dual(), _leg(channels, site.modulus).dual()]
    return hs.BlockTensor.from_dense(w, legs)


def _leg(channels: Sequence[_Channel], modulus: tuple[int, ...]) -> hs.Leg:
    charges = [(0,) * len(modulus), *(channel.charge for channel in channels)]
    return hs.Leg.from_charges(charges, 1, modulus) if modulus else hs.Leg.plain([len(charges)])


def _closed(site: Site, matrix: Array | None, rhos: Array) -> list[Array]:
    """The values of the even and of the odd part."""
    if matrix is None:
        return []
    even = even_part(site, matrix)
    return [np.einsum("vst,ts->v", rhos, part) for part in (even, matrix - even)]

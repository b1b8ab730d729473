"""What is measured on a state. Environments are E[ket, channels..., bra], grown from the left."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.model import Model
from hybridsched.apps.mps.sites import Array, Site, signs
from hybridsched.errors import InputError

Limit = int | str | None
Tensors = Sequence[hs.BlockTensor]

BATCH_BYTES = 2**28
"""Of tensors that are worked on together. Intermediates take a few times as much."""


def densities(tensors: Tensors, schmidt: Sequence[Array]) -> list[Array]:
    count, found = max(1, BATCH_BYTES // max(1, *(x.nbytes for x in tensors))), []
    for start in range(0, len(tensors), count):
        batch = zip(tensors[start : start + count], schmidt[start:])
        requests = [("a,asb,atb->st", values**2, tensor, tensor.conj()) for tensor, values in batch]
        found += [x.to_dense() for x in hs.contract_many(requests, optimize=_in_order(3))]
    return [rho / np.trace(rho).real for rho in found]


def expect(sites: Sequence[Site], rhos: Sequence[Array], operator: Any) -> Array:
    matrices = {
        site: even_part(site, matrix)
        for site, matrix in site_matrices(sites, range(len(sites)), operator).items()
    }
    values = np.array([(matrices[site].T * rho).sum() for site, rho in zip(sites, rhos)])
    return values.real.copy() if all(map(is_hermitian, matrices.values())) else values


def entropy(schmidt: Sequence[Array], order: Any) -> Array:
    if not (isinstance(order, numbers.Real) and float(order) >= 0):
        raise InputError(f"an entropy's order is a number from 0, not {order!r:.80}")
    return np.array([_entropy(values**2, float(order)) for values in schmidt])


def energy(tensors: Tensors, model: Model, device: str, memory_limit: Limit) -> Any:
    mpo = model.mpo()
    environment = _boundary(tensors[0].legs[0].dual(), mpo[0].legs[0].dual(), tensors[0].legs[0])
    for tensor, w in zip(tensors, mpo):
        environment = grown(environment, tensor, w, device, memory_limit)
    norm, value = environment.to_dense().ravel()  # the first channel has met only identities
    try:
        model.check_hermitian()
    except InputError:
        return complex(value / norm.real)
    return float(value.real / norm.real)


def variance(tensors: Tensors, model: Model, device: str, memory_limit: Limit) -> float:
    """Each site gives up its share of the energy first, so that no E^2 has to cancel."""
    share, mpo = energy(tensors, model, device, memory_limit) / len(tensors), model.mpo()
    shifted = {key: _shifted(w, share) for key, w in {id(w): w for w in mpo}.items()}
    bond, channel = tensors[0].legs[0], mpo[0].legs[0]
    environment = _boundary(bond.dual(), channel.dual(), channel, bond)
    for tensor, w in zip(tensors, (shifted[id(w)] for w in mpo)):
        operands = environment, tensor, w, w.conj(), tensor.conj()
        environment = _chain("avwc,asb,vtsx,wtuy,cud->bxyd", operands, device, memory_limit)
    norm, _, mean, square = environment.to_dense().ravel()
    return max(float(square.real / norm.real - abs(mean / norm) ** 2), 0.0)


def overlap(bras: Tensors, kets: Tensors, device: str, memory_limit: Limit) -> Any:
    environment = _boundary(kets[0].legs[0].dual(), bras[0].legs[0])
    for bra, ket in zip(bras, kets):
        environment = _chain("ac,asb,csd->bd", (environment, ket, bra.conj()), device, memory_limit)
    return environment.to_dense().item()


def grown(
    environment: hs.BlockTensor,
    tensor: hs.BlockTensor,
    w: hs.BlockTensor,
    device: str,
    limit: Limit,
) -> hs.BlockTensor:
    """One site further."""
    return _chain("avc,asb,vtsx,ctd->bxd", (environment, tensor, w, tensor.conj()), device, limit)


def site_matrices(sites: Sequence[Site], chosen: Any, operator: Any) -> dict[Site, Array]:
    matrices = {}
    for i in chosen:
        if sites[i] not in matrices:
            try:
                matrices[sites[i]] = sites[i].operator(operator)
            except InputError as error:
                raise InputError(f"site {i}: {error}") from None
    return matrices


def even_part(site: Site, matrix: Array) -> Array:
    """The odd part has no expectation value in a state of definite fermionic parity."""
    return matrix * np.equal.outer(signs(site), signs(site))


def is_hermitian(matrix: Array) -> bool:
    return bool(abs(matrix - matrix.conj().T).max() <= 1e-14 * abs(matrix).max())


def _entropy(weights: Array, order: float) -> float:
    weights = weights[weights > 0] / weights.sum()
    if order == 1:
        return abs(weights @ np.log(weights))
    if order == math.inf:
        return abs(math.log(weights.max()))
    scaled = math.log(((weights / weights.max()) ** order).sum())  # high powers would underflow
    return abs((scaled + order * math.log(weights.max())) / (1 - order))


def _in_order(count: int) -> list[tuple[int, int]]:
    """The path that takes one operand after the other."""
    return [(0, 1), *((0, last) for last in range(count - 2, 0, -1))]


def _chain(equation: str, operands: Tensors, device: str, limit: Limit) -> hs.BlockTensor:
    path = _in_order(len(operands))
    return hs.contract(equation, *operands, optimize=path, device=device, memory_limit=limit)


def _boundary(*legs: hs.Leg) -> hs.BlockTensor:
    corner = np.zeros([leg.extent for leg in legs])
    corner.flat[0] = 1
    return hs.put(hs.BlockTensor.from_dense(corner, legs))


def _shifted(w: hs.BlockTensor, shift: complex) -> hs.BlockTensor:
    values = w.to_dense().astype(np.result_type(w.dtype, shift))
    values[0, :, :, -1] -= shift * np.eye(w.shape[1])
    return hs.BlockTensor.from_dense(values, w.legs)

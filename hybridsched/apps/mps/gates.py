"""The layers of gates of a Trotter step."""

import math
from collections.abc import Sequence
from operator import is_

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.sites import Array
from hybridsched.apps.mps.stacked import Ring

_OUTER = 1 / (4 - 4 ** (1 / 3))  # Suzuki's fourth order is five steps of the second
_STAGES = {2: (1.0,), 4: (_OUTER, _OUTER, 1 - 4 * _OUTER, _OUTER, _OUTER)}
_TAYLOR_TERMS = 14  # exact to rounding for a norm of up to 1/4
_KEPT_LAYERS = 32

ORDERS = tuple(_STAGES)


def layer_shares(order: int) -> list[float]:
    """Of a step's length, for layers that alternate from the even bonds to the even bonds."""
    shares = [0.0]
    for stage in _STAGES[order]:
        shares[-1] += stage / 2
        shares += [stage, stage / 2]
    return shares


class Gates:
    """exp(rate * duration * h) for the bonds of one parity. Equal bonds are worked out once."""

    def __init__(self, ring: Ring, bonds: Sequence[Array], rate: complex) -> None:
        self._ring, self._rate, self._given = ring, rate, bonds
        distinct: dict[tuple[tuple[int, ...], bytes], Array] = {}
        self._bonds = [distinct.setdefault((h.shape, h.tobytes()), h) for h in bonds]
        self._distinct = list(distinct.values())
        self._layers: dict[tuple[int, float], hs.BlockTensor] = {}

    def serves(self, ring: Ring, bonds: Sequence[Array], rate: complex) -> bool:
        """A model gives the same arrays until a term is added."""
        return (ring, rate) == (self._ring, self._rate) and all(map(is_, bonds, self._given))

    def layer(self, parity: int, duration: float) -> hs.BlockTensor:
        if (layer := self._layers.get(key := (parity, duration))) is None:
            if len(self._layers) >= _KEPT_LAYERS:
                self._layers = {}
            made = {id(h): _exponential(self._rate * duration * h) for h in self._distinct}
            matrices = [made[id(h)] for h in self._bonds[parity::2]]
            layer = self._layers[key] = hs.put(self._ring.gate(parity, matrices))
        return layer


_last: list[Gates] = []


def gates_for(ring: Ring, bonds: Sequence[Array], rate: complex) -> Gates:
    """The last ones are kept, for scripts that make one call for each step."""
    fitting = [each for each in _last if each.serves(ring, bonds, rate)]
    _last[:] = fitting = fitting or [Gates(ring, bonds, rate)]
    return fitting[0]


def _exponential(h: Array) -> Array:
    """Up to a positive factor unless it is unitary. Products keep the zeros of the charges."""
    side = h.shape[0] * h.shape[1]
    squarings = max(math.frexp(4 * float(np.abs(h).sum(axis=(2, 3)).max()))[1], 0)
    small, result = h.reshape(side, side) * 2.0**-squarings, np.eye(side)
    for term in range(_TAYLOR_TERMS, 0, -1):
        result = np.eye(side) + small @ result / term
    for _ in range(squarings):
        result = result @ result
        result *= math.sqrt(side) / np.linalg.norm(result)
    return result.reshape(h.shape)

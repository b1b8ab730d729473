"""A whole chain as two block tensors, so that a layer of gates is one contraction.

One tensor holds the even sites and the other the odd ones. A first kind of charge counts the sites
to the left of a bond, which keeps them apart. The chain is closed to a ring through a bond of
extent 1, after a site with one state if its length is odd. The last site takes back all charges.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.sites import Array, Site, charged_leg
from hybridsched.apps.mps.state import State

_Blocks = dict[tuple[int, ...], Array]


class Ring:
    """The physical legs of both tensors."""

    def __init__(self, sites: Sequence[Site], charge: Sequence[int]) -> None:
        self.sites, self.charge, self.modulus = sites, np.array(charge, int), sites[0].modulus
        filler = charged_leg(np.zeros((1, len(charge)), int), [1], self.modulus)
        self.own = [site.leg for site in sites] + [filler] * (len(sites) % 2)
        self.count = count = len(self.own)
        rows = [_marked(1, leg.charges) for leg in self.own]
        rows[-1] -= [count, *charge]
        self.legs = [self.joined(rows[x::2], self.own[x::2]) for x in (0, 1)]
        self.firsts = _firsts(self.own)

    @cached_property
    def places(self) -> list[list[tuple[int, Array]]]:
        """By parity and physical sector: the site, and the numbers of the states there."""
        states = {x: np.split(x.positions, np.cumsum(x.sizes)[:-1]) for x in set(self.own)}
        return [
            [(i, each) for i in range(parity, self.count, 2) for each in states[self.own[i]]]
            for parity in (0, 1)
        ]

    def joined(self, charges: Sequence[Array], legs: Sequence[hs.Leg]) -> hs.Leg:
        sizes = np.concatenate([leg.sizes for leg in legs])
        return hs.Leg(np.concatenate(charges), sizes, 1, (None, *self.modulus))

    def gate(self, parity: int, matrices: Sequence[Array]) -> hs.BlockTensor:
        """From an array [out, out, in, in] for each bond of the layer. Other pairs stay put."""
        blocks: _Blocks = {}
        cut: dict[tuple[int, hs.Leg, hs.Leg], _Blocks] = {}
        given = dict(zip(range(parity, self.count, 2), matrices))
        for i in range(parity, self.count, 2):
            j = (i + 1) % self.count
            left, right, matrix = self.own[i], self.own[j], given.get(i)
            if (key := (id(matrix), left, right)) not in cut:
                if matrix is None:
                    matrix = np.einsum("us,vt->uvst", np.eye(left.extent), np.eye(right.extent))
                legs = [left, right, left.dual(), right.dual()]
                cut[key] = hs.BlockTensor.from_dense(matrix, legs, tolerance=1e-12).blocks()
            x, y = self.firsts[i], self.firsts[j]
            blocks |= {(x + u, y + v, x + s, y + t): z for (u, v, s, t), z in cut[key].items()}
        left, right = self.legs[parity], self.legs[1 - parity]
        legs = [left, right, left.dual(), right.dual()]
        return hs.BlockTensor.from_blocks(blocks, legs, dtype=np.result_type(float, *matrices[:1]))


@dataclass(frozen=True, eq=False)
class Stack:
    """By parity: the sites' tensors, and the Schmidt values of the bonds to their left."""

    ring: Ring
    tensors: Sequence[hs.BlockTensor]
    schmidt: Sequence[Array]

    @property
    def bond(self) -> int:
        """The largest."""
        legs = [each.legs[0] for each in self.tensors]
        return int(max(np.bincount(leg.charges[:, 0], leg.sizes).max() for leg in legs))

    def values(self) -> list[Array]:
        """For each bond of the open chain."""
        parts = []
        for tensor, values in zip(self.tensors, self.schmidt):
            leg = tensor.legs[0]
            ends = np.cumsum(np.bincount(leg.charges[:, 0] // 2, leg.sizes)).astype(int)
            parts.append(np.split(values, ends[:-1]))
        return [*[parts[i % 2][i // 2] for i in range(len(self.ring.sites))], np.ones(1)]

    def chain(self) -> list[hs.BlockTensor]:
        """The sites' own tensors, on the host."""
        ring, length = self.ring, len(self.ring.sites)
        legs = [each.legs[0] for each in self.tensors]
        bonds: list[hs.Leg] = []
        firsts = []
        for i in range(ring.count):
            leg = legs[i % 2]
            low, high = np.searchsorted(leg.charges[:, 0], [i, i + 1]).tolist()
            bonds.append(charged_leg(leg.charges[low:high, 1:], leg.sizes[low:high], ring.modulus))
            firsts.append(low)
        bonds[length:], firsts = [charged_leg(ring.charge[None], [1], ring.modulus)], [*firsts, 0]
        blocks: list[_Blocks] = [{} for _ in range(ring.count)]
        for tensor, leg in zip(self.tensors, legs):
            sites = leg.charges[:, 0].tolist()
            for (a, s, b), block in tensor.blocks().items():
                i = sites[a]
                blocks[i][a - firsts[i], s - ring.firsts[i], b - firsts[i + 1]] = block
        for filler in blocks[length:]:  # it holds a phase
            blocks[length - 1] = {key: x * filler[0, 0, 0] for key, x in blocks[length - 1].items()}
        return [
            hs.BlockTensor.from_blocks(own, [left, site.leg, right.dual()])
            for own, site, (left, right) in zip(blocks, ring.sites, pairwise(bonds))
        ]

    def densities(self, device: str, memory_limit: Any) -> list[Array]:
        ring = self.ring
        found: list[Array] = [np.zeros((x.extent,) * 2, self.tensors[0].dtype) for x in ring.own]
        for parity, (tensor, values) in enumerate(zip(self.tensors, self.schmidt)):
            places = ring.places[parity]
            whole = hs.contract(
                "asb,a,atb->st",
                *(tensor, values**2, tensor.conj()),
                optimize=[(0, 1), (0, 1)],
                device=device,
                memory_limit=memory_limit,
            )
            for (s, t), block in whole.blocks().items():
                found[places[s][0]][places[s][1][:, None], places[t][1]] = block
        return [each / each.trace().real for each in found[: len(ring.sites)]]


def stack_of(state: State, dtype: Any) -> Stack:
    if isinstance(state, StackedState) and np.can_cast(state.dtype, dtype):
        stack = state.stack
        return Stack(stack.ring, [each.astype(dtype) for each in stack.tensors], stack.schmidt)
    ring, chain = Ring(state.sites, state.charge), state.tensors
    own = [*[each.legs[0] for each in chain], chain[-1].legs[2]][: ring.count]
    blocks: list[_Blocks] = [*[each.blocks() for each in chain], {(0, 0, 0): np.ones((1, 1, 1))}]
    rows, firsts = [_marked(i, leg.charges) for i, leg in enumerate(own)], [*_firsts(own), 0]
    bonds = [ring.joined(rows[x::2], own[x::2]) for x in (0, 1)]
    tensors, schmidt = [], []
    for parity in (0, 1):
        sites = range(parity, ring.count, 2)
        joined: _Blocks = {
            (a + firsts[i], s + ring.firsts[i], b + firsts[i + 1]): block
            for i in sites
            for (a, s, b), block in blocks[i].items()
        }
        legs = [bonds[parity], ring.legs[parity], bonds[1 - parity].dual()]
        tensors.append(hs.put(hs.BlockTensor.from_blocks(joined, legs, dtype=dtype)))
        schmidt.append(np.concatenate([state.schmidt[i][own[i].positions] for i in sites]))
    return Stack(ring, tensors, schmidt)


class StackedState(State):
    """Stays as TEBD left it until its tensors are read, so that measuring or going on is quick."""

    def __init__(
        self, stack: Stack, time: float, discarded: float, run: Any, device: str, memory_limit: Any
    ) -> None:
        self._describe(stack.ring.sites, time, discarded, run)
        self.stack, self._where = stack, (device, memory_limit)

    @cached_property
    def tensors(self) -> Sequence[hs.BlockTensor]:
        return tuple(self.stack.chain())

    @cached_property
    def schmidt(self) -> Sequence[Array]:
        return tuple(each.copy() for each in self.stack.values())

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stack.tensors[0].dtype

    @property
    def charge(self) -> tuple[int, ...]:
        return tuple(self.stack.ring.charge.tolist())

    def _densities(self) -> list[Array]:
        if self._known_densities is None:
            self._known_densities = self.stack.densities(*self._where)
        return self._known_densities


def _marked(mark: int, charges: Array) -> Array:
    return np.column_stack((np.full(len(charges), mark), charges))


def _firsts(legs: Sequence[hs.Leg]) -> list[int]:
    """Each leg's first sector, among those of its parity."""
    firsts = [0, 0]
    for i, leg in enumerate(legs[:-2]):
        firsts.append(firsts[i] + len(leg.sizes))
    return firsts

"""Two-site updates of a chain against its environments."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.devices import Devices, Need, bond_work
from hybridsched.apps.mps.sizes import growth_bytes, update_bytes

# Environments are [bra, channel, ket], and operators [channel, out, in, channel].
_PRODUCT = "astc,pwa,wusx,xvty,qyc->puvq"
_GROW = {True: "pwa,asb,wusx,puq->qxb", False: "qxb,asb,wusx,puq->pwa"}
_JOIN = "asb,btc->astc"


@dataclass(frozen=True)
class Plan:
    """For one sweep."""

    number: int
    max_bond: int
    cutoff: float | None
    noise: float
    lanczos_steps: int
    reduction: float
    """Of an update's residual; 0 makes all the steps."""


@dataclass(frozen=True)
class Outcome:
    energy: float
    """Of the state that the sweep leaves."""
    discarded: float
    """The most at any update."""
    entropy: list[float]


class Sweeper:
    """Between sweeps every tensor is right-canonical. All are resident, as are the environments."""

    def __init__(
        self, mpo: Sequence[hs.BlockTensor], tensors: Sequence[hs.BlockTensor], devices: Devices
    ) -> None:
        dtype = np.result_type(float, mpo[0].dtype, *{each.dtype for each in tensors})
        held = {id(each): hs.put(each.astype(dtype)) for each in {id(x): x for x in mpo}.values()}
        self._operators, self._devices = [held[id(each)] for each in mpo], devices
        self.tensors = [hs.put(each.astype(dtype)) for each in tensors]
        first, last = tensors[0].legs[0], tensors[-1].legs[2]
        ends = (first, mpo[0].legs[0], 0), (last, mpo[-1].legs[3], -1)
        # A bond holds its left environment or its right one, whichever the next update needs.
        self._environments: list[Any] = [None] * (len(tensors) + 1)
        self._environments[0], self._environments[-1] = (_edge(*end, dtype) for end in ends)
        self._lacking = len(tensors) - 1  # the last bond that has had no environment yet

    @property
    def bond(self) -> int:
        return max(each.shape[2] for each in self.tensors)

    def sweep(self, plan: Plan, on_update: Callable[[int], None]) -> Outcome:
        count, devices = len(self.tensors), self._devices
        discarded, entropy, done = 0.0, [0.0] * (count - 1), 0
        for rightwards, sites in ((True, range(count - 2)), (False, range(count - 1)[::-1])):
            work = sum(map(self._work, range(count - 1))) / (count - 1)
            with devices.step(work, len(sites)):
                while self._lacking > 1:
                    self._environments[self._lacking] = self._grown(self._lacking, False)
                    self._lacking -= 1
                for site in sites:
                    update = partial(self._update, site, rightwards, plan)
                    weights, dropped = devices.with_room(self._need(site, rightwards, plan), update)
                    self._environments[site + 1] = self._grown(site + 1 - rightwards, rightwards)
                    discarded, entropy[site] = max(discarded, dropped), -weights @ np.log(weights)
                    on_update(done := done + 1)
        whole = self._grown(0, False).to_dense()
        return Outcome(float(whole[0, 0, 0].real), discarded, list(map(float, entropy)))

    def _need(self, site: int, rightwards: bool, plan: Plan) -> Need:
        tensors, operators = self.tensors[site : site + 2], self._operators[site : site + 2]
        needed = *tensors, *operators, self._environments[site], self._environments[site + 2]
        is_strict = self._devices.memory_limit is not None
        sizes = update_bytes(tensors, operators, plan.lanczos_steps, plan.noise > 0, is_strict)
        return Need(needed, partial(self._idle, site, rightwards, needed), *sizes)

    def _idle(self, site: int, rightwards: bool, needed: Sequence[Any]) -> Iterator[Any]:
        """What the sweep has passed is needed only on its way back, after all that lies ahead."""
        before, after = range(site + 1), range(len(self.tensors) - 1, site, -1)
        used = set(map(id, needed))
        for other in (*before, *after) if rightwards else (*after, *before):
            bond = other + (other > site)
            held = self._environments[bond], self.tensors[other], self._operators[other]
            yield from (each for each in held if id(each) not in used)
        if id(between := self._environments[site + 1]) not in used:
            yield between

    def _work(self, site: int) -> float:
        tensor = self.tensors[site]
        return bond_work(tensor.legs[2], tensor.shape[1]) * self._operators[site].shape[3]

    def _grown(self, site: int, rightwards: bool) -> hs.BlockTensor:
        before, tensor = self._environments[site + 1 - rightwards], self.tensors[site]
        needed = before, tensor, self._operators[site]
        sizes = growth_bytes(tensor, self._operators[site], rightwards)
        return self._devices.with_room(
            Need(needed, partial(self._idle, site, rightwards, needed), *sizes),
            lambda: self._devices.contract(_GROW[rightwards], *needed, tensor.conj()),
        )

    def _update(self, site: int, rightwards: bool, plan: Plan) -> tuple[Any, float]:
        """Gives the bond's weights, and the weight dropped."""
        devices, pair = self._devices, slice(site, site + 2)
        around = self._environments[site], *self._operators[pair], self._environments[site + 2]
        theta = devices.contract(_JOIN, *self.tensors[pair])
        if plan.noise:  # so that an exact excited state, or one of another symmetry, is left
            kick = hs.BlockTensor.random(theta.legs, 0, theta.dtype, (plan.number, site))
            theta += kick * (plan.noise**0.5 / kick.norm())
        theta = hs.lanczos(
            lambda x: devices.contract(_PRODUCT, x, *around),
            theta,
            plan.lanczos_steps,
            reduction=plan.reduction,
        )[1]
        if plan.noise:
            left, weights, right, discarded = self._split_noisily(theta, around, rightwards, plan)
        else:
            left, values, right, discarded = devices.compress(
                *(theta, 2, plan.max_bond, plan.cutoff),
                isometry="left" if rightwards else "right",
                normalise=True,
            )
            weights = values**2
        self.tensors[pair] = left, right
        return weights, discarded

    def _split_noisily(
        self, theta: hs.BlockTensor, around: Sequence[hs.BlockTensor], rightwards: bool, plan: Plan
    ) -> tuple[hs.BlockTensor, Any, hs.BlockTensor, float]:
        """White's perturbation: the basis also holds what the terms across the bond would make."""
        contract = self._devices.contract
        environment, operator = around[:2] if rightwards else around[:1:-1]
        axis = 3 if rightwards else 0
        crossing = np.ones(operator.shape[axis])
        crossing[[0, -1]] = 0
        reach = "astc,pwa,wusx->puxtc" if rightwards else "astc,qyc,xvty->asxvq"
        reached = contract(reach, theta, environment, operator.scale_axis(crossing, axis))

        def density(x: hs.BlockTensor, channel: str) -> Any:
            if rightwards:
                return contract(f"as{channel}tc,pu{channel}tc->aspu", x, x.conj())
            return contract(f"as{channel}vq,as{channel}tc->vqtc", x.conj(), x)

        rho, norm = density(theta, ""), reached.norm()
        if norm:
            rho += density(reached * (plan.noise**0.5 / norm), "x")
        cutoff = (plan.cutoff or 0) ** 2  # its values are the weights
        left, weights, right, _ = self._devices.compress(
            rho, 2, plan.max_bond, cutoff, isometry="left" if rightwards else "right"
        )
        if rightwards:
            rest = contract("astc,asb->btc", theta, left.conj())
        else:
            rest = contract("astc,btc->asb", theta, right.conj())
        norm = rest.norm()
        left, right = (left, rest / norm) if rightwards else (rest / norm, right)
        return left, weights / weights.sum(), right, max(1 - norm**2, 0.0)


def _edge(bond: hs.Leg, channels: hs.Leg, channel: int, dtype: Any) -> hs.BlockTensor:
    values = np.zeros((1, channels.extent, 1), dtype)
    values[0, channel, 0] = 1
    return hs.put(hs.BlockTensor.from_dense(values, [bond, channels.dual(), bond.dual()]))

"""Simulated annealing of a path and of the labels that it slices, in attempts of growing length."""

import math
import time
from collections.abc import Iterator

import numpy as np

from hybridsched.model.network import Network, Term
from hybridsched.planning.annealed_tree import AnnealedTree
from hybridsched.planning.tree import Pairs

# An element takes as long as about 64 multiply-adds, but a step's traffic and arithmetic overlap.
# Weighing it by 64 doubled the arithmetic on a 53-qubit circuit, to lower that sum by a tenth.
_ELEMENT_COST = 16.0
_MELTED, _FROZEN = 1.0, 60.0  # a move that doubles the cost of its two steps has odds 2^-coldness
_STAGES = 100
_STRETCH_S = 0.02  # of compiled code, which no signal interrupts
_FIRST_SWEEPS = 400
_ATTEMPTS_IN_BUDGET = 16
_KEPT_TREES = 4
_PENALTY = 2.5  # a milder one lets the tree grow around tensors that no few labels can shrink
_SLICING_COLDNESS = 4.0  # over that of rotations, since a change of labels is judged by the total


class Annealer:
    """Each attempt melts the tree to start afresh, or reheats one of the best trees so far."""

    def __init__(self, network: Network, pairs: Pairs) -> None:
        self._start = AnnealedTree(network, pairs, _ELEMENT_COST)
        self._rng = np.random.default_rng(0)
        self._kept: list[AnnealedTree] = []
        self._attempts = 0
        self._most_sweeps = len(network.inputs) ** 2
        self._sweep_s = 1e-8 * self._start.nodes.labels.size
        self._deadline = math.inf

    def attempt(self, budget_s: float, left_s: float) -> AnnealedTree | None:
        """A tree, if it is the best so far."""
        self._attempts += 1
        self._deadline = time.perf_counter() + left_s
        allowed_s = min(budget_s / _ATTEMPTS_IN_BUDGET, left_s)
        grown = _FIRST_SWEEPS << min(self._attempts, 30)
        tree = self._anneal(int(min(grown, self._most_sweeps, allowed_s / self._sweep_s)))
        if tree is None or any(math.isclose(tree.cost, each.cost) for each in self._kept):
            return None
        self._kept = sorted([*self._kept, tree], key=lambda each: each.cost)[:_KEPT_TREES]
        return tree if self._kept[0] is tree else None

    def _anneal(self, sweeps: int) -> AnnealedTree | None:
        if self._attempts % 2:
            tree, coldness = self._chosen(), 2 * 6 ** self._rng.random()
        else:
            tree, coldness = self._start.copy(), _MELTED
        for _ in self._cool(tree, coldness, sweeps):
            pass
        return tree

    def _chosen(self) -> AnnealedTree:
        trees = self._kept or [self._start]
        return trees[int(len(trees) * self._rng.random() ** 2)].copy()

    def _cool(self, tree: AnnealedTree, start: float, sweeps: int) -> Iterator[float]:
        """Yields the coldness after each stage."""
        floor = self._rng.choice([0.0, 1e-3])
        for coldness in np.geomspace(start, _FROZEN, _STAGES).tolist():
            left = max(sweeps // _STAGES, 1)
            while left:
                if (began := time.perf_counter()) > self._deadline:
                    return
                stretch = min(left, int(_STRETCH_S / self._sweep_s) + 1)
                tree.rotate(coldness, floor, stretch, self._rng)
                self._sweep_s += ((time.perf_counter() - began) / stretch - self._sweep_s) / 8
                left -= stretch
            yield coldness


class SlicingAnnealer(Annealer):
    """For intermediates of at most `elements`. Labels are swapped while the tree adapts to them."""

    def __init__(self, network: Network, pairs: Pairs, elements: int, launch_cost: float) -> None:
        super().__init__(network, pairs)
        self._start.terms = self._start.terms._replace(launch_cost=launch_cost)
        self._elements = elements
        # The choice of labels varies more between attempts than longer cooling gains.
        self._most_sweeps //= 3

    def _anneal(self, sweeps: int) -> AnnealedTree | None:
        rng = self._rng
        if self._kept and self._attempts % 3:
            tree = self._chosen()
            dropped = rng.integers(len(tree.sliced) // 2 + 2)
            tree.set_sliced(tuple(rng.permutation(tree.sliced)[dropped:].tolist()))
        else:
            tree = self._start.copy()
            if self._kept:  # trees of equal cost differ widely in how well they slice
                for _ in self._cool(tree, _MELTED * 4 ** rng.random(), sweeps):
                    pass
        self._slice_to_fit(tree, rng.random())
        for coldness in self._cool(tree, 1.2 * 4 ** rng.random(), sweeps):
            self._swap(tree, _SLICING_COLDNESS * coldness)
        self._slice_to_fit(tree, _PENALTY)
        return None if tree.excess_bits else tree

    def _slice_to_fit(self, tree: AnnealedTree, penalty: float) -> None:
        tree.set_limit(self._elements, penalty)
        while tree.excess_bits and time.perf_counter() < self._deadline:
            tree.set_sliced(min(self._additions(tree))[1])
        tree.set_limit(self._elements, _PENALTY)

    def _swap(self, tree: AnnealedTree, coldness: float) -> None:
        """Add, drop or exchange one sliced label, by the Metropolis rule."""
        cost, sliced = tree.cost, tree.sliced
        options = self._additions(tree) if tree.excess_bits else []
        if sliced:
            dropped = sliced[self._rng.integers(len(sliced))]
            rest = tuple(place for place in sliced if place != dropped)
            options.append((tree.set_sliced(rest), rest))
            options += [each for each in self._additions(tree) if dropped not in each[1]]
        new_cost, chosen = min(options, default=(cost, sliced))
        is_taken = cost / new_cost > self._rng.random() ** (1 / coldness)
        tree.set_sliced(chosen if is_taken else sliced)

    def _additions(self, tree: AnnealedTree) -> list[tuple[float, Term]]:
        sliced = tree.sliced
        choices = [(*sliced, place) for place in tree.labels_of_largest(self._rng)]
        options = [(tree.set_sliced(each), each) for each in choices]
        tree.set_sliced(sliced)
        return options

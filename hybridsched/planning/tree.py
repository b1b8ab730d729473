"""A contraction path as a binary tree, and the path formats."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from hybridsched.errors import InputError
from hybridsched.model.network import Network, Shape, Term, volume

Pairs = tuple[tuple[int, int], ...]
"""Steps by node number: the operands are nodes 0 to n - 1, and each step makes the next node."""


class SlicedPath(tuple[tuple[int, ...], ...]):
    """In opt_einsum's format, with an operand and its axis for each label that it expects cut."""

    places: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, steps: Sequence[Sequence[int]], places: Sequence[tuple[int, int]]) -> Self:
        path = cls(map(tuple, steps or [(0,)]))
        path.places = tuple(places)
        return path

    def slices(self, network: Network) -> Term:
        return tuple([x for i, axis in self.places for x in network.inputs[i][axis : axis + 1]])


@dataclass(frozen=True)
class Tree:
    """`terms` has the labels of every node. Without steps, the one operand gives `output`."""

    terms: tuple[Term, ...]
    steps: Pairs
    output: Term
    slices: Term = ()
    """The labels that the path was shaped to have cut, if memory is short."""

    @property
    def leaves(self) -> int:
        return len(self.steps) + 1

    @property
    def array_terms(self) -> tuple[Term, ...]:
        return (*self.terms[: self.leaves], self.output)

    def involved(self, step: int) -> Term:
        left, right = self.steps[step]
        return tuple(dict.fromkeys(self.terms[left] + self.terms[right]))

    def multiply_adds(self, sizes: Shape) -> int:
        if not self.steps:
            return volume(self.terms[0], sizes)
        return sum(volume(self.involved(step), sizes) for step in range(len(self.steps)))

    def execution_order(self, sizes: Shape) -> list[int]:
        """Steps depth first, the subtree that needs more memory before its sibling."""
        n = self.leaves
        held, peak = [0] * n, [0] * n
        children: list[tuple[int, int]] = []
        for step, pair in enumerate(self.steps):
            first, second = sorted(pair, key=lambda node: held[node] - peak[node])
            held.append(volume(self.terms[n + step], sizes))
            together = held[first] + held[second] + held[-1]
            peak.append(max(peak[first], held[first] + peak[second], together))
            children.append((first, second))
        order, pending = [], [len(self.terms) - 1]
        while pending:
            node = pending.pop()
            if node >= n:
                order.append(node - n)
                pending.extend(children[node - n])
        return order[::-1]


def build_tree(network: Network, steps: Pairs, slices: Term = ()) -> Tree:
    total = Counter(label for term in (*network.inputs, network.output) for label in term)
    inside = [dict.fromkeys(term, 1) for term in network.inputs]
    for left, right in steps:
        merged = dict(inside[left])
        for label, count in inside[right].items():
            merged[label] = merged.get(label, 0) + count
        inside.append({label: n for label, n in merged.items() if n < total[label]})
    terms = [tuple(labels) for labels in inside]
    if steps:
        terms[-1] = network.output
    return Tree(tuple(terms), steps, network.output, slices)


def pairs_from_groups(groups: Sequence[Sequence[int]], operands: int) -> Pairs:
    """From steps by node number that may join any number of nodes, one included."""
    node = list(range(operands))
    pairs: list[tuple[int, int]] = []
    for group in groups:
        joined = node[group[0]]
        for member in group[1:]:
            pairs.append((joined, node[member]))
            joined = operands + len(pairs) - 1
        node.append(joined)
    return tuple(pairs)


def pairs_from_path(path: Sequence[Sequence[int]], operands: int) -> Pairs:
    """From opt_einsum's format: positions in a list that loses them and gains their result."""
    live, groups = list(range(operands)), []
    for number, step in enumerate(path):
        if not step or len(set(step)) != len(step) or not all(0 <= i < len(live) for i in step):
            raise InputError(
                f"step {number} of the path is {tuple(step)}, "
                f"but it needs distinct positions below {len(live)}"
            )
        groups.append([live[i] for i in step])
        for i in sorted(step, reverse=True):
            del live[i]
        live.append(operands + number)
    if len(live) != 1:
        raise InputError(f"the path leaves {len(live)} tensors; it must end with one")
    return pairs_from_groups(groups, operands)


def path_from_pairs(pairs: Pairs) -> list[tuple[int, ...]]:
    live = list(range(len(pairs) + 1))
    path: list[tuple[int, ...]] = []
    for number, pair in enumerate(pairs):
        low, high = sorted(bisect_left(live, node) for node in pair)
        del live[high], live[low]
        live.append(len(pairs) + 1 + number)
        path.append((low, high))
    return path or [(0,)]

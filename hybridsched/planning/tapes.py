"""The steps that give a contraction's gradients, and ways to divide steps among contractions."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hybridsched.model.network import Shape, Term, volume
from hybridsched.planning.tree import Pairs, Tree


@dataclass(frozen=True)
class Tape(Tree):
    """Steps that run in their order, and whose results may have two readers.

    The leaves are a tree's operands and then a weight for each element of its result.
    """

    results: tuple[int, ...] = ()
    """For each wanted operand, the node with the derivative of the result's weighted sum. It
    lacks the labels that only that operand has."""
    mirrors: Pairs = ()
    """Nodes of the way back, each with the earlier node whose derivative it is."""

    @property
    def leaves(self) -> int:
        return len(self.terms) - len(self.steps)

    @cached_property
    def readers(self) -> Counter[int]:
        return Counter([node for pair in self.steps for node in pair])

    def execution_order(self, sizes: Shape) -> list[int]:
        return list(range(len(self.steps)))


class Segment(NamedTuple):
    """A contraction that makes one node out of leaves and the nodes of earlier segments."""

    node: int
    sources: tuple[int, ...]
    pairs: Pairs


def reverse(tree: Tree, sizes: Shape, wanted: Sequence[int], kept: float = math.inf) -> Tape:
    """The steps of the tree that are needed, and two for each step on the way back.

    Each pass through a part of the tree keeps about `kept` of its large intermediates. The others
    are made again from those, by such a pass, when the way back reaches them.
    """
    count, order = tree.leaves, tree.execution_order(sizes)
    turn = {count + step: i for i, step in enumerate(order)}
    volumes = [volume(term, sizes) for term in tree.terms]
    small = max(volumes[count:-1], default=0) // len(volumes)
    terms, steps = [*tree.terms[:count], tree.output], list[tuple[int, int]]()
    value = {leaf: leaf for leaf in range(count)}

    def add(left: int, right: int, labels: Term) -> int:
        present = {*terms[left], *terms[right]}
        terms.append(tuple([label for label in labels if label in present]))
        steps.append((left, right))
        return len(terms) - 1

    def make(root: int) -> None:
        missing, made, unkept = steps_below(tree, root, value), dict[int, int](), dict[int, int]()
        between = sum(volumes[node] for node in missing) // kept if kept < len(missing) else 0
        for node in sorted(missing, key=turn.__getitem__):
            pair = tree.steps[node - count]
            left, right = (made.get(child, value.get(child, -1)) for child in pair)
            made[node] = add(left, right, tree.terms[node])
            unkept[node] = volumes[node] + sum(unkept.get(child, 0) for child in pair)
            if node == root or volumes[node] <= small or unkept[node] >= between:
                value[node], unkept[node] = made[node], 0

    leads_to = set(wanted)
    for step in order:
        if not leads_to.isdisjoint(tree.steps[step]):
            leads_to.add(count + step)
    derivative, mirrors = {count + len(order) - 1 if order else 0: count}, []
    for step in reversed(order):
        # The smaller child's goes first: it reads the larger child, which can then be dropped.
        first, second = sorted(tree.steps[step], key=volumes.__getitem__)
        for child, sibling in ((first, second), (second, first)):
            if child in leads_to:
                if sibling not in value:
                    make(sibling)
                derivative[child] = add(derivative[count + step], value[sibling], tree.terms[child])
                mirrors += [(derivative[child], value[child])] if child in value else []
    results = tuple([derivative[operand] for operand in wanted])
    return Tape(tuple(terms), tuple(steps), (), tree.slices, results, tuple(mirrors))


def segments(tree: Tree, roots: Sequence[int], stored: Container[int]) -> list[Segment]:
    """In an order that can run. A node that is not stored is made anew by each that needs it."""
    found: dict[int, Segment] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = segment(tree, node, stored)
            pending += [each for each in found[node].sources if each >= tree.leaves]
    return [found[node] for node in sorted(found)]


def segment(tree: Tree, root: int, stored: Container[int]) -> Segment:
    inner = sorted(steps_below(tree, root, stored))
    pairs = [tree.steps[node - tree.leaves] for node in inner]
    sources = sorted({node for pair in pairs for node in pair}.difference(inner)) or [root]
    number = {node: i for i, node in enumerate(sources + inner)}
    return Segment(root, tuple(sources), tuple([(number[a], number[b]) for a, b in pairs]))


def steps_below(tree: Tree, root: int, stored: Container[int]) -> list[int]:
    """The nodes that making `root` takes, each before those under it. None for a leaf."""
    nodes, pending = [], [root] * (root >= tree.leaves)
    while pending:
        nodes.append(pending.pop())
        pair = tree.steps[nodes[-1] - tree.leaves]
        pending += [child for child in pair if child >= tree.leaves and child not in stored]
    return nodes

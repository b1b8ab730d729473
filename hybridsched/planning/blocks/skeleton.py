"""All of a contraction's plan that survives a change of sector sizes, as flat arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.legs import digest, starts_of
from hybridsched.model.blocks.network import BlockNetwork
from hybridsched.model.blocks.program import FIRST_OPERAND, ONE, OUTPUT, THIN_COLUMNS, WORKSPACE
from hybridsched.model.network import Term
from hybridsched.planning.blocks.matching import (
    Pattern,
    folded_pattern,
    grouped,
    match,
    projected,
    restricted,
)
from hybridsched.planning.tree import Pairs, build_tree

RANK, FIRST, COUNT, SLOTS, TWINS, BUFFER, WAVE = range(7)
"""A node's columns. Waves count back from the last step, so each reads only the one before it."""
LEFT, RIGHT, MADE, LOOPS = range(4)
"""A step's columns: three nodes, and then the place of each one's loops."""


class StepTerms(NamedTuple):
    """For reports. `network` counts the networks of a batch."""

    network: int
    left: Term
    right: Term
    result: Term


@dataclass(frozen=True, eq=False)
class Skeleton:
    """Blocks are numbered through all nodes. A slot is one sector of one label."""

    key: bytes
    nodes: Ints
    steps: Ints
    """In an order that can run, wave after wave."""
    lists: Ints
    """For a node, the first axis with each axis's label. For a step's loops, three counted lists
    of axes, one for each map of a view."""
    slots: Ints
    """For each block and axis."""
    counts: Ints
    """For each block, the pairs that sum into it."""
    bounds: Ints
    pairs: Ints
    families: Ints
    label_slots: Ints
    """The first slot of each label, and their total."""
    terms: tuple[StepTerms, ...]
    results: tuple[Ints, ...]
    """The sectors of each network's result."""

    @property
    def nbytes(self) -> int:
        return 2 * self.slots.nbytes + 2 * self.bounds.nbytes + self.pairs.nbytes


class _Node(NamedTuple):
    number: int
    axes: Term
    pattern: Pattern
    blocks: Ints
    """The number of each of the pattern's rows."""


def build_skeleton(network: BlockNetwork, pairs: Pairs) -> Skeleton:
    return _Builder(network).build(pairs)


class _Builder:
    """Sizes only guide the layouts here: any others give a right result too."""

    def __init__(self, network: BlockNetwork) -> None:
        self._network = network
        self._typical = [int(leg.sizes.max(initial=1)) for leg in network.legs]
        self._label_slots = starts_of(np.array([len(x.sizes) for x in network.legs], np.int64))
        self._nodes: list[list[int]] = []
        self._steps: list[list[int]] = []
        self._terms: list[StepTerms] = []
        self._lists: list[int] = []
        self._slots: list[Ints] = []
        self._counts: list[Ints] = []
        self._pairs: list[Ints] = []
        self._families: list[Ints] = []
        self._blocks = self._slot_count = 0

    def build(self, pairs: Pairs) -> Skeleton:
        expression = self._network.expression
        inner, tree = expression.network, build_tree(expression.network, pairs)
        holders = [0] * len(inner.sizes)
        for label in (label for term in (*inner.inputs, inner.output) for label in term):
            holders[label] += 1
        nodes = []
        for number, (axes, each) in enumerate(zip(expression.axes, self._network.structures)):
            node = self._add(axes, each.sectors, FIRST_OPERAND + number)
            alone = tuple([x for x in node.pattern.labels if holders[x] == 1])
            if alone or not pairs:  # a plain sum or a copy is a product with ones
                rows = projected(node.pattern, alone).rows
                kept = [x for x in node.pattern.labels if x not in alone]
                node = self._step(node, self._add(alone, rows, ONE), kept, not pairs)
            nodes.append(node)
        for step, (left, right) in enumerate(pairs):
            made = tree.terms[tree.leaves + step]
            factors = self._in_roles(nodes[left], nodes[right], made, step == len(pairs) - 1)
            nodes.append(self._step(*factors, made, step == len(pairs) - 1))
        for left, right, made_node, *_ in reversed(self._steps):
            self._nodes[left][WAVE] = self._nodes[right][WAVE] = self._nodes[made_node][WAVE] + 1
        return _assemble(
            [np.array(x, np.int64) for x in (self._nodes, self._steps, self._lists)],
            [np.concatenate(x) for x in (self._slots, self._counts, self._pairs, self._families)],
            self._label_slots,
            self._terms,
            (nodes[-1].pattern.rows,),
            None,
        )

    def _add(self, axes: Term, sectors: Ints, buffer: int) -> _Node:
        count = len(sectors)
        self._nodes.append(
            [len(axes), self._blocks, count, self._slot_count, len(self._lists), buffer, 0]
        )
        self._lists += map(axes.index, axes)
        self._slots.append((sectors + self._label_slots[list(axes)].astype(np.int32)).ravel())
        if buffer not in (OUTPUT, WORKSPACE):
            self._counts.append(np.zeros(count, np.int32))
            self._families.append(self._counts[-1])
        pattern, numbers = folded_pattern(axes, sectors)
        node = _Node(len(self._nodes) - 1, axes, pattern, numbers + self._blocks)
        self._blocks, self._slot_count = self._blocks + count, self._slot_count + sectors.size
        return node

    def _layout(self, labels: Sequence[int], is_last: bool) -> Term:
        """Large sectors go innermost, and alike in every step, so that their loops fuse."""
        if is_last:
            return self._network.expression.network.output
        return tuple(sorted(labels, key=lambda label: (self._typical[label], label)))

    def _in_roles(self, one: _Node, other: _Node, made: Term, is_last: bool) -> tuple[_Node, _Node]:
        """The right factor is a tiny operator if there is one, else the owner of the inner axis."""
        own = [[x for x in made if x not in node.axes] for node in (other, one)]
        first, second = (math.prod([self._typical[x] for x in each]) for each in own)
        if min(first, second) <= 2 * THIN_COLUMNS:
            return (one, other) if second <= first else (other, one)
        return (
            (other, one) if self._fastest(self._layout(made, is_last)) in own[0] else (one, other)
        )

    def _fastest(self, axes: Term) -> int | None:
        return next((x for x in reversed(axes) if self._typical[x] > 1), None)

    def _step(self, left: _Node, right: _Node, kept: Sequence[int], is_last: bool) -> _Node:
        labels = self._layout(kept, is_last)
        found = match(left.pattern, right.pattern, labels, is_last)
        if is_last and self._network.only is not None:
            found = restricted(found, Pattern(labels, self._network.only))
        made = self._add(labels, found.result.rows, OUTPUT if is_last else WORKSPACE)
        order, bounds = grouped(found.made, len(found.families))
        self._counts.append((bounds[1:] - bounds[:-1]).astype(np.int32))
        self._families.append(found.families.astype(np.int32))
        pairs = np.empty((len(found.left), 2), np.int32)
        pairs[:, 0], pairs[:, 1] = left.blocks.take(found.left), right.blocks.take(found.right)
        self._pairs.append(pairs.take(order, 0))
        rows = self._loops([x for x in labels if x not in right.axes], left, made)
        columns = self._loops([x for x in labels if x not in left.axes], right, made)
        depth = self._loops([x for x in left.pattern.labels if x not in labels], left, right)
        batch = [x for x in reversed(labels) if x in left.axes and x in right.axes]
        self._steps.append([left.number, right.number, made.number])
        for node, maps in (
            (left, (rows, depth)),
            (right, (columns, depth)),
            (made, (rows, columns)),
        ):
            self._steps[-1].append(len(self._lists))
            for loops in (*maps, batch):
                self._lists += [len(loops), *map(node.axes.index, loops)]
        self._terms.append(StepTerms(0, left.axes, right.axes, labels))
        return made

    def _loops(self, labels: Sequence[int], first: _Node, second: _Node) -> list[int]:
        """Innermost first, in the order of whichever tensor is contiguous along one of them."""
        for node in (first, second):
            if self._fastest(node.axes) in labels:
                return sorted(labels, key=node.axes.index, reverse=True)
        return sorted(labels, key=self._typical.__getitem__, reverse=True)


def join_skeletons(parts: Sequence[Skeleton]) -> Skeleton:
    """Independent networks side by side: operands and results follow each other."""
    if len(parts) == 1:
        return parts[0]

    def joined(name: str) -> Ints:
        return np.concatenate([getattr(each, name) for each in parts])

    def before(counts: Sequence[int], name: str) -> Ints:
        """For each row of the joined array, the sum of the counts of the earlier parts."""
        rows = [len(getattr(each, name)) for each in parts]
        return np.repeat(starts_of(np.array(counts))[:-1], rows)

    def lengths(name: str) -> list[int]:
        return [len(getattr(each, name)) for each in parts]

    nodes, steps, slots, pairs = map(joined, ("nodes", "steps", "slots", "pairs"))
    for column, name in ((FIRST, "counts"), (SLOTS, "slots"), (TWINS, "lists")):
        nodes[:, column] += before(lengths(name), "nodes")
    is_operand = nodes[:, BUFFER] >= FIRST_OPERAND
    nodes[is_operand, BUFFER] = FIRST_OPERAND + np.arange(np.count_nonzero(is_operand))
    steps[:, :LOOPS] += before(lengths("nodes"), "steps")[:, None]
    steps[:, LOOPS:] += before(lengths("lists"), "steps")[:, None]
    slots += before([each.label_slots[-1] for each in parts], "slots")
    pairs += before(lengths("counts"), "pairs")[:, None]
    return _assemble(
        [nodes, steps, joined("lists")],
        [slots, joined("counts"), pairs, joined("families")],
        starts_of(np.concatenate([np.diff(each.label_slots) for each in parts])),
        [x._replace(network=i) for i, each in enumerate(parts) for x in each.terms],
        tuple([each.results[0] for each in parts]),
        digest(*[each.key for each in parts]),
    )


def _assemble(
    outline: Sequence[Ints],
    blocks: Sequence[Ints],
    label_slots: Ints,
    terms: Sequence[StepTerms],
    results: tuple[Ints, ...],
    key: bytes | None,
) -> Skeleton:
    (nodes, steps, lists), (slots, counts, pairs, families) = outline, blocks
    order = np.argsort(-nodes[steps[:, MADE], WAVE], kind="stable")
    return Skeleton(
        key or digest(*[each.tobytes() for each in (*outline, slots, label_slots)]),
        *(nodes, steps[order], lists, slots, counts, starts_of(counts), pairs, families),
        label_slots,
        tuple([terms[i] for i in order]),
        results,
    )

"""The compiled loops that anneal a contraction tree. A set of labels is a row of 64-bit words."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from hybridsched.model.compiled import compiled, inner

Words = NDArray[np.uint64]
Floats = NDArray[np.float64]

_MOST_BITS = 800.0  # keeps sums of costs finite


class Nodes(NamedTuple):
    """The operands come first and the root last; rotations put the rest in any order."""

    children: NDArray[np.int64]
    labels: Words
    is_repeated: NDArray[np.bool_]
    """Whether a sliced label reaches the node, so that every slice computes it."""
    costs: Floats
    bits: Floats
    """The logarithm of the node's elements in one slice."""
    order: NDArray[np.int64]
    """The steps, parents first, as `measure` last found them."""


class Terms(NamedTuple):
    """What the cost of a step depends on, beside its labels."""

    label_bits: Floats
    word_bits: Floats
    """The `label_bits` that all labels of a word share, or 0 if they differ."""
    whole: Words
    """The labels that are not sliced."""
    slices: float
    element_cost: float
    """Of writing and reading an element, in multiply-adds."""
    launch_cost: float = 0.0
    """Of a step in each slice."""
    limit_bits: float = math.inf
    penalty: float = 0.0
    """The power of its excess over the limit by which a step's cost grows."""


@intrinsic
def _count_ones(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, given: builder.ctpop(given[0])


@inner
def _bits(word: Any, w: int, terms: Terms) -> float:
    if terms.word_bits[w] > 0:
        return terms.word_bits[w] * np.int64(_count_ones(word))
    total = 0.0
    while word:
        below = word - np.uint64(1)
        total += terms.label_bits[64 * w + np.int64(_count_ones(below & ~word))]
        word &= below
    return total


@inner
def _cost(step_bits: float, bits: float, is_repeated: Any, terms: Terms) -> float:
    excess = terms.penalty * max(bits - terms.limit_bits, 0.0)
    cost = np.exp2(min(step_bits + excess, _MOST_BITS))
    cost += terms.element_cost * np.exp2(min(bits + excess, _MOST_BITS))
    return (cost + terms.launch_cost) * terms.slices if is_repeated else cost


@compiled
def measure(nodes: Nodes, terms: Terms) -> float:
    """Fill in all that follows from the children and labels. Returns the total cost."""
    children, labels, is_repeated, costs, bits, order = nodes
    leaves, found = len(order) + 1, 1
    order[0] = len(children) - 1
    for i in range(len(order)):
        for side in range(2):
            if children[order[i], side] >= leaves:
                order[found] = children[order[i], side]
                found += 1
    for leaf in range(leaves):
        is_repeated[leaf] = False
        for w in range(labels.shape[1]):
            if labels[leaf, w] & ~terms.whole[w]:
                is_repeated[leaf] = True
    total = 0.0
    for i in range(len(order) - 1, -1, -1):
        node = order[i]
        a, b, step_bits, own_bits = children[node, 0], children[node, 1], 0.0, 0.0
        for w in range(labels.shape[1]):
            step_bits += _bits((labels[a, w] | labels[b, w]) & terms.whole[w], w, terms)
            own_bits += _bits(labels[node, w] & terms.whole[w], w, terms)
        is_repeated[node], bits[node] = is_repeated[a] | is_repeated[b], own_bits
        costs[node] = _cost(step_bits, own_bits, is_repeated[node], terms)
        total += costs[node]
    return total


@compiled
def rotate(
    nodes: Nodes, terms: Terms, coldness: float, floor: float, sweeps: int, seed: Any
) -> None:
    """At each step in turn, try (a b) c -> (a c) b, which changes the labels of one node only."""
    children, labels, is_repeated, costs, bits, order = nodes
    leaves = len(order) + 1
    for _ in range(sweeps):
        for top in range(leaves, len(children)):
            seed = seed * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            draw = np.int64(seed >> np.uint64(30))
            side, kept, chance = draw >> 33, (draw >> 32) & 1, (draw & 0xFFFFFFFF) / 2**32
            if children[top, side] < leaves:
                side = 1 - side
            middle, c = children[top, side], children[top, 1 - side]
            if middle < leaves:
                continue
            a, b = children[middle, kept], children[middle, 1 - kept]
            lower_bits = middle_bits = upper_bits = 0.0
            for w in range(labels.shape[1]):
                joined = (labels[a, w] | labels[c, w] | labels[b, w]) & terms.whole[w]
                if joined:
                    lower = (labels[a, w] | labels[c, w]) & joined
                    result = lower & (labels[b, w] | labels[top, w])
                    lower_bits += _bits(lower, w, terms)
                    middle_bits += _bits(result, w, terms)
                    upper_bits += _bits(result | (labels[b, w] & joined), w, terms)
            repeats = is_repeated[a] | is_repeated[c]
            lower_cost = _cost(lower_bits, middle_bits, repeats, terms)
            upper_cost = _cost(upper_bits, bits[top], is_repeated[top], terms)
            ratio = (costs[middle] + costs[top] + floor) / (lower_cost + upper_cost + floor)
            if ratio < 1 and math.exp(coldness * math.log(ratio)) <= chance:
                continue
            for w in range(labels.shape[1]):
                labels[middle, w] = (labels[a, w] | labels[c, w]) & (labels[b, w] | labels[top, w])
            children[middle, 1 - kept], children[top, 1 - side] = c, b
            is_repeated[middle], bits[middle] = repeats, middle_bits
            costs[middle], costs[top] = lower_cost, upper_cost

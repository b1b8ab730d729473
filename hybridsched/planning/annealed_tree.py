"""A contraction tree in the arrays that the compiled loops change, with its sliced labels."""

import copy
import math
from typing import Self

import numpy as np

from hybridsched.model.network import Network, Term
from hybridsched.planning import rotations
from hybridsched.planning.rotations import Nodes, Terms
from hybridsched.planning.tree import Pairs, build_tree

_MOST_SLICES = 2**100


class AnnealedTree:
    """Labels are renumbered by extent, so that most words are weighed by counting their ones."""

    def __init__(self, network: Network, pairs: Pairs, element_cost: float) -> None:
        sizes, leaves = network.sizes, len(network.inputs)
        self._names = sorted((x for x, n in enumerate(sizes) if n > 1), key=sizes.__getitem__)
        words = len(self._names) // 64 + 1
        label_bits = np.log2([float(sizes[x]) for x in self._names] or [2.0])
        label_bits = np.pad(label_bits, (0, 64 * words - len(label_bits)), "edge")
        word_bits = np.where(label_bits[::64] == label_bits[63::64], label_bits[::64], 0.0)
        whole = ~np.zeros(words, np.uint64)
        self.terms = Terms(label_bits, word_bits, whole, 1.0, element_cost)
        masks = {name: 1 << place for place, name in enumerate(self._names)}
        rows = bytearray().join(
            sum(masks.get(x, 0) for x in term).to_bytes(8 * words, "little")
            for term in build_tree(network, pairs).terms
        )
        count = 2 * leaves - 1
        self.nodes = Nodes(
            np.array([(0, 0)] * leaves + list(pairs), np.int64),
            np.frombuffer(rows, "<u8").reshape(count, words).astype(np.uint64),
            np.zeros(count, bool),
            np.zeros(count),
            np.zeros(count),
            np.zeros(leaves - 1, np.int64),
        )
        self._sizes = [sizes[name] for name in self._names]
        self.cost = 0.0
        self.sliced: Term = ()
        """By their places in a row of words."""
        self.rotate(1.0, 0.0, 0, np.random.default_rng(0))  # compiles before any clock runs

    @property
    def excess_bits(self) -> float:
        """By how much the largest intermediate of a slice is over the limit."""
        return max(float(self.nodes.bits[:-1].max()) - self.terms.limit_bits, 0.0)

    def measure(self) -> float:
        self.cost = rotations.measure(self.nodes, self.terms)
        return self.cost

    def rotate(self, coldness: float, floor: float, sweeps: int, rng: np.random.Generator) -> None:
        """Steps that cost much less than the share `floor` of the total move freely."""
        seed = rng.integers(2**64, dtype=np.uint64)
        rotations.rotate(self.nodes, self.terms, coldness, floor * self.cost, sweeps, seed)
        self.measure()

    def set_limit(self, elements: int, penalty: float) -> None:
        # The margin covers rounding in sums of logarithms.
        self.terms = self.terms._replace(limit_bits=math.log2(elements) + 1e-9, penalty=penalty)
        self.measure()

    def set_sliced(self, places: Term) -> float:
        """Returns the new cost."""
        mask = sum(1 << place for place in places).to_bytes(self.terms.whole.nbytes, "little")
        slices = float(min(math.prod([self._sizes[place] for place in places]), _MOST_SLICES))
        self.terms = self.terms._replace(whole=~np.frombuffer(mask, "<u8"), slices=slices)
        self.sliced = places
        return self.measure()

    def labels_of_largest(self, rng: np.random.Generator) -> list[int]:
        """The whole labels of one of the largest intermediates."""
        bits = self.nodes.bits[:-1]
        row = self.nodes.labels[rng.choice(np.flatnonzero(bits == bits.max()))] & self.terms.whole
        flags = np.unpackbits(row.astype("<u8").view(np.uint8), bitorder="little")
        return np.flatnonzero(flags).tolist()

    def slices(self) -> Term:
        return tuple(sorted(self._names[place] for place in self.sliced))

    def copy(self) -> Self:
        other = copy.copy(self)
        other.nodes = Nodes(*(each.copy() for each in self.nodes))  # type: ignore[arg-type]
        return other

    def pairs(self) -> Pairs:
        leaves, steps = len(self.nodes.order) + 1, self.nodes.order[::-1]
        number = np.arange(len(self.nodes.children))
        number[steps] = np.arange(leaves, len(number))
        return tuple(map(tuple, number[self.nodes.children[steps]].tolist()))

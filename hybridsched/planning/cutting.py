"""Chooses the labels to cut: to fit memory, to overlap copies, or to share work out.

It works on a rough model of a tree that is quick to update, with no layouts in it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Profile
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, Term, volume
from hybridsched.model.routine import Cut, count_loads, count_pieces, resized
from hybridsched.planning.traffic import LARGEST, Traffic, bounded, timing
from hybridsched.planning.tree import Tree

Chunks = dict[int, int]
_Floats = NDArray[np.float64]
_State = tuple[Chunks, _Floats, _Floats]
"""With the elements of each node and the multiply-adds of each step, in one piece."""

_CANDIDATE_TENSORS = 4
_MOST_RAGGED_STEPS = 64
_RETILED_LABELS, _RETILED_STEPS = 4, 4
_COST_OF_TWO_COPIES = 1.02  # without a third, every delay of a copy stalls the compute
_COUNTS = sorted({*range(1, 8), *(n << bits for n in (4, 5, 6) for bits in range(1, 7))})


def smaller_chunk(extent: int, chunk: int, may_be_ragged: bool) -> int:
    """About half of `chunk`: a divisor where one is near, and any divisor where one must be."""
    half = (chunk + 1) // 2
    least = -(-extent // half)
    most = least + least // 2 if may_be_ragged and extent > 16 else extent
    for count in range(least, min(most, extent, least + 1000) + 1):
        if extent % count == 0:
            return extent // count
    return -(-extent // least) if may_be_ragged else 1


def even_chunks(extent: int) -> list[int]:
    """Falling chunks that give nearly equal parts. Long ones are whole tiles of BLAS."""
    chunks = {extent}
    for count in _COUNTS:
        chunk = -(-extent // count)
        unit = 128 if chunk >= 1024 else 16 if chunk >= 128 else 1
        chunks.add(min(chunk + -chunk % unit, extent))
    return sorted(chunks, reverse=True)


class Cutter:
    """Halves one label at a time, each time the one that buys most for the time it adds."""

    def __init__(
        self,
        tree: Tree,
        sizes: Shape,
        dtype: DType,
        profile: Profile,
        traffic: Sequence[Traffic] = (),
    ) -> None:
        self._tree, self._sizes, self._dtype = tree, sizes, dtype
        self._profile, self._traffic = profile, traffic
        self._chunks: Chunks = {}
        self._terms = tree.terms if tree.steps else tree.array_terms
        steps = [tree.involved(step) for step in range(len(tree.steps))] or [tree.terms[0]]
        self._nodes, self._nodes_with = _volumes(self._terms, sizes)
        self._steps, self._steps_with = _volumes(steps, sizes)
        self._children = np.array(tree.steps or [(0, 0)]).T
        self._shares_steps = len(tree.steps) > 1
        self._above: dict[int, NDArray[np.bool_]] = {}
        # An intermediate is written and read; an operand or the output may need a permutation.
        self._passes = np.ones(len(self._terms))
        self._passes[: tree.leaves] = 2 if tree.steps else 1
        self._passes[-1] = 2

    @property
    def cuts(self) -> tuple[Cut, ...]:
        return self._ordered(self._chunks, self._step_s(self._nodes, self._steps))

    @property
    def total_s(self) -> float:
        return self._time_s(self._chunks, self._nodes, self._steps)

    @property
    def largest_intermediate(self) -> float:
        return float(self._nodes[self._tree.leaves : -1].max(initial=0))

    def shrink(self, factor: float, held_arrays: Iterable[int]) -> bool:
        """Make the intermediates and these arrays about `factor` times smaller, if any can be."""
        held = self._held(held_arrays)

        def size(nodes: NDArray[np.float64]) -> float:
            return math.sqrt(np.sum((nodes * held) ** 2))

        start = size(self._nodes)
        changed = False
        while not changed or size(self._nodes) * factor > start:
            before, before_s = size(self._nodes), self.total_s
            scores = {}
            for label in self._labels_of_largest(self._nodes * held):
                chunks, nodes, steps = self._halved(label)
                added = max(math.log(self._time_s(chunks, nodes, steps) / before_s), 0.0)
                scores[label] = math.log(before / size(nodes)) / (added + 0.01)
            if not scores:
                break
            self._halve_best(scores)
            changed = True
        return changed

    def overlap(self) -> None:
        """Cut while that hides more of the copies behind compute than it costs.

        Every depth of each outer label is tried, since a first halving often gains nothing.
        """
        largest = sorted(self._traffic, key=lambda each: -volume(each.labels, self._sizes))
        while True:
            best, best_s = None, self.total_s
            for each in largest[:_CANDIDATE_TENSORS]:
                for label in [x for x in each.labels if self._chunk(x) > 1][:2]:
                    chunk = self._chunk(label)
                    while chunk > 1:
                        chunk = self._smaller(label, chunk)
                        state = self._with_chunks({label: chunk})
                        if (seconds := self._time_s(*state)) < 0.99 * best_s:
                            best, best_s = state, seconds
            if best is None:
                return
            self._chunks, self._nodes, self._steps = best

    def retile(self, room_bytes: int, arena_bytes: int, copied: Iterable[int]) -> bool:
        """Trade the cuts of a short tree against each other, in finer steps than halves.

        The arena, which holds the arrays `copied`, takes `arena_bytes` with the present cuts.
        """
        largest = sorted(self._traffic, key=lambda each: -volume(each.labels, self._sizes))
        outer = [x for each in largest for x in each.labels[:2] if self._sizes[x] > 1]
        if len(self._chunks) > _RETILED_LABELS or len(self._steps) > _RETILED_STEPS:
            return False
        labels = list(dict.fromkeys([*self._chunks, *outer]))[:_RETILED_LABELS]
        held = self._held(copied)
        arena_per_element = arena_bytes / max(float(self._nodes @ held), 1.0)

        def score(state: _State) -> tuple[float, bool]:
            cuts = self._ordered(state[0], self._step_s(*state[1:]))
            arena = arena_per_element * float(state[1] @ held)
            least, ample = ((self._buffer_bytes(cuts, n) + arena) / room_bytes for n in (2, 3))
            seconds = self._time_s(*state) * (1.0 if ample <= 1 else _COST_OF_TWO_COPIES)
            # A steep price rather than a wall, so that the search can start outside the budget.
            return seconds * min(max(least, 1.0), 1e6) ** 8, least <= 1

        start = found = self._chunks, self._nodes, self._steps
        best_score = score(start)[0]
        while True:
            scored = [(*score(state), state) for state in self._neighbours(labels)]
            fitting = [each for each in scored if each[1]]
            choices = [min(x, key=lambda each: each[0]) for x in (fitting, scored) if x]
            chosen = next((each for each in choices if each[0] < 0.997 * best_score), None)
            if chosen is None:
                self._chunks, self._nodes, self._steps = found
                return found is not start
            best_score, fits, state = chosen
            self._chunks, self._nodes, self._steps = state
            found = state if fits else found

    def share(self, parts: int, sum_bytes_per_s: float, in_one_run: bool = False) -> None:
        """Cut into at least `parts` parts, where that is possible, repeating the least work.

        Unless they are pieces of one run, each part repeats even the steps that no cut changes.
        """
        self._shares_steps &= in_one_run
        output = self._tree.output
        output_s = volume(output, self._sizes) * self._dtype.itemsize / sum_bytes_per_s
        while count_pieces(self.cuts) < parts:
            slices = count_pieces([cut for cut in self.cuts if cut.label not in output])
            scores = {}
            for label in self._labels_of_largest(self._nodes):
                chunks, nodes, steps = self._halved(label)
                gain = self._chunk(label) / chunks[label]
                summing_s = 0.0 if label in output else slices * gain * output_s
                added = (self._time_s(chunks, nodes, steps) + summing_s) / self.total_s
                scores[label] = -math.log(added) / math.log(gain)
            if not scores:
                return
            self._halve_best(scores)

    def _chunk(self, label: int) -> int:
        return self._chunks.get(label, self._sizes[label])

    def _held(self, arrays: Iterable[int]) -> _Floats:
        """1 for the nodes that are intermediates or among these arrays, else 0."""
        leaves, held = self._tree.leaves, np.ones(len(self._terms))
        held[:leaves] = held[-1] = 0
        held[[array if array < leaves else -1 for array in arrays]] = 1
        return held

    def _buffer_bytes(self, cuts: Sequence[Cut], input_copies: int) -> int:
        sizes = resized(self._sizes, cuts, [cut.chunk for cut in cuts])
        return self._dtype.itemsize * sum(
            volume(x.labels, sizes)
            * min(count_loads(x.labels, cuts), 2 if x.outward else input_copies)
            for x in self._traffic
        )

    def _neighbours(self, labels: Sequence[int]) -> Iterator[_State]:
        """One label at any chunk, or one a little longer and another shorter."""
        ladders = {label: even_chunks(self._sizes[label]) for label in labels}
        for label, ladder in ladders.items():
            yield from (self._with_chunks({label: chunk}) for chunk in ladder)
        for grows, shrinks in itertools.permutations(labels, 2):
            longer = [n for n in ladders[grows] if n > self._chunk(grows)][-2:]
            shorter = [n for n in ladders[shrinks] if n < self._chunk(shrinks)]
            for chunks in itertools.product(longer, shorter[:2] + shorter[3:8:4]):
                yield self._with_chunks(dict(zip((grows, shrinks), chunks)))

    def _labels_of_largest(self, nodes: NDArray[np.float64]) -> list[int]:
        labels: dict[int, None] = {}
        for taken, node in enumerate(np.argsort(-nodes, kind="stable")):
            if nodes[node] <= 1 or taken == _CANDIDATE_TENSORS:
                break
            labels.update((x, None) for x in self._terms[node] if self._chunk(x) > 1)
        return [label for label in labels if label in self._tree.slices] or list(labels)

    def _halved(self, label: int) -> _State:
        return self._with_chunks({label: self._smaller(label, self._chunk(label))})

    def _smaller(self, label: int, chunk: int) -> int:
        """Each ragged cut doubles the programs to lower, so there may be only a few."""
        others = sum(self._sizes[x] % n > 0 for x, n in self._chunks.items() if x != label)
        may_be_ragged = others < 2 or len(self._steps) << others <= _MOST_RAGGED_STEPS
        return smaller_chunk(self._sizes[label], chunk, may_be_ragged)

    def _with_chunks(self, changes: Chunks) -> _State:
        nodes, steps = self._nodes.copy(), self._steps.copy()
        for label, chunk in changes.items():
            nodes[self._nodes_with[label]] *= chunk / self._chunk(label)
            steps[self._steps_with[label]] *= chunk / self._chunk(label)
        chunks = {x: n for x, n in (self._chunks | changes).items() if n < self._sizes[x]}
        return chunks, nodes, steps

    def _halve_best(self, scores: Mapping[int, float]) -> None:
        self._chunks, self._nodes, self._steps = self._halved(max(scores, key=scores.__getitem__))

    def _steps_above(self, label: int) -> NDArray[np.bool_]:
        """Which steps have the label somewhere beneath them."""
        if (above := self._above.get(label)) is None:
            has = [label in term for term in self._terms[: self._tree.leaves]]
            for left, right in self._tree.steps:
                has.append(has[left] or has[right])
            above = self._above[label] = np.array(has[self._tree.leaves :])
        return above

    def _ordered(self, chunks: Chunks, step_s: _Floats) -> tuple[Cut, ...]:
        """Tiles, then slices. Of each, the one with the most work above it moves least often."""
        output = self._tree.output
        groups = [x for x in output if x in chunks], [x for x in chunks if x not in output]
        if self._shares_steps:
            for group in groups:
                group.sort(key=lambda label: -float(step_s @ self._steps_above(label)))
        return tuple(Cut(x, self._sizes[x], chunks[x]) for group in groups for x in group)

    def _step_s(self, nodes: _Floats, steps: _Floats) -> _Floats:
        profile, moved = self._profile, nodes * self._passes
        elements = moved[self._children[0]] + moved[self._children[1]] + moved[-len(steps) :]
        seconds: _Floats = steps / multiply_add_rate(self._dtype, profile)
        seconds += elements * (self._dtype.itemsize / profile.memory_bytes_per_s)
        return seconds + profile.direct.latency_s

    def _time_s(self, chunks: Chunks, nodes: _Floats, steps: _Floats) -> float:
        """As if the budget held every result that pieces can share."""
        step_s = self._step_s(nodes, steps)
        cuts = self._ordered(chunks, step_s)
        runs, step_runs = 1.0, np.ones(len(steps))
        for cut in cuts:
            runs = min(runs * cut.extent / cut.chunk, LARGEST)
            step_runs[self._steps_above(cut.label) if self._shares_steps else ...] = runs
        compute_s = float(step_s @ step_runs)
        return timing(
            compute_s, cuts, self._traffic, self._sizes, self._dtype, self._profile
        ).total_s


def _volumes(
    terms: Sequence[Term], sizes: Shape
) -> tuple[NDArray[np.float64], dict[int, list[int]]]:
    holders = defaultdict(list)
    for i, term in enumerate(terms):
        for label in term:
            holders[label].append(i)
    return np.array([float(bounded(volume(term, sizes))) for term in terms]), holders

"""Chooses the labels to cut: to fit memory, to overlap copies, or to share work out.

It works on a rough model of a tree that is quick to update, with no layouts in it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hybridsched.cost.predict import Copies, multiply_add_rate, pipeline_s
from hybridsched.cost.profile import Curve, Profile
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, Term, volume
from hybridsched.model.routine import Cut, count_loads, count_pieces
from hybridsched.planning.tree import Tree

Chunks = dict[int, int]
_State = tuple[Chunks, NDArray[np.float64], NDArray[np.float64]]
"""With the elements of each node and the multiply-adds of each step, in one piece."""

_CANDIDATE_TENSORS = 4
_ROW_COST_BYTES = 512  # a copy loses about this much at the start of each contiguous row
_PIECE_LAUNCHES = 8  # the events and bookkeeping of one piece, in launches
_MOST_RAGGED_STEPS = 64
_LARGEST = 1e140  # keeps sums of squares finite


@dataclass(frozen=True)
class Traffic:
    """An array that is copied piece by piece. Its labels are outermost first."""

    labels: Term
    curve: Curve
    outward: bool


@dataclass(frozen=True)
class Timing:
    compute_s: float
    upload_s: float
    download_s: float
    bytes_in: int
    bytes_out: int
    total_s: float


def timing(
    piece_s: float,
    cuts: Sequence[Cut],
    traffic: Iterable[Traffic],
    sizes: Shape,
    dtype: DType,
    profile: Profile,
) -> Timing:
    """The time of all pieces with their copies, given the compute time of a full one."""
    chunks = {cut.label: cut.chunk for cut in cuts}
    filled = {cut.label: cut.extent / (cut.count * cut.chunk) for cut in cuts}
    ways: tuple[list[Copies], list[Copies]] = ([], [])
    for each in traffic:
        loads = float(_bounded(count_loads(each.labels, cuts)))
        loads *= math.prod(filled.get(label, 1.0) for label in each.labels)
        nbytes, row_bytes = dtype.itemsize, 0
        for depth, label in reversed(list(enumerate(each.labels))):
            nbytes *= chunks.get(label, sizes[label])
            if label in chunks and depth and not row_bytes:
                row_bytes = nbytes
        rows = nbytes // row_bytes if row_bytes else 1
        each_s = each.curve(nbytes + (rows - 1) * _ROW_COST_BYTES)
        ways[each.outward].append(Copies(loads, each_s, nbytes))
    seconds = [sum(x.times * x.each_s for x in way) for way in ways]
    moved = [round(sum(x.times * x.each_bytes for x in way)) for way in ways]
    pieces = _bounded(count_pieces(cuts))
    compute_s = pieces * math.prod(filled.values()) * piece_s
    if profile.link is None:
        total_s = compute_s + sum(seconds)
    else:
        total_s = pipeline_s(ways[0], compute_s, ways[1], pieces, profile.link)
    total_s += profile.call_s + (pieces - 1) * _PIECE_LAUNCHES * profile.launch_s
    return Timing(compute_s, seconds[0], seconds[1], moved[0], moved[1], total_s)


def smaller_chunk(extent: int, chunk: int, may_be_ragged: bool) -> int:
    """About half of `chunk`: a divisor where one is near, and any divisor where one must be."""
    half = (chunk + 1) // 2
    least = -(-extent // half)
    most = least + least // 2 if may_be_ragged and extent > 16 else extent
    for count in range(least, min(most, extent, least + 1000) + 1):
        if extent % count == 0:
            return extent // count
    return -(-extent // least) if may_be_ragged else 1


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

    @property
    def cuts(self) -> tuple[Cut, ...]:
        return self._ordered(self._chunks)

    @property
    def total_s(self) -> float:
        return self._time_s(self._chunks, self._nodes, self._steps)

    @property
    def largest_intermediate(self) -> float:
        return float(self._nodes[self._tree.leaves : -1].max(initial=0))

    def shrink(self, factor: float, held_arrays: Iterable[int]) -> bool:
        """Make the intermediates and these arrays about `factor` times smaller, if any can be."""
        leaves = self._tree.leaves
        held = np.ones(len(self._terms))
        held[:leaves] = held[-1] = 0
        held[[array if array < leaves else -1 for array in held_arrays]] = 1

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
                        state = self._with_chunk(label, chunk)
                        if (seconds := self._time_s(*state)) < 0.99 * best_s:
                            best, best_s = state, seconds
            if best is None:
                return
            self._chunks, self._nodes, self._steps = best

    def share(self, parts: int, sum_bytes_per_s: float) -> None:
        """Cut into at least `parts` parts, where that is possible, repeating the least work."""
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

    def _labels_of_largest(self, nodes: NDArray[np.float64]) -> list[int]:
        labels: dict[int, None] = {}
        for taken, node in enumerate(np.argsort(-nodes, kind="stable")):
            if nodes[node] <= 1 or taken == _CANDIDATE_TENSORS:
                break
            labels.update((x, None) for x in self._terms[node] if self._chunk(x) > 1)
        return [label for label in labels if label in self._tree.slices] or list(labels)

    def _halved(self, label: int) -> _State:
        return self._with_chunk(label, self._smaller(label, self._chunk(label)))

    def _smaller(self, label: int, chunk: int) -> int:
        """Each ragged cut doubles the programs to lower, so there may be only a few."""
        others = sum(self._sizes[x] % n > 0 for x, n in self._chunks.items() if x != label)
        may_be_ragged = others < 2 or len(self._steps) << others <= _MOST_RAGGED_STEPS
        return smaller_chunk(self._sizes[label], chunk, may_be_ragged)

    def _with_chunk(self, label: int, chunk: int) -> _State:
        nodes, steps = self._nodes.copy(), self._steps.copy()
        nodes[self._nodes_with[label]] *= chunk / self._chunk(label)
        steps[self._steps_with[label]] *= chunk / self._chunk(label)
        return {**self._chunks, label: chunk}, nodes, steps

    def _halve_best(self, scores: Mapping[int, float]) -> None:
        self._chunks, self._nodes, self._steps = self._halved(max(scores, key=scores.__getitem__))

    def _ordered(self, chunks: Chunks) -> tuple[Cut, ...]:
        output = self._tree.output
        labels = [x for x in output if x in chunks] + [x for x in chunks if x not in output]
        return tuple(Cut(label, self._sizes[label], chunks[label]) for label in labels)

    def _time_s(
        self, chunks: Chunks, nodes: NDArray[np.float64], steps: NDArray[np.float64]
    ) -> float:
        profile = self._profile
        piece_s = (
            steps.sum() / multiply_add_rate(self._dtype, profile)
            + 2 * nodes.sum() * self._dtype.itemsize / profile.memory_bytes_per_s
            + len(steps) * profile.direct.latency_s
        )
        cuts = self._ordered(chunks)
        return timing(piece_s, cuts, self._traffic, self._sizes, self._dtype, profile).total_s


def _bounded(count: int) -> int:
    return min(count, int(_LARGEST))


def _volumes(
    terms: Sequence[Term], sizes: Shape
) -> tuple[NDArray[np.float64], dict[int, list[int]]]:
    holders = defaultdict(list)
    for i, term in enumerate(terms):
        for label in term:
            holders[label].append(i)
    return np.array([float(_bounded(volume(term, sizes))) for term in terms]), holders

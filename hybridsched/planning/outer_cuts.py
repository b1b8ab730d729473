"""Cuts for work that keeps many intermediates at once, and so runs piece by piece as a whole."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hybridsched.model.network import Shape, Term, volume
from hybridsched.model.routine import Cut, count_pieces
from hybridsched.planning.tree import Tree

_WEIGHED = 400  # arrays or steps; the smaller ones count with their uncut sizes
_PIECE_WORK = 2**18  # starting a piece takes as long as this many multiply-adds
_ELEMENT_WORK = 16  # and so does an element's traffic
_SHARPNESS = 6  # of the norm that stands for the peak, so that cutting one of two peaks is a gain
_MOST = 10**40


class Fitting(NamedTuple):
    cuts: tuple[Cut, ...]
    work: float
    """Of all the pieces, in multiply-adds."""


class _Held(NamedTuple):
    """An array that takes room from one turn of the steps to another."""

    term: Term
    first: int
    last: int


def cuts_to_fit(tree: Tree, sizes: Shape, most: float, always: Sequence[Term] = ()) -> Fitting:
    """Halve the labels that add least work, until `most` elements suffice or no label is left.

    What counts are the intermediates, a copy of each while a step reads it, and `always`.
    """

    def size(term: Term) -> float:
        return float(min(volume(term, sizes), _MOST))

    every = [*_lifetimes(tree, sizes), *[_Held(x, 0, len(tree.steps)) for x in always]]
    held = heapq.nlargest(_WEIGHED, every, key=lambda each: size(each.term))
    costs = [(tree.involved(step), 1) for step in range(len(tree.steps))]
    costs += [(term, _ELEMENT_WORK) for term in tree.terms[tree.leaves :]]
    steps = heapq.nlargest(_WEIGHED, costs, key=lambda each: size(each[0]) * each[1])
    labels = sorted({label for each in held for label in each.term})
    in_held, in_steps = (
        _incidence([x.term for x in held], labels),
        _incidence([x for x, _ in steps], labels),
    )
    memory, work = np.array([size(x.term) for x in held]), np.array([size(x) * n for x, n in steps])
    other_work = max(sum(size(x) * n for x, n in costs) - work.sum(), 0) + _PIECE_WORK
    turns = np.array(sorted({each.first for each in held}))[:, None]
    is_live = (turns >= [each.first for each in held]) & (turns <= [each.last for each in held])
    chunks = np.array([sizes[label] for label in labels], np.int64)
    while (live := is_live @ memory).max(initial=0) > most and (chunks > 1).any():
        saved = (chunks // 2) / chunks
        after = (live[:, None] - saved * (is_live @ (memory[:, None] * in_held))) / live.max()
        gain = -np.log((after**_SHARPNESS).sum(0) / ((live / live.max()) ** _SHARPNESS).sum())
        left = 1 - saved * (work @ in_steps) / (work.sum() + other_work)
        best = int(np.argmax(np.where(chunks > 1, gain / (np.log(2 * left) + 0.02), -1)))
        memory = memory * (1 - saved[best] * in_held[:, best])
        work = work * (1 - saved[best] * in_steps[:, best])
        chunks[best] -= chunks[best] // 2
    cuts = tuple(Cut(x, sizes[x], n) for x, n in zip(labels, chunks.tolist()) if n < sizes[x])
    return Fitting(cuts, min(count_pieces(cuts), _MOST) * (work.sum() + other_work))


def _lifetimes(tree: Tree, sizes: Shape) -> list[_Held]:
    first, last, held = dict[int, int](), dict[int, int](), []
    for turn, step in enumerate(tree.execution_order(sizes)):
        first[tree.leaves + step] = turn
        last.update(dict.fromkeys(tree.steps[step], turn))
        held += [_Held(tree.terms[x], turn, turn) for x in tree.steps[step] if x in first]
    return held + [_Held(tree.terms[x], turn, last[x]) for x, turn in first.items() if x in last]


def _incidence(terms: Sequence[Term], labels: Sequence[int]) -> Any:
    rows = [[label in term for label in labels] for term in map(set, terms)]
    return np.array(rows, float).reshape(len(terms), len(labels))

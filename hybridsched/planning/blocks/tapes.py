"""A tape of block tensors: the order of its nodes' axes, and the blocks that they need."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hybridsched.model.blocks.charges import Ints
from hybridsched.planning.blocks.matching import Pattern, is_among, match
from hybridsched.planning.tapes import Tape


def laid_out(tape: Tape, typical: Sequence[int]) -> Tape:
    """As in a skeleton, the intermediates have large sectors innermost, so that loops fuse."""
    terms = (
        term
        if node < tape.leaves or node in tape.results
        else sorted(term, key=lambda x: (typical[x], x))
        for node, term in enumerate(tape.terms)
    )
    return replace(tape, terms=tuple(map(tuple, terms)))


def needed_blocks(
    tape: Tape, leaves: Sequence[Pattern], wanted: Mapping[int, Pattern]
) -> dict[int, Ints]:
    """The sectors for each step's node. A result that is not in `wanted` needs all its blocks."""
    patterns, matches = list(leaves), []
    for (left, right), labels in zip(tape.steps, tape.terms[tape.leaves :]):
        matches.append(match(patterns[left], patterns[right], labels))
        patterns.append(matches[-1].result)
    is_needed = [np.zeros(len(each.rows), bool) for each in patterns]
    for node in tape.results:
        is_needed[node][:] = is_among(patterns[node], wanted[node]) if node in wanted else True
    for step, found in reversed(list(enumerate(matches))):
        counts = is_needed[tape.leaves + step][found.made]
        for child, blocks in zip(tape.steps[step], (found.left, found.right)):
            is_needed[child][blocks[counts]] = True
    return {x: patterns[x].rows[is_needed[x]] for x in range(tape.leaves, len(patterns))}

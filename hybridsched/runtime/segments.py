"""Parts of a network's tree, each as the arguments of an ordinary contraction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hybridsched.model.dtypes import DType
from hybridsched.model.network import BROADCAST, Expression, Term
from hybridsched.model.routine import Cut, Piece, part_of, region_of
from hybridsched.model.subscripts import Subscripts
from hybridsched.planning.tapes import Segment
from hybridsched.planning.tree import Pairs, SlicedPath, Tree, path_from_pairs
from hybridsched.runtime.request import Options


def subscripts_of(
    expression: Expression, tree: Tree, sources: Sequence[int], output: Term
) -> Subscripts:
    """The operands keep their diagonals, and their broadcast axes get labels of their own."""
    inputs = [
        tuple(
            [(node, axis) if x == BROADCAST else x for axis, x in enumerate(expression.axes[node])]
        )
        if node < len(expression.axes)
        else tree.terms[node]
        for node in sources
    ]
    return Subscripts(tuple(inputs), output)


def path_of(tree: Tree, sources: Sequence[int], pairs: Pairs) -> SlicedPath:
    terms = list(enumerate([tree.terms[node] for node in sources]))
    places = {x: (i, term.index(x)) for i, term in terms for x in tree.slices if x in term}
    return SlicedPath.of(path_from_pairs(pairs), [*places.values()])


def arguments_of(
    part: Segment, expression: Expression, tree: Tree, options: Options, dtype: DType
) -> tuple[Subscripts, Options]:
    subscripts = subscripts_of(expression, tree, part.sources, tree.terms[part.node])
    return subscripts, replace(
        options, dtype=dtype, optimize=path_of(tree, part.sources, part.pairs)
    )


def part_for(array: Any, axes: Term, cuts: Sequence[Cut], piece: Piece) -> Any:
    """The view of an array that a piece sees."""
    return part_of(array, region_of(axes, cuts, piece))

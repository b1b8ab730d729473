"""Rebuilds a network from the pairwise steps in which cotengra and opt_einsum would run it."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from hybridsched.model.subscripts import Subscripts
from hybridsched.planning.tree import Pairs, pairs_from_groups


@functools.lru_cache(maxsize=1024)
def from_cotengra(steps: tuple[Any, ...], ranks: tuple[int, ...]) -> tuple[Subscripts, Pairs]:
    """Each step is its result, its operands, and `tensordot`'s axes or an equation."""
    joiner = _Joiner(ranks)
    nodes = {leaf: leaf for leaf in range(len(ranks))}
    for made, left, right, is_dot, how, order in steps:
        members = [nodes.pop(x) for x in (left, right) if x is not None] or [nodes.pop(made)]
        if is_dot:
            shared = dict(zip(how[1], how[0]))
            first, second = (range(len(joiner.terms[each])) for each in members)
            inputs: Any = first, [shared.get(axis, -1 - axis) for axis in second]
            output: Any = [x for term in inputs for x in term if x not in how[0]]
            output = [output[axis] for axis in order] if order else output
        else:
            inputs, output = _terms(how)
        nodes[made] = joiner.join(members, inputs, output)
    return joiner.network()


@functools.lru_cache(maxsize=1024)
def from_opt_einsum(steps: tuple[Any, ...], ranks: tuple[int, ...]) -> tuple[Subscripts, Pairs]:
    """Each step is the positions of its operands among those left, and an equation."""
    joiner, live = _Joiner(ranks), list(range(len(ranks)))
    for positions, equation in steps:
        live.append(joiner.join([live.pop(each) for each in positions], *_terms(equation)))
    return joiner.network()


def _terms(equation: str) -> tuple[list[str], str]:
    inputs, output = equation.split("->")
    return inputs.split(","), output


class _Joiner:
    """Every axis starts with a label of its own, and steps make labels equal."""

    def __init__(self, ranks: Sequence[int]) -> None:
        labels = iter(range(sum(ranks)))
        self.terms = [[next(labels) for _ in range(rank)] for rank in ranks]
        self._leaves, self._equal = len(ranks), list(range(sum(ranks)))
        self._groups: list[Sequence[int]] = []

    def join(
        self, nodes: Sequence[int], inputs: Sequence[Sequence[Hashable]], output: Sequence[Hashable]
    ) -> int:
        meant: dict[Hashable, int] = {}
        for node, names in zip(nodes, inputs, strict=True):
            for label, name in zip(self.terms[node], names, strict=True):
                self._equal[self._first(label)] = self._first(meant.setdefault(name, label))
        self.terms.append([meant[name] for name in output])
        self._groups.append(nodes)
        return len(self.terms) - 1

    def network(self) -> tuple[Subscripts, Pairs]:
        terms = (*self.terms[: self._leaves], self.terms[-1])
        *inputs, output = (tuple(map(self._first, term)) for term in terms)
        return Subscripts(tuple(inputs), output), pairs_from_groups(self._groups, self._leaves)

    def _first(self, label: int) -> int:
        while (equal := self._equal[label]) != label:
            self._equal[label], label = self._equal[equal], equal
        return label

"""Gradients as a list of ordinary contractions, for any kind of array."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybridsched.model.dtypes import DType
from hybridsched.model.network import BROADCAST, Expression, Term, volume
from hybridsched.model.subscripts import Subscripts
from hybridsched.planning.tapes import reverse, segments
from hybridsched.runtime.call import Call
from hybridsched.runtime.request import Options
from hybridsched.runtime.segments import arguments_of

Contract = Callable[[Subscripts, Sequence[Any], Options], Any]


class Spread(NamedTuple):
    """Gives a derivative its operand's axes, by a product with ones and identity matrices."""

    subscripts: Subscripts
    factors: tuple[tuple[int, int], ...]
    """Each one's label, and its number of axes."""

    def apply(self, contract: Contract, array: Any, call: Call, dtype: DType) -> Any:
        sizes = (*call.expression.network.sizes, 1)  # the last for a broadcast axis
        factors = [(np.ones if n == 1 else np.eye)(sizes[x], dtype=dtype) for x, n in self.factors]
        options = Options(dtype, "none", call.options.device, call.options.memory_limit)
        return contract(self.subscripts, [array, *factors], options)


def spread_for(expression: Expression, operand: int, term: Term) -> Spread | None:
    """None if a derivative with these labels has the axes already."""
    axes = expression.axes[operand]
    if axes == term:
        return None
    inputs: list[tuple[Any, ...]] = [term]
    output: list[Any] = []
    factors = []
    for axis, label in enumerate(axes):
        output.append((axis,) if label == BROADCAST or label in output else label)
        if output[-1] not in term:
            is_repeat = label not in (BROADCAST, output[-1])
            inputs.append((label, output[-1]) if is_repeat else (output[-1],))
            factors.append((label, len(inputs[-1])))
    return Spread(Subscripts(tuple(inputs), tuple(output)), tuple(factors))


class Steps:
    """What two gradients need is made once if it has at most `shared_bytes`, and else twice."""

    def __init__(
        self, call: Call, dtype: DType, wanted: Sequence[int], shared_bytes: float
    ) -> None:
        expression, sizes = call.expression, call.expression.network.sizes
        self._call, self._dtype = call, dtype
        self._tape = tape = reverse(call.tree, sizes, wanted)
        stored = {
            node
            for node, count in tape.readers.items()
            if count > 1 and volume(tape.terms[node], sizes) * dtype.itemsize <= shared_bytes
        }
        self._parts = [
            (part, *arguments_of(part, expression, tape, call.options, dtype))
            for part in segments(tape, tape.results, stored)
        ]
        self._spreads = [
            spread_for(expression, i, tape.terms[node]) for i, node in zip(wanted, tape.results)
        ]

    def run(self, contract: Contract, operands: Sequence[Any], weights: Any) -> list[Any]:
        """The derivatives of the result's weighted sum; nothing is conjugated."""
        nodes = dict(enumerate([*operands, weights]))
        for part, subscripts, options in self._parts:
            nodes[part.node] = contract(subscripts, [nodes[x] for x in part.sources], options)
        return [
            spread.apply(contract, nodes[node], self._call, self._dtype) if spread else nodes[node]
            for node, spread in zip(self._tape.results, self._spreads)
        ]

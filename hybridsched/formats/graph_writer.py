"""Describes lazy arrays as a graph document, in JSON or as the entries of an archive."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.formats.documents import GRAPH_FORMAT
from hybridsched.formats.encoded import encoded
from hybridsched.formats.graph_nodes import FORMAT_VERSION
from hybridsched.formats.streaming import values_of
from hybridsched.model.network import BROADCAST, Expression
from hybridsched.planning.formulas.formula import Applied, Generated, Mix, Product
from hybridsched.runtime.lazy.array import Lazy, Leaf, in_order
from hybridsched.storage import Stored


class GraphWriter:
    """With `labels`, the roots are the operands of one more contraction."""

    def __init__(
        self, roots: Sequence[Lazy], by_path: bool, labels: Mapping[str, Any] | None = None
    ) -> None:
        order = in_order(roots)
        position = {each._token: i for i, each in enumerate(order)}
        self._head = {"format": GRAPH_FORMAT, "format_version": FORMAT_VERSION, **(labels or {})}
        self._head["roots"] = [position[root._token] for root in roots]
        self._nodes: list[dict[str, Any]] = []
        self._tensors: dict[int, Any] = {}
        for number, each in enumerate(order):
            what, operands = each._what, [position[one._token] for one in each._inputs]
            if isinstance(what, Applied | Generated):
                raise InputError(
                    "graph files, and a service's HTTP address, take only contractions and sums, "
                    "not a Filler or linalg's factorisations, solves and vector products; "
                    "compute those first, or connect to the scheduler's address"
                )
            if not isinstance(what, Leaf):
                self._nodes.append(_operation(what, operands, each.dtype.name))
            elif by_path and isinstance(what.value, Stored):
                self._nodes.append({"kind": "tensor", "value": str(what.value.place)})
            else:
                self._nodes.append({"kind": "tensor"})
                self._tensors[number] = what.value
        self.tensor_bytes: int = sum(each.nbytes for each in self._tensors.values())

    def as_json(self) -> bytes:
        return self._text({i: {"value": encoded(values_of(x))} for i, x in self._tensors.items()})

    def as_entries(self) -> list[tuple[str, Any]]:
        keys = {number: f"t{i}" for i, number in enumerate(self._tensors)}
        text = self._text({number: {"entry": key} for number, key in keys.items()})
        return [("graph", np.array(text)), *zip(keys.values(), self._tensors.values())]

    def _text(self, tensors: Mapping[int, dict[str, Any]]) -> bytes:
        """A node a line."""
        lines = [json.dumps(node | tensors.get(i, {})) for i, node in enumerate(self._nodes)]
        return "".join(
            (json.dumps(self._head)[:-1], ', "nodes": [\n', ",\n".join(lines), "\n]}\n")
        ).encode()


def _operation(what: Product | Mix, operands: list[int], dtype: str) -> dict[str, Any]:
    if isinstance(what, Product):
        node = {"kind": "contraction", "operands": operands, "inputs": _inputs(what.expression)}
        node |= {"output": what.expression.network.output, "dtype": dtype}
        optimize = None if what.optimize == "auto" else what.optimize
        options = {"optimize": optimize, "device": what.only, "memory_limit": what.memory_limit}
        return node | {key: value for key, value in options.items() if value is not None}
    if what.conjugates:
        assert what.factors == (1,)
        return {"kind": "conjugate", "operands": operands}
    factors = [_factor(each) for each in what.factors]
    return {"kind": "sum", "operands": operands, "factors": factors, "dtype": dtype}


def _inputs(expression: Expression) -> list[list[int]]:
    """A broadcast axis has lost its label. It gets one that numbers the labels as they were."""
    sizes, seen = expression.network.sizes, 0
    terms: list[list[int]] = []
    for axes in expression.axes:
        terms.append([])
        for label in axes:
            if label == BROADCAST:
                earlier = range(min(seen, len(sizes) - 1), -1, -1)
                label = next(x for x in earlier if sizes[x] != 1 and x not in axes)
            terms[-1].append(label)
            seen = max(seen, label + 1)
    return terms


def _factor(number: Any) -> Any:
    if isinstance(number, np.generic):  # long double, which no Python number holds
        return encoded(np.array(number))
    if isinstance(number, int) or (isinstance(number, float) and math.isfinite(number)):
        return number
    return repr(number)

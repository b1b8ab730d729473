"""Rebuilds lazy arrays from the nodes of a graph document, checking each as it is made."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybridsched.errors import InputError
from hybridsched.formats.documents import GRAPH_FORMAT, Document, says_graph
from hybridsched.formats.encoded import decoded, parse_dtype
from hybridsched.formats.entries import known_entries, read_version
from hybridsched.formats.labels import LABEL_KEYS, read_subscripts
from hybridsched.formats.literals import parse_count, parse_number
from hybridsched.formats.references import ArrayFiles, Tensor
from hybridsched.model.dtypes import DType
from hybridsched.model.network import build_expression
from hybridsched.model.subscripts import Subscripts
from hybridsched.planning.formulas.formula import Mix
from hybridsched.runtime.lazy.array import Lazy, Leaf, _mix, _plain, lazy
from hybridsched.runtime.lazy.products import contracted
from hybridsched.runtime.request import parse_options
from hybridsched.storage.files import reading

FORMAT_VERSION = 1
GRAPH_KEYS = "|".join(("format", "format_version", "nodes", "roots", *LABEL_KEYS))

_NODE_KEYS = {
    "tensor": {"value", "entry"},
    "contraction": {"operands", *LABEL_KEYS, "dtype", "optimize", "device", "memory_limit"},
    "sum": {"operands", "factors", "dtype"},
    "conjugate": {"operands"},
}
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


class Graph(NamedTuple):
    roots: tuple[Lazy, ...]
    subscripts: Subscripts | None
    """Of a last contraction, whose operands are the roots and whose options are left open."""


def read_graph(
    document: Document, files: ArrayFiles, member: Callable[[str], Tensor] | None = None
) -> Graph:
    """`member` reads an entry of the archive that the document is in."""
    entries = known_entries(document.items(), GRAPH_KEYS)
    if not says_graph(written := entries.get("format")):
        raise InputError(f"a graph's 'format' says {GRAPH_FORMAT!r}, not {reprlib.repr(written)}")
    if entries.get("format_version") is None:
        raise InputError("format_version is missing")
    read_version(entries["format_version"], FORMAT_VERSION, "graphs")
    files.allowance.count(len(nodes := _listed(entries, "nodes")), "nodes")
    builder = _Builder(files, member)
    for number, node in enumerate(nodes):
        with reading(f"node {number}"):
            builder.add(node)
    roots = builder.chosen(entries, "roots")
    if all(entries.get(key) is None for key in LABEL_KEYS):
        return Graph(roots, None)
    subscripts = read_subscripts(entries, files.allowance)
    build_expression(subscripts, [root.shape for root in roots])
    return Graph(roots, subscripts)


def spelled_node(node: Any) -> dict[str, Any]:
    if not isinstance(node, dict):
        raise InputError(f"must be a mapping with the key 'kind', not {reprlib.repr(node)}")
    return known_entries(node.items(), "(?s).*")


class _Builder:
    def __init__(self, files: ArrayFiles, member: Callable[[str], Tensor] | None) -> None:
        self._files, self._member = files, member
        self._made: list[Lazy] = []
        self._members: dict[str, Tensor] = {}

    def add(self, written: Any) -> None:
        node = spelled_node(written)
        kind = str(node.pop("kind", None)).strip().lower()
        if kind not in _NODE_KEYS:
            raise InputError(f"'kind' must be one of {', '.join(_NODE_KEYS)}, not {kind!r:.80}")
        # Ignoring a mistyped key would change the result.
        for key in sorted(node.keys() - _NODE_KEYS[kind]):
            raise InputError(f"a {kind} has {', '.join(sorted(_NODE_KEYS[kind]))}, not {key!r:.80}")
        self._made.append(getattr(self, f"_{kind}")(node))

    def chosen(self, entries: Mapping[str, Any], key: str) -> tuple[Lazy, ...]:
        self._files.allowance.count(len(listed := _listed(entries, key)), key)
        numbers = [parse_count(each, f"each of {key!r}") for each in listed]
        if max(numbers) >= len(self._made):
            raise InputError(
                f"{key!r} has node {max(numbers):,}, but only {len(self._made):,} come before it; "
                "nodes are numbered from 0"
            )
        return tuple([self._made[number] for number in numbers])

    def _tensor(self, node: Mapping[str, Any]) -> Lazy:
        if len(node) != 1:
            raise InputError("a tensor has either 'value' or 'entry'")
        if "value" in node:
            return lazy(self._files.tensor(node["value"]))
        if self._member is None:
            raise InputError("only a graph in an .npz has entries; give a 'value'")
        if (key := str(node["entry"])[:80]) not in self._members:
            self._members[key] = self._member(key)
        return lazy(self._members[key])

    def _contraction(self, node: Mapping[str, Any]) -> Lazy:
        operands, allowance = self.chosen(node, "operands"), self._files.allowance
        options = parse_options(
            _dtype(node),
            node.get("optimize"),
            node.get("device") or "auto",
            node.get("memory_limit"),
        )
        made = contracted(read_subscripts(node, allowance), operands, options)
        if isinstance(made._what, Leaf):  # broadcast zeros, which pickling writes out in full
            allowance.spend(made.nbytes, "its zeros")
        return made

    def _sum(self, node: Mapping[str, Any]) -> Lazy:
        operands = self.chosen(node, "operands")
        written = _listed(node, "factors") if "factors" in node else [1] * len(operands)
        if len(written) != len(operands):
            raise InputError(f"has {len(operands)} operands but {len(written)} factors")
        for other in (each for each in operands if each.shape != operands[0].shape):
            raise InputError(f"shapes {operands[0].shape} and {other.shape} cannot be added")
        factors = tuple([self._factor(each) for each in written])
        return _mix(Mix(factors), _sum_dtype(operands, factors, _dtype(node)), *operands)

    def _conjugate(self, node: Mapping[str, Any]) -> Lazy:
        if len(operands := self.chosen(node, "operands")) != 1:
            raise InputError(f"a conjugate has one operand, not {len(operands)}")
        return operands[0].conj()

    def _factor(self, written: Any) -> Any:
        if isinstance(written, dict) and written.get("shape") == []:
            return _plain(decoded(written, self._files.allowance)[()])
        if (number := parse_number(written)) is None:
            raise InputError(f"the factor {reprlib.repr(written)} is not a number")
        return number


def _listed(entries: Mapping[str, Any], key: str) -> list[Any]:
    if not isinstance(listed := entries.get(key), list) or not listed:
        raise InputError(f"{key!r} must be a list that is not empty, not {reprlib.repr(listed)}")
    return listed


def _dtype(node: Mapping[str, Any]) -> DType | None:
    return None if node.get("dtype") is None else parse_dtype(node["dtype"]).newbyteorder("=")


def _sum_dtype(operands: Sequence[Lazy], factors: Sequence[Any], wanted: DType | None) -> DType:
    """A NumPy scalar may have widened a sum, and a Python number leaves it as narrow as it was."""
    scaling = [factor for factor in factors if type(factor) is not int or factor != 1]
    if wanted is None:
        return np.result_type(*{each.dtype for each in operands}, *scaling)
    for each in operands:
        is_number = not each.shape and _RANKS[each.dtype.kind] <= _RANKS[wanted.kind]
        if not (is_number or np.can_cast(each.dtype, wanted)):
            raise InputError(f"an operand is {each.dtype}, which dtype={wanted} cannot hold")
    for factor in scaling:
        if _RANKS[np.result_type(wanted, factor).kind] > _RANKS[wanted.kind]:
            raise InputError(f"dtype={wanted} cannot hold the factor {factor!r:.80}")
    return wanted

"""Writes each array that a formula must make as a sum of contractions.

Factors and conjugations move into the contraction that reads them, and a contraction or a sum
with one reader into the sum that reads it. So only shared arrays and results are ever stored.
"""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any, NamedTuple

from hybridsched.cost.profile import Kind
from hybridsched.model.dtypes import DType, compute_dtype
from hybridsched.model.network import Term, volume
from hybridsched.planning.chain import copying
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.formulas.formula import Entry, Formula, Mix, Product
from hybridsched.planning.tree import Tree

Plain = Callable[[int], Contraction]
"""The contraction of the product at a position."""


class Summand(NamedTuple):
    work: Contraction
    operands: tuple[int, ...]
    """Positions in the formula."""
    axes: tuple[Term | None, ...]
    factor: Any
    """The work's last operand, or None."""


class Sum(NamedTuple):
    position: int
    summands: list[Summand]
    only: Kind | None


class _View(NamedTuple):
    factor: Any
    conjugates: bool
    base: int


def sums_of(formula: Formula, plain: Plain, apart: Container[int]) -> list[Sum]:
    """In an order that can run. The products in `apart` stay out of other sums."""
    return _Expansion(formula, plain, apart).run()


class _Expansion:
    def __init__(self, formula: Formula, plain: Plain, apart: Container[int]) -> None:
        self._entries, self._roots = formula.entries, set(formula.roots)
        self._plain, self._apart = plain, apart
        self._views: dict[int, _View] = {}
        self._readers = Counter[int]()
        self._variants: dict[object, Contraction] = {}
        self._axes: dict[Product, tuple[Term | None, ...]] = {}
        self._stored = set(self._roots)
        for position, (what, _, dtype, inputs) in enumerate(self._entries):
            # An integer's factor stays put, since its product wraps in its own dtype.
            if isinstance(what, Mix) and len(inputs) == 1 and dtype.kind in "fc":
                self._views[position] = self._through(inputs[0], what.factors[0], what.conjugates)
            if position not in self._views or position in self._roots:
                self._readers.update([self._base(each) for each in inputs])

    def run(self) -> list[Sum]:
        sums = []
        for position in reversed(range(len(self._entries))):
            if position in self._stored and (
                self._entries[position].inputs or position in self._roots
            ):
                sums.append(self._sum(position))
        return sums[::-1]

    def _base(self, position: int) -> int:
        return self._views[position].base if position in self._views else position

    def _through(self, position: int, factor: Any, conjugates: bool) -> _View:
        if (view := self._views.get(position)) is None:
            return _View(factor, conjugates, position)
        inner = view.factor.conjugate() if conjugates else view.factor
        return _View(factor * inner, conjugates != view.conjugates, view.base)

    def _sum(self, position: int) -> Sum:
        dtype, summands, only = self._entries[position].dtype, list[Summand](), None
        pending = [_View(1, False, position)]
        while pending:
            factor, conjugates, at = pending.pop()
            what, _, _, inputs = entry = self._entries[at]
            if not inputs or not (at == position or self._merges(at, dtype, only)):
                work = copying(entry.shape, compute_dtype(dtype), False)
                self._stored.add(at)
                summands.append(self._summand(work, [(at, conjugates)], (None,), factor))
            elif isinstance(what, Mix):
                for each, own in zip(inputs[::-1], what.factors[::-1]):
                    own = own.conjugate() if conjugates else own
                    pending.append(self._through(each, factor * own, conjugates != what.conjugates))
            else:
                assert isinstance(what, Product)
                only = what.only or only
                summands.append(self._product(at, entry, factor, conjugates))
        return Sum(position, summands, only)

    def _merges(self, position: int, dtype: DType, only: Kind | None) -> bool:
        what, _, own_dtype, _ = self._entries[position]
        is_free = self._readers[position] == 1 and position not in self._roots
        clashes = isinstance(what, Product) and only and what.only not in (None, only)
        return is_free and own_dtype == dtype and not clashes and position not in self._apart

    def _product(self, position: int, entry: Entry, factor: Any, conjugates: bool) -> Summand:
        what, operands = entry.what, []
        assert isinstance(what, Product)
        for each in entry.inputs:
            if each in self._views:
                factor, is_conjugate, base = self._through(each, factor, conjugates)
                operands.append((base, is_conjugate))
            else:
                operands.append((each, conjugates))
        self._stored.update([each for each, _ in operands])
        if what not in self._axes:
            folded, axes = what.expression.folded, what.expression.axes
            self._axes[what] = tuple(x if i in folded else None for i, x in enumerate(axes))
        return self._summand(self._plain(position), operands, self._axes[what], factor)

    def _summand(
        self,
        work: Contraction,
        operands: list[tuple[int, bool]],
        axes: tuple[Term | None, ...],
        factor: Any,
    ) -> Summand:
        entries = self._entries
        conjugated = frozenset(
            [i for i, (at, flag) in enumerate(operands) if flag and entries[at].dtype.kind == "c"]
        )
        is_scaled = bool(factor != 1)
        if (variant := self._variants.get((work, conjugated, is_scaled))) is None:
            tree = _with_factor(work.tree, work.sizes) if is_scaled else work.tree
            variant = Contraction(tree, work.sizes, work.dtype, False, conjugated)
            variant = work if variant == work else variant
            self._variants[work, conjugated, is_scaled] = variant
        return Summand(
            variant, tuple([at for at, _ in operands]), axes, factor if is_scaled else None
        )


def _with_factor(tree: Tree, sizes: tuple[int, ...]) -> Tree:
    """With one more operand, a number, that multiplies the smallest tensor of the tree."""
    leaves, nodes = tree.leaves, range(len(tree.terms))
    if not tree.steps:
        return replace(tree, terms=(tree.terms[0], (), tree.output), steps=((0, 1),))
    scaled = min(nodes, key=lambda node: volume(tree.terms[node], sizes))
    terms, steps = [*tree.terms[:leaves], ()], list[tuple[int, int]]()
    number = dict(zip(range(leaves), range(leaves)))

    def add(pair: tuple[int, int], node: int) -> None:
        number[node] = len(terms)
        terms.append(tree.terms[node])
        steps.append(pair)

    for node in nodes:
        if node >= leaves:
            left, right = tree.steps[node - leaves]
            add((number[left], number[right]), node)
        if node == scaled:
            add((number[node], leaves), node)
    return replace(tree, terms=tuple(terms), steps=tuple(steps))

"""Writes each array that a formula must make as a sum of contractions.

Factors and conjugations move into the contraction that reads them, and a contraction or a sum
with one reader into the sum that reads it. So only shared arrays and results are ever stored.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hybridsched.cost.profile import Kind
from hybridsched.model.dtypes import DType, compute_dtype
from hybridsched.model.network import Term, volume
from hybridsched.planning.chain import copying
from hybridsched.planning.contraction import Contraction
from hybridsched.planning.formulas.formula import Applied, Entry, Formula, Generated, Mix, Product
from hybridsched.planning.tree import Tree

_FREE_BITS = 10  # by which moving factors may shift the values in between

Plain = Callable[[int], Contraction]
"""The contraction of the product at a position."""


class Summand(NamedTuple):
    work: Contraction
    operands: tuple[int, ...]
    """Positions in the formula."""
    axes: tuple[Term | None, ...]
    factors: tuple[Any, ...]
    """The work's last operands."""


class Sum(NamedTuple):
    position: int
    summands: list[Summand]
    """Empty for a procedure's result."""
    only: Kind | None
    inputs: tuple[int, ...] = ()
    """The positions that a procedure reads."""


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
            what, _, _, inputs = self._entries[position]
            if position not in self._stored or isinstance(what, Generated):
                continue
            if isinstance(what, Applied):
                self._stored.update(inputs)
                sums.append(Sum(position, [], what.only, inputs))
            elif inputs or position in self._roots:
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
                summands.append(self._summand(work, [_View(1, conjugates, at)], (None,), factor))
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
        if isinstance(what, Applied):
            return False
        is_free = self._readers[position] == 1 and position not in self._roots
        clashes = isinstance(what, Product) and only and what.only not in (None, only)
        return is_free and own_dtype == dtype and not clashes and position not in self._apart

    def _product(self, position: int, entry: Entry, factor: Any, conjugates: bool) -> Summand:
        what = entry.what
        assert isinstance(what, Product)
        views = [self._through(each, 1, conjugates) for each in entry.inputs]
        self._stored.update([view.base for view in views])
        if what not in self._axes:
            folded, axes = what.expression.folded, what.expression.axes
            self._axes[what] = tuple(x if i in folded else None for i, x in enumerate(axes))
        return self._summand(self._plain(position), views, self._axes[what], factor)

    def _summand(
        self, work: Contraction, views: list[_View], axes: tuple[Term | None, ...], factor: Any
    ) -> Summand:
        """Factors near 1 become one. The others stay where they were, to keep values in range."""
        entries, tree = self._entries, work.tree
        conjugated = frozenset(
            [i for i, x in enumerate(views) if x.conjugates and entries[x.base].dtype.kind == "c"]
        )
        factors: dict[int | None, Any] = {i: x.factor for i, x in enumerate(views) if x.factor != 1}
        if factor != 1:
            root = len(tree.terms) - 1
            factors[root] = factors.get(root, 1) * factor
        if factors and (work.dtype.kind not in "fc" or _are_near_one(factors.values())):
            factors = {None: math.prod(factors.values())}
        key = work, conjugated, *factors
        if (variant := self._variants.get(key)) is None:
            if factors:
                smallest = min(
                    range(len(tree.terms)), key=lambda x: volume(tree.terms[x], work.sizes)
                )
                tree = _with_factors(tree, [smallest if x is None else x for x in factors])
            variant = Contraction(tree, work.sizes, work.dtype, False, conjugated)
            variant = self._variants[key] = work if variant == work else variant
        return Summand(variant, tuple([x.base for x in views]), axes, tuple(factors.values()))


def _are_near_one(factors: Iterable[Any]) -> bool:
    sizes = [abs(factor) for factor in factors]
    return all(sizes) and sum(abs(math.log2(min(size, 1e300))) for size in sizes) <= _FREE_BITS


def _with_factors(tree: Tree, scaled: Sequence[int]) -> Tree:
    """With one more operand, a number, for each of these nodes."""
    if not tree.steps:
        return replace(tree, terms=(tree.terms[0], (), tree.output), steps=((0, 1),))
    leaves = tree.leaves
    terms, steps = [*tree.terms[:leaves], *[()] * len(scaled)], list[tuple[int, int]]()
    number, factor_of = (
        dict(zip(range(leaves), range(leaves))),
        dict(zip(scaled, itertools.count(leaves))),
    )

    def add(pair: tuple[int, int], node: int) -> None:
        number[node] = len(terms)
        terms.append(tree.terms[node])
        steps.append(pair)

    for node in range(len(tree.terms)):
        if node >= leaves:
            left, right = tree.steps[node - leaves]
            add((number[left], number[right]), node)
        if node in factor_of:
            add((number[node], factor_of[node]), node)
    return replace(tree, terms=tuple(terms), steps=tuple(steps))

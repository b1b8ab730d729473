"""A member's rows of a spread matrix, and their products, which hide the exchange of borders."""

import abc
from collections.abc import Callable
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.linalg.vectors.shares import Cut, DenseShare, SparseShare
from hybridsched.linalg.vectors.sides import Cores, Side, side_of
from hybridsched.model.dtypes import DType, working_dtype
from hybridsched.model.panels import LOWER, PLAIN, Panel
from hybridsched.model.sparse import Sparse
from hybridsched.runtime.arrays import is_cupy
from hybridsched.runtime.groups.member import Member

_KEY = "hybridsched.part"


class Part(abc.ABC):
    """What a function that runs inside a spread operator gets.

    `rows` and `columns` are the slices of y and x that are this `member`'s.
    """

    def __init__(self, member: Member, cut: Cut, dtype: DType) -> None:
        self.member, self.dtype, self._xp = member, dtype, member.xp
        self._owned = [slice(*each) for each in pairwise(cut.columns)]
        self.rows, self.columns = slice(*cut.rows[member.rank :][:2]), self._owned[member.rank]
        self._length = cut.columns[-1]
        self._side: Side = Cores(member.threads)
        if member.device == "gpu":
            self._side = side_of(f"gpu{self._xp.cuda.runtime.getDevice()}")

    def matvec(self, x: Any) -> Any:
        """This member's entries of the product, from its entries of x. All members must call it."""
        x, length = self._xp.asarray(x), self.columns.stop - self.columns.start
        if x.shape != (length,):
            raise InputError(
                f"member {self.member.rank} has {length:,} entries of x, but got shape {x.shape}"
            )
        dtype = self.dtype if x.dtype == self.dtype else working_dtype(a=self.dtype, x=x.dtype)
        return self._multiply(self._xp.ascontiguousarray(x, dtype))

    def dot(self, u: Any, v: Any) -> Any:
        """The inner product of two whole vectors, with `u` conjugated. All members must call it."""
        return self.member.sum(self._xp.vdot(u, v))

    @abc.abstractmethod
    def _multiply(self, x: Any) -> Any: ...

    def _kept(self, array: Any) -> Any:
        return array if self.member.device == "cpu" else self._side.copy_of(array, array.dtype)


class _DensePart(Part):
    def __init__(self, member: Member, share: DenseShare, cut: Cut) -> None:
        super().__init__(member, cut, share.rows.dtype)
        self._form, rows, own = share.form, self._kept(share.rows)[None], self.columns
        top = 0 if share.form == PLAIN else own.start
        spans = own, slice(0, own.start), slice(own.stop, rows.shape[2])
        self._panels = [(rows[:, :, at], Panel(share.form, top, at.start)) for at in spans]

    def _multiply(self, x: Any) -> Any:
        member, xp, own, owned = self.member, self._xp, self.columns, self._owned
        is_plain, rank = self._form == PLAIN, member.rank
        before, after = range(rank), range(rank + 1, member.size)
        sources, readers = ([*before, *after],) * 2 if is_plain else (before, after)
        whole = xp.empty((1, self._length if is_plain else own.stop), x.dtype)
        y = xp.empty((1, self.rows.stop - self.rows.start if is_plain else own.stop), x.dtype)
        whole[0, own] = x
        coming = {peer: whole[0, owned[peer]] for peer in sources}
        with member.exchange(dict.fromkeys(readers, x), coming):
            if self._panels[0][0].size:
                self._side.dense(*self._panels[0], whole, y, False)
            else:
                y[...] = 0
        for rows, panel in self._panels[1:]:
            if rows.size:
                self._side.dense(rows, panel, whole, y, True)
        if self._form != LOWER:
            return y[0]
        # The rows of later members stand for columns too, which have terms for our entries.
        terms = {peer: xp.empty_like(x) for peer in after}
        member.exchange({peer: y[0, owned[peer]] for peer in before}, terms).wait()
        mine = y[0, own]
        for term in terms.values():
            mine += term
        return mine


class _SparsePart(Part):
    def __init__(self, member: Member, share: SparseShare, cut: Cut) -> None:
        super().__init__(member, cut, share.interior.pattern.dtype)
        self._interior, self._border = (
            Sparse(pattern, *map(self._kept, arrays)) for pattern, *arrays in share[:2]
        )
        self._coming = share.coming
        self._going = {peer: self._index(places) for peer, places in share.going.items()}

    def _index(self, places: Any) -> Any:
        is_run = places[-1] - places[0] + 1 == len(places)
        return slice(int(places[0]), int(places[-1]) + 1) if is_run else self._kept(places)

    def _multiply(self, x: Any) -> Any:
        rows, columns = self._border.pattern.shape
        ghosts, y = self._xp.empty((1, columns), x.dtype), self._xp.empty((1, rows), x.dtype)
        going = {peer: x[at] for peer, at in self._going.items()}
        with self.member.exchange(going, {p: ghosts[0, at] for p, at in self._coming.items()}):
            if rows:
                self._side.sparse(self._interior, x[None], y, False)
        if columns:
            self._side.sparse(self._border, ghosts, y, True)
        return y[0]


def settle(member: Member, share: DenseShare | SparseShare, cut: Cut) -> None:
    if isinstance(share, DenseShare):
        member.state[_KEY] = _DensePart(member, share, cut)
    else:
        member.state[_KEY] = _SparsePart(member, share, cut)


def multiply(member: Member, vectors: Any) -> tuple[Any, float]:
    """For the rows of a host array. Also gives the time."""
    start_s, part = perf_counter(), member.state[_KEY]
    products = [_on_host(part.matvec(x)) for x in member.xp.asarray(vectors)]
    return products[0][None] if len(products) == 1 else np.stack(products), perf_counter() - start_s


def visit(
    member: Member, arrays: list[Any], function: Callable[..., Any], keywords: dict[str, Any]
) -> Any:
    result = function(member.state[_KEY], *map(member.xp.array, arrays), **keywords)
    return leafwise(_on_host, result)


def leafwise(function: Callable[..., Any], *trees: Any) -> Any:
    """Maps through tuples, lists and dictionaries, as far as all have one form."""
    first, kind = trees[0], type(trees[0])
    if all(type(each) is kind for each in trees):
        if kind is dict and all(each.keys() == first.keys() for each in trees):
            return {key: leafwise(function, *[each[key] for each in trees]) for key in first}
        is_named = issubclass(kind, tuple) and hasattr(kind, "_make")
        if (is_named or kind in (tuple, list)) and len(set(map(len, trees))) == 1:
            return getattr(kind, "_make", kind)([leafwise(function, *x) for x in zip(*trees)])
    return function(*trees)


def _on_host(value: Any) -> Any:
    return value.get() if is_cupy(value) else value

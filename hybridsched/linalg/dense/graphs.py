"""Writes a factorisation or a solve as tasks on tiles, in an order that looks ahead."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from hybridsched.cost.procedure import Result
from hybridsched.linalg.dense.chores import Pivots, Status, Swaps, Zeros
from hybridsched.linalg.dense.panels import Panel
from hybridsched.linalg.dense.sides import strongest
from hybridsched.linalg.dense.tiles import Diagonal, Substitution
from hybridsched.linalg.questions import Question
from hybridsched.model.bounds import Bounds, extents
from hybridsched.model.dtypes import DType
from hybridsched.planning.formulas.site import Read, Site

Span = tuple[int, int]
Source = Callable[[Bounds], Read]

_INTEGER = np.dtype(np.int32)


class TileGraph:
    """`columns` are those of `b`, or None for a vector, and its tiles have up to `strip`."""

    def __init__(
        self,
        site: Site,
        question: Question,
        n: int,
        columns: int | None,
        dtype: DType,
        side: int,
        strip: int,
    ) -> None:
        self._site, self._question, self._n, self._dtype = site, question, n, dtype
        self._side, self._spans = side, _spans(n, side)
        self._b_shape = (n,) if columns is None else (n, columns)
        self._strips: list[Bounds] = [()]
        if columns:
            self._strips = [(x,) for x in _spans(columns, -(-columns // -(-columns // strip)))]

    def build(self, inputs: Sequence[int], width: int) -> list[int]:
        """`width` is that of LU's panels."""
        site, (kind, lower, trans, unit, return_info) = self._site, self._question
        matrix: Source = functools.partial(site.read, inputs[0])
        b: Source = functools.partial(site.read, inputs[-1])
        checks = not (return_info or unit) and kind in ("cho_solve", "lu_solve", "solve_triangular")
        if self._question.is_positive:
            matrix = _source((results := [self._cholesky(matrix)])[0])
        elif kind in ("lu_factor", "solve"):
            matrix = _source((results := self._lu(matrix, width))[0])
        if kind == "solve_triangular":
            results = [self._sweep(matrix, b, lower, trans, unit, checks)]
        elif kind in ("cho_solve", "solve_positive"):
            half = self._sweep(matrix, b, lower, 0 if lower else 2, False, checks)
            results = [self._sweep(matrix, _source(half), lower, 2 if lower else 0, False, False)]
        elif kind in ("solve", "lu_solve"):
            pivots = Read(results[1]) if kind == "solve" else site.read(inputs[1])
            results = [self._lu_solve(matrix, pivots, b, checks)]
        if return_info:
            diagonal = [] if unit else [(span, span) for span in self._spans]
            status = Status(Result((), _INTEGER), tuple(map(self._nbytes, diagonal)))
            results.append(site.add(status, [*map(matrix, diagonal)], on_host=True))
        return results

    def _cholesky(self, a: Source) -> int:
        """The next diagonal tile comes as soon as its row has, so the next column need not wait."""
        site, spans, dtype, lower = self._site, self._spans, self._dtype, self._question.lower
        factor = site.new((self._n, self._n), dtype, self._side)

        def at(row: Span, column: Span) -> Bounds:
            return (row, column) if lower else (column, row)

        def diagonal(j: int) -> None:
            own, raises = spans[j], not self._question.return_info
            work = Diagonal(
                own[1] - own[0], extents(tuple(spans[:j])), dtype, lower, own[0], raises
            )
            reads = [a((own, own)), *[Read(factor, at(own, each)) for each in spans[:j]]]
            site.add(work, reads, factor, (own, own))

        diagonal(0)
        for j, column in enumerate(spans[:-1]):
            for i in range(j + 1, len(spans)):
                bounds, depths = at(spans[i], column), extents(tuple(spans[:j]))
                flags = ((0, 2) if lower else (2, 0)), lower, 2, False, not lower
                rows, columns = extents(bounds)
                work = Substitution("cholesky tile", rows, columns, depths, dtype, *flags)
                reads = [a(bounds), Read(factor, (column, column))]
                for earlier in spans[:j]:
                    reads += [Read(factor, at(own, earlier)) for own in bounds]
                site.add(work, reads, factor, bounds)
                if i == j + 1:
                    diagonal(i)
            zeros = at(column, (column[1], self._n))
            site.add(Zeros(Result(extents(zeros), dtype)), (), factor, zeros, on_host=True)
        return factor

    def _lu(self, a: Source, side: int) -> list[int]:
        """A panel takes the older ones' updates ahead, while the last few are being factored."""
        site, spans, n, dtype = self._site, _spans(self._n, side), self._n, self._dtype
        depth, panels = len(strongest(site.devices)), list[int]()
        for j, (start, stop) in enumerate(spans):
            columns = a(((0, n), (start, stop)))
            stops = [*range(max(j - depth, 1), j), j]
            for first, last in zip([0, *stops], stops):
                steps, own = range(first * side, last * side, side), start if last == j else None
                work = Panel(
                    n, stop - start, side, steps, dtype, own, not self._question.return_info
                )
                earlier = [Read(panels[at // side], ((at, n + 1), (0, side))) for at in steps]
                columns = Read(site.add(work, [columns, *earlier]))
            panels.append(columns.array)
        widths = extents(tuple(spans))
        rows = [Read(panel, ((n, n + 1), (0, width))) for panel, width in zip(panels, widths)]
        sizes = tuple([width * dtype.itemsize for width in widths])
        pivots = site.add(Pivots(Result((n,), _INTEGER), sizes), rows, on_host=True)
        lu = site.new((n, n), dtype)
        for panel, span, width in zip(panels, spans, widths):
            self._swap(Read(panel, ((0, n), (0, width))), Read(pivots), lu, ((0, n), span), span[1])
        return [lu, pivots]

    def _lu_solve(self, lu: Source, pivots: Read, b: Source, checks: bool) -> int:
        def swapped(source: Source, undoes: bool) -> int:
            target = self._site.new(self._b_shape, self._dtype, self._side)
            for strip in self._strips:
                bounds = ((0, self._n), *strip)
                self._swap(source(bounds), pivots, target, bounds, 0, undoes)
            return target

        if trans := self._question.trans:
            half = self._sweep(lu, b, False, trans, False, checks)
            return swapped(_source(self._sweep(lu, _source(half), True, trans, True, False)), True)
        half = self._sweep(lu, _source(swapped(b, False)), True, 0, True, checks)
        return self._sweep(lu, _source(half), False, 0, False, False)

    def _swap(
        self, rows: Read, pivots: Read, to: int, bounds: Bounds, start: int, undoes: bool = False
    ) -> None:
        sizes = self._nbytes(bounds), self._n * _INTEGER.itemsize
        work = Swaps(Result(extents(bounds), self._dtype), sizes, start, undoes)
        self._site.add(work, [rows, pivots], to, bounds, on_host=True)

    def _sweep(
        self, t: Source, b: Source, lower: bool, trans: int, unit: bool, checks: bool
    ) -> int:
        """One triangular solve. The tiles of a row come together, as they read the same of `t`."""
        site, dtype = self._site, self._dtype
        x = site.new(self._b_shape, dtype, self._side)
        order = self._spans if lower != bool(trans) else self._spans[::-1]
        for i, own in enumerate(order):
            flags = (trans, 0), lower, trans, unit, True, own[0] if checks else None
            for strip in self._strips:
                rows, columns = (*extents((own, *strip)), None)[:2]
                depths = extents(tuple(order[:i]))
                work = Substitution("solve tile", rows, columns, depths, dtype, *flags)  # type: ignore[arg-type]
                reads = [b((own, *strip)), t((own, own))]
                for done in order[:i]:
                    reads += t((done, own) if trans else (own, done)), Read(x, (done, *strip))
                site.add(work, reads, x, (own, *strip))
        return x

    def _nbytes(self, bounds: Bounds) -> int:
        return math.prod(extents(bounds)) * self._dtype.itemsize


def _spans(extent: int, side: int) -> list[Span]:
    return [(start, min(start + side, extent)) for start in range(0, extent, side)]


def _source(array: int) -> Source:
    return functools.partial(Read, array)

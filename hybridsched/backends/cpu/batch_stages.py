"""Renders the stages of one entry of a batch: register tiles, and copies into other layouts."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hybridsched.backends.cpu.llvm_text import Function, Lanes, Value, Variable
from hybridsched.model.entries import Entry, Vectors
from hybridsched.model.entry_stages import LINE_BYTES, SCRATCH, Copy, Product, View, vector_lanes
from hybridsched.model.problems import Axes

# Compiling takes about 0.1 ms for each instruction, and longer loops gain nothing by unrolling.
_UNROLLED_PRODUCTS, _UNROLLED_MOVES = 64, 16
_AHEAD_BYTES = 256


class _Place(NamedTuple):
    """A view at some index of the loops that are open."""

    view: View
    address: Value


class _Piece(NamedTuple):
    """One vector of a row."""

    start: int
    elements: int
    lanes: Lanes

    def mask(self, place: _Place) -> str | None:
        return None if place.view.array == SCRATCH else self.lanes.mask(self.elements)


class StageWriter:
    """`tick` is called in the innermost loops, for the traffic that arithmetic should hide."""

    def __init__(
        self, code: Function, entry: Entry, vectors: Vectors, adds: bool, tick: Callable[[], None]
    ) -> None:
        self._code, self._entry, self._adds, self._tick = code, entry, adds, tick
        self._itemsize = entry.dtype.itemsize
        self._parts = 2 if entry.dtype.kind == "c" else 1
        self._lanes = vectors.nbytes // self._itemsize

    def write(self, stage: Copy | Product, addresses: Mapping[int, Value]) -> None:
        views = (stage.source, stage.target) if isinstance(stage, Copy) else stage[:3]
        places = [_Place(x, self._code.add(addresses[x.array], x.offset_bytes)) for x in views]
        if isinstance(stage, Copy):
            self._copy(stage, places)
        else:
            self._product(stage, places)

    def _product(self, product: Product, places: Sequence[_Place]) -> None:
        rows, height, columns, width = product.tile
        count, extra = divmod(self._extent(rows), tiles := -(-self._extent(rows) // height))
        with self._nest(product.outer, places) as inner:
            for panel, length in self._parts_of(columns, inner, width * self._lanes):
                pieces = self._pieces(length, self._lanes)
                # Rows are shared evenly, since a low tile would wait for its own sums.
                for start, times, size in (
                    (0, extra, count + 1),
                    (extra * (count + 1), tiles - extra, count),
                ):
                    if times:
                        with self._along(rows, panel, start, times, size) as corner:
                            self._tile(product, corner, size, pieces)

    def _tile(
        self, product: Product, places: Sequence[_Place], height: int, pieces: Sequence[_Piece]
    ) -> None:
        tile, summed = product.tile, product.summed
        sums = {(row, piece): piece.lanes.zeros() for row in range(height) for piece in pieces}
        last = summed[-1] if summed else None
        terms = self._extent(last)
        unrolls = terms * len(sums) * self._parts <= _UNROLLED_PRODUCTS
        with self._nest(summed[:-1] if unrolls else summed, places[:2]) as factors:
            if not product.is_shared:
                self._tick()
            for term in range(terms if unrolls else 1):
                self._term(product, factors, {last: term}, sums)
        for (row, piece), parts in sums.items():
            offset = self._offset(places[2], {tile.rows: row, tile.columns: piece.start})
            value = piece.lanes.join([self._code.get(x) for x in parts])
            self._store(value, places[2], offset, piece)

    def _term(
        self,
        product: Product,
        factors: Sequence[_Place],
        index: Mapping[int | None, int],
        sums: Mapping[tuple[int, _Piece], list[Variable]],
    ) -> None:
        rows, _, columns, _ = product.tile
        whole, other = factors if self._stride(factors[0], columns) else factors[::-1]
        # Where rows overlap, a masked vector can start where a full one does.
        wholes: dict[tuple[int, int, int], str] = {}
        others: dict[tuple[int, int, int], list[str]] = {}
        for (row, piece), parts in sums.items():
            lanes, at = piece.lanes, {**index, rows: row, columns: piece.start}
            first, second = (
                (self._offset(x, at), lanes.length, piece.elements * bool(self._stride(x, columns)))
                for x in (whole, other)
            )
            if first not in wholes:
                wholes[first] = lanes.load(whole.address, first[0], piece.mask(whole))
            if second not in others and self._stride(other, columns):
                others[second] = lanes.split(
                    lanes.load(other.address, second[0], piece.mask(other))
                )
            elif second not in others:
                others[second] = lanes.broadcast(other.address, second[0])
            lanes.accumulate(parts, wholes[first], others[second])

    def _copy(self, copy: Copy, places: Sequence[_Place]) -> None:
        last = copy.loops[-1]
        lanes = self._lanes if all(x.view.strides[last] == 1 for x in places) else 1
        with self._nest(copy.loops[:-1], places) as row:
            for (source, target), length in self._parts_of(last, row, _UNROLLED_MOVES * lanes):
                for place in (source, target):
                    self._prefetch(place, last, length)
                for piece in self._pieces(length, lanes):
                    read, written = (self._offset(x, {last: piece.start}) for x in row)
                    value = piece.lanes.load(source.address, read, piece.mask(source))
                    self._store(value, target, written, piece)

    def _prefetch(self, place: _Place, axis: int, length: int) -> None:
        """The same run of a later entry, if its runs are too many for the processor to follow."""
        array = place.view.array
        if array == SCRATCH or not self._entry.is_scattered(array):
            return
        if step := self._entry.loops[-1].strides[array] * self._itemsize:
            ahead, stride = step * -(-_AHEAD_BYTES // abs(step)), self._stride(place, axis)
            for i in range(0, length, max(LINE_BYTES // abs(stride), 1)):
                self._code.prefetch(place.address, ahead + i * stride)

    def _store(self, value: str, place: _Place, offset: int, piece: _Piece) -> None:
        lanes, mask = piece.lanes, piece.mask(place)
        if self._adds and place.view.array == self._entry.output:
            value = lanes.add(lanes.load(place.address, offset, mask), value)
        lanes.store(value, place.address, offset, mask)

    def _pieces(self, length: int, lanes: int) -> list[_Piece]:
        """Of one length, so that a row's vectors share what is broadcast."""
        kind = Lanes(self._code, self._itemsize, self._parts, vector_lanes(length, lanes))
        return [_Piece(x, min(lanes, length - x), kind) for x in range(0, length, lanes)]

    def _extent(self, axis: int | None) -> int:
        return 1 if axis is None else self._entry.axes[axis].extent

    def _stride(self, place: _Place, axis: int | None) -> int:
        return 0 if axis is None else place.view.strides[axis] * self._itemsize

    def _offset(self, place: _Place, index: Mapping[int | None, int]) -> int:
        return sum(i * self._stride(place, axis) for axis, i in index.items())

    def _parts_of(
        self, axis: int | None, places: Sequence[_Place], length: int
    ) -> Iterator[tuple[list[_Place], int]]:
        """The body of a loop over parts of this length, and then a shorter part for the rest."""
        count, rest = divmod(self._extent(axis), length)
        for start, times, size in ((0, count, length), (count * length, 1, rest)):
            if times and size:
                with self._along(axis, places, start, times, size) as moved:
                    yield moved, size

    @contextlib.contextmanager
    def _along(
        self, axis: int | None, places: Sequence[_Place], start: int, count: int, step: int
    ) -> Iterator[list[_Place]]:
        code, strides = self._code, [self._stride(x, axis) for x in places]
        origins = [code.add(x.address, start * stride) for x, stride in zip(places, strides)]
        with code.loop(count) as index:
            yield [
                _Place(x.view, code.add(origin, index, step * stride))
                for x, origin, stride in zip(places, origins, strides)
            ]

    @contextlib.contextmanager
    def _nest(self, axes: Axes, places: Sequence[_Place]) -> Iterator[Sequence[_Place]]:
        with contextlib.ExitStack() as loops:
            for axis in axes:
                places = loops.enter_context(self._along(axis, places, 0, self._extent(axis), 1))
            yield places

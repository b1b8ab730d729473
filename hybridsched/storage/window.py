"""A window on an array that a library reads by slices."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hybridsched.model.dtypes import DType
from hybridsched.model.network import BROADCAST, Shape, Term, fold
from hybridsched.model.reader import Reader
from hybridsched.storage.files import reading
from hybridsched.storage.layout import SLAB_BYTES, slab_shape, slabs

_DIAGONAL_SIDE = 128  # a diagonal is read in squares, of which the rest is wasted


@dataclass(frozen=True, eq=False)
class Window(Reader):
    name: str
    source: Callable[[], AbstractContextManager[Any]]
    shape: Shape
    dtype: DType
    ranges: tuple[range, ...]
    """For each axis of the source, the indices that the window holds."""
    axes: Term
    """For each axis of the source, the window's axis that it runs along, or BROADCAST."""

    def __getitem__(self, region: tuple[Any, ...]) -> Self:
        cuts = list(region) if isinstance(region, tuple) else [region]
        at = cuts.index(...) if ... in cuts else len(cuts)
        del cuts[at : at + 1]
        cuts[at:at] = [slice(None)] * (len(self.shape) - len(cuts))
        if len(cuts) != len(self.shape) or not all(isinstance(cut, slice) for cut in cuts):
            raise IndexError(f"a window of shape {self.shape} takes a slice an axis, not {region}")
        shape = tuple(len(range(extent)[cut]) for extent, cut in zip(self.shape, cuts))
        ranges = (x if a == BROADCAST else x[cuts[a]] for x, a in zip(self.ranges, self.axes))
        return replace(self, shape=shape, ranges=tuple(ranges))

    def folded(self, axes: Term) -> Self:
        extents = {label: n for label, n in zip(axes, self.shape) if label != BROADCAST}
        number = {label: axis for axis, label in enumerate(extents)}
        moved = (a if a == BROADCAST else number.get(axes[a], BROADCAST) for a in self.axes)
        return replace(self, shape=tuple(extents.values()), axes=tuple(moved))

    def read_into(self, out: NDArray[Any]) -> None:
        assert out.shape == self.shape
        if not self.size:
            return
        with reading(self.name), self.source() as source:
            for region in slabs(self.shape, *self._grid(getattr(source, "chunks", None))):
                np.copyto(out[region] if region else out, self[region]._read(source), "unsafe")

    def _grid(self, chunks: Shape | None) -> tuple[Shape, Shape]:
        """Slabs end where chunks do, so that none is unpacked twice."""
        firsts = [self.axes.index(axis) for axis in range(len(self.shape))]
        units = tuple(chunks[first] if chunks else 1 for first in firsts)
        repeats = tuple(self.axes.count(axis) for axis in range(len(self.shape)))
        most = tuple(
            extent if count == 1 else min(extent, unit * -(-_DIAGONAL_SIDE // unit))
            for extent, count, unit in zip(self.shape, repeats, units)
        )
        slab = slab_shape(most, SLAB_BYTES // self.dtype.itemsize, units, repeats)
        return slab, tuple(self.ranges[first].start % unit for first, unit in zip(firsts, units))

    def _read(self, source: Any) -> NDArray[Any]:
        rising = [x if x.step > 0 else x[::-1] for x in self.ranges]
        box = np.asarray(source[tuple(slice(x[0], x[-1] + 1, x.step) for x in rising)])
        if falling := tuple(axis for axis, x in enumerate(self.ranges) if x.step < 0):
            box = np.flip(box, falling)
        return np.lib.stride_tricks.as_strided(box, *fold(self.axes, box.shape, box.strides))

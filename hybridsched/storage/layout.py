"""How an array lies in its file, and the slabs in which it is read or written."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, dense_strides
from hybridsched.model.units import MIB

SLAB_BYTES = 4 * MIB


class Layout(NamedTuple):
    shape: Shape
    dtype: DType
    offset: int | None = None
    """Of the first element in the file, if all lie there uncompressed and end to end."""
    fortran: bool = False
    is_packed: bool = False
    """Whether it can only be read whole."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        step = -1 if self.fortran else 1
        return tuple(x * self.dtype.itemsize for x in dense_strides(self.shape[::step])[::step])


def slab_shape(shape: Shape, elements: int, chunks: Shape, repeats: Shape) -> Shape:
    """Whole chunks, cut along the outer axes first. A diagonal's axis counts `repeats` times."""
    slab = [max(extent, 1) for extent in shape]
    for axis, chunk in enumerate(chunks):
        while slab[axis] > chunk and math.prod(map(pow, slab, repeats)) > elements:
            slab[axis] = chunk * -(-slab[axis] // (2 * chunk))
    return tuple(slab)


def slabs(shape: Shape, slab: Shape, phases: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Regions that cover `shape`, on a grid that begins `phases` before it."""
    cuts = [
        [0, *range(step - phase, extent, step), extent] if step < extent else [0, extent]
        for extent, step, phase in zip(shape, slab, phases)
    ]
    return itertools.product(*([slice(*x) for x in itertools.pairwise(each)] for each in cuts))

"""An array that is not in memory, of which any window can be read."""

import abc
import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, Term


class Reader(abc.ABC):
    """Having no strides, it reaches a kernel piece by piece through a routine's buffers."""

    shape: Shape
    dtype: DType
    strides = None

    @abc.abstractmethod
    def __getitem__(self, region: tuple[Any, ...]) -> Self:
        """A narrower window, by one slice for each axis and an optional `...`. Reads nothing."""

    @abc.abstractmethod
    def folded(self, axes: Term) -> Self:
        """With one axis for each label: diagonals taken, broadcast axes dropped. Reads nothing."""

    @abc.abstractmethod
    def read_into(self, out: NDArray[Any]) -> None:
        """Fill an array of the same shape, with a cast, using little memory beside it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        out = np.empty(self.shape, dtype or self.dtype)
        self.read_into(out)
        return out

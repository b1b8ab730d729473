"""An array that is a rule: any region of it can be made on any device."""

import abc
from typing import Any

from hybridsched.model.network import Shape
from hybridsched.model.routine import Region
from hybridsched.model.task import Context


class Filler(abc.ABC):
    """For `lazy`, which pickles it at once, so it should hold no large arrays.

    Only the regions that a graph reads are made, and one may be made more than once.
    """

    name: str = "fill"
    """For the dashboard and the report."""
    shape: Shape
    dtype: Any = "float64"

    def flops(self, kind: str) -> float:
        """For each element, on a "cpu" or a "gpu"."""
        return 1.0

    @abc.abstractmethod
    def on_cpu(self, context: Context, region: Region, out: Any) -> None:
        """Fill `out`, the NumPy array of `region`. Its rows may lie apart."""

    def on_gpu(self, context: Context, region: Region, out: Any) -> None:
        """Queue the same on CuPy's current stream, for a CuPy array. It may be left out."""
        raise NotImplementedError

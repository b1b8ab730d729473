"""Checks of the arguments that the core and the workloads have in common."""

import math
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

from hybridsched.errors import InputError


def whole(value: Any, name: str, least: int, most: float = math.inf) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_whole and least <= value <= most):
        span = f"from {least}" + (f" to {most:,}" if most < math.inf else "")
        raise InputError(f"{name} must be an integer {span}, not {value!r:.80}")
    return int(value)


def real(value: Any, name: str, least: float, most: float, what: str = "a number") -> float:
    """Infinite only where a bound is. `what` may name a unit."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and least <= value <= most):
        span = f" from {least:g}" * (least > -math.inf)
        span += f" to {most:g}" * (most < math.inf)
        raise InputError(f"{name} must be {what}{span}, not {reprlib.repr(value)}")
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def finite(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    number = real(value, name, least, most, "a finite number")
    if math.isinf(number):
        raise InputError(f"{name} must be a finite number, not {reprlib.repr(value)}")
    return number


def check_callback(value: Any, name: str, what: str = "a function") -> None:
    """It may be None."""
    if not (value is None or callable(value)):
        raise InputError(f"{name} must be {what}, not {value!r:.80}")


def checked_cluster(cluster: Any) -> Any:
    """None for this process."""
    if cluster is None or cluster is False:
        return None
    if not (hasattr(cluster, "submit") and hasattr(cluster, "put")):  # as no Dask client has
        raise InputError(f"cluster must be a Cluster or a connection, not {cluster!r:.80}")
    return cluster


def check_divides(grid: Sequence[int], shape: Sequence[int], axes: str = "") -> None:
    """`axes` has a letter for each axis, if they have names."""
    for axis, (count, extent) in enumerate(zip(grid, shape)):
        if extent % count:
            why = f"axis {axis} has {extent} sites for {count} domains"
            if axes:
                why = f"{extent} sites in {axes[axis]} make no {count} equal domains"
            raise InputError(
                f"the grid {written(grid)} does not divide the lattice {written(shape)}: {why}"
            )


def written(extents: Sequence[int]) -> str:
    return "x".join(map(str, extents))

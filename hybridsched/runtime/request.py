"""A caller's options, and the limits past which a request is refused."""

import math
import numbers
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.model.dtypes import DType, numeric_dtype
from hybridsched.model.network import Network, Term, volume
from hybridsched.model.units import format_bytes, format_seconds, parse_bytes
from hybridsched.planning.tree import Pairs, SlicedPath

Path = tuple[tuple[int, ...], ...]

_LONGEST_RUN_S = 3.156e7
_SEARCH = re.compile(r"search:\s*([0-9]{1,9}\.?[0-9]*|\.[0-9]+)\s*(ms|s|min|h|)\s*")
_SECONDS = {"ms": 1e-3, "": 1, "s": 1, "min": 60, "h": 3600}
_THEIR_SEARCHES = {  # the names that opt_einsum and cotengra have for theirs
    **dict.fromkeys(("auto-hq", "dp", "dynamic-programming", "optimal-outer", "hyper"), "auto"),
    **dict.fromkeys(("branch-1", "branch-2", "branch-all"), "auto"),
    **dict.fromkeys(("random-greedy", "random-greedy-128"), "auto"),
    **dict.fromkeys(("eager", "opportunistic"), "greedy"),
}


@dataclass(frozen=True, eq=False)
class Paths:
    """The paths of one job. A search is timed, so only these give the same tasks a second time."""

    known: dict[str, tuple[Pairs, Term]] = field(default_factory=dict)
    """The steps and the slices, by a digest of the network."""
    longest_search_s: float = math.inf


@dataclass(frozen=True)
class Options:
    dtype: DType | None = None
    optimize: str | Path = "auto"
    device: str = "auto"
    memory_limit: int | None = None
    paths: Paths | None = field(default=None, compare=False)

    @property
    def searches(self) -> bool:
        """Whether the path is ours to search for, as with "auto"."""
        return self.optimize == "auto" or self.search_s is not None

    @property
    def search_s(self) -> float | None:
        """The time that `optimize="search:30s"` states."""
        match = isinstance(self.optimize, str) and _SEARCH.fullmatch(self.optimize)
        return float(match[1]) * _SECONDS[match[2]] if match else None


def parse_options(dtype: Any, optimize: Any, device: Any, memory_limit: Any) -> Options:
    limit = None if memory_limit is None else parse_bytes(memory_limit)
    dtype = None if dtype is None else numeric_dtype(dtype, "the result")
    return Options(dtype, _parse_optimize(optimize), parse_device(device), limit)


def parse_host_limit(limit: Any) -> int | None:
    return None if limit is None else parse_bytes(limit, "host_limit")


def parse_amount(value: Any, name: str) -> float:
    """A caller's estimate of work or time."""
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise InputError(f"{name} must be a finite number from 0, not {value!r:.80}")
    return float(value)


def parse_device(device: Any) -> str:
    if not isinstance(device, str) or device not in ("auto", "cpu", "gpu"):
        raise InputError(f"device must be 'auto', 'cpu' or 'gpu', not {device!r}")
    return device


def _parse_optimize(optimize: Any) -> str | Path:
    if optimize is None or isinstance(optimize, bool):
        return "none" if optimize is False else "auto"
    if isinstance(optimize, str):
        if optimize in ("auto", "greedy", "optimal", "none") or _SEARCH.fullmatch(optimize):
            return optimize
        if optimize in _THEIR_SEARCHES:
            return _THEIR_SEARCHES[optimize]
    elif isinstance(optimize, SlicedPath):
        return optimize
    elif isinstance(optimize, Sequence):
        steps = optimize[1:] if optimize and str(optimize[0]) == "einsum_path" else optimize
        try:
            return tuple(tuple(map(operator.index, step)) for step in steps)
        except TypeError:
            pass
    raise InputError(
        "optimize must be 'auto', 'greedy', 'optimal', 'none', a time such as 'search:30s', "
        f"a path such as [(0, 1), (0, 1)], a tree or an optimizer, not {optimize!r:.80}"
    )


def check_result_fits(network: Network, dtype: DType, room_bytes: int, where: str) -> None:
    nbytes = volume(network.output, network.sizes) * dtype.itemsize
    if nbytes > room_bytes:
        raise MemoryLimitError(
            f"the result, {dtype} of shape {network.shape}, needs {nbytes:,} bytes "
            f"({format_bytes(nbytes)}) but {where} has {room_bytes:,} ({format_bytes(room_bytes)})"
        )


def check_will_end(predicted_s: float) -> None:
    if predicted_s > _LONGEST_RUN_S:
        raise InputError(
            f"this would take about {format_seconds(predicted_s)}, and work of more than a year "
            "is refused; allow more memory, or give a better path"
        )

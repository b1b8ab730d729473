"""Finds a network's path, and remembers it in memory and, after a long search, on disk."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from hybridsched.cost.profile import Profile
from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Network
from hybridsched.planning import paths
from hybridsched.planning.paths import Found
from hybridsched.planning.tree import Pairs, pairs_from_path, path_from_pairs
from hybridsched.runtime import store
from hybridsched.runtime.request import Path

PATH_FORMAT_VERSION = 1
_OPTIMAL_OPERANDS = 16
_STORED_SEARCH_S = 0.2
_REMEMBERED_PATHS = 256

_found: dict[Network, Found] = {}
_found_lock = threading.Lock()


def find_path(
    network: Network,
    dtype: DType,
    optimize: str | Path,
    profiles: Callable[[], Sequence[Profile]],
    reused: bool,
) -> Pairs:
    """`profiles` is called only if a search could pay."""
    operands = len(network.inputs)
    if not isinstance(optimize, str):
        return pairs_from_path(optimize, operands)
    if optimize == "none" or operands <= 2 or network.is_empty:
        return paths.left_to_right(operands)
    if optimize == "greedy":
        return paths.greedy_path(network)
    if optimize == "optimal":
        if operands > _OPTIMAL_OPERANDS:
            raise InputError(
                f"optimize='optimal' takes at most {_OPTIMAL_OPERANDS} operands, not {operands}"
            )
        return paths.optimal_path(network)
    found = known = _found.get(network) or _stored(network) or paths.first_path(network)
    if known.searched_s != float("inf"):
        devices = profiles()

        def run_s(pairs: Pairs) -> float:
            return min(paths.rough_s(network, pairs, dtype, profile) for profile in devices)

        found = paths.improve(network, known, run_s, reused)
    if found is not known and found.searched_s >= _STORED_SEARCH_S:
        store.write(store.location("paths", network), path_record(found))
    with _found_lock:
        _found[network] = found
        if len(_found) > _REMEMBERED_PATHS:
            del _found[next(iter(_found))]
    return found.pairs


def path_record(found: Found) -> dict[str, Any]:
    path = path_from_pairs(found.pairs)
    return {"format_version": PATH_FORMAT_VERSION, "path": path, "searched_s": found.searched_s}


def path_from_record(record: Any, operands: int) -> Found | None:
    """None if the record is damaged or of another version, so that the search runs again."""
    try:
        if record["format_version"] == PATH_FORMAT_VERSION:
            return Found(pairs_from_path(record["path"], operands), float(record["searched_s"]))
    except (KeyError, TypeError, ValueError):
        pass
    return None


def _stored(network: Network) -> Found | None:
    return path_from_record(store.read(store.location("paths", network)), len(network.inputs))

"""Finds a network's path, and remembers it in memory and, after a long search, on disk."""

import functools
import math
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from hybridsched.cost.profile import Device
from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Network, volume
from hybridsched.model.units import MIB
from hybridsched.planning import paths
from hybridsched.planning.effort import Effort
from hybridsched.planning.paths import Found
from hybridsched.planning.slicing import fit_path
from hybridsched.planning.tree import (
    Pairs,
    SlicedPath,
    Tree,
    build_tree,
    pairs_from_path,
    path_from_pairs,
)
from hybridsched.runtime import store
from hybridsched.runtime.request import Options, Paths

PATH_FORMAT_VERSION = 1
_OPTIMAL_OPERANDS = 16
_STORED_SEARCH_S = 0.2
_REMEMBERED_PATHS = 256
_FITS_ANYWHERE_BYTES = 64 * MIB
_UNSLICED_SHARE = 1 / 3  # of a stated time, before it is known whether the path fits
_TENSORS_AT_ONCE = 3  # an operand, its permuted copy and the result

_found: dict[Hashable, Found] = {}
_found_lock = threading.Lock()


def find_tree(
    network: Network,
    dtype: DType,
    options: Options,
    devices: Callable[[], Sequence[Device]],
    reused: bool,
    runs: int = 1,
) -> Tree:
    """`devices` is called only if a search could pay. Each of the known `runs` repays more."""
    operands, optimize = len(network.inputs), options.optimize
    if not isinstance(optimize, str):
        slices = optimize.slices(network) if isinstance(optimize, SlicedPath) else ()
        return build_tree(network, pairs_from_path(optimize, operands), slices)
    if optimize == "none" or operands <= 2 or network.is_empty:
        return build_tree(network, paths.left_to_right(operands))
    if optimize == "greedy":
        return build_tree(network, paths.greedy_path(network))
    if options.searches:
        kept = options.paths or Paths()
        key = store.digest((network, dtype, optimize)) if options.paths else ""
        if known := kept.known.get(key):
            return build_tree(network, *known)
        effort = Effort(reused, runs, options.search_s, kept.longest_search_s)
        tree = _search(network, dtype, options.memory_limit, functools.cache(devices), effort)
        kept.known[key] = tree.steps, tree.slices
        return tree
    if operands > _OPTIMAL_OPERANDS:
        raise InputError(
            f"optimize='optimal' takes at most {_OPTIMAL_OPERANDS} operands, not {operands}"
        )
    return build_tree(network, paths.optimal_path(network))


def path_record(found: Found) -> dict[str, Any]:
    return {
        "format_version": PATH_FORMAT_VERSION,
        "path": path_from_pairs(found.pairs),
        "searched_s": found.searched_s,
        "slices": found.slices,
    }


def path_from_record(record: Any, operands: int) -> Found | None:
    """None if the record is damaged or of another version, so that the search runs again."""
    try:
        if record["format_version"] == PATH_FORMAT_VERSION:
            pairs, slices = pairs_from_path(record["path"], operands), record["slices"]
            return Found(pairs, float(record["searched_s"]), tuple(map(operator.index, slices)))
    except (KeyError, TypeError, ValueError):
        pass
    return None


def _search(
    network: Network,
    dtype: DType,
    limit: int | None,
    devices: Callable[[], Sequence[Device]],
    effort: Effort,
) -> Tree:
    """The best path with memory to spare; then, if it needs more than there is, one that fits."""
    found = _recall(network, network) or paths.first_path(network)
    if found.searched_s == math.inf:
        return build_tree(network, _remember(network, found, found).pairs)

    def fastest(pairs: Pairs) -> tuple[float, Device]:
        unlike = {each.profile: each for each in reversed(devices())}
        times = [(paths.rough_s(network, pairs, dtype, x), each) for x, each in unlike.items()]
        return min(times, key=lambda each: each[0])

    def improved(found: Found, effort: Effort) -> Found:
        better = paths.improve(network, found, lambda pairs: fastest(pairs)[0], effort)
        return _remember(network, found, better)

    def fits(pairs: Pairs) -> bool:
        between = build_tree(network, pairs).terms[len(network.inputs) : -1]
        largest = max(volume(term, network.sizes) for term in between)
        needed = _TENSORS_AT_ONCE * largest * dtype.itemsize
        anywhere = min(limit or math.inf, _FITS_ANYWHERE_BYTES)
        return needed <= anywhere or needed <= fastest(pairs)[1].memory_bytes

    if (stated_s := effort.stated_s) is None:
        found = improved(found, effort)
    else:
        found = improved(found, replace(effort, stated_s=_UNSLICED_SHARE * stated_s))
        if fits(found.pairs):
            found = improved(found, effort)
        effort = replace(effort, stated_s=(1 - _UNSLICED_SHARE) * stated_s)
    if fits(found.pairs):
        return build_tree(network, found.pairs)
    device = fastest(found.pairs)[1]
    # Free memory drifts, so paths are kept by the power of two of the tensors that fit.
    bits = max(device.memory_bytes // (_TENSORS_AT_ONCE * dtype.itemsize), 1).bit_length() - 1
    known = _recall((network, bits), network) or Found(found.pairs, 0.0)
    fitted = fit_path(network, known, 2**bits, dtype, device.profile, effort)
    _remember((network, bits), known, fitted)
    return build_tree(network, fitted.pairs, fitted.slices)


def _recall(key: Hashable, network: Network) -> Found | None:
    if len(network.inputs) <= paths.EXHAUSTIVE_OPERANDS or key in _found:
        return _found.get(key)
    return path_from_record(store.read(store.location("paths", key)), len(network.inputs))


def _remember(key: Hashable, before: Found | None, found: Found) -> Found:
    if found is not before and found.searched_s >= _STORED_SEARCH_S:
        store.write(store.location("paths", key), path_record(found))
    with _found_lock:
        _found[key] = found
        if len(_found) > _REMEMBERED_PATHS:
            del _found[next(iter(_found))]
    return found

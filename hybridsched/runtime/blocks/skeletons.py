"""Finds a block network's path and matching, and keeps them for when only sizes change."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hybridsched.cost.profile import Device
from hybridsched.errors import InputError
from hybridsched.model.blocks.network import BlockNetwork
from hybridsched.model.dtypes import DType
from hybridsched.planning import paths as dense_paths
from hybridsched.planning.blocks import paths
from hybridsched.planning.blocks.skeleton import Skeleton, build_skeleton, join_skeletons
from hybridsched.planning.tree import Pairs, pairs_from_path, path_from_pairs
from hybridsched.runtime.path_cache import find_tree
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.request import Options

# How much a label may grow or shrink before the path is searched again, and before the layouts of
# the intermediates are chosen again.
_PATH_DRIFT, _LAYOUT_DRIFT = 1.5, 16


_known = Recent(4096)


def find_skeleton(
    network: BlockNetwork,
    dtype: DType,
    options: Options,
    devices: Callable[[], Sequence[Device]],
    reused: bool,
) -> tuple[Pairs, Skeleton]:
    pattern, extents = network.pattern, network.expression.network.sizes
    key = (
        "path",
        pattern,
        options.optimize,
        reused and len(network.structures) > paths.EXHAUSTIVE_OPERANDS,
    )
    before, pairs, products = _known.get(key, (None, (), {}))
    if not _is_near(before, extents, 1 if options.optimize == "optimal" else _PATH_DRIFT):
        products = dict(products)
        found = _find_path(network, dtype, options, devices, reused, products)
        # In the form that a plan gives back, so that it finds the same skeleton.
        pairs = pairs_from_path(path_from_pairs(found), len(found) + 1)
        _known.remember(
            key, (extents, pairs, products), sum([x.rows.nbytes for x in products.values()])
        )
    before, skeleton = _known.get(("skeleton", pattern, pairs), (None, None))
    if not _is_near(before, extents, _LAYOUT_DRIFT):
        skeleton = build_skeleton(network, pairs)
        _known.remember(("skeleton", pattern, pairs), (extents, skeleton), skeleton.nbytes)
    return pairs, skeleton


def joined(skeletons: Sequence[Skeleton]) -> Skeleton:
    if len(skeletons) == 1:
        return skeletons[0]
    key = "batch", *[each.key for each in skeletons]
    if (skeleton := _known.get(key)) is None:
        skeleton = join_skeletons(skeletons)
        _known.remember(key, skeleton, skeleton.nbytes)
    return skeleton


def _is_near(before: Sequence[int] | None, extents: Sequence[int], factor: float) -> bool:
    return before is not None and all(
        max(x) <= factor * max(min(x), 1) for x in zip(before, extents)
    )


def _find_path(
    network: BlockNetwork,
    dtype: DType,
    options: Options,
    devices: Callable[[], Sequence[Device]],
    reused: bool,
    products: paths.Products,
) -> Pairs:
    operands, optimize = len(network.structures), options.optimize
    if not isinstance(optimize, str):
        return pairs_from_path(optimize, operands)
    if optimize == "none" or operands <= 2:
        return dense_paths.left_to_right(operands)
    if optimize == "optimal" and operands > paths.OPTIMAL_OPERANDS:
        raise InputError(
            f"optimize='optimal' takes at most {paths.OPTIMAL_OPERANDS} block tensors, "
            f"not {operands}"
        )
    if optimize == "optimal" or (options.searches and operands <= paths.EXHAUSTIVE_OPERANDS):
        return paths.optimal_path(network, products)
    effective = paths.effective_network(network)
    candidates = [dense_paths.greedy_path(x) for x in (effective, network.expression.network)]
    if options.searches:
        unlimited = replace(options, memory_limit=None)
        candidates.insert(0, find_tree(effective, dtype, unlimited, devices, reused).steps)
    return paths.cheapest(network, candidates, products)

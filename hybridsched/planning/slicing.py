"""Reshapes a path whose intermediates are too large, so that slicing it repeats less work."""

import time

from hybridsched.cost.profile import Profile
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Network
from hybridsched.planning.cutting import Cutter
from hybridsched.planning.paths import OBJECTIVE, Found, cotengra_problem, search_budget_s
from hybridsched.planning.tree import Pairs, build_tree, pairs_from_groups

_LEAST_SEARCH_S = 0.2
_SUBTREE_S = 4e-3  # to reconfigure one subtree, before any has been timed


def fit_path(
    network: Network, pairs: Pairs, elements: int, dtype: DType, profile: Profile, reused: bool
) -> Found:
    """The quickest path found for intermediates of at most `elements`, with the labels to slice."""

    def run_s(found: Found) -> float:
        tree = build_tree(network, found.pairs, found.slices)
        cutter = Cutter(tree, network.sizes, dtype, profile)
        while cutter.largest_intermediate > elements and cutter.shrink(1.0, ()):
            pass
        return cutter.total_s

    start, best = time.perf_counter(), Found(pairs, 0.0)
    best_s, attempt = run_s(best), 0
    while (
        left_s := search_budget_s(best_s, reused) - (time.perf_counter() - start)
    ) > _LEAST_SEARCH_S:
        attempt += 1
        found = _slice_and_reconfigure(network, pairs, elements, left_s / 2, attempt)
        found_s, before_s = run_s(found), best_s
        if found_s < best_s:
            best, best_s = found, found_s
        if attempt > 2 and best_s > 0.9 * before_s:
            break
    return Found(best.pairs, time.perf_counter() - start, best.slices)


def _slice_and_reconfigure(
    network: Network, pairs: Pairs, elements: int, allowed_s: float, seed: int
) -> Found:
    """Cotengra slices one label, mends the tree around the smaller tensors, and repeats."""
    import cotengra

    tree = cotengra.ContractionTree.from_path(*cotengra_problem(network), ssa_path=pairs)
    # Counting arithmetic alone usually ends far lower; the other objective gets every second try.
    objective = "flops" if seed % 2 else OBJECTIVE
    deadline, subtree_s = time.perf_counter() + allowed_s, _SUBTREE_S
    while (largest := tree.max_size()) > max(elements, tree.get_size(tree.root)):
        tree.slice_(target_slices=2, minimize=objective, seed=seed, max_repeats=4)
        rounds_left, start = (largest // elements).bit_length(), time.perf_counter()
        subtrees = min(int((deadline - start) / rounds_left / subtree_s), 256)
        if subtrees > 0:
            tree.subtree_reconfigure_(maxiter=subtrees, minimize=objective)
            subtree_s = max((time.perf_counter() - start) / subtrees, 2e-4)
    symbols = (cotengra.get_symbol(label) for label in range(len(network.sizes)))
    slices = tuple(label for label, symbol in enumerate(symbols) if symbol in tree.sliced_inds)
    return Found(pairs_from_groups(tree.get_ssa_path(), len(network.inputs)), 0.0, slices)

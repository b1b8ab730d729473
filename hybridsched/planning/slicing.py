"""Reshapes a path whose intermediates are too large, so that slicing it repeats less work."""

import time

from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Profile
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Network
from hybridsched.planning.cutting import Cutter
from hybridsched.planning.effort import Effort, annealing_pays
from hybridsched.planning.paths import OBJECTIVE, Found, cotengra_problem
from hybridsched.planning.tree import Pairs, build_tree, pairs_from_groups

_LEAST_SEARCH_S = 0.2
_SUBTREE_S = 4e-3  # to reconfigure one subtree, before any has been timed


def fit_path(
    network: Network, found: Found, elements: int, dtype: DType, profile: Profile, effort: Effort
) -> Found:
    """The quickest path found for intermediates of at most `elements`, with the labels to slice.

    It goes on from `found`, whose `searched_s` is that of earlier searches for this size.
    """

    def run_s(found: Found) -> float:
        tree = build_tree(network, found.pairs, found.slices)
        cutter = Cutter(tree, network.sizes, dtype, profile)
        while cutter.largest_intermediate > elements and cutter.shrink(1.0, ()):
            pass
        return cutter.total_s

    best, best_s = found, run_s(found)
    if not effort.is_due(best_s, found.searched_s, _LEAST_SEARCH_S):
        return found
    annealer = None
    if annealing_pays(network, effort.budget_s(best_s) - found.searched_s):
        from hybridsched.planning.annealing import SlicingAnnealer

        launch_cost = profile.direct.latency_s * multiply_add_rate(dtype, profile)
        annealer = SlicingAnnealer(network, found.pairs, elements, launch_cost)
    least_s, patience = (0.0, len(network.inputs)) if annealer else (_LEAST_SEARCH_S, 2)
    start, attempt, stale = time.perf_counter() - found.searched_s, 0, 0
    while stale < patience:
        budget_s = effort.budget_s(best_s)
        if (left_s := budget_s - (time.perf_counter() - start)) <= least_s:
            break
        attempt, stale = attempt + 1, stale + 1
        if not annealer:
            new = _slice_and_reconfigure(network, found.pairs, elements, left_s / 2, attempt)
        elif tree := annealer.attempt(budget_s, left_s):
            new = Found(tree.pairs(), 0.0, tree.slices())
        else:
            continue
        if (new_s := run_s(new)) < best_s:
            best, best_s, stale = new, new_s, 0 if new_s < 0.9 * best_s else stale
    return Found(best.pairs, budget_s, best.slices)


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

"""Searches for a path, for as long as the predicted run time repays."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from hybridsched.cost.predict import multiply_add_rate
from hybridsched.cost.profile import Profile
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Network, Term, volume
from hybridsched.planning.effort import Effort, annealer_is_loaded, annealing_pays
from hybridsched.planning.tree import Pairs, build_tree, pairs_from_groups

EXHAUSTIVE_OPERANDS = 8
OBJECTIVE = "combo-64"  # writing an element takes as long as 64 multiply-adds
_LARGEST_FLOAT = 10**250
_GREEDY_S = 0.3  # a first path can be so poor that its budget says little


@dataclass(frozen=True)
class Found:
    pairs: Pairs
    searched_s: float
    """Infinite where no search can do better."""
    slices: Term = ()


def left_to_right(operands: int) -> Pairs:
    return pairs_from_groups([range(operands)], operands)


def first_path(network: Network) -> Found:
    """The best path of a few operands, else one greedy trial."""
    operands = len(network.inputs)
    if operands <= 2 or network.is_empty:
        return Found(left_to_right(operands), float("inf"))
    if operands <= EXHAUSTIVE_OPERANDS:
        return Found(optimal_path(network), float("inf"))
    return Found(greedy_path(network), 0.0)


def greedy_path(network: Network) -> Pairs:
    import cotengra

    return _pairs(cotengra.GreedyOptimizer().ssa_path(*cotengra_problem(network)), network)


def optimal_path(network: Network) -> Pairs:
    import cotengra

    search = cotengra.OptimalOptimizer(minimize=OBJECTIVE)
    return _pairs(search.ssa_path(*cotengra_problem(network)), network)


def rough_s(network: Network, pairs: Pairs, dtype: DType, profile: Profile) -> float:
    """A path's time from its arithmetic and traffic alone; one permutation a step is assumed."""
    tree = build_tree(network, pairs)
    elements = sum(volume(term, network.sizes) for term in tree.terms)
    arithmetic = min(tree.multiply_adds(network.sizes), _LARGEST_FLOAT)
    traffic = min(4 * elements * dtype.itemsize, _LARGEST_FLOAT)
    return arithmetic / multiply_add_rate(dtype, profile) + traffic / profile.memory_bytes_per_s


def improve(
    network: Network, found: Found, run_s: Callable[[Pairs], float], effort: Effort
) -> Found:
    """Search on until the time spent reaches the budget, which falls as the path improves."""
    best, best_s = found.pairs, run_s(found.pairs)
    if not effort.is_due(best_s, found.searched_s, 1e-4 * len(network.inputs)):
        return found
    search, annealer = _Search(network), None
    greedy_s = 0.0 if annealer_is_loaded() else _GREEDY_S
    start = time.perf_counter() - found.searched_s
    stale = 0
    while (spent_s := time.perf_counter() - start) < (budget_s := effort.budget_s(best_s)):
        left_s = budget_s - spent_s
        if annealer:
            tree = annealer.attempt(budget_s, left_s)
            pairs = tree.pairs() if tree else None
        elif not annealing_pays(network, left_s):
            pairs = search.attempt(left_s)
        elif spent_s < greedy_s:
            pairs = search.attempt(greedy_s)
        else:
            from hybridsched.planning.annealing import Annealer

            annealer, stale = Annealer(network, best), 0
            start = time.perf_counter() - spent_s  # or a stored path would bear the compilation
            continue
        stale += 1
        if pairs and (pairs_s := run_s(pairs)) < best_s:
            best, best_s, stale = pairs, pairs_s, 0
        if stale > len(network.inputs):  # a small network has few paths to find
            return Found(best, budget_s)
    return Found(best, spent_s)


class _Search:
    """Rounds of cotengra's random greedy or partitioning search, each polished if time allows."""

    def __init__(self, network: Network) -> None:
        import cotengra

        self._cotengra = cotengra
        self._network = network
        self._problem = cotengra_problem(network)
        self._rounds = 0
        self._trial_s = 5e-5 * len(network.inputs)
        self._polish_s = 2e-3  # for one subtree

    def attempt(self, left_s: float) -> Pairs:
        self._rounds += 1
        tree = None
        if self._rounds % 2 == 0 and left_s > 100 * self._trial_s:
            tree = self._partitioned()
        if tree is None:
            steps = self._random_greedy(left_s / 4)
            if left_s < 8 * self._trial_s + 8 * self._polish_s:
                return _pairs(steps, self._network)
            tree = self._cotengra.ContractionTree.from_path(*self._problem, ssa_path=steps)
        subtrees = min(max(int(left_s / 4 / self._polish_s), 4), 200)
        start = time.perf_counter()
        tree.subtree_reconfigure_(maxiter=subtrees, minimize=OBJECTIVE)
        self._polish_s = max((time.perf_counter() - start) / subtrees, 2e-4)
        return _pairs(tree.get_ssa_path(), self._network)

    def _random_greedy(self, allowed_s: float) -> Any:
        trials = min(max(int(allowed_s / self._trial_s), 1), 32)
        search = self._cotengra.RandomGreedyOptimizer(trials, seed=self._rounds, parallel=False)
        start = time.perf_counter()
        steps = search.ssa_path(*self._problem)
        self._trial_s = (time.perf_counter() - start) / trials
        return steps

    def _partitioned(self) -> Any:
        if not find_spec("kahypar"):
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            search = self._cotengra.HyperOptimizer(
                methods=["kahypar"], max_repeats=2, optlib="random", parallel=False
            )
            return search.search(*self._problem)


def cotengra_problem(
    network: Network,
) -> tuple[list[tuple[str, ...]], tuple[str, ...], dict[str, int]]:
    from cotengra import get_symbol

    symbols = {label: get_symbol(label) for label, size in enumerate(network.sizes) if size > 1}
    *inputs, output = (
        tuple(symbols[label] for label in term if label in symbols)
        for term in (*network.inputs, network.output)
    )
    return inputs, output, {symbol: network.sizes[label] for label, symbol in symbols.items()}


def _pairs(steps: Any, network: Network) -> Pairs:
    return pairs_from_groups(steps, len(network.inputs))

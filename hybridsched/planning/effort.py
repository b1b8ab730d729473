"""How long a search for a path may take, and when it repays loading the compiled annealer."""

import math
import sys
from dataclasses import dataclass

from hybridsched.model.network import Network

SEARCH_SHARE = 0.5
"""Of the predicted time of the best path so far."""
REUSED_RUNS = 1000
"""How often a plan is taken to run, up to `_REUSE_SEARCH_S` of search on that account."""
_REUSE_SEARCH_S = 3.0
_LONGEST_SEARCH_S = 30.0
_REPAYS_NUMBA_S = 1.5  # loading takes about 0.5 s, and compiling, once, about 2 s
_REPAYS_SETUP_S = 0.05
_MOST_LABEL_WORDS = 2**23  # of one tree; the annealer keeps a few


@dataclass(frozen=True)
class Effort:
    reused: bool = False
    runs: int = 1
    stated_s: float | None = None
    """The caller's own figure, which overrides the rest."""
    longest_s: float = math.inf

    def budget_s(self, run_s: float) -> float:
        if self.stated_s is not None:
            return self.stated_s
        known_s = min(SEARCH_SHARE * self.runs * run_s, _LONGEST_SEARCH_S, self.longest_s)
        return max(known_s, min(SEARCH_SHARE * REUSED_RUNS * run_s, _REUSE_SEARCH_S) * self.reused)

    def is_due(self, run_s: float, searched_s: float, least_s: float) -> bool:
        """Half as much again must be due, or a stored path would be searched in every process."""
        return self.budget_s(run_s) >= 1.5 * searched_s + least_s


def annealer_is_loaded() -> bool:
    return "hybridsched.planning.annealing" in sys.modules


def annealing_pays(network: Network, left_s: float) -> bool:
    words = 2 * len(network.inputs) * math.ceil(len(network.sizes) / 64)
    least_s = _REPAYS_SETUP_S if annealer_is_loaded() else _REPAYS_NUMBA_S
    return left_s >= least_s and words <= _MOST_LABEL_WORDS

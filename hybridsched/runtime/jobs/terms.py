"""The terms on which a job shares a cluster with the jobs of others."""

from dataclasses import dataclass

from hybridsched.model.units import MIB
from hybridsched.runtime.jobs.journal import Journal
from hybridsched.runtime.jobs.recipe import Recipe
from hybridsched.scheduling.router import Schedule

BRIEF_S, _BRIEF_BYTES = 0.5, 256 * MIB


@dataclass(frozen=True)
class Terms:
    owner: str = ""
    priority: int = 0
    """Among the owner's jobs."""
    recipe: Recipe | None = None
    """With one, the job is planned for the recipe's devices, and routed among those present."""
    journal: Journal | None = None
    """It needs a recipe."""
    needs: frozenset[str] = frozenset()
    """Kinds of device. While one is missing, the job waits."""


def is_brief(schedule: Schedule) -> bool:
    """Whether it may run beside the task that a worker is busy with."""
    return schedule.predicted_s <= BRIEF_S and schedule.peak_bytes <= _BRIEF_BYTES

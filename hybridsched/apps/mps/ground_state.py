"""Two-site DMRG: the schedule of its sweeps, and when it has converged."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.checkpoints import Checkpoint, Notes
from hybridsched.apps.mps.devices import Devices
from hybridsched.apps.mps.jobs import on_cluster
from hybridsched.apps.mps.model import Model
from hybridsched.apps.mps.runs import (
    RoughState,
    check_start,
    is_true,
    number,
    progress_bar,
    wait_for,
)
from hybridsched.apps.mps.sites import whole
from hybridsched.apps.mps.state import State
from hybridsched.apps.mps.sweeps import Plan, Sweeper
from hybridsched.errors import InputError

_log = logging.getLogger(__name__)

_FIRST_BOND = 24
_NOISE = (1e-4, 1e-6, 1e-8, 0.0)
_LANCZOS_STEPS, _MOST_LANCZOS_STEPS = 16, 1000
_REDUCTION = 0.01  # a fixed bound on the residual would stop at weak couplings and tunnelling
_UPDATE_S, _CALLS = 8e-3, 25  # about what an update takes in Python, and its kernel calls
_FIELDS = {"history": list, "entropy": list, "records": list}


@dataclass(frozen=True, eq=False)
class Sweep:
    """What a callback is told. `discarded` is the most that one update of this sweep dropped."""

    number: int
    energy: float
    change: float | None
    bond: int
    discarded: float
    noise: float
    state: State = field(repr=False)
    records: list[Any] = field(repr=False)


def dmrg(
    model: Model,
    state: State,
    max_bond: int | Sequence[int],
    cutoff: float | None = 1e-24,
    *,
    sweeps: int = 40,
    tolerance: float = 1e-11,
    entropy_tolerance: float | None = None,
    noise: float | Sequence[float] | None = None,
    lanczos_steps: int | None = None,
    callback: Callable[[Sweep], Any] | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_s: float = 60.0,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
) -> tuple[float, State]:
    """The lowest energy among states with the charge of `state`, and the state that has it.

    `max_bond` and `noise` may list a value for each sweep, of which the last repeats. A single
    `max_bond` is reached by doubling. Sweeps end once both lists have, and a sweep has changed the
    energy by at most the share `tolerance`, and no bond's entropy by more than any
    `entropy_tolerance`. `lanczos_steps` fixes each update's products. The rest is as in `tebd`.
    """
    arguments = dict(locals())
    if arguments.pop("cluster") is not None:
        return wait_for(
            on_cluster(cluster, dmrg, arguments, *estimate(arguments)), progress, "DMRG"
        )
    schedule, updates = _checked(arguments), 2 * len(model) - 3
    devices = Devices(
        "dmrg", device, memory_limit, _CALLS * updates * min(sweeps, schedule.length + 2)
    )
    shared: Notes = {"method": "dmrg", "cutoff": schedule.cutoff}
    shared |= {
        "max_bond": np.ravel(max_bond).tolist(),
        "noise": None if noise is None else schedule.noises,
    }
    file = Checkpoint(checkpoint, checkpoint_s, model, state, shared)
    working, notes = file.read(_FIELDS) or (state, {key: [] for key in _FIELDS})
    history, entropy, records = (notes[key] for key in _FIELDS)
    sweeper = Sweeper(model.mpo(), _tensors(working), devices)

    def made(run: Any = None) -> State:
        tensors, dropped = tuple(sweeper.tensors), history[-1][1] if history else state.discarded
        return RoughState(model.sites, lambda: tensors, state.time, dropped, run, devices)

    def offer() -> None:
        notes = {"history": list(history), "entropy": entropy}
        file.offer(functools.partial(_snapshot, made(), [*sweeper.tensors], notes), records)

    if not history:
        offer()
        file.write()  # so that a folder that is missing is known at once
    try:
        with progress_bar(progress, "DMRG", updates) as show:
            while len(history) < sweeps and not schedule.is_settled(history):
                plan = schedule.plan(len(history))
                outcome = sweeper.sweep(plan, functools.partial(show, _remark(history)))
                change = outcome.energy - history[-1][0] if history else None
                drift = np.abs(np.subtract(outcome.entropy, entropy or 0)).max()
                history.append((outcome.energy, outcome.discarded, float(drift)))
                entropy = outcome.entropy
                bond = max(each.shape[2] for each in sweeper.tensors)
                facts = plan.number, outcome.energy, change, bond, outcome.discarded, plan.noise
                stops = callback is not None and is_true(callback(Sweep(*facts, made(), records)))
                offer()
                if stops:
                    break
            else:
                if tolerance and sweeps > 1 and not schedule.is_settled(history):
                    _log.warning("DMRG has not converged in %d sweeps", len(history))
    except BaseException:
        with contextlib.suppress(Exception):
            file.write()
        raise
    file.write()
    return history[-1][0], made(devices.record(schedule.is_settled(history), records))


def estimate(arguments: dict[str, Any]) -> tuple[float, float]:
    """Checks all of `dmrg`'s arguments, and gives a run's multiply-adds and seconds in Python."""
    schedule, model = _checked(arguments), arguments["model"]
    updates = 2 * len(model) * min(arguments["sweeps"], schedule.length + 2)
    side = min(schedule.bonds[-1], 4 ** min(len(model) // 2, 10)) * model.sites[0].dimension
    return 20.0 * updates * side**3, updates * _UPDATE_S


@dataclass(frozen=True)
class _Schedule:
    """A history has for each sweep its energy, discarded weight and largest change of entropy."""

    bonds: list[int]
    noises: list[float]
    cutoff: float | None
    lanczos_steps: int | None
    tolerance: float
    entropy_tolerance: float
    coupling: float

    @property
    def length(self) -> int:
        return max(len(self.bonds), len(self.noises))

    def plan(self, done: int) -> Plan:
        bond, noise = self.bonds[: done + 1][-1], self.noises[: done + 1][-1]
        lanczos = (self.lanczos_steps, 0.0) if self.lanczos_steps else (_LANCZOS_STEPS, _REDUCTION)
        return Plan(done + 1, bond, self.cutoff, noise, *lanczos)

    def is_settled(self, history: Sequence[Sequence[float]]) -> bool:
        if len(history) < max(self.length, 2) or not self.tolerance:
            return False
        (before, _, _), (energy, _, drift) = history[-2:]
        allowed = self.tolerance * max(abs(energy), self.coupling)
        return abs(energy - before) <= allowed and drift <= self.entropy_tolerance


def _checked(given: dict[str, Any]) -> _Schedule:
    model, state, max_bond, noise = (given[key] for key in ("model", "state", "max_bond", "noise"))
    check_start(model, state, given["callback"], "DMRG")
    bonds = [whole(each, "max_bond", 1) for each in _listed(max_bond, "max_bond")]
    sweeps = whole(given["sweeps"], "sweeps", 1)
    if np.ndim(max_bond) == 0:
        start = max(_FIRST_BOND, *(each.shape[2] for each in _tensors(state)))
        while bonds[0] > 2 * start and len(bonds) < sweeps:
            bonds.insert(0, (bonds[0] + 1) // 2)
    noises = [*_NOISE[:-1][: sweeps - 1], 0.0] if noise is None else _listed(noise, "noise")
    noises = [number(each, "noise", 0, 1) for each in noises]
    cutoff, steps = given["cutoff"], given["lanczos_steps"]
    cutoff = None if cutoff is None else number(cutoff, "cutoff", 0, 1)
    steps = None if steps is None else whole(steps, "lanczos_steps", 2, _MOST_LANCZOS_STEPS)
    number(given["checkpoint_s"], "checkpoint_s", 0)
    tolerance, drift = number(given["tolerance"], "tolerance", 0), given["entropy_tolerance"]
    drift = math.inf if drift is None else number(drift, "entropy_tolerance", 0)
    model.mpo()
    model.check_hermitian()
    return _Schedule(bonds, noises, cutoff, steps, tolerance, drift, model.coupling)


def _remark(history: Sequence[Sequence[float]]) -> str:
    return f"sweep {len(history) + 1}" + (f", from {history[-1][0]:.12g}" if history else "")


def _listed(value: Any, name: str) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    values = list(value) if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise InputError(f"{name} needs at least one value")
    return values


def _tensors(state: State) -> Sequence[hs.BlockTensor]:
    return state.rough() if isinstance(state, RoughState) else state.tensors


def _snapshot(
    state: State, tensors: Sequence[hs.BlockTensor], notes: Notes
) -> tuple[State, State, Notes]:
    """Sweeps need no Schmidt values, so the working state has equal ones."""
    extents = [1, *(each.shape[2] for each in tensors)]
    return state, State(state.sites, tensors, [np.full(n, n**-0.5) for n in extents]), notes

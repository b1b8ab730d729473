"""Two-site DMRG: a run from its start or checkpoint to its end."""

import functools
import logging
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
from hybridsched.apps.mps.rough import RoughState
from hybridsched.apps.mps.runs import is_true, progress_bar, wait_for
from hybridsched.apps.mps.schedule import Done, checked_schedule
from hybridsched.apps.mps.state import State
from hybridsched.apps.mps.sweeps import Sweeper

_log = logging.getLogger(__name__)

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
    host_limit: int | str | None = None,
    cluster: Any = None,
) -> tuple[float, State]:
    """The lowest energy among states with the charge of `state`, and the state that has it.

    `max_bond` and `noise` may list a value for each sweep, of which the last repeats. A single
    `max_bond` is reached by doubling. Sweeps end once both lists have, and a sweep has changed the
    energy by at most the share `tolerance`, and no bond's entropy by more than any
    `entropy_tolerance`. `lanczos_steps` fixes each update's products.

    `memory_limit` bounds the state, the environments and the work together on each device. What is
    needed last waits in host memory and, beyond `host_limit`, on disk. The rest is as in `tebd`.
    """
    arguments = dict(locals())
    if arguments.pop("cluster") is not None:
        return wait_for(
            on_cluster(cluster, dmrg, arguments, *estimate(arguments)), progress, "DMRG"
        )
    schedule, updates = checked_schedule(arguments), 2 * len(model) - 3
    calls = _CALLS * updates * schedule.likely_sweeps
    loop = hs.Loop("dmrg", device, calls, memory_limit=memory_limit, host_limit=host_limit)
    devices = Devices(loop, device, memory_limit, keeper=loop)
    shared = {name: getattr(schedule, name) for name in ("max_bond", "cutoff", "noise")}
    file = Checkpoint(checkpoint, checkpoint_s, model, state, {"method": "dmrg", **shared})
    working, notes = file.read(_FIELDS) or (state, {key: [] for key in _FIELDS})
    history, entropy, records = (
        list(map(Done._make, notes["history"])),
        notes["entropy"],
        notes["records"],
    )
    sweeper = Sweeper(model.mpo(), _tensors(working), devices)

    def made(run: Any = None) -> State:
        tensors, dropped = (
            tuple(sweeper.tensors),
            history[-1].discarded if history else state.discarded,
        )
        return RoughState(model.sites, lambda: tensors, state.time, dropped, run, devices)

    def offer() -> None:
        notes = {"history": list(history), "entropy": entropy}
        file.offer(functools.partial(_snapshot, made(), [*sweeper.tensors], notes), records)

    if not history:
        offer()
        file.write()  # so that a folder that is missing is known at once
    with file.written_at_end(), progress_bar(progress, "DMRG", updates) as show:
        while len(history) < sweeps and not schedule.is_settled(history):
            plan = schedule.plan(len(history), sweeper.bond)
            outcome = sweeper.sweep(plan, functools.partial(show, _remark(history)))
            change = outcome.energy - history[-1].energy if history else None
            drift = float(np.abs(np.subtract(outcome.entropy, entropy or 0)).max())
            bond, entropy = sweeper.bond, outcome.entropy
            history.append(
                Done(outcome.energy, outcome.discarded, drift, schedule.is_final(plan, bond))
            )
            facts = plan.number, outcome.energy, change, bond, outcome.discarded, plan.noise
            stops = callback is not None and is_true(callback(Sweep(*facts, made(), records)))
            offer()
            if stops:
                break
        else:
            if tolerance and sweeps > 1 and not schedule.is_settled(history):
                _log.warning("DMRG has not converged in %d sweeps", len(history))
    return history[-1].energy, made(devices.record(schedule.is_settled(history), records))


def estimate(arguments: dict[str, Any]) -> tuple[float, float]:
    """Checks all of `dmrg`'s arguments, and gives a run's multiply-adds and seconds in Python."""
    schedule, model = checked_schedule(arguments), arguments["model"]
    hs.Loop(
        "dmrg", "cpu", memory_limit=arguments["memory_limit"], host_limit=arguments["host_limit"]
    )
    updates = 2 * len(model) * schedule.likely_sweeps
    side = min(schedule.last_bond, 4 ** min(len(model) // 2, 10)) * model.sites[0].dimension
    return 20.0 * updates * side**3, updates * _UPDATE_S


def _remark(history: Sequence[Done]) -> str:
    return f"sweep {len(history) + 1}" + (f", from {history[-1].energy:.12g}" if history else "")


def _tensors(state: State) -> Sequence[hs.BlockTensor]:
    return state.rough() if isinstance(state, RoughState) else state.tensors


def _snapshot(
    state: State, tensors: Sequence[hs.BlockTensor], notes: Notes
) -> tuple[State, State, Notes]:
    """Sweeps need no Schmidt values, so the working state has equal ones."""
    extents = [1, *(each.shape[2] for each in tensors)]
    return state, State(state.sites, tensors, [np.full(n, n**-0.5) for n in extents]), notes

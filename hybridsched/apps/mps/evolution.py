"""TEBD: time evolution by layers of two-site gates."""

import functools
import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.checkpoints import Checkpoint, Notes
from hybridsched.apps.mps.devices import Devices, Need, Run, bond_work
from hybridsched.apps.mps.gates import ORDERS, gates_for, layer_shares
from hybridsched.apps.mps.jobs import on_cluster
from hybridsched.apps.mps.model import Model
from hybridsched.apps.mps.rough import RoughState
from hybridsched.apps.mps.runs import check_start, is_true, progress_bar, wait_for
from hybridsched.apps.mps.stacked import Stack, StackedState, stack_of
from hybridsched.apps.mps.state import State
from hybridsched.checks import finite, whole
from hybridsched.errors import InputError

_log = logging.getLogger(__name__)

MAX_STEPS = 10**9
LEAST_CUTOFF = 1e-28
"""Lighter vectors are rounding errors, which would widen even the bond that closes the ring."""
_SLACK = 1e-9  # of a step, within which the duration is a whole number of them
_LAYER_S = 4e-3
_SECTOR_WORK = 2000  # what a sector's many small blocks cost a core, in multiply-adds
_FIELDS = {"number": int, "elapsed": float, "pending": float, "records": list}


@dataclass(frozen=True, eq=False)
class Step:
    """What a callback is told. `bond` is the largest, and `discarded` the weight dropped so far."""

    number: int
    steps: int
    time: float
    bond: int
    discarded: float
    records: list[Any] = field(repr=False)
    _finish: Callable[[], State] = field(repr=False)

    @cached_property
    def state(self) -> State:
        """Reading it costs a layer of gates, and does not change the run."""
        return self._finish()


def tebd(
    model: Model,
    state: State,
    dt: float,
    t: float,
    max_bond: int | None = None,
    cutoff: float | None = 1e-12,
    *,
    order: int = 2,
    imaginary: bool = False,
    callback: Callable[[Step], Any] | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_s: float = 60.0,
    device: str = "auto",
    memory_limit: int | str | None = None,
    cluster: Any = None,
) -> State:
    """The normalised state after exp(-iHt), or after exp(-Ht) if `imaginary`, in steps of `dt`.

    Each truncation drops at most the weight `cutoff`, unless `max_bond` demands more. `callback`
    gets a `Step` after each step, and stops the run by returning True. `checkpoint` is written
    every `checkpoint_s` seconds and when the run ends; the same call resumes from it.
    """
    arguments = dict(locals())
    if arguments.pop("cluster") is not None:
        return wait_for(
            on_cluster(cluster, tebd, arguments, *estimate(arguments)), progress, "TEBD"
        )
    settings = _checked(arguments)
    shares, dt, t = layer_shares(order), settings.dt, settings.t
    layers = (len(shares) - 1) * _count(t, dt)
    loop = hs.Loop("cooling" if imaginary else "tebd", device, 4 * layers)
    devices = Devices(loop, device, memory_limit)
    shared = {key: value for key, value in vars(settings).items() if key != "t"}
    file = Checkpoint(checkpoint, checkpoint_s, model, state, {"method": "tebd", **shared})
    working, notes = file.read(_FIELDS) or (state, {})
    evolver = _Evolver(model, working, settings, devices, state.time)
    counts = [notes.get(key, _FIELDS[key]()) for key in ("number", "elapsed", "pending")]
    point, records = _Point(evolver.start, working.discarded, *counts), notes.get("records", [])
    if (point.elapsed - t) / dt > _SLACK:
        raise InputError(f"{checkpoint} has already come to {point.elapsed:g}, beyond t = {t:g}")
    first, origin = point.number, point.elapsed
    steps = first + _count(t - origin, dt)
    file.offer(functools.partial(evolver.snapshot, point), records)
    if not notes:
        file.write()  # so that a folder that is missing is known at once
    with file.written_at_end(), progress_bar(progress, "TEBD", steps) as show:
        for done in range(first + 1, steps + 1):
            elapsed = t if done == steps else origin + (done - first) * dt
            length = elapsed - point.elapsed
            point = evolver.step(point, shares, dt if length / dt > 1 - _SLACK else length)
            point = replace(point, number=done, elapsed=elapsed)
            stops = False
            if callback is not None or progress:
                step = evolver.told(point, steps, records)
                show(f"t {step.time:g}, bond {step.bond}, discarded {step.discarded:.1e}", done)
                stops = callback is not None and is_true(callback(step))
            file.offer(functools.partial(evolver.snapshot, point), records)
            if stops:
                break
    closed = evolver.closed(point)
    return evolver.state(closed, devices.record(None, records))


def estimate(arguments: dict[str, Any]) -> tuple[float, float]:
    """Checks all of `tebd`'s arguments, and gives a run's multiply-adds and seconds in Python."""
    settings, model = _checked(arguments), arguments["model"]
    layers = (len(layer_shares(settings.order)) - 1) * _count(settings.t, settings.dt)
    side = min(settings.max_bond or 256, 2 ** min(len(model) // 2, 20)) * model.sites[0].dimension
    return 10.0 * layers * len(model) * side**3, layers * _LAYER_S


@dataclass(frozen=True)
class _Settings:
    dt: float
    t: float
    max_bond: int | None
    cutoff: float
    order: int
    imaginary: bool


@dataclass(frozen=True, eq=False)
class _Point:
    """A step's last layer waits to be merged with the next one's first; `pending` is its length."""

    stack: Stack
    discarded: float
    number: int
    elapsed: float
    pending: float


class _Evolver:
    def __init__(
        self, model: Model, state: State, settings: _Settings, devices: Devices, time: float
    ) -> None:
        self._settings, self._devices, self._time = settings, devices, time
        rate = -1.0 if settings.imaginary else -1j
        self.start = stack_of(state, np.result_type(rate, model.dtype, state.dtype))
        self._gates = gates_for(self.start.ring, model.bond_hamiltonians(), rate)
        self._is_unitary = _is_hermitian(model) and not settings.imaginary
        self._states = max(site.dimension for site in model.sites)
        self._closed: tuple[_Point, _Point] | None = None

    def step(self, point: _Point, shares: list[float], length: float) -> _Point:
        for layer, share in enumerate(shares[:-1]):
            point = self._layer(point, layer % 2, share * length + point.pending)
        return replace(point, pending=shares[-1] * length)

    def closed(self, point: _Point) -> _Point:
        if not point.pending:
            return point
        if self._closed is None or self._closed[0] is not point:
            self._closed = point, self._layer(point, 0, point.pending)
        return self._closed[1]

    def state(self, point: _Point, run: Run | None = None, as_it_is: bool = False) -> State:
        time = self._time + point.elapsed * (not self._settings.imaginary)
        facts, devices = (time, point.discarded, run), self._devices
        if self._is_unitary or as_it_is:
            device = "cpu" if devices.side == "cpu" else devices.device
            return StackedState(point.stack, *facts, device, devices.memory_limit)
        return RoughState(point.stack.ring.sites, point.stack.chain, *facts, devices)

    def told(self, point: _Point, steps: int, records: list[Any]) -> Step:
        time = self._time * (not self._settings.imaginary) + point.elapsed
        facts = time, point.stack.bond, point.discarded, records
        return Step(point.number, steps, *facts, lambda: self.state(self.closed(point)))

    def snapshot(self, point: _Point) -> tuple[State, State, Notes]:
        notes = {"number": point.number, "elapsed": point.elapsed, "pending": point.pending}
        working = self.state(point, as_it_is=True)
        return self.state(self.closed(point)), working, notes

    def _layer(self, point: _Point, parity: int, duration: float) -> _Point:
        """The left tensors are projections of the pairs, so no Schmidt value is ever divided by."""
        stack, devices, settings = point.stack, self._devices, self._settings
        left, right, gate = *stack.tensors[:: 1 - 2 * parity], self._gates.layer(parity, duration)
        bonds = left.legs[0]

        def update() -> Any:
            return devices.compress(
                devices.contract("asb,btc,uvst->auvc", left, right, gate),
                *(2, settings.max_bond, settings.cutoff),
                weights=stack.schmidt[parity],
                normalise=True,
                groups=0,
            )

        with devices.step(bond_work(bonds, self._states) + _SECTOR_WORK * len(bonds.sizes)):
            left, values, right, discarded = devices.with_room(Need((), tuple, 0, 0), update)
        if len(np.unique(right.legs[0].charges[:, 0])) < stack.ring.count // 2:
            raise InputError(f"a step of {settings.dt:g} leaves nothing of the state; shorten dt")
        tensors, schmidt = (left, right), (stack.schmidt[parity], values)
        stack = Stack(stack.ring, tensors[:: 1 - 2 * parity], schmidt[:: 1 - 2 * parity])
        return replace(point, stack=stack, discarded=point.discarded + discarded.sum(), pending=0.0)


def _checked(given: dict[str, Any]) -> _Settings:
    check_start(given["model"], given["state"], given["callback"], "TEBD")
    dt, t, order = finite(given["dt"], "dt"), finite(given["t"], "t"), given["order"]
    if dt == 0 or t / dt < 0 or (dt < 0 and given["imaginary"]):
        raise InputError(
            f"dt and t must be positive, or in real time both negative, not {dt:g} and {t:g}"
        )
    if t / dt > MAX_STEPS:
        raise InputError(f"t / dt is {t / dt:.3g} steps; the limit is {MAX_STEPS:,}")
    if order not in ORDERS:
        raise InputError(f"order must be 2 or 4, not {order!r:.80}")
    max_bond = None if given["max_bond"] is None else whole(given["max_bond"], "max_bond", 1)
    cutoff = 0 if given["cutoff"] is None else finite(given["cutoff"], "cutoff", 0, 1)
    finite(given["checkpoint_s"], "checkpoint_s", 0)
    given["model"].bond_hamiltonians()
    return _Settings(
        dt, t, max_bond, max(cutoff, LEAST_CUTOFF), int(order), bool(given["imaginary"])
    )


def _count(duration: float, dt: float) -> int:
    return max(math.ceil(duration / dt - _SLACK), 0)


def _is_hermitian(model: Model) -> bool:
    try:
        model.check_hermitian()
    except InputError as error:
        _log.warning("the evolution does not keep the norm, which TEBD restores: %s", error)
        return False
    return True

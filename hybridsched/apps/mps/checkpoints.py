"""A run's file: a saved state that `load` reads, and what the run needs to go on from it."""

import json
import os
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

import numpy as np

from hybridsched.apps.mps.files import (
    read_entries,
    state_entries,
    state_from_entries,
    write_entries,
)
from hybridsched.apps.mps.model import Model
from hybridsched.apps.mps.state import State
from hybridsched.errors import InputError

VERSION = 1
_NOTES, _WORKING, _START = "checkpoint", "working_", "initial state"
_LIKENESS = 1e-4

Notes = dict[str, Any]
Snapshot = Callable[[], tuple[State, State, Notes]]
"""Gives the state for users, the one that the run works on, and how far it has come."""


class Checkpoint:
    """A run resumes only one with the same model, initial state and `settings`."""

    def __init__(
        self, path: Any, interval_s: float, model: Model, state: State, settings: Notes
    ) -> None:
        if not (path is None or isinstance(path, str | os.PathLike)):
            raise InputError(f"checkpoint must be a file's path, not {path!r:.80}")
        self._path, self._interval_s = path, interval_s
        if path is not None:
            self._identity: Notes = settings | {
                "model": model.fingerprint(),
                _START: _likeness(state),
            }
        self._written_at = monotonic()
        self._waiting: Snapshot | None = None

    def read(self, fields: Mapping[str, Any]) -> tuple[State, Notes] | None:
        """The working state and the notes, which must have `fields` of these types; or None."""
        if self._path is None or not os.path.exists(self._path):
            return None
        entries, name = read_entries(self._path), os.fspath(self._path)
        if _NOTES not in entries:
            raise InputError(
                f"{name} is no checkpoint, and would be overwritten; name another file"
            )
        try:
            notes = json.loads(entries[_NOTES].tobytes())
            version, identity = notes["version"], dict(notes["identity"])
            is_whole = all(isinstance(notes.get(key), kind) for key, kind in fields.items())
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"the notes of checkpoint {name} are damaged: {error!r:.80}") from None
        if version != VERSION:
            raise InputError(f"{name} is a checkpoint of version {version!r:.20}, not {VERSION}")
        for key, value in self._identity.items():
            if not (
                _is_like(identity.get(key), value) if key == _START else identity.get(key) == value
            ):
                shown = (
                    ""
                    if key in ("model", _START)
                    else f" ({identity.get(key)!r:.80}, not {value!r})"
                )
                raise InputError(
                    f"{name} is the checkpoint of a run with another {key}{shown}; "
                    "repeat that run's call, or name another file"
                )
        if not is_whole:
            raise InputError(f"the notes of checkpoint {name} lack one of {', '.join(fields)}")
        return state_from_entries(entries, _WORKING), notes

    def offer(self, snapshot: Snapshot) -> None:
        """It is written if the time has come, and else kept for `write`."""
        self._waiting = snapshot
        if monotonic() - self._written_at >= self._interval_s:
            self.write()

    def write(self) -> None:
        snapshot, self._waiting = self._waiting, None
        if self._path is None or snapshot is None:
            return
        shown, working, notes = snapshot()
        try:
            text = json.dumps(
                {"version": VERSION, "identity": self._identity, **notes}, default=_plain
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"a checkpoint holds only records that suit JSON: {error}") from None
        entries = state_entries(shown) | state_entries(working, _WORKING)
        write_entries(self._path, entries | {_NOTES: np.frombuffer(text.encode(), np.uint8)})
        self._written_at = monotonic()


def _likeness(state: State) -> list[float]:
    """Local properties. A script that is run again may make its state in another gauge."""
    values = np.concatenate([each.ravel() for each in state._densities()])
    return [*values.real.tolist(), *values.imag.tolist(), *state.entropy().tolist()]


def _is_like(stored: Any, likeness: list[float]) -> bool:
    is_list = isinstance(stored, list) and all(isinstance(each, float) for each in stored)
    return is_list and len(stored) == len(likeness) and np.allclose(stored, likeness, 0, _LIKENESS)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"one is of type {type(value).__name__}")

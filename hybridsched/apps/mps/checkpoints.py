"""A run's file: a saved state that `load` reads, and what the run needs to go on from it."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np

from hybridsched.apps.mps import files
from hybridsched.apps.mps.model import Model
from hybridsched.apps.mps.sites import Array
from hybridsched.apps.mps.state import State
from hybridsched.errors import InputError

VERSION = 1
_NOTES, _WORKING, _INITIAL = "checkpoint", "working_", "initial_"
_COMPLEX = "complex number"
_INFIDELITY = 1e-8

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
        self._path, self._interval_s, self._initial = path, interval_s, state
        self._identity = settings | {"model": path and model.fingerprint()}
        self._written_at = monotonic()
        self._waiting: Snapshot | None = None
        self._records: list[Any] = []

    def read(self, fields: Mapping[str, Any]) -> tuple[State, Notes] | None:
        """The working state and the notes, which must have `fields` of these types; or None."""
        if self._path is None or not os.path.exists(self._path):
            return None
        entries, name = files.read_entries(self._path), os.fspath(self._path)
        if _NOTES not in entries:
            raise InputError(f"{name} is no checkpoint, and would be overwritten; name another")
        try:
            notes = json.loads(entries[_NOTES].tobytes(), object_hook=_decoded)
            version, identity = notes["version"], dict(notes["identity"])
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"the notes of checkpoint {name} are damaged: {error!r:.80}") from None
        if version != VERSION:
            raise InputError(f"{name} is a checkpoint of version {version!r:.20}, not {VERSION}")
        if found := self._difference(identity, entries):
            raise InputError(
                f"{name} is the checkpoint of a run with another {found}; "
                "repeat that run's call, or name another file"
            )
        if not all(isinstance(notes.get(key), kind) for key, kind in fields.items()):
            raise InputError(f"the notes of checkpoint {name} lack one of {', '.join(fields)}")
        return files.state_from_entries(entries, _WORKING), notes

    def offer(self, snapshot: Snapshot, records: list[Any]) -> None:
        """It is written if the time has come, and else kept for `write`."""
        if self._path is None:
            return
        _encoded(records[len(self._records) :])  # so that a bad one is refused at once
        self._waiting, self._records = snapshot, list(records)
        if monotonic() - self._written_at >= self._interval_s:
            self.write()

    def write(self) -> None:
        snapshot, self._waiting = self._waiting, None
        if snapshot is None or self._path is None:
            return
        shown, working, notes = snapshot()
        notes = {"version": VERSION, "identity": self._identity, **notes, "records": self._records}
        entries = files.state_entries(shown) | files.state_entries(working, _WORKING)
        entries |= self._initial_entries | {_NOTES: np.frombuffer(_encoded(notes), np.uint8)}
        files.write_entries(self._path, entries)
        self._written_at = monotonic()

    @contextlib.contextmanager
    def written_at_end(self) -> Iterator[None]:
        """Also after an error or an interrupt, which a failure to write must not hide."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):
                self.write()
            raise
        self.write()

    @cached_property
    def _initial_entries(self) -> dict[str, Array]:
        return files.state_entries(self._initial, _INITIAL)

    def _difference(self, identity: Notes, entries: Mapping[str, Array]) -> str | None:
        """States are compared by overlap: a script run again may make its own in another gauge."""
        for key, value in self._identity.items():
            if (stored := identity.get(key)) != value:
                return key if key == "model" else f"{key} ({stored!r:.80}, not {value!r:.80})"
        ours, theirs = self._initial, files.state_from_entries(entries, _INITIAL)
        both, *own = (
            abs(a.overlap(b)) for a, b in ((ours, theirs), (ours, ours), (theirs, theirs))
        )
        return None if both / own[0] * both >= (1 - _INFIDELITY) * own[1] else "initial state"


def _encoded(value: Any) -> bytes:
    try:
        return json.dumps(value, default=_plain).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"a checkpoint holds only records that suit JSON: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, complex):
        return {_COMPLEX: [value.real, value.imag]}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"one is of type {type(value).__name__}")


def _decoded(pairs: dict[str, Any]) -> Any:
    return complex(*pairs[_COMPLEX]) if pairs.keys() == {_COMPLEX} else pairs

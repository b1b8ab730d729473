"""The callbacks that record a run. They may run on a worker, so their rows are plain JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hybridsched.apps import mps
from hybridsched.cli.output import as_json
from hybridsched.errors import InputError

Row = dict[str, Any]
_ALWAYS = ("time", "bond", "discarded", "entropy")


@dataclass(frozen=True)
class Observer:
    model: mps.Model
    names: Sequence[str]
    device: str
    memory_limit: str | None
    every: int = 1

    def check(self) -> None:
        for name in self.names:
            try:
                if name not in ("energy", "variance", "entropy"):
                    self.model.sites[0].operator(name)
            except InputError as error:
                raise InputError(f"--observe: {error}") from None

    def measure(self, state: mps.State) -> Row:
        row: Row = {"bond": max(state.bonds), "discarded": state.discarded}
        for name in self.names:
            if name in ("energy", "variance"):
                where = {"device": self.device, "memory_limit": self.memory_limit}
                row[name] = as_json(getattr(state, name)(self.model, **where))
            elif name != "entropy":
                row[name] = as_json(state.expect(name).tolist())
        return row | {"entropy": state.entropy().tolist()}

    def __call__(self, step: Any) -> None:
        self.check_rows(step.records)
        if step.number % self.every == 0 or step.number == step.steps:
            step.records.append(self.at(step.time, step.state))

    def at(self, time: float, state: mps.State) -> Row:
        return {"time": float(f"{time:.14g}"), **self.measure(state)}

    def check_rows(self, rows: Sequence[Any]) -> None:
        """Those of a checkpoint cannot be measured again."""
        if rows and not (isinstance(rows[0], dict) and rows[0].keys() == {*_ALWAYS, *self.names}):
            found = [x for x in rows[0] if x not in _ALWAYS] if isinstance(rows[0], dict) else []
            raise InputError(
                f"the checkpoint's run observed {', '.join(found) or 'nothing'}; "
                "give the same --observe, or another --checkpoint"
            )


def record_sweep(sweep: Any) -> None:
    names = ("energy", "change", "bond", "discarded", "noise")
    sweep.records.append({"sweep": sweep.number} | {x: as_json(getattr(sweep, x)) for x in names})

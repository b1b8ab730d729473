"""From the options to a model and an initial state for each combination of their values."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridsched.apps import mps
from hybridsched.errors import InputError

MOST_CASES = 10_000
_MODELS = {
    "xxz": {"jz": 1.0, "jxy": 1.0, "field": 0.0, "spin": 0.5},
    "hubbard": {"u": 4.0, "hopping": 1.0, "mu": 0.0, "width": 1},
}
_OF_RUNS = ("dt", "max_bond")
_WHOLE = ("sites", "width", "max_bond")


@dataclass(frozen=True)
class Case:
    parameters: Mapping[str, Any]
    swept: Mapping[str, float]
    """Those that differ between the cases."""
    model: mps.Model
    state: mps.State

    @property
    def name(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.swept.items())

    @property
    def arguments(self) -> dict[str, Any]:
        own = {name: self.parameters[name] for name in _OF_RUNS if name in self.parameters}
        return {"model": self.model, "state": self.state, **own}

    def own(self, path: Path) -> Path:
        """A file for this case alone."""
        return path.with_name(f"{path.stem}-{self.name}{path.suffix}") if self.swept else path


def build(
    model: str, options: Mapping[str, Sequence[str] | None], conserve: bool, state: str
) -> list[Case]:
    if model not in _MODELS:
        raise InputError(f"--model must be {' or '.join(_MODELS)}, not {model!r:.80}")
    saved = mps.load(state) if os.path.isfile(state) or state.lower().endswith(".npz") else None
    defaults = {"sites": len(saved) if saved else 100, **_MODELS[model], "max_bond": 100}
    values = {name: [value] for name, value in defaults.items()}
    for name, texts in options.items():
        if not texts:
            continue
        if name not in defaults and name not in _OF_RUNS:
            raise InputError(f"{_flag(name)} is no option of --model {model}")
        values[name] = numbers(name, texts)
        if len(set(values[name])) < len(values[name]):
            raise InputError(f"{_flag(name)} has the same value twice")
    if (count := math.prod(map(len, values.values()))) > MOST_CASES:
        raise InputError(f"these values make {count:,} runs; a sweep has at most {MOST_CASES:,}")
    cases = []
    for combination in itertools.product(*values.values()):
        chosen = dict(zip(values, combination))
        made = _model(model, chosen, conserve)
        start = saved or _product_state(made, state, int(chosen.get("width", 1)))
        start.check_fits(made)
        swept = {name: value for name, value in chosen.items() if len(values[name]) > 1}
        parameters = {"model": model, **chosen, "conserve": conserve, "state": state}
        cases.append(Case(parameters, swept, made, start))
    return cases


def numbers(name: str, texts: Sequence[str]) -> list[float]:
    values: list[float] = []
    for text in ",".join(texts).split(","):
        try:
            values.append(int(text) if name in _WHOLE else float(text))
        except ValueError:
            kind = "whole numbers" if name in _WHOLE else "numbers"
            raise InputError(f"{_flag(name)} takes {kind}, not {text!r:.80}") from None
        if name not in _WHOLE and not math.isfinite(values[-1]):
            raise InputError(f"{_flag(name)} takes finite numbers, not {text!r}")
    return values


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _model(model: str, chosen: Mapping[str, Any], conserve: bool) -> mps.Model:
    keywords = {name: chosen[name] for name in _MODELS[model]}
    if not conserve:
        keywords["conserve"] = None
    if model == "xxz":
        return mps.xxz(chosen["sites"], **keywords)
    keywords["t"] = keywords.pop("hopping")
    return mps.hubbard(chosen["sites"], **keywords)


def _product_state(model: mps.Model, text: str, width: int) -> mps.State:
    sites = range(len(model))
    if text.lower() in ("neel", "néel"):
        names = [("up", "down")[sum(divmod(i, width)) % 2] for i in sites]
    elif text.lower() == "domain-wall":
        names = ["up" if i < len(sites) // 2 else "down" for i in sites]
    else:
        names = [name.strip() for name in text.split(",")]
    try:
        return mps.product_state(model, names)
    except InputError as error:
        raise InputError(f"--state {text:.80} is neither a file nor a pattern: {error}") from None

"""Draws the results of runs: a panel for each quantity."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hybridsched.cli import figures
from hybridsched.cli.mps.tables import Result, number

_NOT_DRAWN = ("time", "bond", "discarded", "converged", "sweeps")
_COLUMNS, _MOST_NAMED = 3, 12


def draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    done = [each for each in results if each.rows]
    names = [name for name in done[0].rows[0] if name not in _NOT_DRAWN]
    columns = min(len(names), _COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = Figure((4.8 * columns, 3.8 * rows), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place)
        (_evolution if done[0].sweeps is None else _ground_states)(axes, done, name)
        if 1 < len(axes.get_legend_handles_labels()[0]) <= _MOST_NAMED:
            axes.legend(fontsize="small")
    figures.save(figure, path)


def _evolution(axes: Any, results: Sequence[Result], name: str) -> None:
    """One run as a map over the chain and time; several as lines for the chain's centre."""
    for each in results:
        times, (values, label) = [row["time"] for row in each.rows], _real(name, each.rows)
        if values.ndim == 2 and len(results) == 1:
            reach = abs(values).max() or 1.0
            signed = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach} if values.min() < 0 else {}
            mesh = axes.pcolormesh(range(values.shape[1]), times, values, rasterized=True, **signed)
            axes.figure.colorbar(mesh)
            axes.set(xlabel=_along(name), ylabel="time", title=label)
            return
        if values.ndim == 2:
            values, label = values[:, values.shape[1] // 2], f"central {label}"
        axes.plot(times, values, label=each.case.name)
        axes.set(xlabel="time", title=label)


def _ground_states(axes: Any, results: Sequence[Result], name: str) -> None:
    """Values along the chain; a number against the first swept parameter, or the sweeps."""
    results = [each for each in results if name in each.rows[0]]
    first = results[0]
    if isinstance(first.rows[0][name], list):
        for each in results:
            values, label = _real(name, each.rows)
            axes.plot(values[0], ".-", label=each.case.name)
            axes.set(xlabel=_along(name), title=label)
    elif first.case.swept:
        across, *others = first.case.swept
        lines: dict[str, list[tuple[float, float]]] = {}
        for each in results:
            label = ",".join(f"{other}={each.case.swept[other]}" for other in others)
            lines.setdefault(label, []).append((each.case.swept[across], each.rows[0][name]))
        for label, points in lines.items():
            axes.plot(*zip(*sorted(points)), "o-", label=label)
        axes.set(xlabel=across, title=name)
    else:
        sweeps = first.sweeps or ()
        points = [(row["sweep"], row[name]) for row in sweeps if name in row]
        axes.plot(*zip(*points or [(len(sweeps), first.rows[0][name])]), "o-")
        axes.set(xlabel="sweep", title=name)


def _real(name: str, rows: Sequence[Any]) -> tuple[Any, str]:
    found = [row[name] for row in rows]
    values = np.array([list(map(number, x)) if isinstance(x, list) else number(x) for x in found])
    return values.real, f"Re {name}" if values.dtype.kind == "c" else name


def _along(name: str) -> str:
    return "bond" if name == "entropy" else "site"

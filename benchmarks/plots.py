"""Draws the rows of a run: `python -m benchmarks.plots RESULTS.json FOLDER`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

_BETTER, _WORSE = "#2a7ab0", "#c8553d"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "hybridsched", "font.size": 9}
_OWN_PLOTS = {
    "gradients_on_gpu": ("gradients", "All gradients, over the time of the network"),
    "quimb_scripts": ("quimb", "Speed-up over quimb's better backend"),
}


def main(results: str, folder: str) -> None:
    rows = json.loads(Path(results).read_text())["rows"]
    with rc_context(_STYLE):
        for benchmark, (name, title) in _OWN_PLOTS.items():
            if own := [row for row in rows if row["benchmark"] == benchmark]:
                _bars(own, title).savefig(Path(folder, f"{name}.svg"), metadata={"Date": None})


def _bars(rows: Sequence[dict[str, Any]], title: str) -> Figure:
    """With the target's floor and aim, which all rows share."""
    figure = Figure((7.5, 1 + 0.26 * len(rows)), layout="constrained")
    axes, target = figure.subplots(), rows[0]["target"]
    colours = [_WORSE if row["verdict"] == "MISSED" else _BETTER for row in rows]
    bars = axes.barh(range(len(rows)), [row["figure"] for row in rows], color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=3, bbox={"color": "white", "pad": 0})
    axes.set_yticks(range(len(rows)), [row["case"].strip() for row in rows])
    for name, style in (("floor", "-"), ("aim", ":")):
        label = f"{name}, {target[name]}"
        axes.axvline(target[name], color="grey", linestyle=style, label=label, zorder=0)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(title)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


if __name__ == "__main__":
    main(*sys.argv[1:])

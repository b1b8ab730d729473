"""The look that all plots share.

Bokeh reads titles, axis labels and label overrides as TeX, so users' text goes only into
data columns and factors, which ticks and tooltips show as they are.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from bokeh.core.properties import validate
from bokeh.models import ColumnDataSource, CustomJSTickFormatter, HoverTool
from bokeh.plotting import figure

_INK, _RULE = "#444444", "#cccccc"
_SECONDS = """
const [scale, unit] = tick >= 1 || tick <= 0 ? [1, "s"] : tick >= 1e-3 ? [1e3, "ms"] : [1e6, "us"]
return `${+(tick * scale).toPrecision(6)} ${unit}`
"""


def new_plot(height: int, tools: str = "", **keywords: Any) -> Any:
    plot: Any = figure(
        height=height,
        sizing_mode="stretch_width",
        tools=tools,
        toolbar_location="right" if tools else None,
        outline_line_color=None,
        **keywords,
    )
    plot.toolbar.autohide = True
    plot.grid.grid_line_color = "#eeeeee"
    for axis in plot.axis:
        axis.update(
            axis_line_color=_RULE,
            major_tick_line_color=_RULE,
            major_tick_in=0,
            minor_tick_line_color=None,
            major_label_text_color=_INK,
            axis_label_text_color=_INK,
            axis_label_text_font_style="normal",
        )
    return plot


def seconds_ticks() -> CustomJSTickFormatter:
    return CustomJSTickFormatter(code=_SECONDS)


def add_hover(plot: Any, renderer: Any, *columns: str) -> None:
    tooltips = [(column.replace("_", " "), f"@{column}") for column in columns]
    plot.add_tools(HoverTool(renderers=[renderer], tooltips=tooltips, visible=False, limit=3))


def new_source(*columns: str) -> ColumnDataSource:
    return ColumnDataSource({column: [] for column in columns})


def as_columns(source: ColumnDataSource, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Arrays travel as bytes, which is much quicker than lists."""
    columns = {name: [row[name] for row in rows] for name in source.data}
    return {k: np.array(v) if v and isinstance(v[0], float) else v for k, v in columns.items()}


def fill(source: ColumnDataSource, rows: Sequence[Mapping[str, Any]]) -> None:
    with validate(False):
        source.data = as_columns(source, rows)

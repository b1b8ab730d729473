"""A job's tasks, coloured by device."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bokeh.models import Range1d, TapTool

from hybridsched.model.units import format_seconds
from hybridsched.runtime.display.layout import Layout, Node, Wire, lay_out
from hybridsched.runtime.display.text import shortened
from hybridsched.service.dashboard import plots
from hybridsched.service.records import TaskInfo

_TOLD = ("task", "device", "state", "predicted", "actual", "why_not_elsewhere")
_MOST_REASONS = 4


@dataclass(frozen=True)
class Graph:
    layout: Layout
    nodes: list[dict[str, Any]]
    edges: list[dict[str, float]]
    result: dict[str, float]


def graph_of(tasks: Sequence[TaskInfo], has_ended: bool = False) -> Graph:
    """It flows down to the result, or to the right if it is longer than wide."""
    layout = lay_out([Wire(x.device, x.kind, x.reads, x.makes) for x in tasks])
    flows_down = layout.widest > layout.layers
    places = [*((x.place, x.layer) for x in layout.nodes), (0.5, 1.0)]
    points = [(x, 0.08 + 0.84 * y) if flows_down else (0.03 + 0.94 * y, x) for x, y in places]
    across, down = max(layout.widest, layout.layers, 1), min(layout.widest, layout.layers) or 1
    size = max(min((700 if flows_down else 450) / across, 220 / down, 22.0), 7.0)
    nodes = [
        {"x": x, "y": y, "size": size, **_described(node, tasks, has_ended)}
        for node, (x, y) in zip(layout.nodes, points)
    ]
    pairs = [*layout.edges, *((node, -1) for node in layout.last)]
    edges = [dict(zip(("x0", "y0", "x1", "y1"), points[a] + points[b])) for a, b in pairs]
    return Graph(layout, nodes, edges, dict(zip("xy", points[-1])))


def state_of(task: TaskInfo, has_ended: bool) -> str:
    """The record of a job that was cut short has its tasks as they were just before."""
    return "not done" if has_ended and task.state in ("waiting", "running") else task.state


class GraphPlot:
    def __init__(self, height: int, on_choice: Callable[[], None] | None = None) -> None:
        self._nodes = plots.new_source("x", "y", "size", "marker", "colour", "fill", *_TOLD)
        self._edges = plots.new_source("x0", "y0", "x1", "y1")
        self._result = plots.new_source("x", "y")
        self._graph = graph_of([])
        self.plot = plot = plots.new_plot(
            height,
            "pan,box_zoom,wheel_zoom,reset",
            x_range=Range1d(start=-0.01, end=1.01),
            y_range=Range1d(start=1.01, end=-0.01),
        )
        plot.axis.visible = plot.grid.visible = False
        plot.segment("x0", "y0", "x1", "y1", color="#999999", alpha=0.45, source=self._edges)
        plot.scatter("x", "y", size=13, marker="square", color="#444444", source=self._result)
        nodes = plot.scatter(
            "x",
            "y",
            size="size",
            marker="marker",
            line_color="colour",
            fill_color="fill",
            line_width=1.5,
            nonselection_alpha=0.35,
            source=self._nodes,
        )
        plots.add_hover(plot, nodes, *_TOLD)
        if on_choice:
            plot.add_tools(TapTool(renderers=[nodes], visible=False))
            self._nodes.selected.on_change("indices", lambda attr, old, new: on_choice())

    def chosen(self) -> list[int]:
        """The tasks of the nodes that were clicked."""
        nodes = self._graph.layout.nodes
        return [x for i in self._nodes.selected.indices if i < len(nodes) for x in nodes[i].tasks]

    def draw(self, graph: Graph, colours: Mapping[str, str]) -> None:
        drawn, self._graph = self._graph, graph
        if len(graph.nodes) != len(drawn.nodes):
            self._nodes.selected.indices = []
        if graph.edges != drawn.edges:
            plots.fill(self._edges, graph.edges)
            plots.fill(self._result, [graph.result])
        if graph.nodes != drawn.nodes:
            plots.fill(self._nodes, [x | _look(x["state"], colours[x["on"]]) for x in graph.nodes])


def _look(state: str, colour: str) -> dict[str, str]:
    return {
        "colour": colour,
        "fill": "#ffffff" if state in ("waiting", "not done") else colour,
        "marker": "triangle" if state == "running" else "circle",
    }


def _described(node: Node, tasks: Sequence[TaskInfo], has_ended: bool) -> dict[str, str]:
    group = [tasks[number] for number in node.tasks]
    first, states = group[0], {state_of(task, has_ended) for task in group}
    actual = [task.actual_s for task in group if task.actual_s is not None]
    reasons = itertools.islice(first.rejected.items(), _MOST_REASONS)
    others = f" and {len(group) - 1:,} more" if len(group) > 1 else ""
    if len(states) == 1:
        [state] = states
    elif "not done" in states:
        state = "not done"
    else:
        state = "running" if states & {"waiting", "running"} else "done"
    return {
        "task": f"{node.tasks[0]}: {shortened(first.name, 80)}{others}",
        "on": first.device,
        "device": shortened(first.device, 80)
        + " and others" * (len({x.device for x in group}) > 1),
        "state": state,
        "predicted": format_seconds(sum(task.predicted_s for task in group)),
        "actual": format_seconds(sum(actual)) if actual else "–",
        "why_not_elsewhere": shortened("; ".join(f"{x}: {why}" for x, why in reasons), 300) or "–",
    }

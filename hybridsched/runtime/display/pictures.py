"""Inline SVG of bounded size: a contraction's tree, a graph of tasks, a timeline and a share."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from markupsafe import Markup

from hybridsched.model.units import format_seconds
from hybridsched.runtime.display.bars import Bars
from hybridsched.runtime.display.colours import GREY
from hybridsched.runtime.display.layout import Wire, lay_out
from hybridsched.runtime.display.markup import tag
from hybridsched.runtime.display.text import shortened

_WIDTH, _MARGIN, _MOST_HEIGHT = 720, 14, 320
_MOST_STEPS = 100
_ROW, _LABELS = 18, 190

Point = tuple[float, float]


class Mark(NamedTuple):
    """How a step or a task is drawn."""

    colour: str
    seconds: float
    title: str
    is_done: bool = True


def tree(wires: Sequence[Wire], marks: Sequence[Mark]) -> Markup:
    """The last step is at the top. Of a large tree, the quickest subtrees are one square each."""
    makers = {wire.makes: step for step, wire in enumerate(wires)}
    under = [[makers.get(array) for array in wire.reads] for wire in wires]
    total_s: list[float] = []
    for mark, children in zip(marks, under):
        total_s.append(mark.seconds + sum(total_s[x] for x in children if x is not None))
    shown, waiting = set[int](), [(0.0, len(wires) - 1)]
    while waiting and len(shown) < _MOST_STEPS:
        shown.add(step := heapq.heappop(waiting)[1])
        for child in (x for x in under[step] if x is not None):
            heapq.heappush(waiting, (-total_s[child], child))
    nodes: list[tuple[int | None, float, int]] = []  # the step, its column and its level
    edges: list[tuple[int, int]] = []
    leaves = 0

    def place(step: int | None) -> int:
        nonlocal leaves
        if step is None or step not in shown:
            nodes.append((step, leaves, 0))
            leaves += 1
        else:
            below = [place(child) for child in under[step]]
            edges.extend((each, len(nodes)) for each in below)
            column = sum(nodes[each][1] for each in below) / len(below)
            nodes.append((step, column, 1 + max(nodes[each][2] for each in below)))
        return len(nodes) - 1

    levels = nodes[place(len(wires) - 1)][2]
    width, height = min(60 * leaves, _WIDTH), min(36 * levels, _MOST_HEIGHT)
    points = [((x + 0.5) / leaves * width, (1 - y / levels) * height) for _, x, y in nodes]
    longest_s, shapes = max(marks[step].seconds for step in shown), []
    largest = min(max(0.7 * width / leaves, 5), 11)
    for (number, _, _), (x, y) in zip(nodes, points):
        if number is None:
            shapes.append(tag("circle", cx=x, cy=y, r=2, fill="currentColor"))
        elif number in shown:
            shapes.append(_disc((x, y), marks[number], marks[number].seconds, longest_s, largest))
        else:
            title = tag("title", f"steps under step {number}: {format_seconds(total_s[number])}")
            shapes.append(tag("rect", title, x=x - 3, y=y - 3, width=6, height=6, fill=GREY))
    lines = _lines((points[a], points[b]) for a, b in edges)
    return _svg("the contraction's tree", width, height, lines, *shapes)


def graph(wires: Sequence[Wire], marks: Sequence[Mark]) -> Markup:
    """From the top down, in the dashboard's layout."""
    layout = lay_out(wires)
    width, height = min(60 * layout.widest, _WIDTH), min(44 * layout.layers, _MOST_HEIGHT)
    points = [(node.place * width, node.layer * height) for node in layout.nodes]
    seconds = [sum(marks[task].seconds for task in node.tasks) for node in layout.nodes]
    largest = min(max(min(width / layout.widest, height / layout.layers) / 2, 3), 11)
    shapes, longest_s, end = [], max(seconds), (width / 2, float(height))
    for node, point, node_s in zip(layout.nodes, points, seconds):
        mark, others = marks[node.tasks[0]], len(node.tasks) - 1
        mark = mark._replace(
            title=mark.title + f"; and {others:,} more" * bool(others),
            is_done=all(marks[task].is_done for task in node.tasks),
        )
        shapes.append(_disc(point, mark, node_s, longest_s, largest))
    edges = [(points[a], points[b]) for a, b in layout.edges]
    lines = _lines([*edges, *((points[node], end) for node in layout.last)])
    result = tag("circle", tag("title", "result"), cx=end[0], cy=end[1], r=3, fill="currentColor")
    return _svg("the graph of tasks", width, height, lines, *shapes, result)


def timeline(found: Bars, colours: Mapping[str, str]) -> Markup:
    end_s, height = max(bar["right"] for bar in found.bars) or 1.0, _ROW * len(found.rows)
    scale, shapes = (_WIDTH - _LABELS) / end_s, []
    for row, (device, lane) in enumerate(found.rows):
        name = shortened(device if len(device) <= 20 else f"…{device[-19:]}", 24)
        shapes.append(_text(f"{name} {lane}", _LABELS - 6, _ROW * row + 12, "end"))
    ticks = [(_LABELS + scale * end_s * i / 4, end_s * i / 4) for i in range(5)]
    shapes.append(_lines(((x, 0), (x, height)) for x, _ in ticks))
    for x, seconds in ticks:
        anchor = "end" if seconds == end_s else "middle"
        shapes.append(_text(format_seconds(seconds) if seconds else "0", x, height + 13, anchor))
    for bar in found.bars:
        box = {"x": _LABELS + scale * bar["left"], "y": _ROW * bar["row"] + 2, "height": _ROW - 4}
        box["width"] = max(scale * (bar["right"] - bar["left"]), 1.0)  # so that none vanishes
        colour, title = colours[found.rows[bar["row"]][0]], f"{bar['task']}: {bar['took']}"
        style = {"fill": colour, "fill_opacity": bar["alpha"], "stroke": colour}
        shapes.append(tag("rect", tag("title", title), **box, **style))
    return _svg("the timeline", _WIDTH, height + 6, *shapes)


def share(part: float, colour: str = GREY) -> Markup:
    """A bar that is filled so far, for a table's cell."""
    frame = tag("rect", width=100, height=10, fill="currentColor", fill_opacity=0.15)
    filled = tag("rect", width=100.0 * min(max(part, 0), 1), height=10, fill=colour)
    return tag("svg", frame, filled, width=100, height=10, style="margin-right:6px")


def _disc(point: Point, mark: Mark, seconds: float, longest_s: float, largest: float) -> Markup:
    radius = 2.5 + (largest - 2.5) * math.sqrt(seconds / longest_s if longest_s else 0)
    style = {"fill": mark.colour, "fill_opacity": 1 if mark.is_done else 0.25}
    return tag("circle", tag("title", mark.title), cx=point[0], cy=point[1], r=radius, **style)


def _lines(pairs: Iterable[tuple[Point, Point]]) -> Markup:
    path = "".join(f"M{a[0]:.0f} {a[1]:.0f}L{b[0]:.0f} {b[1]:.0f}" for a, b in pairs)
    return tag("path", d=Markup(path), fill="none", stroke_width=1, stroke_opacity=0.3)


def _text(words: str, x: float, y: float, anchor: str) -> Markup:
    return tag("text", words, x=x, y=y, text_anchor=anchor, fill="currentColor", stroke="none")


def _svg(label: str, width: float, height: float, *shapes: Markup) -> Markup:
    """Outlines keep dark colours visible on a dark page."""
    width, height = width + 2 * _MARGIN, height + 2 * _MARGIN
    box = {"viewBox": f"{-_MARGIN} {-_MARGIN} {width} {height}", "width": width}
    ink = {"stroke": "currentColor", "stroke_width": 0.5, "font_size": 11}
    style = "display:block;max-width:100%;height:auto"
    return tag("svg", *shapes, **box, **ink, role="img", aria_label=label, style=style)

"""Places a job's tasks in layers. In a large graph a node stands for neighbours on one device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_MOST_NODES, _MOST_LAYERS, _MOST_IN_LAYER, _MOST_EDGES = 400, 60, 80, 1200


class Wire(NamedTuple):
    """A task's or a step's place in its graph. Arrays go by number."""

    device: str
    kind: str
    reads: Sequence[int]
    makes: int


@dataclass(frozen=True)
class Node:
    """Its place is from 0 to 1 each way. The layer at 1 is left for the result."""

    tasks: list[int]
    layer: float
    place: float


@dataclass(frozen=True)
class Layout:
    nodes: list[Node]
    edges: list[tuple[int, int]]
    layers: int
    widest: int
    hidden_edges: int
    last: list[int]
    """The nodes that make what no task reads."""


def lay_out(tasks: Sequence[Wire]) -> Layout:
    """A task comes after those whose arrays it reads."""
    layers = _layers(tasks)
    most = _MOST_IN_LAYER
    while sum(min(len(layer), most) for layer in layers) > _MOST_NODES:
        most -= 1
    nodes: list[Node] = []
    edges: list[list[tuple[int, int]]] = [[] for _ in layers]
    makers: defaultdict[int, set[int]] = defaultdict(set)
    widest = 0
    for depth, layer in enumerate(layers):
        groups = _groups(layer, tasks, most)
        widest = max(widest, len(groups))
        sources = [
            set().union(*(makers[x] for x in {x for task in group for x in tasks[task].reads}))
            for group in groups
        ]
        # Beneath the middle of its sources, a node crosses few edges.
        middles = [sum(nodes[x].place for x in each) / max(len(each), 1) for each in sources]
        for rank, i in enumerate(sorted(range(len(groups)), key=middles.__getitem__)):
            edges[depth] += ((source, len(nodes)) for source in sorted(sources[i]))
            for task in groups[i]:
                makers[tasks[task].makes].add(len(nodes))
            nodes.append(Node(groups[i], depth / len(layers), (rank + 0.5) / len(groups)))
    count = sum(map(len, edges))
    share = _MOST_EDGES // len(layers) if count > _MOST_EDGES else _MOST_EDGES
    shown = [edge for each in edges for edge in each[:: math.ceil(len(each) / share) or 1]]
    unread = makers.keys() - {array for task in tasks for array in task.reads}
    last = sorted({node for array in unread for node in makers[array]})
    return Layout(nodes, shown, len(layers), widest, count - len(shown), last)


def _layers(tasks: Sequence[Wire]) -> list[list[int]]:
    depths: list[int] = []
    ready: dict[int, int] = {}
    for task in tasks:
        depths.append(max([ready.get(array, 0) for array in task.reads], default=0))
        ready[task.makes] = max(ready.get(task.makes, 0), depths[-1] + 1)
    count = max(ready.values(), default=0)
    merged = math.ceil(count / _MOST_LAYERS) or 1
    layers: list[list[int]] = [[] for _ in range(math.ceil(count / merged))]
    for number, depth in enumerate(depths):
        layers[depth // merged].append(number)
    return layers


def _groups(layer: Sequence[int], tasks: Sequence[Wire], most: int) -> list[list[int]]:
    """Of one size, so that a device's share of the nodes is its share of the tasks."""
    if len(layer) <= most:
        return [[number] for number in layer]
    by_kind = len({tasks[number].device for number in layer}) > most // 2
    shares: defaultdict[str, list[int]] = defaultdict(list)
    for number in layer:
        shares[tasks[number].kind if by_kind else tasks[number].device].append(number)
    size = math.ceil(len(layer) / (most - len(shares) + 1))
    groups = [x[start : start + size] for x in shares.values() for start in range(0, len(x), size)]
    return sorted(groups, key=lambda group: group[len(group) // 2])

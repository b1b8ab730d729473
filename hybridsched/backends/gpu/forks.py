"""The place in a loaded program where a generated kernel may run instead of the libraries."""

import operator
from collections.abc import Callable, Sequence

from hybridsched.backends.gpu.cuda import Card, Lane
from hybridsched.backends.gpu.generated import LIBRARY, Referee, Stopwatch, Turn, alignments
from hybridsched.model.program import Launches, Shortcut, kernel_name

Step = Callable[[Lane, list[int], bool], None]
"""Queues kernels, given the buffers' addresses and whether to add to the output."""


class Fork:
    """A shortcut as one step, which takes the way that its contest names."""

    def __init__(self, shortcut: Shortcut, routes: dict[str, list[Step]], referee: Referee) -> None:
        self.shortcut, self._routes = shortcut, list(routes.values())
        saving_s = shortcut.library_s - shortcut.generated_s
        self.contest, self.turn = referee(shortcut.problem, list(routes), saving_s), LIBRARY
        self.trial: Turn | None = None
        """Takes the place of `turn` for one run."""
        size = shortcut.problem.dtype.itemsize
        self._places = [(buffer, offset * size) for buffer, offset in shortcut.addresses]
        self.alignments = alignments(shortcut.problem)

    def addresses(self, buffers: Sequence[int]) -> list[int] | None:
        """None if they are not aligned as a generated kernel needs."""
        addresses = [buffers[buffer] + offset for buffer, offset in self._places]
        return None if any(map(operator.mod, addresses, self.alignments)) else addresses

    def launch_alone(self, card: Card, addresses: list[int], adds: bool) -> bool:
        """For a program's `sole_fork`, which needs no arena; False if the kernel cannot run."""
        way = self.turn.way
        if isinstance(way, int) or any(map(operator.mod, addresses, self.alignments)):
            return False
        with card.launching:
            way(card.compute.stream.ptr, addresses, adds)
        return True

    def __call__(self, lane: Lane, buffers: list[int], adds: bool) -> None:
        way, report = LIBRARY
        if addresses := self.addresses(buffers):
            (way, report), self.trial = self.trial or self.turn, None

        def run() -> None:
            if isinstance(way, int):
                for step in (steps := self._routes[way]):
                    step(lane, buffers, adds and step is steps[-1])
            elif addresses:
                way(lane.stream.ptr, addresses, adds)

        report(Stopwatch(lane, run)) if report else run()


def route_name(launches: Launches, shortcut: Shortcut) -> str:
    """A copy is told by its source, since rivals may differ in nothing else."""
    names, sources = [], dict(zip(shortcut.addresses[:-1], "ab"))
    for instruction, *_ in launches:
        name = kernel_name(instruction.kernel, on_gpu=True)
        is_copy = instruction.b is None and instruction.a in sources
        names.append(f"{name} {sources[instruction.a]}" if is_copy else name)
    return " + ".join(names)

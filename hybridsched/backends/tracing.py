"""Collects the spans of whatever a thread copies and computes."""

import contextlib
import threading
from collections.abc import Iterator
from time import perf_counter

from hybridsched.model.spans import Lane, Span

_MOST_SPANS_PER_LANE = 128


class _Active(threading.local):
    spans: list[Span] | None = None


active = _Active()
"""`active.spans` is None unless this thread is recording."""


@contextlib.contextmanager
def recording() -> Iterator[list[Span]]:
    """The list is complete when the block ends. An enclosing recording gets the spans too."""
    outer = active.spans
    spans: list[Span] = []
    active.spans = spans
    try:
        yield spans
    finally:
        active.spans = outer
        if outer is not None:
            outer += spans


class Trace:
    """The spans of one run, from any threads. In a long run, each stands for several neighbours."""

    def __init__(self) -> None:
        self._lanes: dict[Lane, list[Span]] = {}
        self._added: dict[Lane, int] = {}
        self._group: dict[Lane, int] = {}
        self._lock = threading.Lock()

    def add(self, span: Span) -> None:
        lane = span.lane
        with self._lock:
            spans, added = self._lanes.setdefault(lane, []), self._added.get(lane, 0)
            group = self._group.get(lane, 1)
            self._added[lane] = added + 1
            if added % group:
                spans[-1] = _merged(spans[-1], span)
                return
            if len(spans) == _MOST_SPANS_PER_LANE:
                spans[:] = map(_merged, spans[::2], spans[1::2])
                self._group[lane] = 2 * group
            spans.append(span)

    def since(self, lane: Lane, start_s: float, nbytes: int = 0) -> None:
        self.add(Span(lane, start_s, perf_counter(), nbytes))

    def deliver(self) -> None:
        """To the recording of the thread that began the run."""
        if active.spans is not None:
            spans = [span for lane in self._lanes.values() for span in lane]
            active.spans += sorted(spans, key=lambda span: span.start_s)


def note(lane: Lane, start_s: float, nbytes: int = 0) -> None:
    """A span that ends now, if this thread is recording."""
    if active.spans is not None:
        active.spans.append(Span(lane, start_s, perf_counter(), nbytes))


def _merged(first: Span, second: Span) -> Span:
    start_s, end_s = min(first.start_s, second.start_s), max(first.end_s, second.end_s)
    return Span(first.lane, start_s, end_s, first.nbytes + second.nbytes)

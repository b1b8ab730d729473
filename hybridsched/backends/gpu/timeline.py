"""Times a run's work on the GPU's streams with events, and tells it in the host's time."""

from collections import deque
from time import perf_counter
from typing import Any

import cupy

from hybridsched.backends.gpu.cuda import Card
from hybridsched.backends.tracing import Trace
from hybridsched.model.spans import Lane, Span


class Timeline(Trace):
    """Only the run's own thread may use `mark`, `end` and `deliver`."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self._pending: deque[tuple[Lane, Any, Any, int]] = deque()
        self._origin = self.mark(card.idle_stream)
        self._origin.synchronize()
        self._origin_s = perf_counter()

    @staticmethod
    def mark(stream: Any) -> Any:
        event = cupy.cuda.Event()
        event.record(stream)
        return event

    def end(self, lane: Lane, start: Any, stream: Any, nbytes: int = 0) -> None:
        """A span from the mark `start` until what is now queued on the stream has run."""
        while self._pending and self._pending[0][2].done:
            self._resolve()
        self._pending.append((lane, start, self.mark(stream), nbytes))

    def deliver(self) -> None:
        while self._pending:
            self._pending[0][2].synchronize()
            self._resolve()
        super().deliver()

    def _resolve(self) -> None:
        lane, start, end, nbytes = self._pending.popleft()
        start_s = self._origin_s + cupy.cuda.get_elapsed_time(self._origin, start) / 1e3
        self.add(
            Span(lane, start_s, start_s + cupy.cuda.get_elapsed_time(start, end) / 1e3, nbytes)
        )

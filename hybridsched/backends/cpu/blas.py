"""The threads of NumPy's BLAS."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_requests: list[int] = []
_original: list[int] = []


@functools.cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def blas_threads() -> int | None:
    """What the environment allows BLAS, or None where that cannot be asked."""
    with _lock:
        counts = _original if _requests else [each.num_threads for each in _libraries()]
        return min(counts, default=None)


@contextlib.contextmanager
def limited_blas(threads: int) -> Iterator[None]:
    """The setting is the whole process's: the lowest request holds until the last one ends."""
    with _lock:
        if not _requests:
            _original[:] = [library.num_threads for library in _libraries()]
        _requests.append(threads)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _requests.remove(threads)
            _apply()


def _apply() -> None:
    for library, original in zip(_libraries(), _original):
        library.set_num_threads(min([original, *_requests]))

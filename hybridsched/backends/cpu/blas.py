"""The threads of NumPy's BLAS."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from hybridsched.backends.threads import Team

_lock = threading.Lock()
_requests: list[int] = []
_original: list[int] = []


@functools.cache
def _libraries() -> list[Any]:
    """NumPy's first: SciPy's wheels bring a second copy."""
    from threadpoolctl import ThreadpoolController

    found = ThreadpoolController().select(user_api="blas").lib_controllers
    return sorted(found, key=lambda library: "numpy" not in library.filepath)


@functools.cache
def _switches() -> list[tuple[Callable[[], int], Callable[[int], object]]]:
    """Gets and sets each one's threads. threadpoolctl looks OpenBLAS's up at every call."""

    def own(library: Any, verb: str) -> Any:
        name = f"{verb}_num_threads"
        return _function(library, f"openblas_{name}") or getattr(library, name)

    return [(own(library, "get"), own(library, "set")) for library in _libraries()]


def note_new_libraries() -> None:
    """After an import that may have loaded another BLAS, so that limits hold for that too."""
    with _lock:
        before = dict(zip([each.filepath for each in _libraries()], _original))
        _libraries.cache_clear()
        _switches.cache_clear()
        if _requests:
            _original[:] = [before.get(x.filepath) or x.num_threads for x in _libraries()]
            _apply()


def blas_threads() -> int | None:
    """What the environment allows BLAS, or None where that cannot be asked."""
    with _lock:
        counts = _original if _requests else [each.num_threads for each in _libraries()]
        return min(counts, default=None)


class limited_blas:
    """The setting is the whole process's: the lowest request holds until the last one ends.

    A class, since a generator's context would cost a small factorisation several percent.
    """

    __slots__ = ("_threads",)

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def __enter__(self) -> None:
        with _lock:
            if not _requests:
                _original[:] = [get() for get, _ in _switches()]
            _requests.append(self._threads)
            _apply()

    def __exit__(self, *_: object) -> None:
        with _lock:
            _requests.remove(self._threads)
            _apply()


def run_on_blas_threads(function: Any, argument: int, threads: int) -> bool:
    """Call a compiled function at once on several of OpenBLAS's threads; False if it has none.

    They spin for a while after every product, so that other threads wait for a core while these
    start at once. The function must not need the GIL, which a caller of BLAS may be holding.
    """
    if spawn := spawner(threads):
        spawn(function, argument)
    return spawn is not None


def spawner(threads: int) -> Callable[[Any, int], None] | None:
    """As `run_on_blas_threads`, on as many of them as BLAS may use now."""
    for library in _libraries():
        if getattr(library, "threading_layer", None) != "pthreads":
            continue
        spawn = getattr(library.dynlib, "gotoblas_pthread", None)
        if spawn is not None and (count := min(threads, library.num_threads)) > 1:
            return lambda function, argument: spawn(count, function, ctypes.c_void_p(argument), 0)
    return None


def openblas_function(name: str) -> Any:
    """Of NumPy's library, or None. Its integers have 32 or 64 bits, which little-endian hides."""
    return _function(_libraries()[0], name) if _libraries() and sys.byteorder == "little" else None


def _function(library: Any, name: str) -> Any:
    names = (f"{prefix}{name}{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_"))
    is_plain = getattr(library, "threading_layer", None) == "pthreads"
    return next(filter(None, (getattr(library.dynlib, x, None) for x in names if is_plain)), None)


def run_on_cores(
    kernel: Any, argument: int, threads: int, team: Team, on_blas_threads: bool = True
) -> None:
    """Enter a kernel on up to so many threads. A limit set on BLAS holds for these too."""
    if threads > 1:
        threads = min(threads, team.threads, blas_threads() or threads)
    if threads <= 1:
        kernel(argument)
    elif not (on_blas_threads and run_on_blas_threads(kernel, argument, threads)):
        team.run(kernel, [argument] * threads)


def _apply() -> None:
    least = min(_requests) if _requests else sys.maxsize
    for (_, set_threads), original in zip(_switches(), _original):
        set_threads(original if original < least else least)

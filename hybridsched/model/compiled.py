"""Numba, as all our compiled loops use it. Only work that needs them imports this."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# The loops allocate nothing, so reference counts, which cost more than their arithmetic, are off.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}, "_nrt": False}


def compiled(function: Function) -> Function:
    """Compiled at the first call, and kept on disk if Numba finds a folder that it can write."""
    return cached(lambda cache: numba.njit(function, cache=cache, nogil=True, **_OPTIONS))


def inner(function: Function) -> Function:
    """For use by compiled functions only, which is quicker to compile."""
    return register_jitable(no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)(function)


def c_function(function: Callable[..., None], element: Any) -> Any:
    """A C function of one pointer to this dtype."""
    signature = numba.void(numba.types.CPointer(numba.from_dtype(element)))
    return cached(lambda cache: numba.cfunc(signature, cache=cache, **_OPTIONS)(function))


def cached(build: Callable[[bool], Any]) -> Any:
    """`build` is told whether to keep its work on disk, which needs a folder to write."""
    try:
        return build(True)
    except RuntimeError:
        return build(False)

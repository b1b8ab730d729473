"""Runs a call on PyTorch's or JAX's arrays, and answers with the same kind."""

import functools
from collections.abc import Sequence
from typing import Any

from hybridsched.errors import InputError
from hybridsched.model.subscripts import Subscripts
from hybridsched.runtime.binding import Progress
from hybridsched.runtime.calls import Bind, bind
from hybridsched.runtime.foreign.dlpack import (
    check_untransformed,
    exported,
    first_library,
    imported,
    is_tracked,
    mark_written,
)
from hybridsched.runtime.request import Options


def contract_any(
    subscripts: str | Subscripts, values: Sequence[Any], options: Options, out: Any = None
) -> Any:
    """Of any operands but lazy ones."""
    return run_any(functools.partial(bind, subscripts, options), values, out)


def run_any(bound: Bind, values: Sequence[Any], out: Any, progress: Progress = None) -> Any:
    library = first_library([*values, out])
    if library == "torch":
        check_untransformed()
    if library and is_tracked([*values, out]):
        from hybridsched.runtime.foreign.autograd import Differentiable

        if out is not None:
            raise InputError("a result that is written to out can have no gradient")
        return Differentiable.apply(bound, progress, *values)
    if first_library([out]) == "jax":
        raise InputError("out is a JAX array, and those never change")
    if getattr(out, "is_conj", bool)():
        raise InputError("out is a conjugated view; use resolve_conj()")
    (target,) = imported([out], "out")
    if target is not out and target.size and _is_expanded(target):
        raise InputError("out is an expanded view, whose elements share memory; use clone()")
    call, arrays = bound(imported(values) if library else values, target)
    result = call(arrays, target, progress)
    if target is not out:
        mark_written(out)
    return out if out is not None else exported(result, library) if library else result


def _is_expanded(array: Any) -> bool:
    return any(n > 1 and not stride for n, stride in zip(array.shape, array.strides))

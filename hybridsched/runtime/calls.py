"""Finds the call for some operands among the recent ones, or makes it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsched.cost.operation import HOST
from hybridsched.errors import InputError
from hybridsched.model.network import build_expression
from hybridsched.model.subscripts import Subscripts
from hybridsched.runtime.arrays import Blocked, Resident, as_operands, is_cupy, overlaps, signature
from hybridsched.runtime.call import Call
from hybridsched.runtime.conversion import has_blocks, in_blocks
from hybridsched.runtime.meter import metered
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.request import Options

if TYPE_CHECKING:
    from hybridsched.runtime.blocks.call import BlockCall

Bind = Callable[[Sequence[Any], Any], tuple[Any, Sequence[Any]]]
"""As `bind`, given the operands and `out`."""

_ndarray, _cupy_types = np.ndarray, set[type]()
recent, _direct = Recent(4096), Recent(4096)


def layout_of(values: Sequence[Any], out: Any) -> tuple[Sequence[Any], tuple[Hashable, ...]]:
    """The operands as arrays, and all that a route depends on. This runs in every call."""
    layout: list[Hashable] = []
    for each in values:
        if type(each) is _ndarray:
            layout.append((each.shape, each.strides, each.dtype))
        elif type(each) in _cupy_types:
            layout.append((each.shape, each.strides, each.dtype, each.data.device_id))
        elif isinstance(each, Blocked):  # as `signature` has it, without the call
            layout.append((each._structure.key, getattr(each._data, "_signature", each.dtype)))
        elif isinstance(each, Resident):
            layout.append(each._signature)
        elif is_cupy(each):
            _cupy_types.add(type(each))
            layout.append(signature(each))
        else:
            return layout_of(as_operands(values), out)
    return values, (*layout,) if out is None else (*layout, "out", signature(out))


def find_call(
    key: Hashable, subscripts: str | Subscripts, operands: Sequence[Any], out: Any, options: Options
) -> Any:
    """For a `key` that is not among the recent ones."""
    if out is not None or not _is_direct(operands, options):
        call: Any = make_call(subscripts, operands, out, options)
        return recent.remember(key, call, call.nbytes)
    from hybridsched.runtime.blocks.direct import direct_call

    # Operands that have yet to arrive need no plan of their own.
    gpus = {home for each in operands for home in each._data.devices} - {HOST, "gpu0"}
    layout = [each._structure.key for each in operands]
    wider = subscripts, options, operands[0].dtype, *layout, *sorted(gpus)
    if (call := _direct.get(wider)) is None:
        call = metered("planning", direct_call)(subscripts, operands, options)
        _direct.remember(wider, call, call.nbytes)
    return recent.remember(key, call, call.nbytes)


def _is_direct(operands: Sequence[Any], options: Options) -> bool:
    if options.device == "auto" or options.memory_limit or options.dtype is not None:
        return False
    return all(
        isinstance(x, Blocked) and isinstance(x._data, Resident) and x.dtype == operands[0].dtype
        for x in operands
    )


def make_call(
    subscripts: str | Subscripts,
    operands: Sequence[Any],
    out: Any,
    options: Options,
    reused: bool = False,
    exact: bool = False,
) -> "Call | BlockCall":
    if has_blocks(operands):
        from hybridsched.runtime.blocks.call import BlockCall

        return metered("planning", BlockCall)(subscripts, operands, out, options, reused, exact)
    expression = build_expression(subscripts, [each.shape for each in operands])
    return Call(expression, operands, out, options, reused=reused, exact=exact)


def bind(
    subscripts: str | Subscripts, options: Options, values: Sequence[Any], out: Any
) -> tuple[Any, Sequence[Any]]:
    """The call for these operands, and the arrays that it takes."""
    operands, layout = layout_of(values if out is None else clear_of(out, values), out)
    key = subscripts, layout, options
    if (call := recent.get(key)) is None:
        if out is None and (converted := in_blocks(subscripts, operands)) is not operands:
            return bind(subscripts, options, converted, None)
        call = find_call(key, subscripts, operands, out, options)
    return call, operands


def clear_of(out: Any, values: Sequence[Any]) -> list[Any]:
    """Check `out`, and copy the operands that writing to it would change."""
    if not (isinstance(out, np.ndarray) or is_cupy(out)):
        raise InputError(f"out must be a NumPy or CuPy array, not {type(out).__name__}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise InputError("out is read-only")
    return [each.copy() if overlaps(each, out) else each for each in as_operands(values)]


def contract_with(subscripts: str | Subscripts, values: Sequence[Any], options: Options) -> Any:
    call, operands = bind(subscripts, options, values, None)
    return call(operands, None)


def contract_together(
    requests: Sequence[tuple[str | Subscripts, Sequence[Any]]], options: Options
) -> list[Any]:
    """Block networks of one dtype share their launches. Nothing runs until all are planned."""
    laid_out = []
    for number, (subscripts, values) in enumerate(requests):
        with _blaming(number):
            operands = in_blocks(subscripts, as_operands(values))
        laid_out.append((subscripts, *layout_of(operands, None)))
    key = "together", options, *[(subscripts, layout) for subscripts, _, layout in laid_out]
    requests = [(subscripts, operands) for subscripts, operands, _ in laid_out]
    results: list[Any] = [None] * len(requests)
    if (calls := recent.get(key)) is None:
        calls = _grouped(requests, options)
        recent.remember(key, calls, sum(call.nbytes for _, call in calls))
    for numbers, call in calls:
        operands = [each for number in numbers for each in requests[number][1]]
        made = [call(operands, None)] if isinstance(call, Call) else call(operands)
        for number, result in zip(numbers, made):
            results[number] = result
    return results


@contextlib.contextmanager
def _blaming(number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"contraction {number}: {error}") from None


def _grouped(
    requests: Sequence[tuple[str | Subscripts, Sequence[Any]]], options: Options
) -> list[tuple[list[int], Any]]:
    from hybridsched.runtime.blocks.batch import make_request
    from hybridsched.runtime.blocks.call import BatchCall

    groups: dict[Hashable, dict[int, Any]] = {}
    calls: list[tuple[list[int], Any]] = []
    for number, (subscripts, operands) in enumerate(requests):
        with _blaming(number):
            if has_blocks(operands):
                request = make_request(subscripts, operands, options)
                is_resident = any(isinstance(getattr(x, "_data", x), Resident) for x in operands)
                groups.setdefault((request.dtype, is_resident), {})[number] = request
            else:
                calls.append(([number], make_call(subscripts, operands, None, options)))
    for group in groups.values():
        calls.append(([*group], BatchCall([*group.values()], options, reused=False, exact=False)))
    return calls

"""`einsum`, `tensordot` and `ncon`, with the arguments that people are used to."""

import functools
import numbers
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hybridsched.api import contract
from hybridsched.errors import InputError, InputTypeError
from hybridsched.interop import backend
from hybridsched.interop.handed import Handed, known_runner, run_handed
from hybridsched.model.dtypes import numeric_dtype
from hybridsched.model.network import Shape, build_expression
from hybridsched.model.subscripts import Subscripts, split_arguments
from hybridsched.planning.tree import path_from_pairs
from hybridsched.runtime.arrays import is_cupy
from hybridsched.runtime.foreign.optimizers import shapes_of
from hybridsched.runtime.request import parse_options

_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str = "K",
    casting: str = "safe",
    optimize: Any = "auto",
    device: str | None = None,
    memory_limit: int | str | None = None,
) -> Any:
    """`numpy.einsum`, with its arguments and `contract`'s `device` and `memory_limit`.

    There is always a path: `optimize=False` leaves the choice to us. Arrays of Python objects,
    which no kernel takes, are left to NumPy.
    """
    backend.wrap_callers()
    if operands and isinstance(operands[0], bytes):
        operands = (operands[0].decode("latin-1"), *operands[1:])
    if isinstance(optimize, tuple) and len(optimize) == 2 and isinstance(optimize[0], str):
        optimize = optimize if optimize[0] == "einsum_path" else optimize[0]
    if _has_objects(operands) or dtype in (object, "object", "O"):
        rules: dict[str, Any] = {"dtype": dtype, "order": order, "casting": casting}
        return np.einsum(*operands, out=out, optimize=optimize != "auto" and optimize, **rules)
    is_plain = out is None and dtype is None and order == "K" and casting == "safe"
    is_step = 1 < len(operands) < 4 and isinstance(operands[0], str) and operands[0].isascii()
    is_free = is_plain and is_step and device is None and memory_limit is None
    if is_free and (theirs := backend.own_function("einsum", operands[1:])):
        return theirs(*operands)
    options: dict[str, Any] = {"optimize": optimize or "auto"}
    options |= backend.keywords(device, memory_limit)
    if is_plain:
        view = _view(*split_arguments(operands)) if len(operands) < 4 else None
        return contract(*operands, **options) if view is None else view
    if casting not in _CASTINGS:
        raise InputError(f"casting must be one of {', '.join(_CASTINGS)}, not {casting!r:.80}")
    if order not in (*"CFAKcfak", None):
        raise InputError(f"order must be 'C', 'F', 'A' or 'K', not {order!r:.80}")
    if not (out is None or hasattr(out, "shape")):
        raise InputTypeError(f"out must be an array, not {type(out).__name__}")
    places = (
        range(1, len(operands)) if isinstance(operands[0], str) else range(0, len(operands) - 1, 2)
    )
    arguments = [*operands]
    for i in places:
        arguments[i] = arguments[i] if hasattr(arguments[i], "dtype") else np.asarray(arguments[i])
    arrays = [arguments[i] for i in places]
    if not all(isinstance(x.dtype, np.dtype) for x in (*arrays, *[out] * (out is not None))):
        return contract(*operands, out=out, dtype=dtype, **options)  # PyTorch's have no such rules
    dtype = _checked_dtype(arrays, out, dtype, casting)
    for i in places:
        if not np.can_cast(arguments[i].dtype, dtype, "same_kind"):
            arguments[i] = arguments[i].astype(dtype)
    if out is None:
        return _in_order(contract(*arguments, dtype=dtype, **options), order, arrays)
    if np.can_cast(dtype, out.dtype, "same_kind"):
        return contract(*arguments, out=out, dtype=dtype, **options)
    np.copyto(out, contract(*arguments, out=np.empty_like(out, dtype), **options), "unsafe")
    return out


def tensordot(
    a: Any, b: Any, axes: Any = 2, *, device: str | None = None, memory_limit: Any = None
) -> Any:
    """`numpy.tensordot`: the sum over the last and first `axes`, or over two lists of axes."""
    backend.wrap_callers()
    options = backend.keywords(device, memory_limit)
    try:
        runner = known_runner(("tensordot", axes), (a, b), options)
    except TypeError:  # lists cannot be looked up, nor an option that is about to be refused
        parse_options(None, "auto", **options)
        runner = known_runner(("tensordot", _hashable(axes)), (a, b), options)
    if runner:
        return runner((a, b))
    if _has_objects((a, b)):
        return np.tensordot(a, b, axes)
    is_free = device is None and memory_limit is None
    if is_free and (theirs := backend.own_function("tensordot", (a, b))):
        return theirs(a, b, axes)
    (left, right), axes = shapes_of((a, b)), _hashable(axes)
    return run_handed(("tensordot", axes), _pair(left, right, axes), (a, b), options)


def ncon(
    tensors: Any,
    indices: Any,
    order: Iterable[int] | None = None,
    forder: Iterable[int] | None = None,
    check_indices: bool = True,
    **options: Any,
) -> Any:
    """Positive labels are summed; negative ones are the result's axes, from -1 downward.

    `order` lists the positive labels in the order of their steps; by default a path is searched
    for. `forder` orders the negative ones. The other keywords are `contract`'s.
    """
    tensors = [tensors] if hasattr(tensors, "shape") else list(tensors)
    given = list(indices) if isinstance(indices, Iterable) else [indices]
    is_flat = not any(isinstance(each, Iterable) for each in given)
    terms = [_integers(x, "indices") for x in ([given] if is_flat else given)]
    if len(terms) != len(tensors):
        raise InputError(f"there are {len(tensors)} tensors but {len(terms)} lists of labels")
    counts = Counter(label for term in terms for label in term)
    for label, count in counts.items() if check_indices else ():
        if not label or count != 1 + (label > 0):
            raise InputError(
                f"label {label} occurs {count} times, but a positive one must occur twice and a "
                "negative one once; check_indices=False allows any number"
            )
    free = sorted((label for label in counts if label < 0), reverse=True)
    output = free if forder is None else _permutation(forder, free, "forder")
    if order is not None:
        summed = _permutation(order, [label for label in counts if label >= 0], "order")
        options.setdefault("optimize", _path_for(terms, summed))
    if check_indices:
        _check_extents(terms, shapes_of(tensors))
    return contract(*(x for pair in zip(tensors, terms) for x in pair), output, **options)


def _view(subscripts: str | Subscripts, operands: Sequence[Any]) -> Any:
    """As in NumPy, a transpose or a diagonal shares its array's memory. None for anything else."""
    if len(operands) > 1 or not (isinstance(array := operands[0], np.ndarray) or is_cupy(array)):
        return None
    expression = build_expression(subscripts, [array.shape])
    term, output = expression.network.inputs[0], expression.network.output
    if len(term) > len(output) or not output:
        return None
    if not expression.folded:
        return array.transpose([term.index(label) for label in output])
    return np.einsum(array, [*expression.axes[0]], [*output])


def _has_objects(values: Sequence[Any]) -> bool:
    return any(isinstance(each, np.ndarray) and each.dtype.hasobject for each in values)


def _checked_dtype(arrays: Sequence[Any], out: Any, wanted: Any, casting: Any) -> Any:
    dtypes = [numeric_dtype(x.dtype, f"operand {i}") for i, x in enumerate(arrays)]
    written = [] if out is None else [numeric_dtype(out.dtype, "out")]
    dtype = np.result_type(*dtypes, *written) if wanted is None else numeric_dtype(wanted, "dtype")
    casts = [(f"operand {i}", own, dtype) for i, own in enumerate(dtypes)]
    casts += [("out", *pair) for own in written for pair in ((dtype, own), (own, dtype))]
    for owner, source, target in casts:
        if not np.can_cast(source, target, casting):
            raise InputTypeError(
                f"{owner} needs a cast from {source} to {target}, which is not {casting!r}"
            )
    return dtype


def _in_order(result: Any, order: str | None, arrays: Sequence[Any]) -> Any:
    letter = (order or "K").upper()
    if letter == "K" or not (isinstance(result, np.ndarray) or is_cupy(result)):
        return result
    if letter == "A":
        letter = "F" if all(hasattr(x, "flags") and x.flags.f_contiguous for x in arrays) else "C"
    return result.astype(result.dtype, letter, copy=False)


def _hashable(axes: Any) -> Any:
    if isinstance(axes, Iterable) and getattr(axes, "ndim", 1) != 0 and not isinstance(axes, str):
        return tuple(map(_hashable, axes))
    try:
        return operator.index(axes)
    except TypeError:
        raise InputError(f"axes must be a number or two lists of axes, not {axes!r:.80}") from None


@functools.lru_cache(maxsize=4096)
def _pair(left: Shape, right: Shape, axes: Any) -> Handed:
    if isinstance(axes, int) and 0 <= axes <= min(len(left), len(right)):
        axes = tuple(range(len(left) - axes, len(left))), tuple(range(axes))
    if not isinstance(axes, tuple) or len(axes) != 2:
        raise InputError(f"arrays of shapes {left} and {right} cannot be summed over axes={axes}")
    first, second = (_axes_of(*each) for each in zip((left, right), axes))
    if [left[i] for i in first] != [right[i] for i in second]:
        raise InputError(
            f"axes {list(first)} of shape {left} do not match axes {list(second)} of shape {right}"
        )
    shared = dict(zip(second, first))
    inputs = (*range(len(left)),), (*[shared.get(i, len(left) + i) for i in range(len(right))],)
    output = tuple([label for term in inputs for label in term if label not in first])
    return Handed(Subscripts(inputs, output), ((0, 1),), lambda x: np.tensordot(x[0], x[1], axes))


def _axes_of(shape: Shape, axes: Any) -> tuple[int, ...]:
    given = axes if isinstance(axes, tuple) else (axes,)
    found = {x % len(shape) for x in given if isinstance(x, int) and -len(shape) <= x < len(shape)}
    if len(found) < len(given):
        raise InputError(f"{list(given)} are not distinct axes of an array of shape {shape}")
    return tuple([axis % len(shape) for axis in given])


def _integers(labels: Any, name: str) -> list[int]:
    found: list[Any] = list(labels) if isinstance(labels, Iterable) else [None]
    if not all(isinstance(each, numbers.Integral) for each in found):
        raise InputError(f"{name} must hold lists of integers, not {labels!r:.80}")
    return list(map(int, found))


def _permutation(given: Any, labels: Sequence[int], name: str) -> list[int]:
    if sorted(found := _integers(given, name)) != sorted(labels):
        raise InputError(f"{name} must list each of {sorted(labels)} once, not {found!r:.200}")
    return found


def _check_extents(terms: Sequence[Sequence[int]], shapes: Sequence[Shape]) -> None:
    """Where `contract` would broadcast an axis of extent 1."""
    extents: dict[int, int] = {}
    for term, shape in zip(terms, shapes):
        for label, extent in zip(term, shape) if len(term) == len(shape) else ():
            if extents.setdefault(label, extent) != extent:
                raise InputError(f"label {label} has sizes {extents[label]} and {extent}")


def _path_for(terms: Sequence[Sequence[int]], order: Sequence[int]) -> list[tuple[int, ...]]:
    """Parts that no label joins are multiplied at the end."""
    live, pairs = dict(enumerate(map(set, terms))), list[tuple[int, int]]()
    for label in (*order, None):
        joined = [node for node, labels in live.items() if label is None or label in labels]
        while len(joined) > 1:
            pairs.append((joined.pop(), joined.pop()))
            joined.append(len(terms) + len(pairs) - 1)
            live[joined[-1]] = live.pop(pairs[-1][0]) | live.pop(pairs[-1][1])
    return path_from_pairs(tuple(pairs))

"""`compress`: a truncated isometry and what is left of the tensor, without the other vectors."""

from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.cost.operation import HOST
from hybridsched.errors import InputError
from hybridsched.model.blocks.boxes import Boxes
from hybridsched.model.blocks.charges import Ints
from hybridsched.model.blocks.legs import Leg, starts_of
from hybridsched.model.blocks.stacks import Floats
from hybridsched.model.blocks.truncation import Truncation
from hybridsched.model.subscripts import Subscripts
from hybridsched.model.units import MIB
from hybridsched.runtime.arrays import Resident, as_operand, homes, on_host
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.blocks.factorisations import (
    Input,
    checked_input,
    is_integer,
    not_finite,
    parse_truncation,
)
from hybridsched.runtime.blocks.rotating import Rotating
from hybridsched.runtime.blocks.tensor import BlockTensor
from hybridsched.runtime.calls import contract_with
from hybridsched.runtime.meter import metered
from hybridsched.runtime.recent import Recent
from hybridsched.runtime.request import Options, parse_options

_SAFE_WEIGHTS = 1e-60, 1e60
_IGNORED_SHARE, _BELOW_CUTOFF = 1e-50, 1e-9  # rows this light are not worth a rotation
_layouts = Recent(2048, 64 * MIB)


def compress(
    t: Any,
    left_axes: int = 1,
    max_bond: int | None = None,
    cutoff: float | None = None,
    *,
    isometry: str = "right",
    weights: Any = None,
    normalise: bool = False,
    groups: int | None = None,
    device: str = "auto",
    memory_limit: int | str | None = None,
) -> Any:
    """`left, s, right, discarded`: `svd`'s truncation, with `s` multiplied into one factor.

    The factor named by `isometry` holds singular vectors, and the other is the tensor's projection
    on them. `weights` scale the outermost leg on the other side while the vectors are chosen, but
    are in neither factor. `normalise` divides `s` and the projection by the norm of `s`.

    `groups` is the number of a kind of charge. Each of its values on the new leg is then truncated
    and normalised by itself, and `discarded` has an entry for each, in rising order.
    """
    options, truncation = (
        parse_options(None, "auto", device, memory_limit),
        parse_truncation(max_bond, cutoff),
    )
    if isometry not in ("left", "right"):
        raise InputError(f"isometry must be 'left' or 'right', not {isometry!r:.80}")
    given, is_left = checked_input("svd", t, left_axes, "the tensor"), isometry == "left"
    tensor = given.tensor.astype(np.promote_types(given.tensor.dtype, float))
    structure, left_axes = tensor._structure, given.left_axes
    if groups is not None and not (is_integer(groups) and 0 <= groups < len(tensor.total)):
        raise InputError(
            f"groups is the number of a kind of charge, of which the tensor has "
            f"{len(tensor.total)}, not {groups!r:.80}"
        )
    if (boxes := _layouts.get(key := (structure.key, left_axes, is_left, groups))) is None:
        boxes = metered("planning", Boxes)(structure, left_axes, is_left, groups)
        _layouts.remember(key, boxes, boxes.nbytes)
    group = boxes.group
    factors = _factors(weights, structure.legs[-1 if is_left else 0])
    run, scale = _rotated(replace(given, tensor=tensor), boxes, factors, truncation, options)
    kept, values, discarded = _selected(run, boxes, truncation)
    of_value = np.repeat(group, kept)
    norms = np.sqrt(np.bincount(of_value, values**2, len(discarded)))
    norms = np.where(norms > 0, norms, 1)
    values = values / norms[of_value] if normalise else values * scale
    made = metered("planning", boxes.isometry)(kept)
    scales = 1 / (norms[group] * scale) if normalise else np.ones(len(group))
    vectors, conjugates = run.vectors(kept, scales, made.size)
    basis = BlockTensor._make(made, flat.like(vectors, [tensor._data]))
    adjoint = BlockTensor._make(made.conjugate, flat.like(conjugates, [tensor._data]))
    if device == "auto" and isinstance(adjoint._data, Resident):  # it follows the vectors
        options = replace(options, device="cpu" if homes(vectors) == (HOST,) else "gpu")
    rest = contract_with(_projection(tensor.ndim, left_axes, is_left), [tensor, adjoint], options)
    left, right = (
        x.astype(given.tensor.dtype) for x in ((basis, rest) if is_left else (rest, basis))
    )
    if isinstance(t, np.ndarray):
        left, right = left.to_dense(), right.to_dense()
    values = values.astype(np.finfo(given.tensor.dtype).dtype, copy=False)
    return left, values, right, float(discarded.sum()) if groups is None else discarded


def _rotated(
    given: Input, boxes: Boxes, factors: Floats, truncation: Truncation, options: Options
) -> tuple[Rotating, float]:
    """Also the scale that was divided out, if the squares would have left the range of doubles."""
    share = max((truncation.cutoff or 0) * _BELOW_CUTOFF, _IGNORED_SHARE)
    tensor, (least, most) = given.tensor, _SAFE_WEIGHTS
    run = Rotating(boxes, tensor._data, factors, share, options)
    if least < run.totals.max(initial=0) < most:
        return run, 1.0
    values = flat.read(tensor._data)
    if not np.isfinite(values).all():
        raise not_finite([given])
    scale = float(np.abs(values).max(initial=0)) * float(np.abs(factors).max(initial=0))
    if not scale:
        return run, 1.0
    if not np.finfo(float).tiny * 1e10 < scale < np.finfo(float).max / 1e10:
        raise InputError(f"the tensor's values reach {scale:.3g}, too far from 1; scale it first")
    return Rotating(boxes, tensor._data, factors / scale, share, options), scale


def _selected(run: Rotating, boxes: Boxes, truncation: Truncation) -> tuple[Ints, Floats, Floats]:
    """How many values each matrix keeps, those values, and what each group discards."""
    owners = np.repeat(boxes.group, boxes.n)
    stays, discarded = truncation.select(run.weights, owners, boxes.groups, 1)
    stays &= run.weights > 0
    before = starts_of(stays)[run.firsts]
    return before[1:] - before[:-1], np.sqrt(run.weights[stays]), discarded


def _factors(weights: Any, leg: Leg) -> Floats:
    if weights is None:
        return np.ones(leg.extent)
    vector = on_host(as_operand(weights, "the weights"))
    if vector.shape != (leg.extent,) or vector.dtype.kind not in "iuf":
        raise InputError(
            f"weights must be {leg.extent} real numbers, not {vector.dtype} of shape {vector.shape}"
        )
    if not np.isfinite(vector).all():
        raise InputError(f"the weights hold {vector[~np.isfinite(vector)][0]}")
    return np.ascontiguousarray(vector if leg._in_order else vector[leg.positions], float)


def _projection(rank: int, left_axes: int, is_left: bool) -> Subscripts:
    left, right = tuple(range(left_axes)), tuple(range(left_axes, rank))
    with_left, with_right = (*left, rank), (rank, *right)
    if is_left:
        return Subscripts((left + right, with_left), with_right)
    return Subscripts((left + right, with_right), with_left)

"""`svd`, `qr` and `eigh` of block tensors."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.blocks.charges import show_charge
from hybridsched.model.blocks.legs import Leg, difference, merged, same_sectors, starts_of
from hybridsched.model.blocks.matrices import Kept, Matrices, with_one_block
from hybridsched.model.blocks.moves import Moves
from hybridsched.model.blocks.stacks import Factorisation, NotFiniteError
from hybridsched.model.blocks.structure import Structure
from hybridsched.model.blocks.truncation import Truncation
from hybridsched.runtime.blocks import flat
from hybridsched.runtime.blocks.factoring import Factoring
from hybridsched.runtime.blocks.tensor import BlockTensor
from hybridsched.runtime.request import parse_device


def svd(
    t: Any,
    left_axes: int = 1,
    max_bond: int | None = None,
    cutoff: float | None = None,
    *,
    device: str = "auto",
) -> Any:
    """`u, s, vh, discarded` of a tensor, or a list of those for a list of tensors.

    The first `left_axes` legs go to `u`, which has total charge zero, and the others to `vh`. `s`
    is a NumPy vector in the order of the new leg, falling within each sector. `discarded` is the
    dropped share of the squared values. The fewest values are kept for which it is within `cutoff`,
    but at most `max_bond` and at least one.
    """
    return _factorise("svd", t, left_axes, parse_truncation(max_bond, cutoff), device)


def qr(t: Any, left_axes: int = 1, *, device: str = "auto") -> Any:
    """`q, r` of a tensor, or a list of those for a list of tensors.

    The first `left_axes` legs go to `q`, which is isometric and has total charge zero.
    """
    return _factorise("qr", t, left_axes, Truncation(), device)


def eigh(
    t: Any,
    left_axes: int | None = None,
    max_bond: int | None = None,
    cutoff: float | None = None,
    *,
    device: str = "auto",
) -> Any:
    """`w, v, discarded` of a Hermitian tensor, or a list of those for a list of tensors.

    The second half of the legs must be the duals of the first half, in the same order. `w` is a
    NumPy vector in the order of `v`'s last leg, rising within each sector. Truncation is as in
    `svd`, but a value weighs its magnitude, as suits a density matrix.
    """
    return _factorise("eigh", t, left_axes, parse_truncation(max_bond, cutoff), device)


@dataclass(frozen=True, eq=False)
class Input:
    tensor: BlockTensor
    left_axes: int
    name: str


def _factorise(
    kind: Factorisation, given: Any, left_axes: Any, truncation: Truncation, device: Any
) -> Any:
    device, is_list = parse_device(device), isinstance(given, list | tuple)
    values = given if is_list else [given]
    inputs = [
        checked_input(kind, value, left_axes, f"tensor {i}" if is_list else "the tensor")
        for i, value in enumerate(values)
    ]
    by_dtype: dict[Any, list[int]] = {}
    for i, each in enumerate(inputs):
        by_dtype.setdefault(each.tensor.dtype, []).append(i)
    results: list[Any] = [None] * len(inputs)
    for group in by_dtype.values():
        for i, result in zip(
            group, _together(kind, [inputs[i] for i in group], truncation, device)
        ):
            if isinstance(values[i], np.ndarray):
                result = tuple(x.to_dense() if isinstance(x, BlockTensor) else x for x in result)
            results[i] = result
    return results if is_list else results[0]


def _together(
    kind: Factorisation, inputs: Sequence[Input], truncation: Truncation, device: str
) -> list[tuple[Any, ...]]:
    tensors, left_axes = [x.tensor for x in inputs], [x.left_axes for x in inputs]
    matrices = Matrices([x._structure for x in tensors], left_axes, kind == "eigh")
    try:
        run = Factoring(kind, matrices, [x._data for x in tensors], truncation.cutoff, device)
    except NotFiniteError:
        raise not_finite(inputs) from None

    def made(structures: Sequence[Structure], moves: Moves) -> list[BlockTensor]:
        return list(map(BlockTensor._make, structures, run.tensors(structures, moves)))

    if kind == "qr":
        kept = Kept(matrices.ranks, np.zeros_like(matrices.ranks))
    else:
        _check_values(inputs, matrices, run)
        kept, values, discarded = _truncated(kind, matrices, run.values, truncation)
        real = np.finfo(tensors[0].dtype).dtype
        values = [each.astype(real) for each in values]
    legs = matrices.new_legs(kept)
    left = made(matrices.left_factors(legs, kept), matrices.scattering(kept, run.left, True))
    right = []
    if kind != "eigh":
        moves = matrices.scattering(kept, run.right, False)
        right = made(matrices.right_factors(legs, kept), moves)
    run.finish()
    if kind == "eigh":
        return list(zip(values, left, discarded))
    return list(zip(left, right) if kind == "qr" else zip(left, values, right, discarded))


def _truncated(
    kind: Factorisation, matrices: Matrices, values: Any, truncation: Truncation
) -> tuple[Kept, list[Any], list[float]]:
    """Also each tensor's remaining values and discarded weight."""
    starts = starts_of(matrices.ranks)
    owners, count = np.repeat(matrices.tensor, matrices.ranks), len(matrices.firsts) - 1
    stays, discarded = truncation.select(np.abs(values), owners, count, 2 if kind == "svd" else 1)
    # The largest singular values lead, as do the negative eigenvalues; the positive ones trail.
    leads = stays if kind == "svd" else stays & (values < 0)
    before = starts_of(stays)[starts]
    leading = np.diff(starts_of(leads)[starts])
    bounds, values = before[matrices.firsts].tolist(), values[stays]
    parts = [values[low:high] for low, high in pairwise(bounds)]
    return Kept(leading, np.diff(before) - leading), parts, discarded.tolist()


def _check_values(inputs: Sequence[Input], matrices: Matrices, run: Factoring) -> None:
    limits, largest = np.finfo(inputs[0].tensor.dtype), np.zeros(len(inputs))
    with np.errstate(invalid="ignore"):
        np.maximum.at(largest, np.repeat(matrices.tensor, matrices.ranks), np.abs(run.values))
    for i in np.flatnonzero(~(largest <= limits.max))[:1]:
        raise InputError(f"the norm of {inputs[i].name} overflows {limits.dtype}; scale it down")
    # Against the whole tensor: a sector of little weight may hold nothing but rounding errors.
    allowed = largest[matrices.tensor] * float(limits.eps) ** 0.5
    for matrix in np.flatnonzero(run.asymmetry > allowed)[:1]:
        i = matrices.tensor[matrix]
        raise InputError(
            f"{inputs[i].name} is not Hermitian: its anti-Hermitian part reaches "
            f"{run.asymmetry[matrix]:.3g}, where its largest eigenvalue would be {largest[i]:.3g}"
        )


def not_finite(inputs: Sequence[Input]) -> InputError:
    for each in inputs:
        for key, block in each.tensor.blocks().items():
            for place in np.argwhere(~np.isfinite(block))[:1]:
                legs = zip(each.tensor.legs, key, place)
                at = tuple(int(leg.positions[leg._starts[sector] + i]) for leg, sector, i in legs)
                return InputError(
                    f"{each.name} holds {block[tuple(place)]} at {at}; "
                    "only finite values can be factored"
                )
    raise AssertionError("every value is finite")


def parse_truncation(max_bond: Any, cutoff: Any) -> Truncation:
    if max_bond is not None and not (is_integer(max_bond) and max_bond >= 1):
        raise InputError(f"max_bond must be an integer from 1, or None, not {max_bond!r:.80}")
    if cutoff is not None and not (isinstance(cutoff, numbers.Real) and 0 <= float(cutoff) <= 1):
        raise InputError(f"cutoff must be a share from 0 to 1, or None, not {cutoff!r:.80}")
    return Truncation(max_bond and int(max_bond), None if cutoff is None else float(cutoff))


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def checked_input(kind: Factorisation, value: Any, left_axes: Any, name: str) -> Input:
    if not isinstance(value, BlockTensor | np.ndarray):
        raise InputError(
            f"{name} must be a BlockTensor or a NumPy array, not {type(value).__name__}"
        )
    rank = len(value.shape)
    if rank < 2:
        raise InputError(f"{kind} needs at least 2 legs, but {name} has {rank}")
    if kind == "eigh" and left_axes is None:
        left_axes = rank // 2
    if not (is_integer(left_axes) and 0 < left_axes < rank):
        raise InputError(
            f"left_axes counts leading legs, so for the {rank} of {name} it is an integer "
            f"from 1 to {rank - 1}, not {left_axes!r:.80}"
        )
    tensor = value
    if not isinstance(tensor, BlockTensor):
        tensor = BlockTensor.from_blocks({(0,) * rank: value})
    if kind == "eigh":
        tensor = _as_operator(tensor, int(left_axes), name)
    elif not tensor._structure.size:  # a zero tensor still gets one value, with unit vectors
        structure = with_one_block(tensor._structure)
        zeros = np.zeros(structure.size, tensor.dtype)
        tensor = BlockTensor._make(structure, flat.like(zeros, [tensor._data]))
    return Input(tensor, int(left_axes), name)


def _as_operator(tensor: BlockTensor, half: int, name: str) -> BlockTensor:
    """With the same sectors on both sides."""
    if tensor.ndim != 2 * half:
        raise InputError(
            f"eigh needs as many legs on each side, but {name} has {half} and {tensor.ndim - half}"
        )
    legs: list[Leg] = list(tensor.legs)
    regrouped = False
    for axis, (left, right) in enumerate(zip(legs[:half], legs[half:])):
        found = difference(left, right, (f"leg {axis}", f"leg {half + axis}"))
        if not found and left.direction != -right.direction:
            found = f"both have direction {left.direction:+}"
        if found:
            raise InputError(f"legs {axis} and {half + axis} of {name} are not dual: {found}")
        if not same_sectors(left, right):
            common = merged([left, right])
            legs[axis], legs[half + axis], regrouped = common, common.dual(), True
    if any(tensor.total):
        raise InputError(
            f"{name} is not Hermitian: its total charge is {show_charge(tensor.total)}, not zero"
        )
    return tensor._on_legs(legs) if regrouped else tensor

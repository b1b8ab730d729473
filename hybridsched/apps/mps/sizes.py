"""The memory that DMRG's work takes beside its operands: new tensors, and a workspace."""

import math
from collections import Counter
from collections.abc import Sequence

import hybridsched as hs
from hybridsched.apps.mps.sites import reduced

_VECTORS_AT_ONCE = 48  # `lanczos` holds more than these twice while it grows
_SPARE_VECTORS = 5  # the start, the last row, two products and a widened one
_SPLIT_COPIES = 8  # a pair or its density matrix, both factors, their conjugates and multiples


def update_bytes(
    tensors: Sequence[hs.BlockTensor],
    operators: Sequence[hs.BlockTensor],
    lanczos_steps: int,
    is_noisy: bool,
    is_strict: bool,
) -> tuple[int, int]:
    """For two sites. Strictly an upper bound on the tensors; otherwise a quicker guess."""
    (left, right), channels = tensors, max(operators[0].shape[3], *operators[1].shape[::3])
    if is_strict:
        rows, columns = _squares(*left.legs[:2]), _squares(*right.legs[1:])
        pair = (math.isqrt(rows * columns) + 1) * left.dtype.itemsize  # by Cauchy and Schwarz
        density = max(rows, columns) * left.dtype.itemsize
    else:
        pair = density = left.shape[1] * max(left.nbytes, right.nbytes)
    vectors = lanczos_steps * (1 + (lanczos_steps >= _VECTORS_AT_ONCE)) + _SPARE_VECTORS
    reached = (2 + (left.dtype.kind == "c")) * channels * pair
    split = _SPLIT_COPIES * density + reached if is_noisy else _SPLIT_COPIES * pair
    return max(vectors * pair, split), (2 * channels + 1) * pair


def growth_bytes(
    tensor: hs.BlockTensor, operator: hs.BlockTensor, rightwards: bool
) -> tuple[int, int]:
    """For the environment that takes in this site."""
    sizes, channels = tensor.legs[2 * rightwards].sizes, max(operator.shape[::3])
    environment = channels * int(sizes @ sizes) * tensor.dtype.itemsize
    return environment + tensor.nbytes, (2 * channels + 1) * tensor.nbytes


def _squares(one: hs.Leg, other: hs.Leg) -> int:
    """The elements of a block-diagonal matrix on the two legs together."""
    charges = one.direction * one.charges[:, None] + other.direction * other.charges
    sizes = (one.sizes[:, None] * other.sizes).ravel().tolist()
    fused = Counter[tuple[int, ...]]()
    for charge, size in zip(reduced(charges, one.modulus).reshape(len(sizes), -1).tolist(), sizes):
        fused[tuple(charge)] += size
    return sum(size**2 for size in fused.values())

"""Pads boxes in shared memory so that a warp's accesses fall into different banks."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from hybridsched.model.network import Shape
from hybridsched.model.tilings import MOST_GROWTH, VECTOR_BYTES, box_volume

Access = Mapping[int, NDArray[np.int64]]
"""For some axes, the index that each lane of a few warps asks for."""

_BANK_BYTES = 128


def lane_indices(numbers: NDArray[np.int64], radices: Mapping[int, int]) -> Access:
    """The digits of each lane's number, the first axis fastest."""
    indices = {}
    for axis, radix in radices.items():
        numbers, indices[axis] = np.divmod(numbers, radix)
    return indices


def padded(
    box: Shape, order: Sequence[int], itemsize: int, accesses: Sequence[tuple[float, Access]]
) -> tuple[dict[int, int], int]:
    """The strides and the size of a box with the first axis fastest, for weighted accesses."""
    order = [x for x in order if box[x] > 1]
    vector = VECTOR_BYTES // itemsize
    most = MOST_GROWTH * box_volume(box, order)

    def laid_out(pads: Mapping[int, int]) -> tuple[dict[int, int], int]:
        strides, size = {}, 1
        for axis in order:
            strides[axis] = size + pads.get(axis, 0)
            size = strides[axis] * box[axis]
        return strides, -(-size // vector) * vector

    def cost(pads: Mapping[int, int]) -> float:
        strides, size = laid_out(pads)
        if pads and size > most:
            return np.inf
        # A padding that breaks vectors doubles the instructions that copy the box.
        copying = 0.1 * len(pads) + 0.5 * any(pad % vector for pad in pads.values())
        return copying + sum(weight * _passes(each, strides, itemsize) for weight, each in accesses)

    return laid_out(_descend(order[1:], sorted({1, 2, 4, vector, 2 * vector, 8}), cost))


def _descend(
    axes: Sequence[int], choices: Sequence[int], cost: Callable[[Mapping[int, int]], float]
) -> dict[int, int]:
    pads: dict[int, int] = {}
    for axis in axes:
        pads = min([pads, *(pads | {axis: pad} for pad in choices)], key=cost)
    return pads


def _passes(access: Access, strides: Mapping[int, int], itemsize: int) -> float:
    """How often the busiest bank is asked, on average over the lanes that are served together."""
    parts = [indices * strides[axis] for axis, indices in access.items() if axis in strides]
    if not parts:
        return 1.0
    banks = _BANK_BYTES // itemsize
    addresses = np.sort(np.sum(parts, axis=0).reshape(-1, banks))
    is_new = np.diff(addresses, prepend=-1) != 0
    cells = addresses % banks + banks * np.arange(len(addresses))[:, None]
    counts = np.bincount(cells[is_new], minlength=addresses.size)
    return float(counts.reshape(-1, banks).max(axis=1).mean())

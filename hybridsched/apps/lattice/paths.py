"""Products of links along paths, at every site of a periodic box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Step(NamedTuple):
    """Along an axis, by the matrices `field[x, y, z, t, slot]`."""

    axis: int
    sign: int
    field: Any
    slot: int


def walk(gauge: Any, *moves: tuple[int, int]) -> list[Step]:
    """By the gauge field's own links. Each move is an axis and a sign."""
    return [Step(axis, sign, gauge, axis) for axis, sign in moves]


def zeros(xp: Any, gauge: Any, count: int = 1) -> Any:
    return xp.zeros((*gauge.shape[:4], count, 3, 3), np.complex128)


def add_path(out: Any, slot: int, weight: float, steps: Sequence[Step], threads: int) -> None:
    """Adds the path from each site to its `out[..., slot, :, :]`. All arrays are contiguous."""
    offset, offsets = np.zeros(4, np.int64), []
    for step in steps:  # a step backwards is the adjoint of the link that leads to its start
        offset[step.axis] += min(step.sign, 0)
        offsets.append(offset.copy())
        offset[step.axis] += max(step.sign, 0)
    if type(out) is np.ndarray:
        from hybridsched.apps.lattice import path_loops

        path_loops.add(out, slot, weight, steps, np.array(offsets), threads)
        return
    product = None
    for step, offset in zip(steps, offsets):
        factor = shifted(step.field[..., step.slot, :, :], offset.tolist())
        factor = factor if step.sign > 0 else adjoint(factor)
        product = factor if product is None else product @ factor
    out[..., slot, :, :] += weight * product  # type: ignore[operator]


def shifted(field: Any, offset: Sequence[int]) -> Any:
    """Has at x what the field has at x + offset."""
    for axis, distance in enumerate(offset):
        if distance:  # CuPy's arrays answer to NumPy's functions
            field = np.roll(field, -distance, axis)
    return field


def adjoint(matrices: Any) -> Any:
    return matrices.conj().swapaxes(-1, -2)

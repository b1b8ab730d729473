"""A stack's matrices that are too large for its kernels, each of which is factorised alone."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.cost.operation import HOST, Demand, Operand
from hybridsched.cost.profile import Device
from hybridsched.linalg.dense.whole import Whole
from hybridsched.linalg.questions import Question
from hybridsched.model.dtypes import DType
from hybridsched.model.network import dense_strides
from hybridsched.runtime.arrays import on_host
from hybridsched.runtime.moving import copy, empty


def demand(question: Question, n: int, columns: int, dtype: DType, device: Device) -> Demand:
    """Of one matrix whose arrays are on the device."""
    whole = _whole(question, n, columns, dtype)
    there = frozenset({HOST if device.kind == "cpu" else device.name})
    arrays = [Operand(dtype, dense_strides(x), there) for x in (*whole.input_shapes, whole.shape)]
    return whole.demand(device, tuple(arrays))


def answer(
    question: Question, device: Device, runs: Sequence[Any], rooms: Sequence[Any], statuses: Any
) -> bool:
    """All entries have one matrix, so their right-hand sides go side by side. True if it fails."""
    home, (count, n, _) = HOST if device.kind == "cpu" else device.name, runs[0].shape
    operands, dtype, columns = [each[0] for each in runs], runs[0].dtype, 0
    if question.is_solve:
        b = runs[-1] if runs[-1].ndim == 3 else runs[-1][..., None]
        columns = count * b.shape[2]
        copy(sides := empty(home, (n, count, b.shape[2]), dtype), b.transpose(1, 0, 2))
        operands[-1] = sides.reshape(n, columns)
    whole = _whole(question, n, columns, dtype)
    whole.run(device, [*operands, output := empty(home, whole.shape, whole.dtype)], None)
    *made, status = whole.views(output)
    if question.is_solve:
        made = [made[0].reshape(sides.shape).transpose(1, 0, 2)]
    for room, values in zip(rooms, made):
        copy(room.reshape(values.shape), values)
    status = on_host(status.reshape(1))[0]
    copy(statuses, np.full(statuses.shape, status))
    return bool(status)


@functools.lru_cache(maxsize=256)
def _whole(question: Question, n: int, columns: int, dtype: DType) -> Whole:
    return Whole(question._replace(return_info=True), n, columns, dtype)

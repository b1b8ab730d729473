"""What the tasks of dense linear algebra need of a device's memory."""

from typing import Any

import numpy as np

from hybridsched.cost.operation import Operand
from hybridsched.cost.procedure import is_there
from hybridsched.cost.profile import Device
from hybridsched.model.dtypes import DType
from hybridsched.model.reader import Reader
from hybridsched.model.units import KIB


def is_usable(operand: Operand, device: Device, dtype: DType, either_order: bool = False) -> bool:
    """Whether a bench will find it usable as it lies, or with `either_order` its transpose."""
    strides = operand.strides
    if strides is None or operand.dtype != dtype or not is_there(operand, device):
        return False
    is_dense = min(strides) >= 0 and (len(strides) == 1 or strides[1] <= 1)
    return is_dense or (either_order and strides[0] == 1 and strides[1] > 0)


def scratch_bytes(device: Device, rows: int, dtype: DType) -> int:
    """For cuSOLVER's workspace, pivots and a diagonal, in a factorisation of so many rows."""
    return (device.kind == "gpu") * (16 * KIB + (32 + 2 * dtype.itemsize) * rows + rows**2 // 200)


def as_matrix(array: Any) -> Any:
    """A vector as one column."""
    if len(array.shape) == 2:
        return array
    return (np.asarray(array) if isinstance(array, Reader) else array)[:, None]

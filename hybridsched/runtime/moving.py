"""Making, viewing and copying NumPy and CuPy arrays alike."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hybridsched.backends import host_memory
from hybridsched.cost.operation import HOST
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.model.reader import Reader
from hybridsched.runtime.arrays import homes
from hybridsched.runtime.machine import this_machine


def empty(home: str, shape: Shape, dtype: DType) -> Any:
    machine = this_machine()
    return (machine.pool if home == HOST else machine.gpu(home)).empty(shape, dtype)


def address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def strided(array: Any, shape: Shape, strides: Shape) -> Any:
    if isinstance(array, np.ndarray):
        return as_strided(array, shape, strides)
    return type(array)(shape, array.dtype, array.data, strides)


def copy(target: Any, source: Any) -> None:
    """Between arrays of one shape, with a cast."""
    machine = this_machine()
    if not target.size:
        return
    if not isinstance(target, np.ndarray):
        engine = machine.gpu(homes(target)[0])
        if isinstance(source, np.ndarray | Reader):
            return engine.upload(source, target)
        with engine.computing():
            target[...] = source
    elif isinstance(source, Reader):
        source.read_into(target)
    elif isinstance(source, np.ndarray):
        host_memory.copy(target, source, machine.cpu.team)
    else:
        machine.gpu(homes(source)[0]).download(source, target)

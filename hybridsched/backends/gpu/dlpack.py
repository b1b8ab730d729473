"""Other libraries' GPU arrays as CuPy's."""

from typing import Any

import cupy


def borrowed(source: Any, index: int) -> Any:
    """A view of a DLPack capsule, or of an array that then makes the current stream wait for it."""
    if index == cupy.cuda.runtime.getDevice():
        return cupy.from_dlpack(source)
    with cupy.cuda.Device(index):
        return cupy.from_dlpack(source)

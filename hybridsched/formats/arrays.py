"""Reads arrays from .npy, .npz, HDF5, Zarr and MATLAB files, each after its header's check."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from hybridsched.errors import InputError, LimitError
from hybridsched.formats.allowance import Allowance
from hybridsched.model.dtypes import DType, numeric_dtype
from hybridsched.model.network import Shape
from hybridsched.model.units import MIB, format_bytes
from hybridsched.storage import matlab_files
from hybridsched.storage.files import file_bytes
from hybridsched.storage.numpy_files import open_npz, read_header
from hybridsched.storage.places import Place
from hybridsched.storage.stored import Stored

__all__ = ["as_tensor", "open_npz", "read_member", "read_npy", "read_packed", "read_stored"]

MEMORY_MAP_BYTES = 16 * MIB


def read_member(
    archive: zipfile.ZipFile, name: str, max_bytes: float = math.inf, shape: Shape | None = None
) -> np.ndarray:
    if (size := archive.getinfo(name).file_size) > max_bytes:
        raise LimitError(f"has {size:,} bytes but may have {max_bytes:,}")
    with archive.open(name) as stream:
        _check_header(stream, size, shape)
        _check_memory(size)
        return npy.read_array(stream, allow_pickle=False)


def as_tensor(array: np.ndarray) -> np.ndarray:
    dtype = numeric_dtype(array.dtype, "the array")
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def read_npy(path: Path) -> np.ndarray:
    size = file_bytes(path)
    with path.open("rb") as stream:
        if _check_header(stream, size).isnative and size >= MEMORY_MAP_BYTES:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        _check_memory(size)
        return npy.read_array(stream, allow_pickle=False)


def read_stored(stored: Stored) -> np.ndarray:
    """A copy, since writing to an HDF5 file may reuse the bytes under a memory map."""
    _check_memory(stored.nbytes)
    return np.array(stored.open())


def read_packed(place: Place, allowance: Allowance) -> np.ndarray | None:
    """A MATLAB variable that cannot be read by range, or None for any other array."""
    if place.format != "mat" or not (layout := matlab_files.variable_layout(place)).is_packed:
        return None
    allowance.spend(layout.nbytes, "being compressed, it")
    if place.roots is not None:  # the service's workers unpack it
        return None
    _check_memory(layout.nbytes)
    return matlab_files.read_packed(place)


def _check_header(stream: IO[bytes], size: int, expected: Shape | None = None) -> DType:
    layout = read_header(stream, size)
    if expected not in (None, layout.shape):
        raise InputError(f"has shape {layout.shape} but the other entries call for {expected}")
    stream.seek(0)
    return layout.dtype


def _check_memory(size: int) -> None:
    if size <= MIB:
        return
    from hybridsched.runtime.hardware import host_memory

    if size > (free := host_memory()[1]):
        raise InputError(
            f"needs {format_bytes(size)} of memory but {format_bytes(free)} is available; "
            "a .npy file in native byte order is memory-mapped instead"
        )

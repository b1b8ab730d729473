"""Reads arrays from .npy, .npz and HDF5 files, checking each header before its data."""

import math
import os
import re
import reprlib
import unicodedata
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
from numpy.lib import format as npy

from hybridsched.errors import InputError
from hybridsched.formats.files import file_bytes, reading
from hybridsched.model.dtypes import DType, numeric_dtype
from hybridsched.model.units import MIB, format_bytes

MEMORY_MAP_BYTES = 16 * MIB

_CONTAINER = re.compile(r"\.(npz|h5|hdf5|hdf)\s*(:|$)", re.IGNORECASE)


class ArrayFiles(ExitStack):
    """Follows references from one folder. Each archive is opened and each array read once."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._archives: dict[Path, zipfile.ZipFile] = {}
        self._arrays: dict[str, np.ndarray] = {}

    def read(self, reference: str) -> np.ndarray:
        if reference not in self._arrays:
            path, key = _locate(self._folder, reference.strip())
            with reading(f"{path}:{key}" if key else str(path)):
                self._arrays[reference] = as_tensor(self._read(path, key))
        return self._arrays[reference]

    def _read(self, path: Path, key: str) -> np.ndarray:
        if path.suffix.lower() == ".npy":
            return _read_npy(path)
        if path.suffix.lower() != ".npz":
            return _read_hdf5(path, key)
        if path not in self._archives:
            self._archives[path] = self.enter_context(open_npz(path))
        names = self._archives[path].namelist()
        found = [name for name in names if name in (key, f"{key}.npy")]
        if len(found) != 1:
            keys = reprlib.repr([name.removesuffix(".npy") for name in names])
            raise InputError(f"{len(found)} entries have the key {key!r}; the keys are {keys}")
        return read_member(self._archives[path], found[0])


def open_npz(path: Path) -> zipfile.ZipFile:
    file_bytes(path)
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise InputError("is truncated or is not an .npz archive") from None


def read_member(archive: zipfile.ZipFile, name: str, max_bytes: float = math.inf) -> np.ndarray:
    if (size := archive.getinfo(name).file_size) > max_bytes:
        raise InputError(f"has {size:,} bytes but may have {max_bytes:,}")
    with archive.open(name) as stream:
        _check_header(stream, size)
        _check_memory(size)
        return npy.read_array(stream, allow_pickle=False)


def as_tensor(array: np.ndarray) -> np.ndarray:
    dtype = numeric_dtype(array.dtype, "the array")
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def _locate(folder: Path, reference: str) -> tuple[Path, str]:
    """Split at the colon that follows the name of an existing file: names may have colons too."""
    splits = [
        (reference[: match.end(1)], reference[match.end() :].strip())
        for match in _CONTAINER.finditer(reference)
    ]
    if reference.lower().endswith(".npy"):
        splits.append((reference, ""))
    if not splits:
        raise InputError(
            f"{reference!r:.200} is neither a number nor a path "
            "like a.npy, data.npz:key or data.h5:/group/name"
        )
    found = [(path, key) for name, key in splits if (path := _existing(folder, name))]
    if len(found) > 1:
        raise InputError(f"{reference!r} could mean {found[0][0]} or {found[1][0]}; rename one")
    return found[0] if found else (folder / splits[0][0], splits[0][1])


def _existing(folder: Path, name: str) -> Path | None:
    """The name as written, else with Windows' separators or macOS's accents converted."""
    slashed = name.replace("\\", "/")
    names = name, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    return next((folder / name for name in names if os.path.exists(folder / name)), None)


def _read_npy(path: Path) -> np.ndarray:
    size = file_bytes(path)
    with path.open("rb") as stream:
        if _check_header(stream, size).isnative and size >= MEMORY_MAP_BYTES:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        _check_memory(size)
        return npy.read_array(stream, allow_pickle=False)


def _read_hdf5(path: Path, key: str) -> np.ndarray:
    import h5py

    file_bytes(path)
    with h5py.File(path, "r") as file:
        dataset: Any = file.get(key) if key else None
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            raise InputError(f"no dataset at {key!r}; the root holds {reprlib.repr(list(file))}")
        _check_memory(math.prod(dataset.shape) * numeric_dtype(dataset.dtype, "it").itemsize)
        return np.asarray(dataset[()])


def _check_header(stream: IO[bytes], size: int) -> DType:
    """NumPy allocates whatever a header claims, and ignores data beyond that."""
    first = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise InputError("holds Python objects, which are never unpickled; save numbers or text")
    claimed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if claimed != held:
        raise InputError(
            f"the header claims {claimed:,} bytes ({dtype}, shape {shape}) but {held:,} follow it"
        )
    stream.seek(0)
    return dtype


def _check_memory(size: int) -> None:
    if size > (free := psutil.virtual_memory().available):
        raise InputError(
            f"needs {format_bytes(size)} of memory but {format_bytes(free)} is available; "
            "a .npy file in native byte order is memory-mapped instead"
        )

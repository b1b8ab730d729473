"""A reference to an array in a file, which any process that sees the file can open."""

import functools
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib import format as npy

from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType, numeric_dtype
from hybridsched.model.network import Shape
from hybridsched.model.reader import Reader
from hybridsched.model.units import MIB, format_bytes
from hybridsched.storage import hdf5_files, matlab_files, numpy_files, zarr_folders
from hybridsched.storage.confinement import confined, open_file
from hybridsched.storage.files import file_token, reading
from hybridsched.storage.layout import Layout
from hybridsched.storage.places import Place, parse_place
from hybridsched.storage.window import Window

MAX_UNPACKED_BYTES = 64 * MIB


@dataclass(frozen=True)
class Stored:
    place: Place
    shape: Shape
    dtype: DType
    strides: Shape | None
    """In bytes, as `open` will have them. None if it gives a Reader."""
    token: str
    """Changes when the file does."""
    source: "Layout | Mapping"

    def __str__(self) -> str:
        return str(self.place)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def open(self) -> np.ndarray | Reader:
        """The values that the file has now, provided that they still have this layout."""
        with reading(str(self.place)):
            if isinstance(self.source, Mapping):
                if self._status().st_ino != self.source.inode:
                    raise InputError("has been replaced since it was memory-mapped")
                return self._map(self.source.offset, self.strides, self.source.mode)
            if self.place.format == "zarr":
                self._status()
                array = zarr_folders.open_array(self.place.path, self.place.key, self.place.roots)
                self._check(array.shape, array.dtype)
                return self._window(functools.partial(nullcontext, array))
            if file_token(self._status()) != self.token:
                now = inspect(self.place)
                self._check(now.shape, now.dtype)
                if (now.strides, now.dtype) != (self.strides, self.dtype):
                    raise InputError("has been saved again in another layout since it was found")
                self = now
            return self._open_unchanged()

    def _open_unchanged(self) -> np.ndarray | Reader:
        layout = self.source
        assert isinstance(layout, Layout)
        if layout.offset is None:
            return _unpacked(self) if layout.is_packed else self._window(self._dataset)
        array = self._map(layout.offset, layout.strides, "r")
        if self.strides is None:
            return self._window(functools.partial(nullcontext, array))
        return array

    def _status(self) -> os.stat_result:
        try:
            return confined(self.place.path, self.place.roots).stat()
        except FileNotFoundError:
            raise InputError(
                f"is gone, or cannot be seen from {platform.node()}; "
                "workers on other hosts need the file under the same path"
            ) from None

    def _check(self, shape: Shape, dtype: DType) -> None:
        if shape != self.shape or not np.can_cast(dtype, self.dtype, "equiv"):
            raise InputError(
                f"has changed: it was {self.dtype} of shape {self.shape} "
                f"and is now {dtype} of shape {shape}"
            )

    def _map(self, offset: int, strides: Any, mode: Literal["r", "r+"]) -> np.ndarray:
        dtype = self.source.dtype if isinstance(self.source, Layout) else self.dtype
        if not self.nbytes:
            return np.ndarray(self.shape, dtype, bytearray(dtype.itemsize), 0, strides)
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, strides)]
        low = offset + sum(x for x in reaches if x < 0)
        high = offset + sum(x for x in reaches if x > 0) + dtype.itemsize
        if (size := self._status().st_size) < high:
            raise InputError(f"is truncated: it has {size:,} bytes but needs {high:,}")
        path, roots = self.place.path, self.place.roots
        with nullcontext(path) if roots is None else open_file(path, roots) as file:
            memory = np.memmap(file, np.uint8, mode, low, high - low)
        return np.ndarray(self.shape, dtype, memory, offset - low, strides)

    @contextmanager
    def _dataset(self) -> Iterator[Any]:
        place = self.place
        with (
            matlab_files.open_variable(place)
            if place.format == "mat"
            else hdf5_files.open_dataset(place.path, place.key, place.roots)
        ) as dataset:
            self._check(dataset.shape, dataset.dtype)
            yield dataset

    def _window(self, source: Any) -> Window:
        ranges, axes = tuple(map(range, self.shape)), tuple(range(len(self.shape)))
        return Window(str(self.place), source, self.shape, self.dtype, ranges, axes)


@dataclass(frozen=True)
class Mapping:
    """A caller's memory map. No header describes it, so only the very same file will do."""

    offset: int
    inode: int
    mode: Literal["r", "r+"]


def locate(reference: str | os.PathLike[str]) -> Stored:
    """The array in a.npy, data.npz:key, data.h5:/a/b, data.mat:name, a.zarr or a.zarr:/a/b."""
    place = parse_place(reference)
    with reading(str(place)):
        return inspect(place)


def inspect(place: Place) -> Stored:
    """Reads metadata only."""
    path, key, roots = place.path, place.key, place.roots
    token = file_token(confined(path, roots).stat())
    if place.format == "npy":
        layout = numpy_files.npy_layout(path, roots)
    elif place.format == "npz":
        with numpy_files.open_npz(path, roots) as archive:
            layout = numpy_files.member_layout(archive, numpy_files.find_member(archive, key))
    elif place.format == "hdf5":
        layout = hdf5_files.dataset_layout(path, key, roots)
        if roots is not None:
            token = hdf5_files.dataset_token(path, key, roots)
    elif place.format == "mat":
        layout = matlab_files.variable_layout(place)
        if roots is not None:
            token = matlab_files.linked_token(place) or token
    else:
        array = zarr_folders.open_array(path, key, roots)
        layout, token = Layout(array.shape, array.dtype), zarr_folders.array_token(path, key, roots)
    return stored_at(place, layout, token)


def stored_at(place: Place, layout: Layout, token: str) -> Stored:
    dtype = numeric_dtype(layout.dtype, "the array")
    if layout.is_packed:
        if layout.nbytes > MAX_UNPACKED_BYTES:
            how, advice = "compressed", "numpy.save or numpy.savez"
            if place.format == "mat":
                how, advice = "compressed, complex or stored in a narrower type", "-v7.3"
            raise InputError(
                f"has {format_bytes(layout.nbytes)} and is {how}, so it cannot be read by "
                f"range; save it with {advice}, or as HDF5 or Zarr"
            )
    elif layout.offset is None or layout.offset % dtype.alignment:  # kernels need alignment
        return Stored(place, layout.shape, dtype.newbyteorder("="), None, token, layout)
    return Stored(place, layout.shape, dtype, layout.strides, token, layout)


@functools.lru_cache(maxsize=2)
def _unpacked(stored: Stored) -> np.ndarray:
    place = stored.place
    if place.format == "mat":
        layout = matlab_files.variable_layout(place)
        stored._check(layout.shape, layout.dtype)
        array = matlab_files.read_packed(place)
        stored._check(array.shape, array.dtype)
    else:
        with numpy_files.open_npz(place.path, place.roots) as archive:
            name = numpy_files.find_member(archive, place.key)
            layout = numpy_files.member_layout(archive, name)
            stored._check(layout.shape, layout.dtype)
            with archive.open(name) as member:
                array = npy.read_array(member, allow_pickle=False)
    return np.lib.stride_tricks.as_strided(array, strides=stored.strides, writeable=False)

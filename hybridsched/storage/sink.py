"""A result that is written straight to a file."""

import io
import math
import os
import shutil
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy

from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType, numeric_dtype
from hybridsched.model.network import Shape
from hybridsched.model.units import format_bytes
from hybridsched.storage import hdf5_files, zarr_folders
from hybridsched.storage.files import draft_beside, reading, writing
from hybridsched.storage.places import parse_place
from hybridsched.storage.stored import Stored, inspect

DEFAULT_DATASET = "/result"


class Sink:
    """`array` starts as zeros in a temporary .npy file. The target changes only at `commit`.

    Leaving a `with` block, or dropping the sink, aborts it unless it was committed.
    """

    def __init__(self, reference: str | os.PathLike[str], shape: Shape, dtype: Any) -> None:
        place = parse_place(reference)
        if place.format == "hdf5" and not place.key.strip("/"):
            place = replace(place, key=DEFAULT_DATASET)
        self._place, self._path = place, Path(os.path.realpath(place.path))
        shape, dtype = tuple(map(int, shape)), numeric_dtype(dtype, "the result")
        with reading(str(place)):
            self._check_target(dtype)
            self._check_room(math.prod(shape) * dtype.itemsize)
        self._draft = draft_beside(self._path)
        self._remove = weakref.finalize(self, _remove, self._draft, os.getpid())
        try:
            with writing(place):
                self.array = _reserve(self._draft, shape, dtype)
        except BaseException:
            self.abort()
            raise

    @property
    def target(self) -> tuple[Path, str]:
        """Equal for sinks that would replace the same array."""
        return self._path, self._place.key.strip("/")

    def commit(self) -> Stored:
        """If this fails, the values stay in a file that the error names."""
        if not self._remove.alive:
            raise InputError(f"{self._place}: the result was already committed or aborted")
        try:
            self._check_target(self.array.dtype)
            self._put_in_place()
        except Exception as error:
            kept = self._path.with_name(f"{self._path.stem}-{self._draft.name[1:9]}.npy")
            with writing(self._place):
                self._draft.rename(kept)
            raise InputError(
                f"{self._place} could not be written: {error}; the result is kept in {kept}"
            ) from error
        finally:
            self.abort()
        with reading(str(self._place)):
            return inspect(self._place)

    def abort(self) -> None:
        self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def _put_in_place(self) -> None:
        if self._place.format == "hdf5":
            hdf5_files.write_dataset(self._path, self._place.key, self.array)
        elif self._place.format == "zarr":
            zarr_folders.write_array(self._path, self._place.key, self.array)
        else:
            if self._path.exists():
                # Otherwise a crash could leave neither the earlier values nor the new ones.
                with self._draft.open("rb") as stream:
                    os.fsync(stream.fileno())
                shutil.copymode(self._path, self._draft)
            self._draft.replace(self._path)

    def _check_target(self, dtype: DType) -> None:
        path, place = self._path, self._place
        if place.format == "npz":
            raise InputError("an .npz archive cannot be written by range; use .npy, .h5 or .zarr")
        if place.format == "mat":
            raise InputError("MATLAB files are not written; use .h5, which h5read reads")
        if not path.parent.is_dir():
            raise InputError(f"the folder {path.parent} does not exist")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError("is read-only")
        if place.format == "zarr":
            zarr_folders.check_array_target(path, place.key, dtype)
        elif path.exists() and not path.is_file():
            raise InputError("is a directory" if path.is_dir() else "is not a regular file")
        elif place.format == "hdf5":
            hdf5_files.check_dataset_target(path, place.key)

    def _check_room(self, nbytes: int) -> None:
        is_copied = self._place.format != "npy"
        needed, free = nbytes * (1 + is_copied), shutil.disk_usage(self._path.parent).free
        if needed > free:
            why = " (the result and a temporary copy, which .npy does without)" * is_copied
            raise InputError(
                f"needs {format_bytes(needed)}{why} but the disk has {format_bytes(free)} free"
            )


def _reserve(path: Path, shape: Shape, dtype: DType) -> np.ndarray:
    """A write to a map with no disk behind it would kill the process."""
    header, nbytes = io.BytesIO(), math.prod(shape) * dtype.itemsize
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header, fields)
    with path.open("xb") as stream:
        start = stream.write(header.getvalue())
        stream.truncate(start + nbytes)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(stream.fileno(), 0, start + nbytes)
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r+"), start)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits the finaliser
        path.unlink(missing_ok=True)

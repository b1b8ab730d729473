"""Finds, opens and replaces the datasets of HDF5 files."""

import functools
import os
import reprlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.storage.confinement import Roots
from hybridsched.storage.files import draft_beside, file_bytes
from hybridsched.storage.layout import SLAB_BYTES, Layout, slab_shape, slabs

if TYPE_CHECKING:
    from hybridsched.storage.hdf5_links import ConfinedFiles

_LOCK_WAIT_S = 2.0  # other jobs hold a file only while they read one window


@contextmanager
def open_items(path: Path, roots: Roots) -> Iterator[tuple[Any, Callable[[str], Any]]]:
    """The file, and what finds a key in it without leaving the roots."""
    if roots is None:
        with _open_file(path, "r") as file:
            yield file, file.get
    else:
        with _confined_files(roots) as files:
            yield files.file(path), functools.partial(files.get, path)


@contextmanager
def open_dataset(path: Path, key: str, roots: Roots = None) -> Iterator[Any]:
    """The file is not kept open, since its lock would stop anyone from writing to it."""
    import h5py

    with open_items(path, roots) as (file, get):
        dataset = get(key or _only_dataset(file))
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            raise InputError(f"no dataset at {key!r}; the root holds {reprlib.repr(list(file))}")
        yield dataset


def dataset_token(path: Path, key: str, roots: Roots) -> str:
    """Of every file that the dataset needs."""
    with _confined_files(roots) as files:
        files.get(path, key or _only_dataset(files.file(path)))
        return "+".join(files.tokens)


def dataset_layout(path: Path, key: str, roots: Roots = None) -> Layout:
    with open_dataset(path, key, roots) as dataset:
        # The string of a dtype drops h5py's notes on it, such as the names of an enumeration.
        dtype = np.dtype(dataset.dtype.str) if dataset.dtype.kind in "biufc" else dataset.dtype
        return Layout(dataset.shape, dtype, plain_offset(dataset, dtype, path))


def plain_offset(dataset: Any, dtype: np.dtype[Any], path: Path) -> int | None:
    """Where the values lie in the file, if they can be memory-mapped as `dtype`."""
    import h5py

    is_plain = (
        dataset.id.get_create_plist().get_layout() == h5py.h5d.CONTIGUOUS
        and dataset.id.get_storage_size() == dataset.nbytes > 0
        and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
        and os.path.samefile(dataset.file.filename, path)  # a link may lead to another file
    )
    return dataset.id.get_offset() if is_plain else None


def check_dataset_target(path: Path, key: str) -> None:
    import h5py

    if not path.exists() or not path.stat().st_size:
        return
    with _open_file(path, "r") as file:
        if key in file and not isinstance(file.get(key), h5py.Dataset):
            raise InputError(f"{key!r} is not a dataset, and is not replaced; name a dataset")
        for parent in map(str, PurePosixPath(key).parents):
            if parent in file and not isinstance(file.get(parent), h5py.Group):
                raise InputError(f"{parent!r} is not a group, so it cannot hold {key!r}")


def write_dataset(path: Path, key: str, array: np.ndarray) -> None:
    """An earlier dataset keeps its name until the new one is whole."""
    import h5py

    if path.exists() and path.stat().st_size:
        with _open_file(path, "r+") as file:
            _replace(file, key, array)
        return
    draft = draft_beside(path)
    try:
        with h5py.File(draft, "x") as file:
            _replace(file, key, array)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _replace(file: Any, key: str, array: np.ndarray) -> None:
    name = PurePosixPath("/", key)
    group = file.require_group(str(name.parent))
    dataset = group.create_dataset(None, array.shape, array.dtype)
    ones = (1,) * array.ndim
    slab = slab_shape(array.shape, SLAB_BYTES // array.itemsize, ones, ones)
    for region in slabs(array.shape, slab, (0,) * array.ndim) if array.size else ():
        dataset[region] = array[region]
    file.flush()
    if name.name in group:
        del group[name.name]
    group[name.name] = dataset


def _confined_files(roots: Roots) -> "ConfinedFiles":
    from hybridsched.storage.hdf5_links import ConfinedFiles

    return ConfinedFiles(roots, functools.partial(_open_file, mode="r"))


def _open_file(path: Path, mode: str) -> Any:
    import h5py

    file_bytes(path)
    deadline = time.monotonic() + _LOCK_WAIT_S
    while True:
        try:
            return h5py.File(path, mode)
        except OSError as error:
            if not isinstance(error, BlockingIOError) and "already open" not in str(error):
                raise
            if time.monotonic() > deadline:
                raise InputError("the file is open elsewhere; close it there first") from None
            time.sleep(0.02)


def _only_dataset(file: Any) -> str:
    """`visit` follows hard links only, so this opens no other file."""
    import h5py

    names: list[str] = []
    file.visit(names.append)
    datasets = [f"/{name}" for name in names if isinstance(file.get(name), h5py.Dataset)]
    if len(datasets) != 1:
        raise InputError(
            f"holds {len(datasets)} datasets, {reprlib.repr(datasets)}; "
            "name one after a colon, as in data.h5:/group/name"
        )
    return datasets[0]

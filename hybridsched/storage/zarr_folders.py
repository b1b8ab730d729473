"""Finds, opens and replaces Zarr arrays on a local disk."""

import hashlib
import json
import os
import reprlib
import shutil
import stat
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.storage.confinement import Roots, confined, open_file
from hybridsched.storage.files import draft_beside, file_token
from hybridsched.storage.layout import SLAB_BYTES, slabs
from hybridsched.storage.places import zarr_version


def open_array(store: Path, key: str, roots: Roots = None) -> Any:
    """By its own folder, since a store's consolidated metadata may be out of date."""
    from hybridsched.storage.zarr_reading import open_folder

    folder = confined(_folders(store, key)[-1], roots)
    confined(store, roots).stat()
    if not _is_array(folder, roots):
        if not zarr_version(store, roots):
            raise InputError("is not a Zarr array or group: it has no zarr.json or .zarray")
        group = folder if zarr_version(folder, roots) else store
        names = sorted(each.name for each in group.iterdir() if zarr_version(each, roots))
        raise InputError(
            f"no array at {key or '/'!r}; {group.name} holds {reprlib.repr(names)}; "
            "name one after a colon, as in store.zarr:/group/name"
        )
    return open_folder(folder, roots)


def array_token(store: Path, key: str, roots: Roots = None) -> str:
    """Of every chunk, since writing one leaves the metadata as it was."""
    digest, pending, seen = hashlib.sha256(), [confined(_folders(store, key)[-1], roots)], set()
    while pending:
        for entry in sorted(os.scandir(pending.pop()), key=lambda entry: entry.name):
            path = confined(Path(entry), roots) if entry.is_symlink() else Path(entry)
            status = path.stat()
            if not stat.S_ISDIR(status.st_mode):
                digest.update(file_token(status).encode())
            elif (status.st_dev, status.st_ino) not in seen:
                seen.add((status.st_dev, status.st_ino))
                pending.append(path)
    return digest.hexdigest()[:32]


def check_array_target(store: Path, key: str, dtype: np.dtype[Any]) -> None:
    *groups, folder = _folders(store, key)
    if dtype.char in "gG":
        raise InputError(f"Zarr has no dtype {dtype}; write .npy or HDF5")
    for group in groups:
        if not _is_vacant(group) and (_is_array(group) or not zarr_version(group)):
            raise InputError(f"{group.name} is not a Zarr group, so it cannot hold {key!r}")
    if not _is_vacant(folder) and not _is_array(folder):
        raise InputError(f"{folder.name} exists and is not a Zarr array, so it is not replaced")


def write_array(store: Path, key: str, array: np.ndarray) -> None:
    """In the version of Zarr that is there. An earlier array stays until the new one is whole."""
    import zarr

    *groups, folder = _folders(store, key)
    version = zarr_version(store) or 3
    for group in groups:
        if not zarr_version(group):
            zarr.create_group(zarr.storage.LocalStore(group), zarr_format=version)
    folder = Path(os.path.realpath(folder))
    draft, earlier, chunks = draft_beside(folder), draft_beside(folder), _chunks(array)
    try:
        written = zarr.create_array(
            zarr.storage.LocalStore(draft),
            shape=array.shape,
            dtype=array.dtype,
            chunks=chunks,
            zarr_format=version,
        )
        for region in slabs(array.shape, chunks, (0,) * array.ndim) if array.size else ():
            written[region] = array[region]
        if _is_array(folder):
            folder.rename(earlier)
        try:
            draft.replace(folder)
        except BaseException:
            if earlier.exists() and not folder.exists():
                earlier.rename(folder)
            raise
        shutil.rmtree(earlier, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for group in reversed(groups):
        if (group / ".zmetadata").exists() or _metadata(group).get("consolidated_metadata"):
            with warnings.catch_warnings(action="ignore"):
                zarr.consolidate_metadata(zarr.storage.LocalStore(group))


def _chunks(array: np.ndarray) -> tuple[int, ...]:
    """Near to cubes, so that a later window along any axis wastes little."""
    chunks = np.maximum(np.array(array.shape, np.int64), 1)
    while chunks.prod() * array.itemsize > SLAB_BYTES:
        chunks[chunks.argmax()] -= chunks.max() // 2
    return tuple(chunks.tolist())


def _folders(store: Path, key: str) -> list[Path]:
    """From the store down to the key's folder."""
    names = [name for name in key.replace("\\", "/").split("/") if name]
    if {".", ".."} & set(names):
        raise InputError("a key may not have '.' or '..' as a part")
    return [store.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def _metadata(folder: Path, roots: Roots = None) -> dict[str, Any]:
    if not os.path.isfile(confined(folder / "zarr.json", roots)):
        return {}
    with open_file(folder / "zarr.json", roots) as stream:
        return json.load(stream)


def _is_array(folder: Path, roots: Roots = None) -> bool:
    is_version_2 = os.path.isfile(confined(folder / ".zarray", roots))
    return is_version_2 or _metadata(folder, roots).get("node_type") == "array"


def _is_vacant(folder: Path) -> bool:
    return not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir()))

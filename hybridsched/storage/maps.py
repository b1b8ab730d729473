"""Finds the file and range behind a memory-mapped array."""

import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from hybridsched.storage.files import file_token
from hybridsched.storage.places import Place
from hybridsched.storage.stored import Mapping, Stored

_inodes: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def mapped(array: np.ndarray) -> Stored | None:
    """None unless another process would see the same values in the file."""
    root: Any = array
    while not isinstance(base := getattr(root, "base", None), mmap.mmap):
        if base is None:
            return None
        root = base
    if not isinstance(root, np.memmap) or root.filename is None or root.mode == "c":
        return None
    path = Path(os.path.realpath(root.filename))
    try:
        status = path.stat()
    except OSError:
        return None
    if base not in _inodes and _is_map_of(root, path):
        _inodes[base] = status.st_ino
    if _inodes.get(base) != status.st_ino or not array.flags.aligned:
        return None
    token = file_token(status)
    if root.mode != "r":  # writes through a map need not move the file's time
        token += f"-{os.urandom(8).hex()}"
    offset = root.offset + array.ctypes.data - root.ctypes.data
    source = Mapping(offset, status.st_ino, "r+" if array.flags.writeable else "r")
    return Stored(Place(path, "npy"), array.shape, array.dtype, array.strides, token, source)


def _is_map_of(root: Any, path: Path) -> bool:
    """Linux lists a map under its file's present name, which it loses when it is replaced."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return bool(root.base.size() == path.stat().st_size)
    address = root.ctypes.data
    for line in lines:
        low, high = line.partition(b" ")[0].split(b"-")
        if int(low, 16) <= address < int(high, 16):
            return line.split(None, 5)[-1] == os.fsencode(path)
    return False

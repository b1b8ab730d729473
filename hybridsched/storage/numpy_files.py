"""Finds where the values lie in .npy files and .npz archives."""

import math
import reprlib
import struct
import zipfile
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from hybridsched.errors import InputError
from hybridsched.storage.files import file_bytes
from hybridsched.storage.layout import Layout

_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def read_header(stream: IO[bytes], size: int) -> Layout:
    """NumPy allocates whatever a header claims, and ignores data beyond that."""
    first = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    if dtype.hasobject:
        raise InputError("holds Python objects, which are never unpickled; save numbers or text")
    claimed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if claimed != held or min(shape, default=0) < 0:
        raise InputError(
            f"the header claims {claimed:,} bytes ({dtype}, shape {shape}) but {held:,} follow it"
        )
    return Layout(shape, dtype, stream.tell(), fortran)


def npy_layout(path: Path) -> Layout:
    size = file_bytes(path)
    with path.open("rb") as stream:
        return read_header(stream, size)


def open_npz(path: Path) -> zipfile.ZipFile:
    file_bytes(path)
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise InputError("is truncated or is not an .npz archive") from None


def member_name(archive: zipfile.ZipFile, key: str) -> str:
    names = archive.namelist()
    found = [name for name in names if name in (key, f"{key}.npy")]
    if len(found) != 1:
        keys = reprlib.repr([name.removesuffix(".npy") for name in names])
        raise InputError(f"{len(found)} entries have the key {key!r}; the keys are {keys}")
    return found[0]


def member_layout(path: Path, key: str) -> tuple[str, Layout]:
    """The member's name too. Without a key, an archive of one array gives that."""
    with open_npz(path) as archive:
        names = archive.namelist()
        info = archive.getinfo(member_name(archive, key) if key or len(names) != 1 else names[0])
        with archive.open(info) as member:
            layout = read_header(member, info.file_size)
    if info.compress_type != zipfile.ZIP_STORED:
        return info.filename, layout._replace(offset=None)
    with path.open("rb") as stream:
        stream.seek(info.header_offset)
        skipped = sum(_ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size)))
        return info.filename, layout._replace(offset=stream.tell() + skipped + (layout.offset or 0))

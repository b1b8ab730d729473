"""Finds where the values lie in .npy files and .npz archives."""

import io
import math
import os
import reprlib
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from hybridsched.errors import InputError
from hybridsched.storage.confinement import Roots, open_file
from hybridsched.storage.layout import Layout

_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_MAX_HEADER_BYTES = 2**16


def read_header(stream: IO[bytes], size: int) -> Layout:
    """NumPy allocates whatever a header claims, and ignores data beyond that."""
    first = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    prefix = stream.read(2 if first else 4)
    if (length := int.from_bytes(prefix, "little")) > _MAX_HEADER_BYTES:
        raise InputError(f"the header claims to be {length:,} bytes long")
    shape, fortran, dtype = read(io.BytesIO(prefix + stream.read(length)))
    if dtype.hasobject:
        raise InputError("holds Python objects, which are never unpickled; save numbers or text")
    claimed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if claimed != held or min(shape, default=0) < 0:
        raise InputError(
            f"the header claims {claimed:,} bytes ({dtype}, shape {shape}) but {held:,} follow it"
        )
    return Layout(shape, dtype, stream.tell(), fortran)


def npy_layout(path: Path, roots: Roots = None) -> Layout:
    with open_file(path, roots) as stream:
        return read_header(stream, os.fstat(stream.fileno()).st_size)


@contextmanager
def open_npz(path: Path, roots: Roots = None) -> Iterator[zipfile.ZipFile]:
    with open_file(path, roots) as stream, as_archive(stream) as archive:
        yield archive


def as_archive(stream: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(stream)
    except zipfile.BadZipFile:
        raise InputError("is truncated or is not an .npz archive") from None


def member_name(archive: zipfile.ZipFile, key: str) -> str:
    names = archive.namelist()
    found = [name for name in names if name in (key, f"{key}.npy")]
    if len(found) != 1:
        keys = reprlib.repr([name.removesuffix(".npy") for name in names])
        raise InputError(f"{len(found)} entries have the key {key!r}; the keys are {keys}")
    return found[0]


def find_member(archive: zipfile.ZipFile, key: str) -> str:
    """Without a key, an archive of one array gives that."""
    names = archive.namelist()
    return member_name(archive, key) if key or len(names) != 1 else names[0]


def member_layout(archive: zipfile.ZipFile, name: str) -> Layout:
    info, stream = archive.getinfo(name), archive.fp
    with archive.open(info) as member:
        layout = read_header(member, info.file_size)
    if info.compress_type != zipfile.ZIP_STORED:
        return layout._replace(offset=None, is_packed=True)
    assert stream is not None
    stream.seek(info.header_offset)
    start = sum(_ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))) + stream.tell()
    if info.compress_size != info.file_size or start + info.file_size > archive.start_dir:
        raise InputError(f"the archive's directory claims {info.file_size:,} bytes that it lacks")
    return layout._replace(offset=start + (layout.offset or 0))

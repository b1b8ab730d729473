"""Makes an .npz slab by slab, without seeking and with its length known in advance.

zipfile cannot tell the length, so the records are written here, always in their 64-bit form.
"""

import io
import math
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib import format as npy

from hybridsched.cost.operation import HOST
from hybridsched.model.units import KIB
from hybridsched.runtime.arrays import Resident, is_cupy, on_host
from hybridsched.runtime.lazy.array import is_dask_array
from hybridsched.storage import Stored
from hybridsched.storage.layout import SLAB_BYTES, Layout, slab_shape, slabs

Chunk = bytes | memoryview

_JOINED_BYTES = 256 * KIB
_WIDE = 0xFFFFFFFF  # in place of a number that is in the 64-bit record
_VERSION = 45
# The version needed; the CRC follows the data; no compression; midnight on 1 January 1980.
_COMMON = struct.pack("<5H", _VERSION, 8, 0, 0, 33)
_PADDING_ID = 0xD935
_DESCRIPTOR = struct.Struct("<4sIQQ")


class NpzStream:
    """Of NumPy, CuPy and Dask arrays, residents and `Stored`s, which must not change meanwhile."""

    def __init__(self, entries: Iterable[tuple[str, Any]]) -> None:
        self._members: list[_Member] = []
        offset = 0
        for key, value in entries:
            self._members.append(member := _Member(key, value, offset))
            offset += len(member.head) + int(member.value.nbytes) + _DESCRIPTOR.size
        self._directory_offset = offset
        self.nbytes = offset + len(self._directory([0] * len(self._members)))

    def chunks(self) -> Iterator[Chunk]:
        joined = bytearray()
        for piece in self._pieces():
            if joined and len(joined) + len(piece) > _JOINED_BYTES:
                yield bytes(joined)
                joined.clear()
            if len(piece) > _JOINED_BYTES:
                yield piece
            else:
                joined += piece
        if joined:
            yield bytes(joined)

    def _pieces(self) -> Iterator[Chunk]:
        crcs = []
        for member in self._members:
            yield member.head
            crc = zlib.crc32(member.header)
            for slab in _slabs_of(member.value, member.fortran):
                crc = zlib.crc32(slab, crc)
                yield slab
            yield _DESCRIPTOR.pack(b"PK\7\10", crc, member.size, member.size)
            crcs.append(crc)
        yield self._directory(crcs)

    def _directory(self, crcs: list[int]) -> bytes:
        records = b"".join(member.record(crc) for member, crc in zip(self._members, crcs))
        count, size, offset = len(crcs), len(records), self._directory_offset
        numbers = 44, _VERSION, _VERSION, 0, 0, count, count, size, offset
        narrow = *[min(count, 0xFFFF)] * 2, min(size, _WIDE), min(offset, _WIDE)
        return (
            records
            + struct.pack("<4sQ2H2I4Q", b"PK\6\6", *numbers)
            + struct.pack("<4sIQI", b"PK\6\7", 0, offset + size, 1)
            + struct.pack("<4s4x2H2I2x", b"PK\5\6", *narrow)
        )


class _Member:
    def __init__(self, key: str, value: Any, offset: int) -> None:
        self.value = value if hasattr(value, "nbytes") else np.asarray(value)
        self._name, self._offset = f"{key}.npy".encode(), offset
        self.fortran = _is_fortran(self.value)
        stream, descr = io.BytesIO(), npy.dtype_to_descr(self.value.dtype)
        shape = tuple(map(int, self.value.shape))
        npy.write_array_header_1_0(
            stream, {"descr": descr, "fortran_order": self.fortran, "shape": shape}
        )
        self.header = stream.getvalue()
        self.size = len(self.header) + int(self.value.nbytes)
        # NumPy pads its header to the same alignment.
        padding = -(offset + 30 + len(self._name) + 24) % npy.ARRAY_ALIGN
        extra = struct.pack(f"<2H2Q2H{padding}x", 1, 16, self.size, self.size, _PADDING_ID, padding)
        numbers = struct.pack("<3I2H", 0, _WIDE, _WIDE, len(self._name), len(extra))
        self.head = b"PK\3\4" + _COMMON + numbers + self._name + extra + self.header

    def record(self, crc: int) -> bytes:
        extra = struct.pack("<2H3Q", 1, 24, self.size, self.size, self._offset)
        numbers = struct.pack("<3I2H10xI", crc, _WIDE, _WIDE, len(self._name), len(extra), _WIDE)
        return struct.pack("<4sH", b"PK\1\2", _VERSION) + _COMMON + numbers + self._name + extra


def values_of(value: Any, region: tuple[slice, ...] = ()) -> np.ndarray:
    """On the host. A file is opened anew each time, so that mapped pages do not add up."""
    dtype = value.dtype
    if isinstance(value, Stored):
        value = value.open()
    elif isinstance(value, Resident):
        copies = value._copies
        value = copies[HOST if HOST in copies else min(copies)]
    part = value[region] if region else value
    return np.asarray(on_host(part) if is_cupy(part) else part, dtype)


def _is_fortran(value: Any) -> bool:
    if isinstance(value, Stored):
        return isinstance(value.source, Layout) and value.source.fortran
    return isinstance(value, np.ndarray) and bool(value.flags.fnc)


def _slabs_of(value: Any, fortran: bool) -> Iterator[memoryview]:
    if not value.nbytes:
        return
    step, ones = -1 if fortran else 1, (1,) * len(value.shape)
    shape, elements = tuple(map(int, value.shape))[::step], SLAB_BYTES // value.dtype.itemsize
    if is_dask_array(value):  # any part of a chunk costs the time and memory of all of it
        elements = max(elements, math.prod(value.chunksize))
    for region in slabs(shape, slab_shape(shape, elements, ones, ones), (0,) * len(shape)):
        part = values_of(value, region[::step])
        flat = np.ascontiguousarray(part.T if fortran else part).reshape(-1).view(np.uint8)
        for start in range(0, len(flat), SLAB_BYTES):
            yield flat[start : start + SLAB_BYTES].data

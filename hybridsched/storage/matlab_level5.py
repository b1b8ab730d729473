"""Reads the numeric variables of MATLAB's files up to -v7 (level 5).

SciPy's reader cannot list dtypes or offsets, allocates whatever a tag claims, and crashes the
process on a damaged type code.
"""

import math
import os
import struct
import zlib
from typing import IO, Literal, NamedTuple

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.storage.files import DEFLATE_RATIO, file_token
from hybridsched.storage.layout import SLAB_BYTES, Layout
from hybridsched.storage.matlab_arrays import chosen_name, class_dtype

HEADER_BYTES = 128

Order = Literal["<", ">"]

_MATRIX, _COMPRESSED = 14, 15
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 12: "i8", 13: "u8"}
_TYPES |= {7: "f4", 9: "f8"}
_CLASS_NAMES = "cell struct object char sparse double single int8 uint8 int16 uint16 int32 uint32"
_CLASSES = dict(enumerate(f"{_CLASS_NAMES} int64 uint64 function_handle".split(), 1))
_OPAQUE = 17  # strings, tables and other objects, which have no dimensions
_IS_COMPLEX, _IS_LOGICAL = 0x800, 0x200
_MAX_FIELD_BYTES = 4096  # of flags, dimensions and a name
_MANY_VARIABLES = 100

_last_listed: dict[str, dict[str, int]] = {}
"""By the file's token. Otherwise a network of n variables would read n² headers."""


class _Head(NamedTuple):
    name: str
    matlab_class: str
    is_complex: bool
    shape: Shape


class _Element:
    """Reads one variable from its start, and never past its end."""

    def __init__(self, stream: IO[bytes], order: Order, position: int) -> None:
        self._stream, self._order = stream, order
        self._small, self._padding = b"", 0
        held = stream.seek(0, os.SEEK_END) - position - 8
        stream.seek(position)
        kind, claimed = struct.unpack(f"{order}II", stream.read(8).ljust(8, b"\0"))
        if claimed > held:
            raise InputError(
                f"is truncated: a variable claims {claimed:,} bytes but {max(held, 0):,} follow"
            )
        self.end, self.left = position + 8 + claimed, claimed
        self._inflater = zlib.decompressobj() if kind == _COMPRESSED else None
        if self._inflater:
            self.left = 8
            kind, self.left = struct.unpack(f"{order}II", self.read(8))
            if self.left > DEFLATE_RATIO * claimed:
                raise InputError(f"a variable claims {self.left:,} bytes, packed in {claimed:,}")
        if kind != _MATRIX:
            raise InputError(f"is damaged: no variable starts at byte {position:,}")

    @property
    def offset(self) -> int | None:
        """Of the next byte in the file, if it lies there as it is."""
        return None if self._inflater or self._small else self._stream.tell()

    def head(self) -> _Head:
        (flags,) = struct.unpack_from(f"{self._order}I", self._field())
        shape = b"" if flags & 0xFF == _OPAQUE else self._field()
        extents = tuple(np.frombuffer(shape, f"{self._order}i4").tolist())
        matlab_class = _CLASSES.get(flags & 0xFF, "object")
        if flags & _IS_LOGICAL and matlab_class == "uint8":
            matlab_class = "logical"
        name = self._field().decode("latin-1")
        return _Head(name, matlab_class, bool(flags & _IS_COMPLEX), extents)

    def numbers(self, shape: Shape) -> DType:
        """How the next part is stored: MATLAB writes whole doubles as small integers."""
        kind, nbytes = self._tag()
        if kind not in _TYPES:
            raise InputError(f"is damaged: {kind} is no type of number")
        dtype = np.dtype(self._order + _TYPES[kind])
        claimed, held = math.prod(shape) * dtype.itemsize, min(nbytes, self.left)
        if not claimed == held == nbytes or min(shape, default=-1) < 0:
            raise InputError(
                f"the header claims {claimed:,} bytes (shape {shape}) but {held:,} follow it"
            )
        return dtype

    def read(self, nbytes: int) -> bytes:
        if self._small:
            data, self._small = self._small, b""
        else:
            take = self._inflate if self._inflater else self._stream.read
            data = take(min(nbytes, self.left))
        if len(data) != nbytes:
            raise InputError("is damaged: a variable ends too early")
        self.left -= nbytes
        return data

    def finish(self) -> None:
        """Compressed data is checked by a sum at its end."""
        if self._inflater and (len(self._inflate(8)) == 8 or not self._inflater.eof):
            raise InputError("is damaged: a variable does not end where its header says")

    def _tag(self) -> tuple[int, int]:
        tag = self.read(self._padding + 8)[-8:]
        kind, nbytes = struct.unpack(f"{self._order}II", tag)
        self._padding = -nbytes % 8
        if kind >> 16:  # up to four bytes lie in the tag itself
            kind, nbytes, self._padding = kind & 0xFFFF, kind >> 16, 0
            self._small = tag[4 : 4 + nbytes]
            self.left += len(self._small)
        return kind, nbytes

    def _field(self) -> bytes:
        if (nbytes := self._tag()[1]) > _MAX_FIELD_BYTES:
            raise InputError(f"a variable's header claims to be {nbytes:,} bytes long")
        return self.read(nbytes)

    def _inflate(self, nbytes: int) -> bytes:
        assert self._inflater
        data = bytearray()
        while len(data) < nbytes and not self._inflater.eof:
            wanted = min(max(nbytes, 256), self.end - self._stream.tell())
            packed = self._inflater.unconsumed_tail or self._stream.read(wanted)
            data += (more := self._inflater.decompress(packed, nbytes - len(data)))
            if not packed and not more:
                break
        return bytes(data)


def variable_layout(stream: IO[bytes], order: Order, name: str) -> Layout:
    element, head, dtype = _open_variable(stream, order, name)
    stored = element.numbers(head.shape)
    if stored.newbyteorder("=") == dtype and element.offset is not None:
        return Layout(head.shape, stored, element.offset, fortran=True)
    return Layout(head.shape, dtype, fortran=True, is_packed=True)


def read_variable(stream: IO[bytes], order: Order, name: str) -> np.ndarray:
    element, head, dtype = _open_variable(stream, order, name)
    stored = element.numbers(head.shape)
    values = np.empty(math.prod(head.shape), dtype)
    _fill(values.real, element, stored)
    if head.is_complex:
        _fill(values.imag, element, element.numbers(head.shape))
    element.finish()
    return values.reshape(head.shape, order="F")


def _fill(values: np.ndarray, element: _Element, stored: DType) -> None:
    step = SLAB_BYTES // stored.itemsize
    for start in range(0, values.size, step):
        slab = values[start : start + step]
        slab[...] = np.frombuffer(element.read(slab.size * stored.itemsize), stored)


def _open_variable(stream: IO[bytes], order: Order, name: str) -> tuple[_Element, _Head, DType]:
    token = file_token(os.fstat(stream.fileno()))
    positions = _last_listed.get(token) or _positions(stream, order)
    if len(positions) > _MANY_VARIABLES:
        _last_listed.clear()
        _last_listed[token] = positions
    element = _Element(stream, order, positions[chosen_name(name, positions)])
    head = element.head()
    return element, head, class_dtype(head.name, head.matlab_class, head.is_complex)


def _positions(stream: IO[bytes], order: Order) -> dict[str, int]:
    """Of two variables with one name the later counts, as in MATLAB."""
    positions, position, size = {}, HEADER_BYTES, stream.seek(0, os.SEEK_END)
    while position < size:
        element = _Element(stream, order, position)
        if name := element.head().name:  # the data of objects has none
            positions[name] = position
        position = element.end
    return positions

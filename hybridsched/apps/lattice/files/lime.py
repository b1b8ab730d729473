"""LIME, the container of ILDG and SciDAC files: named records, padded to eight bytes."""

import struct
from dataclasses import dataclass
from typing import IO

from hybridsched.apps.lattice.files.checks import quoted
from hybridsched.errors import InputError

MAGIC = bytes.fromhex("456789ab")
BEGINS, ENDS = 0x8000, 0x4000  # a message, which is a run of records

_HEADER = struct.Struct(">4sHHQ128s")  # magic, version, flags, length, name
_MOST_RECORDS = 10_000
_TEXT_BYTES = 2**20


@dataclass(frozen=True)
class Record:
    name: str
    offset: int
    nbytes: int


def records(stream: IO[bytes], size: int) -> list[Record]:
    found: list[Record] = []
    offset = 0
    while offset < size:
        stream.seek(offset)
        header = stream.read(_HEADER.size)
        if header == b"\n":  # some files end so, and other readers allow it
            break
        if not MAGIC.startswith(header[:4]):
            raise InputError(
                f"the {size - offset:,} bytes from byte {offset:,} on are not a LIME record"
            )
        if len(header) < _HEADER.size:
            raise InputError(f"is cut short in the header of the record at byte {offset:,}")
        *_, nbytes, padded_name = _HEADER.unpack(header)
        name = padded_name.partition(b"\0")[0].decode("latin-1").strip()
        offset += _HEADER.size
        if nbytes > size - offset:
            raise InputError(
                f"is cut short: the record {quoted(name)} states {nbytes:,} bytes, "
                f"but {size - offset:,} are left"
            )
        if len(found) == _MOST_RECORDS:
            raise InputError(f"has more than {_MOST_RECORDS:,} LIME records")
        found.append(Record(name, offset, nbytes))
        offset += nbytes + -nbytes % 8
    return found


def read_text(stream: IO[bytes], record: Record) -> str:
    """Up to the first NUL. What we look for comes early, so a long text is cut."""
    stream.seek(record.offset)
    return stream.read(min(record.nbytes, _TEXT_BYTES)).partition(b"\0")[0].decode("latin-1")


def write_header(stream: IO[bytes], name: str, nbytes: int, flags: int = 0) -> None:
    stream.write(_HEADER.pack(MAGIC, 1, flags, nbytes, name.encode()))


def write_text(stream: IO[bytes], name: str, text: str, flags: int = 0) -> None:
    data = text.encode()
    write_header(stream, name, len(data), flags)
    stream.write(data + bytes(-len(data) % 8))

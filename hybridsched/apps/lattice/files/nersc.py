"""The NERSC archive format: lines of KEY = VALUE, and then the links."""

import re
from typing import IO

import numpy as np

from hybridsched.apps.lattice.files.checks import Claims, extent, hexadecimal, mismatch, quoted
from hybridsched.apps.lattice.files.layout import Layout, packed, read_links
from hybridsched.apps.lattice.files.means import measure
from hybridsched.errors import InputError

BEGIN = re.compile(rb"(\xef\xbb\xbf)?\s*BEGIN_HEADER", re.I)

_END = re.compile(rb"^[ \t]*END_HEADER[ \t\r]*\n", re.I | re.M)
_HEADER_BYTES = 2**20
_SAMPLE_BYTES = 2**14
_DATATYPES = {2: "4D_SU3_GAUGE", 3: "4D_SU3_GAUGE_3x3"}
_FLOATING_POINT = re.compile(r"IEEE(32|64)(BIG|LITTLE|SMALL|)", re.I)
_ORDERS = {"BIG": ">", "LITTLE": "<", "SMALL": "<"}
_DIMENSIONS = [f"DIMENSION_{x}" for x in "1234"]
_USED = {*_DIMENSIONS, "DATATYPE", "FLOATING_POINT", "CHECKSUM", "PLAQUETTE", "LINK_TRACE"}


class _Checksum:
    """The sum of the stored numbers' 32-bit words. A third row that is not stored is not in it."""

    def __init__(self) -> None:
        self.value = 0

    def add(self, stored: np.ndarray) -> None:
        words = stored.view(np.dtype(np.uint32).newbyteorder(stored.dtype.byteorder))
        self.value = (self.value + int(words.sum(dtype=np.uint32))) % 2**32


def read(stream: IO[bytes], size: int, verify: bool) -> tuple[np.ndarray, Claims]:
    stream.seek(0)
    text = stream.read(_HEADER_BYTES)
    if not (end := _END.search(text)):
        raise InputError(f"no line in the first {len(text):,} bytes is END_HEADER")
    header = _entries(text[: end.start()].decode("latin-1"))
    stream.seek(end.end())
    layout = _layout(header, stream.read(_SAMPLE_BYTES))
    layout.check_bytes(size - end.end())
    stated = hexadecimal(header.get("CHECKSUM", "0"), "CHECKSUM") if verify else 0
    stream.seek(end.end())
    checksum = _Checksum()
    gauge = read_links(stream, layout, checksum.add if verify else None)
    matched = "CHECKSUM" in header and checksum.value == stated
    if stated and not matched:  # a wrong 0 stands for a sum that was never worked out
        raise mismatch(f"the checksum is {checksum.value:08x}, but the file states {stated:08x}")
    plaquettes, traces = ([header[x]] if x in header else [] for x in ("PLAQUETTE", "LINK_TRACE"))
    return gauge, Claims(layout.bits, matched, plaquettes, traces)


def write(stream: IO[bytes], gauge: np.ndarray, layout: Layout) -> None:
    checksum, means = _Checksum(), measure(gauge, layout.rows)
    for stored in packed(gauge, layout):  # twice, since a pipe cannot be rewound to the header
        checksum.add(stored)
    # Chroma and QIO need exactly " = ", and Grid needs a SEQUENCE_NUMBER.
    header = {
        "HDR_VERSION": "1.0",
        "DATATYPE": _DATATYPES[layout.rows],
        "STORAGE_FORMAT": "1.0",
        **dict(zip(_DIMENSIONS, layout.shape)),
        "LINK_TRACE": f"{means.link_trace:.15e}",
        "PLAQUETTE": f"{means.plaquette:.15e}",
        **{f"BOUNDARY_{x}": "PERIODIC" for x in "1234"},
        "CHECKSUM": f"{checksum.value:08x}",
        "ENSEMBLE_ID": "unknown",
        "ENSEMBLE_LABEL": "unknown",
        "SEQUENCE_NUMBER": 0,
        "CREATOR": "hybridsched",
        "FLOATING_POINT": f"IEEE{layout.bits}BIG",
    }
    lines = "".join(f"{key} = {value}\n" for key, value in header.items())
    stream.write(f"BEGIN_HEADER\n{lines}END_HEADER\n".encode())
    for stored in packed(gauge, layout):
        stream.write(stored.data)


def _entries(text: str) -> dict[str, str]:
    header: dict[str, str] = {}
    for line in text.split("\n"):
        key, _, value = (part.strip() for part in line.partition("="))
        if (key := key.upper()) in _USED and value and header.setdefault(key, value) != value:
            raise InputError(f"{key} is both {quoted(header[key])} and {quoted(value)}")
    return header


def _layout(header: dict[str, str], sample: bytes) -> Layout:
    if missing := [key for key in ("DATATYPE", *_DIMENSIONS) if key not in header]:
        raise InputError(f"the header lacks {', '.join(missing)}")
    datatype, floats = header["DATATYPE"], header.get("FLOATING_POINT", "IEEE32")
    rows = {name.upper(): rows for rows, name in _DATATYPES.items()}.get(datatype.upper())
    if rows is None:
        known = " or ".join(_DATATYPES.values())
        raise InputError(f"DATATYPE must be {known}, not {quoted(datatype)}")
    if not (match := _FLOATING_POINT.fullmatch(floats)):
        raise InputError(
            f"FLOATING_POINT must be IEEE32 or IEEE64 with BIG or LITTLE, not {quoted(floats)}"
        )
    real_bytes = int(match[1]) // 8
    order = _ORDERS.get(match[2].upper()) or _byte_order(sample, real_bytes)
    shape = tuple(extent(header[key], key) for key in _DIMENSIONS)
    return Layout(shape, np.dtype(f"{order}c{2 * real_bytes}"), rows)


def _byte_order(sample: bytes, real_bytes: int) -> str:
    """A bare IEEE32 is big-endian to Chroma and MILC, but little-endian to Grid and PyQUDA.

    The elements of links are of order 1, which few numbers are when read backwards.
    """

    def plausible(order: str) -> int:
        sizes = abs(np.frombuffer(sample, f"{order}f{real_bytes}", len(sample) // real_bytes))
        return int(np.count_nonzero((sizes > 1e-3) & (sizes < 10)))

    with np.errstate(invalid="ignore"):
        return max("><", key=plausible)

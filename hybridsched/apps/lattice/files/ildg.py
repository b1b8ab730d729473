"""ILDG and SciDAC files: big-endian links in a LIME record, described by others in XML."""

import re
import zlib
from typing import IO, Any

import numpy as np

from hybridsched.apps.lattice.files import lime
from hybridsched.apps.lattice.files.checks import (
    NUMBER,
    Claims,
    extent,
    hexadecimal,
    mismatch,
    quoted,
)
from hybridsched.apps.lattice.files.layout import Layout, packed, read_links
from hybridsched.apps.lattice.files.means import measure
from hybridsched.errors import InputError

_FORMAT, _CHECKSUM = "ildg-format", "scidac-checksum"
_FILE, _FIELD = "scidac-private-file-xml", "scidac-private-record-xml"
_BINARY = ("ildg-binary-data", "scidac-binary-data")
# The records that may state a plaquette and a link trace, with their names for them.
_MEANS = {
    "scidac-record-xml": ("plaq", "linktr"),
    "grid-format": ("plaquette", "link_trace"),
    "xlf-info": ("plaquette", "link_trace"),
}
_EXTENTS = ("lx", "ly", "lz", "lt")
_NAMESPACE = (
    ' xmlns="http://www.lqcd.org/ildg" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"'
    ' xsi:schemaLocation="http://www.lqcd.org/ildg/filefmt.xsd"'
)

# Writers paste unescaped text into these records, which an XML parser would refuse.
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.S)
_ELEMENT = re.compile(r"<(?:[\w.-]++:)?(\w++)(?:\s[^<>]*+)?>([^<]*+)</")
_XLF_PLAQUETTE = re.compile(r"\bplaquette\s*+=\s*+([^\s,]+)")


class _Checksum:
    """SciDAC's: the XOR of the sites' CRC-32s, rotated left by their ranks modulo 29 and 31."""

    def __init__(self) -> None:
        self.sums, self._sites = [0, 0], 0

    def add(self, stored: np.ndarray) -> None:
        sites: Any = stored.reshape(-1, 12 * stored.shape[-2])
        crcs = np.fromiter(map(zlib.crc32, sites), np.uint64, len(sites))
        ranks = np.arange(self._sites, self._sites + len(sites), dtype=np.uint64)
        for i, period in enumerate((29, 31)):
            shifted = int(np.bitwise_xor.reduce(crcs << ranks % period))
            self.sums[i] ^= (shifted ^ shifted >> 32) % 2**32
        self._sites += len(sites)


class _Texts:
    """The elements of a file's text records."""

    def __init__(self, stream: IO[bytes], records: list[lime.Record]) -> None:
        self._stream = stream
        self._records = {record.name: record for record in reversed(records)}  # the first counts

    def __contains__(self, record: str) -> bool:
        return record in self._records

    def text(self, record: str) -> str:
        return lime.read_text(self._stream, self._records[record]) if record in self else ""

    def get(self, record: str, name: str) -> str | None:
        elements = _ELEMENT.findall(_COMMENT.sub("", self.text(record)))
        return next((value.strip() for key, value in elements if key == name), None)

    def needed(self, record: str, name: str) -> str:
        if "<!ENTITY" in self.text(record):
            raise InputError(f"{record} declares XML entities, which are not read")
        if (value := self.get(record, name)) is None:
            raise InputError(f"{record} lacks <{name}>")
        return value


def read(stream: IO[bytes], size: int, verify: bool) -> tuple[np.ndarray, Claims]:
    records = lime.records(stream, size)
    texts, binary = _Texts(stream, records), _binary(records)
    layout = _ildg_layout(texts) if _FORMAT in texts else _scidac_layout(texts)
    layout.check_bytes(binary.nbytes)
    names = ("suma", "sumb") if verify and _CHECKSUM in texts else ()
    stated = [hexadecimal(texts.get(_CHECKSUM, x) or "", f"{_CHECKSUM}'s <{x}>") for x in names]
    stream.seek(binary.offset)
    checksum = _Checksum()
    gauge = read_links(stream, layout, checksum.add if stated else None)
    if stated and checksum.sums != stated:
        found, wanted = (f"{a:08x} {b:08x}" for a, b in (checksum.sums, stated))
        raise mismatch(f"the checksum is {found}, but the file states {wanted}")
    plaquettes, traces = ([texts.get(x, y[i]) for x, y in _MEANS.items()] for i in (0, 1))
    plaquettes += _XLF_PLAQUETTE.findall(texts.text("xlf-info"))[:1]
    return gauge, Claims(layout.bits, bool(stated), _measured(plaquettes), _measured(traces))


def write(stream: IO[bytes], gauge: np.ndarray, layout: Layout) -> None:
    """QIO takes the records by their order, and Grid needs a logical file name."""
    means, letter = measure(gauge), "F" if layout.bits == 32 else "D"
    dims = " ".join(map(str, layout.shape))
    file = _xml("scidacFile", version="1.1", spacetime=4, dims=dims, volfmt=0)
    field = _xml(
        "scidacRecord",
        version="1.1",
        date="unknown",
        recordtype=0,
        datatype=f"USQCD_{letter}3_ColorMatrix",
        precision=letter,
        colors=3,
        spins=1,
        typesize=9 * layout.dtype.itemsize,
        datacount=4,
    )
    plaquette, trace = f"{means.plaquette:.15e}", f"{means.link_trace:.15e}"
    info = _xml("usqcdInfo", version="1.0", plaq=plaquette, linktr=trace, info="hybridsched")
    lattice = {"precision": layout.bits, **dict(zip(_EXTENTS, layout.shape))}
    format = _xml("ildgFormat", _NAMESPACE, version="1.0", field="su3gauge", **lattice)
    lime.write_text(stream, _FILE, file, lime.BEGINS)
    lime.write_text(stream, "scidac-file-xml", _xml("info", creator="hybridsched"), lime.ENDS)
    lime.write_text(stream, _FIELD, field, lime.BEGINS)
    lime.write_text(stream, "scidac-record-xml", info)
    lime.write_text(stream, _FORMAT, format)
    lime.write_text(stream, "ildg-data-lfn", "lfn://unregistered")
    lime.write_header(stream, _BINARY[0], layout.nbytes)  # a multiple of eight: no padding
    checksum = _Checksum()
    for stored in packed(gauge, layout):
        checksum.add(stored)
        stream.write(stored.data)
    suma, sumb = (f"{x:08x}" for x in checksum.sums)
    sums = _xml("scidacChecksum", version="1.0", suma=suma, sumb=sumb)
    lime.write_text(stream, _CHECKSUM, sums, lime.ENDS)


def _xml(root: str, attributes: str = "", /, **elements: object) -> str:
    inner = "".join(f"<{key}>{value}</{key}>" for key, value in elements.items())
    return f'<?xml version="1.0" encoding="UTF-8"?><{root}{attributes}>{inner}</{root}>'


def _binary(records: list[lime.Record]) -> lime.Record:
    if any(record.name == "scidac-sitelist" for record in records):
        raise InputError("is one part of a SciDAC file in several volumes; join them first")
    found = [record for record in records if record.name in _BINARY]
    if len(found) != 1:
        raise InputError(f"has {len(found)} records of {' or '.join(_BINARY)}, not one")
    return found[0]


def _ildg_layout(texts: _Texts) -> Layout:
    _choice(texts, _FORMAT, "field", "su3gauge")
    bits = int(_choice(texts, _FORMAT, "precision", "32", "64"))
    rows = int(_choice(texts, _FORMAT, "rows", "2", "3")) if texts.get(_FORMAT, "rows") else 3
    shape = tuple(extent(texts.needed(_FORMAT, x), f"{_FORMAT}'s <{x}>") for x in _EXTENTS)
    return Layout(shape, np.dtype(f">c{bits // 4}"), rows)


def _scidac_layout(texts: _Texts) -> Layout:
    if missing := [record for record in (_FILE, _FIELD) if record not in texts]:
        raise InputError(f"has no record {_FORMAT}, nor {' and '.join(missing)} in its place")
    _choice(texts, _FIELD, "datacount", "4")  # three spinors a site take as many bytes
    dtype = ">c8" if _choice(texts, _FIELD, "precision", "F", "D") == "F" else ">c16"
    dims = texts.needed(_FILE, "dims")
    if len(dims.split()) != 4:
        raise InputError(f"{_FILE}'s <dims> must be four numbers, not {quoted(dims)}")
    shape = tuple(extent(x, f"each of {_FILE}'s <dims>") for x in dims.split())
    return Layout(shape, np.dtype(dtype), 3)


def _choice(texts: _Texts, record: str, name: str, *known: str) -> str:
    if (value := texts.needed(record, name)) not in known:
        raise InputError(
            f"{record}'s <{name}> is {quoted(value)}, but a gauge field's is {' or '.join(known)}"
        )
    return value


def _measured(values: list[str | None]) -> list[str]:
    """These records are optional, and a mean that was not measured is left as 0 or as a word."""
    numbers = (NUMBER.fullmatch(value or "") for value in values)
    return [number[0] for number in numbers if number and float(number[1])]

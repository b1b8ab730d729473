"""Chooses a gauge file's format: by content to read it, and by name to write it."""

import os
from typing import Any

import numpy as np

from hybridsched.apps.lattice.checks import as_choice
from hybridsched.apps.lattice.files import ildg, lime, nersc
from hybridsched.apps.lattice.files.checks import check_links, check_storable
from hybridsched.apps.lattice.files.layout import Layout
from hybridsched.apps.lattice.gauge import as_gauge
from hybridsched.errors import InputError
from hybridsched.formats.files import as_path, file_bytes, reading, replacing

_DTYPES = {"single": ">c8", "double": ">c16"}
_CONVERT = "convert it to NERSC or ILDG"
_OTHERS = {
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"BZh": "is compressed with bzip2; unpack it first",
    b"\xfd7zXZ": "is compressed with xz; unpack it first",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it first",
    b"PK\x03\x04": "is a zip archive; unpack it first",
    (20103).to_bytes(4, "big"): f"is in MILC's binary format; {_CONVERT}",
    (20103).to_bytes(4, "little"): f"is in MILC's binary format; {_CONVERT}",
    b"\x89HDF": f"is an HDF5 file; {_CONVERT}",
    b"\x93NUMPY": "is a NumPy file; read it with numpy.load",
    b"version https://git-lfs": "is a Git LFS pointer; fetch the file with git lfs pull",
}


def load(path: str | os.PathLike[str], *, verify: bool = True) -> np.ndarray:
    """The links of a NERSC or ILDG file. Without `verify`, they need only be whole and finite."""
    file = as_path(path)
    with reading(str(file)):
        size = file_bytes(file)
        with file.open("rb") as stream:
            start = stream.read(64)
            if start.startswith(lime.MAGIC):
                gauge, claims = ildg.read(stream, size, verify)
            elif nersc.BEGIN.match(start):
                gauge, claims = nersc.read(stream, size, verify)
            else:
                raise InputError(_what_else(start))
        if verify:
            check_links(gauge, claims)
        return gauge


def save(
    path: str | os.PathLike[str],
    gauge: Any,
    *,
    format: str | None = None,
    precision: str = "double",
    rows: int = 3,
) -> None:
    """Names that end in .ildg or .lime get ILDG, others NERSC, which may store two `rows` only."""
    file = as_path(path)
    if format is None:
        format = "ildg" if file.suffix.lower() in (".ildg", ".lime") else "nersc"
    as_choice(format, "format", ("nersc", "ildg"))
    as_choice(precision, "precision", [*_DTYPES])
    if not isinstance(rows, int | np.integer) or rows not in (2, 3):
        raise InputError(f"rows must be 2 or 3, not {rows!r:.80}")
    if format == "ildg" and rows == 2:
        raise InputError("rows=2 is for NERSC files; ILDG files are written with all three")
    gauge = as_gauge(gauge)
    layout = Layout(gauge.shape[:4], np.dtype(_DTYPES[precision]), int(rows))
    check_storable(gauge, layout)
    with replacing(file) as stream:
        (ildg.write if format == "ildg" else nersc.write)(stream, gauge, layout)


def _what_else(start: bytes) -> str:
    for magic, cause in _OTHERS.items():
        if start.startswith(magic):
            return cause
    return f"is neither a NERSC nor an ILDG file: it starts with {start[:16]!r}"

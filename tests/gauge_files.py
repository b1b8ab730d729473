"""Gauge files from a plain writer that goes site by site and shares no code with ours."""

import itertools
import re
import struct
import zlib

import numpy as np
import pytest
from lattice_reference import plaquette

from hybridsched.apps.lattice import gauge
from hybridsched.apps.lattice.files import load
from hybridsched.errors import InputError

LINKS = gauge.weak((2, 3, 4, 5), strength=0.3, seed=1)
TINY = gauge.weak((2, 1, 1, 2), strength=0.3, seed=2)
CLOSE = {"f": 3e-7, "d": 1e-14}


def read(path, data, **options):
    path.write_bytes(data)
    return load(path, **options)


def refused(path, data, cause, **options):
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}: .*{cause}") as caught:
        read(path, data, **options)
    message = str(caught.value)
    assert message.isprintable() and len(message) < len(str(path)) + 250
    return message


def assert_close(found, wanted, code="d"):
    assert found.dtype == np.complex128 and found.flags.c_contiguous and found.flags.writeable
    np.testing.assert_allclose(found, wanted, rtol=0, atol=CLOSE[code], strict=True)


def site_bytes(links, code=">d", rows=3):
    for t, z, y, x in itertools.product(*map(range, links.shape[3::-1])):
        elements = [e for link in links[x, y, z, t].tolist() for row in link[:rows] for e in row]
        reals = [part for e in elements for part in (e.real, e.imag)]
        yield struct.pack(f"{code[0]}{len(reals)}{code[1]}", *reals)


def link_trace(links):
    return np.trace(links, axis1=-2, axis2=-1).real.mean() / 3


def nersc_header(links=LINKS, code=">d", rows=3):
    native = b"".join(site_bytes(links, "<" + code[1], rows))
    bits, order = 32 if code[1] == "f" else 64, "BIG" if code[0] == ">" else "LITTLE"
    return {
        "DATATYPE": "4D_SU3_GAUGE" + "_3x3" * (rows == 3),
        **{f"DIMENSION_{i + 1}": str(links.shape[i]) for i in range(4)},
        "CHECKSUM": f"{sum(x for (x,) in struct.iter_unpack('<I', native)) % 2**32:x}",
        "PLAQUETTE": f"{plaquette(links):.10f}",
        "LINK_TRACE": f"{link_trace(links):.10f}",
        "FLOATING_POINT": f"IEEE{bits}{order}",
    }


def nersc(links=LINKS, code=">d", rows=3, **changes):
    header = nersc_header(links, code, rows) | changes
    lines = "".join(f"{key} = {value}\n" for key, value in header.items() if value is not None)
    return f"BEGIN_HEADER\n{lines}END_HEADER\n".encode() + b"".join(site_bytes(links, code, rows))


def xml(root, **elements):
    inner = "".join(f"<{x}>{y}</{x}>" for x, y in elements.items() if y is not None)
    return f'<?xml version="1.0"?><{root}>{inner}</{root}>'.encode()


def scidac_sums(sites):
    sums = {"suma": 0, "sumb": 0}
    for rank, site in enumerate(sites):
        bits = f"{zlib.crc32(site):032b}"
        for name, turn in (("suma", rank % 29), ("sumb", rank % 31)):
            sums[name] ^= int(bits[turn:] + bits[:turn], 2)
    return {name: f"{value:08x}" for name, value in sums.items()}


def ildg_records(links=LINKS, code=">d", stored_rows=3, **changes):
    sites = [*site_bytes(links, code, stored_rows)]
    format = {"field": "su3gauge", "precision": 32 if code[1] == "f" else 64}
    format |= dict(zip(("lx", "ly", "lz", "lt"), links.shape))
    return {
        "ildg-format": xml("ildgFormat", **format | changes),
        "ildg-binary-data": b"".join(sites),
        "scidac-checksum": xml("scidacChecksum", **scidac_sums(sites)),
    }


def lime(records):
    out = b""
    for name, data in records.items():
        if data is not None:
            out += struct.pack(">IHHQ", 0x456789AB, 1, 0xC000, len(data))
            out += name.encode().ljust(128, b"\0") + data
            out += b"\0" * (-len(out) % 8)
    return out


def ildg(links=LINKS, records=(), **changes):
    return lime(ildg_records(links, **changes) | dict(records))


def scidac(code=">d", dims="2 3 4 5 ", datacount=4):
    records = ildg_records(code=code)
    field = xml("scidacRecord", precision=code[1].upper(), datacount=datacount)
    return {
        "scidac-private-file-xml": xml("scidacFile", spacetime=4, dims=dims),
        "scidac-private-record-xml": field,
        "scidac-binary-data": records["ildg-binary-data"],
        "scidac-checksum": records["scidac-checksum"],
    }


def changed(links, place, value):
    links = links.copy()
    links[place] = value
    return links

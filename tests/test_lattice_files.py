"""Gauge files, against a plain writer that goes site by site and shares no code with ours."""

import gzip
import itertools
import re
import struct
import tracemalloc
import zlib
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lattice_reference import plaquette

from hybridsched.apps.lattice import gauge
from hybridsched.apps.lattice.files import load, save
from hybridsched.errors import InputError, MemoryLimitError

pytestmark = pytest.mark.filterwarnings("error")

DATA = Path(__file__).parent / "data"
LINKS = gauge.weak((2, 3, 4, 5), strength=0.3, seed=1)
TINY = gauge.weak((2, 1, 1, 2), strength=0.3, seed=2)
CLOSE = {"f": 3e-7, "d": 1e-14}
STORAGES = [("nersc", 3), ("nersc", 2), ("ildg", 3)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("gauge") / "field"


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


def unpack_lime(data):
    records, flags = {}, []
    while data:
        magic, version, flag, length, name = struct.unpack(">IHHQ128s", data[:144])
        assert (magic, version) == (0x456789AB, 1)
        records[name.rstrip(b"\0").decode()] = data[144 : 144 + length]
        flags.append(flag)
        data = data[144 + (length + 7) // 8 * 8 :]
    return records, flags


def elements(data):
    return {child.tag: child.text for child in ElementTree.fromstring(data)}


def changed(links, place, value):
    links = links.copy()
    links[place] = value
    return links


# NERSC as others write it


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize("code", [">f", "<f", ">d", "<d"])
def test_nersc_in_each_storage(path, code, rows):
    assert_close(read(path, nersc(LINKS, code, rows)), LINKS, code[1])


@pytest.mark.parametrize("links", [TINY, gauge.unit((2, 2, 2, 2))], ids=["weak", "unit"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("name", "code"), [("IEEE32", "f"), (None, "f"), ("IEEE64", "d")])
def test_an_unnamed_byte_order_is_found(path, links, order, name, code):
    data = nersc(links, order + code, 2, FLOATING_POINT=name)
    assert_close(read(path, data, verify=False), links, code)


@given(st.data())
def test_nersc_headers_are_read_loosely(path, data):
    spaces, cases = st.text(" \t", max_size=3), st.sampled_from([str.upper, str.lower, str])
    end = data.draw(st.sampled_from(["\n", "\r\n", " \n"]))
    header = nersc_header(TINY) | {"CREATOR": "Jürgen = END_HEADER", "ENSEMBLE_LABEL": ""}
    prefix = data.draw(st.sampled_from(["", "0x", "00", "1f0"]))
    header["CHECKSUM"] = prefix + header["CHECKSUM"].zfill(8)
    case, (a, b, c) = data.draw(cases), data.draw(st.tuples(spaces, spaces, spaces))
    lines = [case(f"{a}{key}{b}={c}{value}") for key, value in header.items()]
    lines = ["BEGIN_HEADER", *data.draw(st.permutations([*lines, "", "# remark"])), "END_HEADER"]
    text = data.draw(st.sampled_from(["", "\ufeff", "\n"])) + end.join(lines) + end
    assert_close(read(path, text.encode() + b"".join(site_bytes(TINY))), TINY)


def test_links_may_start_with_a_line_feed(path):
    first = struct.unpack("<d", b"\n" + struct.pack("<d", TINY.real.flat[0])[1:])[0]
    links = changed(TINY, (0,) * 7, complex(first, TINY.imag.flat[0]))
    assert_close(read(path, nersc(links, "<d")), links)


@pytest.mark.parametrize("key", ["PLAQUETTE", "LINK_TRACE"])
@pytest.mark.parametrize(
    ("code", "digits", "shift", "accepted"),
    [
        (">d", ".12f", 5e-8, True),
        (">d", ".12f", 1e-6, False),
        (">f", ".12f", 5e-6, True),
        (">f", ".12f", 3e-5, False),
        (">d", ".3f", 0, True),
        (">d", ".3f", 2e-3, False),
        (">d", ".3E", 0, True),
        (">d", ".3E", 2e-4, False),
        (">d", ".0f", 0, False),
    ],
)
def test_tolerances_follow_precision_and_digits(path, key, code, digits, shift, accepted):
    text = format(float(nersc_header(TINY)[key]) + shift, digits).replace("E", "D")
    data = nersc(TINY, code, **{key: text})
    if not accepted:
        refused(path, data, f"{key.lower().replace('_', ' ')} is 0.*states '{text}'.*verify=False")
    assert_close(read(path, data, verify=accepted), TINY, code[1])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"CHECKSUM": "1234"}, "checksum is .*states 00001234"),
        ({"CHECKSUM": "none"}, "CHECKSUM must be a hexadecimal number, not 'none'"),
        ({"PLAQUETTE": "nan"}, "plaquette must be a number, not 'nan'"),
        ({"PLAQUETTE": "1e999"}, "plaquette is 0"),
    ],
)
def test_wrong_sums_can_be_overruled(path, changes, cause):
    refused(path, nersc(TINY, **changes), f"{cause}.*verify=False")
    assert_close(read(path, nersc(TINY, **changes), verify=False), TINY)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"DIMENSION_2": None, "DATATYPE": None}, "lacks DATATYPE, DIMENSION_2"),
        ({"DIMENSION_1": -2, "DIMENSION_2": -1}, "DIMENSION_1 must be .* not '-2'"),
        ({"DIMENSION_3": 0}, "DIMENSION_3 must be"),
        ({"DIMENSION_3": "9" * 5000}, "DIMENSION_3 must be"),
        ({"DIMENSION_4": 999_999_999}, "cut short.* 1,151,999,998,848 bytes, but there are 2,304"),
        ({"DIMENSION_4": 1}, "too long.* 2x1x1x1 sites"),
        ({"dimension_4": 3}, "DIMENSION_4 is both '2' and '3'"),
        ({"DATATYPE": "4D_SU2_GAUGE\x1b[2J"}, "DATATYPE must be .* not '4D_SU2"),
        ({"FLOATING_POINT": "TIDSP32"}, "FLOATING_POINT must be .* not 'TIDSP32'"),
    ],
)
def test_wrong_nersc_headers(path, changes, cause):
    refused(path, nersc(TINY, **changes), cause, verify=False)


# ILDG and SciDAC as others write them


@pytest.mark.parametrize(("rows", "stored"), [(None, 3), (3, 3), (2, 2)])
@pytest.mark.parametrize("code", [">f", ">d"])
def test_ildg_in_each_storage(path, code, rows, stored):
    assert_close(read(path, ildg(code=code, stored_rows=stored, rows=rows)), LINKS, code[1])


@pytest.mark.parametrize("code", [">f", ">d"])
def test_scidac_without_an_ildg_record(path, code):
    assert_close(read(path, lime(scidac(code))), LINKS, code[1])


@given(st.data())
def test_lime_records_are_read_loosely(path, data):
    records = ildg_records(TINY)
    text = records["ildg-format"].replace(b"<field>", b"<!-- <lx>9</lx> --><field>")
    if data.draw(st.booleans()):
        text = re.sub(rb"<(/?)(\w)", rb"<\1ildg:\2", text)
    text = text.replace(b"Format>", b'Format\n xmlns:ildg="http://www.lqcd.org/ildg">', 1)
    text = text.replace(b">", b">" + data.draw(st.sampled_from([b"", b" ", b"\r\n\t"])))
    records["ildg-format"] = text + data.draw(st.sampled_from([b"", b"\0", b"\0<!ENTITY\xff"]))
    records["scidac-record-xml"] = b"<info>mass < 1 & more\0"
    records["unknown"] = data.draw(st.binary(max_size=20))
    shuffled = dict(data.draw(st.permutations([*records.items()])))
    assert_close(read(path, lime(shuffled) + data.draw(st.sampled_from([b"", b"\n"]))), TINY)


@pytest.mark.parametrize(
    ("record", "template", "mean"),
    [
        ("xlf-info", "\n plaquette = {:e}\n trajectory nr = 7\n", plaquette),
        ("xlf-info", "<xlf-info><plaquette>{:.12f}</plaquette></xlf-info>", plaquette),
        ("grid-format", "<FieldMetaData><plaquette>{:g}</plaquette>", plaquette),
        ("grid-format", "<FieldMetaData><link_trace>{:g}</link_trace>", link_trace),
        ("scidac-record-xml", "<usqcdInfo><plaq> {:e}</plaq><info>a < b</info>", plaquette),
        ("scidac-record-xml", "<usqcdInfo><plaq>missing</plaq><linktr>{:e}</linktr>", link_trace),
    ],
)
def test_means_in_lime_records(path, record, template, mean):
    right, unmeasured, wrong = (
        ildg(TINY, {record: template.format(x).encode()}) for x in (mean(TINY), 0, 0.123456)
    )
    assert_close(read(path, right), TINY)
    assert_close(read(path, unmeasured), TINY)
    refused(path, wrong, "but the file states .*23456.*verify=False")
    assert_close(read(path, wrong, verify=False), TINY)


@pytest.mark.parametrize("name", ["suma", "sumb"])
@pytest.mark.parametrize(("value", "cause"), [("1", "checksum is"), (None, "hexadecimal")])
def test_both_scidac_sums_count(path, name, value, cause):
    sums = xml("scidacChecksum", **scidac_sums(site_bytes(TINY)) | {name: value})
    refused(path, data := ildg(TINY, {"scidac-checksum": sums}), f"{cause}.*verify=False")
    assert_close(read(path, data, verify=False), TINY)


# Damage

ENTITIES = b'<!DOCTYPE a [<!ENTITY n "2">]>' + ildg_records(TINY, lx="&n;")["ildg-format"]
DAMAGED = {
    "is 'su2gauge'": lambda: ildg(TINY, field="su2gauge"),
    "is '16', but a gauge field's is 32 or 64": lambda: ildg(TINY, precision=16),
    "<rows> is '1'": lambda: ildg(TINY, rows=1),
    "ildg-format lacks <lt>": lambda: ildg(TINY, lt=None),
    "<lx> must be .* not '-2'": lambda: ildg(TINY, lx=-2),
    "cut short.* 99999x99999x1x2 sites": lambda: ildg(TINY, lx=99999, ly=99999),
    "too long.* 32 bits": lambda: ildg(TINY, precision=32),
    "XML entities": lambda: ildg(TINY, {"ildg-format": ENTITIES}),
    "lacks <field>": lambda: ildg(TINY, {"ildg-format": b"<a <!--" * 100_000}),
    "has no record ildg-format": lambda: ildg(TINY, {"ildg-format": None}),
    "has 0 records": lambda: ildg(TINY, {"ildg-binary-data": None}),
    "has 2 records": lambda: ildg(TINY) * 2,
    "several volumes": lambda: ildg(TINY, {"scidac-sitelist": b"1234"}),
    "the 7 bytes from .* are not a LIME record": lambda: ildg(TINY) + b"rubbish",
    "cut short in the header": lambda: ildg(TINY)[:100],
    "'ildg-binary-data' states 2,304 bytes": lambda: ildg(TINY)[:1000],
    "more than 10,000 LIME records": lambda: lime({"a": b""}) * 10_001,
    "<datacount> is '3'": lambda: lime(scidac(datacount=3)),
    "four numbers, not '6 4 5'": lambda: lime(scidac(dims="6 4 5")),
    "too long.* 2,304 bytes, but there are 2,311": lambda: nersc(TINY) + b"rubbish",
    "END_HEADER": lambda: nersc(TINY).replace(b"END_HEADER\n", b""),
    "empty": lambda: b"",
    "gzip; unpack": lambda: gzip.compress(nersc(TINY)),
    "MILC's binary": lambda: struct.pack("<5i", 20103, 2, 2, 2, 2),
    "MILC's binary format": lambda: struct.pack(">5i", 20103, 2, 2, 2, 2),
    "neither a NERSC nor an ILDG file": lambda: bytes(range(256)),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damaged_files(path, cause):
    assert "verify" not in refused(path, DAMAGED[cause](), cause, verify=False)


def test_paths_that_are_not_files(tmp_path):
    for where, cause in ((tmp_path, "is a directory"), (tmp_path / "gone", "No such file")):
        with pytest.raises(InputError, match=f"^{re.escape(str(where))}: .*{cause}"):
            load(where)


@pytest.mark.parametrize("value", [np.nan, complex(0, np.inf)])
def test_links_must_be_finite(path, value):
    data = ildg(changed(LINKS, (1, 2, 0, 4, 2, 1, 1), value), stored_rows=2, rows=2)
    refused(path, data, r"link at \(1, 2, 0, 4\) along z is not finite", verify=False)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: ildg(x, {"scidac-checksum": None}),
        lambda x: nersc(x, CHECKSUM=None),
        lambda x: nersc(x, CHECKSUM="0"),
    ],
)
@pytest.mark.parametrize("row", [LINKS[1, 0, 3, 2, 1, 0], 1.001 * LINKS[1, 0, 3, 2, 1, 2]])
def test_without_a_checksum_links_must_be_unitary(path, write, row):
    assert_close(read(path, write(1j * LINKS)), 1j * LINKS)
    links = changed(LINKS, (1, 0, 3, 2, 1, 2), row)
    refused(path, write(links), r"no checksum.* \(1, 0, 3, 2\) along y .*verify=False")
    assert_close(read(path, write(links), verify=False), links)


@pytest.fixture(scope="module", params=["nersc", "ildg"])
def whole(request):
    return {"nersc": nersc, "ildg": ildg}[request.param](TINY)


@given(st.data())
def test_a_flipped_bit_in_the_links_is_noticed(path, whole, data):
    links = b"".join(site_bytes(TINY))
    flipped = bytearray(whole)
    place = whole.index(links) + data.draw(st.integers(0, len(links) - 1))
    flipped[place] ^= 1 << data.draw(st.integers(0, 7))
    refused(path, flipped, "(checksum is|not finite)")


@given(st.data())
def test_no_damage_gives_other_links(path, whole, data):
    start = data.draw(st.integers(0, 400) | st.integers(0, len(whole)))
    stop = start + data.draw(st.sampled_from([0, 1, 8, len(whole)]))
    try:
        found = read(path, whole[:start] + data.draw(st.binary(max_size=2)) + whole[stop:])
    except InputError as error:
        assert "cannot be read" not in str(error)  # which is what an unforeseen failure gives
    else:
        assert_close(found, TINY)


def test_a_field_that_does_not_fit(path, monkeypatch):
    data = nersc()
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(MemoryLimitError, match=re.escape(str(path))):
        read(path, data)


# What we write


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize(("precision", "code"), [("single", ">f"), ("double", ">d")])
def test_written_nersc(path, precision, code, rows):
    save(path, LINKS, precision=precision, rows=rows)
    text, _, links = path.read_bytes().partition(b"\nEND_HEADER\n")
    assert links == b"".join(site_bytes(LINKS, code, rows))
    first, *lines = text.decode().split("\n")
    header, wanted = dict(x.split(" = ") for x in lines), nersc_header(LINKS, code, rows)
    assert first == "BEGIN_HEADER" and header["SEQUENCE_NUMBER"].isdigit()
    for key in ("PLAQUETTE", "LINK_TRACE"):
        assert float(header[key]) == pytest.approx(float(wanted.pop(key)), abs=1e-8)
    assert int(header["CHECKSUM"], 16) == int(wanted.pop("CHECKSUM"), 16)
    assert wanted.items() <= header.items()


@pytest.mark.parametrize(("precision", "code"), [("single", ">f"), ("double", ">d")])
def test_written_ildg(path, precision, code):
    save(path, LINKS, format="ildg", precision=precision)
    (records, flags), wanted = unpack_lime(path.read_bytes()), ildg_records(code=code)
    scidac = ["private-file-xml", "file-xml", "private-record-xml", "record-xml"]
    ildg = ["ildg-format", "ildg-data-lfn", "ildg-binary-data", "scidac-checksum"]
    assert [*records] == [*(f"scidac-{x}" for x in scidac), *ildg]
    assert flags == [0x8000, 0x4000, 0x8000, 0, 0, 0, 0, 0x4000]
    assert records["ildg-binary-data"] == wanted["ildg-binary-data"]
    for name, space in (("ildg-format", "{http://www.lqcd.org/ildg}"), ("scidac-checksum", "")):
        for key, value in elements(wanted[name]).items():
            assert elements(records[name])[space + key] == value
    info = elements(records["scidac-record-xml"])
    assert float(info["plaq"]) == pytest.approx(plaquette(LINKS), abs=1e-8)
    assert float(info["linktr"]) == pytest.approx(link_trace(LINKS), abs=1e-8)
    field = elements(records["scidac-private-record-xml"])
    assert int(field["typesize"]) == 18 * struct.calcsize(code)
    assert_close(read(path, lime(records | {"ildg-format": None})), LINKS, code[1])


@given(
    st.tuples(*[st.integers(1, 3)] * 4),
    st.sampled_from(STORAGES),
    st.sampled_from(["single", "double"]),
    st.integers(0, 99),
)
def test_round_trip(path, shape, storage, precision, seed):
    links = gauge.random(shape, seed=seed)
    save(path, np.asfortranarray(links), format=storage[0], precision=precision, rows=storage[1])
    assert_close(load(path), links, "f" if precision == "single" else "d")


@pytest.mark.parametrize("format", ["nersc", "ildg"])
@pytest.mark.parametrize("scale", [0, 1.5, 1e30])
def test_links_need_not_be_unitary(path, format, scale):
    save(path, scale * TINY, format=format, precision="single")
    assert np.array_equal(load(path), (scale * TINY).astype(np.complex64))


def test_two_rows_state_the_means_of_the_rebuilt_field(path):
    save(path, TINY * [[1], [1], [1 + 4e-6]], rows=2)
    assert_close(load(path), TINY)


@pytest.mark.parametrize("least_sites", [1, 50, 61])
def test_sums_run_across_slices(path, monkeypatch, least_sites):
    monkeypatch.setattr("hybridsched.apps.lattice.files.layout._LEAST_SITES", least_sites)
    for format, write in (("nersc", nersc), ("ildg", ildg)):
        assert_close(read(path, write()), LINKS)
        save(path, LINKS, format=format)
        assert_close(load(path), LINKS)
    data = ildg(changed(LINKS, (1, 2, 0, 4, 2), np.nan))
    refused(path, data, r"\(1, 2, 0, 4\) along z")
    data = ildg(changed(LINKS, (1, 2, 0, 4, 2), 0), {"scidac-checksum": None})
    refused(path, data, r"\(1, 2, 0, 4\) along z")


@pytest.mark.parametrize("format", ["nersc", "ildg"])
def test_memory_stays_near_the_fields(path, monkeypatch, format):
    monkeypatch.setattr("hybridsched.apps.lattice.files.layout._LEAST_SITES", 1)
    links = gauge.unit((32, 4, 4, 32))
    tracemalloc.start()
    try:
        save(path, links, format=format)
        assert tracemalloc.get_traced_memory()[1] < 0.4 * links.nbytes
        load(path)
        assert tracemalloc.get_traced_memory()[1] < 1.4 * links.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "format", "start"),
    [
        ("a.ildg", None, b"Eg"),
        ("a.LIME", None, b"Eg"),
        ("ckpoint_lat.100", None, b"BEGIN"),
        ("a.lime", "nersc", b"BEGIN"),
        ("a.nersc", "ildg", b"Eg"),
    ],
)
def test_the_suffix_chooses_only_what_is_written(tmp_path, name, format, start):
    save(str(tmp_path / name), TINY, format=format)
    assert (tmp_path / name).read_bytes().startswith(start)
    assert np.array_equal(load(str(tmp_path / name)), TINY)


@pytest.mark.parametrize(
    ("links", "options", "cause"),
    [
        (TINY, {"format": "milc"}, "format must be 'nersc' or 'ildg'"),
        (TINY, {"precision": 32}, "precision must be 'single' or 'double'"),
        (TINY, {"rows": 1}, "rows must be 2 or 3"),
        (TINY, {"rows": 2, "format": "ildg"}, "for NERSC"),
        (1j * TINY, {"rows": 2}, r"needs links in SU\(3\)"),
        (TINY * [[2], [0.5], [1]], {"rows": 2}, r"needs links in SU\(3\)"),
        (-1e39 * gauge.unit((1, 1, 1, 1)), {"precision": "single"}, r"below 3.4e\+38"),
        (TINY[0], {}, "shape"),
    ],
)
def test_a_refused_save_keeps_the_earlier_file(tmp_path, links, options, cause):
    (path := tmp_path / "field").write_text("earlier")
    with pytest.raises(InputError, match=cause):
        save(path, links, **options)
    assert path.read_text() == "earlier"


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "field.ildg").write_text("earlier")
    monkeypatch.setattr("hybridsched.apps.lattice.files.ildg.packed", full)
    with pytest.raises(InputError, match="could not be written: No space"):
        save(path, TINY)
    assert path.read_text() == "earlier" and [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize(("name", "code"), [("gauge.nersc", "f"), ("gauge.ildg", "d")])
def test_kept_samples(name, code):
    links = load(DATA / name)
    assert links.shape == (2, 2, 2, 2, 4, 3, 3)
    assert plaquette(links) == pytest.approx(0.670554265526533, abs=CLOSE[code])
    element = complex(0.08938527963058038, -0.2149136139122026)
    assert links[1, 0, 1, 0, 3, 2, 1] == pytest.approx(element, abs=CLOSE[code])

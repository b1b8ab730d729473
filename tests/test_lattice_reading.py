"""Reading gauge files as others write them, and damaged ones."""

import gzip
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from gauge_files import (
    CLOSE,
    LINKS,
    TINY,
    assert_close,
    changed,
    ildg,
    ildg_records,
    lime,
    link_trace,
    nersc,
    nersc_header,
    read,
    refused,
    scidac,
    scidac_sums,
    site_bytes,
    xml,
)
from hypothesis import given
from hypothesis import strategies as st
from lattice_reference import plaquette

from hybridsched.apps.lattice import gauge
from hybridsched.apps.lattice.files import load
from hybridsched.errors import InputError, MemoryLimitError

pytestmark = pytest.mark.filterwarnings("error")

DATA = Path(__file__).parent / "data"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("gauge") / "field"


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
    monkeypatch.setattr("hybridsched.runtime.hardware.Cgroups.memory", lambda _: (2**30, 1000))
    with pytest.raises(MemoryLimitError, match=re.escape(str(path))):
        read(path, data)


# Kept samples


@pytest.mark.parametrize(("name", "code"), [("gauge.nersc", "f"), ("gauge.ildg", "d")])
def test_kept_samples(name, code):
    links = load(DATA / name)
    assert links.shape == (2, 2, 2, 2, 4, 3, 3)
    assert plaquette(links) == pytest.approx(0.670554265526533, abs=CLOSE[code])
    element = complex(0.08938527963058038, -0.2149136139122026)
    assert links[1, 0, 1, 0, 3, 2, 1] == pytest.approx(element, abs=CLOSE[code])

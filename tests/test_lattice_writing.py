"""The gauge files that we write."""

import struct
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from gauge_files import (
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
    site_bytes,
)
from hypothesis import given
from hypothesis import strategies as st
from lattice_reference import plaquette

from hybridsched.apps.lattice import gauge
from hybridsched.apps.lattice.files import load, save
from hybridsched.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

STORAGES = [("nersc", 3), ("nersc", 2), ("ildg", 3)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("gauge") / "field"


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

import json
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from matlab_files import SAVERS

import hybridsched as hs
from hybridsched.formats.incoming import Limits, read_upload
from hybridsched.formats.outgoing import upload_of_file
from hybridsched.storage import locate, matlab_level5, stored, window

FROM_MATLAB = Path(scipy.io.__file__).parent / "matlab" / "tests" / "data"
VALUES = np.random.default_rng(0).integers(-9, 9, (3, 4, 5)) / 4
MATRIX, VECTOR = VALUES[0], VALUES[1, 0]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=SAVERS)
def save(request):
    return SAVERS[request.param]


def network(equation, *references):
    Path("net.json").write_text(json.dumps({"equation": equation, "tensors": references}))
    return "net.json"


def loaded(reference):
    return hs.load_network(network("...", reference)).tensors[0]


def assert_refused(reference, cause):
    for read in loaded, lambda each: hs.lazy(each).compute():
        with pytest.raises(hs.InputError, match=cause) as caught:
            read(reference)
        assert reference in str(caught.value)


def uploaded(file, limit=2**20):
    limits = Limits(limit, 9, (Path.cwd().resolve(),))
    return read_upload(Path(file).read_bytes(), "json", limits)


def test_shapes_dtypes_and_the_order_of_indices_are_matlabs(save, monkeypatch):
    monkeypatch.setattr(matlab_level5, "SLAB_BYTES", 64)
    monkeypatch.setattr(window, "SLAB_BYTES", 256)
    arrays = {
        name: VALUES.astype(name) if name[0] == "f" else np.abs(VALUES).astype(name)
        for name in ("float64", "float32", "int8", "uint16", "int32", "uint64", "bool")
    }
    arrays |= {name: (VALUES + 1j * VALUES[::-1]).astype(name) for name in "FD"}
    arrays |= {"tiny": np.int8([[1, -2, 3]]), "empty": np.zeros((0, 3)), "thin": VALUES[:, :1]}
    save("my dätä.MAT", **arrays)
    for name, array in arrays.items():
        reference = f"my dätä.MAT:{name}"
        np.testing.assert_array_equal(loaded(reference), array, strict=True)
        np.testing.assert_array_equal(hs.lazy(reference).compute(), array, strict=True)


@pytest.mark.parametrize("version", ["6.1_SOL2", "6.5.1_GLNX86", "7.4_GLNX86"])
def test_files_that_matlab_wrote(version):
    """Big-endian and compressed ones, with whole doubles stored as bytes."""
    if not FROM_MATLAB.is_dir():
        pytest.skip("this SciPy comes without its samples")
    angles = np.pi / 4 * np.arange(9.0)[None]
    for name, array in {
        "test3dmatrix": np.arange(1.0, 25).reshape((2, 3, 4), order="F"),
        "testcomplex": np.exp(1j * angles),
        "testminus": -np.ones((1, 1)),
    }.items():
        found = loaded(f"{FROM_MATLAB}/{name}_{version}.mat")
        np.testing.assert_allclose(found, array, atol=1e-15, strict=True)
    np.testing.assert_allclose(loaded(f"{FROM_MATLAB}/testhdf5_7.4_GLNX86.mat"), angles)
    assert_refused(f"{FROM_MATLAB}/testobject_{version}.mat", "of class 'object'")


def test_labels_give_the_axes_that_matlab_pads_or_drops(save):
    save("a.mat", M=MATRIX, row=VECTOR, column=MATRIX[:, :1], s=2.0, T=VALUES[:1].T)
    names = "M", "row", "column", "s", "M", "T"
    file = network("ab,b,a,,abe,bae->ae", *(f"a.mat:{name}" for name in names))
    arrays = MATRIX, VECTOR, MATRIX[:, 0], 2.0, MATRIX[..., None], VALUES[:1].T
    expected = np.einsum("ab,b,a,,abe,bae->ae", *arrays)
    sent = upload_of_file(file)
    for arguments in (
        hs.load_network(file).arguments(),
        hs.load_network(file, lazy=True).arguments(),
        uploaded(file),
        read_upload(sent.data, sent.kind, Limits(2**20, 9, ())),
    ):
        np.testing.assert_allclose(np.asarray(hs.contract(*arguments)), expected, strict=True)
    for reference, array in {"row": VECTOR[None], "row(:)": VECTOR, "s()": 2.0}.items():
        np.testing.assert_array_equal(hs.lazy(f"a.mat:{reference}").compute(), array, strict=True)


def test_a_label_too_many_or_too_few_is_refused(save):
    save("a.mat", M=MATRIX, v=VECTOR)
    with pytest.raises(hs.InputError, match=r"tensor 0: a.mat:M has shape \(4, 5\) but 3 labels"):
        hs.load_network(network("abc,c", "a.mat:M", "a.mat:v"))
    with pytest.raises(hs.InputError, match=r"\(4, 5\), which cannot be taken as 1 axes"):
        hs.load_network(network("a", "a.mat:M"))


def test_names(save):
    save("one.mat", v=VECTOR)
    np.testing.assert_array_equal(hs.load_network(network("a", "one.mat")).tensors[0], VECTOR)
    save("a.mat", A=MATRIX, b=VECTOR)
    assert_refused("a.mat", r"holds 2 variables, \['A', 'b'\]")
    assert_refused("a.mat:a", r"no variable 'a'; it holds \['A', 'b'\]")
    assert_refused("a.mat:A(1,:)", "a colon for each axis")
    np.savez("a.npz", **{"x.mat": VECTOR})
    assert hs.load_network(network("a", "a.npz:x.mat")).shapes == ((5,),)


def test_many_variables_are_listed_once(monkeypatch):
    SAVERS["v7"]("a.mat", **{f"x{i}": float(i) for i in range(150)})
    listings, listed = [], matlab_level5._positions
    monkeypatch.setattr(matlab_level5, "_positions", lambda *x: listings.append(1) or listed(*x))
    file = network("," * 149, *(f"a.mat:x{i}" for i in range(150)))
    assert [float(each) for each in hs.load_network(file).tensors] == list(range(150))
    assert len(listings) == 1


def test_what_is_no_numeric_array_is_named():
    cell, sparse = np.array([[1, "a"]], object), scipy.sparse.csc_array(MATRIX)
    SAVERS["v7"]("a.mat", c=cell, s={"x": 1}, p=sparse, t="text", good=MATRIX)
    SAVERS["v7.3"]("b.mat", t=np.uint16([65]), good=MATRIX)
    with h5py.File("b.mat", "a") as file:
        file["c"] = np.array([[file.create_dataset("#refs#/a", data=1.0).ref]], h5py.ref_dtype)
        file["s/x"] = 1.0
        file.create_group("p").attrs["MATLAB_sparse"] = 4
        for name, kind in zip("cspt", ("cell", "struct", "double", "char")):
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
    causes = {"c": "cell array", "s": "a struct", "p": "sparse", "t": "char", "s.x": "parts of"}
    for file in "a.mat", "b.mat":
        np.testing.assert_array_equal(loaded(f"{file}:good"), MATRIX)
        for name, cause in causes.items():
            assert_refused(f"{file}:{name}", cause)


def test_other_files_of_this_name_are_told_apart():
    scipy.io.savemat("v4.mat", {"x": MATRIX}, format="4")
    np.savetxt("text.mat", MATRIX)
    h5py.File("hdf5.mat", "w").close()
    for name, cause in {"v4": "again with -v7", "text": "-ascii", "hdf5": "name it .h5"}.items():
        assert_refused(f"{name}.mat", cause)
    with pytest.raises(hs.InputError, match="MATLAB files are not written"):
        hs.lazy(MATRIX).compute("out.mat")


def test_a_truncated_file_is_refused(save):
    save("whole.mat", x=VALUES)
    whole = Path("whole.mat").read_bytes()
    for size in 100, 131, len(whole) - 9:
        Path("a.mat").write_bytes(whole[:size])
        assert_refused("a.mat:x", "truncated|signature")


def test_lying_headers_are_refused():
    SAVERS["v6"]("a.mat", x=MATRIX)
    whole = Path("a.mat").read_bytes()
    header, element = whole[:128], whole[128:]

    def packed(data):
        return struct.pack("<II", 15, len(data := zlib.compress(data))) + data

    vast = element.replace(struct.pack("<ii", 4, 5), struct.pack("<ii", 2**30, 2**30))
    for content, cause in (
        (vast, "the header claims 9,223,"),
        (packed(vast), "the header claims 9,223,"),
        (packed(element[:4] + b"\xff" * 4 + element[8:]), "claims 4,294,967,295 bytes, packed"),
        (packed(element[:-8]), "ends too early"),
        (packed(element + bytes(10**6)), "does not end where"),
        (packed(element)[:-1] + b"?", "incorrect data check"),
        (element[:48] + b"\x08" + element[49:], "8 is no type of number"),
    ):
        Path("a.mat").write_bytes(header + content)
        assert_refused("a.mat:x", cause)


def test_large_variables_are_read_by_range_unless_packed(monkeypatch):
    monkeypatch.setattr(stored, "MAX_UNPACKED_BYTES", 100)
    for version, write in SAVERS.items():
        write(f"{version}.mat", x=VALUES)
    for version in "v6", "plain v7.3":
        assert isinstance(locate(f"{version}.mat").open().base, np.memmap)
    part = np.empty((2, 4, 2))
    locate("v7.3.mat").open()[1:, :, 4:0:-2].read_into(part)
    np.testing.assert_array_equal(part, VALUES[1:, :, 4:0:-2])
    with pytest.raises(hs.InputError, match=r"480 B.* save it with -v7\.3"):
        hs.lazy("v7.mat")
    whole = hs.load_network(network("abc", "v7.mat"), lazy=True).tensors[0]
    np.testing.assert_array_equal(whole, VALUES)


def test_a_packed_variable_counts_towards_the_services_limit():
    SAVERS["v7"]("a.mat", x=np.zeros((100, 100)))
    with pytest.raises(hs.LimitError, match="80,000 bytes, but the limit is 50,000"):
        uploaded(network("ab", "a.mat:x"), 50_000)

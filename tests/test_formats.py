import io
import json
import os
import subprocess
import sys
import unicodedata
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from hybridsched.errors import InputError
from hybridsched.formats import arrays, load_network, text
from hybridsched.model.subscripts import Subscripts, split_arguments

SAMPLES = Path(__file__).parent / "data" / "networks"
A = np.array([[1.0, 2, 3], [4, 5, 6]])
B = np.array([[1, 0], [0.5, -1], [2, 0.25]])
C = np.array([1, 2j])
DOT = '{\n"equation": "é,é->",\n"tensors": [[1, 2], [3, 4]]\n}\n'


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(content, name="net.yaml"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def npz(**entries):
    np.savez("net.npz", **entries)
    return "net.npz"


def npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def referring_to(reference):
    return write(json.dumps({"equation": "...", "tensors": [reference]}), "net.json")


def assert_tensors(network, *expected):
    assert network.shapes == tuple(np.shape(tensor) for tensor in expected)
    for tensor, wanted in zip(network.tensors, expected, strict=True):
        np.testing.assert_array_equal(tensor, wanted, strict=True)


def assert_refused(path, cause):
    with pytest.raises(InputError) as caught:
        load_network(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    assert cause in message
    assert "\n" not in message


@pytest.mark.parametrize("name", ["version1.npz", "version1.json", "version1.yaml"])
def test_version_1_samples(name):
    network = load_network(SAMPLES / name)
    assert network.subscripts == Subscripts((("i", "j"), ("j", "k"), ("k",)), ("i",))
    assert_tensors(network, A, B, C)
    assert np.einsum("ij,jk,k->i", *network.tensors).tolist() == [8 - 2.5j, 18.5 - 7j]


def test_version_1_sample_with_sizes_only():
    network = load_network(SAMPLES / "version1_sizes.json")
    assert network.tensors is None
    assert network.arguments() == [(2, 3), [0, 1], (3, 2), [1, 2], (2,), [2], [0]]


def test_arguments_leave_out_an_implicit_output():
    network = load_network(npz(t0=A, t1=B, inputs="[[2, 1], [1, 0]]"))
    np.testing.assert_array_equal(np.einsum(*network.arguments()), (A @ B).T)
    assert network.arguments(shapes_only=True) == [(2, 3), [2, 1], (3, 2), [1, 0]]


@st.composite
def networks(draw, suffix):
    label = st.integers(-3, 99) | st.sampled_from(
        ["i", "I", "no", "y", "null", "1e3", "α β", "a:b"]
    )
    sizes = draw(st.dictionaries(label, st.integers(1, 3), min_size=1, max_size=5))
    terms = st.lists(st.sampled_from(list(sizes)), max_size=3)
    inputs = draw(st.lists(terms, min_size=1, max_size=12))
    used = draw(st.permutations(list(dict.fromkeys(x for term in inputs for x in term))))
    dtypes = ["bool", "int64", "float64", "complex128"] + ["uint8", "float16"] * (suffix == "npz")
    shapes = [tuple(sizes[x] for x in term) for term in inputs]
    tensors = [draw(hnp.arrays(st.sampled_from(dtypes), shape)) for shape in shapes]
    return inputs, used[: draw(st.integers(0, len(used)))], tensors


@pytest.mark.parametrize("suffix", ["npz", "json", "yaml"])
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(data=st.data())
def test_round_trip(tmp_path_factory, suffix, data):
    inputs, output, tensors = data.draw(networks(suffix))
    path = tmp_path_factory.mktemp("round_trip") / f"net.{suffix}"
    if suffix == "npz":
        entries = {f"t{i}": tensor for i, tensor in enumerate(tensors)}
        np.savez(path, inputs=json.dumps(inputs), output=json.dumps(output), **entries)
    else:
        document = {"inputs": inputs, "output": output, "tensors": [t.tolist() for t in tensors]}
        as_json = json.dumps(document, default=str)
        write(as_json if suffix == "json" else yaml.dump(json.loads(as_json)), path)
    network = load_network(path)
    assert_tensors(network, *tensors)
    subscripts, _ = split_arguments(network.arguments())
    assert subscripts == Subscripts(tuple(map(tuple, inputs)), tuple(output))


@pytest.mark.parametrize("name", ["net.json", "NET.JSON", "net.yaml", "a net é.YML"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_line_ends_and_extensions(name, encoding):
    network = load_network(write(DOT.replace("\n", "\r\n").encode(encoding), name))
    assert network.subscripts == Subscripts((("é",), ("é",)), ())
    assert_tensors(network, [1, 2], [3, 4])


@pytest.mark.parametrize(
    ("entries", "inputs", "output"),
    [
        ("' Equation ': a b -> b a\nFormat Version: 1.0", "ab", "ba"),
        ("equation:\u00a0ab->b", "ab", "b"),
        ("equation: ab\noutput: ba", "ab", "ba"),
        ("equation: ab->b\ninputs: [[a, b]]\noutput: [b]", "ab", "b"),
        ("inputs: [[n, y]]\noutput:", "ny", None),
        ("inputs: [[n, y]]\noutput: ''", "ny", ""),
        ("inputs: [[no, on]]\noutput: on, no", ("no", "on"), ("on", "no")),
        ("inputs: [[off, ' i1 ']]\noutput: i1", ("off", "i1"), ("i1",)),
        ("inputs: [[010, 8]]\noutput: 8", ("010", 8), (8,)),
        ("inputs: [[0, 1]]\noutput: 1 0", (0, 1), (1, 0)),
        ("inputs: [ab]", "ab", None),
        ("inputs: [['...', a]]\noutput: a...", (..., "a"), ("a", ...)),
        ("inputs: [!!python/tuple [a, b]]\nnote: !anything {x: 1}", "ab", None),
        ("base: &base {equation: ab, output: a}\n<<: *base\noutput: b", "ab", "b"),
    ],
)
def test_labels_as_people_write_them(entries, inputs, output):
    network = load_network(write(f"{entries}\ntensors: [[[1, 2]]]\n---\n"))
    assert network.subscripts.inputs == (tuple(inputs),)
    assert network.subscripts.output == (None if output is None else tuple(output))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("1e-3", 0.001),
        ("[1e3, +2, .5, -.inf, 1_000, \u22121]", [1000, 2, 0.5, -np.inf, 1000, -1]),
        ("[010, 9007199254740993]", [10, 9007199254740993]),
        ("[1+2j, '(1 - 2j)', 1e-1i, 3]", [1 + 2j, 1 - 2j, 0.1j, 3]),
        ("!!python/complex '2.0'", 2 + 0j),
        ("[true, False]", [True, False]),
        ("[&row [1, 2], *row]", [[1, 2], [1, 2]]),
        ("[[], []]", np.zeros((2, 0))),
    ],
)
def test_numbers_as_people_write_them(written, expected):
    assert_tensors(load_network(write(f"equation: '...'\ntensors:\n- {written}")), expected)


def test_sizes_as_people_write_them():
    network = load_network(write("inputs: [[n, y, N]]\nSizes: {n: 1e3, y: '4', ' N': 0, z: 2}"))
    assert network.shapes == ((1000, 4, 0),)
    path = write('{"inputs": [[0, 1.0]], "sizes": {"0": 2.0, "1": 3}}', "net.json")
    assert load_network(path).arguments() == [(2, 3), [0, 1]]


@pytest.mark.parametrize(
    "labels",
    [
        {"equation": b"ij, jk -> ki"},
        {"inputs": [["i", "j"], ["j", "k"]], "output": ["k", "i"]},
        {" Inputs": '[["i", "j"], ["j", "k"]]', "OUTPUT": "ki"},
    ],
)
def test_npz_as_people_save_it(labels):
    ignored = {"notes": np.array([{}]), "total": [0], "t0_legs": [0, 1], "format": [None]}
    with open("NET.NPZ", "wb") as file:
        np.savez_compressed(file, T0=np.asfortranarray(A), t01=B.astype(">f8"), **labels, **ignored)
    network = load_network("NET.NPZ")
    assert network.subscripts == Subscripts((("i", "j"), ("j", "k")), ("k", "i"))
    assert_tensors(network, A, B)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("my data/A.NPY", "my data\\A.NPY"),
        ("back\\slash.npy", " back\\slash.npy "),
        (unicodedata.normalize("NFD", "données.npy"), "données.npy"),
        ("run.npz:12:30.npy", "run.npz:12:30.npy"),
        ("12:30.npz", "12:30.npz: a:b"),
        ("12:30 é.H5", "12:30 é.H5:/group/a:b"),
    ],
)
def test_paths(name, reference):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".H5"):
        with h5py.File(name, "w") as file:
            file.create_dataset("group/a:b", data=A.astype(">f8"), compression="gzip")
    elif name.endswith(".npz"):
        np.savez(name, **{"a:b": A})
    else:
        write(npy_bytes(A), name)
    assert_tensors(load_network(referring_to(reference)), A)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_with_positional_arrays(save):
    many = [np.full(2, float(i)) for i in range(12)]
    save("net.npz", *many, equation=",".join("a" * 12))
    assert_tensors(load_network("net.npz"), *many)
    save("net.npz", "ab,bc->c", A, B)
    assert_tensors(network := load_network("net.npz"), A, B)
    assert network.subscripts.output == ("c",)
    save("net.npz", B, equation="ab", t0=A)
    assert_tensors(load_network("net.npz"), A)
    save("one.npz", A)
    for reference in "one.npz", "one.npz:arr_0":
        assert_tensors(load_network(referring_to(reference)), A)


def test_large_npy_is_mapped_read_only():
    large = np.arange(arrays.MEMORY_MAP_BYTES // 8, dtype=float).reshape(2, -1).T
    np.save("large.npy", large)
    (tensor,) = load_network(referring_to("large.npy")).tensors
    assert isinstance(tensor, np.memmap)
    assert not tensor.flags.writeable
    np.testing.assert_array_equal(tensor, large)


@pytest.mark.parametrize("name", ["version1.json", "version1.npz"])
def test_a_dense_network_imports_only_what_it_needs(name):
    code = (
        "import sys; from hybridsched.formats import load_network; load_network(sys.argv[1]);"
        "assert not {'yaml', 'h5py', 'hybridsched.runtime'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, SAMPLES / name]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])


ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(30)
)
BAD_YAML = {
    "the file is empty": "",
    "0 YAML documents": "# nothing",
    "2 YAML documents": "a: 1\n---\nb: 2",
    "must hold a mapping": "[1, 2]",
    "not tabs": "sizes:\n\ta: 1",
    "invalid YAML at line 2": "a: 1\nb: c: d",
    "space after its colon": "{equation: a, output:a}",
    "aliases expand": ALIAS_BOMB,
    "before its value is complete": "a: &a [*a]",
    "nested too deeply": "a: " + "[" * 200 + "]" * 200,
    "nest": "a: " + "[" * 100_000,
    "too large for float64": "equation: a\ntensors: [[1e999]]",
    "used as a key": "[a]: 1",
    "'output' occurs twice": "output: a\nOutput: b",
    "'a' occurs twice": "equation: a\nsizes: {a: 1, a: 2}",
    "upgrade": "format_version: 2",
    "format_version must be": "format_version: new",
    "neither 'equation' nor": "tensors: [1]",
    "neither 'tensors' nor": "equation: a",
    "'equation' must be text": "equation: [a]",
    "'inputs' disagree": "equation: ab\ninputs: [[b, a]]",
    "'output' disagree": "equation: ab->a\noutput: [b]",
    "as a number and as text": "inputs: [[1], ['1']]",
    "one label or several": "inputs: [[a, b, ab]]\noutput: ab",
    "has the label None": "inputs: [[a, ~]]",
    "more than one '...'": "inputs: [['...', '...']]",
    "in no operand": "equation: a->b\nsizes: {a: 1}",
    "no extent for index 'b'": "equation: ab\nsizes: {a: 1}",
    "name every axis": "equation: a...\nsizes: {a: 1}",
    "not -1": "equation: a\nsizes: {a: -1}",
    "not '2.5'": "equation: a\nsizes: {a: 2.5}",
    "'sizes' gives (3,)": "equation: a\nsizes: {a: 3}\ntensors: [[1, 2]]",
    "size 2 in operand 0": "equation: a,a\ntensors: [[1, 2], [1, 2, 3]]",
    "terms for 2 operands": "equation: a,a\ntensors: [[1, 2]]",
    "'tensors' must be a list": "equation: a\ntensors: a.npy",
    "python/object": "equation: a\ntensors: [!!python/object/apply:builtins.list [[1]]]",
}
BAD_JSON = {
    "ends too early": '{"tensors": [1, ',
    "remove the comma": '{"a": 1,\n}',
    "no comments": "// note\n{}",
    "found '```json": "```json\n{}",
    "nested too deeply": "[" * 100_000,
    "'a' occurs twice": '{"a": 1, "a": 2}',
    "is not text": b"PK\x03\x04\x00\xff",
    "too large for float64": '{"equation": "a", "tensors": [[1e999]]}',
}
BAD_TENSORS = {
    "differ along axis 1": [[1, 2], [3]],
    "ragged": [1, [2]],
    "None at [1, 0] is not a number": [[1], [None]],
    "'1,5' at [0]": ["1,5"],
    "'1 2j' at [0]": ["1 2j"],
    "'j' at [0]": ["j"],
    "mixed with numbers": [True, 2],
    "too large for int64": [2**63],
    "64 axes": json.loads("[" * 65 + "]" * 65),
    "neither a number nor a path": "a.csv",
    "gone.npy: cannot be read: No such file": "gone.npy",
    "0 entries have the key 't9'": f"{SAMPLES}/version1.npz:t9",
    "no dataset at '/group'": f"{SAMPLES}/data.h5:/group",
}
BAD_NPZ = {
    "t1 is missing": {"equation": "a,a", "t0": C, "t2": C},
    "t0 is missing": {"equation": "a,a", "arr_0": C, "t1": C},
    "neither 'equation' nor": {"arr_0": C, "arr_1": C},
    "'equation' occurs twice": {"equation": "a", "arr_0": "a", "arr_1": C},
    "terms for 1 operands": {"equation": "a", "t0": C, "t1": C},
    "'t0' occurs twice": {"equation": "a", "t0": C, "T0": C},
    "never unpickled": {"equation": "a", "t0": np.array([1, None])},
    "not numeric": {"equation": "a", "t0": ["1"]},
    "upgrade": {"format_version": 2, "inputs": "[not version 1"},
    "inputs: invalid JSON": {"inputs": "[['a']]", "t0": C},
    "too large for labels": {"inputs": np.zeros((10**12, 0))},
}


@pytest.mark.parametrize("cause", BAD_YAML)
def test_bad_yaml(cause):
    assert_refused(write(BAD_YAML[cause]), cause)


@pytest.mark.parametrize("cause", BAD_JSON)
def test_bad_json(cause):
    assert_refused(write(BAD_JSON[cause], "net.json"), cause)


@pytest.mark.parametrize("cause", BAD_TENSORS)
def test_bad_tensor(cause):
    assert_refused(referring_to(BAD_TENSORS[cause]), cause)


@pytest.mark.parametrize("cause", BAD_NPZ)
def test_bad_npz(cause):
    assert_refused(npz(**BAD_NPZ[cause]), cause)


def test_paths_that_are_no_network_file():
    os.mkdir("folder.json")
    os.mkfifo("pipe.json")
    assert_refused("gone.json", "No such file")
    assert_refused("folder.json", "is a directory")
    assert_refused("pipe.json", "not a regular file")
    assert_refused(write(DOT, "net.txt"), "ends in .npz")
    assert_refused(write(b" " * (text.MAX_TEXT_BYTES + 1)), "may have 16 MiB")


def test_reference_with_two_meanings():
    np.savez("a.npz", b=A)
    np.save("a.npz:b.npy", B)
    assert_refused(referring_to("a.npz:b.npy"), "could mean")


def test_header_that_disagrees_with_the_data():
    boastful = npy_bytes(C).replace(b"(2,), }" + b" " * 12, b"(1000000000000,), }")
    with zipfile.ZipFile(npz(equation="a"), "a") as archive:
        archive.writestr("t0.npy", boastful)
    assert_refused("net.npz", "t0: the header claims 16,000,000,000,000 bytes")
    for content in boastful, npy_bytes(C)[:-1], npy_bytes(C) * 2:
        assert_refused(referring_to(write(content, "a.npy")), "a.npy: the header claims")


def test_hdf5_that_is_truncated_or_larger_than_memory():
    assert_refused(
        referring_to(write((SAMPLES / "data.h5").read_bytes()[:999], "a.h5")), "truncated"
    )
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("x", shape=(10**8, 10**8), dtype=float, chunks=(8, 8))
    assert_refused(referring_to("huge.h5:x"), "of memory")


def test_damaged_npz_is_refused_or_unchanged():
    np.savez_compressed("net.npz", equation="ab->b", t0=A)
    whole = Path("net.npz").read_bytes()
    assert_refused(write(whole[:-30], "net.npz"), "truncated")
    for at in range(len(whole)):
        try:
            network = load_network(write(whole[:at] + b"\xff" + whole[at + 1 :], "net.npz"))
        except InputError:
            continue
        assert network.subscripts == Subscripts((("a", "b"),), ("b",))
        assert_tensors(network, A)

"""Damaged input gives a right result or an InputError. HYBRIDSCHED_TEST_EXAMPLES runs more."""

import contextlib
import io
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from matlab_files import SAVERS
from references import DATA
from triples_reference import assert_right, random_case

import hybridsched as hs
from hybridsched.apps import mps, triples
from hybridsched.errors import InputError

VALUES = np.arange(6.0).reshape(2, 3)
NETWORKS = [
    {"equation": "ab,b...->a...", "tensors": [VALUES.tolist(), [1, "2j", 1e-3]]},
    {
        "inputs": [["i", 7], [7]],
        "output": ["i"],
        "sizes": {"i": 1, "7": 1},
        "tensors": [[[2]], [3]],
    },
    {"equation": "a", "tensors": [{"dtype": ">i2", "shape": [2], "base64": "AQACAA=="}]},
]
WORDS = ["", "a", "ab", "ba->", "...", "1e-3", "1j", "nan", "a.npy", "f8", "O", "sum", "tensor"]
ATOMS = st.sampled_from([None, True, -1, 0, 1, 2, 3, 0.5, 2**31, 2**63, 1e300, *WORDS])
JUNK = ATOMS | st.lists(ATOMS | st.lists(ATOMS, max_size=2), max_size=3) | st.just({})
PIECES = [*(bytes([x]) for x in b"\0\1\2\5\x08\x09\x0f\x7f\xff\n ,:-.'\"[]{}()&*!9ajO<>"), b""]
PIECES += [b"\xff" * 4, b"9" * 20, b"\xef\xbb\xbf"]

few = settings(max_examples=settings().max_examples // 2)


@pytest.fixture(scope="module", autouse=True)
def _in_scratch_folder(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("fuzz")):
        yield


def attempt(read, *arguments):
    """None after a refusal, which must be one line and not stand for a slip of ours."""
    start = time.process_time()
    try:
        with warnings.catch_warnings(action="ignore"):
            return read(*arguments)
    except InputError as error:
        assert "\n" not in str(error) and len(str(error)) < 1000
        assert not isinstance(error.__cause__, AssertionError | AttributeError | MemoryError)
        assert time.process_time() - start < 30
        return None


def written(name, content):
    Path(name).unlink(missing_ok=True)  # an earlier one may be memory-mapped
    Path(name).write_bytes(content)
    return name


@st.composite
def damaged_bytes(draw, content, first=0):
    for _ in range(draw(st.integers(1, 3))):
        at, piece = (
            draw(st.integers(first, max(len(content), first))),
            draw(st.sampled_from(PIECES)),
        )
        content = content[:at] + piece + content[at + draw(st.sampled_from([len(piece), 0, 1])) :]
    return content


@st.composite
def damaged_document(draw, value, depth=0):
    if not isinstance(value, list | dict) or not value or (depth and not draw(st.integers(0, 4))):
        return draw(JUNK)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 7)):
        copy[key] = draw(damaged_document(value[key], depth + 1))
    else:
        del copy[key]
    return copy


@st.composite
def damaged_archive(draw, entries):
    """Entry by entry, since a CRC gives away any damage to the bytes."""
    entries = dict(entries)
    array = entries.pop(key := draw(st.sampled_from(sorted(entries))))
    changes = [array.T, array[None], array.ravel()[1:], array.ravel()[::-1], np.zeros((10**9, 0))]
    if array.dtype.kind in "iufc" and array.size:
        changes += [array.real.astype(x) for x in (">f8", "i1", "u8", "?", "c8", "U3", "O")]
        changed = array.astype(np.result_type(array, np.int64))
        changed.flat[draw(st.integers(0, array.size - 1))] = draw(
            st.sampled_from([-1, 0, 1, 2, 3, 10**9, 2**62, -(2**63)])
        )
        changes = [changed] * len(changes) + changes
    elif array.dtype.kind == "U" and array.size == 1:
        text = draw(damaged_bytes(array.item().encode())).decode("latin-1")
        changes = [text] * len(changes) + changes
    if (number := draw(st.integers(0, len(changes)))) < len(changes):
        entries[key] = changes[number]
    np.savez(stream := io.BytesIO(), **entries)
    return stream.getvalue()


def dense(tensor):
    return tensor.to_dense() if isinstance(tensor, hs.BlockTensor) else tensor


def assert_contracts(network):
    """With NumPy's labels, which are numbers in the order of ours."""
    if network is None or network.tensors is None or max(map(np.prod, network.shapes)) > 10**5:
        return
    terms, output = network.subscripts.inputs, network.subscripts.output
    if (found := attempt(hs.contract, *network.arguments())) is None:
        return
    labels = {label for term in terms for label in term if label is not ...}
    order = sorted(labels, key=lambda label: (type(label).__name__, label))
    number = {...: ..., **{label: i for i, label in enumerate(order)}}
    arguments = [[number[x] for x in a] if type(a) is list else a for a in network.arguments()]
    arguments[: 2 * len(terms) : 2] = [dense(each) for each in network.tensors]
    assert output is None or len(arguments) % 2
    with np.errstate(all="ignore"):
        expected = np.einsum(*arguments)
    if np.isfinite(expected).all():
        np.testing.assert_allclose(dense(found), expected, 1e-5, 1e-5 * abs(expected * 1).sum())


@given(st.data())
def test_equations(data):
    whole = data.draw(st.sampled_from(["ab,bc->ca", "a...a,...B", "ab,b,->", "...a->a..."]))
    at, piece = data.draw(st.integers(0, len(whole))), data.draw(st.text("abB,.-> 1", max_size=3))
    equation = whole[:at] + piece + whole[at + data.draw(st.integers(0, 2)) :]
    operands = []
    for term in equation.partition("->")[0].split(","):
        axes = sum(map(str.isalpha, term)) + data.draw(st.sampled_from([0, 0, 0, 1]))
        shape = data.draw(st.lists(st.sampled_from([2, 2, 2, 1, 3]), min_size=axes, max_size=axes))
        operands.append(np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape))
    found = attempt(hs.contract, equation, *operands)
    try:
        expected = np.einsum(equation.replace(" ", ""), *operands)
    except ValueError:
        assert found is None
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@given(
    st.lists(st.sampled_from([*"ab,.->\0\n1é→\u2003\ud800", "->", "..."])).map("".join),
    st.lists(st.lists(st.integers(0, 2), max_size=3).map(tuple), max_size=2),
)
def test_any_text_as_an_equation(equation, shapes):
    attempt(hs.plan, equation, *shapes)


@given(st.sampled_from(NETWORKS).flatmap(damaged_document))
def test_network_documents(document):
    texts = {"net.json": json.dumps(document), "net.yaml": yaml.safe_dump(document)}
    for name, text in texts.items():
        assert_contracts(attempt(hs.load_network, written(name, text.encode())))


@given(st.data(), st.sampled_from(NETWORKS), st.sampled_from(["json", "yaml"]))
def test_network_texts(data, document, kind):
    text = {"json": json.dumps, "yaml": yaml.safe_dump}[kind](document)
    file = written(f"net.{kind}", data.draw(damaged_bytes(text.encode())))
    assert_contracts(attempt(hs.load_network, file))


@few
@given(damaged_document(json.loads((DATA / "graphs/version1.json").read_text())))
def test_graphs(document):
    for root in attempt(hs.load_graph, written("graph.json", json.dumps(document).encode())) or ():
        if (found := attempt(root.compute)) is not None:
            assert (found.shape, found.dtype) == (root.shape, root.dtype)


@given(st.data(), st.sampled_from([VALUES, VALUES.T.astype(">c8")]), st.booleans())
def test_npy_and_npz(data, array, is_archive):
    (np.savez_compressed if is_archive else np.save)(stream := io.BytesIO(), array)
    file = written("a.npz" if is_archive else "a.npy", data.draw(damaged_bytes(stream.getvalue())))
    if (found := attempt(lambda: hs.lazy(file).compute())) is not None:
        np.testing.assert_array_equal(found, array if is_archive else np.load(file))


@given(st.data(), st.sampled_from(["v6", "v7"]), st.sampled_from([VALUES, 1j * VALUES, True]))
def test_matlab(data, version, array):
    SAVERS[version](stream := io.BytesIO(), x=array, later=1.0)
    file = written("a.mat", data.draw(damaged_bytes(stream.getvalue(), first=124)))
    network = written("net.yaml", b"equation: '...'\ntensors: [a.mat:x]")
    if found := attempt(hs.load_network, network):
        expected = np.atleast_2d(array)
        if version == "v6":  # which has no checksum
            try:
                expected = scipy.io.loadmat(file, variable_names=["x"])["x"]
            except (TypeError, ValueError):  # SciPy also checks the types of the header's fields
                return
        np.testing.assert_array_equal(found.tensors[0], expected.astype(found.tensors[0].dtype))


def entries_of(*names):
    return st.sampled_from([dict(np.load(DATA / name)) for name in names]).flatmap(damaged_archive)


@few
@given(entries_of(*(f"networks/version{x}.npz" for x in ("1", "1_blocks", "2"))))
def test_network_archives(content):
    assert_contracts(attempt(hs.load_network, written("net.npz", content)))


@few
@given(entries_of("networks/tensor_v1.npz"))
def test_block_tensors(content):
    tensor = attempt(hs.load, written("tensor.npz", content))
    if tensor is not None and np.prod(tensor.shape, dtype=float) < 10**5:
        rebuilt = hs.BlockTensor.from_blocks(tensor.blocks(), tensor.legs, tensor.total)
        np.testing.assert_array_equal(rebuilt.to_dense(), array := tensor.to_dense())
        assert tensor.norm() == pytest.approx(np.linalg.norm(array.ravel().astype(complex)))


@few
@given(entries_of("state_v1.npz"))
def test_states(content):
    if (state := attempt(mps.load, written("state.npz", content))) is not None:
        state.save("again.npz")
        for ours, theirs in zip(state.tensors, mps.load("again.npz").tensors, strict=True):
            np.testing.assert_array_equal(ours.to_dense(), theirs.to_dense())
        assert all(np.linalg.norm(each) == pytest.approx(1) for each in state.schmidt)


@few
@given(damaged_archive(random_case(2, 3, with_fock=True)))
def test_triples(content):
    if (found := attempt(triples.from_file, written("ccsd.npz", content))) is not None:
        with np.load("ccsd.npz") as entries:
            assert_right(found, {key: each.real.astype(float) for key, each in entries.items()})

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lazy_cases import graphs

import hybridsched as hs
from hybridsched.formats import load_graph, save_graph
from hybridsched.formats.incoming import Limits, read_upload
from hybridsched.formats.outgoing import upload_of
from hybridsched.runtime.lazy.array import Leaf, in_order

DATA = Path(__file__).parent / "data"
SUFFIXES = [".json", ".npz"]
LIMITS = Limits(2**30, 20_000, ())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


def saved_and_loaded(folder, suffix, *roots):
    save_graph(folder / f"graph{suffix}", *roots)
    return load_graph(folder / f"graph{suffix}")


def written(folder, nodes, **entries):
    document = {"format": "hybridsched graph", "format_version": 1, "roots": [len(nodes) - 1]}
    (folder / "graph.json").write_text(json.dumps(document | {"nodes": nodes} | entries))
    return folder / "graph.json"


def tensor(value):
    return {"kind": "tensor", "value": value}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_kept_sample(suffix):
    v = np.array([[1, 2], [3, 4]]) @ np.array([[1j, 0], [2, -1]])
    mixed, trace = hs.compute(*load_graph(DATA / "graphs" / f"version1{suffix}"))
    assert mixed.dtype == trace.dtype == np.complex64
    np.testing.assert_array_equal(mixed, v + 0.5j * v.conj())
    assert trace == np.trace(v)


@settings(max_examples=30)
@given(graphs(sides=(1, 3, 7), most_steps=6), st.sampled_from([*SUFFIXES, "upload"]))
def test_random_graphs_give_numpys_values(folder, case, way):
    if way == "upload":
        upload = upload_of(case.roots)
        roots = pickle.loads(pickle.dumps(read_upload(upload.data, upload.kind, LIMITS)))
    else:
        roots = saved_and_loaded(folder, way, *case.roots)
    assert len(in_order(roots)) <= len(in_order(case.roots))
    case.check([np.asarray(each) for each in hs.compute(*roots, roots[0])[:-1]])


def awkward():
    small = hs.lazy(np.array([[100, -128], [7, 0]], np.int8))
    single, flags = hs.lazy(np.float32([1.5, -2, 0])), hs.lazy(np.array([True, False]))
    return [
        *(small, small + small, 3 * small, -small, small * np.int64(3), small / 3, small * 0.5),
        *(single * np.inf, single * np.nan, single * -0.0, single * complex(np.inf, -0.0)),
        *(single * np.float64(0.1), single * 0.1, single * (np.longdouble(1) / 3), single * 2**70),
        *(flags + flags, flags * True, flags * 2, -hs.lazy(np.uint8([1, 200]))),
        hs.contract("a->", single) + 0.1,
        hs.contract("aa->", small) + 100,
        hs.contract("ab,bc->ac", small, small, dtype="float32"),
        hs.contract("ab,ab,...->...ba", np.ones((1, 2)), small, np.arange(3)),
        hs.contract("aab,ab->a", np.ones((1, 1, 2)), small),
        hs.contract("ab,bc->ac", hs.lazy(np.ones((2, 0))), np.ones((0, 3))),
        2 * hs.lazy(np.ones((0, 3))),
        hs.lazy(np.arange(6, dtype=">i4").reshape(2, 3).T[::-1]),
        hs.lazy(hs.put(np.float16([1, 2]))),
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_awkward_arrays_keep_their_values_and_dtypes(folder, suffix):
    roots = awkward()
    for root, loaded in zip(roots, saved_and_loaded(folder, suffix, *roots), strict=True):
        np.testing.assert_array_equal(loaded.compute(), root.compute(), strict=True)
        if not isinstance(root._what, Leaf):
            assert repr(loaded._what) == repr(root._what)


def test_a_contraction_keeps_its_options(folder):
    options = {"optimize": [(1, 2), (0, 1)], "device": "gpu", "memory_limit": "1MiB"}
    root = hs.contract("a,a,a->", hs.lazy(np.ones(2)), [1, 2], [3, 4], **options)
    assert saved_and_loaded(folder, ".json", root)[0]._what is root._what


def test_a_long_chain_with_many_roots_needs_no_recursion():
    chain = [hs.lazy(np.ones(2))]
    for _ in range(10_000):
        chain.append(chain[-1] + chain[0])
    upload = upload_of(chain[::10])
    packed = pickle.dumps(read_upload(upload.data, upload.kind, LIMITS))
    roots = pickle.loads(packed)
    assert len(packed) < 2e6 and len(in_order(roots)) == 10_001
    assert roots[3].compute().tolist() == [31, 31]


def test_files_are_copied_in_or_named(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray([[1.0, 2], [3, 4]]))
    root = 2 * hs.lazy(tmp_path / "a.npy")
    save_graph(tmp_path / "copied.npz", root)
    save_graph(tmp_path / "named.npz", root, by_path=True)
    np.save(tmp_path / "a.npy", np.ones(1))
    assert load_graph(tmp_path / "copied.npz")[0].compute().tolist() == [[2, 4], [6, 8]]
    assert load_graph(tmp_path / "named.npz")[0].compute().tolist() == [2]
    assert zipfile.ZipFile(tmp_path / "copied.npz").testzip() is None
    assert np.load(tmp_path / "copied.npz")["t0"].tolist() == [[1, 2], [3, 4]]


def test_a_written_graph_may_leave_out_what_follows_from_the_rest(tmp_path):
    np.save(tmp_path / "a.npy", [[1, 2], [3, 4]])
    nodes = [
        *(tensor("a.npy"), tensor([1, -1])),
        {"kind": "contraction", "operands": [0, 1], "equation": "ab,b"},
        {"kind": "sum", "operands": [1, 2, 2], "factors": [2, "1j", 0.5]},
    ]
    assert load_graph(written(tmp_path, nodes))[0].compute().tolist() == [1.5 - 1j, -2.5 - 1j]
    called = written(tmp_path, nodes, roots=[0, 2], equation="ab,b->")
    assert load_graph(called)[0].compute() == -10


BAD_NODES = {
    "only 2 come before it": {"kind": "conjugate", "operands": [2]},
    "whole number": {"kind": "conjugate", "operands": [-1]},
    "one operand": {"kind": "conjugate", "operands": [0, 0]},
    "'kind' must be one of": {"kind": "pickle"},
    "not 'factor'": {"kind": "sum", "operands": [0], "factor": [2]},
    "1 operands but 2 factors": {"kind": "sum", "operands": [0], "factors": [1, 2]},
    "is not a number": {"kind": "sum", "operands": [0], "factors": [[2]]},
    "cannot be added": {"kind": "sum", "operands": [0, 1]},
    "dtype=int8 cannot hold": {"kind": "sum", "operands": [0], "dtype": "int8"},
    "hold the factor": {"kind": "sum", "operands": [0], "factors": ["1j"], "dtype": "float64"},
    "size 2 in operand 0": {"kind": "contraction", "operands": [0, 1], "equation": "a,a"},
    "device must be": {"kind": "contraction", "operands": [0], "equation": "a", "device": "tpu"},
    "only a graph in an .npz": {"kind": "tensor", "entry": "t0"},
    "not numeric": tensor({"dtype": "O", "shape": [1], "base64": "AAAAAAAAAAA="}),
    "needs 16 bytes but": tensor({"dtype": "f8", "shape": [2], "base64": "AAAAAAAAAAA="}),
    "invalid base64": tensor({"dtype": "u1", "shape": [3], "base64": "AA!AA"}),
    "cannot be lazy": tensor(str(DATA / "networks" / "tensor_v1.npz")),
}


@pytest.mark.parametrize("cause", BAD_NODES)
def test_a_wrong_node_is_named(folder, cause):
    with pytest.raises(hs.InputError, match=f"graph.json: node 2: .*{cause}"):
        load_graph(written(folder, [tensor([1.0, 2]), tensor([1, 2, 3]), BAD_NODES[cause]]))


def test_other_files_and_versions_are_told_apart(folder):
    with pytest.raises(hs.InputError, match="format_version 2"):
        load_graph(written(folder, [tensor(1)], format_version=2))
    with pytest.raises(hs.InputError, match="'format' says 'hybridsched graph', not 'graph'"):
        load_graph(written(folder, [tensor(1)], format="graph"))
    for suffix in SUFFIXES:
        with pytest.raises(hs.InputError, match=r"holds a graph.*load_graph"):
            hs.load_network(DATA / "graphs" / f"version1{suffix}")
        with pytest.raises(hs.InputError, match=r"holds a network.*load_network"):
            load_graph(DATA / "networks" / f"version1{suffix}")


def test_what_cannot_be_saved_leaves_no_file(tmp_path):
    with pytest.raises(hs.InputError, match="lazy arrays"):
        save_graph(tmp_path / "g.npz", np.ones(2))
    with pytest.raises(hs.InputError, match=r"write an \.npz"):
        save_graph(tmp_path / "g.json", hs.lazy(np.broadcast_to(1.0, 2**30)))
    assert not list(tmp_path.iterdir())

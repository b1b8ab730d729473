import io
import json
import pickle
import shutil
import struct
import tracemalloc
import zipfile
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pytest

import hybridsched as hs
from hybridsched.errors import LimitError
from hybridsched.formats import members, outgoing, streaming
from hybridsched.formats.incoming import Limits, input_token, kind_of, read_light, read_upload
from hybridsched.formats.outgoing import upload_of, upload_of_file

DATA = Path(__file__).parent.resolve() / "data"
LIMITS = Limits(2**30, 100, ())
A, B = np.random.default_rng(0).integers(-9, 9, (2, 8, 8)).astype(float)
LEG = hs.Leg([0, 1], [3, 5])
BLOCKS = hs.BlockTensor.random([LEG, LEG.dual()], seed=0)


def body(upload):
    data = b"".join(upload.chunks())
    assert len(data) == upload.nbytes and data == b"".join(upload.chunks())
    assert upload.data in (None, data) and kind_of(data[:16]) == upload.kind
    return data


def received(upload, limits=LIMITS):
    return pickle.loads(pickle.dumps(read_upload(body(upload), upload.kind, limits)))


def dense(result):
    return result.to_dense() if isinstance(result, hs.BlockTensor) else np.asarray(result)


def npz(save=np.savez, **entries):
    save(stream := io.BytesIO(), **entries)
    return stream.getvalue()


def text(**entries):
    return json.dumps(entries).encode()


CALLS = {
    "equation": lambda: ["ab,bc->ac", A, B.T],
    "lists": lambda: ["a,,a", [1, 2], 3, [True, False]],
    "any labels": lambda: [A, [(0, 1), None], B, [None, 2.5], [2.5, (0, 1)]],
    "implicit output": lambda: [A, [(2,), (1,)], B[0], [...]],
    "empty": lambda: ["ab,b", np.ones((3, 0), "f4"), np.ones(0, "i1")],
    "resident": lambda: ["ab,bc", hs.put(A), B.astype(">c8")[::-1]],
    "dask": lambda: ["ab,bc", dask.array.from_array(A, 3), B],
    "blocks": lambda: ["ab,bc,c->a", BLOCKS, hs.put(BLOCKS), B[0]],
    "lazy": lambda: [2 * hs.lazy(A), ["i", 0], B, [0, "k"], ["k", "i"]],
}


@pytest.mark.parametrize("json_bytes", [-1, outgoing.JSON_BYTES])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_arrives_as_contracts_arguments(name, json_bytes, monkeypatch):
    monkeypatch.setattr(outgoing, "JSON_BYTES", json_bytes)
    arguments = received(upload := upload_of(CALLS[name]()))
    assert upload.kind == ("npz" if json_bytes < 0 or name == "blocks" else "json")
    assert isinstance(arguments[0], hs.Lazy) == (name == "lazy") and type(arguments[1]) is list
    found, expected = hs.contract(*arguments), hs.contract(*CALLS[name]())
    np.testing.assert_array_equal(dense(found), dense(expected), strict=True)


@pytest.mark.parametrize(
    "arguments",
    [
        [A],
        ["ab,bc", A, B[:3]],
        ["ab,bc", hs.lazy(A), B[:3]],
        ["a", ["x"]],
        ["ab,bc", hs.lazy(A), BLOCKS],
        ["ab,cb", BLOCKS, BLOCKS],
    ],
)
def test_bad_input_is_refused_as_contract_refuses_it(arguments):
    with pytest.raises(hs.InputError) as expected:
        hs.contract(*arguments)
    with pytest.raises(hs.InputError) as found:
        upload_of(arguments)
    assert str(found.value) == str(expected.value)


def test_slabs_of_any_source_arrive_in_order_and_aligned(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "SLAB_BYTES", 100)
    monkeypatch.setattr(outgoing, "JSON_BYTES", 0)
    monkeypatch.setattr(members, "LOADED_BYTES", 0)
    cube = np.arange(105.0).reshape(3, 5, 7)
    np.save(tmp_path / "f.npy", np.asfortranarray(cube))
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file.create_dataset("x", data=cube.astype(">f8"), chunks=(2, 2, 2))
    mapped = np.load(tmp_path / "f.npy", mmap_mode="r")
    sources = [tmp_path / "f.npy", tmp_path / "c.h5", mapped, np.repeat(cube, 2, 1)[:, ::2]]
    sources.append(dask.array.from_array(cube, (2, 3, 7)))
    (tmp_path / "body").write_bytes(body(upload_of(list(map(hs.lazy, sources)))))
    for root in read_upload(tmp_path / "body", "npz", LIMITS):
        assert root._what.value.source.offset % 64 == 0
        np.testing.assert_array_equal(root.compute(), cube)


def test_a_large_upload_takes_little_memory_on_both_sides(tmp_path):
    large = np.broadcast_to(np.arange(2048.0), (2560, 2048))
    tracemalloc.start()
    try:
        with (tmp_path / "body").open("wb") as stream:
            stream.writelines(upload_of(["ab,b->a", large, large[0]]).chunks())
        arguments = read_upload(tmp_path / "body", "npz", LIMITS)
        assert tracemalloc.get_traced_memory()[1] < 9 * 2**20
    finally:
        tracemalloc.stop()
    assert [type(each) for each in arguments[:3:2]] == [hs.Lazy, np.ndarray]
    assert (hs.contract(*arguments).compute() == large[0] @ large[0]).all()


def test_compressed_tensors_are_unpacked_once(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "LOADED_BYTES", 0)
    source, scratch = tmp_path / "body", tmp_path / "scratch"
    source.write_bytes(npz(np.savez_compressed, equation="ab,bc", t0=A, t1=B.T))
    first = read_upload(source, "npz", LIMITS, scratch)
    files = {each: each.stat().st_ino for each in scratch.iterdir()}
    again = read_upload(source, "npz", LIMITS, scratch)
    assert len(files) == 2 and files == {each: each.stat().st_ino for each in scratch.iterdir()}
    assert input_token(first) == input_token(again)
    np.testing.assert_array_equal(hs.contract(*again).compute(), A @ B.T)


def test_damage_is_found_and_no_message_has_a_private_path(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "LOADED_BYTES", 0)
    values, source = np.arange(4096.0), tmp_path / "body"
    source.write_bytes(npz(equation="a", t0=values).replace(values[-1].tobytes(), bytes(8)))
    with pytest.raises(hs.InputError, match="t0: cannot be read: Bad CRC") as damaged:
        read_upload(source, "npz", LIMITS)
    unverified = read_upload(source, "npz", LIMITS, verify=False)[0]
    with pytest.raises(hs.InputError) as unwritable:
        read_upload(npz(equation="a", t0=values), "npz", LIMITS, source / "scratch")
    source.unlink()
    with pytest.raises(hs.InputError, match="the upload: t0: is gone") as gone:
        unverified.compute()
    assert all(tmp_path.name not in str(each.value) for each in (damaged, unwritable, gone))


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize("name", ["1.npz", "1.json", "1.yaml", "1_blocks.yaml", "2.npz"])
def test_a_network_file_arrives(name, by_path):
    file = DATA / "networks" / f"version{name}"
    limits = Limits(2**20, 10, (DATA,) * by_path)
    found = hs.contract(*received(upload_of_file(file, by_path), limits))
    np.testing.assert_allclose(dense(found), dense(hs.contract(*hs.load_network(file).arguments())))


def test_named_files_need_not_be_on_the_client(tmp_path):
    graph = "format: hybridsched graph\nformat_version: 1\nroots: [0]\n"
    (tmp_path / "g.yaml").write_text(graph + "nodes: [{kind: tensor, value: 'd.npz:a'}]")
    (tmp_path / "n.json").write_bytes(text(equation="ab,bc", tensors=["d.npz:a"] * 2))
    uploads = [upload_of_file(tmp_path / name, by_path=True) for name in ("g.yaml", "n.json")]
    np.savez(tmp_path / "d.npz", a=A)
    uploads += [upload_of_file(tmp_path / name) for name in ("g.yaml", "n.json")]
    for root, call in (uploads[:2], uploads[2:]):
        limits = Limits(2**20, 10, (tmp_path.resolve(),))
        np.testing.assert_array_equal(received(root, limits)[0].compute(), A)
        np.testing.assert_array_equal(hs.contract(*received(call, limits)).compute(), A @ A)


def test_a_file_without_tensors_or_one_that_changes_is_refused(tmp_path, monkeypatch):
    sizes = DATA / "networks" / "version1_sizes.json"
    for by_path in (False, True):
        with pytest.raises(hs.InputError, match="only 'sizes'"):
            upload_of_file(sizes, by_path)
    with pytest.raises(hs.InputError, match="only 'sizes'"):
        read_upload(sizes, "json", LIMITS)
    monkeypatch.setattr(outgoing, "WHOLE_BYTES", 0)
    hs.save_network(tmp_path / "n.npz", "ab", A)
    upload = upload_of_file(tmp_path / "n.npz")
    assert body(upload) == (tmp_path / "n.npz").read_bytes()
    hs.save_network(tmp_path / "n.npz", "ab", B)
    with pytest.raises(hs.InputError, match="has changed"):
        body(upload)


def patched(data, marker, offset, form, *numbers):
    struct.pack_into(form, data := bytearray(data), data.rindex(marker) + offset, *numbers)
    return bytes(data)


def crowd():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for number in range(1000):
            archive.writestr(f"x{number}", "")
    return stream.getvalue()


def graph(*nodes):
    return text(format="hybridsched graph", format_version=1, nodes=nodes, roots=[0])


def charged(array, charges):
    legs = {f"charges_0_{axis}": charges for axis in range(array.ndim)}
    return npz(equation="...", t0=array, directions_0=[1] * array.ndim, total_0=0, **legs)


def fused():
    leg = hs.Leg(np.arange(300), [1] * 300)
    whole = hs.BlockTensor.from_blocks({(0, 0): [[1.0]]}, [leg, leg.dual()]).fuse([0, 1])
    return upload_of(["a", whole]).data


EMPTY = {"kind": "tensor", "value": {"dtype": "f8", "shape": [0, 10**5], "base64": ""}}
PAST_LIMITS = {
    r"entries would bring the unpacked size to 2,000,\d+ bytes, but the limit is 1,000,000": (
        lambda: npz(np.savez_compressed, equation="a", t0=np.zeros(250_000))
    ),
    "has 6 tensors but the limit is 5": lambda: npz(**{f"t{i}": 1 for i in range(6)}),
    "has 7 tensors": lambda: text(equation="," * 6, tensors=[1] * 7),
    "has 6 nodes": lambda: graph(*[EMPTY] * 6),
    "has 1,000 entries": crowd,
    "directory has 49,890 bytes": lambda: patched(crowd(), b"PK\5\6", 8, "<2H", 1, 1),
    "8,000,000,000 bytes": lambda: text(
        equation="a", tensors=[{"dtype": "f8", "shape": [10**9], "base64": ""}]
    ),
    "its zeros": lambda: graph(
        EMPTY, {"kind": "contraction", "operands": [0, 0], "equation": "ab,ac"}
    ),
    "aliases expand": lambda: f"a: &a {'A' * 40_000}\ntensors: [{'*a,' * 1000}]".encode(),
    "t0: its blocks": lambda: charged(np.ones((300, 300), "i1"), np.arange(300)),
    "kinds of charge": lambda: charged(np.ones(0), np.ones((0, 10**9), int)),
    "t0_legs would": fused,
}


@pytest.mark.parametrize("cause", PAST_LIMITS)
def test_limits_are_refused_with_numbers(cause):
    data = PAST_LIMITS[cause]()
    with pytest.raises(LimitError, match=f"^the upload: .*{cause}"):
        read_upload(data, kind_of(data), Limits(10**6, 5, ()))


def test_unpacking_leaves_room_on_the_disk(tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "body.npz", equation="a->", t0=np.zeros(5 * 2**20))
    usage = shutil.disk_usage(tmp_path)._replace(free=60 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(LimitError, match="has 40 MiB, but may take only half of the 60 MiB"):
        read_upload(path, "npz", LIMITS, tmp_path / "scratch")
    assert not any((tmp_path / "scratch").iterdir())


def test_files_that_are_loaded_whole_count_and_are_in_the_token(tmp_path):
    def read(*tensors, unpacked_bytes=2**20):
        limits = Limits(unpacked_bytes, 5, (tmp_path.resolve(),))
        return read_upload(text(equation="ab,b", tensors=tensors), "json", limits)

    def tokens():
        return [input_token(read(first, "v.npy")) for first in ("blocks.npz", "a.npy")]

    hs.save(tmp_path / "blocks.npz", BLOCKS)
    np.savez_compressed(tmp_path / "packed.npz", a=A)
    np.save(tmp_path / "a.npy", A)
    np.save(tmp_path / "v.npy", B[0])
    found = hs.contract(*read("blocks.npz", "v.npy"))
    np.testing.assert_allclose(dense(found), BLOCKS.to_dense() @ B[0])
    read("a.npy", "v.npy", unpacked_bytes=0)
    for whole in ("blocks.npz", "packed.npz:a"):
        with pytest.raises(LimitError):
            read(whole, "v.npy", unpacked_bytes=500)
    first = tokens()
    assert tokens() == first
    hs.save(tmp_path / "blocks.npz", 2 * BLOCKS)
    second = tokens()
    assert second[0] != first[0] and second[1] == first[1]
    np.save(tmp_path / "v.npy", B[0].astype("f4"))
    assert not set(tokens()) & set(second)


def bzipped():
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("t0.npy", bytes(1000))
    return stream.getvalue()


BAD_ARCHIVES = {
    "never unpickled": lambda: npz(equation="a", t0=np.array([None])),
    "truncated": lambda: npz(equation="ab", t0=A)[:-30],
    "that it lacks": lambda: patched(npz(equation="ab", t0=A), b"PK\1\2", 20, "<2I", 9999, 9999),
    "Bad CRC|header claims": lambda: patched(
        npz(np.savez_compressed, equation="a", t0=np.zeros(10**5)), b"PK\1\2", 24, "<I", 200
    ),
    "not compressed with deflate": bzipped,
}


@pytest.mark.parametrize("read", [read_upload, read_light])
@pytest.mark.parametrize("cause", BAD_ARCHIVES)
def test_a_lying_archive_is_refused(cause, read):
    with pytest.raises(hs.InputError, match=cause):
        read(BAD_ARCHIVES[cause](), "npz", LIMITS)


def test_only_small_dense_work_is_light():
    def light(data):
        return read_light(data, kind_of(data), Limits(2**30, 1000, ()))

    wide = np.tile(B, 100)
    bodies = [
        npz(save, equation="ab,bc", t0=A, t1=wide) for save in (np.savez, np.savez_compressed)
    ]
    bodies += [upload_of(["ab,bc", first, wide]).data for first in (A, hs.lazy(A))]
    for data in bodies:
        np.testing.assert_array_equal(hs.contract(*light(data)), A @ wide)
    for data in [
        text(equation="a", tensors=["a.npy"]),
        graph({"kind": "tensor", "value": "a.npy"}),
        text(equation="a", tensors=[[1] * 5000]),
        text(equation="," * 199, tensors=[1] * 200),
        b"equation: a\ntensors: [[1]]",
        npz(np.savez_compressed, equation="a", t0=np.zeros(10**6)),
        npz(equation="a" * 5000, t0=1),
        upload_of(["ab", BLOCKS]).data,
        charged(np.ones(2), [0, 0]),
        crowd(),
    ]:
        assert light(data) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_is_recognised_in_any_encoding(encoding):
    json_text = ' \n{ "equation": "a->", "tensors": [[1, 2]]}'
    for written in (json_text, json_text.replace('"', ""), "equation: a->\ntensors: [[1, 2]]"):
        kind = kind_of((data := written.encode(encoding))[:31])
        assert kind == ("json" if written is json_text else "yaml")
        assert hs.contract(*read_upload(data, kind, LIMITS)) == 3

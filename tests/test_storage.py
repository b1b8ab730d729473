import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

from hybridsched import InputError
from hybridsched.model.network import BROADCAST
from hybridsched.model.reader import Reader
from hybridsched.storage import Sink, hdf5_files, locate, mapped, window

VALUES = np.random.default_rng(0).normal(size=(7, 1, 7, 5))
TARGETS = ["r.npy", "r.h5", "r.h5:/g/x", "r.zarr", "r.zarr:/g/x"]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def npy(array):
    with open("A.NPY", "wb") as stream:
        np.save(stream, array)
    return "A.NPY"


def npz(array, save=np.savez):
    save("a.npz", other=1, x=array)
    return "a.npz:x"


def hdf5(array, userblock_size=None, **options):
    with h5py.File("a.h5", "w", userblock_size=userblock_size) as file:
        file.create_dataset("g/x", data=array, **(options if array.ndim and array.size else {}))
    return "a.h5"


def zarr_array(array, version=3):
    chunks = (2,) * array.ndim
    zarr.create_array("s.zarr", name="g/x", data=array, chunks=chunks, zarr_format=version)
    return "s.zarr/:/g/x"


WRITERS = {
    "npy": npy,
    "npz": npz,
    "compressed npz": lambda x: npz(x, np.savez_compressed),
    "hdf5": hdf5,
    "hdf5 after a user block": lambda x: hdf5(x, 512),
    "chunked hdf5": lambda x: hdf5(x, chunks=(1,) * x.ndim, compression="gzip"),
    "zarr 2": lambda x: zarr_array(x, 2),
    "zarr 3": zarr_array,
}
SMALL = VALUES[:3, 0, 0, :4]
ARRAYS = [
    np.asfortranarray(SMALL),
    SMALL.astype(">f4"),
    SMALL * 1j,
    SMALL > 0,
    np.array(2.5),
    np.empty((3, 0, 2), np.int16),
]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_files_read_as_they_were_saved(write):
    for array in ARRAYS:
        shutil.rmtree("s.zarr", ignore_errors=True)
        stored = locate(write(array))
        copy = pickle.loads(pickle.dumps(stored))
        assert (copy, hash(copy)) == (stored, hash(stored))
        opened = copy.open()
        assert (opened.shape, opened.dtype) == (array.shape, stored.dtype)
        assert opened.strides == stored.strides
        assert isinstance(opened, Reader) or type(opened) is np.ndarray
        np.testing.assert_array_equal(np.asarray(opened), array)


def test_contiguous_values_are_mapped_and_paths_are_absolute(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    found = [locate(Path(npy(VALUES))), locate(f"~/{hdf5(VALUES * 1j)}:g/x")]
    monkeypatch.chdir("/")
    assert all(mapped(stored.open()) and not stored.open().flags.writeable for stored in found)


@pytest.mark.parametrize("kind", ["npz", "chunked hdf5", "zarr 3"])
def test_windows_and_diagonals(kind, monkeypatch):
    monkeypatch.setattr(window, "SLAB_BYTES", 200)
    reader = locate(WRITERS[kind](VALUES)).open()
    region = (slice(1, 6), ..., slice(None, None, -2))
    np.testing.assert_array_equal(reader[region][1:, ...], VALUES[region][1:])
    out = np.zeros((4, 5), np.complex64).T
    reader.folded((8, BROADCAST, 8, 3))[1:6, 1:].read_into(out)
    np.testing.assert_array_equal(out, np.einsum("ijik->ik", VALUES)[1:6, 1:].astype(out.dtype))


def test_a_reader_uses_little_memory_however_large_the_dataset():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (10**6, 10**6), "f8", chunks=(100, 100), fillvalue=3)
    reader, square, line = locate("a.h5").open(), np.empty((2000, 2000), "i1"), np.empty(20_000)
    tracemalloc.start()
    reader[50:2050, :2000].read_into(square)
    reader.folded((0, 0))[:20_000,].read_into(line)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6e6 and (square == 3).all() and (line == 3).all()


@pytest.mark.parametrize("target", TARGETS)
def test_a_changed_file_is_noticed(target):
    def save(array):
        sink = Sink(target, array.shape, array.dtype)
        sink.array[...] = array
        return sink.commit()

    first = save(VALUES)
    assert locate(target).token == first.token
    os.utime(first.place.path, ns=(0, 0))
    first = locate(target)
    assert save(2 * VALUES).token != first.token
    np.testing.assert_array_equal(first.open(), 2 * VALUES)
    for array in (np.array(True), np.empty((0, 2))):
        np.testing.assert_array_equal(save(array).open(), array, strict=True)
    with pytest.raises(InputError, match="has changed"):
        first.open()
    assert os.listdir() == [first.place.path.name]
    first.place.path.rename("elsewhere")
    with pytest.raises(InputError, match="is gone, or cannot be seen"):
        first.open()


def test_bad_references_are_refused_by_name():
    Path("cut.npy").write_bytes(Path(npy(VALUES)).read_bytes()[:-1])
    Path("cut.h5").write_bytes(Path(hdf5(VALUES)).read_bytes()[:-1])
    np.save("objects.npy", np.array([{}]))
    np.save("text.npy", np.array(["a"]))
    with h5py.File("a.h5", "a") as file:
        file["words"] = "text"
    zarr_array(SMALL)
    os.mkdir("plain.zarr")
    for reference, cause in {
        "no.npy": "No such file",
        "no.zarr": "No such file",
        "cut.npy": "header claims",
        "cut.h5": "truncated",
        "objects.npy": "never unpickled",
        "text.npy": "not numeric",
        "a.h5:words": "not numeric",
        "a.h5": "2 datasets",
        "a.h5:/g": "no dataset",
        "s.zarr": r"holds \['g'\]",
        "s.zarr:../s.zarr": "may not have",
        "plain.zarr": "not a Zarr",
        "scheme://bucket/a.zarr": "URL",
        "a.txt": "not a path like",
    }.items():
        with pytest.raises(InputError, match=cause) as caught:
            locate(reference)
        assert reference in str(caught.value)


def test_views_of_a_memory_map_are_found_in_their_file():
    memory = np.load(npy(VALUES), mmap_mode="r")
    for view in (memory, np.asarray(memory)[::-2, 0, 3:].T, memory.diagonal(0, 0, 2)):
        np.testing.assert_array_equal(mapped(view).open(), view)
    private = np.load("A.NPY", mmap_mode="c")
    assert not any(map(mapped, (VALUES, VALUES[1:], memory.copy(), memory + 1, private)))
    stored, unseen = mapped(memory), np.load("A.NPY", mmap_mode="r")
    np.save("b.npy", -VALUES)
    os.replace("b.npy", "A.NPY")
    assert mapped(memory) is None and mapped(unseen) is None
    with pytest.raises(InputError, match="replaced"):
        stored.open()


def test_another_process_fills_a_sink_whose_target_is_an_input():
    source = locate(npy(VALUES))
    sink = Sink("A.NPY", VALUES.shape, float)
    code = (
        "import pickle, sys; a, b = pickle.load(sys.stdin.buffer); b.open()[...] = -a.open()[2:];"
        "assert not {'h5py', 'zarr'} & set(sys.modules)"
    )
    sent = pickle.dumps((source, mapped(sink.array[2:])))
    subprocess.run([sys.executable, "-c", code], input=sent, check=True)
    sink.array[:2] = -source.open()[:2]
    sink.commit()
    np.testing.assert_array_equal(np.load("A.NPY"), -VALUES)


@pytest.mark.parametrize("kind", ["hdf5", "zarr 2", "zarr 3"])
@pytest.mark.filterwarnings("ignore:Consolidated")
def test_a_sink_keeps_the_rest_of_a_container(kind):
    name = WRITERS[kind](SMALL).split(":")[0]
    if kind != "hdf5":
        zarr.consolidate_metadata(name)
    with Sink(f"{name}:/g/x", (2,), int):
        pass
    Sink(f"{name}:/g/new/y", (2,), int).commit()
    for key in ("/g", "/g/x/y"):
        with pytest.raises(InputError, match="is not a"):
            Sink(f"{name}:{key}", (2,), int)
    root = h5py.File(name) if kind == "hdf5" else zarr.open_group(name)
    np.testing.assert_array_equal(root["g/x"][...], SMALL)
    assert root["g/new/y"].shape == (2,) and len(os.listdir()) == 1


def test_places_that_cannot_be_written_are_refused_at_once():
    os.mkdir("mine.zarr")
    Path("mine.zarr/notes.txt").write_text("mine")
    Path("mine.h5").write_text("mine")
    for reference, extent, cause in [
        ("mine.zarr", 1, "not a Zarr array"),
        ("mine.h5:x", 1, "signature"),
        ("no/r.npy", 1, "does not exist"),
        ("r.npz", 1, "use .npy"),
        ("r.npy", 2**58, "the disk has"),
    ]:
        with pytest.raises(InputError, match=cause):
            Sink(reference, (extent,), float)
    assert sorted(os.listdir()) == ["mine.h5", "mine.zarr"]


def test_a_result_outlives_a_failed_commit(monkeypatch):
    monkeypatch.setattr(hdf5_files, "_LOCK_WAIT_S", 0)
    sink = Sink(f"{hdf5(SMALL)}:/g/x", (2,), int)
    sink.array[...] = 7
    with h5py.File("a.h5"), pytest.raises(InputError, match="open elsewhere") as caught:
        sink.commit()
    assert np.load(str(caught.value).split("kept in ")[1]).tolist() == [7, 7]
    np.testing.assert_array_equal(locate("a.h5").open(), SMALL)

import json
import os
import pickle
import shutil

import h5py
import numcodecs
import numpy as np
import pytest
import zarr
from matlab_files import SAVERS

import hybridsched as hs
from hybridsched.errors import AccessError
from hybridsched.formats.incoming import Limits, input_token, read_upload
from hybridsched.storage import confinement, zarr_reading

VALUES = np.arange(6.0)


def fill(folder, values):
    folder.mkdir()
    np.save(folder / "a.npy", values)
    np.savez(folder / "a.npz", x=values)
    np.savez_compressed(folder / "packed.npz", x=values)
    values.tofile(folder / "raw")
    with h5py.File(folder / "a.h5", "w") as file:
        file["x"] = values
        file.create_dataset("group/chunked", data=values, chunks=(2,))
    zarr.create_array(folder / "a.zarr", data=values, chunks=(3,))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    fill(folder / "root", VALUES)
    fill(folder / "root2", -VALUES)
    return folder


@pytest.fixture
def root(template, tmp_path):
    return shutil.copytree(template, tmp_path.resolve() / "disk") / "root"


@pytest.fixture
def outside(root):
    """Its name starts with the root's."""
    return root.with_name("root2")


def found(reference, *roots):
    data = json.dumps({"equation": "a", "tensors": [str(reference)]}).encode()
    return pickle.loads(pickle.dumps(read_upload(data, "json", Limits(2**20, 9, roots))))[0]


def assert_reads(reference, *roots):
    np.testing.assert_array_equal(found(reference, *roots).compute(), VALUES)


def assert_refused_alike(references, root, outside):
    """Whether or not the files outside exist."""

    def message(reference):
        with pytest.raises(AccessError) as caught:
            found(reference, root)
        return str(caught.value)

    messages = list(map(message, references))
    shutil.rmtree(outside)
    assert list(map(message, references)) == messages


def swap(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to(target)


REFERENCES = ["a.npy", "a.npz:x", "packed.npz:x", "a.h5:/x", "a.h5:/group/chunked", "a.zarr"]


def test_files_under_the_roots_are_read(root, outside):
    (root / "link").symlink_to(".")
    (root.parent / "alias").symlink_to(root)
    for reference in REFERENCES:
        assert_reads(reference, root / "nothing", root, outside)
        assert_reads(f"{root.parent}/alias/link/../root/{reference}", root)
    with pytest.raises(hs.InputError, match=r"b\.npy: cannot be read: No such file"):
        found("b.npy", root)
    with pytest.raises(AccessError, match="reads no paths"):
        found(root / "a.npy")
    os.mkfifo(root / "pipe.npy")
    with pytest.raises(hs.InputError, match="not a regular file"):
        found("pipe.npy", root)


def test_paths_and_links_that_leave_are_refused(root, outside):
    (root / "door").symlink_to(outside)
    (root / "loop").symlink_to("loop")
    (root / "b.npy").symlink_to(outside / "a.npy")
    shutil.copytree(outside / "a.zarr", outside / "plain")
    starts = [outside, "../root2", "door", "nothing/../door", "loop/../door"]
    references = [f"{start}/{name}" for start in starts for name in (*REFERENCES, "plain")]
    assert_refused_alike([*references, "b.npy"], root, outside)


def test_a_relative_path_is_not_looked_up_beside_the_upload(root, outside):
    (outside / "body").write_text('{"equation": "a", "tensors": ["a.npy"]}')
    (root / "a.npy").unlink()
    with pytest.raises(hs.InputError, match="No such file"):
        read_upload(outside / "body", "json", Limits(2**20, 9, (root,)))


@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_link_that_comes_after_submission_fails_the_job(root, outside, whole_folder):
    arrays = [found(reference, root) for reference in REFERENCES]
    hs.compute(*arrays)
    for path in [root] if whole_folder else list(root.iterdir()):
        swap(path, outside / path.relative_to(root))
    for array in arrays:
        with pytest.raises(hs.InputError, match="leads outside"):
            array.compute()


@pytest.mark.parametrize("name", ["", "a.npy"])
def test_a_link_that_comes_between_the_check_and_the_open_fails(root, outside, monkeypatch, name):
    def racing(path, roots):
        swap(root / name, outside / name)
        return path

    monkeypatch.setattr(confinement, "confined", racing)
    with pytest.raises(OSError):
        confinement.open_file(root / "a.npy", (root,))


def write_referring(path, folder, raw):
    """Each dataset's values are in `folder`."""
    with h5py.File(path, "w") as file:
        file["link"] = h5py.ExternalLink(f"{folder}/a.h5", "/x")
        file["group"] = h5py.ExternalLink(f"{folder}/a.h5", "/group")
        file["inner/soft"] = h5py.SoftLink("/group/./chunked")
        file["inner/softer"] = h5py.SoftLink("soft")
        file.create_dataset("raw", (6,), float, external=[(str(raw), 0, 48)])
        sources = {"virtual": (f"{folder}/a.h5", "x"), "nested": (".", "virtual")}
        for key, source in (
            sources | {"over_link": (".", "link"), "over_raw": (".", "raw")}
        ).items():
            layout = h5py.VirtualLayout((6,), float)
            layout[:] = h5py.VirtualSource(*source, (6,))
            file.create_virtual_dataset(key, layout)
    keys = ["link", "group/chunked", "inner/softer", "raw", *sources, "over_link", "over_raw"]
    return [f"{path.name}:/{key}" for key in keys]


@pytest.mark.parametrize("absolute", [False, True])
def test_hdf5_references_are_followed_under_the_roots_only(root, outside, absolute):
    inner = write_referring(root / "in.h5", root if absolute else ".", root / "raw")
    for reference in inner:
        assert_reads(reference, root)
    arrays = [found(reference, root) for reference in inner]
    for name in ("a.h5", "raw"):
        os.utime(root / name, (0, 0))
    for array, reference in zip(arrays, inner):
        assert input_token([array]) != input_token([found(reference, root)])
    for name in ("a.h5", "raw"):
        swap(root / name, outside / name)
    for array in arrays:
        with pytest.raises(hs.InputError, match="leads outside"):
            array.compute()
    outer = write_referring(root / "out.h5", outside if absolute else "../root2", outside / "raw")
    assert_refused_alike(inner + outer, root, outside)


def test_hdf5_forms_without_a_certain_target_are_refused(root, outside, monkeypatch):
    monkeypatch.chdir(outside)  # where HDF5 itself would look
    write_referring(root / "in.h5", ".", "raw")
    write_referring(root / "pattern.h5", "100%%", "raw")
    for reference in ("in.h5:/raw", "pattern.h5:/virtual"):
        with pytest.raises(AccessError, match="cannot tell"):
            found(reference, root)
    (root / "a.h5").unlink()
    for reference in ("in.h5:/link", "in.h5:/virtual"):
        with pytest.raises(hs.InputError, match="No such file"):
            found(reference, root)
    monkeypatch.setenv("HDF5_VDS_PREFIX", str(outside))
    with pytest.raises(AccessError, match="HDF5_VDS_PREFIX"):
        found("in.h5:/virtual", root)


def test_matlab_files_are_read_under_the_roots_only(root, outside):
    for folder, values in (root, VALUES), (outside, -VALUES):
        for version, save in SAVERS.items():
            save(folder / f"{version}.mat", x=values)
    (root / "link.mat").symlink_to(outside / "v7.mat")
    with h5py.File(root / "v7.3.mat", "a") as file:
        file["near"] = h5py.ExternalLink("plain v7.3.mat", "x")
        file["far"] = h5py.ExternalLink(outside / "plain v7.3.mat", "x")
    late = found("v7.mat:x", root)
    (root / "v7.mat").rename(root / "kept.mat")
    (root / "v7.mat").symlink_to(outside / "v7.mat")
    with pytest.raises(hs.InputError, match="leads outside"):
        late.compute()
    (root / "kept.mat").replace(root / "v7.mat")
    for reference in *(f"{version}.mat:x" for version in SAVERS), "v7.3.mat:near":
        assert_reads(reference, root)
    leaving = [f"{outside}/{version}.mat:x" for version in SAVERS]
    assert_refused_alike([*leaving, "link.mat", "v7.3.mat:far"], root, outside)


def test_the_search_for_an_only_dataset_follows_no_link(root, outside):
    with h5py.File(root / "one.h5", "w") as file:
        file["x"], file["away"] = VALUES, h5py.ExternalLink(outside / "a.h5", "/")
        file["loop"] = h5py.SoftLink("/loop")
    assert_reads("one.h5", root)
    with pytest.raises(hs.InputError, match="links follow one another"):
        found("one.h5:/loop", root)


@pytest.mark.parametrize("inner", ["c/1", "c", "zarr.json"])
def test_links_inside_zarr_folders(root, outside, inner):
    shutil.copytree(root / "a.zarr", root / "b.zarr")
    swap(root / "a.zarr" / inner, root / "b.zarr" / inner)
    assert_reads("a.zarr", root)
    array = found("a.zarr", root)
    swap(root / "b.zarr" / inner, outside / "a.zarr" / inner)
    with pytest.raises(hs.InputError, match="leads outside"):
        array.compute()
    assert_refused_alike(["a.zarr", "b.zarr"], root, outside)


@pytest.mark.parametrize("form", [{"zarr_format": 2}, {"shards": (4,)}])
def test_zarr_groups_shards_and_missing_chunks_are_read(root, form, monkeypatch):
    monkeypatch.setattr(zarr_reading, "SLAB_BYTES", 0)
    zarr.create_array(root / "g.zarr", name="in/x", data=VALUES, chunks=(1,), **form)
    assert_reads("g.zarr:/in/x", root)


class Foreign(numcodecs.Pickle):
    """Zarr itself knows to refuse pickle for numbers, but not under another name."""

    codec_id = "foreign"


@pytest.mark.parametrize("name", ["pickle", "foreign"])
@pytest.mark.parametrize("key", ["filters", "compressor"])
def test_a_codec_that_unpickles_is_refused_for_everyone(root, key, name, monkeypatch):
    monkeypatch.setitem(numcodecs.registry.codec_registry, "foreign", Foreign)
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("it was unpickled"))
    zarr.create_array(folder := root / "p.zarr", data=VALUES, zarr_format=2)
    earlier, metadata = hs.lazy(folder), json.loads((folder / ".zarray").read_text())
    metadata[key] = [{"id": name}] if key == "filters" else {"id": name}
    (folder / ".zarray").write_text(json.dumps(metadata))
    for read in (earlier.compute, lambda: hs.lazy(folder), lambda: found(folder, root)):
        with pytest.raises(hs.InputError, match=f"codec.* '{name}'"):
            read()

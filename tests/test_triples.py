"""The (T) energy in this process, against its formula written out and against PySCF."""

import shutil
import subprocess
import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import DATA
from triples_reference import assert_right, random_case

import hybridsched as hs
from hybridsched.apps import triples
from hybridsched.apps.triples import files, layout, tasks
from hybridsched.apps.triples.blocks import Sizes
from hybridsched.apps.triples.cubes import choose_cubes, orbit_table
from hybridsched.runtime.own_tasks import planning

WATER = DATA / "water_ccpvdz.npz"


def least_bytes(case, device):
    with pytest.raises(hs.MemoryLimitError, match="triples needs at least") as caught:
        triples.energy(**case, device=device, memory_limit=64)
    return int(str(caught.value).split("at least ")[1].split()[0].replace(",", ""))


def test_water(device):
    reports, shares = [], []
    found = triples.from_file(WATER, device=device, report=reports.append, progress=shares.append)
    assert found == pytest.approx(np.load(WATER)["e_t"], abs=1e-11)
    assert {task.device[:3] for task in reports[0].tasks} == {device} and shares[-1] == 1
    assert reports[0].multiply_adds == 5**3 * 19**3 * 24


@pytest.mark.parametrize(
    "o, v, with_fock",
    [(1, 1, 0), (1, 5, 1), (3, 1, 1), (2, 2, 0), (7, 13, 1), (24, 3, 0), (37, 2, 1)],
)
def test_any_tensors_give_the_formula(device, o, v, with_fock):
    case = random_case(o, v, with_fock=with_fock)
    assert_right(triples.energy(**case, device=device), case)


@settings(max_examples=25)
@given(
    o=st.sampled_from([2, 5]),
    v=st.integers(2, 11),
    count=st.sampled_from([1, 4, 10]),
    tile=st.integers(1, 5),
    room=st.sampled_from([1, 1.3, 2, 4, 1000]),
    with_fock=st.booleans(),
)
def test_every_cut_and_budget_gives_the_formula(device, o, v, count, tile, room, with_fock):
    case = random_case(o, v, with_fock=with_fock)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "_count", lambda *_: count)
        patch.setitem(layout.TILE_ELEMENTS, device, (o * tile) ** 3)
        patch.setattr(tasks, "choose_layout", layout.choose_layout.__wrapped__)
        limit, reports = int(room * least_bytes(case, device)), []
        found = triples.energy(**case, device=device, memory_limit=limit, report=reports.append)
    assert_right(found, case)
    assert reports[0].peak_bytes <= limit
    assert reports[0].multiply_adds == o**3 * v**3 * (o + v)  # no product is made twice


@given(
    kind=st.sampled_from(["cpu", "gpu"]),
    o=st.integers(1, 60),
    edge=st.integers(1, 200),
    threads=st.integers(1, 64),
    bits=st.floats(10, 36),
)
def test_a_kernel_finds_the_layout_that_was_planned(kind, o, edge, threads, bits):
    given = kind, Sizes(o, 200, 1), edge, threads if kind == "cpu" else 1, True
    planned = layout.choose_layout(*given, int(2**bits))
    assert layout.choose_layout(*given, planned.nbytes) == planned
    assert planned.nbytes <= 2**bits or (planned.panel, planned.tile, planned.lanes) == (1, 1, 1)


@pytest.mark.parametrize("kind", ["map", "path", "dataset", "compressed"])
def test_integrals_beyond_the_budget_are_streamed(device, kind, tmp_path):
    case, limit = random_case(2, 52), 2**20
    ovvv = case["ovvv"]
    expected = triples.energy(**case, device=device)
    assert ovvv.nbytes > 2 * limit
    np.save(tmp_path / "ovvv.npy", ovvv)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("ovvv", data=ovvv, chunks=(2, 13, 13, 52))
    if kind == "compressed":
        np.savez_compressed(tmp_path / "all.npz", **case)
    with h5py.File(tmp_path / "a.h5") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_UNPACKING_BYTES", 2**16)
        case["ovvv"] = {
            "map": np.load(tmp_path / "ovvv.npy", mmap_mode="r"),
            "path": tmp_path / "ovvv.npy",
        }.get(kind, file["ovvv"])
        tracemalloc.start()
        try:
            if kind == "compressed":
                found = triples.from_file(tmp_path / "all.npz", device=device, memory_limit=limit)
            else:
                found = triples.energy(**case, device=device, memory_limit=limit)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert found == pytest.approx(expected, rel=1e-12)
    assert device == "gpu" or peak_bytes < ovvv.nbytes  # CuPy may have compiled meanwhile


@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        lambda x: x.astype(np.float32),
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.longdouble),
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: np.ceil(40 * x).astype(np.int8),
    ],
)
@pytest.mark.parametrize("save", [None, np.savez, np.savez_compressed])
def test_arrays_and_files_as_people_have_them(device, change, save, tmp_path, monkeypatch):
    case = {name: change(x) for name, x in random_case(2, 5, with_fock=True).items()}
    if save is None:
        assert_right(triples.energy(**case, device=device), case)
        return
    monkeypatch.setattr(files, "_LOADED_BYTES", 200)
    save(tmp_path / "a b.npz", **case, notes=np.array([{}], object), format_version=1)
    assert_right(triples.from_file(tmp_path / "a b.npz", device=device), case)


def test_lists_residents_and_no_orbitals(device):
    case = random_case(2, 3)
    assert_right(triples.energy(**{x: y.tolist() for x, y in case.items()}, device=device), case)
    residents = {name: hs.put(x, device=device) for name, x in case.items()}
    assert_right(triples.energy(**residents, device=device), case)
    assert triples.energy(**random_case(0, 3)) == triples.energy(**random_case(3, 0)) == 0


@pytest.mark.gpu
def test_cupy_arrays_and_equal_bits():
    import cupy

    case = random_case(5, 11)
    found = triples.energy(**{name: cupy.asarray(x) for name, x in case.items()}, device="gpu")
    assert_right(found, case)
    assert found == triples.energy(**case, device="gpu")


@pytest.mark.gpu
def test_many_tasks_and_tiles_in_flight_agree_with_the_cores(monkeypatch):
    case = random_case(24, 13)
    expected = triples.energy(**case, device="cpu")
    monkeypatch.setattr(planning, "_count", lambda *_: 4)
    monkeypatch.setitem(layout.TILE_ELEMENTS, "gpu", (24 * 3) ** 3)
    monkeypatch.setattr(tasks, "choose_layout", layout.choose_layout.__wrapped__)
    for limit in (None, "24MiB"):
        found = triples.energy(**case, device="gpu", memory_limit=limit)
        assert found == pytest.approx(expected, rel=1e-12)


CASE = random_case(2, 3)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"t1": (CASE["t1"], CASE["t1"][:1])}, "open-shell.*t1 is a tuple of 2 spin blocks"),
        ({"t2": [CASE["t2"]] * 3}, "open-shell.*t2 is a list of 3"),
        ({"mo_energy": np.zeros((2, 5))}, "open-shell.*first axis for spin"),
        ({"t1": np.zeros(6)}, r"t1 must be \(occupied, virtual\)"),
        ({"t2": np.zeros((2, 3, 2, 3))}, r"t2 has shape \(2, 3, 2, 3\).*call for \(2, 2, 3, 3\)"),
        ({"ovvv": np.zeros((2, 3, 6))}, "axes are packed"),
        ({"mo_energy": np.arange(6)}, "leave out the frozen"),
        ({"ovoo": None}, "ovoo is None"),
        ({"ovoo": [[1], [2, 3]]}, "ovoo is not an array"),
        ({"ovvv": "absent.npy"}, "ovvv: .*absent.npy"),
        ({"ovov": CASE["ovov"] * 1j}, "ovov is complex"),
        ({"t1": CASE["t1"].astype(str)}, "must hold real numbers"),
        ({"t1": CASE["t1"] * np.nan}, "t1 has values that are not finite"),
        ({"ovvv": CASE["ovvv"] * np.inf}, "nan: t2, ovvv"),
        ({"mo_energy": np.zeros(5)}, "a denominator may be zero"),
        ({"device": "tpu"}, "device must be"),
        ({"memory_limit": "much"}, "memory_limit"),
        ({"cluster": "127.0.0.1"}, "cluster must come from"),
        ({"progress": "yes"}, "progress must be a function"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(hs.InputError, match=message):
        triples.energy(**CASE | changes)


@pytest.mark.parametrize(
    "entries, message",
    [
        ({"t1": CASE["t1"], "t2": CASE["t2"]}, "lacks ovvv, ovoo, ovov, mo_energy"),
        ({"t1a": 0, "t1b": 0, "t2ab": 0}, "open-shell.*t1a, t1b, t2ab"),
        (CASE | {"t1": np.stack([CASE["t1"]] * 2)}, "open-shell"),
        (CASE | {"t1": np.array([{}], object)}, "t1: holds Python objects"),
        (CASE | {"format_version": 2}, "upgrade hybridsched"),
        (None, "not an .npz archive"),
    ],
)
def test_bad_files_are_named(entries, message, tmp_path):
    path = tmp_path / "bad.npz"
    np.savez(path, **entries) if entries else path.write_bytes(WATER.read_bytes()[:999])
    with pytest.raises(hs.InputError, match=f"bad.npz: .*{message}"):
        triples.from_file(path)


@pytest.mark.parametrize("o", [1, 7, 31, 41])
def test_the_gpus_table_lists_each_orbit_once(o):
    cubes = choose_cubes(o, 1, 2**16)
    table, found = orbit_table(cubes), []
    heads, orbits = np.split(table, [4 * cubes.triples + 4])
    for (*corner, start), stop in zip(heads.reshape(-1, 4), heads[7::4]):
        codes = orbits[start:stop]
        found += (np.c_[codes >> 20, codes >> 10 & 1023, codes & 1023] + corner).tolist()
    ordered = ([i, j, k] for i in range(o) for j in range(i + 1) for k in range(j + 1))
    assert sorted(found) == [each for each in ordered if each[0] > each[2]]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_kernel_compiles_for_an_old_card(tmp_path):
    (tmp_path / "k.cu").write_text(choose_cubes(23, 2, 2**16).source())
    subprocess.run(["nvcc", "-arch=sm_75", "-cubin", "k.cu"], cwd=tmp_path, check=True)

"""A state as a fixed number of arrays, and the .npz archive that holds them."""

import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.sites import Array, Site, charged_leg
from hybridsched.apps.mps.state import State
from hybridsched.errors import InputError
from hybridsched.formats.arrays import open_npz, read_member
from hybridsched.formats.entries import read_version
from hybridsched.formats.files import as_path, reading
from hybridsched.formats.writing import write_npz

FORMAT = "hybridsched matrix product state"
FORMAT_VERSION = 1

FilePath = str | os.PathLike[str]

_KINDS = {"iu": "integers", "f": "real numbers", "fc": "real or complex numbers", "U": "text"}


def load(path: FilePath) -> State:
    """Read what `State.save` wrote, or raise an InputError with the file and the cause."""
    file = as_path(path)
    with reading(str(file)), open_npz(file) as archive:
        return state_from_entries(_Members(archive))


def write_entries(path: FilePath, entries: Mapping[str, Any]) -> None:
    """An earlier file stays until the new one is whole."""
    write_npz(as_path(path), entries.items())


def read_entries(path: FilePath) -> dict[str, Array]:
    file = as_path(path)
    with reading(str(file)), open_npz(file) as archive:
        return dict(_Members(archive))


def state_entries(state: State, prefix: str = "") -> dict[str, Array]:
    tensors, kinds = state.tensors, {site: n for n, site in enumerate(dict.fromkeys(state.sites))}
    bonds = [tensors[0].legs[0], *(tensor.legs[2] for tensor in tensors)]
    blocks = {(i, *key): x for i, each in enumerate(tensors) for key, x in each.blocks().items()}
    entries = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "site_kinds": json.dumps([_description(site) for site in kinds]),
        "operators": np.concatenate([x for k in kinds for x in k.operators.values()], axis=None),
        "sites": [kinds[site] for site in state.sites],
        "sector_counts": [len(leg.sizes) for leg in bonds],
        "sizes": np.concatenate([leg.sizes for leg in bonds]),
        "charges": np.concatenate([leg.charges for leg in bonds]),
        "blocks": np.array(list(blocks), np.int64).reshape(-1, 4),
        "values": np.concatenate([np.empty(0, state.dtype), *blocks.values()], axis=None),
        "schmidt": np.concatenate([x[leg.positions] for x, leg in zip(state.schmidt, bonds)]),
        "time": state.time,
        "discarded": state.discarded,
    }
    return {prefix + key: np.asarray(value) for key, value in entries.items()}


def state_from_entries(entries: Mapping[str, Array], prefix: str = "") -> State:
    """Nothing is allocated for a size until the entry that it describes is seen to have it."""
    if prefix + "format" not in entries or str(entries[prefix + "format"]) != FORMAT:
        raise InputError(f"has no entry '{prefix}format' that says {FORMAT!r}")
    source = _Source(entries, prefix)
    read_version(source.array("format_version", "iu", ()).item(), FORMAT_VERSION, "states")
    sites = _read_sites(source)
    bonds = _read_bonds(source, sites)
    extents = [leg.extent for leg in bonds]
    schmidt = np.split(source.array("schmidt", "f", (sum(extents),)), np.cumsum(extents)[:-1])
    time, discarded = (source.array(key, "f", ()).item() for key in ("time", "discarded"))
    return State(
        sites, _read_tensors(source, sites, bonds), schmidt, time=time, discarded=discarded
    )


class _Members(Mapping[str, Array]):
    """Reads an entry only when it is asked for, so that unknown ones may hold anything."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._names = {x.removesuffix(".npy"): x for x in archive.namelist() if x.endswith(".npy")}

    def __getitem__(self, key: str) -> Array:
        name = self._names[key]
        with reading(key):
            return read_member(self._archive, name)

    def __contains__(self, key: object) -> bool:
        return key in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Source:
    def __init__(self, entries: Mapping[str, Array], prefix: str) -> None:
        self._entries, self.prefix = entries, prefix

    def array(self, key: str, kinds: str, shape: tuple[int | None, ...]) -> Array:
        """None in `shape` is any extent."""
        if (name := self.prefix + key) not in self._entries:
            raise InputError(f"{name} is missing")
        array = np.asarray(self._entries[name])
        if array.dtype.kind not in kinds:
            raise InputError(f"{name} has dtype {array.dtype} but must hold {_KINDS[kinds]}")
        if array.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, array.shape)):
            due = str(shape).replace("None", "n")
            raise InputError(f"{name} has shape {array.shape} but the other entries call for {due}")
        if "f" in kinds and not np.isfinite(array).all():
            raise InputError(f"{name} holds NaN or infinity")
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def indices(self, key: str, shape: tuple[int | None, ...], end: float = math.inf) -> Any:
        """As Python's integers, whose sums cannot wrap."""
        array = self.array(key, "iu", shape)
        for value in array[(array < 0) | (array >= end)][:1]:
            raise InputError(f"{self.prefix}{key} holds {value}, which is out of range")
        return array.tolist()


def _description(site: Site) -> dict[str, Any]:
    return {
        "states": site.states,
        "odd": site.odd,
        "charges": site.charges.tolist(),
        "modulus": site.modulus,
        "operators": list(site.operators),
    }


def _read_sites(source: _Source) -> list[Site]:
    text, place = source.array("site_kinds", "U", ()).item(), f"{source.prefix}site_kinds"
    with reading(place):
        described = json.loads(text)
        if not all("Id" in each["operators"] for each in described):
            raise InputError("a site lacks the operator 'Id'")
        shapes = [(len(x["operators"]), len(x["states"]), len(x["states"])) for x in described]
    sizes = [math.prod(shape) for shape in shapes]
    parts = np.split(source.array("operators", "fc", (sum(sizes),)), np.cumsum(sizes)[:-1])
    kinds = []
    with reading(place):
        for each, part, shape in zip(described, parts, shapes):
            operators = dict(zip(each["operators"], part.reshape(shape)))
            kinds.append(
                Site(each["states"], operators, each["charges"], each["modulus"], each["odd"])
            )
    if not (numbers := source.indices("sites", (None,), len(kinds))):
        raise InputError(f"{source.prefix}sites is empty")
    return [kinds[number] for number in numbers]


def _read_bonds(source: _Source, sites: Sequence[Site]) -> list[hs.Leg]:
    counts, modulus = source.indices("sector_counts", (len(sites) + 1,)), sites[0].modulus
    sizes = source.array("sizes", "iu", (sum(counts),))
    charges = source.array("charges", "iu", (sum(counts), len(modulus)))
    parts = (np.split(array, np.cumsum(counts)[:-1]) for array in (charges, sizes))
    with reading(f"{source.prefix}sizes"):
        return [charged_leg(rows, extents, modulus) for rows, extents in zip(*parts)]


def _read_tensors(
    source: _Source, sites: Sequence[Site], bonds: Sequence[hs.Leg]
) -> list[hs.BlockTensor]:
    legs = [[bonds[i], site.leg, bonds[i + 1].dual()] for i, site in enumerate(sites)]
    sizes = [[leg.sizes.tolist() for leg in each] for each in legs]
    rows, place = source.indices("blocks", (None, 4)), f"{source.prefix}blocks"
    try:
        shapes = [[axis[n] for axis, n in zip(sizes[i], key)] for i, *key in rows]
    except IndexError:
        raise InputError(f"{place} names a site or a sector that does not exist") from None
    volumes = [math.prod(shape) for shape in shapes]
    parts = np.split(source.array("values", "fc", (sum(volumes),)), np.cumsum(volumes, dtype=int))
    blocks: list[dict[tuple[int, ...], Array]] = [{} for _ in sites]
    for (i, *key), part, shape in zip(rows, parts, shapes):
        if tuple(key) in blocks[i]:
            raise InputError(f"{place}: block {tuple(key)} of site {i} occurs twice")
        blocks[i][tuple(key)] = part.reshape(shape)
    if {} in blocks:
        raise InputError(f"{place}: site {blocks.index({})} has none")
    with reading(place):
        return [hs.BlockTensor.from_blocks(*each) for each in zip(blocks, legs)]

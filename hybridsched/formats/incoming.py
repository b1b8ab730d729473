"""Turns the body of a request into work, within the limits that the service states."""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hybridsched.errors import InputError, LimitError
from hybridsched.formats.allowance import Allowance
from hybridsched.formats.archives import check_sizes, open_limited, unpacked_bytes
from hybridsched.formats.documents import Kind, graph_in, is_graph, parse_document
from hybridsched.formats.entries import Entries
from hybridsched.formats.graph_nodes import Graph, read_graph
from hybridsched.formats.members import Members
from hybridsched.formats.network_entries import NetworkEntries
from hybridsched.formats.network_file import (
    BLOCK_KEYS,
    NetworkFile,
    network_in_archive,
    network_in_document,
    require_tensors,
)
from hybridsched.formats.ranged import RootedFiles
from hybridsched.formats.text import decode_text, read_text
from hybridsched.model.units import KIB, MIB
from hybridsched.planning.formulas.formula import Mix
from hybridsched.runtime.arrays import Blocked, on_host
from hybridsched.runtime.lazy.array import Lazy, Leaf, in_order
from hybridsched.storage import Stored
from hybridsched.storage.confinement import open_file
from hybridsched.storage.files import reading
from hybridsched.storage.places import Place

_NAME = "the upload"
# A compact block tensor has 8 entries; a dense one with charges has 4 and one for each axis.
_MEMBERS_PER_TENSOR, _SPARE_MEMBERS = 16, 80

_LIGHT_BYTES, _LIGHT_DEFLATED_BYTES = MIB, 256 * KIB
_LIGHT_JSON_BYTES = 128 * KIB
_LIGHT_TEXT_BYTES = 4 * KIB  # all but the values; it takes up to 1 µs a byte
_LIGHT_MEMBERS, _LIGHT_TENSORS = 16, 128
_BASE64 = re.compile(rb'"base64": ?"[^"]*')


@dataclass(frozen=True)
class Limits:
    unpacked_bytes: int
    tensors: int
    """Also bounds the nodes of a graph."""
    roots: tuple[Path, ...]
    """Real paths. If there are none, no path on the server may be read."""


def read_upload(
    source: Path | bytes,
    kind: Kind,
    limits: Limits,
    scratch: Path | None = None,
    verify: bool = True,
) -> list[Any]:
    """The arguments for `submit`. They may refer to `source` and to files in `scratch`.

    Without `scratch`, large tensors that cannot be read by range are loaded.
    """
    allowance = Allowance(limits.unpacked_bytes, limits.tensors)
    with reading(_NAME), RootedFiles(limits.roots, allowance) as files:
        if kind != "npz":
            return _of_text(
                read_text(source) if isinstance(source, Path) else decode_text(source), kind, files
            )
        path = source.absolute() if isinstance(source, Path) else None
        stream = open_file(source, None) if isinstance(source, Path) else io.BytesIO(source)
        most = _MEMBERS_PER_TENSOR * limits.tensors + _SPARE_MEMBERS
        with stream, open_limited(stream, most) as archive:
            return _of_archive(archive, files, path, scratch and scratch.absolute(), verify)


def read_light(data: bytes, kind: Kind, limits: Limits) -> list[Any] | None:
    """As `read_upload`, or None where that might take long, open a file or meet block tensors."""
    try:
        with (
            reading(_NAME),
            _NoFiles((), _FewTensors(limits.unpacked_bytes, limits.tensors)) as files,
        ):
            if kind == "json" and _is_light_json(data):
                return _of_text(decode_text(data), kind, files)
            if kind == "npz" and (archive := _light_archive(data)):
                return _of_archive(archive, files)
    except _NotLight:
        pass
    return None


def kind_of(first_bytes: bytes) -> Kind:
    if first_bytes.startswith((b"PK\3\4", b"PK\5\6")):
        return "npz"
    text = first_bytes[: 4 * KIB].decode(json.detect_encoding(first_bytes), "ignore")
    # YAML's flow style starts with a brace too, but seldom quotes its keys.
    return "json" if re.match(r'[\s\ufeff]*(\[|\{\s*("|\}|$))', text) else "yaml"


def named_files(arguments: Sequence[Any]) -> list[Stored]:
    """Those on the server that are read by range."""
    nodes = in_order([each for each in arguments if isinstance(each, Lazy)])
    leaves = [node._what.value for node in nodes if isinstance(node._what, Leaf)]
    return [each for each in leaves if isinstance(each, Stored) and each.place.roots is not None]


def input_token(arguments: Sequence[Any]) -> str:
    """Changes when a file on the server does. It need not tell two uploads apart."""
    digest, files = hashlib.sha256(), named_files(arguments)
    digest.update(repr(sorted({(str(each), each.token) for each in files})).encode())
    # Only beside a block tensor are files loaded.
    for each in arguments if any(isinstance(x, Blocked) for x in arguments) else ():
        if isinstance(each, Blocked):
            digest.update(each._structure.key)
            each = on_host(each._data)
        if isinstance(each, np.ndarray):
            digest.update(repr((each.dtype, each.shape)).encode())
            digest.update(each.ravel().view(np.uint8).data)
    return digest.hexdigest()[:32]


class _NotLight(InputError):
    pass


class _FewTensors(Allowance):
    def count(self, number: int, what: str = "tensors") -> None:
        super().count(number, what)
        if number > _LIGHT_TENSORS:
            raise _NotLight


class _NoFiles(RootedFiles):
    def _find(self, reference: str) -> Place | None:
        raise _NotLight


class _Arguments(list[Any]):
    """Pickles its lazy arrays as one graph. Alone, each would carry all the nodes that it needs."""

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = tuple([each for each in self if isinstance(each, Lazy)])
        others = [None if isinstance(each, Lazy) else each for each in self]
        return _unbundled, (Lazy(Mix(()), (), np.dtype(bool), arrays), others)


def _unbundled(bundle: Lazy, others: list[Any]) -> list[Any]:
    arrays = iter(bundle._inputs)
    return _Arguments(next(arrays) if each is None else each for each in others)


def _of_text(text: str, kind: Kind, files: RootedFiles) -> list[Any]:
    if is_graph(document := parse_document(text, kind)):
        return _of_graph(read_graph(document, files))
    network = network_in_document(document, files)
    require_tensors(network.tensors)
    return network.arguments()


def _of_archive(
    archive: zipfile.ZipFile,
    files: RootedFiles,
    path: Path | None = None,
    scratch: Path | None = None,
    verify: bool = True,
) -> list[Any]:
    files.allowance.count(len(NetworkEntries(archive, "t[0-9]+(_values)?").names))
    files.allowance.spend(unpacked_bytes(archive), "its entries")
    check_sizes(archive)
    members = Members(archive, path, scratch, verify, _NAME)
    if (document := graph_in(archive)) is not None:
        return _of_graph(read_graph(document, files, members.read))
    return network_in_archive(archive, files.allowance, members.read).arguments()


def _of_graph(graph: Graph) -> list[Any]:
    roots, subscripts = graph
    if subscripts is None:
        return _Arguments(roots)
    return _Arguments(NetworkFile(subscripts, tuple(x.shape for x in roots), roots).arguments())


def _is_light_json(data: bytes) -> bool:
    if len(data) <= _LIGHT_TEXT_BYTES:
        return True
    if len(data) > _LIGHT_JSON_BYTES or b"\0" in data:  # the pattern is for single bytes
        return False
    return len(_BASE64.sub(b"", data)) <= _LIGHT_TEXT_BYTES


def _light_archive(data: bytes) -> zipfile.ZipFile | None:
    if len(data) > _LIGHT_BYTES:
        return None
    try:
        archive = open_limited(io.BytesIO(data), _LIGHT_MEMBERS)
    except LimitError:
        return None
    infos, dense = archive.infolist(), NetworkEntries(archive, "t[0-9]+").names.values()
    deflated = sum(x.file_size for x in infos if x.compress_type != zipfile.ZIP_STORED)
    is_light = (
        unpacked_bytes(archive) <= _LIGHT_BYTES
        and deflated <= _LIGHT_DEFLATED_BYTES
        and sum(x.file_size for x in infos if x.filename not in dense) <= _LIGHT_TEXT_BYTES
        and not Entries(archive, BLOCK_KEYS).names
    )
    return archive if is_light else None

"""Turns work into the body of a request to the service."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybridsched.errors import InputError
from hybridsched.formats.arrays import open_npz
from hybridsched.formats.documents import Document, Kind, is_graph, kind_of_file, read_document
from hybridsched.formats.encoded import encoded
from hybridsched.formats.entries import known_entries
from hybridsched.formats.graph_nodes import GRAPH_KEYS, read_graph, spelled_node
from hybridsched.formats.graph_writer import GraphWriter
from hybridsched.formats.labels import read_subscripts
from hybridsched.formats.network_file import TEXT_KEYS, network_in_document, require_tensors
from hybridsched.formats.network_writer import checked_labels, network_entries
from hybridsched.formats.ranged import RangedFiles, stored_in
from hybridsched.formats.references import is_reference
from hybridsched.formats.streaming import Chunk, NpzStream, values_of
from hybridsched.model.subscripts import Subscripts, split_arguments
from hybridsched.model.units import KIB, MIB
from hybridsched.runtime.arrays import Blocked, as_operand, as_operands
from hybridsched.runtime.lazy.array import Lazy, is_dask_array, lazy
from hybridsched.runtime.lazy.products import _operand
from hybridsched.runtime.recent import Recent
from hybridsched.storage.files import as_path, file_token, reading
from hybridsched.storage.places import find_place

JSON_BYTES = 64 * KIB
"""Of the tensors of an upload that goes as JSON."""
WHOLE_BYTES = MIB

_JSON_TENSORS = 1000
_KEPT_BYTES_PER_CHARACTER = 64
_labels = Recent(1024, 4 * MIB)
_to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True, eq=False)
class Upload:
    kind: Kind
    nbytes: int
    data: bytes | None = field(repr=False)
    """The whole body, if it is small."""
    _stream: Callable[[], Iterator[Chunk]] | None = field(default=None, repr=False)

    def chunks(self) -> Iterator[Chunk]:
        """The same bytes each time, as long as the arrays and files are left as they are."""
        return self._stream() if self._stream else iter([self.data or b""])


def upload_of(arguments: Sequence[Any], by_path: bool = False) -> Upload:
    """Of `contract`'s positional arguments, or of lazy arrays.

    With `by_path`, the files behind lazy arrays are named and not sent.
    """
    if arguments and all(type(each) is Lazy for each in arguments):
        return _of_graph(GraphWriter(arguments, by_path))
    subscripts, values = split_arguments(arguments)
    if Lazy in map(type, values):
        return _of_lazy(subscripts, [_operand(x, i) for i, x in enumerate(values)], by_path)
    operands = [
        lazy(x)._what.value if is_dask_array(x) else as_operand(x, f"operand {i}")  # type: ignore[union-attr]
        for i, x in enumerate(values)
    ]
    if any(isinstance(each, Blocked) for each in operands):
        _check_blocks(subscripts, operands)
    return _of_network(subscripts, operands)


def upload_of_file(path: str | os.PathLike[str], by_path: bool = False) -> Upload:
    """Of a network or graph file. With `by_path`, the files that it names are not sent."""
    file = as_path(path).absolute()
    with reading(str(path)):
        if (kind := kind_of_file(file, "network or graph")) == "npz":
            return _of_archive(file)
        document = read_document(file, kind)
        if by_path:
            return _of_json(_with_absolute_paths(document, file.parent))
        with RangedFiles(file.parent) as files:
            if is_graph(document):
                roots, subscripts = read_graph(document, files)
                return _of_lazy(subscripts, roots) if subscripts else upload_of(roots)
            network = network_in_document(document, files)
        tensors = require_tensors(network.tensors)
        named = [id(each) for each in tensors if isinstance(each, Lazy)]
        if len(set(named)) < len(named) and not any(isinstance(x, Blocked) for x in tensors):
            return _of_lazy(network.subscripts, list(map(lazy, tensors)))  # sends each file once
        operands = [stored_in(each) if isinstance(each, Lazy) else each for each in tensors]
        return _of_network(network.subscripts, operands)


def _of_network(subscripts: str | Subscripts, operands: Sequence[Any]) -> Upload:
    labels = _labels_for(subscripts, operands)
    nbytes = sum([math.inf if isinstance(x, Blocked) else x.nbytes for x in operands])
    if nbytes > JSON_BYTES or len(operands) > _JSON_TENSORS:
        return _of_entries(list(network_entries(labels, operands, True)))
    return _of_json({**labels, "tensors": [encoded(values_of(each)) for each in operands]})


def _of_lazy(
    subscripts: str | Subscripts, operands: Sequence[Lazy], by_path: bool = False
) -> Upload:
    return _of_graph(GraphWriter(operands, by_path, _labels_for(subscripts, operands)))


def _of_graph(writer: GraphWriter) -> Upload:
    if writer.tensor_bytes <= JSON_BYTES and len(text := writer.as_json()) <= WHOLE_BYTES:
        return Upload("json", len(text), text)
    return _of_entries(writer.as_entries())


def _of_json(document: Document) -> Upload:
    data = _to_json(document).encode()
    return Upload("json", len(data), data)


def _of_entries(entries: Sequence[tuple[str, Any]]) -> Upload:
    stream = NpzStream(entries)
    return _of_stream(stream.nbytes, stream.chunks)


def _of_archive(file: Path) -> Upload:
    status = file.stat()
    with open_npz(file):
        pass

    def chunks() -> Iterator[Chunk]:
        with reading(str(file)), file.open("rb") as stream:
            while True:
                chunk = stream.read(MIB)
                if file_token(os.fstat(stream.fileno())) != file_token(status):
                    raise InputError("has changed since its upload began")
                if not chunk:
                    return
                yield chunk

    return _of_stream(status.st_size, chunks)


def _of_stream(nbytes: int, chunks: Callable[[], Iterator[Chunk]]) -> Upload:
    if nbytes <= WHOLE_BYTES:
        return Upload("npz", nbytes, b"".join(chunks()))
    return Upload("npz", nbytes, None, chunks)


def _labels_for(subscripts: str | Subscripts, operands: Sequence[Any]) -> Mapping[str, Any]:
    key = subscripts, *[(each.shape, each.dtype) for each in operands]
    if (labels := _labels.get(key)) is None:
        labels = checked_labels(subscripts, operands)
        if (nbytes := _KEPT_BYTES_PER_CHARACTER * len(repr(key))) <= MIB:
            _labels.remember(key, labels, nbytes)
    return labels


def _check_blocks(subscripts: str | Subscripts, operands: Sequence[Any]) -> None:
    from hybridsched.runtime.blocks.batch import make_request
    from hybridsched.runtime.conversion import in_blocks
    from hybridsched.runtime.request import Options

    make_request(subscripts, in_blocks(subscripts, as_operands(operands)), Options())


def _with_absolute_paths(document: Document, folder: Path) -> Document:
    """Without the files, only the server can check the rest."""

    def absolute(item: Any) -> Any:
        if not is_reference(item):
            return item
        return str(find_place(folder, item) or folder / item.strip())

    if is_graph(document):
        entries = known_entries(document.items(), GRAPH_KEYS)
        if isinstance(entries.get("nodes"), list):
            nodes = entries["nodes"] = list(map(spelled_node, entries["nodes"]))
            for node in (node for node in nodes if "value" in node):
                node["value"] = absolute(node["value"])
        return entries
    entries = known_entries(document.items(), TEXT_KEYS)
    read_subscripts(entries)
    if isinstance(items := require_tensors(entries.get("tensors")), list):
        entries["tensors"] = list(map(absolute, items))
    return entries

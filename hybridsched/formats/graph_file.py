"""A file that holds lazy arrays. The runtime is imported on demand."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from hybridsched.errors import InputError
from hybridsched.formats.arrays import open_npz
from hybridsched.formats.documents import (
    GRAPH_FORMAT,
    graph_in,
    is_graph,
    kind_of_file,
    read_document,
)
from hybridsched.formats.tensor_file import holds_tensor
from hybridsched.formats.text import MAX_TEXT_BYTES
from hybridsched.model.units import format_bytes
from hybridsched.storage.files import as_path, reading, replacing

if TYPE_CHECKING:
    from hybridsched.formats.graph_nodes import Graph
    from hybridsched.runtime.lazy.array import Lazy

_NO_GRAPH = (
    f"holds a network or other data, not a graph, whose 'format' says {GRAPH_FORMAT!r}; "
    "load_network reads networks"
)


def save_graph(path: str | os.PathLike[str], *arrays: "Lazy", by_path: bool = False) -> None:
    """Write lazy arrays and the tensors that they need as .npz or .json. Nothing is contracted.

    With `by_path`, tensors that were given as paths are written as absolute paths.
    """
    from hybridsched.formats.graph_writer import GraphWriter
    from hybridsched.formats.streaming import NpzStream
    from hybridsched.runtime.lazy.array import Lazy

    file = as_path(path)
    if file.suffix.lower() not in (".npz", ".json"):
        raise InputError(f"{file}: save_graph writes a file whose name ends in .npz or .json")
    if not arrays or not all(isinstance(each, Lazy) for each in arrays):
        raise InputError("save_graph takes a path and then one or more lazy arrays")
    writer = GraphWriter(arrays, by_path)
    with replacing(file) as stream:
        if file.suffix.lower() == ".npz":
            stream.writelines(NpzStream(writer.as_entries()).chunks())
        elif (
            writer.tensor_bytes > MAX_TEXT_BYTES or stream.write(writer.as_json()) > MAX_TEXT_BYTES
        ):
            raise InputError(
                f"{file}: a text file may have {format_bytes(MAX_TEXT_BYTES)}; write an .npz"
            )


def load_graph(path: str | os.PathLike[str]) -> tuple["Lazy", ...]:
    """Read what `save_graph` wrote, or raise an InputError with the file and the cause.

    Large tensors, and those in other files, are not read until they are computed with.
    """
    from hybridsched.runtime.lazy.products import contracted
    from hybridsched.runtime.request import Options

    file = as_path(path)
    with reading(str(file)):
        roots, subscripts = _read(file)
        return roots if subscripts is None else (contracted(subscripts, roots, Options()),)


def _read(file: Path) -> "Graph":
    from hybridsched.formats.graph_nodes import read_graph
    from hybridsched.formats.members import Members
    from hybridsched.formats.ranged import RangedFiles

    kind = kind_of_file(file, "graph")
    with RangedFiles(file.parent) as files:
        if kind != "npz":
            if not is_graph(document := read_document(file, kind)):
                raise InputError(_NO_GRAPH)
            return read_graph(document, files)
        archive = files.enter_context(open_npz(file))
        if (found := graph_in(archive)) is None:
            if holds_tensor(archive):
                raise InputError("holds one block tensor, not a graph; hybridsched.load reads it")
            raise InputError(_NO_GRAPH)
        return read_graph(found, files, Members(archive, file.absolute()).read)

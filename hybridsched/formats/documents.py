"""Finds the mapping that a text file or a graph's archive holds, and tells graphs from networks."""

import reprlib
import zipfile
from pathlib import Path
from typing import Any, Literal

from hybridsched.errors import InputError
from hybridsched.formats.entries import Entries
from hybridsched.formats.labels import LABEL_KEYS
from hybridsched.formats.text import parse_json, read_text
from hybridsched.storage.files import file_bytes

Kind = Literal["npz", "json", "yaml"]
Document = dict[str, Any]

GRAPH_FORMAT = "hybridsched graph"

_KINDS: dict[str, Kind] = {".npz": "npz", ".json": "json", ".yaml": "yaml", ".yml": "yaml"}
_TENSOR_SUFFIXES = (".npy", ".h5", ".hdf5", ".hdf", ".mat")


def kind_of_file(path: Path, what: str) -> Kind:
    file_bytes(path)
    if (kind := _KINDS.get(path.suffix.lower())) is None:
        advice = "; list this one under 'tensors' there" * (path.suffix.lower() in _TENSOR_SUFFIXES)
        raise InputError(f"the name of a {what} file ends in .npz, .json, .yaml or .yml{advice}")
    return kind


def read_document(path: Path, kind: Kind) -> Document:
    return parse_document(read_text(path), kind)


def parse_document(text: str, kind: Kind) -> Document:
    if kind == "json":
        document = parse_json(text)
    else:
        from hybridsched.formats.yaml_text import parse_yaml

        document = parse_yaml(text)
    if not isinstance(document, dict):
        raise InputError(f"must hold a mapping with keys like 'equation': {reprlib.repr(document)}")
    return document


def is_graph(document: Document) -> bool:
    """Also where only its nodes show it, so that the graph's reader names what is wrong."""
    entries = {key.strip().lower(): value for key, value in document.items()}
    if "nodes" in entries and not entries.keys() & {"tensors", "sizes"}:
        return True
    return says_graph(entries.get("format"))


def says_graph(written: Any) -> bool:
    return isinstance(written, str) and written.lower().split() == GRAPH_FORMAT.split()


def graph_in(archive: zipfile.ZipFile) -> Document | None:
    """Beside a network's labels, `graph` is an unknown entry like any other."""
    entries = Entries(archive, "|".join(("graph", *LABEL_KEYS)))
    if set(entries.names) != {"graph"}:
        return None
    text = entries.plain("graph")
    if not isinstance(text, str) or not is_graph(document := parse_document(text, "json")):
        raise InputError(f"graph: must be JSON text whose 'format' says {GRAPH_FORMAT!r}")
    return document

"""Turns a network file into validated subscripts, shapes and tensors."""

import functools
import os
import re
import reprlib
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hybridsched.errors import InputError
from hybridsched.formats.allowance import Allowance
from hybridsched.formats.arrays import as_tensor, open_npz
from hybridsched.formats.documents import Document, graph_in, is_graph, kind_of_file, read_document
from hybridsched.formats.entries import Entries, known_entries, read_version
from hybridsched.formats.labels import LABEL_KEYS, read_shapes, read_subscripts
from hybridsched.formats.matlab_operands import check_added_axes, labelled_items
from hybridsched.formats.network_entries import NetworkEntries
from hybridsched.formats.references import ArrayFiles, Tensor
from hybridsched.formats.tensor_file import COMPACT_KEYS, holds_tensor
from hybridsched.model.network import Shape, build_expression
from hybridsched.model.subscripts import Subscripts
from hybridsched.storage.files import as_path, reading

FORMAT_VERSION = 1
COMPACT_VERSION = 2
"""Of an .npz with compact tensors, and of nothing else."""

_SHARED_KEYS = "|".join(("format_version", *LABEL_KEYS))
_CHARGE_KEYS = "(directions|total|modulus)_[0-9]+|charges_[0-9]+_[0-9]+"
_COMPACT_KEYS = f"t[0-9]+_({COMPACT_KEYS})"
BLOCK_KEYS = f"{_CHARGE_KEYS}|{_COMPACT_KEYS}"
TEXT_KEYS = f"{_SHARED_KEYS}|tensors|sizes"

_IS_GRAPH = "holds a graph of lazy arrays, not a network; hybridsched.load_graph reads it"
_KEPT_CHARACTERS = 100  # of an equation that is remembered, which bounds the cache's bytes

Tensors = TypeVar("Tensors")


@dataclass(frozen=True, eq=False)
class NetworkFile:
    """The contents of a network file. Without tensors it can be planned but not run."""

    subscripts: Subscripts
    shapes: tuple[Shape, ...]
    tensors: tuple[Tensor, ...] | None

    def arguments(self, shapes_only: bool = False) -> list[Any]:
        """Each tensor or shape followed by its labels, then the output's labels if given."""
        operands = self.shapes if shapes_only or self.tensors is None else self.tensors
        arguments: list[Any] = []
        for operand, labels in zip(operands, self.subscripts.inputs):
            arguments += [operand, list(labels)]
        output = self.subscripts.output
        return arguments if output is None else [*arguments, list(output)]


def load_network(path: str | os.PathLike[str], *, lazy: bool = False) -> NetworkFile:
    """Read an .npz, .json or .yaml network, or raise an InputError with the file and the cause.

    With `lazy`, the tensors in .npy, HDF5, Zarr and uncompressed or -v7.3 MATLAB files are lazy
    arrays, and are not read.
    """
    file = as_path(path)
    with reading(str(file)):
        if (kind := kind_of_file(file, "network")) == "npz":
            with open_npz(file) as archive:
                if graph_in(archive) is not None:
                    raise InputError(_IS_GRAPH)
                return network_in_archive(archive)
        if is_graph(document := read_document(file, kind)):
            raise InputError(_IS_GRAPH)
        with ArrayFiles(file.parent, lazy) as files:
            return network_in_document(document, files)


def network_in_archive(
    archive: zipfile.ZipFile,
    allowance: Allowance | None = None,
    read_dense: Callable[[str], Tensor] | None = None,
) -> NetworkFile:
    """`read_dense` reads the tensors of a network that has no block tensors."""
    header = NetworkEntries(archive, _SHARED_KEYS)
    if not header.names.keys() & LABEL_KEYS and holds_tensor(archive):
        raise InputError("holds one block tensor, not a network; hybridsched.load reads it")
    written, keys = header.plain("format_version"), f"t[0-9]+|{_CHARGE_KEYS}"
    if not any(re.fullmatch(rf"(?i){_COMPACT_KEYS}\.npy", x) for x in archive.namelist()):
        read_version(written, FORMAT_VERSION, "networks without compact tensors")
    elif read_version(written, COMPACT_VERSION, "networks") == COMPACT_VERSION:
        keys += f"|{_COMPACT_KEYS}"
    subscripts = read_subscripts({key: header.plain(key) for key in LABEL_KEYS}, allowance)
    entries = NetworkEntries(archive, keys, allowance)
    tensors = _read_members(entries, len(subscripts.inputs), read_dense)
    build_expression(subscripts, shapes := tuple(t.shape for t in tensors))
    return NetworkFile(subscripts, shapes, tensors)


def network_in_document(document: Document, files: ArrayFiles) -> NetworkFile:
    entries = known_entries(document.items(), TEXT_KEYS)
    read_version(entries.get("format_version"), FORMAT_VERSION, "JSON and YAML networks")
    equation, items = entries.get("equation"), entries.get("tensors")
    is_kept = isinstance(equation, str) and len(equation) <= _KEPT_CHARACTERS
    is_kept = is_kept and "inputs" not in entries and "output" not in entries
    subscripts = (
        _kept_subscripts(equation) if is_kept else read_subscripts(entries, files.allowance)
    )
    declared = None if entries.get("sizes") is None else read_shapes(entries["sizes"], subscripts)
    if items is None:
        if declared is None:
            raise InputError("has neither 'tensors' nor 'sizes'")
        build_expression(subscripts, declared)
        return NetworkFile(subscripts, declared, None)
    if not isinstance(items, list):
        raise InputError(f"'tensors' must be a list, one item a term, not {reprlib.repr(items)}")
    labelled = labelled_items(items, subscripts, files)
    tensors = files.tensors([labelled.get(i, item) for i, item in enumerate(items)])
    for i, (tensor, shape) in enumerate(zip(tensors, declared or ())):
        if tensor.shape != shape:
            raise InputError(f"tensor {i} has shape {tensor.shape} but 'sizes' gives {shape}")
    shapes = tuple([t.shape for t in tensors])
    if is_kept and not labelled and sum(map(len, shapes)) <= _KEPT_CHARACTERS:
        _check_kept(equation, shapes)
    else:
        expression = build_expression(subscripts, shapes)
        for i in labelled:
            check_added_axes(expression, i, items[i], files)
    return NetworkFile(subscripts, shapes, tensors)


def require_tensors(tensors: Tensors | None) -> Tensors:
    if tensors is None:
        raise InputError("has no 'tensors'; with only 'sizes' it can be planned but not run")
    return tensors


@functools.lru_cache(maxsize=512)
def _kept_subscripts(equation: str) -> Subscripts:
    return read_subscripts({"equation": equation})


@functools.lru_cache(maxsize=512)
def _check_kept(equation: str, shapes: tuple[Shape, ...]) -> None:
    build_expression(equation, shapes)


def _read_members(
    entries: Entries, terms: int, read_dense: Callable[[str], Tensor] | None
) -> tuple[Tensor, ...]:
    """The block formats are imported on demand, since they bring the runtime with them."""
    compact: set[str] = set()
    charged: dict[str, list[str]] = {}
    for key in entries.names:
        first, *rest = key.split("_")
        if rest and first[1:].isdecimal():
            compact.add(first)
        elif rest:
            charged.setdefault(f"t{rest[0]}", []).append(key)
    dense = {key for key in entries.names if "_" not in key}
    for name in sorted(dense & compact):
        raise InputError(f"{name} is there both as a dense array and compactly")
    names = [f"t{i}" for i in range(max(len(dense) + len(compact), terms))]
    for name in (name for name in names if name not in dense and name not in compact):
        raise InputError(f"{name} is missing; each term needs a tensor: t0, t1, and so on")
    for name in sorted(charged.keys() - dense):
        raise InputError(f"{charged[name][0]}: there is no dense array {name} for it to describe")
    if read_dense and not compact and not charged:
        return tuple(map(read_dense, names))
    tensors: list[Tensor] = []
    for number, name in enumerate(names):
        if name in compact:
            from hybridsched.formats.compact import read_compact

            tensors.append(read_compact(entries, f"{name}_"))
            continue
        array = entries.array(name)
        with reading(name):
            array = as_tensor(array)
        if name in charged:
            from hybridsched.formats.charged import read_charged

            tensors.append(read_charged(entries, number, array, charged[name]))
        else:
            tensors.append(array)
    return tuple(tensors)

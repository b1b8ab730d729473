"""Turns a network file into validated subscripts, shapes and tensors."""

import os
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridsched.errors import InputError
from hybridsched.formats.arrays import as_tensor, open_npz
from hybridsched.formats.entries import Entries, known_entries, read_version
from hybridsched.formats.labels import read_shapes, read_subscripts
from hybridsched.formats.literals import parse_number, parse_tensor
from hybridsched.formats.references import ArrayFiles, Tensor
from hybridsched.formats.tensor_file import COMPACT_KEYS, holds_tensor
from hybridsched.formats.text import parse_json, read_text
from hybridsched.model.network import Shape, build_expression
from hybridsched.model.subscripts import Subscripts
from hybridsched.storage.files import as_path, file_bytes, reading

FORMAT_VERSION = 1
COMPACT_VERSION = 2
"""Of an .npz with compact tensors, and of nothing else."""

_LABEL_KEYS = ("equation", "inputs", "output")
_SHARED_KEYS = "|".join(("format_version", *_LABEL_KEYS))
_TENSOR_KEYS = "t[0-9]+|(directions|total|modulus)_[0-9]+|charges_[0-9]+_[0-9]+"
_COMPACT_KEYS = f"t[0-9]+_({COMPACT_KEYS})"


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

    With `lazy`, the tensors in .npy, HDF5 and Zarr files are lazy arrays, and are not read.
    """
    file = as_path(path)
    with reading(str(file)):
        file_bytes(file)
        if file.suffix.lower() not in (".npz", ".json", ".yaml", ".yml"):
            raise InputError("the name of a network file ends in .npz, .json, .yaml or .yml")
        network = _load_npz(file) if file.suffix.lower() == ".npz" else _load_text(file, lazy)
        build_expression(network.subscripts, network.shapes)
        return network


def _load_npz(path: Path) -> NetworkFile:
    with open_npz(path) as archive:
        header = Entries(archive, _SHARED_KEYS)
        if not header.names.keys() & _LABEL_KEYS and holds_tensor(archive):
            raise InputError("holds one block tensor, not a network; hybridsched.load reads it")
        written, keys = header.plain("format_version"), _TENSOR_KEYS
        if not any(re.fullmatch(rf"(?i){_COMPACT_KEYS}\.npy", x) for x in archive.namelist()):
            read_version(written, FORMAT_VERSION, "networks without compact tensors")
        elif read_version(written, COMPACT_VERSION, "networks") == COMPACT_VERSION:
            keys += f"|{_COMPACT_KEYS}"
        subscripts = read_subscripts({key: header.plain(key) for key in _LABEL_KEYS})
        tensors = _read_members(Entries(archive, keys), len(subscripts.inputs))
    return NetworkFile(subscripts, tuple(t.shape for t in tensors), tensors)


def _read_members(entries: Entries, terms: int) -> tuple[Tensor, ...]:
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


def _load_text(path: Path, lazy: bool) -> NetworkFile:
    if path.suffix.lower() == ".json":
        document = parse_json(read_text(path))
    else:
        from hybridsched.formats.yaml_text import parse_yaml

        document = parse_yaml(read_text(path))
    if not isinstance(document, dict):
        raise InputError(f"must hold a mapping with keys like 'equation': {reprlib.repr(document)}")
    entries = known_entries(document.items(), f"{_SHARED_KEYS}|tensors|sizes")
    read_version(entries.get("format_version"), FORMAT_VERSION, "JSON and YAML networks")
    subscripts = read_subscripts(entries)
    declared = None if entries.get("sizes") is None else read_shapes(entries["sizes"], subscripts)
    if entries.get("tensors") is None:
        if declared is None:
            raise InputError("has neither 'tensors' nor 'sizes'")
        return NetworkFile(subscripts, declared, None)
    tensors = _read_tensors(entries["tensors"], path.parent, lazy)
    for i, (tensor, shape) in enumerate(zip(tensors, declared or ())):
        if tensor.shape != shape:
            raise InputError(f"tensor {i} has shape {tensor.shape} but 'sizes' gives {shape}")
    return NetworkFile(subscripts, tuple(t.shape for t in tensors), tensors)


def _read_tensors(items: Any, folder: Path, lazy: bool) -> tuple[Tensor, ...]:
    if not isinstance(items, list):
        raise InputError(f"'tensors' must be a list, one item a term, not {reprlib.repr(items)}")
    tensors = []
    with ArrayFiles(folder, lazy) as files:
        for i, item in enumerate(items):
            with reading(f"tensor {i}"):
                is_path = isinstance(item, str) and parse_number(item) is None
                tensors.append(files.read(item) if is_path else parse_tensor(item))
    return tuple(tensors)

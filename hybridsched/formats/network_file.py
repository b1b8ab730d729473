"""Turns a network file into validated subscripts, shapes and tensors."""

import math
import os
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.formats.arrays import ArrayFiles, as_tensor, open_npz, read_member
from hybridsched.formats.files import file_bytes, reading
from hybridsched.formats.labels import read_shapes, read_subscripts
from hybridsched.formats.literals import parse_count, parse_number, parse_tensor
from hybridsched.formats.text import MAX_TEXT_BYTES, parse_json, read_text, unique_keys
from hybridsched.model.network import Shape, build_expression
from hybridsched.model.subscripts import Subscripts

FORMAT_VERSION = 1

_LABEL_KEYS = ("equation", "inputs", "output")


@dataclass(frozen=True, eq=False)
class NetworkFile:
    """The contents of a network file. Without tensors it can be planned but not run."""

    subscripts: Subscripts
    shapes: tuple[Shape, ...]
    tensors: tuple[np.ndarray, ...] | None

    def arguments(self, shapes_only: bool = False) -> list[Any]:
        """Each tensor or shape followed by its labels, then the output's labels if given."""
        operands = self.shapes if shapes_only or self.tensors is None else self.tensors
        arguments: list[Any] = []
        for operand, labels in zip(operands, self.subscripts.inputs):
            arguments += [operand, list(labels)]
        output = self.subscripts.output
        return arguments if output is None else [*arguments, list(output)]


def load_network(path: str | os.PathLike[str]) -> NetworkFile:
    """Read an .npz, .json or .yaml network, or raise an InputError with the file and the cause."""
    file = Path(path)
    with reading(str(file)):
        file_bytes(file)
        if file.suffix.lower() not in (".npz", ".json", ".yaml", ".yml"):
            raise InputError("the name of a network file ends in .npz, .json, .yaml or .yml")
        network = _load_npz(file) if file.suffix.lower() == ".npz" else _load_text(file)
        build_expression(network.subscripts, network.shapes)
        return network


def _load_npz(path: Path) -> NetworkFile:
    with open_npz(path) as archive:
        members = ((re.sub(r"(?i)\.npy$", "", name), name) for name in archive.namelist())
        names = _known_entries(members, r"t[0-9]+")

        def entry(key: str) -> Any:
            if key not in names:
                return None
            with reading(key):
                # NumPy stores four bytes a character.
                return _plain(read_member(archive, names[key], 4 * MAX_TEXT_BYTES))

        _check_version(entry("format_version"))
        subscripts = read_subscripts({key: entry(key) for key in _LABEL_KEYS})
        count = sum(key.startswith("t") for key in names)
        tensors = []
        for key in (f"t{i}" for i in range(max(count, len(subscripts.inputs)))):
            if key not in names:
                raise InputError(f"{key} is missing; each term needs a tensor: t0, t1, and so on")
            with reading(key):
                tensors.append(as_tensor(read_member(archive, names[key])))
    return NetworkFile(subscripts, tuple(t.shape for t in tensors), tuple(tensors))


def _load_text(path: Path) -> NetworkFile:
    if path.suffix.lower() == ".json":
        document = parse_json(read_text(path))
    else:
        from hybridsched.formats.yaml_text import parse_yaml

        document = parse_yaml(read_text(path))
    if not isinstance(document, dict):
        raise InputError(f"must hold a mapping with keys like 'equation': {reprlib.repr(document)}")
    entries = _known_entries(document.items(), "tensors|sizes")
    _check_version(entries.get("format_version"))
    subscripts = read_subscripts(entries)
    declared = None if entries.get("sizes") is None else read_shapes(entries["sizes"], subscripts)
    if entries.get("tensors") is None:
        if declared is None:
            raise InputError("has neither 'tensors' nor 'sizes'")
        return NetworkFile(subscripts, declared, None)
    tensors = _read_tensors(entries["tensors"], path.parent)
    for i, (tensor, shape) in enumerate(zip(tensors, declared or ())):
        if tensor.shape != shape:
            raise InputError(f"tensor {i} has shape {tensor.shape} but 'sizes' gives {shape}")
    return NetworkFile(subscripts, tuple(t.shape for t in tensors), tensors)


def _read_tensors(items: Any, folder: Path) -> tuple[np.ndarray, ...]:
    if not isinstance(items, list):
        raise InputError(f"'tensors' must be a list, one item a term, not {reprlib.repr(items)}")
    tensors = []
    with ArrayFiles(folder) as files:
        for i, item in enumerate(items):
            with reading(f"tensor {i}"):
                is_path = isinstance(item, str) and parse_number(item) is None
                tensors.append(files.read(item) if is_path else parse_tensor(item))
    return tuple(tensors)


def _known_entries(pairs: Iterable[tuple[str, Any]], own_keys: str) -> dict[str, Any]:
    known = re.compile("|".join(("format_version", *_LABEL_KEYS, own_keys)))
    spelled = ((_standard_key(key), value) for key, value in pairs)
    return unique_keys((key, value) for key, value in spelled if known.fullmatch(key))


def _standard_key(key: str) -> str:
    key = re.sub(r"^format[ -]?version$", "format_version", key.strip().lower())
    return re.sub(r"^t0+(?=[0-9])", "t", key)


def _check_version(written: Any) -> None:
    if written is not None and (n := parse_count(written, "format_version")) != FORMAT_VERSION:
        advice = "; upgrade hybridsched" if n > FORMAT_VERSION else ""
        raise InputError(f"has format_version {n} but we read version {FORMAT_VERSION}{advice}")


def _plain(array: np.ndarray) -> Any:
    """An .npz entry as the value that a JSON file would hold."""
    # An empty array takes no bytes however long its other axes are, but its list does.
    if math.prod(max(extent, 1) for extent in array.shape) > MAX_TEXT_BYTES:
        raise InputError(f"has shape {array.shape}, which is too large for labels")
    value = (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).tolist()
    if isinstance(value, str):
        value = value.lstrip("\ufeff")
        if re.match(r'\s*(\[|"|null$)', value):
            return parse_json(value)
    return value

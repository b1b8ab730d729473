"""Reads a system from a YAML or JSON file."""

import dataclasses
import difflib
import os
import re
import reprlib
from collections.abc import Sequence
from typing import Any

from hybridsched.apps.tomography.system import GuideStar, Layer, System
from hybridsched.errors import InputError
from hybridsched.formats.entries import read_version
from hybridsched.formats.files import as_path, reading
from hybridsched.formats.literals import parse_number
from hybridsched.formats.text import parse_json, read_text, unique_keys
from hybridsched.formats.yaml_text import parse_yaml

FORMAT_VERSION = 1

_REMARK = re.compile(r"name|notes?|remarks?|comments?|description|[_$].*|x_.*")


def load(path: str | os.PathLike[str]) -> System:
    """The keys are `System`'s arguments, and those that are left out keep their defaults."""
    file = as_path(path)
    with reading(str(file)):
        if (suffix := file.suffix.lower()) not in (".json", ".yaml", ".yml"):
            raise InputError("the name of a system file ends in .yaml, .yml or .json")
        entries = _entries((parse_json if suffix == ".json" else parse_yaml)(read_text(file)))
        read_version(entries.pop("format_version", None), FORMAT_VERSION, "system files")
        _check_keys(entries, _names(System))
        for key, read in (("layers", _layer), ("stars", _star), ("targets", _target)):
            if isinstance(items := entries.get(key), list):
                entries[key] = [_item(read, x, f"{key}[{i}]") for i, x in enumerate(items)]
        return System(**entries)


def _entries(value: Any) -> dict[str, Any]:
    """Keys may be spelled loosely, and numbers may be text."""
    if not isinstance(value, dict):
        raise InputError(f"must be a mapping, not {reprlib.repr(value)}")
    spelled = ((re.sub(r"[\s-]+", "_", str(x).strip().lower()), y) for x, y in value.items())
    entries = unique_keys(spelled).items()
    return {x: _number(y) for x, y in entries if y is not None and not _REMARK.fullmatch(x)}


def _number(value: Any) -> Any:
    number = parse_number(value) if isinstance(value, str) else None
    return value if number is None else number


def _check_keys(entries: dict[str, Any], known: Sequence[str], needed: int = 0) -> None:
    """A mistyped key would change the result without a word. The first so many must be there."""
    for key in entries:
        if key not in known:
            close = difflib.get_close_matches(key[:80], known, 1)
            advice = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise InputError(f"{key!r:.80} is not a key here; {advice}")
    for key in known[:needed]:
        if key not in entries:
            raise InputError(f"{key} is missing")


def _names(kind: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(kind)]


def _item(read: Any, value: Any, name: str) -> Any:
    with reading(name):
        return read(value)


def _layer(value: Any) -> Layer:
    _check_keys(entries := _entries(value), _names(Layer), 2)
    return Layer(**entries)


def _star(value: Any) -> GuideStar:
    _check_keys(entries := _entries(value), _names(GuideStar), 2)
    return GuideStar(**entries)


def _target(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [*map(_number, value)]
    _check_keys(entries := _entries(value), ("x", "y"), 2)
    return [entries["x"], entries["y"]]

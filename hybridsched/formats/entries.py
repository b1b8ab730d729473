"""The named entries of a file: how their keys may be spelled, and the format's version."""

import math
import re
import zipfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.formats.allowance import Allowance
from hybridsched.formats.arrays import read_member
from hybridsched.formats.literals import parse_count
from hybridsched.formats.text import MAX_TEXT_BYTES, parse_json, unique_keys
from hybridsched.model.network import Shape
from hybridsched.storage.files import reading

_MAX_PLAIN_BYTES = 4 * MAX_TEXT_BYTES  # NumPy stores four bytes a character


class Entries:
    """The members of an .npz whose keys match a pattern. Errors start with the key."""

    def __init__(
        self, archive: zipfile.ZipFile, pattern: str, allowance: Allowance | None = None
    ) -> None:
        self._archive, self.allowance = archive, allowance or Allowance()
        self.names = known_entries(self._keyed(archive), pattern)

    def _keyed(self, archive: zipfile.ZipFile) -> list[tuple[str, str]]:
        return [(re.sub(r"(?i)\.npy$", "", name), name) for name in archive.namelist()]

    def array(
        self, key: str, shape: Shape | None = None, max_bytes: float = math.inf
    ) -> np.ndarray:
        if key not in self.names:
            raise InputError(f"{key} is missing")
        with reading(key):
            return read_member(self._archive, self.names[key], max_bytes, shape)

    def table(
        self, key: str, shape: Shape | None = None, max_bytes: float = math.inf
    ) -> np.ndarray:
        """An array that is about to be widened to 64 bits."""
        array = self.array(key, shape, max_bytes)
        self.allowance.spend(8 * array.size - array.nbytes, key)
        return array

    def plain(self, key: str) -> Any:
        """None where the entry is absent."""
        if key not in self.names:
            return None
        array = self.array(key, max_bytes=_MAX_PLAIN_BYTES)
        with reading(key):
            return plain_value(array)


def known_entries(pairs: Iterable[tuple[str, Any]], pattern: str) -> dict[str, Any]:
    known = re.compile(pattern)
    spelled = ((_standard_key(key), value) for key, value in pairs)
    return unique_keys((key, value) for key, value in spelled if known.fullmatch(key))


def read_version(written: Any, latest: int, kind: str) -> int:
    version = 1 if written is None else parse_count(written, "format_version")
    if not 1 <= version <= latest:
        advice = "; upgrade hybridsched" if version else ""
        raise InputError(
            f"has format_version {version} but we read {kind} up to version {latest}{advice}"
        )
    return version


def plain_value(array: np.ndarray) -> Any:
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


def _standard_key(key: str) -> str:
    if key.isalpha() and key.islower() and key != "formatversion":
        return key
    key = re.sub(r"^format[ -]?version$", "format_version", key.strip().lower())
    return re.sub(r"(?<=[t_])0+(?=[0-9])", "", key)

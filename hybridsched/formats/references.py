"""Follows the paths by which JSON and YAML networks name their tensors."""

import zipfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hybridsched.errors import InputError
from hybridsched.formats.allowance import Allowance
from hybridsched.formats.arrays import (
    as_tensor,
    open_npz,
    read_member,
    read_npy,
    read_packed,
    read_stored,
)
from hybridsched.formats.encoded import decoded
from hybridsched.formats.literals import parse_number, parse_tensor
from hybridsched.formats.tensor_file import holds_tensor, read_tensor
from hybridsched.storage.files import reading
from hybridsched.storage.numpy_files import find_member
from hybridsched.storage.places import FORMS, Place, find_place
from hybridsched.storage.stored import inspect

if TYPE_CHECKING:
    from hybridsched.runtime.blocks.tensor import BlockTensor
    from hybridsched.runtime.lazy.array import Lazy

Tensor: TypeAlias = "np.ndarray | BlockTensor | Lazy"


def is_reference(item: Any) -> bool:
    return isinstance(item, str) and parse_number(item) is None


class ArrayFiles(ExitStack):
    """Follows references from one folder. Each archive is opened and each array read once."""

    def __init__(
        self, folder: Path, lazy: bool = False, allowance: Allowance | None = None
    ) -> None:
        super().__init__()
        self._folder, self._lazy = folder, lazy
        self.allowance = allowance or Allowance()
        self._archives: dict[Path, zipfile.ZipFile] = {}
        self._arrays: dict[str, Tensor] = {}

    def tensors(self, items: list[Any]) -> tuple[Tensor, ...]:
        self.allowance.count(len(items))
        tensors = []
        for i, item in enumerate(items):
            with reading(f"tensor {i}"):
                tensors.append(self.tensor(item))
        return tuple(tensors)

    def tensor(self, item: Any) -> Tensor:
        """From a path, a number, nested lists or base64."""
        if isinstance(item, dict):
            return decoded(item, self.allowance)
        if is_reference(item):
            return self._follow(item)
        array = parse_tensor(item)
        self.allowance.spend(array.nbytes, "its values")
        return array

    def is_matlab(self, item: Any) -> bool:
        if not isinstance(item, str) or ".mat" not in item.lower():
            return False
        return (place := self._find(item)) is not None and place.format == "mat"

    def _follow(self, reference: str) -> Tensor:
        if reference not in self._arrays:
            if not (place := self._find(reference)):
                raise InputError(f"{reference!r:.200} is neither a number nor a path like {FORMS}")
            with reading(str(place)):
                self._arrays[reference] = self._read(place)
        return self._arrays[reference]

    def _find(self, reference: str) -> Place | None:
        return find_place(self._folder, reference)

    def _open(self, place: Place) -> zipfile.ZipFile:
        return self.enter_context(open_npz(place.path))

    def _archive(self, place: Place) -> zipfile.ZipFile:
        if place.path not in self._archives:
            self._archives[place.path] = self._open(place)
        return self._archives[place.path]

    def _read(self, place: Place) -> Tensor:
        if (array := read_packed(place, self.allowance)) is not None:
            return array
        if self._lazy and place.format != "npz":
            from hybridsched.runtime.lazy.array import Lazy, Leaf

            stored = inspect(replace(place, path=place.path.absolute()))
            return Lazy(Leaf(stored), stored.shape, stored.dtype.newbyteorder("="))
        if place.format == "npy":
            return as_tensor(read_npy(place.path))
        if place.format != "npz":
            return as_tensor(read_stored(inspect(place)))
        archive = self._archive(place)
        if not place.key and holds_tensor(archive):
            return read_tensor(archive)
        return as_tensor(read_member(archive, find_member(archive, place.key)))

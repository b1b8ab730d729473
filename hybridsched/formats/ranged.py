"""Follows references without loading dense tensors, on a client or under a server's roots."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from hybridsched.formats.allowance import Allowance
from hybridsched.formats.archives import open_limited, unpacked_bytes
from hybridsched.formats.arrays import as_tensor, read_member, read_packed, read_stored
from hybridsched.formats.references import ArrayFiles, Tensor
from hybridsched.formats.tensor_file import holds_tensor, read_tensor
from hybridsched.runtime.arrays import Blocked
from hybridsched.runtime.lazy.array import Lazy, Leaf, lazy
from hybridsched.storage.confinement import confined, open_file
from hybridsched.storage.files import file_token, reading
from hybridsched.storage.numpy_files import find_member, member_layout
from hybridsched.storage.places import Place, find_under
from hybridsched.storage.stored import Stored, inspect, stored_at

_MAX_MEMBERS = 2**20


class RangedFiles(ArrayFiles):
    """Every dense tensor that can be read by range becomes a lazy array."""

    def _read(self, place: Place) -> Tensor:
        place = replace(place, path=place.path.absolute())
        if (array := read_packed(place, self.allowance)) is not None:
            return array
        if place.format != "npz":
            return lazy(inspect(place))
        token = file_token(confined(place.path, place.roots).stat())
        archive = self._archive(place)
        if not place.key and holds_tensor(archive):
            return self._blocks(archive)
        name = find_member(archive, place.key)
        if (layout := member_layout(archive, name)).is_packed:
            self.allowance.spend(archive.getinfo(name).file_size, "being compressed, it")
            if place.roots is None:
                return as_tensor(read_member(archive, name))
        return lazy(stored_at(place, layout, token))

    def _blocks(self, archive: zipfile.ZipFile) -> Tensor:
        return read_tensor(archive)


class RootedFiles(RangedFiles):
    """Reads under the roots only, and counts what it loads."""

    def __init__(self, roots: tuple[Path, ...], allowance: Allowance) -> None:
        super().__init__(Path(), allowance=allowance)
        self._roots = roots

    def tensors(self, items: list[Any]) -> tuple[Tensor, ...]:
        """Beside a block tensor nothing can be lazy."""
        tensors = super().tensors(items)
        if not any(isinstance(each, Blocked) for each in tensors):
            return tensors
        loaded: dict[int, Tensor] = {}
        for each in tensors:
            if isinstance(each, Lazy) and id(each) not in loaded:
                stored = stored_in(each)
                with reading(str(stored)):
                    self.allowance.spend(stored.nbytes, "beside a block tensor, it")
                loaded[id(each)] = as_tensor(read_stored(stored))
        return tuple(loaded.get(id(each), each) for each in tensors)

    def _find(self, reference: str) -> Place | None:
        with reading(f"{reference:.200}"):
            return find_under(self._roots, reference)

    def _open(self, place: Place) -> zipfile.ZipFile:
        stream = self.enter_context(open_file(place.path, self._roots))
        return self.enter_context(open_limited(stream, _MAX_MEMBERS))

    def _blocks(self, archive: zipfile.ZipFile) -> Tensor:
        self.allowance.spend(unpacked_bytes(archive), "its blocks")
        return read_tensor(archive, self.allowance)


def stored_in(array: Lazy) -> Stored:
    assert isinstance(array._what, Leaf)
    return array._what.value

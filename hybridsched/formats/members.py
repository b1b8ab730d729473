"""Reads the dense tensors of an archive, leaving the large ones on disk."""

import functools
import hashlib
import io
import os
import shutil
import zipfile
from pathlib import Path

from hybridsched.errors import LimitError
from hybridsched.formats.arrays import as_tensor
from hybridsched.formats.network_entries import NetworkEntries
from hybridsched.formats.references import Tensor
from hybridsched.model.dtypes import numeric_dtype
from hybridsched.model.units import MIB, format_bytes
from hybridsched.runtime.lazy.array import lazy
from hybridsched.storage.files import file_token, reading, replacing
from hybridsched.storage.numpy_files import member_layout
from hybridsched.storage.places import Place
from hybridsched.storage.stored import Stored, inspect, stored_at

LOADED_BYTES = 32 * MIB
_SMALL_BYTES = MIB


class Members:
    """`path` is the archive's, if it has one, and `shown` takes its place in messages.

    Without `scratch`, a tensor that cannot be read by range is loaded.
    """

    def __init__(
        self,
        archive: zipfile.ZipFile,
        path: Path | None,
        scratch: Path | None = None,
        verify: bool = True,
        shown: str = "",
    ) -> None:
        self._archive, self._path, self._scratch = archive, path, scratch
        self._verify, self._shown = verify, shown
        self._entries = NetworkEntries(archive, "t[0-9]+")
        sizes = {key: archive.getinfo(name).file_size for key, name in self._entries.names.items()}
        self._large: set[str] = set()
        if sum(sizes.values()) > LOADED_BYTES:
            room = LOADED_BYTES
            for key in sorted(sizes, key=sizes.__getitem__):
                if (room := room - sizes[key]) < 0 or sizes[key] >= _SMALL_BYTES:
                    self._large.add(key)

    def read(self, key: str) -> Tensor:
        if key in self._large:
            with reading(key):
                if stored := self._stored(key, self._entries.names[key]):
                    return lazy(stored)
        array = self._entries.array(key)
        with reading(key):
            return as_tensor(array)

    def _stored(self, key: str, name: str) -> Stored | None:
        layout, shown = member_layout(self._archive, name), self._shown and f"{self._shown}: {key}"
        numeric_dtype(layout.dtype, "the array")
        if self._path and layout.offset is not None:
            with self._archive.open(name) as member:
                while self._verify and member.read(MIB):  # the CRC is checked at the end
                    pass
            return stored_at(Place(self._path, "npz", name, shown=shown), layout, self._token)
        if self._scratch is None:
            return None
        path = self._scratch / f"{key}-{self._token}-{self._archive.getinfo(name).CRC:08x}.npy"
        if not path.exists():
            self._scratch.mkdir(parents=True, exist_ok=True)
            self._check_room(self._scratch, self._archive.getinfo(name).file_size)
            with replacing(path, "its unpacked copy") as stream, self._archive.open(name) as member:
                shutil.copyfileobj(member, stream, MIB)
        return inspect(Place(path, "npy", shown=shown))

    @staticmethod
    def _check_room(folder: Path, nbytes: int) -> None:
        """A small upload must not fill the disk that other jobs need."""
        if 2 * nbytes > (free := shutil.disk_usage(folder).free):
            raise LimitError(
                f"unpacked it has {format_bytes(nbytes)}, but may take only half of the "
                f"{format_bytes(free)} that is free on the disk"
            )

    @functools.cached_property
    def _token(self) -> str:
        stream = self._archive.fp
        assert stream is not None
        if isinstance(stream, io.BytesIO):
            return hashlib.sha256(stream.getvalue()).hexdigest()[:32]
        return file_token(os.fstat(stream.fileno()))

"""Follows the references in HDF5 files one by one, so that none leaves the roots."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py

from hybridsched.errors import AccessError, InputError
from hybridsched.storage.confinement import Roots, open_file, refusal
from hybridsched.storage.files import file_token

_MAX_LINKS = 16  # HDF5's own limit


class ConfinedFiles(ExitStack):
    """Keeps open the HDF5 files that a dataset needs."""

    def __init__(self, roots: Roots, open_hdf5: Callable[[Path], Any]) -> None:
        super().__init__()
        self._roots, self._open_hdf5 = roots, open_hdf5
        self._files: dict[Path, Any] = {}
        self._checked: set[tuple[Path, str]] = set()
        self.tokens: list[str] = []
        """Of each file that was opened."""

    def file(self, path: Path) -> Any:
        if path not in self._files:
            with open_file(path, self._roots) as stream:
                status, file = os.fstat(stream.fileno()), self.enter_context(self._open_hdf5(path))
                if not os.path.samestat(status, os.fstat(file.id.get_vfd_handle())):
                    raise refusal(self._roots)
            self._files[path] = file
            self.tokens.append(file_token(status))
        return self._files[path]

    def get(self, path: Path, key: str, depth: int = 0) -> Any:
        """What the key names, or None."""
        item, names, links = self.file(path), _names(key), 0
        while names:
            name = names.pop()
            link = item.get(name, getlink=True) if isinstance(item, h5py.Group) else None
            if link is None:
                return None
            if isinstance(link, h5py.HardLink):
                item = item[name]
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise InputError(f"more than {_MAX_LINKS} links follow one another")
            if isinstance(link, h5py.ExternalLink):
                item = self.file(path := _beside(path, link.filename, "HDF5_EXT_PREFIX"))
            elif link.path.startswith("/"):
                item = self.file(path)
            names += _names(link.path)
        if isinstance(item, h5py.Dataset):
            self._check_storage(path, item.id.get_create_plist(), depth)
        return item

    def _check_storage(self, path: Path, properties: Any, depth: int) -> None:
        """Even asking for a virtual dataset's shape can open its sources."""
        for number in range(properties.get_external_count()):
            raw = Path(os.fsdecode(properties.get_external(number)[0]))
            if not raw.is_absolute():
                raise _undetermined("external storage with a relative path")
            with open_file(raw, self._roots) as stream:
                self.tokens.append(file_token(os.fstat(stream.fileno())))
        if properties.get_layout() != h5py.h5d.VIRTUAL:
            return
        if depth == _MAX_LINKS:
            raise InputError(f"virtual datasets are nested more than {_MAX_LINKS} deep")
        for number in range(properties.get_virtual_count()):
            name = properties.get_virtual_filename(number)
            key = properties.get_virtual_dsetname(number)
            if "%" in name + key:
                raise _undetermined("a virtual dataset with a pattern of names")
            source = path if name == "." else _beside(path, name, "HDF5_VDS_PREFIX")
            # HDF5 looks elsewhere for a missing source, so that is an error here.
            if (source, key) not in self._checked and self.get(source, key, depth + 1) is None:
                raise InputError(f"the virtual dataset's source {key!r:.80} is missing")
            self._checked.add((source, key))


def _names(key: str) -> list[str]:
    """The last comes first."""
    return [name for name in reversed(key.split("/")) if name not in ("", ".")]


def _beside(path: Path, name: str, variable: str) -> Path:
    if os.environ.get(variable) and not os.path.isabs(name):
        raise _undetermined(f"a relative path while {variable} is set")
    return path.parent / name


def _undetermined(what: str) -> AccessError:
    return AccessError(f"uses {what}, so the service cannot tell which files it would read")

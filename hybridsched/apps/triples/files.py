"""The (T) energy of an .npz file."""

import contextlib
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hybridsched as hs
from hybridsched.apps.triples import inputs
from hybridsched.apps.triples.correction import energy
from hybridsched.formats.arrays import open_npz
from hybridsched.formats.entries import Entries, read_version
from hybridsched.formats.files import as_path, reading

FORMAT_VERSION = 1
_NEEDED = ("t1", "t2", "ovvv", "ovoo", "ovov", "mo_energy")
_BY_SPIN = re.compile(r"(t1|mo_energy)_?(a|b|alpha|beta)|t2_?(aa|ab|bb|aaaa|abab|bbbb)", re.I)
_LOADED_BYTES = 2**20  # larger entries are read by range
_UNPACKING_BYTES = 2**22  # at a time


def from_file(path: str | os.PathLike[str], **options: Any) -> float:
    """The entries are named like the arguments of `energy`, whose other keywords this takes."""
    with opened(path) as arrays:
        return energy(**arrays, **options)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """The checked arguments of `energy`. Large compressed ones are unpacked to scratch files."""
    file = as_path(path)
    with contextlib.ExitStack() as stack:
        with reading(str(file)), open_npz(file) as archive:
            entries = Entries(archive, "|".join((*_NEEDED, "fock_ov", "format_version")))
            read_version(entries.plain("format_version"), FORMAT_VERSION, "(T) files")
            _check_names(entries, [name.removesuffix(".npy") for name in archive.namelist()])
            keys = [key for key in (*_NEEDED, "fock_ov") if key in entries.names]
            arrays = inputs.checked({x: _entry(file, archive, entries, x, stack) for x in keys})
        yield arrays


@contextlib.contextmanager
def scratch_file(nbytes: int) -> Iterator[Path]:
    """The name for an .npy file, in a folder that has room for it and goes when the block ends."""
    parent = os.environ.get("HYBRIDSCHED_SCRATCH") or tempfile.gettempdir()
    advice = "set HYBRIDSCHED_SCRATCH to a folder with room"
    try:
        free, folder = shutil.disk_usage(parent).free, tempfile.TemporaryDirectory(dir=parent)
    except OSError as error:
        raise hs.InputError(f"{parent} cannot be written: {error.strerror}; {advice}") from None
    with folder as name:
        if nbytes > free:
            raise hs.MemoryLimitError(
                f"unpacking needs {nbytes:,} bytes but {parent} has {free:,}; {advice}"
            )
        yield Path(name, "unpacked.npy").absolute()


def _check_names(entries: Entries, written: list[str]) -> None:
    if not (missing := [key for key in _NEEDED if key not in entries.names]):
        return
    if by_spin := [key for key in written if _BY_SPIN.fullmatch(key)]:
        raise inputs.open_shell(f"it has the spin blocks {', '.join(by_spin)} (UCCSD)")
    raise hs.InputError(f"lacks {', '.join(missing)}; (T) needs {', '.join(_NEEDED)}")


def _entry(
    file: Path, archive: zipfile.ZipFile, entries: Entries, key: str, stack: contextlib.ExitStack
) -> Any:
    info = archive.getinfo(entries.names[key])
    if info.file_size <= _LOADED_BYTES:
        return entries.array(key)
    with reading(key):
        if info.compress_type == zipfile.ZIP_STORED and file.suffix.lower() == ".npz":
            return hs.lazy(f"{file}:{info.filename}")
        unpacked = stack.enter_context(scratch_file(info.file_size))
        with archive.open(info) as source, unpacked.open("wb") as target:
            shutil.copyfileobj(source, target, _UNPACKING_BYTES)
        return hs.lazy(unpacked)

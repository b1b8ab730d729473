"""A file that holds one block tensor."""

import os
import zipfile
from typing import TYPE_CHECKING

from hybridsched.errors import InputError
from hybridsched.formats.allowance import Allowance
from hybridsched.formats.arrays import open_npz
from hybridsched.formats.entries import Entries, read_version
from hybridsched.formats.writing import write_npz
from hybridsched.storage.files import as_path, reading

if TYPE_CHECKING:
    from hybridsched.runtime.blocks.tensor import BlockTensor

FORMAT = "hybridsched block tensor"
FORMAT_VERSION = 1
COMPACT_KEYS = "modulus|total|legs|sizes|charges|positions|sectors|values"


def save(path: str | os.PathLike[str], tensor: "BlockTensor") -> None:
    """Write a block tensor's legs and blocks as an .npz archive, under exactly this name."""
    from hybridsched.formats.compact import compact_entries
    from hybridsched.runtime.blocks.tensor import BlockTensor

    if not isinstance(tensor, BlockTensor):
        raise InputError(f"save takes a path and then a BlockTensor, not {type(tensor).__name__}")
    header = [("format", FORMAT), ("format_version", FORMAT_VERSION)]
    write_npz(as_path(path), [*header, *compact_entries(tensor)])


def load(path: str | os.PathLike[str]) -> "BlockTensor":
    """Read what `save` wrote, or raise an InputError with the file and the cause."""
    file = as_path(path)
    with reading(str(file)), open_npz(file) as archive:
        if not holds_tensor(archive):
            raise InputError(
                f"has no entry 'format' that says {FORMAT!r}; "
                "load_network reads networks, and numpy.load dense arrays"
            )
        return read_tensor(archive)


def holds_tensor(archive: zipfile.ZipFile) -> bool:
    try:
        return bool(Entries(archive, "format").plain("format") == FORMAT)
    except InputError:  # in any other file, an entry of this name may hold anything
        return False


def read_tensor(archive: zipfile.ZipFile, allowance: Allowance | None = None) -> "BlockTensor":
    from hybridsched.formats.compact import read_compact

    entries = Entries(archive, f"format_version|{COMPACT_KEYS}", allowance)
    if (version := entries.plain("format_version")) is None:
        raise InputError("format_version is missing")
    read_version(version, FORMAT_VERSION, "block tensors")
    return read_compact(entries)

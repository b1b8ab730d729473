"""Splits a reference such as data.h5:/group/name into a file and a key."""

import os
import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hybridsched.errors import InputError
from hybridsched.storage.confinement import Roots, confined, is_allowed, refusal
from hybridsched.storage.files import as_path

Format = Literal["npy", "npz", "hdf5", "zarr", "mat"]

FORMS = "a.npy, data.npz:key, data.h5:/group/name, data.mat:name or a.zarr"

_CONTAINER = re.compile(r"\.(npz|h5|hdf5|hdf|zarr|mat)[/\\]*\s*(:|$)", re.IGNORECASE)
_URL = re.compile(r"(?![^:]*\.(h5|hdf5?|zarr|npz|mat):)[a-z][a-z0-9+.-]+:(//|:)", re.IGNORECASE)
_MAX_REFERENCE_LENGTH = 4096
_FORMATS: dict[str, Format] = {"npz": "npz", "zarr": "zarr", "mat": "mat"}


@dataclass(frozen=True)
class Place:
    path: Path
    format: Format
    key: str = ""
    roots: Roots = None
    """Checked whenever the file is opened, in any process."""
    shown: str = ""
    """Its name in messages, where the path is private."""

    def __str__(self) -> str:
        return self.shown or (f"{self.path}:{self.key}" if self.key else str(self.path))


def parse_place(reference: object) -> Place:
    """With an absolute path, which need not exist."""
    text = reference if isinstance(reference, str) else str(as_path(reference))
    if place := find_place(Path.cwd(), os.path.expanduser(text.strip())):
        return place
    raise InputError(f"{text!r:.200} is not a path like {FORMS}")


def find_under(roots: tuple[Path, ...], reference: str) -> Place | None:
    """With its real path. A relative reference means the first root that has the file."""
    if len(reference) > _MAX_REFERENCE_LENGTH:
        raise InputError(f"a path may have {_MAX_REFERENCE_LENGTH:,} characters")
    found = [place for root in roots if (place := find_place(root, reference, roots))]
    paths = [place.path for place in found] or [root / reference.strip() for root in roots]
    place = next((each for each in found if _exists(each.path, roots)), None)
    if place is None and not (paths and all(is_allowed(path, roots) for path in paths)):
        raise refusal(roots)
    if not found:
        return None
    place = place or found[0]
    return replace(place, path=confined(place.path, roots), roots=roots, shown=reference.strip())


def find_place(folder: Path, reference: str, roots: Roots = None) -> Place | None:
    """Split at the colon that follows the name of an existing file: names may have colons too."""
    reference = reference.strip()
    if _URL.match(reference):
        raise InputError(f"{reference!r:.200} is a URL; only local files can be used")
    if "\0" in reference:
        raise InputError(f"{reference!r:.200} has a null character")
    splits: list[tuple[str, Format, str]] = [
        (reference[: x.end(1)], _FORMATS.get(x[1].lower(), "hdf5"), reference[x.end() :].strip())
        for x in _CONTAINER.finditer(reference)
    ]
    if reference.lower().endswith(".npy"):
        splits.append((reference, "npy", ""))
    if not splits:
        inside = re.fullmatch(r"(.*\.zarr)(/.+)", reference, re.IGNORECASE)
        if not inside:
            is_zarr = zarr_version(folder / reference, roots)
            return Place(folder / reference, "zarr") if is_zarr else None
        splits.append((inside[1], "zarr", inside[2]))
    found = [
        Place(path, *each[1:]) for each in splits if (path := _existing(folder, each[0], roots))
    ]
    if len(found) > 1:
        raise InputError(f"{reference!r} could mean {found[0].path} or {found[1].path}; rename one")
    return found[0] if found else Place(folder / splits[0][0], *splits[0][1:])


def zarr_version(folder: Path, roots: Roots = None) -> Literal[2, 3] | None:
    if _exists(folder / "zarr.json", roots):
        return 3
    return 2 if any(_exists(folder / name, roots) for name in (".zarray", ".zgroup")) else None


def _exists(path: Path, roots: Roots) -> bool:
    """What lies outside the roots must make no difference."""
    return is_allowed(path, roots) and os.path.exists(confined(path, roots))


def _existing(folder: Path, name: str, roots: Roots) -> Path | None:
    """The name as written, else with Windows' separators or macOS's accents converted."""
    slashed = name.replace("\\", "/")
    names = name, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    return next((folder / name for name in names if _exists(folder / name, roots)), None)

"""Opens files only where their real paths lie under given folders."""

import os
from pathlib import Path
from typing import IO, TypeAlias

from hybridsched.errors import AccessError
from hybridsched.storage.files import file_bytes, regular_bytes

Roots: TypeAlias = tuple[Path, ...] | None
"""Real paths. None allows every file, and an empty tuple none."""


def refusal(roots: Roots) -> AccessError:
    """It names no target, so it is the same whether or not one exists."""
    if not roots:
        return AccessError("the service reads no paths on the server; upload the tensor instead")
    return AccessError("leads outside the folders that the service may read")


def is_allowed(path: Path, roots: Roots) -> bool:
    return roots is None or _real_path(path, roots) is not None


def confined(path: Path, roots: Roots) -> Path:
    """Under roots, the real path. It need not exist."""
    if roots is None:
        return path
    if (real := _real_path(path, roots)) is None:
        raise refusal(roots)
    return real


def open_file(path: Path, roots: Roots) -> IO[bytes]:
    """A regular file that is not empty, for reading."""
    if roots is None:
        file_bytes(path)
        return path.open("rb")
    descriptor = _open_without_links(confined(path, roots))
    try:
        regular_bytes(os.fstat(descriptor))
    except BaseException:
        os.close(descriptor)
        raise
    return open(descriptor, "rb")


def _real_path(path: Path, roots: tuple[Path, ...]) -> Path | None:
    real = Path(os.path.realpath(path))
    if not any(real.is_relative_to(root) for root in roots):
        return None
    # After a loop of links, realpath leaves the rest of a path unresolved.
    return real if os.path.realpath(real) == str(real) else None


def _open_without_links(real: Path) -> int:
    """A real path has no links, so one that is put there after the check makes this fail."""
    folder_flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open(real.anchor, folder_flags)
    try:
        for name in real.parts[1:-1]:
            folder, outer = os.open(name, folder_flags, dir_fd=folder), folder
            os.close(outer)
        return os.open(real.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    finally:
        os.close(folder)

"""Reads files with errors that say where, and writes them so that an earlier one is never lost."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from hybridsched.errors import InputError

DEFLATE_RATIO = 1032
"""The most by which that method can shrink data."""


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a file's path must be text or a Path, not {type(path).__name__}")
    return Path(path)


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Turn any failure into an InputError that starts with `place`. Ours keep their class."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__
    except Exception as error:
        # On damaged data zipfile, zlib, NumPy and h5py raise a dozen undocumented types.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"{place}: cannot be read: {' '.join(cause.split()):.300}") from error


def file_bytes(path: Path) -> int:
    """The size of a regular file. Opening a pipe could block for ever."""
    return regular_bytes(path.stat())


def regular_bytes(status: os.stat_result) -> int:
    if not stat.S_ISREG(status.st_mode):
        raise InputError(
            "is a directory" if stat.S_ISDIR(status.st_mode) else "is not a regular file"
        )
    if status.st_size == 0:
        raise InputError("the file is empty")
    return status.st_size


def file_token(status: os.stat_result) -> str:
    """Without the device's number, which differs between hosts that share a file system."""
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def draft_beside(target: Path) -> Path:
    return target.with_name(f".{os.urandom(16).hex()}.part")


@contextmanager
def writing(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{place} could not be written: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path, shown: str = "") -> Iterator[IO[bytes]]:
    """A stream whose contents get exactly this name, unless an error comes first."""
    with writing(shown or path):
        if path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        draft = draft_beside(target)
        try:
            with draft.open("xb") as stream:
                if target.exists():
                    shutil.copymode(target, draft)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

"""Opens an archive from a stranger, whose directory may be vast or may lie."""

import zipfile
from typing import IO

from hybridsched.errors import InputError, LimitError
from hybridsched.storage.files import DEFLATE_RATIO
from hybridsched.storage.numpy_files import as_archive

_RECORD_BYTES = 128  # ours have up to 100 in the directory


def open_limited(stream: IO[bytes], most_members: int) -> zipfile.ZipFile:
    """Reading a member of the result gives no more than the directory states."""
    _check_directory(stream, most_members)
    archive = as_archive(stream)
    _check_count(len(archive.infolist()), most_members)
    for info in archive.infolist():
        # zipfile unpacks the other methods without any bound.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(
                f"{info.filename:.80} is not compressed with deflate; use numpy.savez_compressed"
            )
    return archive


def unpacked_bytes(archive: zipfile.ZipFile) -> int:
    return sum(info.file_size for info in archive.infolist())


def check_sizes(archive: zipfile.ZipFile) -> None:
    end = archive.start_dir
    for info in sorted(archive.infolist(), key=lambda info: -info.header_offset):
        ratio = 1 if info.compress_type == zipfile.ZIP_STORED else DEFLATE_RATIO
        if (
            info.header_offset + info.compress_size > end
            or info.file_size > ratio * info.compress_size
        ):
            raise InputError(
                f"{info.filename:.80}: the archive's directory claims {info.file_size:,} bytes "
                "that it lacks"
            )
        end = info.header_offset


def _check_directory(stream: IO[bytes], most_members: int) -> None:
    """By the record that zipfile itself will go by, before it makes an object of each member."""
    try:
        end = zipfile._EndRecData(stream)  # type: ignore[attr-defined]
    except (OSError, zipfile.BadZipFile):
        return
    members, nbytes = end[4:6] if end else (0, 0)
    _check_count(members, most_members)
    if nbytes > (most_bytes := _RECORD_BYTES * most_members):
        raise LimitError(
            f"the archive's directory has {nbytes:,} bytes but the limit is {most_bytes:,}"
        )


def _check_count(members: int, most: int) -> None:
    if members > most:
        raise LimitError(f"the archive has {members:,} entries but the limit is {most:,}")

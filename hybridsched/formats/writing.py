"""Writes archives so that an earlier one stays until the new one is whole."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from hybridsched.storage.files import replacing


def write_npz(path: Path, entries: Iterable[tuple[str, Any]]) -> None:
    """Entries are taken one by one, so those that are made on demand need not fit together."""
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for key, value in entries:
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(value), allow_pickle=False)
            del value

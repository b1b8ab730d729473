"""Opens a Zarr array so that reading it runs no foreign code and stays under the roots."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer import default_buffer_prototype

from hybridsched.errors import InputError
from hybridsched.storage.confinement import Roots, open_file
from hybridsched.storage.layout import SLAB_BYTES

_PLAIN_CODECS = {
    *("bytes", "transpose", "sharding_indexed", "shuffle", "packbits", "base64"),
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "pcodec", "zfpy"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "quantize"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
}


class _ConfinedFolder(dict[str, Any]):
    """Behind a memory store, which has no other way to the disk than to look up a key."""

    def __init__(self, folder: Path, roots: Roots) -> None:
        self._folder, self._roots = folder, roots

    def __missing__(self, key: str) -> Any:
        try:
            stream = open_file(self._folder / key, self._roots)
        except (FileNotFoundError, NotADirectoryError):
            raise KeyError(key) from None
        with stream:
            is_large = os.fstat(stream.fileno()).st_size > SLAB_BYTES  # a shard is read in part
            data = np.memmap(stream, np.uint8, "r").data if is_large else stream.read()
        return default_buffer_prototype().buffer.from_bytes(data)


def open_folder(folder: Path, roots: Roots) -> Any:
    if roots is None:
        store = zarr.storage.LocalStore(folder, read_only=True)
    else:
        store = zarr.storage.MemoryStore(_ConfinedFolder(folder, roots), read_only=True)
    array = zarr.open_array(store, mode="r")
    # No codec has decoded anything yet. Those of text and objects fail by their dtype, later.
    for name in _codec_names(array.metadata.to_dict()) if array.dtype.kind in "biufc" else ():
        if name.removeprefix("numcodecs.") not in _PLAIN_CODECS:
            raise InputError(
                f"uses the codec {name!r:.80}, which could run code; "
                "save it with a plain compressor such as zstd"
            )
    return array


def _codec_names(metadata: dict[str, Any]) -> Iterator[str]:
    for codec in (metadata.get("compressor"), *(metadata.get("filters") or ())):
        if codec:
            yield codec["id"] if isinstance(codec, dict) else codec.codec_id
    for codec in (*metadata.get("codecs", ()), *metadata.get("index_codecs", ())):
        yield codec["name"]
        yield from _codec_names(codec.get("configuration", {}))

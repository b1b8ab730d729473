"""Loops compiled by Numba. Importing this module takes about half a second."""

from typing import Any

import numba


@numba.njit(nogil=True, cache=True)
def permute_tiles(
    source: Any, destination: Any, reads: Any, writes: Any, read_origins: Any, write_origins: Any
) -> None:
    for tile in range(len(read_origins)):
        read_origin, write_origin = read_origins[tile], write_origins[tile]
        for i in range(len(reads)):
            destination[write_origin + writes[i]] = source[read_origin + reads[i]]

"""Finds a variable in a MATLAB file of either kind, with MATLAB's shape and order of indices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from hybridsched.errors import InputError
from hybridsched.storage import matlab_hdf5, matlab_level5
from hybridsched.storage.confinement import open_file
from hybridsched.storage.hdf5_files import dataset_token
from hybridsched.storage.layout import Layout
from hybridsched.storage.matlab_arrays import fitted, split_key
from hybridsched.storage.places import Place

_LEVEL5_ORDERS: dict[bytes, matlab_level5.Order] = {b"\0\1IM": "<", b"\1\0MI": ">"}
_HDF5_MARKS = (b"\0\2IM", b"\2\0MI")


def variable_layout(place: Place) -> Layout:
    name, axes = split_key(place.key)
    with open_file(place.path, place.roots) as stream:
        if order := _level5_order(stream):
            layout = matlab_level5.variable_layout(stream, order, name)
            return layout._replace(shape=fitted(layout.shape, axes))
    with open_variable(place) as variable:
        return variable.layout(place.path)


def read_packed(place: Place) -> np.ndarray:
    """A variable whose layout says that it can only be read whole."""
    name, axes = split_key(place.key)
    with open_file(place.path, place.roots) as stream:
        if not (order := _level5_order(stream)):
            raise InputError("has been saved again in another layout since it was found")
        array = matlab_level5.read_variable(stream, order, name)
    return array.reshape(fitted(array.shape, axes), order="F")


@contextmanager
def open_variable(place: Place) -> Iterator[matlab_hdf5.Variable]:
    with matlab_hdf5.open_variable(place.path, *split_key(place.key), place.roots) as variable:
        yield variable


def linked_token(place: Place) -> str | None:
    """Of every file that the variable needs, in the version whose files can link to others."""
    with open_file(place.path, place.roots) as stream:
        if _level5_order(stream):
            return None
    with open_variable(place) as variable:
        return dataset_token(place.path, variable.name, place.roots)


def _level5_order(stream: IO[bytes]) -> matlab_level5.Order | None:
    """None for -v7.3."""
    header = stream.read(matlab_level5.HEADER_BYTES)
    if header[124:] in _LEVEL5_ORDERS or header[124:] in _HDF5_MARKS:
        return _LEVEL5_ORDERS.get(header[124:])
    if header.startswith(b"MATLAB") and len(header) < matlab_level5.HEADER_BYTES:
        raise InputError("is truncated: it ends within its header")
    if header.startswith(b"\x89HDF"):
        raise InputError("is HDF5 without MATLAB's header; name it .h5, or save it with -v7")
    raise InputError(
        "is no MATLAB file of -v6, -v7 or -v7.3; if it is -v4, -ascii or Octave's text, "
        "save it again with -v7"
    )

"""Reads the numeric variables of MATLAB's -v7.3 files, which are HDF5 with the axes reversed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.network import MAX_AXES, Shape
from hybridsched.storage.confinement import Roots
from hybridsched.storage.hdf5_files import open_items, plain_offset
from hybridsched.storage.layout import Layout
from hybridsched.storage.matlab_arrays import chosen_name, class_dtype, fitted


class Variable:
    """A dataset that is sliced in MATLAB's order of axes."""

    def __init__(self, name: str, item: Any, axes: int | None) -> None:
        written = item.attrs.get("MATLAB_class", b"unknown")
        matlab_class = written.decode("latin-1") if isinstance(written, bytes) else str(written)
        if "MATLAB_sparse" in item.attrs:
            matlab_class = "sparse"
        stored: Any = getattr(item, "dtype", np.dtype(object))  # a group has none
        self._is_paired = stored.names == ("real", "imag")
        self.dtype = class_dtype(name, matlab_class, self._is_paired or stored.kind == "c")
        parts = [stored[0], stored[1]] if self._is_paired else [stored]
        if any(part.kind not in "biufc" for part in parts) or item.shape is None:
            raise InputError(f"{name!r:.80} is of class {matlab_class} but holds {stored}")
        self.name, self._dataset = name, item
        whole = _empty_shape(item) if item.attrs.get("MATLAB_empty") else item.shape[::-1]
        self.shape = fitted(whole, axes)
        # Only axes of extent 1 differ between the two shapes, so the others pair up in order.
        long = (axis for axis, extent in enumerate(self.shape) if extent != 1)
        self._axes = [None if extent == 1 else next(long) for extent in whole]
        units = dict(zip(self._axes, reversed(item.chunks or ())))
        self.chunks = tuple(units.get(axis, 1) for axis in range(len(self.shape)))

    def layout(self, path: Path) -> Layout:
        if 0 in self.shape:
            return Layout(self.shape, self.dtype, 0, fortran=True)
        stored = self._dataset.dtype
        if stored.newbyteorder("=") != self.dtype:
            return Layout(self.shape, self.dtype, fortran=True)
        dtype = np.dtype(stored.str)
        return Layout(self.shape, dtype, plain_offset(self._dataset, dtype, path), fortran=True)

    def __getitem__(self, region: tuple[slice, ...]) -> np.ndarray:
        cuts = [slice(None) if axis is None else region[axis] for axis in self._axes]
        box = np.asarray(self._dataset[tuple(reversed(cuts))])
        if self._is_paired:
            pairs, box = box, np.empty(box.shape, self.dtype)
            box.real, box.imag = pairs["real"], pairs["imag"]
        shape = [len(range(extent)[cut]) for extent, cut in zip(self.shape, region)]
        return box.astype(self.dtype, copy=False).T.reshape(shape)


@contextmanager
def open_variable(path: Path, name: str, axes: int | None, roots: Roots) -> Iterator[Variable]:
    with open_items(path, roots) as (file, get):
        if not name.isidentifier() or (item := get(name)) is None:
            name = chosen_name(name, [each for each in file if not each.startswith("#")])
            if (item := get(name)) is None:
                raise InputError(f"{name!r:.80} is a link to nothing")
        yield Variable(name, item, axes)


def _empty_shape(dataset: Any) -> Shape:
    """The dataset of an empty array holds its shape."""
    shape = tuple(map(int, dataset[()].ravel())) if dataset.size <= MAX_AXES else ()
    if min(shape, default=1) != 0:
        raise InputError("is damaged: a variable is marked as empty, but its shape is not")
    return shape

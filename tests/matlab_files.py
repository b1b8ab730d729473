"""Writes MATLAB files: level 5 through SciPy, and -v7.3 as MATLAB lays it out in HDF5."""

import functools

import h5py
import numpy as np
import scipy.io

CLASSES = {"float64": "double", "float32": "single", "bool": "logical"}


def save_level5(path, compressed, **variables):
    scipy.io.savemat(path, variables, do_compression=compressed)


def save_hdf5(path, compressed, **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            _write(file, name, np.atleast_2d(value), compressed)
    with open(path, "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(116) + bytes(8) + b"\0\2IM")


def _write(file, name, array, compressed):
    part = array.real.dtype
    data = array.T.astype(np.uint8 if part.kind == "b" else array.dtype, order="C")
    if array.dtype.kind == "c":
        data = data.view([("real", part), ("imag", part)])
    if not array.size:
        file[name] = np.array(array.shape, np.uint64)
        file[name].attrs["MATLAB_empty"] = np.uint8(1)
    elif compressed:
        chunks = tuple(-(-extent // 2) for extent in data.shape)
        file.create_dataset(name, data=data, chunks=chunks, compression="gzip")
    else:
        file[name] = data
    file[name].attrs["MATLAB_class"] = np.bytes_(CLASSES.get(part.name, part.name))


SAVERS = {
    "v6": functools.partial(save_level5, compressed=False),
    "v7": functools.partial(save_level5, compressed=True),
    "plain v7.3": functools.partial(save_hdf5, compressed=False),
    "v7.3": functools.partial(save_hdf5, compressed=True),
}

"""Saves and shows the result of a run. A large block tensor becomes dense only on request."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from hybridsched import formats
from hybridsched.cli.loading import result_form
from hybridsched.cli.output import as_json, note
from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.formats.files import replacing
from hybridsched.model.network import build_expression
from hybridsched.runtime.blocks.tensor import BlockTensor
from hybridsched.runtime.lazy.array import Lazy
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.request import check_result_fits
from hybridsched.storage import Sink
from hybridsched.storage.places import Place, find_place

SHOWN_ELEMENTS = 1000


def check_writable(path: Path, option: str = "--out") -> None:
    """Before the work, so that none of it is lost to a mistyped folder."""
    if os.path.isdir(path):
        raise InputError(f"{option} {path} is a folder")
    if not os.path.isdir(path.parent):
        raise InputError(f"{option} {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{option} {path}: the folder {path.parent} cannot be written")


def check_suffix(path: Path, option: str, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{option} {path} must end in {' or '.join(suffixes)}")


def check_file(path: Path | None, option: str, suffixes: tuple[str, ...]) -> None:
    if path is not None:
        check_suffix(path, option, suffixes)
        check_writable(path, option)


def file_of(out: Path) -> Path:
    """Without the key of data.h5:/group/name. For Zarr's folder, a name beside it."""
    if (place := _place(out)) is None:
        return out
    return place.path.with_name(f"{place.path.name}.part") if place.format == "zarr" else place.path


def is_written_by_range(out: Path) -> bool:
    return _place(out) is not None


def is_kept_as(out: Path, kind: str) -> bool:
    """Whether `save` would write a dense result, of kind "npy", or blocks, "npz", as they are."""
    return _is_archive(out) if kind == "npz" else getattr(_place(out), "format", "npy") == "npy"


def check_target(out: Path, network: formats.NetworkFile) -> None:
    _check_dense_fits(out, network)
    if (place := _place(out)) and place.format != "npy":
        Sink(out, (), result_form(network)[1]).abort()


def _check_dense_fits(path: Path, network: formats.NetworkFile) -> None:
    """The planner counts only the blocks of a result, but a .npy file holds every element."""
    tensors = network.tensors or ()
    if _is_archive(path) or not any(isinstance(each, BlockTensor) for each in tensors):
        return
    expression = build_expression(network.subscripts, network.shapes)
    dtype = np.result_type(*{each.dtype for each in tensors})
    try:
        check_result_fits(expression.network, dtype, this_machine().free_bytes(CPU), "host memory")
    except MemoryLimitError as error:
        raise MemoryLimitError(
            f"--out {path} is dense: {error}; a name that ends in .npz saves only the blocks"
        ) from None


def save(path: Path, result: Any) -> None:
    if _is_archive(path) and isinstance(result, BlockTensor):
        formats.save(path, result)
        return
    if (place := _place(path)) and place.format != "npy":
        with Sink(path, result.shape, result.dtype) as sink:
            sink.array[...] = np.asarray(result)
            sink.commit()
        return
    note_dense(path)
    with replacing(path) as stream:
        np.save(stream, np.asarray(result), allow_pickle=False)


def note_dense(path: Path) -> None:
    if _is_archive(path):
        note(f"the result has no blocks, so {path} holds one dense array; numpy.load reads it")


def for_json(result: Any) -> Any:
    return as_json(np.asarray(result).tolist()) if _is_small(result) else None


def for_text(result: Any) -> str:
    if isinstance(result, BlockTensor | Lazy) and not _is_small(result):
        return f"result: {result!r}"
    array = np.asarray(result)
    return f"result:\n{array!s}" if array.ndim else f"result: {array[()]!s}"


def _place(out: Path) -> Place | None:
    """If it names a .npy, HDF5 or Zarr file."""
    place = find_place(Path(), str(out))
    return place if place and place.format != "npz" else None


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _is_small(result: Any) -> bool:
    """An empty axis counts as one element, since the other axes are still written as lists."""
    return math.prod(max(extent, 1) for extent in result.shape) <= SHOWN_ELEMENTS

"""The kinds of operand, NumPy, CuPy, resident and block-sparse, and moving them between devices."""

import math
import os
import sys
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hybridsched.backends import host_memory
from hybridsched.backends.host_memory import POOLED_BYTES, Array
from hybridsched.cost.operation import HOST
from hybridsched.errors import InputError, MemoryLimitError
from hybridsched.model.dtypes import DType, gpu_supports, numeric_dtype
from hybridsched.model.network import Shape, Term, fold
from hybridsched.runtime.foreign.dlpack import imported, library_of
from hybridsched.runtime.machine import CPU, this_machine

if TYPE_CHECKING:
    from hybridsched.model.blocks.legs import Leg
    from hybridsched.model.blocks.structure import Structure

_OVERLAP_WORK = 10_000  # past this effort NumPy assumes that two views overlap
_uploaded: "weakref.WeakValueDictionary[int, Resident]" = weakref.WeakValueDictionary()


class Resident:
    """A tensor that stays on whichever device uses it. `numpy.asarray` gives a copy of it.

    Its values never change, so it may be on several devices at once.
    """

    _lock = threading.Lock()
    _is_on_disk = False
    """Whether the host's copy is mapped from a file."""

    def __init__(self, home: str, array: Any) -> None:
        self.shape: Shape = array.shape
        self.dtype: DType = array.dtype
        self._copies = {home: array}
        self._signature: tuple[Shape, DType, tuple[str, ...]] = (self.shape, self.dtype, (home,))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def devices(self) -> tuple[str, ...]:
        """Where it is now: 'host', 'gpu0' and so on."""
        return self._signature[2]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InputError("a resident tensor can only be read through a copy")
        copies = self._copies
        return host_copy(copies[HOST if HOST in copies else min(copies)]).astype(
            dtype or self.dtype, copy=False
        )

    def item(self) -> Any:
        return np.asarray(self).item()

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __complex__(self) -> complex:
        return complex(np.asarray(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, (HOST, np.asarray(self))

    def __repr__(self) -> str:
        return f"<Resident {self.dtype}{list(self.shape)} on {', '.join(self.devices)}>"

    def _on(self, home: str) -> Any:
        if (array := (copies := self._copies).get(home)) is not None:
            return array
        if home == HOST:
            array = host_copy(copies[min(copies)])
        else:
            engine = this_machine().gpu(home)
            array = engine.empty(self.shape, self.dtype)
            engine.upload(self._on(HOST), array)
            _uploaded[id(self)] = self
        with self._lock:
            self._hold({home: array} | self._copies)
            return self._copies[home]

    def _leave(self, gpu: str) -> None:
        """A call that is using the copy there keeps it until it ends."""
        host = self._on(HOST)
        with self._lock:
            self._hold({HOST: host} | {at: x for at, x in self._copies.items() if at != gpu})

    def _wait_in(self, mapped: Array) -> None:
        """This copy on disk takes the place of any in host memory."""
        with self._lock:
            self._hold(self._copies | {HOST: mapped})
            self._is_on_disk = True

    def _forget_host(self) -> None:
        with self._lock:
            if others := {home: each for home, each in self._copies.items() if home != HOST}:
                self._hold(others)
                self._is_on_disk = False

    def _hold(self, copies: dict[str, Any]) -> None:
        """The dictionary is replaced, never changed, so that readers need no lock."""
        self._copies, self._signature = copies, (self.shape, self.dtype, tuple(sorted(copies)))


class Blocked:
    """What contraction needs of a `BlockTensor`: its structure, and its values end to end."""

    shape: Shape
    dtype: DType
    _structure: "Structure"
    _data: Any
    """A flat NumPy array or `Resident`, which is never written."""

    @classmethod
    def _make(cls, structure: "Structure", data: Any) -> Self:
        tensor = object.__new__(cls)
        tensor._structure, tensor._data = structure, data
        tensor.shape, tensor.dtype = structure.shape, data.dtype
        return tensor

    def _on_legs(self, legs: Sequence["Leg"]) -> Self:
        """With the same elements in other sectors. The last result is kept, for loops."""
        from hybridsched.model.blocks.packing import regroup

        kept = self.__dict__.get("_regrouped")
        if kept is None or kept._structure.legs != tuple(legs):
            structure, data = regroup(on_host(self._data), self._structure, legs)
            held = Resident(HOST, data) if isinstance(self._data, Resident) else data
            kept = self.__dict__["_regrouped"] = self._make(structure, held)
        return kept

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, (self._structure, self._data)


def is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, getattr(cupy, "ndarray", ()))


def as_operand(value: Any, owner: str) -> Any:
    if type(value) is np.ndarray or isinstance(value, Resident | Blocked) or is_cupy(value):
        return value
    if library_of(value.__class__):
        return imported([value], owner)[0]
    if isinstance(value, str | os.PathLike):
        raise InputError(f"{owner} is {value!r:.80}, not an array; hs.lazy opens a file by name")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{owner} is not an array: {error}") from None
    if not array.ndim and array.dtype == object and len(getattr(value, "shape", ())):
        raise InputError(f"{owner} must be a dense array, not of type {type(value).__name__}")
    return array


def as_operands(values: Sequence[Any]) -> list[Any]:
    return [as_operand(value, f"operand {i}") for i, value in enumerate(values)]


def signature(operand: Any) -> Hashable:
    """All that a plan depends on."""
    if isinstance(operand, Resident):
        return operand._signature
    if isinstance(operand, Blocked):
        return operand._structure.key, getattr(operand._data, "_signature", operand.dtype)
    if is_cupy(operand):
        return operand.shape, operand.strides, operand.dtype, operand.data.device_id
    return operand.shape, operand.strides, operand.dtype


def homes(operand: Any) -> tuple[str, ...]:
    if isinstance(operand, Resident):
        return operand.devices
    return (HOST,) if isinstance(operand, np.ndarray) else (f"gpu{operand.device.id}",)


def on_host(operand: Any) -> Array:
    if isinstance(operand, np.ndarray):
        return operand
    if isinstance(operand, Blocked):
        return np.asarray(operand)
    return operand._on(HOST) if isinstance(operand, Resident) else host_copy(operand)


def make_room(gpu: str) -> None:
    """For a GPU that has run out of memory: the residents that the host has too leave it."""
    for reference in _uploaded.valuerefs():
        if (resident := reference()) is not None and {gpu, HOST} <= set(resident.devices):
            resident._leave(gpu)
    this_machine().gpu(gpu).card.release_idle()


def may_arrive(nbytes: int, free_bytes: int) -> bool:
    """Residents never take a GPU's last memory, which streaming the others needs."""
    return nbytes <= free_bytes // 2


def reach(operand: Any, home: str, may_move: bool) -> Any:
    """The operand's array in `home` if it is there or may move there, else on the host."""
    if isinstance(operand, Resident) and (array := operand._copies.get(home)) is not None:
        return array
    if isinstance(operand, Resident) and may_move:
        if home != HOST and not may_arrive(
            operand.nbytes, this_machine().free_bytes(home, operand.nbytes)
        ):
            raise MemoryLimitError(f"{home} has no room for a resident of {operand.nbytes:,} bytes")
        return operand._on(home)
    if isinstance(operand, Resident | np.ndarray) or homes(operand) != (home,):
        return on_host(operand)
    return operand


def host_copy(array: Any) -> Array:
    """A new C-contiguous array in native byte order."""
    machine, dtype = this_machine(), array.dtype.newbyteorder("=")
    if not isinstance(array, np.ndarray):
        engine = machine.gpu(homes(array)[0])
        engine.wait_for_caller()
        copy = machine.pool.empty(array.shape, dtype, engine.pin)
        engine.download(array, copy)
    elif array.nbytes < POOLED_BYTES:
        copy = np.array(array, dtype, order="C")
    else:
        copy = machine.pool.empty(array.shape, dtype)
        host_memory.copy(copy, array, machine.cpu.team)
    return copy


def check_host_room(nbytes: int, owner: str) -> None:
    if nbytes >= POOLED_BYTES and nbytes > (free := this_machine().free_bytes(CPU, nbytes)):
        raise MemoryLimitError(f"{owner} needs {nbytes:,} bytes but host memory has {free:,}")


def make_resident(value: Any, device: str) -> Any:
    operand = as_operand(value, "the tensor")
    if isinstance(operand, Blocked):
        return operand._make(operand._structure, make_resident(operand._data, device))
    numeric_dtype(operand.dtype, "the tensor")
    gpu = this_machine().require_gpus()[0] if device == "gpu" else None
    if isinstance(operand, Resident):
        resident = operand
    elif isinstance(operand, np.ndarray):
        check_host_room(operand.nbytes, "a copy")
        resident = Resident(HOST, host_copy(operand))
    else:
        engine = this_machine().gpu(homes(operand)[0])
        engine.wait_for_caller()
        resident = Resident(homes(operand)[0], engine.clone(operand))
    if gpu and not gpu_supports(resident.dtype):
        raise InputError(f"a GPU cannot hold {resident.dtype}")
    if device == "cpu" or (gpu and resident.devices == (HOST,)):
        resident._on(gpu or HOST)
    return resident


def delivered(home: str | None, made: Any, out: Any = None) -> Any:
    """What a device made, as the kind of array that the caller expects; resident without a home."""
    if home is None:
        return Resident(homes(made)[0], made)
    if made is out:
        return out
    if home == HOST:
        return made if made.ndim else made[()]
    if not isinstance(made, np.ndarray):
        return made
    engine = this_machine().gpu(home)
    engine.wait_for_caller()
    result = engine.empty_for_caller(made.shape, made.dtype) if out is None else out
    engine.upload(made, result)
    return result


def folded(array: Any, axes: Term) -> Any:
    """The view with one axis for each label: diagonals taken, broadcast axes dropped."""
    shape, strides = fold(axes, array.shape, array.strides)
    if isinstance(array, np.ndarray):
        return as_strided(array, shape, strides)
    return type(array)(shape, array.dtype, array.data, strides)


def element_strides(shape: Shape, strides: Shape, dtype: DType) -> Shape | None:
    itemsize = dtype.itemsize
    if any(stride % itemsize and extent > 1 for extent, stride in zip(shape, strides)):
        return None
    return tuple([stride // itemsize if n > 1 else 0 for n, stride in zip(shape, strides)])


def overlaps(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray):
        return isinstance(b, np.ndarray) and np.may_share_memory(a, b, _OVERLAP_WORK)  # type: ignore[arg-type]
    return is_cupy(a) and is_cupy(b) and bool(sys.modules["cupy"].may_share_memory(a, b))

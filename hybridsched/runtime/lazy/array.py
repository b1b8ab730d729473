"""`Lazy`: an array that is described now and computed later."""

import itertools
import math
import os
import sys
import uuid
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybridsched.errors import InputError
from hybridsched.model.dtypes import DType, numeric_dtype
from hybridsched.model.filler import Filler
from hybridsched.model.network import Shape
from hybridsched.planning.formulas.formula import Applied, Mix, Product, Rule
from hybridsched.runtime.arrays import Blocked, as_operand
from hybridsched.storage import Stored, locate

_known: "weakref.WeakValueDictionary[Hashable, Lazy]" = weakref.WeakValueDictionary()
"""Equal expressions are one object for as long as one of them lives, and so run once."""
_serials, _process = itertools.count(), uuid.uuid4().hex[:16]


class Leaf(NamedTuple):
    """A NumPy, CuPy or Dask array, a `Resident` or a `Stored`."""

    value: Any


class Step(NamedTuple):
    """A lazy array with its inputs by token, so that a long chain pickles without recursion."""

    token: str
    what: Leaf | Rule
    shape: Shape
    dtype: DType
    inputs: tuple[str, ...]


class Lazy:
    """Made by `lazy`, and by `contract` with a lazy operand. It is a Dask collection.

    Lazy arrays of one shape can be added and subtracted, and each can be multiplied or divided by
    a number and conjugated.
    """

    __slots__ = ("__weakref__", "_inputs", "_task", "_token", "_what", "dtype", "shape")
    __array_ufunc__ = None  # so that NumPy's operators leave `array + lazy` to us

    def __init__(
        self,
        what: Leaf | Rule,
        shape: Shape,
        dtype: DType,
        inputs: tuple["Lazy", ...] = (),
        token: str | None = None,
    ) -> None:
        self._what, self._inputs = what, inputs
        self.shape, self.dtype = shape, dtype
        self._task: Any = None
        """In Dask's graph, once that has been asked for."""
        name = "array" if not inputs else "contract" if isinstance(what, Product) else "sum"
        name = what.work.name if isinstance(what, Applied) else name
        self._token = token or f"{name}-0{_process}{os.getpid():x}f{next(_serials):x}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def compute(self, out: Any = None, **options: Any) -> Any:
        """The values; the keywords are those of `hybridsched.compute`, or Dask's `scheduler`."""
        from hybridsched.runtime.lazy.running import compute

        return compute([self], [out], **options)[0]

    def persist(self, **options: Any) -> "Lazy":
        """Computed now, and kept with the devices that use it."""
        from hybridsched.runtime.lazy.running import persist

        return persist(self, **options)

    def visualize(self, filename: str | None = "mydask", **options: Any) -> Any:
        """`dask.visualize`, which needs Graphviz or ipycytoscape."""
        from dask.base import visualize

        return visualize(self, filename=filename, **options)

    def conj(self) -> "Lazy":
        return _mix(Mix((1,), True), self.dtype, self) if self.dtype.kind == "c" else self

    conjugate = conj

    def __add__(self, other: Any) -> "Lazy":
        return self if type(other) is int and other == 0 else _sum(self, other, 1)

    def __radd__(self, other: Any) -> "Lazy":
        return self if type(other) is int and other == 0 else _sum(other, self, 1)

    def __sub__(self, other: Any) -> "Lazy":
        return _sum(self, other, -1)

    def __rsub__(self, other: Any) -> "Lazy":
        return _sum(other, self, -1)

    def __neg__(self) -> "Lazy":
        if self.dtype.kind == "b":
            raise InputError("a boolean array has no negative")
        return _mix(Mix((-1,)), self.dtype, self)

    def __pos__(self) -> "Lazy":
        return self

    def __mul__(self, other: Any) -> "Lazy":
        if _is_number(other):
            return _mix(Mix((_plain(other),)), np.result_type(self.dtype, other), self)
        from hybridsched.runtime.lazy.products import scaled

        return scaled(self, lazy(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Lazy":
        if not _is_number(other) or other == 0:
            raise InputError(
                f"a lazy array can be divided by a number other than 0, not {other!r:.80}"
            )
        dtype = np.true_divide(np.empty(0, self.dtype), other).dtype
        return _mix(Mix((1 / _plain(np.result_type(dtype, float).type(other)),)), dtype, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.compute(), dtype)

    def __bool__(self) -> bool:
        raise InputError("a lazy array has no truth value until it is computed")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, ([each._step for each in in_order([self])],)

    def __repr__(self) -> str:
        return f"<Lazy {self.dtype}{list(self.shape)}>"

    @property
    def _step(self) -> Step:
        inputs = tuple([each._token for each in self._inputs])
        return Step(self._token, self._what, self.shape, self.dtype, inputs)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __dask_keys__(self) -> list[str]:
        return [self._token]

    def __dask_graph__(self) -> Any:
        return _collection().graph(self)

    def __dask_postcompute__(self) -> tuple[Any, tuple[()]]:
        return _collection().only, ()

    def __dask_postpersist__(self) -> tuple[Any, tuple[Any, ...]]:
        return _collection().rebuilt, (self._token, self.shape, self.dtype)

    @property
    def __dask_optimize__(self) -> Any:
        return _collection().fused

    @property
    def __dask_scheduler__(self) -> Any:
        return _collection().default_scheduler


def lazy(value: Any) -> Lazy:
    """A lazy array of an array, a memory map, a Dask array, a `Filler`, or a path to a file.

    Those are not read until it is computed. A path into .npy, HDF5 or Zarr is like "data.h5:/a".
    """
    if isinstance(value, Lazy):
        return value
    if isinstance(value, Filler):
        from hybridsched.runtime.lazy.filling import filled

        return filled(value)
    key: Hashable
    if isinstance(value, str | os.PathLike | Stored):
        value = key = value if isinstance(value, Stored) else locate(value)
    elif isinstance(value, Blocked):
        raise InputError("block tensors cannot be lazy; contract_many runs many of them at once")
    elif is_dask_array(value):
        if any(math.isnan(extent) for extent in value.shape):
            raise InputError("the Dask array's chunk sizes are unknown; call compute_chunk_sizes()")
        value = value.copy()  # assigning to a Dask array changes it in place
        key = value.name, id(value.dask)  # persisting keeps the name
    elif isinstance(value := as_operand(value, "the array"), np.ndarray):
        value = value.view()  # and so does setting a NumPy array's shape
        key = value.__array_interface__["data"][0], value.shape, value.strides, value.dtype
    else:
        key = id(value)
    dtype = numeric_dtype(value.dtype, "the array").newbyteorder("=")
    return interned(key, Leaf(value), tuple(map(int, value.shape)), dtype, ())


def is_dask_array(value: object) -> bool:
    module = sys.modules.get("dask.array")
    return module is not None and isinstance(value, getattr(module, "Array", ()))


def interned(
    key: Hashable, what: Leaf | Rule, shape: Shape, dtype: DType, inputs: tuple[Lazy, ...]
) -> Lazy:
    if (known := _known.get(key)) is None:
        known = _known[key] = Lazy(what, shape, dtype, inputs)
    return known


def in_order(roots: Sequence[Lazy]) -> list[Lazy]:
    """Each array that the roots need, once, after its inputs and depth first."""
    order, seen = [], set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        each, is_open = pending.pop()
        if is_open:
            order.append(each)
        elif each._token not in seen:
            seen.add(each._token)
            pending.append((each, True))
            pending += [(one, False) for one in reversed(each._inputs)]
    return order


def from_steps(steps: Iterable[Step]) -> dict[str, Lazy]:
    made: dict[str, Lazy] = {}
    for token, what, shape, dtype, inputs in steps:
        made[token] = Lazy(what, shape, dtype, tuple([made[each] for each in inputs]), token)
    return made


def _unpickled(steps: Sequence[Step]) -> Lazy:
    """With new tokens, since its arrays are copies and the originals may change."""
    made: dict[str, Lazy] = {}
    for token, what, shape, dtype, names in steps:
        inputs = tuple([made[each] for each in names])
        key = what, dtype, *[each._token for each in inputs]
        made[token] = (
            lazy(what.value)
            if isinstance(what, Leaf)
            else interned(key, what, shape, dtype, inputs)
        )
    return made[steps[-1].token]


def _collection() -> Any:
    from hybridsched.runtime.lazy import collection

    return collection


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | complex | np.number | np.bool_)


def _plain(number: Any) -> Any:
    """Python's numbers multiply without overflow or a loss of digits."""
    return number.item() if isinstance(number, np.generic) else number


def _mix(mix: Mix, dtype: DType, *inputs: Lazy) -> Lazy:
    terms = sorted(zip([each._token for each in inputs], map(repr, mix.factors)))
    return interned((mix.conjugates, dtype, *terms), mix, inputs[0].shape, dtype, inputs)


def _sum(first: Any, second: Any, sign: int) -> Lazy:
    one, other = lazy(first), lazy(second)
    pairs = (first, one), (second, other)
    dtype = np.result_type(*[x if _is_number(x) else each.dtype for x, each in pairs])
    if one.shape != other.shape:
        raise InputError(
            f"lazy arrays of shapes {one.shape} and {other.shape} cannot be added; "
            "contract can broadcast or transpose one of them"
        )
    if sign < 0 and dtype.kind == "b":
        raise InputError("boolean arrays cannot be subtracted")
    return _mix(Mix((1, sign)), dtype, one, other)

"""One product of a matrix with vectors: checked, and then sent the way that suits its operands."""

import functools
from typing import Any

import numpy as np

from hybridsched.api import contract, make_plan, put
from hybridsched.errors import ClusterError, InputError, MemoryLimitError
from hybridsched.linalg.calls import NO_LAZY_REPORT, apply, on_cluster
from hybridsched.linalg.settings import Settings
from hybridsched.linalg.vectors.block_sparse import Spmv
from hybridsched.linalg.vectors.hermitian import Symv
from hybridsched.model.dtypes import DType, working_dtype
from hybridsched.model.network import Shape
from hybridsched.model.panels import LOWER, PLAIN
from hybridsched.model.sparse import Pattern, Sparse
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Blocked, Resident, as_operand, delivered, on_host
from hybridsched.runtime.lazy.array import Lazy
from hybridsched.runtime.request import Options

_EQUATION = "...ij,...j->...i"
_ATTEMPTS = 3  # the roster may still list a worker whose death ended the group
_MOST_GROUPS = 16  # each takes a thread and some descriptors of every worker


def operand(value: Any, name: str) -> Any:
    if isinstance(value, Blocked):
        raise InputError(f"{name} is a BlockTensor; use hs.contract, or its to_dense()")
    return value if type(value) is Lazy else as_operand(value, name)


def dense_product(a: Any, x: Any, form: int, settings: Settings) -> Any:
    work = _dense_work(a.shape, a.dtype, x.shape, x.dtype, form)
    if (y := _by_group(a, a, x, form, settings)) is not None:
        return y
    return _general(a, x, work.value, settings) if form == PLAIN else apply(work, (a, x), settings)


def sparse_product(matrix: Sparse, x: Any, settings: Settings) -> Any:
    work = _sparse_work(matrix.pattern, x.shape, x.dtype)
    if type(x) is Lazy and not isinstance(matrix.data, Resident):  # its indices were checked now
        matrix = Sparse(matrix.pattern, *map(put, matrix[1:]))
    y = _by_group(matrix.data, matrix, x, None, settings)
    return apply(work, (*matrix[1:], x), settings) if y is None else y


def check_vectors(a: Shape, x: Shape) -> None:
    if not x or x[-1] != a[-1]:
        raise InputError(
            f"a has shape {a} and x has shape {x}: the last axis of x must have {a[-1]} entries"
        )


def check_matrices(a: Shape, form: int) -> None:
    if len(a) < 2 or (form != PLAIN and a[-1] != a[-2]):
        raise InputError(f"a must be a {'square ' * (form != PLAIN)}matrix, not of shape {a}")


@functools.lru_cache(maxsize=1024)
def _dense_work(a: Shape, a_dtype: DType, x: Shape, x_dtype: DType, form: int) -> Symv:
    check_matrices(a, form)
    check_vectors(a, x)
    try:
        batch = np.broadcast_shapes(a[:-2], x[:-1])
    except ValueError:
        raise InputError(
            f"a has shape {a} and x has shape {x}: "
            f"the batches {a[:-2]} and {x[:-1]} do not broadcast"
        ) from None
    return Symv(batch, a[-1], working_dtype(a=a_dtype, x=x_dtype), form == LOWER)


@functools.lru_cache(maxsize=1024)
def _sparse_work(pattern: Pattern, x: Shape, dtype: DType) -> Spmv:
    check_vectors(pattern.shape, x)
    return Spmv(pattern, x[:-1], working_dtype(a=pattern.dtype, x=dtype))


def _general(a: Any, x: Any, dtype: DType, settings: Settings) -> Any:
    """A contraction, since BLAS is at the memory's limit here."""
    options, cluster, report = settings
    device, limit = options.device, options.memory_limit
    if cluster is not None:
        y = on_cluster(settings, _EQUATION, a, x, dtype=dtype)
        return delivered(placement.result_home((a, x), None), y)
    if report is None:
        return contract(_EQUATION, a, x, dtype=dtype, device=device, memory_limit=limit)
    if Lazy in (type(a), type(x)):
        raise InputError(NO_LAZY_REPORT)
    plan = make_plan((_EQUATION, a, x), Options(dtype, "auto", device, limit), reused=False)
    y = plan(a, x)
    report(plan.report())
    return y


def _by_group(holder: Any, a: Any, x: Any, form: int | None, settings: Settings) -> Any:
    """A resident matrix is spread over the workers at its first product, and stays until it goes.

    None for any other, and for one that they have no room to keep.
    """
    if not (hasattr(settings.cluster, "_groups") and isinstance(holder, Resident)):
        return None
    if type(x) is Lazy or (form is not None and len(a.shape) > 2):
        return None
    from hybridsched.linalg.vectors.spread import Spread

    known, key = vars(holder).setdefault("_spreads", {}), (form, *settings[:2])
    for _ in range(_ATTEMPTS):
        if (spread := known.get(key, False)) is None:
            break
        if not spread or spread.group.closed:
            if sum(not each.closed for each in list(settings.cluster._groups)) >= _MOST_GROUPS:
                break
            spread = False
        try:
            spread = known[key] = spread or Spread(a, form, None, settings)
            return delivered(None, spread.multiply(on_host(x), settings.report))
        except MemoryLimitError:
            known[key] = None
        except ClusterError:  # we still have the values, for the workers that are left
            continue
    return None

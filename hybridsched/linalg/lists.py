"""Products of two lists of matrices: the small ones share launches, and large ones are routed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridsched.api import compute, contract
from hybridsched.backends.host_memory import Array
from hybridsched.cost.operation import HOST
from hybridsched.errors import InputError
from hybridsched.linalg import launches
from hybridsched.linalg.matrices import Matrices, first_true, split
from hybridsched.model.dtypes import DType, compute_dtype, gpu_supports
from hybridsched.runtime import placement
from hybridsched.runtime.arrays import Resident, delivered, homes, is_cupy, on_host
from hybridsched.runtime.lazy.array import Lazy
from hybridsched.runtime.machine import CPU, this_machine
from hybridsched.runtime.request import Options
from hybridsched.runtime.waiting import result_of

# Planning takes about a millisecond, in which one core or one block of a GPU does this much. A
# long sum would keep one of the block's threads for as long.
_ROUTED_MULTIPLY_ADDS, _ROUTED_DEPTH = 2**24, 2**13


def is_matrix_list(a: Any, b: Any) -> bool:
    """Nested lists of numbers are arrays, as they are to NumPy."""
    if not (isinstance(a, list | tuple) and isinstance(b, list | tuple)):
        return False
    return not (a or b) or any(getattr(x[0], "ndim", 0) == 2 for x in (a, b) if x)


def multiply_lists(
    a: Sequence[Any], b: Sequence[Any], out: Any, options: Options, cluster: Any
) -> list[Any]:
    if len(a) != len(b):
        raise InputError(f"a has {len(a):,} matrices but b has {len(b):,}")
    left, right = Matrices.checked(a, "a"), Matrices.checked(b, "b")
    if (wrong := first_true(left.shapes[1] != right.shapes[0])) is not None:
        x, y = left.items[wrong].shape, right.items[wrong].shape
        raise InputError(
            f"a[{wrong}] has shape {x} and b[{wrong}] has shape {y}: "
            f"rows of {x[1]} cannot multiply columns of {y[0]}"
        )
    targets = None if out is None else _checked_out(out, left, right)
    if not a:
        return [] if out is None else out
    dtype = _dtype(left, right, targets, options.dtype)
    if Lazy in left.kinds | right.kinds:
        made = [_product(x, y, None, dtype, options) for x, y in zip(left.items, right.items)]
        if out is None and cluster is None:
            return made
        lazies = [each for each in made if type(each) is Lazy]
        values = iter(compute(*lazies, cluster=cluster))
        results = [next(values) if type(each) is Lazy else each for each in made]
    elif cluster is not None:
        results = _on_cluster(left, right, cluster, replace(options, dtype=dtype))
    else:
        results = _in_process(left, right, targets, dtype, options)
        return results if out is None else out
    return results if out is None else _fill(out, results)


def _in_process(
    left: Matrices, right: Matrices, out: Matrices | None, dtype: DType, options: Options
) -> list[Any]:
    home, working = working_home(left.homes | right.homes, dtype, options), compute_dtype(dtype)
    goal = result_home([left, right]) if out is None else min(out.homes - {HOST}, default=HOST)
    shapes, depths = np.stack([left.shapes[0], right.shapes[1]]), left.shapes[1]
    # Results count while they wait for another dtype, another device or `out`.
    rooms = (working != dtype) + (out is not None or goal not in (None, home))
    needs = launches.staged_bytes(left, right, home, working)
    needs += rooms * shapes.prod(0) * working.itemsize
    budget = launch_budget(home, int(needs.sum()), options)
    work = shapes.prod(0, float) * np.maximum(depths, 1)
    is_routed = (work >= _ROUTED_MULTIPLY_ADDS) | (depths >= _ROUTED_DEPTH) | (needs > budget)

    def launch(positions: Array) -> list[Any]:
        views = launches.multiply(left, right, positions, home, dtype, goal or home)
        if out is not None:
            return _fill(out.take(positions), views)
        return views if goal else [Resident(home, each) for each in views]

    results: dict[int, Any] = {}
    for positions in rounds(np.flatnonzero(~is_routed), needs, budget):
        if len(positions) == len(needs):
            return launch(positions)
        results.update(zip(positions.tolist(), launch(positions)))
    for i in np.flatnonzero(is_routed).tolist():
        made = _product(left.items[i], right.items[i], out and out.items[i], dtype, options)
        results[i] = made if out or isinstance(made, Resident) else delivered(goal, made)
    return [results[i] for i in range(len(needs))]


def _product(a: Any, b: Any, out: Any, dtype: DType, options: Options) -> Any:
    device, limit = options.device, options.memory_limit
    return contract("ij,jk->ik", a, b, out=out, dtype=dtype, device=device, memory_limit=limit)


def rounds(positions: Array, needs: Array, budget: int) -> Iterator[Array]:
    """Runs of entries that fit the budget together."""
    ends, start, before = np.cumsum(needs[positions]), 0, 0
    while start < len(positions):
        stop = int(np.searchsorted(ends, before + budget, "right"))
        yield positions[start:stop]
        start, before = stop, ends[stop - 1]


def launch_budget(home: str, needed_bytes: int, options: Options) -> int:
    free = this_machine().free_bytes(CPU if home == HOST else home, needed_bytes)
    return placement.budget(free / 2, options.memory_limit)  # the rest is for the results


def working_home(places: set[str], dtype: DType, options: Options) -> str:
    """Small matrices are worked on where they lie, since moving them takes longer than that."""
    if options.device == "cpu":
        return HOST
    gpus = sorted(places - {HOST})
    if options.device == "gpu":
        gpus = gpus or [*this_machine().require_gpus()]
        if not gpu_supports(dtype):
            raise InputError(f"a GPU cannot compute in {dtype}")
    return gpus[0] if gpus and gpu_supports(dtype) else HOST


def result_home(lists: Sequence[Matrices]) -> str | None:
    """None for resident results."""
    if any(issubclass(kind, Resident) for each in lists for kind in each.kinds):
        return None
    return min({home for each in lists for home in each.homes} - {HOST}, default=HOST)


def _dtype(left: Matrices, right: Matrices, out: Matrices | None, wanted: DType | None) -> DType:
    """One for the whole batch."""
    given = [*left.dtypes, *right.dtypes, *(out.dtypes if out else ())]
    dtype = np.result_type(*given) if wanted is None else wanted.newbyteorder("=")
    for name, matrices in (("a", left), ("b", right)):
        if unfit := {x for x in matrices.dtypes if not np.can_cast(x, dtype, "same_kind")}:
            i, x = next((i, x.dtype) for i, x in enumerate(matrices.items) if x.dtype in unfit)
            raise InputError(f"{name}[{i}] is {x}, which dtype={dtype} cannot hold")
    if out and (unfit := {x for x in out.dtypes if not np.can_cast(dtype, x, "same_kind")}):
        i, x = next((i, x.dtype) for i, x in enumerate(out.items) if x.dtype in unfit)
        raise InputError(f"the results are {dtype}, which out[{i}]'s dtype {x} cannot hold")
    return dtype


def _checked_out(out: Any, left: Matrices, right: Matrices) -> Matrices:
    if not isinstance(out, list | tuple) or len(out) != len(left.items):
        raise InputError(f"out must be a list of {len(left.items):,} arrays, as a and b are")
    for number, each in enumerate(out):
        if not (each.flags.writeable if isinstance(each, np.ndarray) else is_cupy(each)):
            raise InputError(f"out[{number}] must be a NumPy or CuPy array that can be written")
    targets, shapes = Matrices.checked(out, "out"), np.stack([left.shapes[0], right.shapes[1]])
    if (i := first_true((targets.shapes != shapes).any(0))) is not None:
        wanted = tuple(shapes[:, i].tolist())
        raise InputError(f"out[{i}] has shape {out[i].shape} but its result has shape {wanted}")
    return targets


def _fill(out: Any, results: Sequence[Any]) -> Any:
    for target, result in zip(out, results):
        if isinstance(target, np.ndarray):
            target[...] = on_host(result)
        elif is_cupy(result) and homes(result) == homes(target):
            target[...] = result
        else:
            delivered(homes(target)[0], on_host(result), target)
    return out


def _on_cluster(left: Matrices, right: Matrices, cluster: Any, options: Options) -> list[Any]:
    """One job, whose matrices travel end to end."""
    flats = [np.concatenate([*map(on_host, x.items)], axis=None) for x in (left, right)]
    work = float((left.shapes.prod(0, float) * right.shapes[1]).sum())
    arguments = *flats, left.shapes, right.shapes, options
    job = cluster.call(
        _on_worker, *arguments, device=options.device, name="matmul", multiply_adds=work
    )
    results = _split(result_of(job), np.stack([left.shapes[0], right.shapes[1]]))
    goal = result_home([left, right])
    return results if goal == HOST else [delivered(goal, each) for each in results]


def _on_worker(a: Array, b: Array, a_shapes: Array, b_shapes: Array, options: Options) -> Array:
    results = multiply_lists(_split(a, a_shapes), _split(b, b_shapes), None, options, None)
    return np.concatenate(results, axis=None)


def _split(flat: Array, shapes: Array) -> list[Array]:
    return split(flat, [*zip(*shapes.tolist())])

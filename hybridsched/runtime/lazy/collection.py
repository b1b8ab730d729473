"""What makes a lazy array a Dask collection.

Its Dask graph has a task for each step, which `visualize` draws and any scheduler can run. Dask's
optimisation replaces those by one task that plans and routes them together.
"""

import contextlib
import operator
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.threaded
import numpy as np
from dask.core import flatten, get_dependencies
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef
from dask.utils import ensure_dict

from hybridsched.backends.host_memory import Array
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape
from hybridsched.runtime.lazy.array import Lazy, Leaf, Step, from_steps, in_order, lazy
from hybridsched.runtime.lazy.running import compute

default_scheduler = dask.threaded.get  # as for Dask arrays, so that both can be computed together


@dataclass(frozen=True, eq=False)
class _Evaluate:
    step: Step

    def __call__(self, *values: Any) -> Any:
        _, what, shape, dtype, _ = self.step
        if isinstance(what, Leaf):
            return what.value
        return compute([Lazy(what, shape, dtype, tuple(map(lazy, values)))], [None], cluster=False)[
            0
        ]

    def __dask_tokenize__(self) -> str:
        return self.step.token


@dataclass(frozen=True, eq=False)
class _EvaluateAll:
    steps: list[Step]
    tokens: list[str]

    def __call__(self) -> list[Any]:
        made = from_steps(self.steps)
        roots = [made[token] for token in self.tokens]
        with _own_cluster() as cluster:
            return compute(roots, [None] * len(roots), cluster=cluster)

    def __dask_tokenize__(self) -> list[str]:
        return self.tokens


def graph(root: Lazy) -> HighLevelGraph:
    tasks: dict[Any, Any] = {}
    for each in in_order([root]):
        if each._task is None:
            step = each._step
            each._task = Task(step.token, _Evaluate(step), *map(TaskRef, step.inputs))
        tasks[each._token] = each._task
    return HighLevelGraph({root._token: tasks}, {root._token: set()})


def fused(dsk: Mapping[Any, Any], keys: Any, **_: Any) -> HighLevelGraph:
    tasks, steps = dict[Any, Any](), dict[Any, Step]()
    for key, task in ensure_dict(dsk).items():
        if isinstance(function := getattr(task, "func", None), _Evaluate):
            steps[key] = function.step
        else:
            tasks[key] = task
    read = [x for task in tasks.values() for x in get_dependencies(steps, task=task)]
    tokens: list[Any] = [key for key in dict.fromkeys([*flatten([keys]), *read]) if key in steps]
    name = f"route-graph-0{uuid.uuid4().hex}"
    tasks[name] = Task(name, _EvaluateAll(_sorted(steps, tokens), tokens))
    for number, token in enumerate(tokens):
        tasks[token] = Task(token, operator.getitem, TaskRef(name), number)
    return HighLevelGraph({name: tasks}, {name: set()})


def only(results: Sequence[Any]) -> Any:
    """Without Dask's optimisation, a leaf arrives as it was given."""
    (value,) = results
    return (
        value if isinstance(value, np.ndarray | np.generic) else lazy(value).compute(cluster=False)
    )


def rebuilt(dsk: Mapping[Any, Any], token: str, shape: Shape, dtype: DType, **_: Any) -> Lazy:
    """After `dask.persist` the graph holds the values or a future, and after `optimize` tasks."""
    if hasattr(dsk[token], "dtype"):
        return lazy(dsk[token])
    import dask.array

    key: Any = (f"persisted-{token}", *[0] * len(shape))
    chunks = tuple((extent,) for extent in shape)
    return lazy(dask.array.Array({**dsk, key: Alias(key, token)}, key[0], chunks, dtype))


def store(array: Any, whole: Array) -> None:
    """Fill an array of this process from a Dask array, whose chunks may be on a cluster."""
    import dask.array
    from distributed import futures_of

    if not futures_of(array):
        dask.array.store(array, whole, lock=False, scheduler="threads")
        return
    array = array.persist()
    for region in dask.array.core.slices_from_chunks(array.chunks):
        whole[region] = array[region].compute()


def _sorted(steps: Mapping[str, Step], tokens: Sequence[str]) -> list[Step]:
    made = {token: Lazy(x.what, x.shape, x.dtype, (), token) for token, x in steps.items()}
    for token, step in steps.items():
        made[token]._inputs = tuple([made[each] for each in step.inputs])
    return [steps[each._token] for each in in_order([made[token] for token in tokens])]


@contextlib.contextmanager
def _own_cluster() -> Iterator[Any]:
    """On a worker, a connection to its cluster; the worker is meanwhile free for other tasks."""
    distributed = sys.modules.get("distributed")
    if distributed is None or not hasattr(distributed.worker.thread_state, "execution_state"):
        yield False
        return
    from hybridsched.runtime.connection import Connection

    with distributed.worker_client() as client, Connection(client) as connection:
        yield connection

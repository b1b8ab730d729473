"""Computes lazy arrays on the cluster that is open, or else in this process."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridsched.cost.operation import HOST
from hybridsched.errors import InputError
from hybridsched.runtime.arrays import Resident
from hybridsched.runtime.lazy.array import Lazy, lazy
from hybridsched.runtime.lazy.local import GraphPlan
from hybridsched.runtime.request import parse_host_limit, parse_options
from hybridsched.runtime.waiting import result_of

connections: list[Any] = []
"""Those that are open, the newest last."""


def compute(
    roots: Sequence[Lazy],
    outs: Sequence[Any],
    *,
    device: str = "auto",
    memory_limit: int | str | None = None,
    host_limit: int | str | None = None,
    cluster: Any = None,
    **for_dask: Any,
) -> list[Any]:
    if for_dask:
        ours = (device == "auto", memory_limit is None, host_limit is None, cluster is None)
        return _through_dask(roots, for_dask, all(ours) and all(out is None for out in outs))
    if (connection := _chosen(cluster)) is None:
        options = parse_options(None, "auto", device, memory_limit)
        return GraphPlan(roots, options, parse_host_limit(host_limit))._run(outs, None)
    limits = {"memory_limit": memory_limit, "host_limit": host_limit}
    values = result_of(connection.submit(*roots, out=outs, device=device, **limits))
    return [values] if len(roots) == 1 else list(values)


def persist(root: Lazy, **options: Any) -> Lazy:
    array, connection = np.asarray(root.compute(**options)), _chosen(options.get("cluster"))
    return lazy(connection.put(array) if connection else Resident(HOST, array))


def _chosen(cluster: Any) -> Any:
    if cluster is None:
        return connections[-1] if connections else None
    if cluster is not False and not hasattr(cluster, "call"):
        raise InputError(f"cluster must be a Cluster, a connection or False, not {cluster!r:.80}")
    return cluster or None


def _through_dask(roots: Sequence[Lazy], options: dict[str, Any], is_alone: bool) -> list[Any]:
    import dask.base

    if unknown := set(options) - {"scheduler", "optimize_graph", "num_workers"}:
        raise InputError(f"compute has no option {sorted(unknown)[0]!r}")
    if not is_alone:
        raise InputError(
            f"Dask's {sorted(options)[0]!r} cannot go with out, device, a limit or cluster; "
            "give device and memory_limit to contract"
        )
    return list(dask.base.compute(*roots, **options))

"""Tensor contraction networks on whichever of CPU and GPU finishes first.

The names in `__all__` are the public interface. The subpackages are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hybridsched.errors import (
    AccessError,
    ClusterError,
    DeviceError,
    HybridschedError,
    InputError,
    JobCancelledError,
    LimitError,
    MemoryLimitError,
    UnknownJobError,
)

if TYPE_CHECKING:
    from hybridsched import linalg
    from hybridsched.api import Plan, compute, contract, contract_many, plan, put
    from hybridsched.connecting import connect
    from hybridsched.cost.stencils import Stencil
    from hybridsched.decomposition import decompose
    from hybridsched.formats import load, load_graph, load_network, save, save_graph, save_network
    from hybridsched.interop.backend import adopt
    from hybridsched.interop.conventions import einsum, ncon, tensordot
    from hybridsched.interop.symmray_arrays import from_symmray, to_symmray
    from hybridsched.interop.tenpy_arrays import from_tenpy, to_tenpy
    from hybridsched.model.blocks.legs import Leg
    from hybridsched.model.filler import Filler
    from hybridsched.model.singular import SingularError
    from hybridsched.model.task import Task
    from hybridsched.runtime.arrays import Resident
    from hybridsched.runtime.blocks.compression import compress
    from hybridsched.runtime.blocks.factorisations import eigh, qr, svd
    from hybridsched.runtime.blocks.lanczos import lanczos
    from hybridsched.runtime.blocks.tensor import BlockTensor
    from hybridsched.runtime.cluster import Cluster
    from hybridsched.runtime.groups.group import Group
    from hybridsched.runtime.groups.member import Member
    from hybridsched.runtime.lazy.array import Lazy, lazy
    from hybridsched.runtime.lazy.local import GraphPlan
    from hybridsched.runtime.loop import Loop
    from hybridsched.runtime.own_tasks.summing import sum_tasks
    from hybridsched.runtime.timeline import Timeline
    from hybridsched.simulation import simulate

__version__ = "0.1.0"
__all__ = [
    "AccessError",
    "BlockTensor",
    "Cluster",
    "ClusterError",
    "DeviceError",
    "Filler",
    "GraphPlan",
    "Group",
    "HybridschedError",
    "InputError",
    "JobCancelledError",
    "Lazy",
    "Leg",
    "LimitError",
    "Loop",
    "Member",
    "MemoryLimitError",
    "Plan",
    "Resident",
    "SingularError",
    "Stencil",
    "Task",
    "Timeline",
    "UnknownJobError",
    "adopt",
    "compress",
    "compute",
    "connect",
    "contract",
    "contract_many",
    "decompose",
    "eigh",
    "einsum",
    "from_symmray",
    "from_tenpy",
    "lanczos",
    "lazy",
    "linalg",
    "load",
    "load_graph",
    "load_network",
    "ncon",
    "plan",
    "put",
    "qr",
    "save",
    "save_graph",
    "save_network",
    "simulate",
    "sum_tasks",
    "svd",
    "tensordot",
    "to_symmray",
    "to_tenpy",
]

# Loaded on first use: the planner takes about as long to import as NumPy, and Dask far longer.
_MODULES = {
    **dict.fromkeys(("Plan", "compute", "contract", "contract_many", "plan", "put"), "api"),
    **dict.fromkeys(("eigh", "qr", "svd"), "runtime.blocks.factorisations"),
    **dict.fromkeys(("load", "load_network", "save", "save_network"), "formats"),
    **dict.fromkeys(("from_symmray", "to_symmray"), "interop.symmray_arrays"),
    **dict.fromkeys(("from_tenpy", "to_tenpy"), "interop.tenpy_arrays"),
    **dict.fromkeys(("einsum", "ncon", "tensordot"), "interop.conventions"),
    "adopt": "interop.backend",
    **dict.fromkeys(("load_graph", "save_graph"), "formats"),
    "Cluster": "runtime.cluster",
    "connect": "connecting",
    "BlockTensor": "runtime.blocks.tensor",
    **dict.fromkeys(("Lazy", "lazy"), "runtime.lazy.array"),
    "GraphPlan": "runtime.lazy.local",
    "Timeline": "runtime.timeline",
    "simulate": "simulation",
    "Leg": "model.blocks.legs",
    "Loop": "runtime.loop",
    "Resident": "runtime.arrays",
    "compress": "runtime.blocks.compression",
    "lanczos": "runtime.blocks.lanczos",
    "Filler": "model.filler",
    "Group": "runtime.groups.group",
    "Stencil": "cost.stencils",
    "decompose": "decomposition",
    "Member": "runtime.groups.member",
    "SingularError": "model.singular",
    "Task": "model.task",
    "sum_tasks": "runtime.own_tasks.summing",
}
# What cotengra and opt_einsum look up in a backend beside contractions. They are not public.
_PASSED_ON = "abs array log10 matmul max multiply reshape stack sum transpose"


def __getattr__(name: str) -> Any:
    if name == "linalg":
        return importlib.import_module("hybridsched.linalg")
    if name in _PASSED_ON.split():
        return importlib.import_module("hybridsched.interop.backend").passed_on(name)
    if name not in _MODULES:
        raise AttributeError(f"module 'hybridsched' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"hybridsched.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

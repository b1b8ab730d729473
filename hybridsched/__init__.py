"""Tensor contraction networks on whichever of CPU and GPU finishes first.

The names in `__all__` are the public interface. The subpackages are private.
"""

from typing import TYPE_CHECKING, Any

from hybridsched.api import Plan, contract, plan, put
from hybridsched.errors import (
    ClusterError,
    DeviceError,
    HybridschedError,
    InputError,
    JobCancelledError,
    MemoryLimitError,
)
from hybridsched.runtime.arrays import Resident

if TYPE_CHECKING:
    from hybridsched.runtime.cluster import Cluster, connect

__version__ = "0.1.0"
__all__ = [
    "Cluster",
    "ClusterError",
    "DeviceError",
    "HybridschedError",
    "InputError",
    "JobCancelledError",
    "MemoryLimitError",
    "Plan",
    "Resident",
    "connect",
    "contract",
    "plan",
    "put",
]


def __getattr__(name: str) -> Any:
    if name in ("Cluster", "connect"):  # these import Dask, which takes half a second
        from hybridsched.runtime import cluster

        return getattr(cluster, name)
    raise AttributeError(f"module 'hybridsched' has no attribute {name!r}")

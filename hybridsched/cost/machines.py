"""A machine that is described rather than found: some like hosts, and what joins them."""

from dataclasses import dataclass

from hybridsched.cost.profile import Profile


@dataclass(frozen=True)
class MachineProfile:
    name: str
    hosts: int
    is_cluster: bool
    """Otherwise the work stays in one process."""
    cpu: Profile
    """Of all the cores of a host."""
    memory_bytes: int
    gpus: int
    """Of each host."""
    gpu: Profile | None
    gpu_memory_bytes: int
    network_bytes_per_s: float | None = None
    peer_bytes_per_s: float | None = None
    scheduler_s: float | None = None
    """Where these three are None, they are what a real cluster assumes."""
    price_per_hour: float | None = None
    """Of each host."""

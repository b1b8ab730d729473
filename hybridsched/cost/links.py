"""What it costs to bring an array that one device holds within another's reach."""

from hybridsched.cost.profile import Device, Profile

_ASKING_S = 1e-3  # one worker's request to another, and the answer


def peer_bytes_per_s(profile: Profile) -> float | None:
    """For a real GPU, its rate over PCIe. NVLink is quicker, but is not measured."""
    return profile.link.upload_pinned.rate if profile.link else None


def are_peers(one: Device, other: Device) -> bool:
    """Whether a copy between two GPUs can pass host memory by."""
    return bool(one.peer_bytes_per_s and other.peer_bytes_per_s) and one.host == other.host


def peer_s(nbytes: int, holder: Device, reader: Device) -> float:
    assert holder.peer_bytes_per_s and reader.peer_bytes_per_s
    rate = min(holder.peer_bytes_per_s, reader.peer_bytes_per_s)
    return _ASKING_S * bool(reader.dispatch_s) + nbytes / rate


def to_host_s(nbytes: int, holder: Device, on_gpu: bool, reader: Device) -> float:
    """Into the reader's host memory: over PCIe, then through shared memory or the network."""
    link = holder.profile.link
    seconds = link.download(nbytes) if link and on_gpu else 0.0
    if holder.name != reader.name and reader.dispatch_s:
        seconds += _ASKING_S
    if holder.host != reader.host:
        seconds += nbytes / min(
            filter(None, (holder.remote_bytes_per_s, reader.remote_bytes_per_s))
        )
    return seconds

"""The keywords that all of `linalg`'s factorisations, solves and vector products take."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hybridsched.errors import InputError
from hybridsched.runtime.report import Report
from hybridsched.runtime.request import Options, parse_options

OnReport = Callable[[Report], object] | None


class Settings(NamedTuple):
    options: Options
    cluster: Any
    """None for this process."""
    report: OnReport


_DEFAULT = Settings(Options(), None, None)


def parse_settings(device: Any, memory_limit: Any, cluster: Any, report: Any) -> Settings:
    if memory_limit is cluster is report is None and type(device) is str and device == "auto":
        return _DEFAULT
    if not (report is None or callable(report)):
        raise InputError(f"report must be a function, not {type(report).__name__}")
    options = parse_options(None, "auto", device, memory_limit)
    return Settings(options, checked_cluster(cluster), report)


def checked_cluster(cluster: Any) -> Any:
    """None for this process."""
    if cluster is None or cluster is False:
        return None
    if not (hasattr(cluster, "submit") and hasattr(cluster, "put")):  # as no Dask client has
        raise InputError(f"cluster must be a Cluster or a connection, not {cluster!r:.80}")
    return cluster

"""The keywords that all of `linalg`'s factorisations, solves and vector products take."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hybridsched.checks import check_callback, checked_cluster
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
    check_callback(report, "report")
    options = parse_options(None, "auto", device, memory_limit)
    return Settings(options, checked_cluster(cluster), report)

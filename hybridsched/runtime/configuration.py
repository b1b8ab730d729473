"""Our part of Dask's configuration, and mutual TLS between a scheduler and its workers."""

import contextlib
import ipaddress
import os
import socket
import ssl
from pathlib import Path
from typing import Any

import dask.config
import psutil
from dask.utils import parse_timedelta

from hybridsched.errors import InputError

CA_FILE, CLUSTER_FILE = "ca.pem", "cluster.pem"
SERVICE_MARK = "hybridsched-service"
"""In the metadata of a service's scheduler."""


def section(name: str) -> dict[str, Any]:
    """`hybridsched.NAME` from Dask's YAML files and DASK_HYBRIDSCHED__NAME__* variables."""
    found = dask.config.get(f"hybridsched.{name}", None) or {}
    if not isinstance(found, dict):
        raise InputError(f"hybridsched.{name} in Dask's configuration must be a mapping")
    return {str(key).replace("-", "_"): x for key, x in found.items() if x is not None}


def seconds(value: Any, name: str) -> float:
    with contextlib.suppress(KeyError, IndexError, TypeError, AttributeError, ValueError):
        if (parsed := parse_timedelta(value)) >= 0:
            return float(parsed)
    raise InputError(f"{name} must be seconds, or like '10ms', '5m' or '30d', not {value!r:.80}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def address_of(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise InputError(f"the host {host!r:.80} has no IPv4 address: {error}") from None


def reachable_address(listening: str) -> str:
    """Where other hosts reach a process that listens there, which may be on every interface."""
    if listening != "0.0.0.0":
        return listening
    cards = psutil.net_if_addrs().values()
    own = [x.address for card in cards for x in card if x.family == socket.AF_INET]
    outward = [address for address in own if not is_loopback(address)] or ["127.0.0.1"]
    with contextlib.suppress(InputError):
        if len(outward) > 1 and (named := address_of(socket.gethostname())) in outward:
            return named
    return outward[0]


def has_tls() -> bool:
    return bool(dask.config.get("distributed.comm.tls.ca-file", None))


def use_tls(folder: Path) -> None:
    """For this process and for those that it starts."""
    ca, own = folder.absolute() / CA_FILE, folder.absolute() / CLUSTER_FILE
    for file in (ca, own):
        if not os.access(file, os.R_OK):
            raise InputError(
                f"{file} is missing or cannot be read; `hybridsched credentials` creates it"
            )
    try:
        ssl.create_default_context(cafile=ca).load_cert_chain(own)
    except OSError as error:
        raise InputError(f"the certificates in {folder} are damaged: {error}") from None
    settings = {f"tls.{role}.cert": str(own) for role in ("scheduler", "worker", "client")}
    for key, value in {**settings, "tls.ca-file": str(ca), "require-encryption": True}.items():
        dask.config.set({(key := f"distributed.comm.{key}"): value})
        os.environ[f"DASK_{key.upper().replace('.', '__').replace('-', '_')}"] = str(value)

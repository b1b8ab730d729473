"""Adds this host's workers to a scheduler that runs already."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

from distributed.comm.addressing import get_address_host_port
from distributed.utils import get_ip

from hybridsched.errors import ClusterError, InputError
from hybridsched.runtime import configuration
from hybridsched.runtime.connection import Connection
from hybridsched.runtime.launcher import Workers

_PATIENCE_S = 300.0
_SETTINGS = {"credentials", "host", "patience", "trusted_network"}


def join(
    workers: Workers,
    address: str,
    host: str | None,
    credentials: Path | None,
    is_trusted: bool,
    tell: Callable[[list[str]], None],
) -> None:
    """Until the cluster closes. A service's workers start again when they or the service end.

    What is not given comes from `hybridsched.worker` in Dask's configuration.
    """
    settings = configuration.section("worker")
    if unknown := settings.keys() - _SETTINGS:
        raise InputError(f"hybridsched.worker.{min(unknown).replace('_', '-')} is not a setting")
    credentials, host = credentials or settings.get("credentials"), host or settings.get("host")
    patience_s = configuration.seconds(settings.get("patience", _PATIENCE_S), "patience")
    if not workers.specs:
        raise InputError("there is no worker to start")
    address = _secured(address, credentials)
    with Connection(address) as connection:  # one clear error, and not one from each worker
        service = connection.client.get_metadata([configuration.SERVICE_MARK], None)
    host = configuration.reachable_address(configuration.address_of(host or _toward(address)))
    is_trusted = is_trusted or settings.get("trusted_network") is True
    is_trusted = is_trusted or bool(service and service["is_trusted"])
    if not (configuration.is_loopback(host) or address.startswith("tls://") or is_trusted):
        raise InputError(
            f"without TLS, anyone who reaches {host} could run code in these workers; "
            "join a scheduler at tls://, or give --trusted-network"
        )
    try:
        prefix = f"{socket.gethostname()}-{os.getpid()}-"
        tell(workers.start(address, host, prefix, for_service=bool(service)))
        if not service:
            workers.wait()
            return
        workers.keep(patience_s)
        raise ClusterError(f"the workers could not join {address} again for {patience_s:g} s")
    finally:
        workers.stop()


def _secured(address: str, credentials: Path | str | None) -> str:
    protocol, _, place = address.strip().rpartition("://")
    if protocol.lower() in ("http", "https"):
        raise InputError(
            f"{address} is the service's address for users; workers join its scheduler, "
            "which `hybridsched serve` prints: tcp://HOST:8786 or tls://HOST:8786"
        )
    if credentials and protocol in ("", "tls"):
        configuration.use_tls(Path(credentials).expanduser())
        return f"tls://{place}"
    if credentials:
        raise InputError(f"credentials are for a tls:// address, not for {address}")
    if protocol == "tls" and not configuration.has_tls():
        raise InputError(f"{address} needs --credentials: a copy of the service's worker folder")
    return address.strip()


def _toward(address: str) -> str:
    host, port = get_address_host_port(address)
    return "127.0.0.1" if configuration.is_loopback(host) else str(get_ip(host, port))

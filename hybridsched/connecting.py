"""`connect`: to a service over HTTP, or to a Dask scheduler."""

import os
from typing import TYPE_CHECKING, Any

from hybridsched.errors import InputError

if TYPE_CHECKING:
    from hybridsched.remote.connection import ServiceConnection
    from hybridsched.runtime.connection import Connection


def connect(
    address: Any,
    timeout: float = 10.0,
    *,
    token: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
) -> "Connection | ServiceConnection":
    """Use a service, like 'http://127.0.0.1:8787', or a running Dask cluster.

    A service may need a `token`, and the `ca_file` that signed its certificate. A cluster is an
    address like 'tcp://127.0.0.1:8786', a Dask cluster or a client; plain Dask workers become
    devices too, if they have hybridsched installed.
    """
    if isinstance(address, str) and address.strip().lower().startswith(("http://", "https://")):
        from hybridsched.remote.connection import ServiceConnection

        return ServiceConnection(address, timeout, token, ca_file)
    if token is not None or ca_file is not None:
        raise InputError("token and ca_file are for a service, whose address starts with https://")
    from hybridsched.runtime.connection import Connection

    return Connection(address, timeout)

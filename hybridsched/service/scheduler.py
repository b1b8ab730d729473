"""Dask's scheduler as a service needs it: behind the gate, and with bounded memory."""

import secrets
import socket
import ssl
from typing import Any

import dask.config
from distributed import Scheduler
from distributed.scheduler import DEFAULT_EXTENSIONS
from distributed.spans import SpansSchedulerExtension

from hybridsched.errors import ClusterError, InputError
from hybridsched.model.units import KIB, MIB
from hybridsched.remote.link import MOST_QUERY_BYTES
from hybridsched.runtime import configuration
from hybridsched.service import certificates, tokens
from hybridsched.service.access import Gate
from hybridsched.service.settings import Settings

_CONFIG = {
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.idle-timeout": None,
    "distributed.scheduler.no-workers-timeout": None,
    "distributed.scheduler.dashboard.tasks.task-stream-length": 1000,
    "distributed.admin.log-length": 1000,
}


class ServiceScheduler(Scheduler):
    """It sets this process's Dask configuration. It listens for HTTP as soon as it is made."""

    def __init__(self, settings: Settings) -> None:
        users = _secure(settings)
        host = configuration.address_of(settings.host)
        self.own_address = configuration.reachable_address(host)
        _check_free(host, settings.port, "--port")
        _check_free(host, settings.http_port, "--http-port")
        if settings.port and settings.port == settings.http_port:
            raise InputError(f"--port and --http-port are both {settings.port}")
        _configure()
        super().__init__(
            host=host,
            port=settings.port,
            protocol="tls" if users else "tcp",
            dashboard_address=f"{host}:{settings.http_port}",
            extensions=DEFAULT_EXTENSIONS | {"spans": _NoSpans},
        )
        self.gate = self.http_server.request_callback = Gate(self.http_application, settings, users)
        self.http_server.conn_params.chunk_size = MIB
        self.http_server.conn_params.max_header_size = MOST_QUERY_BYTES + 64 * KIB
        shown = self.own_address if host == "0.0.0.0" else settings.host
        self.url = f"http{'s' * bool(users)}://{shown}:{self.service_ports['dashboard']}"
        self._mark = {"is_trusted": settings.trusted_network}

    async def listen(self, *arguments: Any, **keywords: Any) -> None:
        """Without a default, Dask learns its address through a socket toward a public one."""
        self.set_metadata([configuration.SERVICE_MARK], self._mark)  # starting clears any earlier
        await super().listen(*arguments, default_host=self.own_address, **keywords)


class _NoSpans(SpansSchedulerExtension):
    """Dask's would keep a group of tasks for every job that there has been."""

    def observe_tasks(self, *_: Any, **__: Any) -> dict[Any, Any]:
        return {}

    def heartbeat(self, *_: Any, **__: Any) -> None:
        pass


def _secure(settings: Settings) -> tokens.Tokens | None:
    folder = settings.credentials_folder
    if settings.credentials is None and not folder.exists():
        if configuration.is_loopback(settings.host) or settings.trusted_network:
            return None
        raise InputError(
            f"to listen on {settings.host!r:.80} the service needs tokens and TLS: run "
            f"`hybridsched credentials`, which makes {folder}, or give --trusted-network"
        )
    configuration.use_tls(folder / certificates.WORKER_FOLDER)
    server = folder / certificates.SERVER_FILE
    try:
        ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(server)
    except OSError as error:
        raise InputError(f"{server} holds no certificate with its key: {error}") from None
    dask.config.set(
        {"distributed.scheduler.dashboard.tls": {"cert": str(server), "key": None, "ca-file": None}}
    )
    return tokens.Tokens(folder)


def _configure() -> None:
    routes, bokeh = "distributed.scheduler.http.routes", "distributed.scheduler.dashboard"
    signed = {"sign_sessions": True, "secret_key": secrets.token_hex(32).encode()}
    application = dask.config.get(f"{bokeh}.bokeh-application") | signed
    # The proxy would let any user reach any port of the workers' hosts.
    kept = [each for each in dask.config.get(routes) if each != "distributed.http.proxy"]
    dask.config.set({**_CONFIG, routes: kept, f"{bokeh}.bokeh-application": application})


def _check_free(host: str, port: int, option: str) -> None:
    """Dask would move its dashboard to another port, where no client looks."""
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        why = str(error.strerror).partition(" (")[0]
        raise ClusterError(f"cannot listen on {host}:{port} ({option}): {why}") from None

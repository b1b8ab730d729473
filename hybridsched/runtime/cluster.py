"""A cluster that runs on this machine."""

import contextlib
import logging
import os
import socket
from collections.abc import Sequence
from typing import Any

import dask.config
from distributed import LocalCluster

from hybridsched.checks import whole
from hybridsched.errors import ClusterError
from hybridsched.runtime.connection import Connection
from hybridsched.runtime.launcher import Workers, check_protocol

_DASHBOARD_PORT = 8787
_SCHEDULER_CONFIG = {
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.no-workers-timeout": "10s",  # fail, not hang, when all workers are lost
}


class Cluster(Connection):
    """A Dask scheduler, its dashboard and workers on this machine.

    By default there is a worker for each GPU, and CPU workers for the other cores. `gpus` is a
    count or a list of positions. `profiles` is a folder with `cpu.yaml` or `gpu.yaml`. Dask runs
    any code that a client sends, so give a `host` other than the default only on a trusted network.
    The `protocol` is "tcp" or, with Dask's UCX package, "ucx".
    """

    def __init__(
        self,
        cpu_workers: int | None = None,
        gpus: int | Sequence[int] | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        dashboard_port: int | None = None,
        profiles: str | os.PathLike[str] | None = None,
        protocol: str = "tcp",
    ) -> None:
        check_protocol(protocol)
        workers = Workers(cpu_workers, gpus, profiles)
        whole(port, "port", 0, 65535)
        whole(dashboard_port or 0, "dashboard_port", 0, 65535)
        self._open(workers, protocol, host, port, dashboard_port)

    def _open(
        self,
        workers: Workers,
        protocol: str,
        host: str,
        port: int = 0,
        dashboard_port: int | None = None,
        has_pages: bool = True,
    ) -> None:
        self._workers, self._has_pages = workers, has_pages
        if dashboard_port is None:
            dashboard_port = _DASHBOARD_PORT if _is_free(host, _DASHBOARD_PORT) else 0
        workers.launch(protocol, host)
        try:
            with dask.config.set(_SCHEDULER_CONFIG):
                self._scheduler = LocalCluster(
                    n_workers=0,
                    host=host,
                    protocol=protocol,
                    scheduler_port=port,
                    dashboard_address=f"{host}:{dashboard_port}",
                    scheduler_kwargs={"dashboard": has_pages},
                    silence_logs=logging.ERROR,
                )
        except BaseException as error:
            workers.stop(0.0)
            if not isinstance(error, OSError | RuntimeError):
                raise
            raise ClusterError(f"no scheduler could start on {host}:{port}: {error}") from None
        try:
            workers.start(self._scheduler.scheduler_address, host)
            super().__init__(self._scheduler.scheduler_address)
        except BaseException:
            self._stop()
            raise
        self._gpu_problem = workers.gpu_problem

    def _add_pages(self) -> None:
        """The dashboard's, if it opened without: Bokeh takes as long as Dask to load."""
        if not self._has_pages:
            from distributed.dashboard.scheduler import connect

            server: Any = self._scheduler.scheduler
            self._has_pages = True
            server.loop.add_callback(connect, server.http_application, server.http_server, server)

    def _stop(self) -> None:
        try:
            self._workers.stop()
        finally:
            self._scheduler.close()


def _is_free(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_server((host, port)):
        return True
    return False

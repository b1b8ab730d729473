"""The operator's commands: `serve`, `worker` and `credentials`."""

import contextlib
import getpass
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hybridsched.cli import output
from hybridsched.cli.options import CpuWorkers, Gpus, Json
from hybridsched.importing import importing
from hybridsched.runtime.report import table

if TYPE_CHECKING:
    from hybridsched.service.server import Started

State = Annotated[
    Path | None, typer.Option(help="Where jobs are kept; by default ~/.local/state/hybridsched.")
]
Credentials = Annotated[Path | None, typer.Option(help="A folder; by default STATE/credentials.")]
Profiles = Annotated[Path | None, typer.Option(help="A folder of worker profiles.")]
Trusted = Annotated[
    bool, typer.Option("--trusted-network", help="Let anyone on the network run any code here.")
]
Names = list[str] | None


def serve(
    host: Annotated[str | None, typer.Option(help="Where to listen; by default 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Of Dask's scheduler; by default 8786.")] = None,
    http_port: Annotated[
        int | None, typer.Option(help="Of the API and the dashboard; by default 8787.")
    ] = None,
    state: State = None,
    cpu_workers: CpuWorkers = None,
    gpus: Gpus = None,
    profiles: Profiles = None,
    root: Annotated[
        list[Path] | None, typer.Option(help="A folder whose files jobs may name. Repeatable.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(help="For all running jobs; by default half of the host's.")
    ] = None,
    retention: Annotated[
        str | None, typer.Option(help="How long ended jobs are kept; by default 30d.")
    ] = None,
    credentials: Credentials = None,
    trusted_network: Trusted = False,
    json: Json = False,
) -> None:
    """Start the job service: scheduler, dashboard, HTTP API and this host's workers."""
    from hybridsched.service.settings import read_settings

    settings = read_settings(
        host=host,
        port=port,
        http_port=http_port,
        state=state,
        cpu_workers=cpu_workers,
        gpus=gpus,
        profiles=profiles,
        roots=root or None,
        memory=memory,
        retention=retention,
        credentials=credentials,
        trusted_network=trusted_network or None,
    )

    def tell(started: "Started") -> None:
        _tell_systemd()
        dashboard = f"{started.url}/jobs"
        if json:
            where = {"dashboard_link": dashboard, "state": str(settings.state)}
            output.print_json({**started._asdict(), **where})
            return
        rows = [("dashboard", dashboard), ("scheduler", started.scheduler)]
        rows += [("state", str(settings.state)), ("workers", ", ".join(started.workers) or "none")]
        rows += [("no GPU", started.gpu_problem)] if started.gpu_problem else []
        print(table(("service", started.url), rows), flush=True)

    with importing():
        from hybridsched.service import server

    server.serve(settings, tell)


def worker(
    address: Annotated[str, typer.Argument(help="The scheduler, such as tcp://127.0.0.1:8786.")],
    cpu_workers: CpuWorkers = None,
    gpus: Gpus = None,
    host: Annotated[
        str | None, typer.Option(help="Where others reach these; by default toward the scheduler.")
    ] = None,
    profiles: Profiles = None,
    credentials: Annotated[
        Path | None, typer.Option(help="A copy of the service's credentials/worker folder.")
    ] = None,
    trusted_network: Trusted = False,
    json: Json = False,
) -> None:
    """Join a service or a cluster with this host's GPUs and cores, until it closes or Ctrl-C."""
    from hybridsched.runtime.joining import join
    from hybridsched.runtime.launcher import Workers

    def tell(names: list[str]) -> None:
        _tell_systemd()
        if json:
            output.print_json({"scheduler": address, "workers": names})
        else:
            print(f"joined {address}: {', '.join(names)}", flush=True)

    join(Workers(cpu_workers, gpus, profiles), address, host, credentials, trusted_network, tell)


def credentials(
    user: Annotated[Names, typer.Option(help="Give this user a new token. Repeatable.")] = None,
    admin: Annotated[Names, typer.Option(help="The same, for one who sees all jobs.")] = None,
    revoke: Annotated[Names, typer.Option(help="End this user's token.")] = None,
    host: Annotated[
        Names, typer.Option(help="A name or address by which users reach the service. Repeatable.")
    ] = None,
    state: State = None,
    credentials: Credentials = None,
    json: Json = False,
) -> None:
    """Create a service's certificates and its users' tokens. What exists is kept."""
    from hybridsched.runtime.configuration import CA_FILE
    from hybridsched.service import certificates, tokens
    from hybridsched.service.settings import read_settings

    folder = read_settings(state=state, credentials=credentials).credentials_folder
    users = dict.fromkeys(user or (), False) | dict.fromkeys(admin or (), True)
    is_first = not (folder / tokens.FILE).exists()
    if not users and is_first:
        users = {getpass.getuser(): True}
    tokens.check_users(folder, users, revoke or ())
    hosts = certificates.create(folder, host or ())
    issued = tokens.issue(folder, users, revoke or ())
    if is_first and not json:
        output.note("a service that is running stays open to everyone until it is restarted")
    ca_file, for_workers = str(folder / CA_FILE), str(folder / certificates.WORKER_FOLDER)
    if json:
        paths = {"folder": str(folder), "ca_file": ca_file, "worker_folder": for_workers}
        output.print_json({**paths, "hosts": hosts, "tokens": issued})
        return
    rows = [("for users", ca_file), ("for workers", for_workers), ("names", ", ".join(hosts))]
    print(table(("credentials", str(folder)), rows))
    if issued:
        rows = [(name + " (admin)" * users[name], token) for name, token in issued.items()]
        print(f"\n{table(('user', 'token, which is shown only now'), rows)}")


def _tell_systemd() -> None:
    """A unit of Type=notify counts as started only now. An @ marks an abstract socket."""
    if place := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.sendto(b"READY=1", f"\0{place[1:]}" if place.startswith("@") else place)

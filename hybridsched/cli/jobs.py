"""The commands for jobs on a service."""

import datetime
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import hybridsched as hs
from hybridsched.cli import output, results
from hybridsched.cli.options import Device, Json, Limit, Optimize, Out
from hybridsched.errors import InputError
from hybridsched.model.units import format_bytes, format_seconds
from hybridsched.runtime.report import printable, table

if TYPE_CHECKING:
    from hybridsched.remote.connection import ServiceConnection
    from hybridsched.remote.job import ServiceJob

Id = Annotated[str, typer.Argument(help="As `submit` and `jobs` print it.")]
Url = Annotated[str | None, typer.Option(help="The service; by default http://127.0.0.1:8787.")]
Token = Annotated[
    str | None, typer.Option(help="Other users can see a flag; prefer Dask's configuration.")
]
CaFile = Annotated[Path | None, typer.Option(help="The service's ca.pem.")]

_SHOWN_BYTES = 2**20


def submit(
    file: Annotated[Path, typer.Argument(help="A network or graph file: .npz, .json or .yaml.")],
    name: Annotated[str | None, typer.Option(help="By default the file's.")] = None,
    priority: Annotated[int, typer.Option(help="Among your own jobs, highest first.")] = 0,
    key: Annotated[
        str | None, typer.Option(help="A repeat with this key makes no new job.")
    ] = None,
    by_path: Annotated[
        bool, typer.Option("--by-path", help="The service reads the tensors' files itself.")
    ] = False,
    device: Device = "auto",
    memory_limit: Limit = None,
    optimize: Optimize = "auto",
    url: Url = None,
    token: Token = None,
    ca_file: CaFile = None,
    json: Json = False,
) -> None:
    """Send a job to a service, and print its id."""
    if not file.is_file():
        raise InputError(f"{file} is a folder" if file.is_dir() else f"there is no file {file}")
    with _connect(url, token, ca_file) as service:
        job = service.submit_file(
            file,
            optimize=optimize,
            device=device,
            memory_limit=memory_limit,
            name=name,
            priority=priority,
            key=key,
            by_path=by_path,
        )
    if json:
        output.print_json(job._info)
    else:
        output.note(f"{job._info['status']}: {service.address}/job?id={job.id}")
        print(job.id)


def jobs(
    id: Annotated[str | None, typer.Argument(help="Show this job, with its routes.")] = None,
    status: Annotated[
        str | None, typer.Option(help="queued, running, finished, failed or cancelled.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="By default 50, and all in JSON.")] = None,
    url: Url = None,
    token: Token = None,
    ca_file: CaFile = None,
    json: Json = False,
) -> None:
    """List your jobs on a service, the newest first."""
    with _connect(url, token, ca_file) as service:
        limit = 50 if limit is None and not json else limit
        found = service.jobs(status, limit) if id is None else [service.job(id)]
        infos = [job._info for job in found]
        if json:
            output.print_json(infos if id is None else infos[0])
            return
        head = ("id", "name", "user", "priority", "submitted", "status", "")
        print(table(head, list(map(_row, infos))))
        if id is not None and (report := found[0].report()).operands:
            print(f"\n{report}")


def result(
    id: Id,
    out: Out = None,
    number: Annotated[int, typer.Option(help="Which of a graph's results, from 0.")] = 0,
    url: Url = None,
    token: Token = None,
    ca_file: CaFile = None,
    json: Json = False,
) -> None:
    """Wait for a job, and print or save its result. Ctrl-C leaves the job running."""
    if out is not None:
        results.check_writable(results.file_of(out))
    with _connect(url, token, ca_file) as service:
        job = service.job(id)
        with output.progress_bar() as update:
            while not job.wait(0.5):
                update(job._info["progress"])
        said = job._said(number)
        if (count := len(job._info["results"])) > 1:
            output.note(f"the job has {count} results, and this is number {number}; see --number")
        value = job._value(number) if said["nbytes"] <= _SHOWN_BYTES else None
        if out is not None:
            _save(job, number, out)
    if json:
        shown = None if value is None else results.for_json(value)
        output.print_json({**job._info, "result": shown, "out": out and str(out)})
        return
    size = f"result: {said['dtype']}{said['shape']}, {format_bytes(said['nbytes'])}"
    print(size if value is None else results.for_text(value))
    if out is not None:
        print(f"saved to {out}")


def cancel(
    id: Id, url: Url = None, token: Token = None, ca_file: CaFile = None, json: Json = False
) -> None:
    """Cancel a job. One that has ended stays as it is."""
    with _connect(url, token, ca_file) as service:
        (job := service.job(id)).cancel()
    if json:
        output.print_json(job._info)
    else:
        print(f"{job.id}: {job._info['status']}")


def delete(
    id: Id, url: Url = None, token: Token = None, ca_file: CaFile = None, json: Json = False
) -> None:
    """Cancel a job, and remove it and its results from the service."""
    with _connect(url, token, ca_file) as service:
        (job := service.job(id)).delete()
    if json:
        output.print_json({"id": job.id, "deleted": True})
    else:
        print(f"{job.id}: deleted")


def _connect(url: str | None, token: str | None, ca_file: Path | None) -> "ServiceConnection":
    from hybridsched.remote.connection import ServiceConnection

    return ServiceConnection(url, token=token, ca_file=ca_file)


def _save(job: "ServiceJob", number: int, out: Path) -> None:
    """A dense result is never held in memory."""
    kind = job._said(number)["format"]
    if results.is_kept_as(out, kind):
        if kind == "npy":
            results.note_dense(out)
        job.download(out, number)
    elif kind == "npz":
        results.save(out, job._value(number))
    else:
        with tempfile.TemporaryDirectory(".part", ".", results.file_of(out).parent) as folder:
            job.download(file := Path(folder, "result.npy"), number)
            hs.lazy(file).compute(out, cluster=False, device="cpu")


def _row(info: dict[str, Any]) -> tuple[object, ...]:
    submitted = datetime.datetime.fromtimestamp(info["submitted_at"]).strftime("%Y-%m-%d %H:%M:%S")
    notes = [f"{info['progress']:.0%}"] if info["status"] == "running" else []
    if info["problem"]:
        notes.append(printable(info["problem"]["message"]))
    if info["waits_for"]:
        notes.append(f"waits for {info['waits_for']}")
    elif info["left_s"] is not None:
        notes.append(f"{format_seconds(info['left_s'])} left")
    if info["actual_s"] is not None:
        notes.append(f"took {format_seconds(info['actual_s'])}")
    start = (info[key] for key in ("id", "name", "user", "priority"))
    return (*start, submitted, info["status"], ", ".join(notes))

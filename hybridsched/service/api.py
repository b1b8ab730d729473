"""The HTTP API."""

import base64
import functools
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import hybridsched
from hybridsched.errors import ClusterError, HybridschedError, InputError, UnknownJobError
from hybridsched.model.units import MIB
from hybridsched.service.intake import Intake
from hybridsched.service.jobs import Jobs
from hybridsched.service.problems import ConflictError, problem_of, refusal, status_of
from hybridsched.service.records import (
    ENDED,
    Detail,
    JobInfo,
    Problem,
    ServiceInfo,
    Status,
    Viewer,
)
from hybridsched.service.requests import Choices
from hybridsched.service.state import ITEM_BYTES, State, result_name

_JOBS = "/api/v1/jobs"
_EVENT_S = 0.5
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_SUBMISSION = {"description": "A network or graph file: .npz, JSON or YAML.", "content": _BINARY}
_KEY, _KEY_LETTERS = "Idempotency-Key", 2400  # 200 letters of UTF-8, percent-encoded
_PARAMETERS = [
    *(
        {"name": name, "in": "query", "schema": schema}
        for name, schema in Choices.model_json_schema()["properties"].items()
    ),
    {"name": _KEY, "in": "header", "schema": {"type": "string", "maxLength": _KEY_LETTERS}},
]


class Reply(JobInfo):
    values: list[str] | None = Field(
        None, description="If asked for, and if they are small: each result's file in base64."
    )


class Health(BaseModel):
    status: Literal["ok", "degraded"] = Field(description="Degraded while the disk refuses writes.")


class _File(FileResponse):
    chunk_size = MIB


def make_app(
    state: State, jobs: Jobs, intake: Intake, describe: Callable[[Viewer], ServiceInfo]
) -> FastAPI:
    """It expects the `viewer` in each request's scope."""
    app = FastAPI(
        title="hybridsched",
        version=hybridsched.__version__,
        docs_url=None,  # those pages load scripts from the internet
        redoc_url=None,
        redirect_slashes=False,
        responses={x: {"model": Problem, "description": "A refusal"} for x in ("4XX", "5XX")},
        generate_unique_id_function=lambda route: route.name,
    )
    _report_problems(app, str(state.folder))

    def reply(info: JobInfo, with_values: bool, status: int = 200) -> Response:
        values = None
        if with_values and info.results and sum(x.nbytes for x in info.results) <= ITEM_BYTES:
            items = [state.item(info.id, result_name(i)) for i in range(len(info.results))]
            if all(isinstance(item, bytes) for item in items):
                values = [base64.b64encode(item).decode() for item in items]  # type: ignore[arg-type]
        text = Reply.model_construct(**vars(info), values=values).model_dump_json()
        return Response(text, status, media_type="application/json")

    @app.post(
        _JOBS,
        status_code=201,
        response_model=Reply,
        responses={200: {"model": Reply, "description": "The job that the key made before"}},
        openapi_extra={"parameters": _PARAMETERS, "requestBody": {"required": True, **_SUBMISSION}},
    )
    async def submit(request: Request) -> Response:
        """The job is on the disk when this answers. A repeat with the same key makes no second."""
        choices, key = _choices(request["query_string"]), request.headers.get(_KEY)
        if key is not None and not 0 < len(key) <= _KEY_LETTERS:
            raise InputError(f"{_KEY} must have 1 to {_KEY_LETTERS} letters")
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise InputError("send the file itself as the body, as `curl --data-binary @FILE` does")
        length = request.headers.get("content-length", "")
        nbytes = int(length) if length.isdecimal() and len(length) < 30 else None
        info, is_new = await intake.submit(
            request["viewer"], choices, request.stream(), nbytes, key
        )
        return reply(info, choices.values, 201 if is_new else 200)

    @app.get(_JOBS + "/{id}", response_model=Reply)
    async def inspect_job(
        request: Request,
        id: str,
        wait: Annotated[float, Query(ge=0, le=60, description="Seconds, for its end.")] = 0,
        values: bool = False,
    ) -> Response:
        return reply(await jobs.wait(request["viewer"], id, wait), values)

    @app.get(_JOBS)
    async def list_jobs(
        request: Request,
        status: Status | None = None,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        before: Annotated[str | None, Query(description="The last id of the page before.")] = None,
    ) -> list[JobInfo]:
        """The newest first."""
        return jobs.page(request["viewer"], status, limit, before)

    @app.get(
        _JOBS + "/{id}/events",
        response_class=Response,
        responses={200: {"content": {"text/event-stream": {}}}},
    )
    async def follow_job(request: Request, id: str) -> Response:
        """Server-sent events, each with the job as JSON: twice a second, until it has ended."""

        async def events(info: JobInfo) -> AsyncIterator[str]:
            yield f"data: {info.model_dump_json()}\n\n"
            while info.status not in ENDED:
                try:
                    info = await jobs.wait(request["viewer"], id, _EVENT_S)
                except UnknownJobError:
                    return
                yield f"data: {info.model_dump_json()}\n\n"

        first, headers = jobs.info(request["viewer"], id), {"Cache-Control": "no-store"}
        return StreamingResponse(events(first), headers=headers, media_type="text/event-stream")

    @app.get(_JOBS + "/{id}/detail")
    async def job_detail(request: Request, id: str) -> Detail:
        """Its steps, its tasks with their routes and reasons, and its timeline."""
        return await jobs.detail(request["viewer"], id)

    @app.get(
        _JOBS + "/{id}/results/{number}",
        response_class=Response,
        responses={200: {"content": _BINARY}},
    )
    async def download(request: Request, id: str, number: int) -> Response:
        """A .npy file or, of a block tensor, a .npz. Numbers start at 0. Large ones take ranges."""
        if (info := jobs.info(request["viewer"], id)).status != "finished":
            why = f": {info.problem.message}" if info.problem else ""
            raise ConflictError(f"job {id} has no result; its status is {info.status}{why}")
        if not 0 <= number < len(info.results):
            raise UnknownJobError(f"job {id} has results 0 to {len(info.results) - 1} only")
        name = f"{id}-{number}.{info.results[number].format}"
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        item = state.item(id, result_name(number))
        if isinstance(item, Path) and not item.is_file():
            raise ClusterError(f"the result of job {id} is missing from the service's disk")
        kind: Any = _File if isinstance(item, Path) else Response
        return kind(item, headers=headers, media_type="application/octet-stream")

    @app.post(_JOBS + "/{id}/cancel")
    async def cancel(request: Request, id: str) -> JobInfo:
        """A job that has ended stays as it is."""
        return await jobs.cancel(request["viewer"], id)

    @app.delete(_JOBS + "/{id}", status_code=204)
    async def delete(request: Request, id: str) -> None:
        """Cancels it, and removes its record and its files."""
        await jobs.delete(request["viewer"], id)

    @app.get("/api/v1/service")
    async def service(request: Request) -> ServiceInfo:
        """Who you are, the devices and the limits."""
        return describe(request["viewer"])

    @app.head("/health", include_in_schema=False)
    @app.get("/health", openapi_extra={"security": []})
    async def health() -> Health:
        return Health(status="degraded" if state.database.problem else "ok")

    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}, {}]
    return app


@functools.lru_cache(maxsize=64)
def _choices(query: bytes) -> Choices:
    """FastAPI's own reading would take an eighth of a small job's time."""
    try:
        return Choices.model_validate(dict(QueryParams(query)))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


def _report_problems(app: FastAPI, private: str) -> None:
    """Every refusal is a `Problem`."""

    @app.exception_handler(Exception)
    @app.exception_handler(HybridschedError)
    async def ours(_: Request, error: Exception) -> Response:
        return refusal(status_of(error), problem_of(error, private))

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        name, is_unknown = str(first["loc"][-1]), first["type"] == "extra_forbidden"
        why = f"there is no option {name!r:.80}" if is_unknown else f"{name}: {first['msg']}"
        return refusal(422, problem_of(InputError(why)))

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        problem = problem_of(InputError(f"{error.detail}; /openapi.json lists the routes"))
        return refusal(error.status_code, problem, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def lost(*_: object) -> Response:
        return refusal(408, problem_of(InputError("the upload stopped before its end")))

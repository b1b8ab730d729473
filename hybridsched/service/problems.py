"""The service's own errors, and how any error is told to a client."""

from collections.abc import Mapping

from starlette.responses import Response

from hybridsched import errors
from hybridsched.service.records import Problem


class ConflictError(errors.InputError):
    """The request does not go with what the service has."""


class QueueFullError(errors.LimitError):
    """A user has too many jobs that have not ended."""


class StorageError(errors.ClusterError):
    """The state cannot be written."""


_STATUS: dict[type[BaseException], int] = {
    QueueFullError: 429,
    errors.LimitError: 413,
    errors.AccessError: 403,
    errors.UnknownJobError: 404,
    ConflictError: 409,
    errors.InputError: 422,
    StorageError: 507,
}


def status_of(error: BaseException) -> int:
    return next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)


def problem_of(error: BaseException, private: str = "") -> Problem:
    """Under the name of the nearest public error, and without the `private` folder's path."""
    public = (x for x in type(error).__mro__ if getattr(errors, x.__name__, None) is x)
    kind = next(public, None)
    message = str(error) if kind else f"{type(error).__name__}: {error}"
    message = message.replace(private, "STATE") if private else message
    text = message[:2000].encode(errors="backslashreplace").decode()
    return Problem(error=(kind or errors.ClusterError).__name__, message=text)


def refusal(status: int, problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    return Response(problem.model_dump_json(), status, headers, "application/json")

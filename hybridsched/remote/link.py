"""HTTP requests to a service, repeated while it restarts."""

import contextlib
import getpass
import itertools
import json
import math
import os
import ssl
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from http.client import BadStatusLine
from typing import Any

import urllib3
from urllib3.exceptions import HTTPError, LocationValueError, SSLError

from hybridsched import errors
from hybridsched.errors import ClusterError, HybridschedError, InputError, LimitError
from hybridsched.model.units import MIB
from hybridsched.runtime import configuration
from hybridsched.runtime.request import parse_amount

DEFAULT_URL = "http://127.0.0.1:8787"
MOST_QUERY_BYTES = MIB
"""An explicit path of about 40,000 steps."""
_PATIENCE_S, _ANSWER_S, _LONGEST_PAUSE_S = 120.0, 120.0, 1.0
_OVERDUE_S = 2.0  # for an answer that was asked for at the deadline
_BUSY = (502, 503, 504)
_PAGES = ("/status", "/jobs", "/job", "/devices", "/timeline", "/predictions", "/routes", "/api/v1")


class _Unanswered(ClusterError):
    pass


class Link:
    """Thread-safe. What is not given comes from `hybridsched.client` in Dask's configuration."""

    def __init__(
        self,
        url: str | None,
        timeout: float,
        token: str | None,
        ca_file: str | os.PathLike[str] | None,
    ) -> None:
        settings = configuration.section("client")
        place = _parsed(str(url or settings.get("url", DEFAULT_URL)))
        self._prefix = (place.path or "").rstrip("/")
        for page in _PAGES:  # people paste the link that their browser shows
            self._prefix = self._prefix.removesuffix(page)
        self.url = f"{place.scheme}://{place.netloc}{self._prefix}"
        self._connect_s = parse_amount(timeout, "timeout") or None
        self._patience_s = configuration.seconds(settings.get("patience", _PATIENCE_S), "patience")
        self._headers = {"X-Hybridsched-User": urllib.parse.quote(_user(settings))}
        tls: dict[str, Any] = {}
        if place.scheme == "https":
            tls["ssl_context"] = _context(ca_file or settings.get("ca_file"))
            token = token or settings.get("token")
        elif token and not configuration.is_loopback(place.host or ""):
            raise InputError(f"a token goes only to an https:// address, not to {self.url}")
        if token and not ((token := str(token).strip()).isascii() and token.isprintable()):
            raise InputError("the token has letters that no token has")
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._pool = urllib3.connection_from_url(self.url, maxsize=32, retries=False, **tls)
        self.is_closed = False

    def greet(self) -> Any:
        """What the service says of itself. One that has just been started may not listen yet."""
        deadline = time.monotonic() + (self._connect_s or 0.0)
        while True:
            try:
                with contextlib.suppress(_Unanswered):
                    self._open("GET", "/health", answer_s=self._connect_s).release_conn()
                break
            except (HTTPError, OSError) as error:
                is_shut = isinstance(error.__cause__, ConnectionRefusedError)
                if not is_shut or time.monotonic() >= deadline:
                    why = self._why(error)
                    raise ClusterError(f"no service answers at {self.url}: {why}") from None
                time.sleep(0.1)
        return self.call("GET", "/api/v1/service")

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        *,
        body: Callable[[], Any] | None = None,
        headers: Mapping[str, str] | None = None,
        extra_s: float = 0.0,
        deadline: float | None = None,
    ) -> Any:
        """The JSON of the answer. The request must do no harm if it arrives twice."""
        if query := {key: value for key, value in (query or {}).items() if value is not None}:
            path = f"{path}?{urllib.parse.urlencode(query, errors='backslashreplace')}"
        if len(path) > MOST_QUERY_BYTES:
            raise LimitError(
                f"the options take {len(path):,} bytes but may take {MOST_QUERY_BYTES:,}; "
                "give optimize='greedy' in place of a path"
            )
        for attempt in self._attempts(deadline):
            left_s = math.inf if deadline is None else max(deadline - time.monotonic(), 0.0)
            answer_s = min(_ANSWER_S + extra_s, left_s + _OVERDUE_S)
            with attempt:
                data = self._open(method, path, body and body(), headers, answer_s).data
                break
        try:
            return json.loads(data) if data else None
        except ValueError:
            raise self._stranger() from None

    def glance(self, path: str, query: Mapping[str, Any] | None = None) -> Any:
        """One short attempt at a GET, for a display that must not wait for a restart."""
        try:
            return self.call("GET", path, query, deadline=time.monotonic())
        except TimeoutError as error:
            raise ClusterError(str(error)) from None

    def chunks(self, path: str, start: int, end: int) -> Iterator[bytes]:
        """Of a file that never changes, up to its `end`. It goes on where it was cut off."""
        while start < end:
            before = start
            for attempt in self._attempts(None):
                with attempt:
                    asked = {"Range": f"bytes={start}-"} if start else {}
                    with self._open("GET", path, None, asked, _ANSWER_S) as response:
                        if response.status != 206:
                            response.read(start)
                        for chunk in response.stream(MIB):
                            start += len(chunk)
                            yield chunk
                    if start != end:
                        raise ClusterError(f"the result has {start:,} bytes, not {end:,}")
                if start > before:
                    break

    def close(self) -> None:
        self.is_closed = True
        self._pool.close()

    def _attempts(
        self, deadline: float | None
    ) -> Iterator[contextlib.AbstractContextManager[None]]:
        """Each swallows a failure to reach the service, until that has lasted too long."""
        failures: list[tuple[float, Exception]] = []

        @contextlib.contextmanager
        def attempt() -> Iterator[None]:
            try:
                yield
            except (HTTPError, ConnectionError, _Unanswered) as error:
                failures.append((time.monotonic(), error))

        for count in itertools.count():
            if self.is_closed:
                raise ClusterError(f"the connection to {self.url} is closed")
            yield attempt()
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"{self.url} does not answer")
            if time.monotonic() - failures[0][0] >= self._patience_s:
                raise ClusterError(
                    f"the service at {self.url} has not answered for {self._patience_s:g} s: "
                    f"{self._why(failures[-1][1])}; the jobs that it accepted go on when it is back"
                )
            time.sleep(min(0.05 * count, _LONGEST_PAUSE_S))

    def _open(
        self,
        method: str,
        path: str,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        answer_s: float | None = None,
    ) -> urllib3.BaseHTTPResponse:
        response = self._pool.urlopen(
            method,
            self._prefix + path,
            body,
            {**self._headers, **(headers or {})},
            # urllib3 sends the body under the limit for connecting.
            timeout=urllib3.Timeout(connect=answer_s if body else self._connect_s, read=answer_s),
            redirect=False,
            preload_content=path == "/health",
        )
        if response.status < 300:
            return response
        data = response.data
        if response.status in _BUSY:
            raise _Unanswered("it is starting or stopping")
        try:
            problem = json.loads(data)
            raise error_of(problem)
        except (KeyError, TypeError, json.JSONDecodeError, UnicodeError):
            raise self._stranger(f": it answered {response.status} {response.reason}") from None

    def _stranger(self, why: str = "") -> ClusterError:
        return ClusterError(f"{self.url} is no hybridsched service{why}")

    def _why(self, error: BaseException) -> str:
        cause = error.__cause__ or next((x for x in error.args if isinstance(x, OSError)), error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"its certificate is not trusted ({cause.verify_message.rstrip('.')}); "
                "give its ca.pem as the CA file, and use a name that the certificate has"
            )
        if any(type(each) is BadStatusLine for each in error.args):
            return "it does not speak HTTP; give the dashboard's port, not the scheduler's"
        why = getattr(cause, "strerror", None) or str(cause)
        is_cut = isinstance(cause, ConnectionResetError) and self.url.startswith("http:")
        if is_cut or isinstance(error, SSLError):
            return f"{why}; a service with tokens is at https://, and any other at http://"
        return why


def error_of(problem: Mapping[str, str]) -> HybridschedError:
    kind: Any = vars(errors).get(problem["error"])
    is_ours = isinstance(kind, type) and issubclass(kind, HybridschedError)
    error: HybridschedError = (kind if is_ours else ClusterError)(problem["message"])
    return error


def _parsed(url: str) -> urllib3.util.Url:
    text = url.strip()
    with contextlib.suppress(LocationValueError):
        place = urllib3.util.parse_url(text if "://" in text else f"http://{text}")
        if place.scheme in ("http", "https") and place.host:
            return place
    raise InputError(f"a service's address is like {DEFAULT_URL}, not {url!r:.80}")


def _user(settings: Mapping[str, Any]) -> str:
    """A service without tokens shares its devices by this name."""
    with contextlib.suppress(OSError, KeyError):
        return str(settings.get("user") or getpass.getuser())
    return ""


def _context(ca_file: Any) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file and os.path.expanduser(ca_file))
    except OSError as error:
        raise InputError(f"the CA file {ca_file} cannot be read: {error.strerror}") from None

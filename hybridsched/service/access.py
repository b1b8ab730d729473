"""The gate through which every HTTP request passes: to the API, to Dask's pages or to a refusal."""

import functools
import html
import urllib.parse
import weakref
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from tornado import httputil, iostream, routing

from hybridsched.errors import AccessError, ClusterError
from hybridsched.runtime.configuration import is_loopback
from hybridsched.service.asgi import Exchange
from hybridsched.service.problems import problem_of, refusal
from hybridsched.service.records import Viewer
from hybridsched.service.settings import Settings
from hybridsched.service.tokens import Tokens

_VIEWER, _USER, _COOKIE = "X-Hybridsched-Viewer", "X-Hybridsched-User", "hybridsched-token"
_FORM_BYTES = 4096
_ADMIN_PAGES = ("/info", "/exceptions", "/individual-exceptions", "/hardware")
"""Of Dask's: they show all users' errors and the logs, or run benchmarks on every worker."""
_NO_TOKEN = (
    "this service needs a valid token; its operator makes one with `hybridsched credentials`"
)
_LOGIN_PAGE = """<!doctype html><meta charset="utf-8"><title>hybridsched</title>
<link rel="icon" href="data:,">
<form method="post" action="/login" style="font: 16px sans-serif; margin: 20vh auto; width: 24em">
<p>This service needs your token.</p><input type="hidden" name="next" value="{next}">
<input type="password" name="token" aria-label="Token" size="30" autofocus> <button>Open</button>
</form>"""


def viewer_of(headers: Mapping[str, str]) -> Viewer:
    """Of a request that has passed the gate."""
    role, _, name = headers[_VIEWER].partition(" ")
    return Viewer(urllib.parse.unquote(name), role == "admin")


class Gate(routing.Router):
    """Without `tokens`, everyone is an administrator and may give any name."""

    def __init__(self, pages: routing.Router, settings: Settings, tokens: Tokens | None) -> None:
        self._pages, self._tokens = pages, tokens
        self._allowed_hosts = {host.lower() for host in settings.allowed_hosts}
        self._takes_any_host = tokens is not None or not is_loopback(settings.host)
        self._holders = weakref.WeakKeyDictionary[iostream.IOStream, tuple[str, Viewer]]()
        self.api: ASGIApp | None = None
        """None while the service starts or stops."""

    def find_handler(
        self, request: httputil.HTTPServerRequest, **_: Any
    ) -> httputil.HTTPMessageDelegate | None:
        path, headers = request.path, request.headers
        is_api = path.startswith("/api/") or path in ("/openapi.json", "/health")
        viewer = self._viewer(request)
        if path != "/health" and (answer := self._stopped(request, viewer, is_api)):
            return Exchange(answer, request)
        if self.api is None:
            problem = problem_of(ClusterError("the service is starting or stopping"))
            return Exchange(refusal(503, problem, {"Retry-After": "1"}), request)
        if is_api:
            return Exchange(self.api, request, viewer=viewer)
        assert viewer is not None
        # Bokeh copies a request's headers and cookies into the page, and signs them.
        for secret in ("Authorization", "Cookie"):
            headers.pop(secret, None)
        request.cookies.clear()
        role = "admin" if viewer.is_admin else "user"
        headers[_VIEWER] = f"{role} {urllib.parse.quote(viewer.name)}"
        request.connection.set_max_body_size(_FORM_BYTES)  # type: ignore[union-attr]
        return self._pages.find_handler(request)

    async def expel(self) -> None:
        """Close the sockets, open pages' among them, whose token has been revoked."""
        if self._tokens is None:
            return
        viewers = {token: self._tokens.viewer(token) for token, _ in set(self._holders.values())}
        for stream, (token, viewer) in list(self._holders.items()):
            if viewers[token] != viewer:
                stream.close()

    def _viewer(self, request: httputil.HTTPServerRequest) -> Viewer | None:
        if self._tokens is None:
            name = urllib.parse.unquote(request.headers.get(_USER, ""))[:100]
            return Viewer(name or "anonymous", True)
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            token = httputil.parse_cookie(request.headers.get("Cookie", "")).get(_COOKIE, "")
        if viewer := self._tokens.viewer(token):
            self._holders[request.connection.stream] = token, viewer  # type: ignore[union-attr]
        return viewer

    def _stopped(
        self, request: httputil.HTTPServerRequest, viewer: Viewer | None, is_api: bool
    ) -> ASGIApp | None:
        if why := self._why_foreign(request):
            return refusal(403, problem_of(AccessError(why)))
        if self._tokens is None:
            return None
        if request.path == "/login" and request.method == "POST":
            return functools.partial(_log_in, self._tokens)
        if not is_api and "token" in request.query_arguments:
            query = urllib.parse.parse_qsl(request.query)
            rest = urllib.parse.urlencode([pair for pair in query if pair[0] != "token"])
            target = f"{request.path}?{rest}".removesuffix("?")
            return _welcome(self._tokens, dict(query).get("token", ""), target)
        if viewer is not None:
            if viewer.is_admin or not request.path.startswith(_ADMIN_PAGES):
                return None
            return refusal(403, problem_of(AccessError("this page is for administrators")))
        if not is_api and "text/html" in request.headers.get("Accept", ""):
            return _login_page(request.uri or "/")
        return refusal(401, problem_of(AccessError(_NO_TOKEN)), {"WWW-Authenticate": "Bearer"})

    def _why_foreign(self, request: httputil.HTTPServerRequest) -> str | None:
        """Any page in a user's browser can send requests here, under its own host name too."""
        name, origin = request.host_name, request.headers.get("Origin", "").lower()
        if not (self._takes_any_host or is_loopback(name) or name in self._allowed_hosts):
            return f"the service does not answer to the name {name!r:.80} (allowed-hosts)"
        place = origin.partition("://")[2]
        is_own = place == request.host.lower() or place in self._allowed_hosts
        return None if is_own or not origin else f"pages of {origin!r:.80} may not use the service"


async def _log_in(tokens: Tokens, scope: Scope, receive: Receive, send: Send) -> None:
    body = b""
    async for chunk in Request(scope, receive).stream():
        if len(body := body + chunk) > _FORM_BYTES:
            break
    form = dict(urllib.parse.parse_qsl(body[:_FORM_BYTES].decode(errors="replace")))
    await _welcome(tokens, form.get("token", ""), form.get("next", "/"))(scope, receive, send)


def _welcome(tokens: Tokens, token: str, target: str) -> Response:
    if not target.startswith("/") or target.startswith(("//", "/\\", "/login")):
        target = "/jobs"
    if tokens.viewer(token) is None:
        return _login_page(target)
    response = RedirectResponse(target, 303)
    response.set_cookie(_COOKIE, token.strip(), secure=True, httponly=True, samesite="lax")
    return response


def _login_page(target: str) -> Response:
    page = _LOGIN_PAGE.format(next=html.escape(target))
    return HTMLResponse(page, 401, {"WWW-Authenticate": "Bearer"})

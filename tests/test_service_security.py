"""Tokens, TLS and what users may see, on a real service."""

import asyncio
import json
import shutil
import socket
import ssl
import stat

import numpy as np
import pytest
from distributed.dashboard.scheduler import applications
from references import DATA
from serving import long_work, serving
from test_cli import EXAMPLE, command
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

import hybridsched as hs
from hybridsched.service import certificates, tokens

PAGES = [
    *applications,
    *("/jobs", "/devices", "/job", "/timeline", "/predictions", "/routes", "/metrics"),
    *(
        "/info/main/workers.html",
        "/info/main/logs.html",
        "/json/identity.json",
        "/statics/css/base.css",
    ),
]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    flags = "--cpu-workers", "1", "--gpus", "0"
    with serving(tmp_path_factory.mktemp("service"), *flags, tokens=True) as service:
        yield service


def socket_status(service, path, headers):
    async def open_it():
        url = service.url.replace("https", "wss") + path
        request = HTTPRequest(url, headers=headers, ca_certs=service.ca)
        try:
            (await websocket_connect(request)).close()
        except HTTPClientError as error:
            return error.code
        return 101

    return asyncio.run(open_it())


def test_without_a_valid_token_every_route_but_health_refuses(service):
    job = service.connect("alice").submit("a->", np.ones(2)).id
    described = service.http("GET", "/openapi.json", user="bob").said["paths"]
    routes = [
        (x.upper(), path.format(id=job, number=0)) for path in described for x in described[path]
    ]
    routes += [("GET", x) for x in (*PAGES, "/", "/openapi.json", "/sitemap.json", "/nothing")]
    routes += [("POST", "/login"), ("GET", "/static/js/bokeh.min.js"), ("GET", "/health/../jobs")]
    wrong = service.tokens["alice"][:-1]
    tries = [{}, {"Authorization": f"Bearer {wrong}"}, {"Cookie": f"hybridsched-token={wrong}"}]
    tries.append({"X-Hybridsched-Viewer": "admin root", "X-Hybridsched-User": "root"})
    for number, (method, path) in enumerate(routes):
        for headers in tries if path.startswith("/api") else [tries[number % len(tries)]]:
            status = service.http(method, path, headers=headers).status
            assert status == (200 if path == "/health" else 401), (method, path)
    for path in PAGES[-5:]:
        assert service.http("GET", path, user="root").status == 200
    assert service.http("GET", f"/jobs?token={wrong}").status == 401
    assert service.connect("alice").job(job).result() == 2


def test_sockets_need_a_token_too(service):
    valid = {"Authorization": f"Bearer {service.tokens['alice']}"}
    for path in ("/status/ws", "/jobs/ws", "/eventstream"):
        assert socket_status(service, path, {}) == 401
        assert socket_status(service, path, {"Authorization": "Bearer hs_"}) == 401
        assert socket_status(service, path, valid | {"Origin": "https://other.test"}) == 403
    assert socket_status(service, "/eventstream", valid) == 101


def test_logs_errors_and_benchmarks_are_for_administrators(service):
    for path in ("/info/main/logs.html", "/exceptions", "/individual-exceptions", "/hardware"):
        assert service.http("GET", path, user="bob").status == 403
    assert service.http("GET", "/exceptions", user="root").status == 200
    assert service.http("GET", "/metrics", user="bob").status == 200


def test_a_socket_without_a_session_is_closed_quietly(service):
    valid = {"Authorization": f"Bearer {service.tokens['alice']}"}
    assert socket_status(service, "/status/ws", valid) == 101
    assert service.http("GET", "/health").status == 200
    assert "Traceback" not in service.errors.read_text()


def test_no_page_leads_to_other_ports(service):
    port = service.url.rpartition(":")[2]
    assert service.http("GET", f"/proxy/{port}/127.0.0.1/health", user="root").status == 404


def test_users_see_and_cancel_only_their_own_jobs(service):
    alice, bob, root = map(service.connect, ("alice", "bob", "root"))
    job = alice.submit(*long_work(100)[0], name="of alice", key="same")
    own = bob.submit("a->", np.ones(2), key="same")
    assert [each.id for each in bob.jobs()] == [own.id]
    assert {job.id, own.id} <= {each.id for each in root.jobs()}
    forged = {"X-Hybridsched-Viewer": "admin root", "X-Hybridsched-User": "alice"}
    for method, route in (
        *(("GET", each) for each in ("", "/events", "/detail", "/results/0")),
        *(("POST", "/cancel"), ("DELETE", "")),
    ):
        answer = service.http(method, f"/api/v1/jobs/{job.id}{route}", user="bob", headers=forged)
        assert answer.status == 404
    assert b"of alice" in service.http("GET", "/jobs", user="alice").data
    assert b"of alice" not in service.http("GET", "/jobs", user="bob", headers=forged).data
    assert job.status == "running"
    root.job(job.id).cancel()
    assert job.status == "cancelled"


def test_a_link_with_a_token_sets_a_cookie_and_stays_on_the_site(service):
    token = service.tokens["bob"]
    answer = service.http("GET", f"/job?id=1&token={token}")
    assert (answer.status, answer.headers["Location"]) == (303, "/job?id=1")
    assert {"HttpOnly", "Secure"} <= set(answer.headers["Set-Cookie"].split("; "))
    for target in ("//other.test", "https://other.test", "/%5Cother.test"):
        answer = service.http("POST", "/login", f"token={token}&next={target}")
        assert answer.headers["Location"] == "/jobs"


def test_dask_takes_only_holders_of_its_certificate(service, tmp_path):
    def greeting(folder):
        context = ssl.create_default_context(cafile=service.ca)
        context.check_hostname = False
        if folder:
            context.load_cert_chain(folder / "worker" / "cluster.pem")
        plain = socket.create_connection(("127.0.0.1", int(service.scheduler.split(":")[2])), 30)
        try:
            with context.wrap_socket(plain) as secure:
                return secure.recv(8)
        except (ssl.SSLError, ConnectionError):
            return b""

    certificates.create(tmp_path, ())
    assert service.scheduler.startswith("tls://")
    assert greeting(service.state / "credentials")
    assert not greeting(None) and not greeting(tmp_path)


def test_tokens_are_added_and_revoked_while_it_runs(service):
    service.secure("--user", "carol")
    carol = service.connect("carol")
    assert (carol.info()["user"], carol.info()["is_admin"]) == ("carol", False)

    async def revoke_and_listen():
        url, token = service.url.replace("https", "wss"), service.tokens["carol"]
        headers = {"Authorization": f"Bearer {token}"}
        page = await websocket_connect(
            HTTPRequest(f"{url}/eventstream", headers=headers, ca_certs=service.ca)
        )
        service.secure("--revoke", "carol")
        async with asyncio.timeout(10):
            while await page.read_message() is not None:
                pass

    asyncio.run(revoke_and_listen())
    with pytest.raises(hs.AccessError, match="token"):
        carol.jobs()
    assert service.connect("bob").info()["user"] == "bob"


def test_secrets_are_neither_stored_nor_logged_and_names_stay_on_their_line(service):
    job = service.connect("bob").submit("a->", np.ones(2), name="x\nINFO forged \x1b[2J")
    log = (service.state / "service.log").read_text()
    assert f"job {job.id} 'x\\nINFO forged \\x1b[2J' of 'bob' finished" in log
    for path in (each for each in service.state.rglob("*") if each.is_file()):
        data = path.read_bytes()
        assert not any(token.encode() in data for token in service.tokens.values())
        assert b"PRIVATE KEY" not in data or stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_client_is_told_what_it_lacks(service):
    with pytest.raises(hs.AccessError, match="needs a valid token"):
        hs.connect(service.url, ca_file=service.ca)
    with pytest.raises(hs.ClusterError, match="certificate is not trusted"):
        hs.connect(service.url, token=service.tokens["bob"])
    with pytest.raises(hs.ClusterError, match="https://"):
        hs.connect(service.url.replace("https", "http"))


def test_commands_take_their_access_from_the_configuration(service):
    given = {"URL": service.url, "TOKEN": service.tokens["bob"], "CA_FILE": service.ca}
    variables = {f"DASK_HYBRIDSCHED__CLIENT__{name}": value for name, value in given.items()}
    done = command("submit", EXAMPLE, "--optimize", "greedy", "--json", **variables)
    assert json.loads(done.stdout)["user"] == "bob"


def test_another_address_needs_credentials_or_trust(tmp_path):
    done = command("serve", "--host", "0.0.0.0", "--state", tmp_path / "state", code=2)
    assert "hybridsched credentials" in done.stderr and "--trusted-network" in done.stderr


def test_the_sample_of_tokens_opens_and_a_later_version_does_not(tmp_path):
    shutil.copy(DATA / "tokens_v1.json", path := tmp_path / tokens.FILE)
    known = tokens.Tokens(tmp_path)
    assert known.viewer("hs_sample") == ("user", False)
    assert known.viewer("hs_sample_of_admin") == ("admin", True)
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert known.viewer("hs_sample") is None
    with pytest.raises(hs.InputError, match="format version 2"):
        tokens.Tokens(tmp_path)

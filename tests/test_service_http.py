"""The HTTP API as any program sees it, and its limits."""

import base64
import io
import json
import pickle
import socket
import time
import zipfile

import numpy as np
import pytest
from references import assert_close, random
from serving import serving
from waiting import until

import hybridsched as hs
from benchmarks.served import clique

JOBS = "/api/v1/jobs"
DOT = json.dumps({"equation": "a,a->", "tensors": [[1, 2], [3, 4]]})
LIMITS = {"max_upload": "8MB", "max_unpacked": "16MB", "max_tensors": 50, "max_planning": "3s"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    (folder / "root").mkdir()
    flags = "--cpu-workers", "1", "--gpus", "0", "--root", str(folder / "root")
    with serving(folder, *flags, **LIMITS) as service:
        service.root = folder / "root"
        yield service


def npz(save=np.savez, **entries):
    save(stream := io.BytesIO(), **entries)
    return stream.getvalue()


def raw(service, head):
    connection = socket.create_connection(("127.0.0.1", int(service.url.rpartition(":")[2])), 30)
    connection.sendall(f"{head}\r\nHost: 127.0.0.1\r\n\r\n".encode())
    return connection


def test_a_job_from_submission_to_deletion(service):
    made = service.http("POST", f"{JOBS}?name=dot&values=true", DOT)
    path = f"{JOBS}/{made.said['id']}"
    assert made.status == 201
    assert np.load(io.BytesIO(base64.b64decode(made.said["values"][0]))) == 11
    assert service.http("GET", f"{path}?wait=30").said["status"] == "finished"
    assert np.load(io.BytesIO(service.http("GET", f"{path}/results/0").data)) == 11
    assert service.http("GET", f"{path}/results/1").status == 404
    assert service.http("GET", f"{path}/detail").said["multiply_adds"] == 2
    assert service.http("DELETE", path).status == 204
    assert service.http("GET", path).said["error"] == "UnknownJobError"


def test_the_description_has_every_route_and_each_answers(service):
    described = service.http("GET", "/openapi.json").said
    routes = [(x.upper(), path) for path, methods in described["paths"].items() for x in methods]
    assert len(routes) == 10
    for method, path in routes:
        job = service.http("POST", JOBS, DOT).said["id"]
        answer = service.http(method, path.format(id=job, number=0), DOT * (method == "POST"))
        assert str(answer.status) in described["paths"][path][method.lower()]["responses"], path


def test_pages_of_the_list_neither_skip_nor_repeat(service):
    ids = [service.http("POST", JOBS, DOT).said["id"] for _ in range(5)][::-1]
    first = service.http("GET", f"{JOBS}?limit=2&status=finished").said
    second = service.http("GET", f"{JOBS}?limit=3&before={first[-1]['id']}").said
    assert [job["id"] for job in first + second] == ids


def test_a_repeat_is_told_from_a_new_job(service):
    first, again, other = (
        service.http("POST", JOBS, body, headers={"Idempotency-Key": "k"})
        for body in (DOT, DOT, DOT + " ")
    )
    assert (first.status, again.status, other.status) == (201, 200, 409)
    assert first.said == again.said


def test_progress_can_be_followed(service):
    job = service.connect().submit(*clique(5, 100)[0])
    text = service.http("GET", f"{JOBS}/{job.id}/events").data.decode()
    events = [json.loads(each.removeprefix("data: ")) for each in text.split("\n\n") if each]
    assert (events[0]["status"], events[-1]["status"]) == ("running", "finished")
    assert (shares := [each["progress"] for each in events]) == sorted(shares)
    assert (shares[0], shares[-1]) == (0, 1)


def test_an_upload_in_chunks_and_a_download_by_range(service):
    a = random(600, 600)
    body = npz(equation="ab->ba", t0=a)
    pieces = (body[at : at + 99_999] for at in range(0, len(body), 99_999))
    path = f"{JOBS}/{service.http('POST', JOBS, pieces, chunked=True).said['id']}"
    assert service.http("GET", f"{path}?wait=60").said["results"][0]["shape"] == [600, 600]
    last = service.http("GET", f"{path}/results/0", headers={"Range": "bytes=-4800"})
    assert last.status == 206
    assert_close(np.frombuffer(last.data), a[:, -1])


def test_a_client_that_vanishes_leaves_nothing(service):
    before, folders = service.http("GET", JOBS).said, service.state / "jobs"
    kept = set(folders.iterdir())
    with raw(service, f"POST {JOBS} HTTP/1.1\r\nContent-Length: 7000000") as connection:
        connection.sendall(npz(equation="ab->", t0=random(900, 900))[:3_000_000])
        until(lambda: set(folders.iterdir()) - kept)
    until(lambda: set(folders.iterdir()) <= kept)
    assert service.http("GET", JOBS).said == before
    job = service.connect().submit("a,b->ab", a := random(2000), a)
    for route in ("events", "results/0"):
        with raw(service, f"GET {JOBS}/{job.id}/{route} HTTP/1.1") as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 200")
        assert_close(job.result(), np.outer(a, a))


def test_a_client_that_asks_first_is_refused_before_it_sends(service):
    head = f"POST {JOBS} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: "
    with raw(service, f"{head}{10**12}") as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")
    with raw(service, f"{head}{len(DOT)}") as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        connection.sendall(DOT.encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 201")


MANY = {"inputs": [["a"]] * 51, "output": [], "tensors": [[1.0]] * 51}
REFUSED = {
    "empty": ("", lambda: b"", 422, "empty"),
    "pickle": ("", lambda: pickle.dumps(np.eye(2)), 422, "the upload"),
    "objects": ("", lambda: npz(equation="a->", t0=np.array([print])), 422, "object"),
    "cut off": ("", lambda: npz(equation="a->", t0=np.ones(9))[:-40], 422, "the upload"),
    "extents": ("", lambda: DOT.replace("3, 4", "3, 4, 5"), 422, "size 3"),
    "option": ("?colour=red", lambda: DOT, 422, "no option 'colour'"),
    "device": ("?device=tpu", lambda: DOT, 422, "'tpu'"),
    "path": ("?optimize=[[0,7]]", lambda: DOT, 422, "path"),
    "upload": ("", lambda: bytes(9_000_000), 413, "max-upload"),
    "unpacked": (
        "",
        lambda: npz(np.savez_compressed, equation="a->", t0=np.zeros(3_000_000)),
        413,
        "16,000,000",
    ),
    "tensors": ("", lambda: json.dumps(MANY), 413, "51 tensors"),
    "search": ("?optimize=search:1h", lambda: DOT, 413, "max-planning"),
    "result": (
        "",
        lambda: npz(equation="a,b,c,d->abcd", **{f"t{i}": np.ones(9999) for i in range(4)}),
        507,
        "disk",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_their_cause(service, case):
    query, body, status, cause = REFUSED[case]
    before, answer = service.http("GET", JOBS).said, service.http("POST", JOBS + query, body())
    assert (answer.status, cause in answer.said["message"]) == (status, True), answer.said
    assert issubclass(getattr(hs, answer.said["error"]), hs.HybridschedError)
    assert service.http("GET", JOBS).said == before


def test_an_unstated_length_has_the_same_limit(service):
    answer = service.http("POST", JOBS, (bytes(10**6) for _ in range(12)), chunked=True)
    assert (answer.status, answer.said["error"]) == (413, "LimitError")


def test_planning_is_stopped_at_its_limit_and_holds_up_no_other_job(service):
    labels = [
        [j for j in range(120) if j % 16 == i or (j * 7 + j // 16 + 1) % 16 == i] for i in range(16)
    ]
    arguments = [x for term in labels for x in (np.ones([2] * len(term), np.int8), term)]
    connection, start = service.connect(), time.monotonic()
    job = connection.submit(*arguments, [], optimize="optimal")
    assert connection.submit("a->", np.ones(3)).result() == 3
    assert job.status == "running"
    with pytest.raises(hs.LimitError, match=r"more than 3 s \(max-planning\)"):
        job.result()
    assert time.monotonic() - start < 30


@pytest.mark.parametrize("padding", [0, 10_000], ids=["in the server", "on a worker"])
def test_a_label_that_utf_8_cannot_spell(service, padding):
    network = {"inputs": [["\ud800", "b"], ["b"]], "tensors": [[[1, 2], [3, 4]], [1, 1]]}
    answer = service.http("POST", JOBS, json.dumps(network | {"note": "x" * padding}))
    job = service.connect().job(answer.said["id"])
    assert job.result(30).tolist() == [3, 7]
    assert "\\ud800" in job.report().steps[0].contraction


def test_the_link_of_any_page_connects(service):
    for page in ("job?id=1", "jobs", "devices", "routes", "status"):
        with hs.connect(f"{service.url}/{page}") as connection:
            assert connection.address == service.url
    assert service.http("HEAD", "/health").status == 200


def test_a_long_key_and_a_long_path_arrive(service):
    connection = service.connect()
    assert connection.submit("a->", np.ones(3), key="𝜒" * 200).result() == 3
    with pytest.raises(hs.InputError, match="path"):  # the service's answer, on its merits
        connection.submit("a,a->", [1], [2], optimize=[(0, 1)] * 20_000)
    with pytest.raises(hs.LimitError, match="options take"):
        connection.submit("a,a->", [1], [2], optimize=[(0, 1)] * 200_000)


def test_files_are_read_only_under_the_roots(service):
    a, outside = random(20, 20), service.root.with_name("secret.npy")
    np.save(service.root / "a.npy", a)
    np.save(outside, a)
    (service.root / "link.npy").symlink_to(outside)
    connection = service.connect()
    job = connection.submit("ab->ba", hs.lazy(service.root / "a.npy"), by_path=True)
    assert_close(job.result(), a.T)
    for path in (outside, "link.npy", "../secret.npy", service.state / "missing.npy"):
        answer = service.http(
            "POST", JOBS, json.dumps({"equation": "ab->", "tensors": [str(path)]})
        )
        assert (answer.status, answer.said["error"]) == (403, "AccessError"), answer.said


def test_a_damaged_entry_of_a_large_upload_is_refused(service):
    body = bytearray(npz(equation="ab->", t0=random(700, 700)))
    body[2_000_000] ^= 1
    assert zipfile.ZipFile(io.BytesIO(body)).testzip()
    assert "CRC" in service.http("POST", JOBS, bytes(body)).said["message"]


def test_pages_of_other_sites_are_refused(service):
    for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, {"Host": "other.test"}):
        assert service.http("POST", JOBS, DOT, headers=headers).status == 403
    assert service.http("POST", JOBS, DOT, headers={"Origin": service.url}).status == 201

"""State folders that earlier releases wrote, and those that are refused."""

import contextlib
import shutil
import sqlite3

import numpy as np
import pytest
from references import DATA, assert_close
from serving import serving
from test_cli import command

import hybridsched as hs
from hybridsched.runtime.jobs.journal import Journal


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(DATA / "service_v1", tmp_path / "state")


def test_version_1_opens_whole_and_its_jobs_go_on(state, monkeypatch):
    a, blocks = np.arange(6.0).reshape(2, 3), hs.load(DATA / "networks/tensor_v1.npz")
    (saved,) = state.glob("jobs/*/tasks")
    assert Journal(saved).recipe() is not None
    with serving(state.parent, "--cpu-workers", "1", "--gpus", "0", retention="99999d") as service:
        monkeypatch.setattr("getpass.getuser", lambda: "user")
        connection = service.connect()
        jobs = {job.info()["name"]: job for job in connection.jobs()}
        assert list(jobs) == ["graph", "cancelled", "sliced", "failed", "blocks", "small"]
        assert_close(jobs["small"].result(), a @ a.T)
        assert jobs["small"].report().tasks[0].device == "server"
        assert connection.submit("ab,cb->ac", a, a, name="small", key="once").id == jobs["small"].id
        assert_close(jobs["blocks"].result().to_dense(), blocks.to_dense())
        assert jobs["cancelled"].status == "cancelled"
        with pytest.raises(hs.MemoryLimitError, match="do not fit in 1 bytes"):
            jobs["failed"].result()
        assert_close(jobs["graph"].result(60), 3 * a)
        assert_close(jobs["sliced"].result(120), 760**4 / 2**6)


def test_a_later_schema_is_refused_and_left_alone(state):
    with contextlib.closing(sqlite3.connect(state / "jobs.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    before = {path: path.read_bytes() for path in state.rglob("*") if path.is_file()}
    refused = command("serve", "--state", state, "--port", 0, "--http-port", 0, code=2)
    assert "has schema version 2 but we read up to 1" in refused.stderr
    assert {path: path.read_bytes() for path in before} == before

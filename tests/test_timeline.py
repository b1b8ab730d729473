import itertools
import json
import sys

import pytest

from hybridsched import InputError
from hybridsched.runtime.timeline import Event, Timeline, check_timeline_path

EVENTS = (
    Event("gpu10", "compute", "c", 3.0, 4.0),
    Event("gpu10", "compute", "a", 0.0, 2.0),
    Event("gpu10", "compute", "b", 1.0, 2.5),
    Event("gpu10", "copy in", "x", 0.0, 0.5, 80),
    Event("gpu2", "copy out", "y", 1.0, 1.0),
    Event(r"$\nonsense{$", "compute", "z", 0.0, 1.0),
)


def test_busy_time_counts_overlaps_once():
    busy = Timeline(EVENTS).busy_s()
    assert busy["gpu10"] == {"copy in": 0.5, "compute": 3.5}
    assert list(busy)[1:] == ["gpu2", "gpu10"]
    assert repr(Timeline(EVENTS, True)) == "<Timeline, simulated: 6 events on 3 devices in 4 s>"


@pytest.mark.parametrize("simulated", [False, True])
def test_a_trace_has_every_event_and_no_overlap_on_a_track(tmp_path, simulated):
    Timeline(EVENTS, simulated).save(tmp_path / "t.JSON")
    records = json.loads((tmp_path / "t.JSON").read_text())["traceEvents"]
    processes = {x["pid"]: x["args"]["name"] for x in records if x["name"] == "process_name"}
    tracks = {x["tid"]: x["args"]["name"] for x in records if x["name"] == "thread_name"}
    drawn = {x["name"]: x for x in records if x["ph"] == "X"}
    for event in EVENTS:
        record = drawn[event.name]
        assert processes[record["pid"]] == event.device + " (simulated)" * simulated
        assert (record["ts"], record["dur"]) == (
            1e6 * event.start_s,
            1e6 * event.end_s - record["ts"],
        )
    assert [tracks[drawn[x]["tid"]] for x in "abcx"] == [
        "compute",
        "compute 2",
        "compute",
        "copy in",
    ]
    assert drawn["x"]["args"] == {"bytes": 80}


def test_pictures(tmp_path):
    Timeline(EVENTS, simulated=True).save(tmp_path / "t.svg")
    text = (tmp_path / "t.svg").read_text()
    assert all(word in text for word in ("simulated", "gpu10", "nonsense", "copy out"))
    Timeline(()).save(tmp_path / "t.png")
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


def test_bad_names_are_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    (tmp_path / "folder.json").mkdir()
    causes = {"t": "ends in", "no/t.json": "not exist", "folder.json": "directory", "t.pdf": "plot"}
    for name, use in itertools.product(causes, (check_timeline_path, Timeline(EVENTS).save)):
        with pytest.raises(InputError, match=causes[name]):
            use(tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 1

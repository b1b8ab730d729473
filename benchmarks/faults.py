"""Jobs from several clients, while workers and the server are killed at random.

The seed fixes the jobs, and which of them are followed by which kill.
"""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import hybridsched as hs
from benchmarks.harness import close_to
from benchmarks.served import Served, clique, joined, workers_of

_MARK = "HYBRIDSCHED_FAULT_RUN"
_KINDS = {"small": 3, "graph": 2, "large result": 1, "sliced": 2}
_VICTIMS = ("worker", "server", "worker", "joined worker")
_JOB_S, _SETTLE_S = 600, 20


def run(
    jobs: int, clients: int, kills: int, seed: int, extent: int, gpu: bool = False
) -> dict[str, Any]:
    """Raises unless all holds. `extent` sizes the sliced jobs: its fourth power is their work."""
    start, mark = time.monotonic(), uuid.uuid4().hex
    shared_before, device_before = set(os.listdir("/dev/shm")), _device_bytes(gpu)
    with tempfile.TemporaryDirectory() as folder:
        service = Served(Path(folder), "--cpu-workers", "1", "--gpus", str(int(gpu)))
        service.environment |= {_MARK: mark, "TMPDIR": folder}
        with service, joined(service) as launcher:
            cases = [_Case(number, seed, extent, gpu) for number in range(jobs)]
            killer = _Killer(service, launcher, kills, jobs, seed)
            shares = [(service.connect(), cases[x::clients], killer) for x in range(clients)]
            with ThreadPoolExecutor(clients) as threads:
                list(threads.map(_client, *zip(*shares)))
            summary = _audit(service, cases)
        _settle(lambda: [x.cmdline() for x in _marked(mark)], "processes")
        _settle(lambda: _leftovers(service.state), "files")
    _settle(lambda: _own(set(os.listdir("/dev/shm")) - shared_before), "shared memory")
    _settle(lambda: max(_device_bytes(gpu) - device_before, 0), "bytes on the GPU")
    return {**summary, "kills": dict(killer.kills), "seconds": round(time.monotonic() - start)}


class _Case:
    def __init__(self, number: int, seed: int, extent: int, gpu: bool) -> None:
        self._rng, self._extent = np.random.default_rng([seed, number]), extent
        shares = np.array(list(_KINDS.values())) / sum(_KINDS.values())
        self.kind, self.name = str(self._rng.choice(list(_KINDS), p=shares)), f"case {number}"
        self.device = "gpu" if gpu and self._rng.random() < 0.5 else "auto"
        self.number, self.id = number, ""

    def make(self) -> list[Any]:
        rng, side = self._rng, {"small": 8, "graph": 300, "large result": 1500}.get(self.kind)
        if side is None:
            arguments, expected = clique(4, self._extent, int(rng.integers(2**31)))
            self.check = close_to(expected)
            return arguments
        a, b, probe = rng.random((side, 64)), rng.random((64, side)), rng.random(side)
        if self.kind != "graph":
            self.check = close_to(a @ (b @ probe), lambda result: result @ probe)
            return ["ab,bc->ac", a, b]
        self.check = close_to(a @ b + 2 * (a @ b).T)
        product = hs.contract("ab,bc->ac", hs.lazy(a), b)
        return [product + 2 * hs.contract("ab->ba", product)]


class _Killer:
    """A kill follows the submission of its case, so their number is the same on any machine."""

    def __init__(self, service: Served, launcher: Any, kills: int, jobs: int, seed: int) -> None:
        self._service, self._launcher, self._lock = service, launcher, threading.Lock()
        self._rng = rng = random.Random(seed)
        victims = (x for _ in range(kills) for x in rng.sample(_VICTIMS, len(_VICTIMS)))
        self._plan = dict(zip(sorted(rng.sample(range(jobs), kills)), victims))
        self.kills = Counter[str]()

    def after(self, number: int) -> None:
        if (victim := self._plan.get(number)) is None:
            return
        time.sleep(random.Random(number).uniform(0, 1.5))
        with self._lock:
            if victim == "server":
                self._service.stop(signal.SIGKILL)
                self._service.start(waits=self._rng.random() < 0.75)  # the next may hit its start
            else:
                self._kill_worker(self._launcher if "joined" in victim else self._service.process)
            self.kills[victim] += 1

    def _kill_worker(self, launcher: Any) -> None:
        deadline = time.monotonic() + _JOB_S
        while time.monotonic() < deadline:
            with contextlib.suppress(IndexError, psutil.NoSuchProcess):
                self._rng.choice(workers_of(launcher)).kill()
                return
            time.sleep(0.1)
        raise AssertionError("no worker has come back")


def _client(connection: Any, cases: list[_Case], killer: _Killer) -> None:
    """Two jobs at a time, so that some are queued when the server dies."""
    for at in range(0, len(cases), 2):
        pair = cases[at : at + 2]
        jobs = [connection.submit(*x.make(), name=x.name, device=x.device) for x in pair]
        for case, job in zip(pair, jobs):
            killer.after(case.number)
            case.id = job.id
            case.check(job.result(_JOB_S))


def _audit(service: Served, cases: list[_Case]) -> dict[str, Any]:
    """After one more kill, each case is one finished job whose stored result is right."""
    service.stop(signal.SIGKILL)
    service.start()
    connection = service.connect()
    infos = [job.info() for job in connection.jobs()]
    found = sorted((x["id"], x["name"], x["status"]) for x in infos)
    assert found == sorted((x.id, x.name, "finished") for x in cases), "jobs are lost or doubled"
    devices = Counter[str]()
    for case in cases:
        case.check((job := connection.job(case.id)).result())
        devices.update({re.sub(r".*-|\d", "", task.device) for task in job.report().tasks})
    ends = Counter(re.findall(r"INFO job (\w+) ", (service.state / "service.log").read_text()))
    assert max(ends.values()) == 1, f"a job ended twice: {ends.most_common(1)}"
    return {
        "jobs": dict(Counter(case.kind for case in cases)),
        "jobs_by_device": dict(devices),
        "jobs_started_again": sum(x["starts"] > 1 for x in infos),
        "restored_tasks": sum(x["restored_tasks"] for x in infos),
    }


def _marked(mark: str) -> list[psutil.Process]:
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get(_MARK) == mark]


def _leftovers(state: Path) -> list[Path]:
    kept = re.compile(r"result-\d+\.npy|detail\.json")
    of_jobs = [x for x in state.glob("jobs/*/*") if not kept.fullmatch(x.name)]
    return [*of_jobs, *state.glob("scratch/*"), *state.parent.glob("hybridsched-*")]


def _own(names: set[str]) -> set[str]:
    """What no living process has open or mapped; other programs may use /dev/shm meanwhile."""
    for process in psutil.process_iter() if names else ():
        with contextlib.suppress(psutil.Error):
            used = (*process.memory_maps(), *process.open_files())
            names = names - {os.path.basename(each.path) for each in used}
    return names


def _device_bytes(gpu: bool) -> int:
    if not gpu:
        return 0
    import pynvml

    pynvml.nvmlInit()
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)


def _settle(left: Any, what: str) -> None:
    deadline = time.monotonic() + _SETTLE_S
    while found := left():
        assert time.monotonic() < deadline, f"{what} left: {found}"
        time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    for name, default in {"jobs": 200, "clients": 8, "kills": 60, "seed": 0, "extent": 520}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--gpu", action="store_true", help="add a GPU worker, and kill it too")
    print(json.dumps(run(**vars(parser.parse_args())), indent=1))


if __name__ == "__main__":
    main()

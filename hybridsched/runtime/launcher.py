"""Starts and stops this host's worker processes."""

import contextlib
import dataclasses
import json
import logging
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

from hybridsched.errors import ClusterError, InputError
from hybridsched.runtime import hardware, numa
from hybridsched.runtime.worker_profiles import WorkerSpec, choose_gpus, lay_out, read_profile

_START_S, _STOP_S = 300.0, 15.0  # a worker waits 10 s for functions that save their work
_LONGEST_PAUSE_S = 15.0
_MOST_EARLY_KILLS = 5

_log = logging.getLogger("hybridsched")


def python_command(module: str) -> tuple[list[str], dict[str, str]]:
    """With the environment in which it finds the modules that this process does."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return [sys.executable, "-P", "-m", module], {**os.environ, "PYTHONPATH": path}


def check_protocol(protocol: object) -> None:
    """Of a cluster that is about to start."""
    if protocol not in ("tcp", "ucx"):
        raise InputError(f"protocol must be 'tcp' or 'ucx', not {protocol!r:.80}")
    if protocol == "ucx" and find_spec("distributed_ucxx") is None:
        raise InputError(
            "the protocol 'ucx' needs Dask's UCX package: install distributed-ucxx-cu12 or "
            "distributed-ucxx-cu13 with pip, or distributed-ucxx from conda-forge"
        )


class Workers:
    """Each worker is a `python -m` subprocess that ends when its standard input closes.

    That also happens when this process is killed, so no worker outlives it.
    """

    def __init__(
        self,
        cpu_workers: int | None,
        gpus: int | Sequence[int] | None,
        profiles: str | os.PathLike[str] | None,
    ) -> None:
        found = hardware.Gpus((), "gpus=0 was asked for") if gpus == 0 else hardware.find_gpus()
        cpu, gpu = read_profile("cpu", profiles), read_profile("gpu", profiles)
        ids = choose_gpus(gpus, found)
        topology = numa.find_topology(ids)
        self.specs = lay_out(hardware.usable_cores(), ids, cpu_workers, cpu, gpu, topology)
        self.gpu_problem = found.problem
        self._needs_gpus = gpus is not None or cpu_workers == 0
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._launched: list[WorkerSpec] = []
        self._joined_specs: list[WorkerSpec] = []
        self._scheduler = ""
        self._orders: dict[str, object] = {}
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._stopping, self._lock = threading.Event(), threading.Lock()

    def launch(
        self,
        protocol: str,
        host: str,
        prefix: str = "",
        for_service: bool = False,
        scratch: str | os.PathLike[str] | None = None,
    ) -> None:
        """Ahead of `start`, so that the workers' imports overlap the scheduler's start."""
        if self._orders or not self.specs:
            return
        if protocol == "ucx":
            check_protocol(protocol)
        self._scratch = tempfile.TemporaryDirectory(
            prefix="hybridsched-", dir=scratch and os.fspath(scratch), ignore_cleanup_errors=True
        )
        self._orders = {"host": host, "scratch": self._scratch.name}
        self._orders |= {"protocol": protocol, "for_service": for_service}
        self._launched = [dataclasses.replace(x, name=prefix + x.name) for x in self.specs]
        try:
            for spec in self._launched:
                self._spawn(spec)
        except BaseException:
            self.stop(0.0)
            raise

    def start(
        self,
        scheduler: str,
        host: str,
        prefix: str = "",
        *,
        for_service: bool = False,
        scratch: str | os.PathLike[str] | None = None,
    ) -> list[str]:
        """The names of those that joined. Only a GPU that was not asked for may fail to.

        Workers listen with the protocol of the scheduler's address.
        """
        self.launch(_protocol_of(scheduler), host, prefix, for_service, scratch)
        if not (specs := self._launched):
            return []
        self._scheduler = scheduler
        with ThreadPoolExecutor(len(specs)) as readers:
            try:
                processes = [self._processes[spec.name] for spec in specs]
                answers = readers.map(self._first_answer, specs, processes, timeout=_START_S)
                self._joined_specs = [x for x in specs if self._joined(x, next(answers))]
            except BaseException as error:
                self.stop(0.0)
                if isinstance(error, TimeoutError):
                    raise ClusterError(f"the workers did not start in {_START_S:.0f} s") from None
                raise
        return [spec.name for spec in self._joined_specs]

    def wait(self) -> None:
        for process in self._processes.values():
            process.wait()

    def keep(self, patience_s: float = math.inf) -> None:
        """Start each worker anew when it ends, until `stop` or until it has failed for so long."""
        threads = [
            threading.Thread(target=self._keep, args=(spec, patience_s), daemon=True)
            for spec in self._joined_specs
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def stop(self, patience_s: float = _STOP_S) -> None:
        deadline = time.monotonic() + patience_s
        with self._lock:
            self._stopping.set()
        for process in self._processes.values():
            _dismiss(process)
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0.0))
            process.kill()
            process.wait()
            if process.stdout and not self._scheduler:
                process.stdout.close()
        if self._scratch is not None:
            self._scratch.cleanup()

    def _first_answer(self, spec: WorkerSpec, process: "subprocess.Popen[bytes]") -> str:
        """A service outlives the killing of a worker, also of one that has not joined yet."""
        for _ in range(_MOST_EARLY_KILLS if self._orders["for_service"] else 0):
            if (answer := self._answer(process)) or process.wait() >= 0:
                return answer
            _dismiss(process)
            process = self._spawn(spec)
        return self._answer(process)

    def _keep(self, spec: WorkerSpec, patience_s: float) -> None:
        process, answer, pause_s, deadline = self._processes[spec.name], "ready", 0.0, math.inf
        while True:
            process.wait()
            _dismiss(process)
            if answer == "ready":
                pause_s, deadline = 0.0, time.monotonic() + patience_s
            else:
                pause_s = min(2 * pause_s + 0.2, _LONGEST_PAUSE_S)
            if self._stopping.wait(pause_s) or time.monotonic() > deadline:
                return
            why = f"ended with status {process.returncode}" if answer == "ready" else answer
            _log.warning("starting worker %s again: %s", spec.name, why or "it exited")
            try:
                answer = self._answer(process := self._spawn(spec))
            except (OSError, ClusterError) as error:
                answer = str(error)

    def _spawn(self, spec: WorkerSpec) -> "subprocess.Popen[bytes]":
        orders = {**self._orders, **dataclasses.asdict(spec), "environment": {}}
        command, environment = python_command("hybridsched.runtime.worker")
        with self._lock:
            if self._stopping.is_set():
                raise ClusterError("the workers were stopped")
            process = self._processes[spec.name] = subprocess.Popen(
                [*command, json.dumps(orders)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**environment, **spec.environment},
                start_new_session=True,  # Ctrl-C is for us alone: a notebook's cluster survives it
            )
        return process

    def _answer(self, process: "subprocess.Popen[bytes]") -> str:
        """To the scheduler's address: "ready", what went wrong, or nothing if it has ended."""
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(OSError, ValueError):
            process.stdin.write(f"{self._scheduler}\n".encode())
            process.stdin.flush()
        with process.stdout as pipe:
            return pipe.readline().decode(errors="replace").strip()

    def _joined(self, spec: WorkerSpec, answer: str) -> bool:
        if answer == "ready":
            return True
        problem = f"worker {spec.name} did not start: {answer or 'it exited'}"
        if spec.kind == "cpu" or self._needs_gpus:
            raise ClusterError(problem)
        self.gpu_problem = problem
        warnings.warn(f"{problem}; going on without it", stacklevel=4)
        return False


def _protocol_of(address: str) -> str:
    return address.rpartition("://")[0] or "tcp"


def _dismiss(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):
        process.stdin.close()

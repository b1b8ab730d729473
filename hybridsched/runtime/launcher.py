"""Starts and stops this host's worker processes."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

from hybridsched.errors import ClusterError, InputError
from hybridsched.runtime import hardware, numa
from hybridsched.runtime.worker_profiles import WorkerSpec, choose_gpus, lay_out, read_profile

_START_S, _STOP_S = 300.0, 15.0  # a worker waits 10 s for functions that save their work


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
        self._processes: list[subprocess.Popen[bytes]] = []
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def start(self, scheduler: str, host: str, prefix: str = "") -> list[str]:
        """The names of those that joined. Only a GPU that was not asked for may fail to.

        Workers listen with the protocol of the scheduler's address.
        """
        if not self.specs:
            return []
        if (protocol := _protocol_of(scheduler)) == "ucx":
            check_protocol(protocol)
        self._scratch = tempfile.TemporaryDirectory(
            prefix="hybridsched-", ignore_cleanup_errors=True
        )
        with ThreadPoolExecutor(len(self.specs)) as readers:
            try:
                for spec in self.specs:
                    self._spawn(dataclasses.replace(spec, name=prefix + spec.name), scheduler, host)
                answers = readers.map(_first_line, self._processes, timeout=_START_S)
                return [prefix + x.name for x in self.specs if self._joined(x, next(answers))]
            except BaseException as error:
                self.stop(0.0)
                if isinstance(error, TimeoutError):
                    raise ClusterError(f"the workers did not start in {_START_S:.0f} s") from None
                raise

    def wait(self) -> None:
        for process in self._processes:
            process.wait()

    def stop(self, patience_s: float = _STOP_S) -> None:
        deadline = time.monotonic() + patience_s
        for process in self._processes:
            assert process.stdin is not None
            with contextlib.suppress(OSError):
                process.stdin.close()
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0.0))
            process.kill()
            process.wait()
        if self._scratch is not None:
            self._scratch.cleanup()

    def _spawn(self, spec: WorkerSpec, scheduler: str, host: str) -> None:
        assert self._scratch is not None
        orders = {"scheduler": scheduler, "host": host, "scratch": self._scratch.name}
        orders["protocol"] = _protocol_of(scheduler)
        command = [sys.executable, "-P", "-m", "hybridsched.runtime.worker"]
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        process = subprocess.Popen(
            [*command, json.dumps({**orders, **dataclasses.asdict(spec), "environment": {}})],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": path, **spec.environment},
            start_new_session=True,  # Ctrl-C is for us alone: a notebook's cluster survives it
        )
        self._processes.append(process)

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


def _first_line(process: "subprocess.Popen[bytes]") -> str:
    assert process.stdout is not None
    with process.stdout as pipe:
        return pipe.readline().decode(errors="replace").strip()

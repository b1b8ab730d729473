"""A real `hybridsched serve` on this machine, and jobs whose results are known without it."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil

import hybridsched as hs

COMMAND = [sys.executable, "-m", "hybridsched"]


class Served:
    """`settings` go through Dask's environment variables. A restart takes the same ports."""

    def __init__(self, folder: Path, *flags: str, settings: Mapping[str, Any] = {}) -> None:
        self.state, self.errors, self._flags = folder / "state", folder / "errors.txt", flags
        named = {f"DASK_HYBRIDSCHED__SERVICE__{x.upper()}": str(y) for x, y in settings.items()}
        self.environment = {**os.environ, **named}
        self.url = self.scheduler = ""
        self.ca: str | None = None
        self.tokens: dict[str, str] = {}
        self._connections: list[Any] = []

    def secure(self, *flags: str) -> None:
        command = [*COMMAND, "credentials", "--state", str(self.state), "--json", *flags]
        made = json.loads(subprocess.check_output(command))
        self.ca, self.tokens = made["ca_file"], self.tokens | made["tokens"]

    def start(self, waits: bool = True) -> None:
        port, http_port = (x.rpartition(":")[2] or "0" for x in (self.scheduler, self.url))
        place = "--state", str(self.state), "--port", port, "--http-port", http_port
        with self.errors.open("a") as errors:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", *place, "--json", *self._flags],
                stdout=subprocess.PIPE if waits else subprocess.DEVNULL,
                stderr=errors,
                env=self.environment,
                text=True,
            )
        if waits:
            try:
                said = read_json(self.process)
            except ValueError:
                raise RuntimeError(f"it did not start: {self.errors.read_text()}") from None
            self.url, self.scheduler = said["url"], said["scheduler"]

    def connect(self, user: str | None = None) -> Any:
        self._connections.append(hs.connect(self.url, token=self.tokens.get(user), ca_file=self.ca))
        return self._connections[-1]

    def family(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self, kind: str = "") -> list[psutil.Process]:
        return workers_of(self.process, kind)

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.process.send_signal(number)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            error.add_note(f"The service's errors:\n{self.errors.read_text()[-3000:]}")
        for connection in self._connections:
            connection.close()
        self.stop()


@contextlib.contextmanager
def joined(service: Served) -> Iterator["subprocess.Popen[str]"]:
    """`hybridsched worker`, with one CPU worker."""
    command = [*COMMAND, "worker", service.scheduler, "--cpu-workers", "1", "--gpus", "0", "--json"]
    if service.ca:
        command += ["--credentials", str(service.state / "credentials" / "worker")]
    with service.errors.open("a") as errors:
        options: Any = {"stdout": subprocess.PIPE, "stderr": errors, "env": service.environment}
        process = subprocess.Popen(command, text=True, **options)
    try:
        read_json(process)
        yield process
        assert process.poll() is None, "the joined worker gave up"
    finally:
        process.terminate()
        process.wait(60)


def read_json(process: "subprocess.Popen[str]") -> Any:
    """What a command prints once it runs."""
    assert process.stdout is not None
    with process.stdout as lines:
        return json.loads("".join(itertools.takewhile(lambda x: x != "}\n", lines)) + "}")


def workers_of(launcher: "subprocess.Popen[str]", kind: str = "") -> list[psutil.Process]:
    found = []
    for child in psutil.Process(launcher.pid).children():
        with contextlib.suppress(psutil.Error):
            words = child.cmdline()
            if "hybridsched.runtime.worker" in words and kind in json.loads(words[-1])["kind"]:
                found.append(child)
    return found


def clique(vertices: int, extent: int, seed: int = 0) -> tuple[list[Any], float]:
    """A matrix on each edge of a complete graph: `extent ** vertices` multiply-adds on any path.

    Each matrix is a sum of two outer products, so the value is a short sum of products of sums.
    """
    edges = list(itertools.combinations(range(vertices), 2))
    factors = np.random.default_rng(seed).uniform(0.3, 1.1, (len(edges), 2, 2, extent))
    value = 0.0
    for terms in itertools.product(range(2), repeat=len(edges)):
        weights = np.ones((vertices, extent))
        for edge, factor, term in zip(edges, factors, terms):
            weights[list(edge)] *= factor[term]
        value += weights.sum(axis=1).prod()
    equation = ",".join("".join("abcdefgh"[x] for x in edge) for edge in edges) + "->"
    return [equation, *(each[:, 0].T @ each[:, 1] for each in factors)], value

"""Reads the files in deploy/, and runs their commands and variables as processes of this machine.

Only this is substituted:

- A path under /etc, /opt or /var moves into a folder that stands for the host or the container.
- The hosts 0.0.0.0, HOST and hybridsched-scheduler become 127.0.0.1.
- The server takes free ports, which then stand for 8786 and 8787.

Users, volumes, limits and namespaces are the platform's part, and are not imitated.
"""

import configparser
import json
import os
import re
import shlex
import subprocess
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import yaml
from waiting import until

REPOSITORY = Path(__file__).parents[1]
DEPLOY = REPOSITORY / "deploy"
SCRIPTS = sysconfig.get_path("scripts")
PATIENCE_S = 90


@dataclass(frozen=True)
class Command:
    words: list[str]
    variables: dict[str, str] = field(default_factory=dict)


def documents(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


def instructions(keyword):
    """The arguments of each such instruction of the Dockerfile."""
    lines = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.removeprefix(keyword).strip() for line in lines if line.startswith(f"{keyword} ")]


def in_image(arguments=None, variables=()):
    [entry], [default] = instructions("ENTRYPOINT"), instructions("CMD")
    own = dict(x.split("=", 1) for line in instructions("ENV") for x in shlex.split(line))
    return Command(json.loads(entry) + (arguments or json.loads(default)), own | dict(variables))


def health_check(container):
    [check] = instructions("HEALTHCHECK")
    return Command(json.loads(check.partition(" CMD ")[2]), container.variables)


def compose_service(name):
    return documents(name)[0]["services"]["hybridsched"]


def in_compose(service, **given):
    words = [re.sub(r"\$\{(\w+):\?.*\}", lambda x: given[x[1]], x) for x in service["command"]]
    return in_image(words, service.get("environment", {}))


def in_pod(pod):
    [container] = pod["containers"]
    assert "command" not in container, "it would replace the image's entry point"
    own = {each["name"]: each["value"] for each in container.get("env", [])}
    return in_image(
        [re.sub(r"\$\((\w+)\)", lambda x: own[x[1]], x) for x in container["args"]], own
    )


def unit_text(name):
    return (DEPLOY / "systemd" / name).read_text().replace("\\\n", " ")


def unit_settings(name):
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    parser.read_string(unit_text(name))
    return parser["Service"]


def in_unit(name, **from_file):
    lines = re.findall(r"^Environment=(.*)", unit_text(name), re.MULTILINE)
    own = dict(x.split("=", 1) for line in lines for x in shlex.split(line)) | from_file
    words = shlex.split(unit_settings(name)["ExecStart"])
    return Command([re.sub(r"\$\{(\w+)\}", lambda x: own[x[1]], x) for x in words], own)


class Site:
    """The hosts of one deployment."""

    def __init__(self, folder):
        self._folder, self._ports, self._processes = folder, {"8786": "0", "8787": "0"}, []

    def path(self, host, inside):
        root = self._folder / host
        if not root.exists():
            (root / "var/tmp").mkdir(parents=True)
            (home := root / instructions("WORKDIR")[0][1:]).mkdir(parents=True)
            (home / "bin").symlink_to(SCRIPTS)
            for *sources, target in map(str.split, instructions("COPY")):
                for source in (REPOSITORY / x for x in sources if target == "./"):
                    (home / source.name).symlink_to(source.resolve(strict=True))
        return root / inside.lstrip("/")

    def substituted(self, host, text):
        text = re.sub(r"^0\.0\.0\.0$|(?<=//)(HOST|hybridsched-scheduler)(?=:)", "127.0.0.1", text)
        text = re.sub(r"(?:^|(?<=:))878[67]\b", lambda x: self._ports[x[0]], text)
        return str(self.path(host, text)) if re.match("/(etc|opt|var)/", text) else text

    def start(self, host, command):
        ports = {"DASK_HYBRIDSCHED__SERVICE__PORT": "8786"}
        ports["DASK_HYBRIDSCHED__SERVICE__HTTP_PORT"] = "8787"
        own = {x: self.substituted(host, y) for x, y in (ports | command.variables).items()}
        log = self.path(host, f"output-{len(self._processes)}.txt")
        with log.open("w") as output:
            process = subprocess.Popen(
                [self.substituted(host, word) for word in command.words],
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=log.parent,
                env={**os.environ, "PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}", **own},
            )
        process.said = log.read_text
        self._processes.append(process)
        return process

    def run(self, host, command):
        (process := self.start(host, command)).wait(PATIENCE_S)
        return process

    def serve(self, host, command):
        server = self.start(host, command)
        found = _awaited(
            server, r"(?s)https://127.0.0.1:(\d+)/jobs.*tls://127.0.0.1:(\d+).*workers"
        )
        self._ports = {"8787": found[1], "8786": found[2]}
        return server

    def close(self):
        for process in self._processes:
            process.kill()  # its workers end with it
            process.wait()


def names_of(worker):
    """Once the command has joined."""
    return _awaited(worker, r"joined tls://\S+: (.*)\n")[1].split(", ")


def terminate(process, grace_s):
    """The exit status after SIGTERM to it alone. Nothing that it started may be left."""
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    status = process.wait(grace_s)
    assert family and not [each for each in family if each.is_running()]
    assert "Traceback" not in process.said(), process.said()
    return status


def _awaited(process, pattern):
    until(lambda: re.search(pattern, process.said()) or process.poll() is not None, PATIENCE_S)
    assert process.poll() is None, process.said()
    return re.search(pattern, process.said())

"""A helper process, which reads uploads and plans them where they can harm no other job.

The server pickles a call of one of these functions to standard input, and reads the answer.
"""

import os
import pickle
import struct
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hybridsched.errors import ClusterError, HybridschedError, InputError
from hybridsched.formats.incoming import Limits, input_token, named_files, read_upload
from hybridsched.runtime.jobs.drafting import rehearse
from hybridsched.runtime.jobs.recipe import Recipe
from hybridsched.runtime.request import Options, Paths
from hybridsched.service.requests import Kind, Survey
from hybridsched.service.surveying import survey
from hybridsched.storage import Stored, stored
from hybridsched.storage.files import reading

LENGTH = struct.Struct("<Q")


class Source(NamedTuple):
    upload: bytes | Path
    kind: Kind
    limits: Limits
    folder: Path


class Rehearsed(NamedTuple):
    arguments: Sequence[Any]
    paths: Paths | None
    inputs: str
    files: list[Stored]


def inspect(source: Source, options: Options, planning_s: float) -> Survey:
    return survey(_read(source, verify=True), options, planning_s)


def plan(source: Source, options: Options, is_graph: bool, recipe: Recipe) -> Rehearsed:
    arguments = _read(source, verify=False)
    rehearse(arguments, options, is_graph, recipe)
    return Rehearsed(arguments, recipe.paths, input_token(arguments), named_files(arguments))


def check_unchanged(files: Sequence[Stored]) -> None:
    """Otherwise some tasks may have read the old values, and some the new."""
    for each in files:
        with reading(str(each)):
            if stored.inspect(each.place).token != each.token:
                raise InputError("changed while the job ran; submit it again")


def _read(source: Source, verify: bool) -> list[Any]:
    return read_upload(source.upload, source.kind, source.limits, source.folder, verify)


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_watch_server, args=(os.getppid(),), daemon=True).start()
    while head := sys.stdin.buffer.read(LENGTH.size):
        answer = _answer(sys.stdin.buffer.read(LENGTH.unpack(head)[0]))
        try:
            answers.write(LENGTH.pack(len(answer)))
            answers.write(answer)
            answers.flush()
        except BrokenPipeError:  # the server was killed
            os._exit(0)
        del answer


def _answer(call: bytes) -> bytes:
    function, arguments = pickle.loads(call)
    try:
        return pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL)
    except HybridschedError as error:
        return pickle.dumps(error)
    except Exception as error:  # the server reports it, and this process can go on
        return pickle.dumps(ClusterError(f"the job failed: {type(error).__name__}: {error}"))


def _watch_server(server: int) -> None:
    while os.getppid() == server:
        time.sleep(0.25)
    os._exit(0)


if __name__ == "__main__":
    main()

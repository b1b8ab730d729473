"""Keeps the results of a job's tasks on disk, so that the job can go on after its owner has died.

They are only of use to the very same tasks, so the folder also keeps what the plan was made from.
"""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from hybridsched.backends.host_memory import Array
from hybridsched.cost.operation import Graph
from hybridsched.errors import InputError
from hybridsched.runtime import store
from hybridsched.runtime.jobs.recipe import Recipe, recipe_from_record, recipe_to_record
from hybridsched.storage.files import replacing

FORMAT_VERSION = 1
SAVED_BYTES_PER_S = 50e6
"""Of a task's time. A larger result is made again, which costs less than writing all such."""
_LEAST_JOB_S = 1.0
_SPARED_SHARE = 0.5  # of the disk that was free at the start


class Journal:
    """A task that cannot be saved is no error. `inputs` must change whenever the operands do."""

    def __init__(self, folder: Path, inputs: str = "") -> None:
        self._folder, self.inputs = folder, inputs
        record = store.read(folder / "plan.json")
        is_ours = isinstance(record, dict) and record.get("format_version") == FORMAT_VERSION
        self._record = record if is_ours else {}
        self._writer = ThreadPoolExecutor(1, "hybridsched-journal")
        self._spared_bytes = 0
        self.saved = 0
        """How many tasks have reached the disk since this object was made."""

    def recipe(self) -> Recipe | None:
        """That of an earlier run, if it saved a task."""
        return recipe_from_record(self._record.get("recipe")) if self._numbers() else None

    def begin(self, graph: Graph, predicted_s: float, recipe: Recipe) -> bool:
        """Whether the job is worth saving. What another plan saved is dropped."""
        fingerprint = _fingerprint(graph, self.inputs) if len(graph.tasks) > 1 else ""
        if fingerprint != self._record.get("fingerprint"):
            self._record = {}
            if self._folder.exists():
                shutil.rmtree(self._folder)
            if not fingerprint or predicted_s < _LEAST_JOB_S:
                return False
        record = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._spared_bytes = int(_SPARED_SHARE * shutil.disk_usage(self._folder).free)
            if not self._record:
                with replacing(self._folder / "plan.json") as stream:
                    stream.write(json.dumps(record | {"recipe": recipe_to_record(recipe)}).encode())
        except (OSError, InputError):
            return False
        return True

    def finished(self, graph: Graph) -> list[int]:
        """The tasks whose files are whole."""

        def is_whole(number: int) -> bool:
            with contextlib.suppress(OSError, ValueError, EOFError, IndexError):
                array, operation = self.load(number), graph.tasks[number].operation
                return (array.shape, array.dtype) == (operation.shape, operation.dtype)
            return False

        return list(filter(is_whole, self._numbers()))

    def load(self, number: int) -> Array:
        array: Array = np.load(self._path(number), mmap_mode="r", allow_pickle=False)
        return array

    def save(self, number: int, array: Array) -> None:
        """In the background; the array must keep its values."""
        self._writer.submit(self._write, number, array)

    def discard(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._writer.submit(self._path(number).unlink, missing_ok=True)

    def close(self) -> None:
        """Waits for what is being saved."""
        self._writer.shutdown()

    def _write(self, number: int, array: Array) -> None:
        with contextlib.suppress(OSError, InputError):
            if shutil.disk_usage(self._folder).free - array.nbytes > self._spared_bytes:
                with replacing(self._path(number)) as stream:
                    np.save(stream, array, allow_pickle=False)
                self.saved += 1

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.npy"

    def _numbers(self) -> list[int]:
        return sorted(int(x.stem) for x in self._folder.glob("*.npy") if x.stem.isdecimal())


def _fingerprint(graph: Graph, inputs: str) -> str:
    """An operation whose `repr` does not describe it has its address there, and never matches."""
    digest, numbers = hashlib.sha256(repr((inputs, graph.results)).encode()), dict[int, int]()
    for task in graph.tasks:
        if id(task.operation) not in numbers:
            numbers[id(task.operation)] = len(numbers)
            digest.update(repr(task.operation).encode())
        place = numbers[id(task.operation)], task.sources, task.regions, task.target, task.region
        digest.update(repr(place).encode())
    return digest.hexdigest()

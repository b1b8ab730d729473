"""The folder where calibrations, paths and tuned kernels are kept. Losing it costs only time."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def folder() -> Path:
    if chosen := os.environ.get("HYBRIDSCHED_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hybridsched")


def digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:24]


def location(kind: str, key: object) -> Path:
    return folder() / kind / f"{digest(key)}.json"


def read(path: Path) -> Any:
    """None if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write(path: Path, record: object) -> bool:
    return write_bytes(path, json.dumps(record).encode())


def write_bytes(path: Path, data: bytes) -> bool:
    """All or nothing, since other processes read it; False where the folder cannot be written."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True


@contextlib.contextmanager
def exclusive(name: str) -> Iterator[None]:
    """One process at a time, if the folder can be written and the holder lets go in a minute."""
    import locket

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, locket.LockError):
            folder().mkdir(parents=True, exist_ok=True)
            stack.enter_context(locket.lock_file(str(folder() / f"{name}.lock"), timeout=60))
        yield

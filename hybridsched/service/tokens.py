"""Users' tokens. The file has only their digests, and a running service follows its changes."""

import contextlib
import hashlib
import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from hybridsched.errors import InputError
from hybridsched.service.records import Viewer
from hybridsched.storage.files import file_token, reading, replacing

FILE, FORMAT_VERSION = "tokens.json", 1


class _User(BaseModel):
    sha256: str
    is_admin: bool = False


class _File(BaseModel):
    format_version: int = FORMAT_VERSION
    users: dict[str, _User] = {}


class Tokens:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._viewers = _by_digest(_read(self._path))
        self._seen: object = None

    def viewer(self, token: str) -> Viewer | None:
        self._follow()
        return self._viewers.get(_digest(token.strip()))

    def _follow(self) -> None:
        """While the file is missing or damaged, no token is valid."""
        seen = None
        with contextlib.suppress(OSError):
            seen = file_token(self._path.stat())
        if seen is None or seen != self._seen:
            try:
                self._viewers = _by_digest(_read(self._path))
            except InputError as error:
                if self._viewers:
                    logging.getLogger("hybridsched.service").error("%s", error)
                self._viewers = {}
            self._seen = seen


def check_users(folder: Path, users: Mapping[str, bool], revoked: Sequence[str]) -> None:
    for name in users:
        if not (name.isprintable() and 0 < len(name) <= 100 and name == name.strip()):
            raise InputError(f"a user's name must be 1 to 100 printable letters, not {name!r:.80}")
    if unknown := set(revoked) - set(_read_if_any(folder / FILE).users):
        raise InputError(f"{min(unknown)!r:.80} has no token")


def issue(folder: Path, users: Mapping[str, bool], revoked: Sequence[str]) -> dict[str, str]:
    """New tokens for these users, each with whether it is an administrator. Their old ones end."""
    path = folder / FILE
    kept = {name: user for name, user in _read_if_any(path).users.items() if name not in revoked}
    tokens = {name: f"hs_{secrets.token_urlsafe(32)}" for name in users}
    kept |= {x: _User(sha256=_digest(token), is_admin=users[x]) for x, token in tokens.items()}
    with replacing(path) as stream:
        stream.write(_File(users=kept).model_dump_json(indent=2).encode())
    return tokens


def _read_if_any(path: Path) -> _File:
    return _read(path) if path.exists() else _File()


def _read(path: Path) -> _File:
    with reading(str(path)):
        data = path.read_bytes()
        try:
            found = _File.model_validate_json(data.decode(json.detect_encoding(data)))
        except ValidationError as error:
            raise InputError(f"is no file of tokens: {error.errors()[0]['msg']}") from None
        if found.format_version > FORMAT_VERSION:
            raise InputError(f"has format version {found.format_version}; upgrade hybridsched")
    return found


def _by_digest(file: _File) -> dict[str, Viewer]:
    return {user.sha256: Viewer(name, user.is_admin) for name, user in file.users.items()}


def _digest(token: str) -> str:
    """A token has 256 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()

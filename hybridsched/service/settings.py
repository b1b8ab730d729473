"""The operator's settings: Dask's configuration under `hybridsched.service`, and the flags."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hybridsched.errors import InputError
from hybridsched.formats.incoming import Limits
from hybridsched.model.units import GIB, parse_bytes
from hybridsched.runtime import configuration
from hybridsched.runtime.hardware import host_memory


def _listed(separator: str) -> BeforeValidator:
    def split(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return [each.strip() for each in value.split(separator) if each.strip()]

    return BeforeValidator(split)


def _default_state() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "hybridsched")


Bytes = Annotated[int, BeforeValidator(lambda value: parse_bytes(value, "it"))]
Seconds = Annotated[float, BeforeValidator(lambda value: configuration.seconds(value, "it"))]
Folder = Annotated[Path, BeforeValidator(lambda x: os.path.realpath(os.path.expanduser(str(x))))]
Port = Annotated[int, Field(ge=0, le=65535)]


class Settings(BaseModel):
    """docs/operating.md says what each means."""

    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    host: str = "127.0.0.1"
    port: Port = 8786
    http_port: Port = 8787
    state: Folder = Field(default_factory=_default_state)
    cpu_workers: int | None = None
    gpus: int | list[int] | None = None
    profiles: Folder | None = None
    credentials: Folder | None = None
    trusted_network: bool = False
    allowed_hosts: Annotated[list[str], _listed(",")] = []
    roots: Annotated[list[Folder], _listed(os.pathsep)] = []
    memory: Bytes = Field(default_factory=lambda: host_memory()[0] // 2)
    retention: Annotated[Seconds, Field(gt=0)] = 30 * 86400
    in_server: Annotated[Seconds, Field(ge=0, le=1)] = 0.01
    max_upload: Bytes = 64 * GIB
    max_unpacked: Bytes = 128 * GIB
    max_tensors: Annotated[int, Field(gt=0)] = 100_000
    max_planning: Annotated[Seconds, Field(gt=0)] = 300
    max_queued: Annotated[int, Field(gt=0)] = 10_000

    @property
    def credentials_folder(self) -> Path:
        return self.credentials or self.state / "credentials"

    @property
    def limits(self) -> Limits:
        return Limits(self.max_unpacked, self.max_tensors, tuple(self.roots))


def read_settings(**flags: Any) -> Settings:
    """A flag that is None was not given."""
    given = configuration.section("service") | {k: x for k, x in flags.items() if x is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]).replace("_", "-")
        if first["type"] == "extra_forbidden":
            raise InputError(f"hybridsched.service.{name} is not a setting") from None
        why = first["msg"].removeprefix("Value error, ")
        raise InputError(f"the setting {name} cannot be {first['input']!r:.80}: {why}") from None

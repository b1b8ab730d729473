"""What a user asked for, and what was found out about it. The state keeps it until the job ends."""

import functools
import json
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from hybridsched.errors import InputError
from hybridsched.runtime.request import Options, parse_host_limit, parse_options

Kind = Literal["npz", "json", "yaml"]


class Choices(BaseModel):
    """The query of a submission."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field("", max_length=200, description="Any text.")
    priority: int = Field(0, ge=-1000, le=1000, description="Among your own jobs, highest first.")
    device: str = Field("auto", description="auto, cpu or gpu.")
    optimize: str = Field(
        "auto", description="auto, greedy, optimal, none, search:30s, or a path as a JSON list."
    )
    dtype: str | None = Field(None, description="Of the result, such as complex128.")
    memory_limit: str | None = Field(None, description="For each device, such as 2GiB.")
    host_limit: str | None = Field(None, description="For intermediates in host memory.")
    values: bool = Field(False, description="Include the results if the job has ended already.")

    def check(self) -> None:
        _ = self.options, self.host_bytes

    @property
    def options(self) -> Options:
        return _options(self.dtype, self.optimize, self.device, self.memory_limit)

    @property
    def host_bytes(self) -> int | None:
        return parse_host_limit(self.host_limit)


class Survey(BaseModel):
    """Work and sizes are those of a quick path, which the plan's may better by far."""

    result_bytes: list[int]
    operand_bytes: int
    """Of those that are loaded."""
    largest_bytes: int
    between_bytes: int
    """Of all that a graph's steps hand to each other."""
    multiply_adds: float
    traffic_bytes: float
    dtype: str
    needs: list[str]
    """Kinds of device."""
    is_graph: bool
    is_light: bool
    """Whether planning it is bounded by the time that it takes to run."""


class Request(BaseModel):
    kind: Kind
    choices: Choices
    survey: Survey


@functools.lru_cache(maxsize=64)
def _options(dtype: str | None, optimize: str, device: str, memory_limit: str | None) -> Options:
    try:
        path = json.loads(optimize) if optimize.startswith("[") else optimize
    except (ValueError, RecursionError):
        raise InputError(f"optimize is no path in JSON: {optimize!r:.80}") from None
    return parse_options(dtype, path, device, memory_limit)

"""What the service says about jobs and itself. These models are also its OpenAPI schemas."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from hybridsched.model.spans import Lane

Status = Literal["queued", "running", "finished", "failed", "cancelled"]
ENDED = frozenset({"finished", "failed", "cancelled"})


class Viewer(NamedTuple):
    """Who asks. An administrator sees every job, as everyone does on a service without tokens."""

    name: str
    is_admin: bool


class ResultInfo(BaseModel):
    dtype: str
    shape: list[int]
    format: Literal["npy", "npz"] = Field(description="npz holds a block tensor.")
    nbytes: int = Field(description="Of the file.")


class Problem(BaseModel):
    error: str = Field(description="The name of the Python exception, such as InputError.")
    message: str


class JobInfo(BaseModel):
    """Moments are in seconds since 1970."""

    id: str
    name: str
    user: str
    priority: int
    status: Status
    submitted_at: float
    started_at: float | None = None
    ended_at: float | None = None
    waits_for: str | None = Field(
        default=None, description="Why a job that has not ended does not run."
    )
    progress: float = Field(
        default=0.0, description="The share of the predicted work that is done."
    )
    left_s: float | None = None
    predicted_s: float | None = None
    actual_s: float | None = None
    memory_bytes: int = Field(default=0, description="The projection by which the job is admitted.")
    starts: int = Field(
        default=0, description="Above 1 if the service was restarted during the job."
    )
    restored_tasks: int = Field(
        default=0, description="Tasks that a restart did not have to repeat."
    )
    results: list[ResultInfo] = []
    problem: Problem | None = None


class TaskInfo(BaseModel):
    """A task waits for all those that make one of the arrays that it reads."""

    name: str
    state: Literal["waiting", "running", "done", "restored"]
    device: str = Field(description="A forecast while the task waits.")
    kind: Literal["cpu", "gpu"]
    reads: list[int] = Field(description="Arrays that other tasks make.")
    makes: int
    pieces: int
    predicted_s: float
    actual_s: float | None
    compute_s: float
    transfer_s: float
    bytes_in: int
    bytes_out: int
    rejected: dict[str, str] = Field(description="Why each other device lost.")


class StepInfo(BaseModel):
    task: int
    step: int
    contraction: str
    kernels: str
    device: str
    multiply_adds: int
    predicted_s: float


class EventInfo(BaseModel):
    """Times are from the job's start."""

    device: str
    lane: Lane
    name: str
    start_s: float
    end_s: float
    nbytes: int


class Detail(BaseModel):
    """A job's plan and what has come of it so far. It is empty until the job has been planned."""

    operands: int = 0
    shape: list[int] = []
    dtype: str = ""
    multiply_adds: int = 0
    peak_bytes: int = 0
    predicted_s: float = 0.0
    actual_s: float | None = None
    steps: list[StepInfo] = []
    tasks: list[TaskInfo] = []
    events: list[EventInfo] = []


class DeviceInfo(BaseModel):
    name: str
    kind: Literal["cpu", "gpu"]
    model: str
    memory_bytes: int = Field(description="The budget of a task.")


class ServiceInfo(BaseModel):
    version: str
    user: str
    is_admin: bool
    scheduler: str = Field(description="The address for `hybridsched worker`.")
    devices: list[DeviceInfo]
    limits: dict[str, float]

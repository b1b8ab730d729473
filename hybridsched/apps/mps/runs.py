"""What TEBD and DMRG share: checks, progress, and a state that is finished lazily."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

import hybridsched as hs
from hybridsched.apps.mps.canonical import canonical_form
from hybridsched.apps.mps.devices import Devices, Run
from hybridsched.apps.mps.model import Model, check_model
from hybridsched.apps.mps.sites import Array, Site
from hybridsched.apps.mps.state import State
from hybridsched.checks import check_callback
from hybridsched.errors import InputError

_POLL_S = 0.2


class RoughState(State):
    """Tensors whose Schmidt values are not exactly known. Reading either makes them canonical."""

    def __init__(
        self,
        sites: Sequence[Site],
        rough: Callable[[], Sequence[hs.BlockTensor]],
        time: float,
        discarded: float,
        run: Run | None,
        devices: Devices,
    ) -> None:
        self._describe(sites, time, discarded, run)
        self.rough, self._where = rough, (devices.device, devices.memory_limit, devices.keeper)

    @property
    def tensors(self) -> Sequence[hs.BlockTensor]:
        return self._form[0]

    @property
    def schmidt(self) -> Sequence[Array]:
        return self._form[1]

    @cached_property
    def _form(self) -> tuple[Sequence[hs.BlockTensor], Sequence[Array]]:
        tensors, schmidt = canonical_form(self.rough(), *self._where)
        self.rough = lambda: tensors
        return tensors, schmidt


def check_start(model: Model, state: Any, callback: Any, method: str) -> None:
    check_model(model)
    if not isinstance(state, State):
        raise InputError(
            f"{method} starts from a State, such as neel(model), not {type(state).__name__}"
        )
    state.check_fits(model)
    if len(model) < 2:
        raise InputError(f"{method} needs at least 2 sites")
    check_callback(callback, "callback")


def is_true(answer: Any) -> bool:
    """A callback that happens to return a count or a list must not stop the run."""
    return isinstance(answer, bool | np.bool_) and bool(answer)


@contextlib.contextmanager
def progress_bar(is_shown: bool, name: str, total: int) -> Iterator[Callable[[str, int], None]]:
    """Gives a function of a remark and the units done. The bar goes to standard error."""
    if not is_shown:
        yield lambda remark, done: None
        return
    from rich import progress
    from rich.console import Console

    columns = *progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[remark]}")
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(name, total=total, remark="")
        yield lambda remark, done: bar.update(task, completed=done, remark=remark)


def wait_for(job: Any, progress: bool, name: str) -> Any:
    try:
        with progress_bar(progress, name, 100) as show:
            while not job.wait(_POLL_S):
                show("", int(100 * job.progress))
        return job.result()
    finally:
        job.cancel()  # after an interrupt; an ended job stays as it is

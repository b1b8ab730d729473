"""How TEBD and DMRG deal with their caller: its arguments, callback and progress bar."""

import contextlib
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsched.apps.mps.model import Model, check_model
from hybridsched.apps.mps.state import State
from hybridsched.checks import check_callback
from hybridsched.errors import InputError
from hybridsched.toolkit import result_of

if TYPE_CHECKING:
    from rich.console import Console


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

    columns = *progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[remark]}")
    with progress.Progress(*columns, console=console(), redirect_stdout=False) as bar:
        task = bar.add_task(name, total=total, remark="")
        yield lambda remark, done: bar.update(task, completed=done, remark=remark)


def console() -> "Console":
    """For progress bars. A notebook without ipywidgets gets them as a terminal does."""
    from rich.console import Console

    if (plain := Console(stderr=True)).is_jupyter and not find_spec("ipywidgets"):
        return Console(force_jupyter=False, force_terminal=True)
    return plain


def wait_for(job: Any, progress: bool, name: str) -> Any:
    with progress_bar(progress, name, 100) as show:
        return result_of(job, lambda share: show("", int(100 * share)))

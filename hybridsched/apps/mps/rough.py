"""A state that is made canonical only when it is read."""

from collections.abc import Callable, Sequence
from functools import cached_property

import hybridsched as hs
from hybridsched.apps.mps.canonical import canonical_form
from hybridsched.apps.mps.devices import Devices, Run
from hybridsched.apps.mps.sites import Array, Site
from hybridsched.apps.mps.state import State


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

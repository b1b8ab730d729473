"""Matrix product states: TEBD and DMRG on whichever device is faster.

The names in `__all__` are the public interface. The modules are private.
"""

from hybridsched.apps.mps.devices import Run
from hybridsched.apps.mps.evolution import Step, tebd
from hybridsched.apps.mps.files import load
from hybridsched.apps.mps.ground_state import Sweep, dmrg
from hybridsched.apps.mps.model import Model
from hybridsched.apps.mps.models import hubbard, xxz
from hybridsched.apps.mps.product_states import neel, product_state
from hybridsched.apps.mps.scans import scan
from hybridsched.apps.mps.site_kinds import boson, electron, fermion, spin
from hybridsched.apps.mps.sites import Site
from hybridsched.apps.mps.state import State
from hybridsched.apps.mps.tenpy_states import from_tenpy

__all__ = [
    "Model",
    "Run",
    "Site",
    "State",
    "Step",
    "Sweep",
    "boson",
    "dmrg",
    "electron",
    "fermion",
    "from_tenpy",
    "hubbard",
    "load",
    "neel",
    "product_state",
    "scan",
    "spin",
    "tebd",
    "xxz",
]

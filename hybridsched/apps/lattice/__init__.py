"""Lattice QCD: Wilson, clover and asqtad solves, on a lattice cut in any of its four dimensions."""

from hybridsched.apps.lattice.costs import stencil
from hybridsched.apps.lattice.dirac import Dirac
from hybridsched.apps.lattice.fermions import GAMMA, Staggered, Wilson
from hybridsched.apps.lattice.files import load, save
from hybridsched.apps.lattice.files.means import plaquette
from hybridsched.apps.lattice.gauge import random, unit, weak
from hybridsched.apps.lattice.results import ConvergenceError, Pion, Progress, Solution

__all__ = [
    "GAMMA",
    "ConvergenceError",
    "Dirac",
    "Pion",
    "Progress",
    "Solution",
    "Staggered",
    "Wilson",
    "load",
    "plaquette",
    "random",
    "save",
    "stencil",
    "unit",
    "weak",
]

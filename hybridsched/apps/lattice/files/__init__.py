"""Reads and writes gauge fields in the NERSC and ILDG formats."""

from hybridsched.apps.lattice.files.dispatch import load, save

__all__ = ["load", "save"]

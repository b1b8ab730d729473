"""The perturbative triples correction, (T), to a closed-shell CCSD energy."""

from hybridsched.apps.triples.correction import energy
from hybridsched.apps.triples.files import from_file
from hybridsched.apps.triples.pyscf_objects import from_pyscf

__all__ = ["energy", "from_file", "from_pyscf"]

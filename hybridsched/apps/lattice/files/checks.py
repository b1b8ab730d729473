"""Checks links against what their file states, and against what a file can hold."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from hybridsched.apps.lattice.files.layout import Layout, link_name, spans
from hybridsched.apps.lattice.files.means import measure
from hybridsched.apps.lattice.gauge import third_row
from hybridsched.errors import InputError

NUMBER = re.compile(r"[+-]?(\d{1,40}(\.\d{0,60})?|\.\d{1,60})([de][+-]?\d{1,3})?", re.I | re.A)

# By a file's bits. Writers measure before they round, and some work in 32 bits but write 64.
_MEAN_TOLERANCE = {32: 1e-5, 64: 1e-7}
_COARSEST_DIGIT = 0.01  # printf's %g drops trailing zeros, so "1" does not mean 1 ± 1
_UNITARY_TOLERANCE = 1e-4  # lets links drift, as they do in single precision
_SU3_TOLERANCE = 1e-5  # lets links that came from a 32-bit file be stored in two rows
_LARGEST = float(np.finfo(np.float32).max)  # for either precision, so that the plaquette is finite
_ADVICE = "verify=False reads the file all the same"


@dataclass(frozen=True)
class Claims:
    """What a file says of its links. The means are text, whose digits tell their precision."""

    bits: int
    checksum_matched: bool
    plaquettes: Sequence[str]
    link_traces: Sequence[str]


def quoted(text: str) -> str:
    return repr(text[:40]) + "..." * (len(text) > 40)


def extent(text: str, name: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or not int(text):
        raise InputError(f"{name} must be a whole number from 1 to 999,999,999, not {quoted(text)}")
    return int(text)


def hexadecimal(text: str, name: str) -> int:
    """Some writers print a sum that has run past 32 bits, of which the low ones count."""
    if not re.fullmatch(r"(0x)?[0-9a-f]{1,16}", text, re.I):
        raise mismatch(f"{name} must be a hexadecimal number, not {quoted(text)}")
    return int(text, 16) % 2**32


def mismatch(cause: str) -> InputError:
    return InputError(f"{cause}; {_ADVICE}")


def check_links(gauge: np.ndarray, claims: Claims) -> None:
    with np.errstate(all="ignore"):  # a flipped bit can make a number huge
        if not claims.checksum_matched and (fault := _fault(gauge, _unitarity, _UNITARY_TOLERANCE)):
            raise mismatch(f"the file has no checksum, and is not unitary: {fault}")
        if not claims.plaquettes and not claims.link_traces:
            return
        means = measure(gauge)
    # Rounding errors grow with the links, however small the means that they cancel to.
    slack, norm = _MEAN_TOLERANCE[claims.bits], max(1.0, means.norm)
    for text in claims.plaquettes:
        _check_mean("plaquette", means.plaquette, text, slack * norm * norm)
    for text in claims.link_traces:
        _check_mean("link trace", means.link_trace, text, slack * norm**0.5)


def check_storable(gauge: np.ndarray, layout: Layout) -> None:
    largest = max(max(x.max(), -x.min()) for x in (gauge.real, gauge.imag))
    if largest > _LARGEST:
        raise InputError(f"links must be below {_LARGEST:.3g} to be saved, not {largest:.3g}")
    if layout.rows == 2 and (fault := _fault(gauge, _speciality, _SU3_TOLERANCE)):
        raise InputError(f"rows=2 needs links in SU(3), but {fault}; use rows=3")


def _check_mean(name: str, found: float, text: str, slack: float) -> None:
    if not NUMBER.fullmatch(text):
        raise mismatch(f"the {name} must be a number, not {quoted(text)}")
    stated = Decimal(text.lower().replace("d", "e"))  # D is Fortran's
    last_digit = min(10.0 ** min(int(stated.as_tuple().exponent), 0), _COARSEST_DIGIT)
    if not np.isfinite(found) or abs(found - float(stated)) > last_digit + slack:
        raise mismatch(f"the {name} is {found:.12g}, but the file states {quoted(text)}")


def _fault(gauge: np.ndarray, errors: Callable[[np.ndarray], np.ndarray], limit: float) -> str:
    """Names the first link whose error is past the limit, if there is one."""
    for span in spans(gauge.shape, 0):
        found = errors(gauge[span])
        if len(places := np.argwhere(~(found <= limit))):
            x, y, z, t, mu = places[0]
            name = link_name(span.start + x, y, z, t, mu)
            return f"{name} is off by {found[x, y, z, t, mu]:.2g}, where {limit:g} is allowed"
    return ""


def _unitarity(links: np.ndarray) -> np.ndarray:
    errors = np.zeros(links.shape[:5])
    for i, j in zip(*np.triu_indices(3)):
        overlap = np.einsum("...i,...i", links[..., i, :].conj(), links[..., j, :])
        errors = np.maximum(errors, abs(overlap - int(i == j)))
    return errors


def _speciality(links: np.ndarray) -> np.ndarray:
    rebuilt = third_row(links[..., 0, :], links[..., 1, :])
    return np.maximum(_unitarity(links), abs(rebuilt - links[..., 2, :]).max(-1))

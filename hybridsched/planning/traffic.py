"""The copies that pieces need, and the time that they take together with the compute."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hybridsched.cost.predict import Copies, pipeline_s
from hybridsched.cost.profile import Curve, Profile
from hybridsched.model.dtypes import DType
from hybridsched.model.network import Shape, Term
from hybridsched.model.routine import Cut, count_loads, count_pieces

LARGEST = 1e140  # keeps sums of squares finite
_ROW_COST_BYTES = 512  # a copy loses about this much at the start of each contiguous row
_PIECE_LAUNCHES = 8  # the events and bookkeeping of one piece, in launches
_TILE_LAUNCHES = 24  # waking the thread that copies a tile out, and hearing from it


@dataclass(frozen=True)
class Traffic:
    """An array that is copied piece by piece. Its labels are outermost first."""

    labels: Term
    curve: Curve
    outward: bool


@dataclass(frozen=True)
class Timing:
    compute_s: float
    upload_s: float
    download_s: float
    bytes_in: int
    bytes_out: int
    total_s: float


def timing(
    compute_s: float,
    cuts: Sequence[Cut],
    traffic: Iterable[Traffic],
    sizes: Shape,
    dtype: DType,
    profile: Profile,
) -> Timing:
    """The time of all pieces with their copies, given that of their kernels alone."""
    chunks = {cut.label: cut.chunk for cut in cuts}
    filled = {cut.label: cut.extent / (cut.count * cut.chunk) for cut in cuts}
    ways: tuple[list[Copies], list[Copies]] = ([], [])
    for each in traffic:
        loads = float(bounded(count_loads(each.labels, cuts)))
        loads *= math.prod(filled.get(label, 1.0) for label in each.labels)
        nbytes, row_bytes = dtype.itemsize, 0
        for depth, label in reversed(list(enumerate(each.labels))):
            nbytes *= chunks.get(label, sizes[label])
            if label in chunks and depth and not row_bytes:
                row_bytes = nbytes
        rows = nbytes // row_bytes if row_bytes else 1
        each_s = each.curve(nbytes + (rows - 1) * _ROW_COST_BYTES)
        ways[each.outward].append(Copies(loads, each_s, nbytes))
    seconds = [sum(x.times * x.each_s for x in way) for way in ways]
    moved = [round(sum(x.times * x.each_bytes for x in way)) for way in ways]
    pieces = bounded(count_pieces(cuts))
    if profile.link is None:
        total_s = compute_s + sum(seconds)
    else:
        total_s = pipeline_s(ways[0], compute_s, ways[1], pieces, profile.link)
        total_s += sum(x.times - 1 for x in ways[1]) * _TILE_LAUNCHES * profile.launch_s
    total_s += profile.call_s + (pieces - 1) * _PIECE_LAUNCHES * profile.launch_s
    return Timing(compute_s, seconds[0], seconds[1], moved[0], moved[1], total_s)


def bounded(count: int) -> int:
    return min(count, int(LARGEST))

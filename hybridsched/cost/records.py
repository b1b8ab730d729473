"""The stored form of a calibration."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from hybridsched.cost.predict import DTYPE_NAMES
from hybridsched.cost.profile import Curve, Link, Profile, Solver
from hybridsched.cost.solvers import ROUTINES

FORMAT_VERSION = SOLVERS_VERSION = 1


def profile_to_record(profile: Profile) -> dict[str, Any]:
    fields = dataclasses.asdict(dataclasses.replace(profile, tuned={}, solvers={}))
    del fields["tuned"], fields["solvers"]  # each problem and each dtype has a record of its own
    return {"format_version": FORMAT_VERSION, **fields}


def profile_from_record(record: Any) -> Profile | None:
    """None if the record is damaged or of another version, so that it is measured again."""
    try:
        if record["format_version"] != FORMAT_VERSION or record["kind"] not in ("cpu", "gpu"):
            return None
        return Profile(
            kind=record["kind"],
            model=str(record["model"]),
            threads=int(_positive(record["threads"])),
            call_s=_positive(record["call_s"]),
            launch_s=_positive(record["launch_s"]),
            gemm={name: _curve(record["gemm"][name]) for name in DTYPE_NAMES.values()},
            direct=_curve(record["direct"]),
            permute=_curve(record["permute"]),
            memory_bytes_per_s=_positive(record["memory_bytes_per_s"]),
            link=_link(record["link"]) if record["kind"] == "gpu" else None,
        )
    except (KeyError, TypeError, ValueError):
        return None


def solvers_to_record(solvers: Mapping[str, Solver]) -> dict[str, Any]:
    curves = {x: dataclasses.asdict(y.seconds) | {"threads": y.threads} for x, y in solvers.items()}
    return {"format_version": SOLVERS_VERSION, **curves}


def solvers_from_record(record: Any) -> dict[str, Solver] | None:
    """Of one dtype; None as for a profile."""
    try:
        solvers: dict[str, Solver] = {
            name: Solver(
                _curve(record[name]), tuple(int(_positive(x)) for x in record[name]["threads"])
            )
            for name in ROUTINES
        }
        is_sound = all(len(x.threads) == len(x.seconds.sizes) for x in solvers.values())
        return solvers if is_sound and record["format_version"] == SOLVERS_VERSION else None
    except (KeyError, TypeError, ValueError):
        return None


def _positive(value: Any) -> float:
    if not 0 < float(value) < float("inf"):
        raise ValueError(value)
    return float(value)


def _curve(record: Any) -> Curve:
    return Curve(tuple(map(float, record["sizes"])), tuple(map(float, record["seconds"])))


def _link(record: Any) -> Link:
    return Link(
        upload=_curve(record["upload"]),
        upload_pinned=_curve(record["upload_pinned"]),
        download=_curve(record["download"]),
        download_pinned=_curve(record["download_pinned"]),
        duplex_bytes_per_s=_positive(record["duplex_bytes_per_s"]),
    )

"""The results of runs as JSON, as CSV and as a short table."""

import csv
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hybridsched.apps import mps
from hybridsched.cli.mps.cases import Case
from hybridsched.cli.mps.measuring import Row
from hybridsched.runtime.report import table

_SHOWN_ROWS = 10


@dataclass(frozen=True)
class Result:
    case: Case
    state: mps.State | None = None
    rows: Sequence[Row] = ()
    """One for each measured time; for DMRG just one."""
    sweeps: Sequence[Row] | None = None
    error: Exception | None = None


def as_record(results: Sequence[Result], settings: Mapping[str, Any]) -> dict[str, Any]:
    runs = [
        {
            "parameters": {**each.case.parameters, **settings},
            "error": each.error and str(each.error),
            "seconds": each.state and each.state.run and dict(each.state.run.seconds),
            "spilt_bytes": each.state and each.state.run and dict(each.state.run.spilt_bytes),
            "rows": list(each.rows),
            **({} if each.sweeps is None else {"sweeps": list(each.sweeps)}),
        }
        for each in results
    ]
    return {"swept": list(results[0].case.swept), "runs": runs}


def as_csv(results: Sequence[Result]) -> str:
    """A column for each site. Runs of fewer sites leave some empty."""
    rows = [{**each.case.swept, **row} for each in results for row in each.rows]
    columns: dict[str, dict[str, None]] = {}
    lines = []
    for row in rows:
        lines.append(dict[str, Any]())
        for name, value in row.items():
            cells = dict(_cells(name, value))
            columns.setdefault(name, {}).update(dict.fromkeys(cells))
            lines[-1] |= cells
    text = io.StringIO()
    head = [column for group in columns.values() for column in group]
    writer = csv.DictWriter(text, head, lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def as_text(results: Sequence[Result]) -> str:
    """Of the values for each site or bond, only the central one."""
    lines = []
    for each in results:
        stride = max(math.ceil((len(each.rows) - 1) / _SHOWN_ROWS), 1)
        for row in [*each.rows[:-1][::stride], *each.rows[-1:]]:
            lines.append(dict(_shown(*item) for item in {**each.case.swept, **row}.items()))
    head = list(dict.fromkeys(name for line in lines for name in line))
    return table(head, [[line.get(name, "-") for name in head] for line in lines])


def number(value: Any) -> Any:
    """Undoes `as_json`."""
    return complex(float(value["real"]), float(value["imag"])) if isinstance(value, dict) else value


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | dict):
        for key, part in enumerate(value) if isinstance(value, list) else value.items():
            yield from _cells(f"{name}_{key}", part)
    else:
        yield name, value


def _shown(name: str, value: Any) -> tuple[str, str]:
    digits = {"energy": 13, "discarded": 2, "variance": 2}.get(name, 6)
    if isinstance(value, list):
        name, value = f"central {name}", value[len(value) // 2]
    if isinstance(value, bool):
        return name, "yes" if value else "no"
    return name, f"{number(value):.{digits}g}" if isinstance(value, float | dict) else str(value)

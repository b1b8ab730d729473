"""HTML from templates. Every value in a panel is escaped, so what users wrote stays text."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from distributed.dashboard.components.scheduler import env as dask_templates
from jinja2 import ChoiceLoader, Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from hybridsched.model.units import format_bytes, format_seconds
from hybridsched.runtime.display.text import shortened

_FOLDER = Path(__file__).with_name("templates")


def panel(name: str, **values: Any) -> str:
    return str(getattr(_PANELS, name)(**values))


def _plain(value: object) -> object:
    return shortened(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _panels() -> object:
    templates = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=True,
        finalize=_plain,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "seconds": lambda x: "–" if x is None else format_seconds(x),
        "bytes": lambda x: "n/a" if x is None else format_bytes(int(x)),
        "rate": lambda x: "n/a" if x is None else f"{x / 1e9:.2f} GB/s",
        "percent": lambda x: "n/a" if x is None else f"{x:.0%}",
        "number": lambda x: f"{x:,}" if x < 10**6 else f"{min(x, 10**300):.3g}",
        "moment": lambda x: datetime.fromtimestamp(x, UTC).isoformat(timespec="seconds"),
    }
    return templates.get_template("panels.html").module


_PANELS = _panels()
assert dask_templates.loader is not None
FRAME = Environment(
    loader=ChoiceLoader([FileSystemLoader(_FOLDER), dask_templates.loader])
).get_template("page.html")
"""It extends Dask's template, which escapes nothing: give it panels and our own words only."""

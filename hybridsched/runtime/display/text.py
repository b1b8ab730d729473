"""Text that is fit to show: what users wrote, and tables that are cut short."""

from collections.abc import Sequence
from typing import NamedTuple

_MOST_CHARACTERS = 2000


class Sheet(NamedTuple):
    """A table, for a terminal or a notebook."""

    head: Sequence[str]
    rows: Sequence[Sequence[object]]
    more: str = ""
    """What it leaves out."""


def more(count: int, what: str) -> str:
    return f"... and {count} more {what}" if count else ""


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shortened(text: str, most: int = _MOST_CHARACTERS) -> str:
    """With control characters written out."""
    text = text if len(text) <= most else f"{text[: most - 1]}…"
    return text if text.isprintable() else printable(text)

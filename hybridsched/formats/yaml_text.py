"""Parses YAML from its events, so that no object is constructed and `no` stays a label."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from hybridsched.errors import InputError, LimitError
from hybridsched.formats.text import unique_keys

MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

_CHARACTERS_PER_VALUE = 32  # long text, such as base64, counts as many values
_SPACING = re.compile(r"(?:^|(?<=[:,-]))[ \u00a0]+", re.MULTILINE)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
# The Python tags are what yaml.dump writes for tuples and complex numbers.
_DATA_TAG = re.compile(
    r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map|python/(tuple|complex))"
)


@dataclass(frozen=True)
class Tagged:
    """Stands for a value with any other tag, which is an error only in an entry that we use."""

    tag: str

    def __repr__(self) -> str:
        return f"<tag {self.tag:.20}>"


def parse_yaml(text: str) -> Any:
    """Lists, dicts, None, plain decimal integers and, for every other scalar, its text."""
    # Text pasted from a web page has no-break spaces where YAML needs real ones.
    text = _SPACING.sub(lambda match: " " * len(match[0]), text)
    try:
        documents = [d for d in _Builder(text).children() if d is not None]
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.splitlines()[at : at + 1])
        cause = "indent with spaces, not tabs" if re.match(r" *\t", line) else error.problem
        raise InputError(f"invalid YAML at line {at + 1}, {line[:60]!r}: {cause}") from None
    if len(documents) != 1:
        raise InputError(f"holds {len(documents)} YAML documents; it may have one")
    return documents[0]


class _Builder:
    def __init__(self, text: str) -> None:
        events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        self._events = (
            e for e in events if isinstance(e, yaml.NodeEvent | yaml.CollectionEndEvent)
        )
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._written = self._aliased = 0

    def children(self, depth: int = 0) -> list[Any]:
        if depth > MAX_DEPTH:
            raise InputError(f"lists or mappings are nested too deeply (over {MAX_DEPTH} levels)")
        values = []
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                break
            is_alias = isinstance(event, yaml.AliasEvent)
            values.append(self._alias(event) if is_alias else self._value(event, depth))
        return values

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise InputError(f"the alias *{event.anchor} is used before its value is complete")
        value, count = self._anchors[event.anchor]
        self._aliased += count
        if self._aliased > MAX_ALIASED_VALUES:
            raise LimitError(f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return value

    def _value(self, event: Any, depth: int) -> Any:
        before = self._written + self._aliased
        self._written += 1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_VALUE
        value = _scalar(event) if isinstance(event, yaml.ScalarEvent) else self.children(depth + 1)
        if isinstance(event, yaml.MappingStartEvent):
            value = _mapping(value)
        if event.tag and not _DATA_TAG.fullmatch(event.tag):
            value = Tagged(event.tag.removeprefix("tag:yaml.org,2002:"))
        if event.anchor:
            self._anchors[event.anchor] = value, self._written + self._aliased - before
        return value


def _scalar(event: Any) -> Any:
    if event.implicit[0] or (event.tag or "").endswith((":int", ":null")):
        if event.value in ("", "~", "null", "Null", "NULL"):
            return None
        if _INTEGER.fullmatch(event.value):
            return int(event.value)
    if (event.tag or "").endswith("/complex") and "j" not in event.value:
        return f"{event.value}+0j"
    return event.value


def _mapping(items: list[Any]) -> dict[str, Any]:
    if any(isinstance(key, list | dict) for key in items[::2]):
        raise InputError("a list or mapping is used as a key")
    mapping = unique_keys(zip(map(str, items[::2]), items[1::2]))
    for key, value in mapping.items():
        if value is None and ":" in key:
            raise InputError(f"{key!r:.80} needs a space after its colon")
    merged = mapping.pop("<<", [])
    for defaults in merged if isinstance(merged, list) else [merged]:
        if not isinstance(defaults, dict):
            raise InputError("the merge key << needs a mapping or a list of mappings")
        mapping = defaults | mapping
    return mapping

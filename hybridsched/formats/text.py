"""Decodes text files and parses JSON."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hybridsched.errors import InputError, LimitError
from hybridsched.model.units import MIB, format_bytes
from hybridsched.storage.files import file_bytes

MAX_TEXT_BYTES = 16 * MIB


def read_text(path: Path) -> str:
    _check_size(file_bytes(path))
    return decode_text(path.read_bytes())


def decode_text(data: bytes) -> str:
    _check_size(len(data))
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError:
        if encoding != "utf-8" or b"\0" in data:
            raise InputError("is not text in UTF-8, UTF-16 or UTF-32") from None
        return data.decode("cp1252")


def parse_json(text: str) -> Any:
    try:
        return _decoder.decode(text)
    except json.JSONDecodeError as error:
        before, rest = text[: error.pos].rstrip(), text[error.pos :]
        cause = f"{error.msg}, found {rest[:30]!r}" if rest else "the text ends too early"
        if before.endswith(",") and rest.startswith(("]", "}")):
            cause = "remove the comma before the closing bracket"
        elif rest.startswith(("//", "/*", "#")):
            cause = "JSON has no comments; YAML does"
        raise InputError(f"invalid JSON at line {error.lineno}: {cause}") from None
    except RecursionError:
        raise InputError("lists or mappings are nested too deeply") from None


def unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"the key {key!r:.80} occurs twice")
        mapping[key] = value
    return mapping


def _check_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise LimitError(
            f"has {size:,} bytes but a text file may have {format_bytes(MAX_TEXT_BYTES)}; "
            "keep large tensors in .npy, .npz or .h5 files"
        )


def _finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise InputError(f"{text:.40} is too large for float64")
    return number


_decoder = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=_finite_float)

"""What the commands that draw have in common."""

import importlib
from pathlib import Path
from typing import Any

from hybridsched.cli.results import check_file
from hybridsched.errors import InputError
from hybridsched.formats.files import replacing

SUFFIXES = (".png", ".pdf", ".svg")


def check(plot: Path | None) -> None:
    check_file(plot, "--plot", SUFFIXES)
    if plot:
        check_installed()


def check_installed() -> None:
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise InputError(
            f"--plot needs matplotlib ({error}); install hybridsched with the extra plot"
        ) from None


def save(figure: Any, path: Path) -> None:
    with replacing(path) as stream:
        figure.savefig(stream, format=path.suffix[1:].lower(), dpi=150)

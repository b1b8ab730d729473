"""The files of a run: checked before it, and written after it, each whatever befalls the others."""

import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridsched.cli import figures
from hybridsched.cli.mps import plots, tables
from hybridsched.cli.mps.cases import Case
from hybridsched.cli.mps.tables import Result
from hybridsched.cli.output import as_json, note, print_json
from hybridsched.cli.results import check_suffix, check_writable
from hybridsched.errors import HybridschedError, InputError
from hybridsched.formats.files import replacing

_SUFFIXES = {"--out": (".csv", ".json"), "--plot": figures.SUFFIXES}


@dataclass(frozen=True)
class Outputs:
    out: Path | None
    plot: Path | None
    save: Path | None
    checkpoint: Path | None
    checkpoint_s: float
    json: bool

    @property
    def shows_everything(self) -> bool:
        return bool(self.out or self.plot or self.json)

    def check(self, cases: Sequence[Case]) -> None:
        paths = [(x, path) for x, path in (("--out", self.out), ("--plot", self.plot)) if path]
        for option, path in paths:
            check_suffix(path, option, _SUFFIXES[option])
        for option, given in (("--save", self.save), ("--checkpoint", self.checkpoint)):
            if given:
                check_writable(given, option)
                paths += [(option, case.own(given)) for case in cases]
        writers: dict[str, str] = {}
        for option, path in paths:
            check_writable(path, option)
            if (other := writers.setdefault(os.path.realpath(path), option)) != option:
                raise InputError(f"{other} and {option} name the same file, {path}")
        if self.plot:
            figures.check_installed()

    def checkpoints(self, case: Case) -> dict[str, Any]:
        path = self.checkpoint and case.own(self.checkpoint)
        return {"checkpoint": path, "checkpoint_s": self.checkpoint_s}

    def write(self, results: Sequence[Result], settings: Mapping[str, Any]) -> None:
        """Then raises for whatever failed, a run or a file."""
        record = tables.as_record(results, {name: as_json(x) for name, x in settings.items()})
        failures = [(f"{x.case.name or 'measuring'}: ", x.error) for x in results if x.error]
        written = []
        for path, write in self._files(results, record):
            try:
                write(path)
                written.append(path)
            except Exception as error:  # a full disk, or any of matplotlib's errors
                ours = isinstance(error, HybridschedError)
                failures.append(("" if ours else f"{path} could not be written: ", error))
        if self.json:
            print_json(record)
        elif self.out and self.out not in written:
            print(tables.as_csv(results), end="")
        else:
            print(tables.as_text(results))
        for path in written:
            note(f"saved to {path}")
        if failures:
            all_input = all(isinstance(error, InputError) for _, error in failures)
            message = "; ".join(f"{place}{error}" for place, error in failures)
            raise (InputError if all_input else HybridschedError)(message)

    def _files(
        self, results: Sequence[Result], record: Mapping[str, Any]
    ) -> Iterator[tuple[Path, Callable[[Path], None]]]:
        def write_rows(path: Path) -> None:
            is_csv = path.suffix.lower() == ".csv"
            text = tables.as_csv(results) if is_csv else json.dumps(record) + "\n"
            with replacing(path) as stream:
                stream.write(text.encode())

        if self.out:
            yield self.out, write_rows
        for each in results:
            if self.save and each.state:
                yield each.case.own(self.save), each.state.save
        if self.plot:
            yield self.plot, functools.partial(plots.draw, results)

"""Malformed records: they stop the run, or with --rejects are set aside whole."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from batchcli.core.arrays import Ints, Mask
from batchcli.core.budget import Budget
from batchcli.core.errors import InputError, OptionError, OutputError
from batchcli.core.messages import Reporter, counted, reason
from batchcli.core.record import record
from batchcli.core.urls import is_url
from batchcli.formats.text.encodings import readable
from batchcli.formats.text.records import Fault, Records
from batchcli.runtime.storage.origin import identity

_BYTES_EACH = 800


@record
class Rejected:
    file: str
    line: int
    cause: str
    record: str
    rows_before: int  # good rows, in whatever holds this record

    @property
    def bare_cause(self) -> str:
        """Without the flag that would read the record differently."""
        return self.cause.split("; --")[0]

    @property
    def summary(self) -> str:
        return f"{self.file}, line {self.line}: {self.bare_cause}"

    def after(self, rows: int) -> "Rejected":
        return replace(self, rows_before=self.rows_before + rows)

    def error(self) -> InputError:
        joint = ";" if self.cause == self.bare_cause else ", and"
        return InputError(
            f"{self.file}, line {self.line}: {self.cause}{joint} --rejects FILE sets bad records aside"
        )


def set_aside(
    file: str, encoding: str, records: Records, faults: Mapping[int, Fault], is_row: Mask
) -> list[Rejected]:
    """`faults` and `is_row` are by position among `records`."""
    rows_before = np.cumsum(is_row)
    return [
        Rejected(file, fault.line, fault.cause, readable(records.raw(at), encoding), int(rows_before[at]))
        for at, fault in sorted(faults.items())
    ]


def held(rejected: list[Rejected], budget: Budget) -> list[Rejected]:
    """They stay in memory until the scan is over."""
    if rejected:
        size = sum(sys.getsizeof(it.record) + _BYTES_EACH for it in rejected)
        budget.hold(
            size, f"{rejected[0].file}: the bad records up to line {rejected[-1].line}", "mend their cause"
        )
    return rejected


def kept_row_ids(rows: int, rejected: Sequence[Rejected]) -> Ints:
    """The good rows' source row numbers. A rejected record keeps its own."""
    positions = np.arange(rows, dtype=np.int64)
    return positions + np.searchsorted([it.rows_before for it in rejected], positions, side="right")


def check_rejects_path(path: str, inputs: Sequence[str], folder: str | None) -> None:
    if is_url(path):
        raise OptionError("--rejects needs a local file, not a URL")
    if identity(path) in set(map(identity, inputs)) - {None}:
        raise OptionError(f"--rejects: {path} is an input; choose another file")
    if folder is not None and Path(path).resolve().is_relative_to(Path(folder).resolve()):
        raise OptionError(
            f"--rejects: {path} is inside the output folder, where readers would take it for a shard"
        )


def write_rejects(path: str, rejected: Sequence[Rejected], dry_run: bool, reporter: Reporter) -> None:
    if rejected:
        verb = "would set" if dry_run else "set"
        reporter.note(
            f"--rejects {verb} {counted(len(rejected), 'bad record')} aside in {path}; the first is "
            f"{rejected[0].summary}"
        )
    if not dry_run:
        save_rejects(path, rejected, "w")


def save_rejects(path: str, rejected: Sequence[Rejected], mode: str) -> None:
    try:
        # A byte that was bad in the input survives as a \udcXX escape.
        with open(path, mode, encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            for it in rejected:
                entry = {"file": it.file, "line": it.line, "cause": it.bare_cause, "record": it.record}
                file.write(json.dumps(entry, ensure_ascii=False) + "\n")
    except OSError as error:
        raise OutputError(f"{path}: can't write the rejected records: {reason(error)}") from error

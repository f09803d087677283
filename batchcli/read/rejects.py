"""The file of --rejects."""

import json
from collections.abc import Sequence
from pathlib import Path

from batchcli.core.errors import OptionError, OutputError
from batchcli.core.messages import counted, flag, reason, with_flags
from batchcli.core.notes import Reporter
from batchcli.core.urls import is_url
from batchcli.formats.text.rejects import Rejected
from batchcli.runtime.storage.origin import identity


def check_rejects_path(path: str, inputs: Sequence[str], folder: str | None) -> None:
    if is_url(path):
        raise OptionError(f"{flag('--rejects')} needs a local file, not a URL")
    if identity(path) in set(map(identity, inputs)) - {None}:
        raise OptionError(f"{flag('--rejects')}: {path} is an input; choose another file")
    if folder is not None and Path(path).resolve().is_relative_to(Path(folder).resolve()):
        raise OptionError(
            f"{flag('--rejects')}: {path} is inside the output folder, where readers would take it for a shard"
        )


def write_rejects(path: str, rejected: Sequence[Rejected], dry_run: bool, reporter: Reporter) -> None:
    if rejected:
        verb = "would set" if dry_run else "set"
        reporter.note(
            f"{flag('--rejects')} {verb} {counted(len(rejected), 'bad record')} aside in {path}; the first is "
            f"{rejected[0].summary}"
        )
    if not dry_run:
        save_rejects(path, rejected, "w")


def save_rejects(path: str, rejected: Sequence[Rejected], mode: str) -> None:
    try:
        # A byte that was bad in the input survives as a \udcXX escape.
        with open(path, mode, encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            for it in rejected:
                entry = {
                    "file": it.file,
                    "line": it.fault.line,
                    "cause": with_flags(it.fault.cause),
                    "record": it.record,
                }
                file.write(json.dumps(entry, ensure_ascii=False) + "\n")
    except OSError as error:
        raise OutputError(f"{path}: can't write the rejected records: {reason(error)}") from error

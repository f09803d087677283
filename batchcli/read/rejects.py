"""The file of --rejects: where it may be, when it may be replaced, and how bad records are written to it."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from batchcli.core.errors import OptionError, OutputError
from batchcli.core.messages import counted, flag, reason, with_flags
from batchcli.core.notes import Reporter
from batchcli.core.paths import display_path, is_url
from batchcli.formats.input_options import InputOptions
from batchcli.formats.text.rejects import Rejected
from batchcli.read.entry import WILDCARD
from batchcli.runtime.storage.origin import STDIN, file_identity


def check_rejects_path(path: str, inputs: Sequence[str], folder: str | None) -> None:
    """Refuse a path for --rejects that is a URL or an input, or that lies in the output `folder`."""
    if is_url(path):
        raise OptionError(f"{flag('--rejects')} needs a local file, not a URL")
    _refuse_input(path, inputs)
    if folder is not None and Path(path).resolve().is_relative_to(Path(folder).resolve()):
        raise OptionError(
            f"{flag('--rejects')}: {path} is inside the output folder, where readers would take it for a shard"
        )


def _refuse_input(path: str, inputs: Sequence[str]) -> None:
    identity = file_identity(path)
    if identity is not None and identity in map(file_identity, inputs):
        raise OptionError(f"{flag('--rejects')}: {path} is an input; choose another file")


def check_rejects_replaceable(
    options: InputOptions, may_be_rerun: bool, offers_overwrite: bool = True
) -> None:
    """Refuse to empty an existing file, for a run without --overwrite.

    A run that `may_be_rerun` replaces a file that holds nothing but rejected records of the same inputs.
    """
    path = options.rejects
    # /dev/stderr may lead to a regular file.
    if path is None or path.startswith("/dev/") or not (os.path.isfile(path) and os.path.getsize(path)):
        return
    arguments = list(options.inputs)
    if options.labels_file:
        arguments.append(options.labels_file)
    _refuse_input(path, arguments)
    if not (may_be_rerun and _holds_rejects_of(path, arguments)):
        other_way = f", or pass {flag('--overwrite')}" if offers_overwrite else ""
        raise OutputError(f"{flag('--rejects')}: {path} exists; choose another file{other_way}")


def _holds_rejects_of(path: str, arguments: Sequence[str]) -> bool:
    """Whether every line of a file is a rejected record from a file that one of these INPUT arguments names."""
    # A file that a glob or a folder led to starts as that argument does, up to its first wildcard.
    starts = tuple(
        "stdin" if name == STDIN else WILDCARD.split(display_path(name))[0].rstrip("/") for name in arguments
    )
    try:
        with open(path, "rb") as file:
            for line in file:
                # A kill may have cut the last line short.
                if not line.endswith(b"\n") and line.startswith(b'{"file": '):
                    continue
                entry = json.loads(line)
                if list(entry) != ["file", "line", "cause", "record"] or not entry["file"].startswith(starts):
                    return False
    except (OSError, ValueError, TypeError, AttributeError):
        return False
    return True


def write_rejects(path: str, rejected: Sequence[Rejected], dry_run: bool, reporter: Reporter) -> None:
    """Replace the file by the bad records of a whole scan, and say how many there are. A dry run only says so."""
    if rejected:
        verb = "would set" if dry_run else "set"
        reporter.note(
            f"{flag('--rejects')} {verb} {counted(len(rejected), 'bad record')} aside in {path}; the first is "
            f"{rejected[0].summary}"
        )
    if not dry_run:
        save_rejects(path, rejected, "w")


def save_rejects(path: str, rejected: Sequence[Rejected], mode: str) -> None:
    """Write a JSON line for each bad record. `mode` is "w" to replace the file, or "a" to append to it."""
    try:
        # A byte that was bad in the input survives as a \udcXX escape.
        with open(path, mode, encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            for bad in rejected:
                entry = {
                    "file": bad.file,
                    "line": bad.fault.line,
                    "cause": with_flags(bad.fault.cause),
                    "record": bad.record,
                }
                file.write(json.dumps(entry, ensure_ascii=False) + "\n")
    except OSError as error:
        raise OutputError(f"{path}: can't write the rejected records: {reason(error)}") from error

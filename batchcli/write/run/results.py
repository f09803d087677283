"""--attach: a command's output as one JSON object for each row."""

import json
import math
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from batchcli.core.chunk import stored_columns
from batchcli.core.context import Context
from batchcli.core.errors import CommandError
from batchcli.core.messages import counted, flag, format_bytes, quoted
from batchcli.core.table import Table
from batchcli.formats.json.scanner import parse_record
from batchcli.runtime.storage.spool import Spool
from batchcli.write.run.batches import CommandBatch
from batchcli.write.run.work import AttemptFailed

RESULT = "result"
_NON_FINITE = re.compile(rb'"(?:[^"\\]|\\.)*+"|(NaN|-?Infinity)')
_SPACE = b" \t\r\n"
_MISSING_WORDS = ("", "na", "n/a", "nan", "null", "none")
_DECODER = json.JSONDecoder()


class ResultJoiner:
    """Checks the lines that a command prints under --attach, and makes an object of each."""

    def __init__(self, table: Table, with_rows: bool, non_finite: str, context: Context) -> None:
        """With `with_rows`, each object starts with the columns of its row."""
        self._column_names = {
            *table.layout.names(),
            *(column.name for column in stored_columns(table.columns)),
        }
        self._is_verbatim = table.is_verbatim
        self._with_rows = with_rows
        self._non_finite = non_finite
        self._scratch = context.scratch
        self._longest = context.budget.longest_record
        self._reporter = context
        # The memory limit has room for one long line at a time.
        self._parsing = threading.Lock()
        self._has_noted = False
        self.has_keys = False

    def _check_line_count(self, batch: CommandBatch, output: Spool) -> None:
        lines = 0
        ends_in_newline = True
        for block in output.blocks():
            lines += block.count(b"\n")
            ends_in_newline = block.endswith(b"\n")
        if not ends_in_newline:
            lines += 1
        if lines != batch.rows:
            raise AttemptFailed(
                f"it printed {counted(lines, 'line')} for {counted(batch.rows, 'row')}, "
                f"and {flag('--attach')} needs one for each"
            )

    def join(self, batch: CommandBatch, output: Spool) -> tuple[Spool, CommandError | None]:
        """Return a command's output as JSON Lines, and an error if a key clashes, which no retry would cure."""
        self._check_line_count(batch, output)
        joined = Spool(self._scratch)
        try:
            with self._parsing:
                return joined.extended(self._join_lines(batch, output)), None
        except CommandError as clash:
            return joined, clash
        except AttemptFailed:
            joined.clear()
            raise

    def _join_lines(self, batch: CommandBatch, output: Spool) -> Iterator[bytes]:
        """Yield a JSON line for each line of a command's output, with the row's keys first if rows are wanted.

        Keys that only echo the row are dropped. `has_keys` is set once any result has a new key.
        """
        with output.open() as result_file, (batch.records or batch.data).open() as row_file:
            read_line = partial(result_file.readline, self._longest + 1)
            for line_number, line in enumerate(iter(read_line, b""), 1):
                row = row_file.readline().strip(_SPACE)
                text, result = self._parse_line(line, line_number)
                may_echo = line.lstrip(_SPACE).startswith(b"{")
                echoed_keys = self._check_shared_keys(result, row, may_echo, batch, line_number)
                if echoed_keys:
                    text = _remove_keys(text, echoed_keys)
                self.has_keys |= len(result) > len(echoed_keys)
                if not self._with_rows:
                    yield text + b"\n"
                    continue
                if b"NaN" in text or b"Infinity" in text:
                    text = _NON_FINITE.sub(partial(self._replace_non_finite, batch), text)
                # The two objects are merged as text, without their braces, so that values keep their spelling.
                members = (record[1:-1].strip(_SPACE) for record in (row, text))
                yield b"{%b}\n" % b",".join(filter(None, members))

    def _parse_line(self, line: bytes, number: int) -> tuple[bytes, dict[str, Any]]:
        """Return a line as the text of a JSON object, and as that object. Any other value gets the key `result`."""
        if len(line) > self._longest:
            raise AttemptFailed(
                f"line {number} of its output is longer than the limit of {format_bytes(self._longest)}"
            )
        line = line.strip(_SPACE)
        text = line if line.startswith(b"{") else b'{"%b":%b}' % (RESULT.encode(), line)
        try:
            found = parse_record(text.decode())
            if text is not line and len(found) > 1:
                raise ValueError("it has more than one value")
        except ValueError as error:
            cause = "" if isinstance(error, json.JSONDecodeError) else f" ({str(error).split(';')[0][:200]})"
            shown = quoted(line[:1000].decode(errors="replace"))
            raise AttemptFailed(
                f"line {number} of its output is not one JSON value{cause}: {shown}"
            ) from None
        # A carriage return between JSON's tokens is a space, but other programs would end the line there.
        return text.replace(b"\r", b" "), found

    def _replace_non_finite(self, batch: CommandBatch, match: re.Match[bytes]) -> bytes:
        """Apply --non-finite to a NaN or an infinity, which Python prints but JSON lacks. Leave a string as it is."""
        word = match[1]
        if not word:
            return match[0]
        option = flag("--non-finite")
        fact = f"{batch.name}: its results hold {word.decode()}, which JSON can't"
        if self._non_finite == "error":
            raise CommandError(fact, f"pass {option} null or string")
        if self._non_finite == "string":
            return b'"%b"' % word
        if not self._has_noted:
            self._has_noted = True
            self._reporter.note(f"{fact}; each such value is written as null, and {option} changes that")
        return b"null"

    def _check_shared_keys(
        self, result: dict[str, Any], row: bytes, may_echo: bool, batch: CommandBatch, number: int
    ) -> list[str]:
        """Return the keys of a result that its row has too, after checking that they repeat the row's values."""
        # Verbatim records may have any keys.
        names = json.loads(row) if self._is_verbatim else self._column_names
        shared = [key for key in result if key in names]
        values = json.loads(row) if shared else {}
        way_out = f"have the command print another key, or change the input's with {flag('--rename')}"
        for key in shared:
            if not (may_echo and key in values):
                raise CommandError(
                    f"{batch.name}: its results would give the rows a second column {quoted(key)}", way_out
                )
            if not _is_echo(result[key], values[key]):
                raise AttemptFailed(
                    f"line {number} of its output has {quoted(result[key])} for {quoted(key)}, "
                    f"but that row has {quoted(values[key])}; "
                    f"the lines must keep the order of the rows, and for a new column, {way_out}"
                )
        return shared


def _is_echo(printed: Any, original: Any) -> bool:
    """Whether a printed value is the row's own, as a program that read any batch format might spell it."""
    if printed == original:
        return True
    if isinstance(printed, list) and isinstance(original, list):
        return len(printed) == len(original) and all(map(_is_echo, printed, original))
    if isinstance(printed, dict) and isinstance(original, dict):
        return all(_is_echo(printed.get(key), original.get(key)) for key in printed.keys() | original.keys())
    if _is_missing(printed) and _is_missing(original):
        return True
    if isinstance(printed, float) and isinstance(original, float):
        # A float32 gains digits when it is printed as a float64.
        with np.errstate(over="ignore"):
            return printed == float(np.float32(original))
    if isinstance(printed, str) == isinstance(original, str):
        return False
    # CSV has no types, so one side may hold as text what the other holds as a value.
    text, value = (printed, original) if isinstance(printed, str) else (original, printed)
    if isinstance(value, bool):
        return text.strip().lower() == str(value).lower()
    with suppress(ValueError, RecursionError):
        parse: Callable[[str], Any] = json.loads if isinstance(value, list | dict) else _parse_number
        return _is_echo(parse(text), value)
    return False


def _parse_number(text: str) -> int | float:
    return int(text) if re.fullmatch(r"\s*[-+]?[0-9]+\s*", text) else float(text)


def _is_missing(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return value is None or (isinstance(value, str) and value.strip().lower() in _MISSING_WORDS)


def _remove_keys(text: bytes, keys: Collection[str]) -> bytes:
    """Remove some members from a valid JSON object, and leave the others spelled as they are."""
    source = text.decode()
    kept = []
    position = 0
    while source[position] != "}":
        start = _skip_space(source, position + 1)
        key, position = _DECODER.raw_decode(source, start)
        colon = _skip_space(source, position)
        _, end = _DECODER.raw_decode(source, _skip_space(source, colon + 1))
        if key not in keys:
            kept.append(source[start:end])
        position = _skip_space(source, end)
    return f"{{{','.join(kept)}}}".encode()


def _skip_space(text: str, position: int) -> int:
    while text[position] in " \t\r\n":
        position += 1
    return position

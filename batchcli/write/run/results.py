"""--attach: a command's output as one JSON object for each row."""

import json
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from batchcli.core.chunk import stored_for
from batchcli.core.context import Context
from batchcli.core.errors import CommandError
from batchcli.core.messages import counted, flag, in_bytes, quoted
from batchcli.core.table import Table
from batchcli.formats.json.scanner import parse_record
from batchcli.runtime.storage.spool import Spool
from batchcli.write.run.batches import Batch
from batchcli.write.run.work import Failed

RESULT = "result"
_NON_FINITE = re.compile(rb'"(?:[^"\\]|\\.)*+"|(NaN|-?Infinity)')
_SPACE = b" \t\r\n"


class Results:
    def __init__(self, table: Table, with_rows: bool, non_finite: str, context: Context) -> None:
        """`with_rows` puts each row's own keys first."""
        self._taken = {*table.layout.names(), *(it.name for it in stored_for(table.columns))}
        self._is_verbatim, self._with_rows = table.is_verbatim, with_rows
        self._scratch, self._longest = context.scratch, context.budget.longest_record
        # The memory limit has room for one long line at a time.
        self._parsing = threading.Lock()
        self._non_finite, self._reporter, self._has_noted = non_finite, context, False
        self.has_keys = False

    def check_count(self, batch: Batch, output: Spool) -> None:
        lines, last = 0, b"\n"
        for block in output.blocks():
            lines, last = lines + block.count(b"\n"), block[-1:]
        if (lines := lines + (last != b"\n")) != batch.rows:
            raise Failed(
                f"it printed {counted(lines, 'line')} for {counted(batch.rows, 'row')}, "
                f"and {flag('--attach')} needs one for each"
            )

    def objects(self, batch: Batch, output: Spool) -> tuple[Spool, CommandError | None]:
        """As JSON Lines, or with an error where a key clashes, which no retry would cure."""
        self.check_count(batch, output)
        joined = Spool(self._scratch)
        try:
            with self._parsing:
                return joined.extended(self._lines(batch, output)), None
        except CommandError as clash:
            return joined, clash
        except Failed:
            joined.clear()
            raise

    def _lines(self, batch: Batch, output: Spool) -> Iterator[bytes]:
        with (
            output.open() as file,
            (batch.records or batch.data).open() if self._with_rows else nullcontext() as rows,
        ):
            for number, line in enumerate(iter(partial(file.readline, self._longest + 1), b""), 1):
                text, keys = self._object(line, number)
                if rows and (b"NaN" in text or b"Infinity" in text):
                    text = _NON_FINITE.sub(partial(self._finite, batch), text)
                row = rows.readline().strip(_SPACE) if rows else b"{}"
                # The records of a stream may have any keys.
                self._check_keys(keys, json.loads(row) if self._is_verbatim else self._taken, batch)
                members = (it[1:-1].strip(_SPACE) for it in (row, text))
                yield b"{%b}\n" % b",".join(filter(None, members))

    def _object(self, line: bytes, number: int) -> tuple[bytes, dict[str, Any]]:
        if len(line) > self._longest:
            raise Failed(f"line {number} of its output is longer than the limit of {in_bytes(self._longest)}")
        line = line.strip(_SPACE)
        text = line if line.startswith(b"{") else b'{"%b":%b}' % (RESULT.encode(), line)
        try:
            found = parse_record(text.decode())
            if text is not line and len(found) > 1:
                raise ValueError("it has more than one value")
        except ValueError as error:
            cause = "" if isinstance(error, json.JSONDecodeError) else f" ({str(error).split(';')[0][:200]})"
            shown = quoted(line[:1000].decode(errors="replace"))
            raise Failed(f"line {number} of its output is not one JSON value{cause}: {shown}") from None
        # Between JSON's tokens it is a space, but other programs would end the line there.
        return text.replace(b"\r", b" "), found

    def _finite(self, batch: Batch, found: re.Match[bytes]) -> bytes:
        """Python prints these, but they are not JSON."""
        if not found[1]:
            return found[0]
        rule, what = (
            flag("--non-finite"),
            f"{batch.name}: its results hold {found[1].decode()}, which JSON can't",
        )
        if self._non_finite == "error":
            raise CommandError(what, f"{rule} null or string writes it so")
        if self._non_finite == "null" and not self._has_noted:
            self._has_noted = True
            self._reporter.note(f"{what}; each such value is written as null, and {rule} changes that")
        return b"null" if self._non_finite == "null" else b'"%b"' % found[1]

    def _check_keys(self, keys: Collection[str], taken: Collection[str], batch: Batch) -> None:
        self.has_keys |= bool(keys)
        for key in (it for it in keys if it in taken):
            raise CommandError(
                f"{batch.name}: its results would give the rows a second column {quoted(key)}",
                f"have the command print another key, or change the input's with {flag('--rename')}",
            )

"""A text file read as running text for a tokeniser, with its line breaks.

The file is one row, or is cut into passages, which are the file again when put end to end.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Self

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.budget import Budget
from batchcli.core.column import TEXT_AFTER, TEXT_BEFORE
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, format_bytes
from batchcli.formats import FORMATS
from batchcli.formats.input_options import InputOptions
from batchcli.formats.lines.reader import LineBlock, LineFile, ParsedLines
from batchcli.formats.text.chunker import longest_record
from batchcli.formats.text.encodings import EncodedText, find_undecodable
from batchcli.formats.text.records import Records
from batchcli.formats.text.rejects import check_rejected, set_aside
from batchcli.formats.text.scanning import Extent

# A passage has at least this many bytes, and ends at the best border within the next `_SEARCHED_BYTES`.
_PASSAGE_BYTES = 4 << 10
_SEARCHED_BYTES = 12 << 10
# From the best to the worst: GPT-2's end of a text, blank lines, a line break, and the start of white space.
_BORDERS = [
    re.compile(pattern) for pattern in (rb"<\|endoftext\|>", rb"\n(?:[ \t\r]*\n)+", rb"\n", rb"(?=[ \t\r])")
]
# How much of its neighbours a passage is tokenised with. The last passage is never shorter.
_CONTEXT_CHARACTERS = 128
_LEAST_LAST_BYTES = 4 * _CONTEXT_CHARACTERS
# Among several files, each one up to this size stays one document.
_LARGEST_DOCUMENT = 1 << 20
_READ_BYTES = 1 << 20


class RunningText(LineFile):
    """Besides `text`, it gives the columns `TEXT_BEFORE` and `TEXT_AFTER` to a pass that asks for them."""

    skips_blank_lines = False
    # A block repeats the passages on both sides of it, so it is no stretch of the file.
    record_dialect = None  # type: ignore[assignment]

    def __init__(self, format: str, source: EncodedText, options: InputOptions, context: Context) -> None:
        super().__init__(format, source, options, context)
        may_stay_whole = options.has_several_files and not options.input_format
        is_document = may_stay_whole and source.origin.size <= _LARGEST_DOCUMENT
        self._is_cut = FORMATS[format].has_passages and not is_document

    def _read_passages(self, budget: Budget | None) -> Iterator[bytes]:
        """Yield the whole text in passages, cut at the places that `_find_border` chooses."""
        pending = b""
        with self.source.open() as stream:
            while block := stream.read(_READ_BYTES):
                pending += block
                start = 0
                # A border is chosen only once all candidates have been read, so that reading has no say in it.
                while len(pending) - start > _PASSAGE_BYTES + _SEARCHED_BYTES and (
                    stop := self._find_border(pending, start)
                ):
                    yield pending[start:stop]
                    start = stop
                pending = pending[start:]
                if budget:
                    self._check_size(len(pending), budget)
        while stop := self._find_border(pending, 0):
            yield pending[:stop]
            pending = pending[stop:]
        yield pending

    def _find_border(self, data: bytes, start: int) -> int | None:
        """Return where the passage that begins at `start` ends, or None if it takes all of `data`."""
        if not self._is_cut:
            return None
        earliest = start + _PASSAGE_BYTES
        latest = len(data) - _LEAST_LAST_BYTES
        near = min(earliest + _SEARCHED_BYTES - _LEAST_LAST_BYTES, latest)
        for border in _BORDERS:
            if match := border.search(data, earliest, max(near, 0)):
                return match.end()
        match = re.compile(rb"\s").search(data, earliest, max(latest, 0))
        return match.start() if match else None

    def _check_size(self, size: int, budget: Budget) -> None:
        longest = longest_record(budget)
        if size <= max(longest, _PASSAGE_BYTES + _SEARCHED_BYTES):
            return
        if self._is_cut:
            raise InputError(
                f"{self.name}: over {format_bytes(longest)} of text have no white space to cut at"
            )
        raise InputError(
            f"{self.name}: it is too large for one document, which may have {format_bytes(longest)}",
            f"{flag('--input-format passages')} reads a file of any size",
        )

    def records(self, block_size: int, budget: Budget | None = None) -> Iterator[Records]:
        """Yield blocks of passages. The first and last record of each are its neighbours, and are not its rows."""
        block = [b""]
        size = 0
        line = 1
        for passage in chain(self._read_passages(budget), [b""]):
            block.append(passage)
            if len(block) > 2 and (size >= block_size or not passage):
                lines = list(accumulate((record.count(b"\n") for record in block[:-1]), initial=line))
                yield Records(pa.array(block, pa.large_binary()).view(text.TEXT), np.array(lines, np.int64))
                block = block[-2:]
                line = lines[-2]
                size = 0
            size += len(passage)

    def parse_block(self, block: Records) -> LineBlock:
        encoding = self.source.encoding
        if faults := find_undecodable(block, encoding):
            # No passage can be set aside, since that would leave a gap in the text.
            rejected = set_aside(self.name, encoding, block, faults, np.zeros(len(block), np.bool_))
            check_rejected(self.source, rejected, is_strict=True)
        return LineBlock(Extent.of(block, len(block) - 2), self.parse_lines(block.text).arrays, [])

    def parse_lines(self, lines: pa.Array) -> ParsedLines:
        before = pc.utf8_slice_codeunits(lines[:-2], -_CONTEXT_CHARACTERS)
        after = pc.utf8_slice_codeunits(lines[2:], 0, _CONTEXT_CHARACTERS)
        # Arrow makes room for the whole texts, which a copy gives back.
        return ParsedLines([lines[1:-1], pa.concat_arrays([before]), pa.concat_arrays([after])])

    def make_schema(self) -> pa.Schema:
        return pa.schema([pa.field("text", pa.large_string()), TEXT_BEFORE.field, TEXT_AFTER.field])

    @classmethod
    def unify_columns(cls, readers: Sequence[Self], context: Context) -> None:
        super().unify_columns(readers, context)
        for reader in readers:
            reader.columns = [column for column in reader.columns if not column.is_internal]
            reader.names = [column.name for column in reader.columns]
            reader.stored_schema = None

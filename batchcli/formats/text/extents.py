"""Where a scan found each block of a text file, so that a later pass can read it again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import xxhash

from batchcli.core import text
from batchcli.core.budget import Budget
from batchcli.core.record import record
from batchcli.formats.text.chunker import whole_records
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.encodings import EncodedText
from batchcli.formats.text.records import CR, LF, Records
from batchcli.kernel.abi import PADDING
from batchcli.runtime.storage.origin import changed_input_error

Content = TypeVar("Content")


@record
class Extent:
    offset: int
    size: int
    line: int
    checksum: int
    rows: int
    hint: Any = None  # whatever saves the reader work the second time

    @classmethod
    def of(cls, records: Records, rows: int, hint: Any = None) -> "Extent":
        return cls(records.offset, records.size, int(records.lines[0]), _checksum(records), rows, hint)


def _checksum(records: Records) -> int:
    return xxhash.xxh3_64_intdigest(text.bytes_of(records.text).data)


@record
class Rereader(Generic[Content]):
    """Gives each block's content: as the scan kept it, or else from the file, checked to be the same."""

    source: EncodedText
    dialect: Dialect | None  # None where the blocks are not stretches of the text
    width: int | None
    extents: Sequence[Extent]
    key: object  # with its number, what a block is kept under
    scanned_blocks: Callable[[], Iterator[Records]]
    parse: Callable[[Records, Extent], Content]

    @property
    def _is_seekable(self) -> bool:
        return self.source.is_seekable and self.dialect is not None

    def block_sizes(self, rows: int) -> Iterator[tuple[int, int]]:
        """Of the first `rows`."""
        if not self._is_seekable:
            yield rows, sum(it.size for it in self.extents)
            return
        for extent in self.extents:
            yield min(extent.rows, rows), extent.size
            rows -= min(extent.rows, rows)

    def blocks(
        self, span: range, budget: Budget, is_usable: Callable[[Content], bool] = bool
    ) -> Iterator[tuple[int, Extent, Callable[[], Content]]]:
        """Those that hold rows in `span`, each with its first row's position and what loads it."""
        in_order, stop = enumerate(self.scanned_blocks()), 0
        for nth, extent in enumerate(self.extents):
            start, stop = stop, stop + extent.rows
            if start >= span.stop:
                return
            if stop <= span.start or not extent.rows:
                continue
            if (content := budget.kept((self.key, nth))) is not None and is_usable(content):
                yield start, extent, partial(_itself, content)
            elif self._is_seekable:
                yield start, extent, partial(self._read, extent)
            else:
                records = next((it for at, it in in_order if at == nth), None)
                yield start, extent, partial(self._parsed, records, extent)

    def _read(self, extent: Extent) -> Content:
        assert self.dialect
        padded = text.allocate(extent.size + PADDING)
        data = padded[: extent.size]
        with self.source.open(extent.offset) as stream:
            size = stream.readinto(data.data)
        # The scan made each record end in LF: the file's last one, and those that ended in a lone CR.
        stop = min(size, extent.size - 1)
        while size == extent.size and stop and data[stop] == data[stop - 1] == CR:
            stop -= 1
        data[stop:] = LF
        records = whole_records(data, self.dialect, extent.line, True, self.width)[0]
        # With room after the last record, the kernel needs no copy.
        records = replace(records, text=text.from_offsets(padded, text.offsets_of(records.text)))
        return self._parsed(records if size >= extent.size - 1 else None, extent)

    def _parsed(self, records: Records | None, extent: Extent) -> Content:
        if records is None or _checksum(records) != extent.checksum:
            raise changed_input_error(self.source.origin.name)
        return self.parse(records, extent)


def _itself(content: Content) -> Content:
    return content

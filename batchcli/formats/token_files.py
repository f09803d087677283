"""Files of token ids, end to end and little-endian: nanoGPT's bare .bin, and Megatron's .bin with its .idx.

Megatron's index has no padding. It holds `_INDEX_HEADER`, then an int32 length and an int64 byte offset for each
sequence, and then for each document, and after the last, the int64 number of its first sequence.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Ints, bounds_of, cut_by_size
from batchcli.core.arrow_types import is_vector, list_parts, numpy_type
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError, OutputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Changes
from batchcli.core.paths import is_web
from batchcli.core.table import Table
from batchcli.formats import FORMATS
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.reader import Note
from batchcli.formats.shard import AppendingWriter, FileWriter, ShardEncoder
from batchcli.formats.typed.reader import Placed, TypedReader
from batchcli.runtime.storage import files
from batchcli.runtime.storage.files import Payload
from batchcli.runtime.storage.origin import Origin, reading

_COLUMN = "input_ids"
_MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the code of the ids' type, the number of sequences, and the number of documents plus one.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_TYPE_OF_CODE = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_CODE_OF_TYPE = {type: code for code, type in _TYPE_OF_CODE.items()}
# A bare file does not show where its texts end, so it is read as rows of this length, unless --seq-len gives one.
_ROW_TOKENS = 1024
_SAMPLED_BYTES = 1 << 20
# No vocabulary has a million tokens, so the upper half of a 32-bit id is below this.
_UPPER_HALF_LIMIT = 16


class BinEncoder(ShardEncoder):
    """Writes each row's ids as they lie in memory."""

    extension = ".bin"
    may_refuse = True
    # The narrow type, the size of the largest vocabulary that gets it, and the type for any larger one.
    narrow_type = "uint16"
    narrow_vocabulary = 1 << 16
    wide_type = "uint32"

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        column, *other_columns = table.layout.columns
        item_type = str(column.type.value_type) if is_vector(column.type) else None
        if other_columns or item_type not in (self.narrow_type, self.wide_type):
            raise OutputError(
                f"a token file holds one list of {self.narrow_type} or {self.wide_type} for each row",
                "batchcli split writes one from any table, and from a shard folder",
            )
        self._name = column.name
        self._dtype = numpy_type(column.type.value_type)

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        (lists,) = chunk.values()
        bounds, ids = list_parts(lists)
        if lists.null_count or ids.null_count:
            rows_with_null = pc.list_parent_indices(lists).filter(lists.flatten().is_null()).to_pylist()
            row = min([*rows_with_null, *np.flatnonzero(text.as_mask(lists.is_null()))])
            raise OutputError(
                f"column {quoted(self._name)}, row {row_ids[row]}: a token file can't hold a null"
            )
        data = ids.to_numpy().view(np.uint8)
        return [text.from_offsets(data, bounds * self._dtype.itemsize).cast(text.VIEW)]

    def part(self, rows: list[pa.Array], row_ids: Ints) -> Payload:
        return [text.bytes_of(rows[0].cast(text.TEXT)).data]

    def writer(self, context: Context | None = None) -> FileWriter:
        return AppendingWriter(b"")

    def most_row_bytes(self, rows: list[pa.Array]) -> Ints:
        return text.view_lengths(rows[0])

    def most_overhead(self, cap: int) -> int:
        return 0


class MegatronEncoder(BinEncoder):
    """Writes the ids as `BinEncoder` does, and an index in which each row is a document of one sequence."""

    narrow_vocabulary = 65_499
    wide_type = "int32"

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        super().__init__(table, options, context)
        context.budget.reserve(prices.token_index(table.rows))

    def part(self, rows: list[pa.Array], row_ids: Ints) -> tuple[Payload, Ints]:  # type: ignore[override]
        records = rows[0].cast(text.TEXT)
        return [text.bytes_of(records).data], text.byte_lengths(records)

    def writer(self, context: Context | None = None) -> FileWriter:
        return _IndexingWriter(self._dtype.name)


class _IndexingWriter(FileWriter):
    """Passes ids on, and keeps the size of each row for the index."""

    def __init__(self, type: str) -> None:
        self._type = type
        self._sizes = [np.empty(0, np.int64)]

    def add(self, part: tuple[Payload, Ints]) -> Payload:
        data, sizes = part
        self._sizes.append(sizes)
        return data

    def flush(self) -> Payload:
        return []

    def close(self) -> Payload:
        return []

    def make_companion(self) -> Payload:
        sizes = np.concatenate(self._sizes)
        count = len(sizes)
        header = _INDEX_HEADER.pack(_MAGIC, 1, _CODE_OF_TYPE[self._type], count, count + 1)
        lengths = (sizes // np.dtype(self._type).itemsize).astype("<i4")
        offsets = bounds_of(sizes)[:-1]
        return [header, lengths.tobytes(), offsets.tobytes(), np.arange(count + 1, dtype="<i8").tobytes()]


def choose_id_type(
    table: Table, output: OutputOptions, vocabulary_size: int | None, context: Context
) -> pa.DataType:
    """Return the type in which a token file stores the table's only column, and note it.

    It is that of --dtype, or else the narrowest that holds the vocabulary, or without one, the highest id.
    """
    encoder = FORMATS[output.format or ""].load("encoder")
    column = _find_ids(table)
    if output.dtype:
        type = str(column.type.value_type)
        if type not in (encoder.narrow_type, encoder.wide_type):
            raise OptionError(
                f"{flag('--dtype')}: a {output.format} file holds {encoder.narrow_type} or {encoder.wide_type}, "
                f"not {type}"
            )
    else:
        if vocabulary_size is None:
            vocabulary_size = max(table.summarise([column], _find_highest_id, context), default=0) + 1
        type = encoder.narrow_type if vocabulary_size <= encoder.narrow_vocabulary else encoder.wide_type
    context.note(f"writing the ids as little-endian {type}")
    return pa.type_for_alias(type)


def _find_ids(table: Table) -> Column:
    """Return the table's column of ids, and refuse a table that has anything else."""
    column, *other_columns = table.columns
    if other_columns:
        names = listed(column.name for column in table.columns)
        raise OptionError(f"a token file holds only the ids, so it has no place for all of {names}")
    item = column.type.value_type if is_vector(column.type) else pa.string()
    if not (pa.types.is_integer(item) or pa.types.is_null(item)):
        raise OptionError(
            f"a token file holds lists of ids, but column {quoted(column.name)} is {column.type}",
            f"{flag('--tokenizer')} makes ids of text",
        )
    return column


def _find_highest_id(arrays: list[pa.Array]) -> int:
    return int(pc.max(arrays[0].flatten()).as_py() or 0)


class TokenFile(TypedReader):
    """A file of ids as one column of lists: Megatron's documents, or a bare file's ids in rows of one length."""

    def __init__(self, format: str, origin: Origin, options: InputOptions, context: Context) -> None:
        self.format = format
        self._origin = origin
        is_named_type = format in ("uint16", "uint32")
        needs_index = FORMATS[format].companion_suffix is not None
        index = None if is_named_type else _read_index(origin, needs_index, context)
        note = None
        if index:
            type, self._bounds = index
        else:
            type = format if is_named_type else _detect_id_type(origin)
            row_tokens = options.row_tokens or _ROW_TOKENS
            self._bounds = _cut_rows(origin, type, row_tokens, context)
            note = Note(f"reading it as ids of {type}, in rows of {row_tokens:,}")
        self._dtype = np.dtype(type)
        # Ids of any stored width come as int32, as a tokeniser's do, so that files of two widths can be mixed.
        self._item = pa.int64() if type == "int64" else pa.int32()
        schema = pa.schema([(_COLUMN, pa.list_(self._item))])
        super().__init__(origin.name, schema, len(self._bounds) - 1, options)
        self._block_tokens = context.chunk_size(1) // 4
        if note:
            self.notes.append(note)

    def _cut_blocks(self, span: range) -> Iterator[range]:
        running = self._bounds[span.start : span.stop + 1] - self._bounds[span.start]
        cuts = cut_by_size(running, self._block_tokens)
        return (span[start:stop] for start, stop in pairwise(cuts))

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        for rows in self._cut_blocks(range(self.rows)):
            yield len(rows), 4 * int(self._bounds[rows.stop] - self._bounds[rows.start])

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        """Yield the rows in `span` as batches with one column of lists of ids, each with its first row's number."""
        id_bytes = self._dtype.itemsize
        with self._origin.open() as file:
            for rows in self._cut_blocks(span):
                bounds = self._bounds[rows.start : rows.stop + 1]
                file.seek(int(bounds[0]) * id_bytes)
                size = int(bounds[-1] - bounds[0]) * id_bytes
                data = file.read(size)
                if len(data) < size:
                    raise InputError(f"{self.name}: the file has become shorter")
                ids = np.frombuffer(data, self._dtype)
                if self._dtype == np.uint32 and ids.max(initial=0) >= 2**31:
                    raise InputError(
                        f"{self.name}: {ids.max()} is no token's id, so the file does not hold uint32"
                    )
                items = text.from_numpy(ids.astype(numpy_type(self._item)))
                lists = pa.LargeListArray.from_arrays(text.from_numpy(bounds - bounds[0]), items)
                yield rows.start, pa.record_batch([lists], [_COLUMN]).select(positions)


def _detect_id_type(origin: Origin) -> str:
    """Tell 16-bit ids from 32-bit ones, by whether every second 16-bit number could be an id's upper half."""
    if origin.size % 4:
        return "uint16"
    halves = np.frombuffer(origin.head(_SAMPLED_BYTES), "<u2")
    if halves[1::2].max() >= _UPPER_HALF_LIMIT:
        return "uint16"
    # Among so many ids of a real vocabulary, chance would not make every second one tiny.
    if np.count_nonzero(halves[::2] >= _UPPER_HALF_LIMIT) >= 32:
        return "uint32"
    raise InputError(
        f"{origin.name}: its ids could be of 16 or of 32 bits",
        f"pass {flag('--input-format uint16')} or {flag('--input-format uint32')}",
    )


def _cut_rows(origin: Origin, type: str, row_tokens: int, context: Context) -> Ints:
    """Return the bounds that divide a bare file's ids into rows. The last row may be shorter."""
    tokens, rest = divmod(origin.size, np.dtype(type).itemsize)
    if rest:
        raise InputError(f"{origin.name}: its {origin.size:,} bytes are not a whole number of {type} ids")
    context.budget.reserve(prices.token_file_rows(origin.name, tokens // row_tokens))
    return np.append(np.arange(0, tokens, row_tokens, dtype=np.int64), tokens)


def _read_index(origin: Origin, is_required: bool, context: Context) -> tuple[str, Ints] | None:
    """Return the type of the ids and the bounds of the documents, from the .idx beside a file, if there is one."""
    path = os.path.splitext(origin.path)[0] + ".idx"
    with reading(path):
        size = None if is_web(path) else files.size_of(path)
        if size is None and is_required:
            raise InputError(f"{origin.name}: Megatron's index {path} is missing")
        if size is None:
            return None
        context.budget.reserve(prices.token_file_rows(origin.name, size // 4))
        data = files.read(path)
    try:
        return _parse_index(data, origin.size)
    except (ValueError, KeyError, IndexError, struct.error) as error:
        raise InputError(
            f"{path} is damaged, or is not Megatron's index of {origin.name}",
            f"{flag('--input-format uint16')} or uint32 reads the ids without it",
        ) from error


def _parse_index(data: bytes, file_size: int) -> tuple[str, Ints]:
    """Return the ids' type and the documents' bounds, in tokens, from the bytes of a Megatron .idx file.

    After its header come each sequence's length (int32), each sequence's byte offset (int64), and the documents'
    bounds in sequences (int64). Raise ValueError unless they describe a token file of `file_size` bytes.
    """
    magic, version, code, sequence_count, document_bound_count = _INDEX_HEADER.unpack_from(data)
    type = _TYPE_OF_CODE[code]
    start = _INDEX_HEADER.size
    if (magic, version) != (_MAGIC, 1) or start + 12 * sequence_count + 8 * document_bound_count > len(data):
        raise ValueError("the header is wrong")
    lengths = np.frombuffer(data, "<i4", sequence_count, start)
    offsets = np.frombuffer(data, "<i8", sequence_count, start + 4 * sequence_count)
    document_bounds = np.frombuffer(data, "<i8", document_bound_count, start + 12 * sequence_count)
    token_bounds = bounds_of(lengths.astype(np.int64))
    byte_bounds = token_bounds * np.dtype(type).itemsize
    fills_file = byte_bounds[-1] == file_size and np.array_equal(offsets, byte_bounds[:-1])
    has_all_sequences = document_bounds[0] == 0 and document_bounds[-1] == sequence_count
    if not (fills_file and has_all_sequences) or (lengths < 0).any() or (np.diff(document_bounds) < 0).any():
        raise ValueError("the sequences do not fill the file")
    return type, token_bounds[document_bounds]

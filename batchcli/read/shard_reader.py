"""Reads the shards of a folder back: checked against their manifest, in its types, and never a large one whole."""

import hashlib
import io
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import bounds_of
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.context import Context
from batchcli.core.errors import InputError, IntegrityError
from batchcli.core.json_cells import JsonCells
from batchcli.core.messages import counted, listed, reason
from batchcli.core.paths import display_path, is_url, join_path
from batchcli.core.tuning import Tuning
from batchcli.formats import FORMATS
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note
from batchcli.formats.shard import UNREADABLE, ShardDecoder, StoredRows, check_rows
from batchcli.formats.text.from_text import from_cells
from batchcli.formats.typed.reader import Placed, TypedReader, place_batches
from batchcli.formats.typed.schema_metadata import hub_metadata, make_class_label
from batchcli.runtime.storage import files
from batchcli.runtime.storage.origin import reading
from batchcli.shards.manifest import (
    MANIFEST_NAME,
    Manifest,
    ShardRecord,
    file_place,
    level_prefix,
    load_manifest,
    shard_place,
)

# What a cell is taken to need once it is decoded, however well its shard is compressed.
_CELL_BYTES = 4
# How many times larger a compressed shard is taken to be once it is decompressed.
_EXPANSION = 3
_SKIPPED_AT_ONCE = 1 << 10


class ShardReader:
    """Reads one folder. Its stored rows are the decoder's, followed by any columns that only the folder names hold."""

    def __init__(self, folder: str, tuning: Tuning, manifest: Manifest | None = None) -> None:
        """To read plain files instead of shards, pass their `manifest`, and the folder that holds it."""
        self._name = display_path(folder)
        self._folder = files.absolute(folder)
        self._tuning = tuning
        self.manifest = manifest or load_manifest(folder)
        name = self.manifest.options.get("format")
        self._codec = self.manifest.options.get("compression")
        if not isinstance(name, str) or name not in FORMATS or self._codec not in FORMATS[name].codecs:
            path = join_path(self._name, MANIFEST_NAME)
            raise IntegrityError(f"{path}: the manifest is damaged: its format or compression is unknown")
        self.format = FORMATS[name]
        self.schema = pa.schema(self.manifest.schema)
        self._decoder: ShardDecoder = self.format.load("decoder")(
            _in_shards(self.manifest), self._name, tuning
        )
        self._partition_fields = [
            field for field in self.schema if field.name in self.manifest.in_folder_names
        ]

    @property
    def has_row_ids(self) -> bool:
        """Whether the shards hold each row's number in the source, which `values` gives after the schema's columns."""
        return self._decoder.has_row_ids

    def estimate_bytes(self, shard: ShardRecord) -> int:
        """Estimate the memory that a shard's stored rows take."""
        plain_bytes = shard.bytes if self._codec == "none" else _EXPANSION * shard.bytes
        return max(plain_bytes, shard.rows * len(self.schema) * _CELL_BYTES)

    def group(self, shards: Iterable[ShardRecord], most_bytes: int) -> Iterator[list[ShardRecord]]:
        """Yield consecutive shards that fit `most_bytes` together. A larger shard comes alone."""
        group: list[ShardRecord] = []
        group_bytes = 0
        for shard in shards:
            size = self.estimate_bytes(shard)
            if group and group_bytes + size > most_bytes:
                yield group
                group = []
                group_bytes = 0
            group.append(shard)
            group_bytes += size
        if group:
            yield group

    def read_pieces(
        self, shards: Iterable[ShardRecord], piece_bytes: int, context: Context, ahead: int | None = None
    ) -> Iterator[StoredRows]:
        """Yield the shards' rows in order, in pieces of about this size. No row comes before its shard is checked.

        The workers read small shards, up to `ahead` groups of them in advance. This thread reads the large ones.
        """

        def read_if_small(group: list[ShardRecord]) -> Iterable[StoredRows]:
            if self.estimate_bytes(group[0]) > piece_bytes:
                return self._read_large(group[0], piece_bytes)
            return self.read_whole(group)

        return chain.from_iterable(context.map(read_if_small, self.group(shards, piece_bytes), ahead=ahead))

    def read_whole(self, shards: Sequence[ShardRecord]) -> list[StoredRows]:
        """Read some shards into memory, and return their rows in order."""
        contents = [self._read_checked(shard) for shard in shards]
        with self.decoding():
            pieces = self._decoder.read_small_shards(contents, [shard.rows for shard in shards])
            return list(self._add_partitions(pieces, shards))

    def values(self, stored: StoredRows, positions: Sequence[int]) -> list[pa.Array]:
        """Return the values of the columns at these positions of the schema. The position after it is the row ids'."""
        return [cells.values() for cells in self.cells(stored, positions)]

    def cells(self, stored: StoredRows, positions: Sequence[int]) -> list[Cells]:
        """Return the same columns as `values`, with any spelling that the shards keep."""
        if not self._partition_fields:
            return self._decoder.cells(stored, positions)
        decoded, partitions = self._separate(stored)
        decoded_positions = [
            position for position in range(len(self.schema) + 1) if position not in partitions
        ]
        wanted = [decoded_positions.index(position) for position in positions if position not in partitions]
        cells = iter(self._decoder.cells(decoded, wanted) if wanted else ())
        return [
            Cells(partitions[position], self.schema[position].type) if position in partitions else next(cells)
            for position in positions
        ]

    def cells_for_json(self, stored: StoredRows, copies_json: bool) -> Chunk:
        """Return all columns of the schema, as `ShardDecoder.cells_for_json` describes."""
        decoded, partitions = self._separate(stored)
        chunk = self._decoder.cells_for_json(decoded, copies_json)
        columns = list(chunk.columns)
        for position, values in partitions.items():
            columns.insert(position, Cells(values, self.schema[position].type))
        return replace(chunk, columns=columns)

    def count_rows(self, file: io.BufferedIOBase, piece_bytes: int) -> int:
        """Decode a whole shard, and return how many rows it has."""
        return sum(len(piece[0]) for piece in self._decoder.read_pieces(file, piece_bytes))

    def find_difference(
        self, stored: io.BufferedIOBase, wanted: io.BufferedIOBase, piece_bytes: int
    ) -> str | None:
        """Describe how the rows of a stored shard differ from those of the one that the source gives, if they do."""
        other_shape = "its columns or its row count are not those that the source gives"
        if self._decoder.read_heading(stored) != self._decoder.read_heading(wanted):
            return other_shape
        stored.seek(0)
        wanted.seek(0)
        wanted_rows = RowCursor(self._decoder.read_pieces(wanted, piece_bytes))
        start = 0
        for piece in self._decoder.read_pieces(stored, piece_bytes):
            counterpart = wanted_rows.take(len(piece[0]))
            if sum(len(part[0]) for part in counterpart) < len(piece[0]):
                return other_shape
            differing = _find_differing_rows([piece], counterpart) if counterpart else []
            if len(differing):
                return f"row {start + differing[0]} differs from its row in the source"
            start += len(piece[0])
        return other_shape if wanted_rows.take(1) else None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Turn a library's error into one that blames the manifest, since the shards' checksums are right."""
        try:
            yield
        except InputError:
            raise
        except (*UNREADABLE, TypeError, IndexError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{self._name}: its shards do not match its manifest's schema ({reason(error)})"
            ) from error

    def _read_checked(self, shard: ShardRecord) -> bytes:
        with reading(self._display(shard)):
            # One byte more would show that a remote file is longer.
            data = files.read(self._place(shard), 0, shard.bytes + 1)
        self._check_digest(shard, hashlib.sha256(data).hexdigest())
        return data

    def _read_large(self, shard: ShardRecord, piece_bytes: int) -> Iterator[StoredRows]:
        """Read a shard twice: once for its checksum, and then for its rows."""
        with reading(self._display(shard)), files.open_for_reading(self._place(shard)) as file:
            self._check_digest(shard, hashlib.file_digest(file, "sha256").hexdigest())
            file.seek(0)
            rows = 0
            with self.decoding():
                for piece in self._add_partitions(self._decoder.read_pieces(file, piece_bytes), [shard]):
                    rows += len(piece[0])
                    yield piece
                check_rows(rows, shard.rows)

    def _place(self, shard: ShardRecord) -> str:
        """Return a shard's path. A local one of another size is refused, since it may be a pipe or a device."""
        if self.manifest.files is None:
            place = shard_place(self._folder, shard)
        else:
            place = file_place(self._folder, shard.path)
        if not is_url(place) and os.stat(place).st_size != shard.bytes:
            raise self._damage(shard)
        return place

    def _check_digest(self, shard: ShardRecord, digest: str) -> None:
        if digest != shard.sha256:
            raise self._damage(shard)

    def _damage(self, shard: ShardRecord) -> InputError:
        kind = "shard" if self.manifest.files is None else "file"
        return InputError(
            f"{self._display(shard)}: the {kind} differs from what the manifest lists; see 'batchcli verify'"
        )

    def _display(self, shard: ShardRecord) -> str:
        return join_path(self._name, shard.path)

    def _add_partitions(
        self, pieces: Iterable[StoredRows], shards: Sequence[ShardRecord]
    ) -> Iterator[StoredRows]:
        """Append to each piece of these shards the columns that only the names of their folders hold."""
        if not self._partition_fields:
            yield from pieces
            return
        values_by_shard = []
        for field in self._partition_fields:
            level = self.manifest.partition_columns.index(field.name)
            cells = pa.array([(shard.partition or [])[level] for shard in shards], text.TEXT)
            values_by_shard.append(from_cells(cells, field.type))
        shard_bounds = bounds_of(np.array([shard.rows for shard in shards]))
        start = 0
        for piece in pieces:
            rows = np.arange(start, start + len(piece[0]))
            shard_of_row = pa.array(shard_bounds.searchsorted(rows, "right") - 1)
            yield [*piece, *(values.take(shard_of_row) for values in values_by_shard)]
            start += len(rows)

    def _separate(self, stored: StoredRows) -> tuple[StoredRows, dict[int, pa.Array]]:
        """Return the decoder's arrays, and the partition columns by their position in the schema."""
        count = len(stored) - len(self._partition_fields)
        positions = [self.schema.get_field_index(field.name) for field in self._partition_fields]
        return stored[:count], dict(zip(positions, stored[count:], strict=True))


def _in_shards(manifest: Manifest) -> Manifest:
    """Return the manifest of just the columns that the shards themselves hold."""
    absent = manifest.in_folder_names
    return replace(
        manifest,
        schema=[field for field in manifest.schema if field.name not in absent],
        features=[name for name in manifest.features if name not in absent],
        labels=[name for name in manifest.labels if name not in absent],
    )


def join_pieces(pieces: Sequence[StoredRows]) -> StoredRows:
    """Return the rows of several pieces as one, in working types."""
    return [
        text.combine([recast(array, working_type(array.type)) for array in arrays])
        for arrays in zip(*pieces, strict=True)
    ]


def _find_differing_rows(first: Sequence[StoredRows], second: Sequence[StoredRows]) -> Any:
    """Return the positions at which two runs of rows differ. They are compared as JSON, since NaN is unequal to NaN."""
    as_json = JsonCells("string").nullable
    written = []
    for pieces in (first, second):
        arrays = join_pieces(pieces)
        written.append(as_json(pa.StructArray.from_arrays(arrays, [""] * len(arrays))))
    return np.flatnonzero(text.as_mask(pc.not_equal(*written)))


class RowCursor:
    """Hands out the rows of consecutive pieces in whatever numbers are asked for."""

    def __init__(self, pieces: Iterator[StoredRows]) -> None:
        self._pieces = pieces
        self._rest: StoredRows | None = None

    def take(self, count: int) -> list[StoredRows]:
        """Return the next `count` rows as slices of the pieces, or fewer if the pieces end."""
        taken = []
        while count:
            piece = self._rest or next(self._pieces, None)
            if piece is None:
                break
            rows = min(count, len(piece[0]))
            if rows:
                taken.append([array[:rows] for array in piece])
            self._rest = [array[rows:] for array in piece] if rows < len(piece[0]) else None
            count -= rows
        return taken

    def skip(self, count: int) -> None:
        """Pass over the next `count` rows, without holding them all at once."""
        for start in range(0, count, _SKIPPED_AT_ONCE):
            self.take(min(_SKIPPED_AT_ONCE, count - start))


class ShardFolderInput(TypedReader):
    """A shard folder as an INPUT: a table of all its rows, in the order of the manifest."""

    def __init__(self, folder: str, path: str, options: InputOptions, tuning: Tuning) -> None:
        """`path` is the folder itself, or one of its splits, epochs or ranks."""
        self._reader = ShardReader(folder, tuning)
        self._prefix = level_prefix(folder, path)
        manifest = self._reader.manifest
        self._shards = [shard for shard in manifest.shards if shard.path.startswith(self._prefix)]
        self._starts = list(accumulate((shard.rows for shard in self._shards), initial=0))
        schema = pa.schema(manifest.schema, hub_metadata(describe_features(manifest)))
        super().__init__(display_path(path), schema, self._starts[-1], options)
        self.format = self._reader.format.name
        self._warn_of_several_parts()

    def _warn_of_several_parts(self) -> None:
        """Warn of several splits or epochs. They are not refused, because a stored folder must open whole."""
        splits = dict.fromkeys(shard.split for shard in self._shards)
        epochs = {shard.epoch for shard in self._shards}
        if len(splits) > 1:
            problem = f"the splits {listed(splits)} are read as one table"
        elif len(epochs) > 1:
            problem = f"it holds {counted(len(epochs), 'epoch')}, so its rows repeat"
        else:
            return
        first_part = self._shards[0].path.removeprefix(self._prefix).partition("/")[0]
        self.notes.append(Note(f"{problem}; {join_path(self.name, first_part)} names one", is_warning=True))

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return ((shard.rows, shard.bytes) for shard in self._shards)

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        first = bisect_right(self._starts, span.start) - 1
        stop = bisect_left(self._starts, span.stop)
        names = [self.schema[position].name for position in positions]

        def decode(stored: StoredRows) -> pa.RecordBatch:
            with self._reader.decoding():
                return pa.RecordBatch.from_arrays(self._reader.values(stored, positions), names)

        pieces = self._reader.read_pieces(
            self._shards[first:stop], context.chunk_size(len(self.schema)), context
        )
        return place_batches(context.map(decode, pieces), self._starts[first])


def describe_features(manifest: Manifest) -> dict[str, Any]:
    """Return the columns' Hugging Face features. Coded labels are a `ClassLabel`, so folders are matched by name."""
    features: dict[str, Any] = {}
    for field in manifest.schema:
        if field.name in manifest.label_classes:
            features[field.name] = make_class_label(manifest.label_classes[field.name], field.type)
    return features | manifest.hub_features

"""--split-order hash: a number for each row, from nothing but the seed and the row."""

from collections.abc import Sequence
from functools import partial
from itertools import repeat

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.arrow_types import is_text
from batchcli.core.canonical import canonical_text, with_decimal_points
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import flag
from batchcli.core.passes import each_chunk
from batchcli.core.table import Table
from batchcli.plan.rng import Words


def read_hashes(table: Table, seed: int, context: Context) -> Words:
    # A file's path is no part of a row: it changes with how it is typed.
    columns = table.features_and_labels
    own = [column for column in columns if column.name != table.provenance.source_column] or columns
    groups, content = table.keys.get("group", ()), sorted(own, key=lambda it: it.name)
    if groups[1:]:
        raise OptionError(
            f"{flag('--split-order hash')} takes one {flag('--group')} column: with several, a new row could "
            "join two groups from different splits"
        )
    hashes, is_missing = _hashes(table, groups or content, seed, context)
    if groups and is_missing.any():
        # Such a row is a group of its own.
        hashes[is_missing] = _hashes(table, content, seed, context)[0][is_missing]
    return hashes


def _hashes(table: Table, columns: Sequence[Column], seed: int, context: Context) -> tuple[Words, Mask]:
    hashes, is_missing, done = np.empty(table.rows, np.uint64), np.empty(table.rows, np.bool_), 0
    context.begin("hashing", table.rows, "rows")
    for chunk_hashes, chunk_missing in each_chunk(
        table.source, columns, partial(_hash_chunk, seed, columns), context
    ):
        stop = done + len(chunk_hashes)
        hashes[done:stop] = chunk_hashes
        is_missing[done:stop] = chunk_missing
        done = stop
        context.advance(len(chunk_hashes))
    return hashes, is_missing


def _hash_chunk(seed: int, columns: Sequence[Column], start: int, chunk: Chunk) -> tuple[Words, Mask]:
    """Return each row's hash, and whether all of its values are missing."""
    arrays = chunk.values()
    for position, (column, cells) in enumerate(zip(columns, chunk.columns, strict=True)):
        # A word in a later row makes a column text, and that must not change what 0,25 is hashed as.
        has_decimal_commas = cells.decoder is not None and cells.decoder.notation.decimal == ","
        if has_decimal_commas and is_text(column.type) and not column.is_forced:
            arrays[position] = with_decimal_points(arrays[position])
    rows = text.concat(*map(canonical_text, arrays), separator="\x1f")
    # Missing values leave no trace, so that a key which only later rows have moves none of the earlier ones.
    rows = pc.utf8_trim(text.rewrite(rows, "(?s).*\x1f\x1f.*", "\x1f\x1f+", "\x1f"), "\x1f")
    hashes = map(xxh3_64_intdigest, rows.view(pa.large_binary()).to_pylist(), repeat(seed))
    return np.fromiter(hashes, np.uint64, len(rows)), text.byte_lengths(rows) == 0

"""--split-order hash: assigns each row to a split by nothing but the seed and the row's own values."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from itertools import accumulate, repeat

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import is_text
from batchcli.core.canonical import canonical_text, with_decimal_points
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import flag
from batchcli.core.passes import each_chunk
from batchcli.core.table import Table
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Words


def assign_by_hash(keys: Keys, sizes: Ints, options: OrderOptions) -> Ints:
    """Return each row's split. Each split takes its share of the range of 64-bit hashes."""
    assert keys.hashes is not None
    shares = [1] * options.folds if options.folds else [split.size for split in options.split_sizes]
    total = sum(shares)
    starts = [Fraction(before) * 2**64 // total for before in accumulate(shares[:-1])]
    return np.searchsorted(np.array(starts, np.uint64), keys.hashes, side="right")


def read_hashes(table: Table, seed: int, context: Context) -> Words:
    """Return a hash for each row: of its --group, or else of all its values."""
    groups = table.keys.get("group", ())
    if len(groups) > 1:
        raise OptionError(
            f"{flag('--split-order hash')} takes one {flag('--group')} column: with several, a new row could "
            "join two groups from different splits"
        )
    # A file's path is no part of a row, because it changes with how it is typed.
    columns = table.features_and_labels
    columns = [column for column in columns if column.name != table.provenance.source_column] or columns
    columns = sorted(columns, key=lambda column: column.name)
    hashes, is_missing = _hash_columns(table, groups or columns, seed, context)
    if groups and is_missing.any():
        # A row with no group is a group of its own.
        row_hashes, _ = _hash_columns(table, columns, seed, context)
        hashes[is_missing] = row_hashes[is_missing]
    return hashes


def _hash_columns(table: Table, columns: Sequence[Column], seed: int, context: Context) -> tuple[Words, Mask]:
    """Return each row's hash of these columns, and whether all of its values in them are missing."""
    hashes = np.empty(table.rows, np.uint64)
    is_missing = np.empty(table.rows, np.bool_)
    hash_chunk = partial(_hash_chunk, seed, columns)
    start = 0
    context.begin("hashing", table.rows, "rows")
    for chunk_hashes, chunk_is_missing in each_chunk(table.source, columns, hash_chunk, context):
        stop = start + len(chunk_hashes)
        hashes[start:stop] = chunk_hashes
        is_missing[start:stop] = chunk_is_missing
        context.advance(stop - start)
        start = stop
    return hashes, is_missing


def _hash_chunk(seed: int, columns: Sequence[Column], start: int, chunk: Chunk) -> tuple[Words, Mask]:
    """Return a seeded hash of each row's values as text, and a mask of the rows that have no value."""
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

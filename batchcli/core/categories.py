"""Checks and codes for a column whose values name things: classes, groups, labels, categories or partitions.

Reading can merge two names that differ, and typing can split one name in two.
"""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_text
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.passes import RowSource, each_chunk

# A book counts as small while it has at most so many values for each one that is looked up.
_BOOK_PER_LOOKUP = 4


def note_lookalikes(column: str, names: pa.Array, reporter: Reporter) -> None:
    """Say so if some of a column's distinct values differ only by case, spaces or Unicode form."""
    if not is_text(names.type):
        return
    names = names.drop_null()
    lowered = pc.utf8_lower(pc.utf8_normalize(names, "NFKD"))
    words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lowered))
    folded = pc.binary_join(words, text.literal(" "))
    repeated = _repeated_values(folded)
    if not len(repeated):
        return
    alike = sorted(names.filter(pc.equal(folded, pc.min(repeated))).to_pylist())
    more_sets = f" (and {counted(len(repeated) - 1, 'more such set')})" if len(repeated) > 1 else ""
    reporter.note_once(
        f"column {quoted(column)}: {listed(alike)} differ only by case, spaces or Unicode form, "
        f"and are kept apart{more_sets}"
    )


def refuse_merged_codes(source: RowSource, columns: Iterable[Column], context: Context) -> None:
    """Refuse a column of a text file in which two codes, such as 250.1 and 250.10, were read as one number."""
    for column in columns:
        was_guessed = column.stats is not None and not column.is_forced
        if not (was_guessed and pa.types.is_floating(column.type)):
            continue
        spellings = _distinct_spellings(source, column, context)
        numbers = pc.add(spellings.cast(pa.float64()), 0.0)
        merged = _repeated_values(numbers)
        if len(merged):
            first, second, *_ = spellings.filter(pc.equal(numbers, merged[0])).to_pylist()
            raise InputError(
                f"column {quoted(column.name)} has both {first} and {second}, which may be two codes or one number",
                f"{flag('--types', f'{column.name}=text')} keeps them apart, "
                f"and {flag('--types', f'{column.name}=float')} makes them one",
            )


def _distinct_spellings(source: RowSource, column: Column, context: Context) -> pa.Array:
    found = [pa.array([], text.TEXT)]
    for spellings in each_chunk(source, [column], _spellings_in_chunk, context):
        found.append(spellings)
        # Merging only when the new ones outnumber the known ones keeps the time linear.
        if sum(map(len, found[1:])) > len(found[0]):
            found = [pc.unique(text.combine(found))]
            context.budget.check(prices.distinct_spellings(column.name, found[0].nbytes))
    return pc.unique(text.combine(found))


def _spellings_in_chunk(start: int, chunk: Chunk) -> pa.Array:
    """Return how the numbers of a chunk's only column are spelled. 1 and 1.0 count as one spelling, as do 0 and -0."""
    (cells,) = chunk.cells()
    if not cells.decoder:
        return pa.array([], text.TEXT)
    numerals = cells.decoder.numerals(pc.unique(cells.array), cells.type).drop_null()
    numerals = text.rewrite(numerals, r"-?[0-9]+\.0", r"\.0$", "")
    return pc.unique(text.rewrite(numerals, "-0", "-", ""))


def _repeated_values(values: pa.Array) -> pa.Array:
    counts = pc.value_counts(values)
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1))


class CodeBook:
    """Gives each of some distinct values its position among them, in a time that does not grow with their number."""

    def __init__(self, values: pa.Array) -> None:
        self._values = values

    def look_up(self, wanted: pa.Array) -> pa.Array:
        """Return the position of each wanted value as an int64, or null if it is not in the book."""
        # Arrow hashes the whole book on each call, which pays only while the book is small.
        is_small = len(self._values) <= _BOOK_PER_LOOKUP * len(wanted)
        if is_small or not (is_text(wanted.type) or pa.types.is_integer(wanted.type)):
            return pc.index_in(wanted, self._values).cast(pa.int64())
        # Each value's hash leads to one candidate in the book, which is then compared with the value itself.
        book_hashes, book_positions = self._sorted_hashes
        hashes = _hash_values(wanted)
        # Searches in ascending order stay within the processor's cache.
        order = np.argsort(hashes)
        places = np.empty(len(wanted), np.int64)
        places[order] = np.searchsorted(book_hashes, hashes[order]).clip(max=len(book_hashes) - 1)
        positions = text.from_numpy(book_positions[places])
        is_found = pc.equal(self._values.take(positions), wanted)
        has_collided = text.as_mask(pc.invert(is_found).fill_null(False)) & (book_hashes[places] == hashes)
        if has_collided.any():
            return pc.index_in(wanted, self._values).cast(pa.int64())
        return pc.if_else(is_found, positions, None)

    @cached_property
    def _sorted_hashes(self) -> tuple[NDArray[np.uint64], Ints]:
        """The hashes of the book's values in ascending order, and the position in the book of each."""
        hashes = _hash_values(self._values)
        order = np.argsort(hashes)
        return hashes[order], order


def _hash_values(values: pa.Array) -> NDArray[np.uint64]:
    """Return a hash of each text or integer."""
    as_bytes = text.fill_null(values.cast(text.TEXT), "").view(pa.large_binary())
    return np.fromiter(map(xxh3_64_intdigest, as_bytes.to_pylist()), np.uint64, len(values))

"""Writes values of any type as strict JSON, a whole array at a time."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Bytes, Ints, bounds_of
from batchcli.core.arrow_types import find_leaves, is_json, is_text, list_parts
from batchcli.core.cell_kinds import BLANK, Kind
from batchcli.core.chunk import Cells
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Change, Changes
from batchcli.core.record import record
from batchcli.core.value_text import NON_FINITE_WORDS, is_unquoted_in_json, scalar_text, unwrap_values


@record
class JsonCells:
    """The style in which JSON writes cells. `non_finite` is the rule of --non-finite: null, string or error."""

    non_finite: str

    @property
    def may_refuse(self) -> bool:
        return self.non_finite == "error"

    @property
    def delimiter(self) -> str:
        """No character in a cell calls for CSV's quotes, so there is no delimiter to look for."""
        return ""

    @property
    def words(self) -> list[str]:
        """What the kernel writes for null, NaN, infinity and negative infinity."""
        return [
            "null",
            *(f'"{word}"' if self.non_finite == "string" else "null" for word in NON_FINITE_WORDS),
        ]

    def is_plain(self, type: pa.DataType) -> bool:
        """Whether the kernel may write values of this type by itself, which in JSON it always may."""
        return True

    def audit(self, name: str, cells: Cells, row_ids: Ints, changes: Changes) -> None:
        """Count a column's NaN and infinite values as changed, or refuse them, as --non-finite says."""
        if self.non_finite == "string" or (cells.decoder and not cells.decoder.kinds & Kind.INFINITE):
            return
        values = cells.values()
        count = _count_non_finite(values)
        if count and self.non_finite == "error":
            raise OutputError(
                f"column {quoted(name)}, row {row_ids[_find_first_non_finite(values)]}: JSON has no NaN or infinity; "
                f"use {flag('--non-finite null')} or string"
            )
        changes.count(Change.NON_FINITE, name, count)

    def encode(self, cells: Cells) -> pa.Array:
        """Return the JSON of each cell. A number from a text file keeps its digits."""
        if not cells.decoder or is_text(cells.type) or not cells.decoder.kinds & ~BLANK:
            return text.fill_null(self.nullable(cells.values()), "null")
        numerals = cells.decoder.numerals(cells.array, cells.type)
        if cells.decoder.kinds & Kind.INFINITE:
            numerals = self._without_non_finite(numerals)
        return text.fill_null(numerals, "null")

    def nullable(self, array: pa.Array) -> pa.Array:
        """Return the JSON of each value, except that a null stays a null."""
        if is_json(array.type):
            documents = array.storage.to_pylist()
            return pa.array(
                [None if document is None else self._embedded(document) for document in documents], text.TEXT
            )
        array = unwrap_values(array)
        if types.is_nested(array.type):
            return text.set_null(self._nested(array), text.as_mask(array.is_null()))
        written = scalar_text(array)
        if types.is_floating(array.type) and _count_non_finite(array):
            return self._without_non_finite(written)
        if is_unquoted_in_json(array.type):
            return written
        return text.concat('"', escape_json(written) if is_text(array.type) else written, '"')

    def _embedded(self, document: str) -> str:
        """Rewrite one value of a JSON column so that it is safe inside a line.

        Text that is not JSON becomes a string.
        """
        try:
            value = json.loads(
                document, parse_constant=lambda word: word if self.non_finite == "string" else None
            )
            return json.dumps(value, allow_nan=False, separators=(",", ":"))
        except (ValueError, RecursionError):
            return json.dumps(document)

    def _nested(self, array: pa.Array) -> pa.Array:
        """Return the JSON text of each struct, list or map."""
        if types.is_struct(array.type):
            parts: list[pa.Array | str] = []
            for key, child in zip(json_strings(array.type.names), array.flatten(), strict=True):
                parts += [f",{key}:" if parts else f"{key}:", self._child(child)]
            return text.concat("{", *parts, "}") if parts else pa.repeat(text.literal("{}"), len(array))
        bounds, items = list_parts(array)
        if types.is_map(array.type):
            # Pairs, since a map's keys need be neither text nor distinct.
            written = text.concat("[", self._child(items.field(0)), ",", self._child(items.field(1)), "]")
        else:
            written = self._child(items)
        return text.concat("[", text.join_groups(written, bounds, ","), "]")

    def _child(self, array: pa.Array) -> pa.Array:
        """Return the JSON of the members or items of a nested value, in which a null is written out."""
        return text.fill_null(self.nullable(array), "null")

    def _without_non_finite(self, written: pa.Array) -> pa.Array:
        """Replace the words for NaN and infinity by strings or nulls."""
        is_non_finite = pc.is_in(written, pa.array(NON_FINITE_WORDS, text.TEXT))
        stand_in = text.concat('"', written, '"') if self.non_finite == "string" else text.literal(None)
        return pc.if_else(is_non_finite, stand_in, written)


def _count_non_finite(array: pa.Array) -> int:
    """Count the NaN and infinite values at any depth, those in JSON text included."""
    is_nested = array.type.num_fields or isinstance(array.type, pa.BaseExtensionType)
    if not (is_nested or types.is_floating(array.type)):
        return 0
    count = 0
    for leaf in find_leaves(array, types.is_floating):
        floats = leaf.drop_null().to_numpy()
        count += len(floats) - int(np.count_nonzero(np.isfinite(floats)))
    words: list[str] = []
    for leaf in find_leaves(array, is_json):
        suspects = leaf.storage.filter(pc.match_substring_regex(leaf.storage, "NaN|Infinity"))
        for document in suspects.to_pylist():
            with suppress(ValueError, RecursionError):
                json.loads(document, parse_constant=words.append)
    return count + len(words)


def _find_first_non_finite(array: pa.Array) -> int:
    """Return the first row that holds a NaN or an infinity, at any depth."""
    return bisect_left(range(len(array)), True, key=lambda row: _count_non_finite(array[: row + 1]) > 0)


def escape_json(strings: pa.Array) -> pa.Array:
    """Return what stands between the quotes of each JSON string. Arrow has no kernel for this."""
    line_breakers = _find_line_breakers(text.bytes_of(strings))
    strings = _escape_ascii(strings)
    for character in line_breakers:
        strings = pc.replace_substring(strings, character, _escape(character))
    return strings


def _escape_ascii(strings: pa.Array) -> pa.Array:
    """Escape quotes, backslashes and ASCII's control characters, in the bytes of all values at once."""
    data = text.bytes_of(strings)
    positions = text.true_positions((data < 0x20) | (data == ord('"')) | (data == ord("\\")) | (data == 0x7F))
    if not len(positions):
        return strings
    special = data[positions]
    characters = map(chr, np.flatnonzero(np.bincount(special)))
    # Python's search is several times faster than Arrow's. The backslash goes first, since each escape adds one.
    escaped = data.tobytes()
    for character in sorted(characters, key=lambda character: character != "\\"):
        escaped = escaped.replace(character.encode(), _escape(character).encode())
    offsets = text.offsets_of(strings)
    offsets = offsets - offsets[0]
    offsets += bounds_of(_GROWTH[special])[positions.searchsorted(offsets)]
    return text.set_null(text.from_offsets(escaped, offsets), text.as_mask(strings.is_null()))


def _find_line_breakers(data: Bytes) -> list[str]:
    """Return which of U+0080 to U+009F, U+2028 and U+2029 occur in UTF-8 text.

    JSON allows them as they are, but terminals obey the first, and some readers end a line at the others.
    """
    if data.max(initial=0) < 0xC2:
        return []
    after_c2 = data[text.true_positions(data == 0xC2) + 1]
    characters = [chr(code) for code in set(after_c2[after_c2 < 0xA0].tolist())]
    e2_positions = text.true_positions(data == 0xE2)
    after_e2_80 = data[e2_positions[data[e2_positions + 1] == 0x80] + 2]
    for character, last_byte in (("\u2028", 0xA8), ("\u2029", 0xA9)):
        if (after_e2_80 == last_byte).any():
            characters.append(character)
    return characters


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1]


# How many bytes longer each ASCII character gets when it is escaped.
_GROWTH = np.array([len(_escape(chr(code))) - 1 for code in range(0x80)])


def json_strings(values: Sequence[str]) -> list[str]:
    """Return each text as a JSON string, with its quotes."""
    return [f'"{escaped}"' for escaped in escape_json(pa.array(values, text.TEXT)).to_pylist()]

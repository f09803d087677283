"""Any value as strict JSON."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.arrow_types import is_json, is_text, leaves, list_parts
from batchcli.core.cells.kinds import BLANK, Kind
from batchcli.core.changes import Change, Changes
from batchcli.core.chunk import Cells
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, quoted
from batchcli.core.record import record
from batchcli.core.values.scalars import NON_FINITE_WORDS, is_bare, scalar_text, unwrapped


@record
class JsonCells:
    non_finite: str

    @property
    def may_refuse(self) -> bool:
        return self.non_finite == "error"

    @property
    def delimiter(self) -> str:
        return ""

    @property
    def words(self) -> list[str]:
        return ["null", *(f'"{it}"' if self.non_finite == "string" else "null" for it in NON_FINITE_WORDS)]

    def is_plain(self, type: pa.DataType) -> bool:
        return True

    def audit(self, name: str, cells: Cells, row_ids: Ints, changes: Changes) -> None:
        if self.non_finite == "string" or (cells.decoder and not cells.decoder.kinds & Kind.INFINITE):
            return
        values = cells.values()
        count = _non_finite_count(values)
        if count and self.non_finite == "error":
            raise OutputError(
                f"column {quoted(name)}, row {row_ids[_first_non_finite(values)]}: JSON has no NaN or infinity; "
                f"use {flag('--non-finite null')} or string"
            )
        changes.count(Change.NON_FINITE, name, count)

    def encode(self, cells: Cells) -> pa.Array:
        if not cells.decoder or is_text(cells.type) or not cells.decoder.kinds & ~BLANK:
            return text.filled(self.nullable(cells.values()), "null")
        numerals = cells.decoder.numerals(cells.array, cells.type)
        if cells.decoder.kinds & Kind.INFINITE:
            numerals = self._without_non_finite(numerals)
        return text.filled(numerals, "null")

    def nullable(self, array: pa.Array) -> pa.Array:
        """The JSON of each value, but a null stays a null."""
        if is_json(array.type):
            return pa.array(
                [None if it is None else self._embedded(it) for it in array.storage.to_pylist()], text.TEXT
            )
        array = unwrapped(array)
        if types.is_nested(array.type):
            return text.nulled(self._nested(array), text.as_mask(array.is_null()))
        written = scalar_text(array)
        if types.is_floating(array.type) and _non_finite_count(array):
            return self._without_non_finite(written)
        if is_bare(array.type):
            return written
        return text.concat('"', escaped(written) if is_text(array.type) else written, '"')

    def _embedded(self, document: str) -> str:
        """A value of a JSON column, made safe to stand in a line. If it is not JSON after all, as a string."""
        try:
            value = json.loads(
                document, parse_constant=lambda word: word if self.non_finite == "string" else None
            )
            return json.dumps(value, allow_nan=False, separators=(",", ":"))
        except (ValueError, RecursionError):
            return json.dumps(document)

    def _nested(self, array: pa.Array) -> pa.Array:
        if types.is_struct(array.type):
            parts: list[pa.Array | str] = []
            for key, child in zip(json_strings([it.name for it in array.type]), array.flatten(), strict=True):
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
        return text.filled(self.nullable(array), "null")

    def _without_non_finite(self, written: pa.Array) -> pa.Array:
        found = pc.is_in(written, pa.array(NON_FINITE_WORDS, text.TEXT))
        stand_in = text.concat('"', written, '"') if self.non_finite == "string" else text.literal(None)
        return pc.if_else(found, stand_in, written)


def _non_finite_count(array: pa.Array) -> int:
    if not (
        types.is_floating(array.type) or array.type.num_fields or isinstance(array.type, pa.BaseExtensionType)
    ):
        return 0
    floats = (it.drop_null().to_numpy() for it in leaves(array, types.is_floating))
    words: list[str] = []
    for documents in (it.storage for it in leaves(array, is_json)):
        for document in documents.filter(pc.match_substring_regex(documents, "NaN|Infinity")).to_pylist():
            with suppress(ValueError, RecursionError):
                json.loads(document, parse_constant=words.append)
    return len(words) + sum(len(it) - int(np.count_nonzero(np.isfinite(it))) for it in floats)


def _first_non_finite(array: pa.Array) -> int:
    return bisect_left(range(len(array)), True, key=lambda row: _non_finite_count(array[: row + 1]) > 0)


def escaped(strings: pa.Array) -> pa.Array:
    """The inside of each JSON string. Arrow has no kernel for it, so each character present is replaced."""
    data, offsets = text.bytes_of(strings), text.offsets_of(strings)
    found = text.where((data < 0x20) | (data == ord('"')) | (data == ord("\\")) | (data == 0x7F))
    if len(found):
        # All values at once, since Python's own search is several times faster than Arrow's.
        whole, special = data.tobytes(), data[found]
        for character in sorted(map(chr, np.flatnonzero(np.bincount(special))), key=lambda it: it != "\\"):
            whole = whole.replace(character.encode(), _escape(character).encode())
        offsets = offsets - offsets[0]
        offsets += bounds_of(_GROWTH[special])[found.searchsorted(offsets)]
        strings = text.nulled(text.from_offsets(whole, offsets), text.as_mask(strings.is_null()))
    characters: list[str] = []
    if data.max(initial=0) >= 0xC2:
        # JSON allows U+0080 to U+009F (C2 80 to C2 9F) and U+2028 and U+2029 (E2 80 A8 and A9) as they
        # are, but terminals obey the first and some readers end a line at the others.
        after_c2, e2 = data[text.where(data == 0xC2) + 1], text.where(data == 0xE2)
        after_e2_80 = data[e2[data[e2 + 1] == 0x80] + 2]
        characters += map(chr, set(after_c2[after_c2 < 0xA0].tolist()))
        characters += (chr(0x2028 + at) for at in (0, 1) if (after_e2_80 == 0xA8 + at).any())
    for character in characters:
        strings = pc.replace_substring(strings, character, _escape(character))
    return strings


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1]


_GROWTH = np.array([len(_escape(chr(it))) - 1 for it in range(0x80)])


def json_strings(values: Sequence[str]) -> list[str]:
    return [f'"{it}"' for it in escaped(pa.array(values, text.TEXT)).to_pylist()]

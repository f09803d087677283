"""Finds the table inside one JSON document, such as an API's answer or what pandas' `to_json` writes.

Each row is given as the text of a JSON object. No value is parsed or respelled here.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from batchcli.core.budget import Budget
from batchcli.core.column import positional_name, unique_names
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.record import record
from batchcli.formats.input_options import InputOptions
from batchcli.formats.json.cursor import DEFAULT_INDEX, JsonCursor, Outline, RawRecord, make_outline
from batchcli.formats.reader import DEEPEST_NESTING, check_width
from batchcli.formats.text.encodings import EncodedText, require_decodable
from batchcli.formats.typed.schema_metadata import UNNAMED_INDEX
from batchcli.runtime.storage import files
from batchcli.runtime.storage.origin import Origin
from batchcli.runtime.storage.scratch import spilling

# Yields a table's records, given a cursor at each of its parts.
_RowReader: TypeAlias = Callable[[Sequence[JsonCursor]], Iterator[RawRecord]]
_INDEX_KEY = json.dumps(UNNAMED_INDEX).encode()
_LEAST_READ_BYTES = 512
_READ_BYTES = 1 << 16


@record
class JsonTable:
    """A table in a JSON document: the values that hold it, and how to make records of them."""

    source: EncodedText
    parts: Sequence[Outline]
    read_rows: _RowReader
    description: str  # follows "reading" in a note

    def records(self, block_size: int, budget: Budget | None) -> Iterator[RawRecord]:
        name = self.source.origin.name
        read_size = max(block_size // len(self.parts), _LEAST_READ_BYTES)
        with self.source.open(self.parts[0].offset) as stream:
            reads = [stream.read, *(_make_read(self.source, part.offset) for part in self.parts[1:])]
            cursors = [
                JsonCursor(read, name, read_size, budget, part.line)
                for read, part in zip(reads, self.parts, strict=True)
            ]
            yield from self.read_rows(cursors)


def _make_read(source: EncodedText, offset: int) -> Callable[[int], bytes]:
    """Return a function that reads on from `offset`. It keeps no file open, since each column may have one."""

    def read(size: int) -> bytes:
        nonlocal offset
        data = source.head(size, offset)
        offset += len(data)
        return data

    return read


def find_json_table(
    source: EncodedText, options: InputOptions, spare_path: str | None, context: Context
) -> JsonTable | None:
    """Return the table that --records names or that is detected, or None if the text is plain records.

    If the table must be read in several places at once, and `spare_path` is given, the text is copied there.
    """
    name = source.origin.name
    wanted = options.records
    with source.open() as stream:
        cursor = JsonCursor(stream.read, name, _READ_BYTES, context.budget)
        if wanted is None and cursor.peek() == "[":
            return _detect_list_of_lists(source, cursor)
        if wanted is None and options.input_format:
            return None
        root = _outline_only_object(cursor, wanted)
    if wanted is None:
        table = _detect_table(source, root) if root else None
    elif root:
        table = _table_in_list(source, *_find_named_list(name, root, wanted))
    else:
        raise OptionError(f"{flag('--records')} is for one JSON object, and {name} is not one")
    if table and len(table.parts) > 1 and spare_path:
        return replace(table, source=_copy_text(source, spare_path))
    return table


def _detect_list_of_lists(source: EncodedText, cursor: JsonCursor) -> JsonTable | None:
    """Return the table of the array at the cursor, if its first item is a list."""
    array = Outline(b"", cursor.offset, cursor.line, "[")
    cursor.take("[")
    if cursor.peek() != "[":
        return None
    return JsonTable(
        source, [array], partial(_read_top_level_lists, source.origin.name), "each list as a row"
    )


def _outline_only_object(cursor: JsonCursor, wanted: str | None) -> Outline | None:
    """Return the outline of the text, down to the key of --records, or None if the text is not one object."""
    if cursor.peek() != "{":
        return None
    root = make_outline(cursor, (wanted or "").split(".")[:DEEPEST_NESTING])
    return None if cursor.peek() else root


def _copy_text(source: EncodedText, path: str) -> EncodedText:
    """Write the text to a local file in plain UTF-8, in which one can seek."""
    with source.open() as stream, spilling(path):
        files.write_private(path, iter(partial(stream.read, 1 << 20), b""))
    copy = Origin(source.origin.path, path, files.size_of(path) or 0)
    return replace(source, origin=copy, is_converted=True)


def _members_by_name(file_name: str, parent: Outline) -> dict[str, Outline]:
    members: dict[str, Outline] = {}
    for member in parent.members:
        name = member.name
        if name in members:
            raise InputError(
                f"{file_name}, line {member.line}: the key {quoted(name)} appears twice in one object"
            )
        members[name] = member
    return members


def _find_named_list(file_name: str, parent: Outline, wanted: str) -> tuple[Outline, Outline]:
    """Return the list under a key, or under keys with dots between them, and the object that holds that list."""
    members = _members_by_name(file_name, parent)
    if wanted in members:
        if members[wanted].kind == "[":
            return members[wanted], parent
        problem = "is not a list"
    else:
        first, _, rest = wanted.partition(".")
        if rest and first in members and members[first].kind == "{":
            return _find_named_list(file_name, members[first], rest)
        problem = f"is not among its keys ({listed(members, 10) or 'none'})"
    raise OptionError(f"{flag('--records')}: in {file_name}, {quoted(wanted)} {problem}")


def _detect_table(source: EncodedText, root: Outline) -> JsonTable | None:
    """Return the table that one JSON object clearly holds, or None if it is clearly one row. Refuse anything else."""
    name = source.origin.name
    if root.item_kinds == {"{"}:
        return _table_in_objects(source, root)
    check_width(name, root.count)
    by_name = _members_by_name(name, root)
    members = root.members
    are_all_lists = root.item_kinds == {"["}
    has_keys_of_split_orient = {"columns", "data"} <= by_name.keys() <= {"columns", "index", "data"}
    if are_all_lists and has_keys_of_split_orient and by_name["data"].item_kinds <= {"["}:
        return _table_in_list(source, by_name["data"], root)
    are_equally_long = are_all_lists and len({member.count for member in members}) == 1
    if are_equally_long and not all("{" in member.item_kinds for member in members):
        return JsonTable(source, members, partial(_read_columns, members, False), "each list as a column")

    candidates = [member for member in members if member.may_hold_rows]
    if len(candidates) == 1:
        _refuse_column_beside(name, root, candidates[0], "columns" in by_name)
        return _table_in_list(source, candidates[0], root)
    if candidates:
        raise InputError(
            f"{name}: it is one JSON object with several lists, {listed(member.name for member in candidates)}",
            f"{flag('--records KEY')} picks one, and {flag('--input-format json')} reads the object as one row",
        )
    if are_all_lists:
        lengths = ", ".join(f"{member.count:,}" for member in members[:5])
        raise _unclear_table(name, root, f"its lists differ in length: {lengths}")
    if root.item_kinds == {"[", "{"}:
        raise _unclear_table(name, root, "none of them is a list of records")
    return None


def _refuse_column_beside(file_name: str, root: Outline, rows: Outline, has_column_names: bool) -> None:
    """Refuse another list that is as long as the list of rows, since it may well hold their labels."""
    others = (member for member in root.members if member is not rows and member.kind == "[")
    other = next((member for member in others if member.count == rows.count), None)
    if other is None or (has_column_names and other.name in ("columns", "index")):
        return
    cause = f"{quoted(other.name)} is as long as {quoted(rows.name)}, so it may be a column"
    raise _unclear_table(file_name, root, cause)


def _unclear_table(file_name: str, root: Outline, cause: str) -> InputError:
    keys = listed(member.name for member in root.members)
    return InputError(
        f"{file_name}: it is one JSON object with the keys {keys}, and {cause}",
        f"{flag('--records KEY')} or KEY.KEY picks a list, and {flag('--input-format json')} reads it as one row",
    )


def _table_in_list(source: EncodedText, rows: Outline, parent: Outline) -> JsonTable:
    """Return the table in a list of rows, with the names, index or schema that pandas writes beside such a list."""
    name = source.origin.name
    unused = {key: member for key, member in _members_by_name(name, parent).items() if member is not rows}
    parts = [rows]
    read_rows: _RowReader
    if rows.item_kinds == {"["}:
        keys = None
        if "columns" in unused and unused["columns"].kind == "[":
            keys = _read_column_keys(source, unused.pop("columns"))
            index = unused.pop("index", None)
            if index and index.count != rows.count:
                raise InputError(
                    f"{name}: its index has {index.count:,} entries, but {quoted(rows.name)} has {rows.count:,}"
                )
            if index and not index.counts_up:
                parts.append(index)
        read_rows = partial(_read_lists, name, keys)
    else:
        drops_index = False
        if "schema" in unused and unused["schema"].kind == "{":
            schema = _parse_value(source, unused["schema"])
            if "pandas_version" in schema:
                del unused["schema"]
                drops_index = rows.counts_up and schema.get("primaryKey") == ["index"]
        read_rows = partial(_read_objects, drops_index)
    left_out = f", and leaving out {listed(unused)}" if unused else ""
    return JsonTable(source, parts, read_rows, f"the records under {quoted(rows.name)}{left_out}")


def _read_column_keys(source: EncodedText, columns: Outline) -> list[bytes]:
    """Return a distinct JSON key for each name in a list. The levels of a pandas MultiIndex make one name."""
    written = _parse_value(source, columns)
    names, _ = unique_names(
        ["_".join(map(str, name)) if isinstance(name, list) else str(name) for name in written]
    )
    return [json.dumps(name).encode() for name in names]


def _parse_value(source: EncodedText, outline: Outline) -> Any:
    with source.open(outline.offset) as stream:
        written = JsonCursor(stream.read, source.origin.name, _READ_BYTES, None, outline.line).take_value()
    require_decodable(source, written, outline.line)
    return json.loads(written.decode())


def _table_in_objects(source: EncodedText, root: Outline) -> JsonTable:
    """Return the table in an object of objects, as pandas writes with the orients "columns" and "index".

    Only row numbers tell which level of keys holds the rows.
    """
    name = source.origin.name
    if root.has_integer_keys == root.items_have_integer_keys:
        cause = "no row numbers show whether those are its columns or its rows"
        raise _unclear_table(name, root, f"{cause}: pandas' orient='records' leaves no doubt")
    if root.has_integer_keys:
        read_rows = partial(_read_rows_by_key, not root.counts_up)
        return JsonTable(source, [replace(root, members=[])], read_rows, "each key as a row")
    check_width(name, root.count)
    columns = root.members
    if len({column.count for column in columns}) > 1:
        raise _unclear_table(name, root, "as columns, they differ in length")
    keeps_index = not all(column.counts_up for column in columns)
    return JsonTable(source, columns, partial(_read_columns, columns, keeps_index), "each key as a column")


def _write_object(keys: Sequence[bytes], values: Sequence[bytes], index: bytes | None) -> bytes:
    members = chain(zip(keys, values, strict=True), [(_INDEX_KEY, index)] if index else [])
    return b"{%s}" % b",".join(map(b":".join, members))


def _read_objects(drops_index: bool, cursors: Sequence[JsonCursor]) -> Iterator[RawRecord]:
    """Yield the items of a list of objects, if need be without the row number that pandas added to each."""
    (cursor,) = cursors
    for _ in cursor.items():
        line = cursor.line
        written = cursor.take_value()
        index = DEFAULT_INDEX.match(written) if drops_index else None
        if index:
            written = b"{" + written[index.end() :]
        yield line, written


def _read_lists(
    file_name: str, keys: Sequence[bytes] | None, cursors: Sequence[JsonCursor]
) -> Iterator[RawRecord]:
    """Yield a record for each item of a list of lists. A second cursor, if any, is at the list of the rows' index."""
    rows = cursors[0]
    for _ in zip(*(cursor.items() for cursor in cursors), strict=True):
        line = rows.line
        if rows.peek() != "[":
            raise rows.error("the rows before this one are lists, and it is not")
        values = [rows.take_value() for _ in rows.items()]
        check_width(file_name, len(values))
        if not keys:
            keys = [b'"%s"' % positional_name(position).encode() for position in range(len(values))]
        if len(values) != len(keys):
            raise InputError(
                f"{file_name}, line {line}: a row has {counted(len(values), 'value')}, "
                f"but the table has {counted(len(keys), 'column')}"
            )
        index = cursors[1].take_value() if len(cursors) > 1 else None
        yield line, _write_object(keys, values, index)


def _read_top_level_lists(file_name: str, cursors: Sequence[JsonCursor]) -> Iterator[RawRecord]:
    yield from _read_lists(file_name, None, cursors)
    cursors[0].require_end()


def _read_rows_by_key(keeps_index: bool, cursors: Sequence[JsonCursor]) -> Iterator[RawRecord]:
    """Yield the values of an object whose keys are row numbers, if need be with its number added to each."""
    (cursor,) = cursors
    for key in cursor.items():
        line = cursor.line
        written = cursor.take_value()
        if keeps_index:
            members = written[1:-1].rstrip()
            written = b"{%s%s%s:%s}" % (members, b"," if members else b"", _INDEX_KEY, key[1:-1])
        yield line, written


def _read_columns(
    columns: Sequence[Outline], keeps_index: bool, cursors: Sequence[JsonCursor]
) -> Iterator[RawRecord]:
    """Yield records that take one value from each column. A column is a list, or an object keyed by row."""
    keys = [column.key for column in columns]
    for row_keys in zip(*(cursor.items() for cursor in cursors), strict=True):
        if len(set(row_keys)) > 1:
            different = dict.fromkeys(key[1:-1].decode() for key in row_keys)
            raise cursors[0].error(f"the columns differ in the rows that they list: {listed(different)}")
        line = cursors[0].line
        values = [cursor.take_value() for cursor in cursors]
        yield line, _write_object(keys, values, row_keys[0][1:-1] if keeps_index else None)

"""Finds the table inside one JSON object, and gives its rows as records. No value is parsed or respelled here."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NoReturn, TypeAlias

from batchcli.core.budget import Budget
from batchcli.core.column import positional_name, unique_names
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.record import record
from batchcli.formats.input_options import InputOptions
from batchcli.formats.json.array import Value
from batchcli.formats.json.cursor import Cursor
from batchcli.formats.json.outline import DEFAULT_INDEX, Part, outline
from batchcli.formats.reader import DEEPEST_NESTING, check_width
from batchcli.formats.text.encodings import EncodedText
from batchcli.formats.text.validation import require_decodable
from batchcli.formats.typed.schema_metadata import UNNAMED_INDEX
from batchcli.runtime.storage import files
from batchcli.runtime.storage.origin import Origin
from batchcli.runtime.storage.scratch import spilling

# It gets a cursor at each of the table's parts.
Rows: TypeAlias = Callable[[Sequence[Cursor]], Iterator[Value]]
_INDEX_KEY = json.dumps(UNNAMED_INDEX).encode()
_LEAST_READ = 512


@record
class Table:
    source: EncodedText
    parts: Sequence[Part]
    rows: Rows
    reading: str  # for the note

    def values(self, block_size: int, budget: Budget | None) -> Iterator[Value]:
        name, size = self.source.origin.name, max(block_size // len(self.parts), _LEAST_READ)
        with self.source.open(self.parts[0].offset) as stream:
            reads = [stream.read, *(_reading_from(it.offset, self.source) for it in self.parts[1:])]
            yield from self.rows(
                [
                    Cursor(read, name, size, budget, it.line)
                    for read, it in zip(reads, self.parts, strict=True)
                ]
            )


def _reading_from(offset: int, source: EncodedText) -> Callable[[int], bytes]:
    """It keeps no file open, since there may be one for each column."""

    def read(size: int) -> bytes:
        nonlocal offset
        data = source.head(size, offset)
        offset += len(data)
        return data

    return read


def find_table(
    source: EncodedText, options: InputOptions, spare_path: str | None, context: Context
) -> Table | None:
    """None where the text is records as it stands. It is copied to `spare_path` if it must be read in many places."""
    name, wanted = source.origin.name, options.records
    with source.open() as stream:
        cursor = Cursor(stream.read, name, 1 << 16, context.budget)
        if cursor.peek() == "[" and wanted is None:
            start = Part(b"", cursor.offset, cursor.line, "[")
            is_rows = cursor.take("[") and cursor.peek() == "["
            return (
                Table(source, [start], partial(_top_lists, name), "each list as a row") if is_rows else None
            )
        if wanted is None and (options.input_format or cursor.peek() != "{"):
            return None
        whole = outline(cursor, (wanted or "").split(".")[:DEEPEST_NESTING]) if cursor.peek() == "{" else None
        if whole is None or cursor.peek():
            if wanted is None:
                return None
            raise OptionError(f"{flag('--records')} is for one JSON object, and {name} is not one")
    table = _detected(source, whole) if wanted is None else _under(source, *_named(name, whole, wanted))
    if table and table.parts[1:] and spare_path:
        with source.open() as stream, spilling(spare_path):
            files.write_private(spare_path, iter(lambda: stream.read(1 << 20), b""))
        copy = Origin(source.origin.path, spare_path, files.size_of(spare_path) or 0)
        return replace(table, source=replace(source, origin=copy, is_converted=True))
    return table


def _named(name: str, whole: Part, wanted: str) -> tuple[Part, Part]:
    """By its key, or by keys with dots between them. Also the object that holds it."""
    found = _by_name(name, whole)
    first, _, rest = wanted.partition(".")
    if wanted not in found and rest and first in found and found[first].kind == "{":
        return _named(name, found[first], rest)
    if wanted not in found or found[wanted].kind != "[":
        problem = (
            "is not a list" if wanted in found else f"is not among its keys ({listed(found, 10) or 'none'})"
        )
        raise OptionError(f"{flag('--records')}: in {name}, {quoted(wanted)} {problem}")
    return found[wanted], whole


def _detected(source: EncodedText, whole: Part) -> Table | None:
    name, parts = source.origin.name, whole.inner
    if whole.item_kinds == {"{"}:
        return _keyed(source, whole)
    check_width(name, whole.count)
    lists, by_name = [it for it in parts if it.holds_rows], _by_name(name, whole)
    if (
        {"columns", "data"} <= by_name.keys() <= {"columns", "index", "data"}
        and by_name["data"].item_kinds <= {"["}
        and whole.item_kinds == {"["}
    ):
        return _under(source, by_name["data"], whole)
    are_equal = whole.item_kinds == {"["} and len({it.count for it in parts}) == 1
    if are_equal and not all("{" in it.item_kinds for it in parts):
        return Table(source, parts, partial(_columns, parts, False), "each list as a column")
    if len(lists) == 1:
        # One as long as the rows may well be their labels.
        beside = [it for it in parts if it is not lists[0] and it.kind == "[" and it.count == lists[0].count]
        if beside and not (beside[0].name in ("columns", "index") and "columns" in by_name):
            _refuse(
                name,
                whole,
                f"{quoted(beside[0].name)} is as long as {quoted(lists[0].name)}, so it may be a column",
            )
        return _under(source, lists[0], whole)
    if lists[1:]:
        raise InputError(
            f"{name}: it is one JSON object with several lists, {listed(it.name for it in lists)}",
            f"{flag('--records KEY')} picks one, and {flag('--input-format json')} reads the object as one row",
        )
    if whole.item_kinds == {"["}:
        _refuse(name, whole, f"its lists differ in length: {', '.join(f'{it.count:,}' for it in parts[:5])}")
    if lists or whole.item_kinds == {"[", "{"}:
        _refuse(name, whole, "none of them is a list of records")
    return None


def _refuse(name: str, whole: Part, cause: str) -> NoReturn:
    raise InputError(
        f"{name}: it is one JSON object with the keys {listed(it.name for it in whole.inner)}, and {cause}",
        f"{flag('--records KEY')} or KEY.KEY picks a list, and {flag('--input-format json')} reads it as one row",
    )


def _by_name(name: str, whole: Part) -> dict[str, Part]:
    found: dict[str, Part] = {}
    for part in whole.inner:
        if found.setdefault(part.name, part) is not part:
            raise InputError(
                f"{name}, line {part.line}: the key {quoted(part.name)} appears twice in one object"
            )
    return found


def _under(source: EncodedText, part: Part, whole: Part) -> Table:
    """The list of rows, with the names and the index that pandas writes beside it."""
    name = source.origin.name
    beside = {key: it for key, it in _by_name(name, whole).items() if it is not part}
    parts, rows = [part], partial(_objects, False)
    if part.item_kinds == {"["}:
        keys = None
        if "columns" in beside and beside["columns"].kind == "[":
            # The levels of a MultiIndex make one name.
            written = (
                "_".join(map(str, it)) if isinstance(it, list) else str(it)
                for it in _parsed(source, beside.pop("columns"))
            )
            keys = [json.dumps(it).encode() for it in unique_names(list(written))[0]]
            if (index := beside.pop("index", None)) and index.count != part.count:
                raise InputError(
                    f"{name}: its index has {index.count:,} entries, but {quoted(part.name)} has {part.count:,}"
                )
            parts += [index] if index and not index.counts_up else []
        rows = partial(_lists, name, keys)
    elif (
        "schema" in beside
        and beside["schema"].kind == "{"
        and "pandas_version" in (schema := _parsed(source, beside["schema"]))
    ):
        del beside["schema"]
        rows = partial(_objects, part.counts_up and schema.get("primaryKey") == ["index"])
    others = f", and leaving out {listed(beside)}" if beside else ""
    return Table(source, parts, rows, f"the records under {quoted(part.name)}{others}")


def _parsed(source: EncodedText, part: Part) -> Any:
    with source.open(part.offset) as stream:
        value = Cursor(stream.read, source.origin.name, 1 << 16, None, part.line).value()
    require_decodable(source, value, part.line)
    return json.loads(value.decode())


def _keyed(source: EncodedText, whole: Part) -> Table:
    """pandas' `columns` and `index`. Only row numbers tell which level of keys is which."""
    name = source.origin.name
    if whole.is_numbered == whole.has_numbered_items:
        _refuse(
            name,
            whole,
            "no row numbers show whether those are its columns or its rows: pandas' orient='records' leaves no doubt",
        )
    if whole.is_numbered:
        return Table(
            source,
            [replace(whole, inner=[])],
            partial(_rows_by_key, not whole.counts_up),
            "each key as a row",
        )
    check_width(name, whole.count)
    has_index = not all(it.counts_up for it in whole.inner)
    if len({it.count for it in whole.inner}) > 1:
        _refuse(name, whole, "as columns, they differ in length")
    return Table(source, whole.inner, partial(_columns, whole.inner, has_index), "each key as a column")


def _record(keys: Sequence[bytes], values: Sequence[bytes], index: bytes | None = None) -> bytes:
    pairs = chain(zip(keys, values, strict=True), [(_INDEX_KEY, index)] if index else [])
    return b"{%s}" % b",".join(map(b":".join, pairs))


def _objects(drops_index: bool, cursors: Sequence[Cursor]) -> Iterator[Value]:
    (cursor,) = cursors
    for _ in cursor.items():
        line, value = cursor.line, cursor.value()
        found = DEFAULT_INDEX.match(value) if drops_index else None
        yield line, b"{" + value[found.end() :] if found else value


def _lists(name: str, keys: Sequence[bytes] | None, cursors: Sequence[Cursor]) -> Iterator[Value]:
    rows, *others = cursors
    for _ in zip(*(it.items() for it in cursors), strict=True):
        line = rows.line
        if rows.peek() != "[":
            raise rows.error("the rows before this one are lists, and it is not")
        values = [rows.value() for _ in rows.items()]
        check_width(name, len(values))
        keys = keys or [b'"%s"' % positional_name(at).encode() for at in range(len(values))]
        if len(values) != len(keys):
            found, wanted = counted(len(values), "value"), counted(len(keys), "column")
            raise InputError(f"{name}, line {line}: a row has {found}, but the table has {wanted}")
        yield line, _record(keys, values, others[0].value() if others else None)


def _top_lists(name: str, cursors: Sequence[Cursor]) -> Iterator[Value]:
    yield from _lists(name, None, cursors)
    if cursors[0].peek():
        raise cursors[0].error("not valid JSON: more follows the array")


def _rows_by_key(has_index: bool, cursors: Sequence[Cursor]) -> Iterator[Value]:
    (cursor,) = cursors
    for key in cursor.items():
        line, value = cursor.line, cursor.value()
        inside = value[1:-1].rstrip()
        yield (
            line,
            b"{%s%s%s:%s}" % (inside, b"," * bool(inside), _INDEX_KEY, key[1:-1]) if has_index else value,
        )


def _columns(parts: Sequence[Part], has_index: bool, cursors: Sequence[Cursor]) -> Iterator[Value]:
    keys = [it.key for it in parts]
    for row_keys in zip(*(it.items() for it in cursors), strict=True):
        if len(set(row_keys)) > 1:
            found = dict.fromkeys(it[1:-1].decode() for it in row_keys)
            raise cursors[0].error(f"the columns differ in the rows that they list: {listed(found)}")
        yield (
            cursors[0].line,
            _record(keys, [it.value() for it in cursors], row_keys[0][1:-1] if has_index else None),
        )

"""Tells the text formats apart, by a file's first bytes and its name. Binary formats have their `magic` for that."""

import re

from batchcli.formats import DEFAULT_FORMAT, FORMATS, Format
from batchcli.formats.input_options import InputOptions

_JSON = FORMATS["json"]
_JSON_LINES = FORMATS["jsonl"]
# An array of objects, an empty array, or an object whose first key is on a line of its own.
_DOCUMENT_START = rb'\s*(?:\[\s*[{\]]|\{[ \t]*[\r\n]\s*")'
_OBJECT_START = rb'\s*\{\s*(?:"(?:[^"\\]|\\.)*"\s*:|\}\s*[\r\n])'
_LIST_ON_EACH_LINE = rb'\s*\[\s*[-0-9"][^\r\n]*,[^\r\n]*\]\s*\['
# A JSON string. The group matches only if the line ends before the string does.
_STRING = rb'"(?:[^"\\]|\\.)*+(?:"|(\\?)$)'


def choose_text_format(
    head: bytes, is_whole: bool, named: Format | None, suffix: str, options: InputOptions
) -> tuple[Format, bool]:
    """Return the format of a text that starts with `head`, and whether that is a guess which deserves a note.

    `named` is the format that --input-format or the file's suffix names.
    """
    format = named
    if not options.input_format:
        if options.records is not None and named in (None, _JSON_LINES):
            return _JSON, False
        format = _recognize_json(head, named, has_json_suffix=suffix in (".json", ".geojson")) or named
    if format:
        return format if format.is_text or format.is_folder else DEFAULT_FORMAT, False
    from batchcli.formats.lines.signs import recognize_lines

    guess = recognize_lines(head, is_whole, suffix, options)
    return (FORMATS[guess], True) if guess else (DEFAULT_FORMAT, False)


def _recognize_json(head: bytes, named: Format | None, has_json_suffix: bool) -> Format | None:
    """Return JSON or JSON Lines if the text is clearly one of them, even where its name says otherwise."""
    if re.match(_DOCUMENT_START, head) and not (named and named.delimiter):
        return _JSON
    if re.match(_OBJECT_START, head) and named is not _JSON_LINES:
        is_one_line = b"\n" not in (head.strip() if has_json_suffix else head)
        if is_one_line or (named is None and _object_spans_lines(head)):
            return _JSON
        return _JSON_LINES if named is None or head.splitlines()[0].endswith(b"}") else None
    if named is None and re.match(_LIST_ON_EACH_LINE, head):
        # Lists are not records, and JSON Lines will say so. As CSV, they would be cut at their commas.
        return _JSON_LINES
    starts_with_list_of_lists = named is None and re.match(rb"\s*\[\s*\[", head)
    return _JSON if has_json_suffix or starts_with_list_of_lists else None


def _object_spans_lines(head: bytes) -> bool:
    """Whether the first line leaves an object open for the next. A bad line of JSON Lines has a whole one after it."""
    first, _, rest = head.strip().partition(b"\n")
    first = first.strip()
    second = rest.partition(b"\n")[0].strip()
    # Each string is removed, except that one which is left open leaves its quote.
    syntax = re.sub(_STRING, lambda string: b"" if string[1] is None else b'"', first)
    if syntax.count(b"{") <= syntax.count(b"}") or not second or b'"' in syntax:
        return False
    is_in_list = syntax.count(b"[") > syntax.count(b"]") and first.endswith((b"[", b"},", b"],"))
    return is_in_list or not second.startswith(b"{")

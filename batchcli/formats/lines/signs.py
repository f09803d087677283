"""Tells the formats of this package from delimited text, by a file's first lines."""

import re

from batchcli.formats.delimited.detect import best_reading
from batchcli.formats.input_options import InputOptions

_NUMBER = r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|(?i:inf|nan))"
LIBSVM_LABELS, LIBSVM_PAIR = f"{_NUMBER}(?:,{_NUMBER})*", f"[0-9]+:{_NUMBER}"

_SAMPLE_LINES = 200
_LONGEST_HEADER_WORDS = 3
# In prose, a comma or a semicolon has a space after it, unless it is within a number.
_SEPARATES = r'\t|[,;|](?![\s"”’]|[0-9]{3}\b|$)|[,;]"\w'
_WORDS = r"[^\W\d_][,.;:!?]? +\W?[^\W\d_]|[。，、！？]"


def format_of(head: bytes, is_whole: bool, suffix: str, options: InputOptions) -> str | None:
    """An option that describes a table says that it is one."""
    if options.delimiter or options.names or options.quoting or options.header is not None:
        return None
    lines = head.decode(errors="replace").split("\n")[options.skip_rows or 0 :]
    lines = lines if is_whole else lines[:-1] or [it.rpartition(" ")[0] for it in lines]
    lines = [it for it in map(str.strip, lines) if it and not it.startswith(options.comment or "\n")]
    if re.match(r"(?i)@relation\s", next((it for it in lines if it[0] != "%"), "")):
        return "arff"
    if not (lines := lines[:_SAMPLE_LINES]):
        return None
    if re.match(r"__label__[^\s,]+ ", lines[0]) and _most([it.startswith("__label__") for it in lines]):
        return "fasttext"
    if _is_libsvm([it.partition("#")[0] for it in lines if it[0] != "#"]):
        return "libsvm"
    return "lines" if suffix == ".txt" and _is_prose(lines, head, is_whole, options) else None


def _most(signs: list[bool]) -> bool:
    return 2 * sum(signs) > len(signs)


def _is_libsvm(lines: list[str]) -> bool:
    """`1 12:30` may be an id and a time, unless some row shows that it is not."""
    start = rf"{LIBSVM_LABELS}(?:\s+qid:\d+)?(?:\s+{LIBSVM_PAIR}){{0,20}}(?:\s+{LIBSVM_PAIR}.*|\s*)"
    rows = [it for it in lines if re.fullmatch(start, it)]
    has_pairs = [":" in it for it in rows]
    are_times = all(re.fullmatch(r"\S+(?:\s+[012]?\d:[0-5]\d)*\s*", it) for it in rows)
    return bool(rows) and rows[0] == lines[0] and 2 * sum(has_pairs) >= len(lines) and not are_times


def _is_prose(lines: list[str], head: bytes, is_whole: bool, options: InputOptions) -> bool:
    if 3 * sum(bool(re.search(_SEPARATES, it)) for it in lines) > len(lines):
        return False
    if not _most([bool(re.search(_WORDS, it)) for it in lines]):
        return False
    table = best_reading(head, is_whole, ",", options)
    if table is None or table.agreement <= 0.9 or (table.width == 1 and table.agreement < 1):
        return True
    if table.width > 1:
        # One comma in each of a few sentences proves nothing, but a header does.
        return (
            table.dialect.delimiter == ","
            and _is_sentence(table.rows[0].text)
            and not table.numbers
            and _ends(lines)
        )
    is_quoted = _most([it[0] == it[-1] == '"' for it in lines])
    return not is_quoted and _is_sentence(lines[0])


def _ends(lines: list[str]) -> bool:
    return all(it[-1] in ".!?" for it in lines)


def _is_sentence(line: str) -> bool:
    return len(line.split()) > _LONGEST_HEADER_WORDS or bool(re.search(r"\w ?[.!]$|[。，！？]", line))

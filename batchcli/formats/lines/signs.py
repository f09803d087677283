"""Tells the formats of this package from delimited text, by a file's first lines."""

import re

from batchcli.formats.delimited.detect import best_reading
from batchcli.formats.delimited.header import UNSPACED, Header, is_sentence
from batchcli.formats.input_options import InputOptions

_NUMBER = r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|(?i:inf|nan))"
LIBSVM_LABELS, LIBSVM_PAIR = f"{_NUMBER}(?:,{_NUMBER})*", f"[0-9]+:{_NUMBER}"

_SAMPLE_LINES = 200
# In prose, a comma or a semicolon has a space after it, unless it is within a number.
_SEPARATES = r'\t|[,;|](?![\s"”’]|$)(?!(?<=[0-9],)[0-9]{3}\b)|[,;]"\w'
_WORDS = rf"[^\W\d_][,.;:!?]? +\W?[^\W\d_]|{UNSPACED}{{4}}"


def format_of(head: bytes, is_whole: bool, suffix: str, options: InputOptions) -> str | None:
    """An option that describes a table says that it is one."""
    if any(
        map(options.is_given, ("delimiter", "names", "quoting", "header", "trim", "decimal", "na_values"))
    ):
        return None
    lines = head.decode(errors="replace").split("\n")[options.skip_rows or 0 :]
    lines = lines if is_whole else lines[:-1] or [it.rpartition(" ")[0] for it in lines]
    lines = [it for it in map(str.strip, lines) if it and not it.startswith(options.comment or "\n")]
    if re.match(r"(?i)@relation\s", next((it for it in lines if it[0] != "%"), "")):
        return "arff"
    if not (lines := lines[:_SAMPLE_LINES]) or "\r" in lines[0]:
        return None
    if re.match(r"__label__[^\s,]+ ", lines[0]) and _most([it.startswith("__label__") for it in lines]):
        return "fasttext"
    if _is_libsvm([it.partition("#")[0] for it in lines if it[0] != "#"]):
        return "libsvm"
    return "lines" if suffix == ".txt" and _is_prose(lines, head, is_whole, options) else None


def _most(signs: list[bool]) -> bool:
    return 2 * sum(signs) > len(signs)


def _is_libsvm(lines: list[str]) -> bool:
    """`1 3:1` may be an id and a score, and `1 9:30 12:45` two times of day."""
    start = rf"{LIBSVM_LABELS}(?:\s+qid:\d+)?(?:\s+{LIBSVM_PAIR}){{0,20}}(?:\s+{LIBSVM_PAIR}.*|\s*)"
    rows = [it for it in lines if re.fullmatch(start, it)]
    is_clear = any(re.search(r":\S*\s+\d+:|:\S*[-.]", it) for it in rows)
    are_times = all(re.fullmatch(r"\S+(?:\s+\d+:[0-5]\d(?:\.\d+)?)*\s*", it) for it in rows)
    return (
        is_clear and not are_times and rows[0] == lines[0] and 2 * sum(":" in it for it in rows) >= len(lines)
    )


def _is_prose(lines: list[str], head: bytes, is_whole: bool, options: InputOptions) -> bool:
    if 3 * sum(bool(re.search(_SEPARATES, it)) for it in lines) > len(lines):
        return False
    if not _most([bool(re.search(_WORDS, it)) for it in lines]):
        return False
    table = best_reading(head, is_whole, ",", options)
    if table is None or table.numbers > 0.2:
        return False
    if table.width > 1 and table.agreement > 0.5:
        # A comma in each of a few sentences makes no table, but a first row of names does.
        is_ragged = table.agreement <= 0.9 or all(it[-1] in ".!?" for it in lines)
        has_names = not any(map(is_sentence, table.rows[0].cells)) and table.rows[0].text[-1] not in ".!?"
        return is_ragged and not has_names
    if _most([it[0] == it[-1] == '"' for it in lines]) and table.agreement == 1:
        return False
    if table.width > 1 or is_sentence(lines[0]):
        return True
    header = Header.of(table.rows)
    return not (header.is_word_above_sentences or options.names_any_of(header.names))

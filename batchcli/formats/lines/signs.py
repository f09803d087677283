"""Tells the formats of this package from delimited text, by a file's first lines."""

import re

from batchcli.formats.delimited.detect import find_best_reading
from batchcli.formats.delimited.header import UNSPACED, Header, is_sentence
from batchcli.formats.input_options import InputOptions

_NUMBER = r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|(?i:inf|nan))"
LIBSVM_LABELS = f"{_NUMBER}(?:,{_NUMBER})*"
LIBSVM_PAIR = f"[0-9]+:{_NUMBER}"
_LIBSVM_ROW = rf"{LIBSVM_LABELS}(?:\s+qid:\d+)?(?:\s+{LIBSVM_PAIR}){{0,20}}(?:\s+{LIBSVM_PAIR}.*|\s*)"

_SAMPLE_LINES = 200
# An option that describes a table says that the file is one.
_TABLE_OPTIONS = ("delimiter", "names", "quoting", "header", "trim", "decimal", "na_values")
# A delimiter between cells. In prose, a comma or a semicolon has a space after it, unless it is within a number.
_DELIMITER = r'\t|[,;|](?![\s"”’]|$)(?!(?<=[0-9],)[0-9]{3}\b)|[,;]"\w'
_SEVERAL_WORDS = rf"[^\W\d_][,.;:!?]? +\W?[^\W\d_]|{UNSPACED}{{4}}"


def recognize_lines(head: bytes, is_whole: bool, suffix: str, options: InputOptions) -> str | None:
    """Return the name of the format that a file's first bytes show, or None if it may be delimited text."""
    if any(map(options.is_given, _TABLE_OPTIONS)):
        return None
    if options.joins_tokens and suffix == ".md":
        return "passages"
    lines = _sample_lines(head, is_whole, options)
    first_arff_line = next((line for line in lines if not line.startswith("%")), "")
    if re.match(r"(?i)@relation\s", first_arff_line):
        return "arff"
    lines = lines[:_SAMPLE_LINES]
    if not lines or "\r" in lines[0]:
        return None
    if re.match(r"__label__[^\s,]+ ", lines[0]) and _are_most(
        [line.startswith("__label__") for line in lines]
    ):
        return "fasttext"
    if _is_libsvm([line.partition("#")[0] for line in lines if not line.startswith("#")]):
        return "libsvm"
    if suffix != ".txt" or not _is_prose(lines, head, is_whole, options):
        return None
    return "passages" if options.joins_tokens else "lines"


def _sample_lines(head: bytes, is_whole: bool, options: InputOptions) -> list[str]:
    """Return the stripped lines of the head that are not blank, comments, skipped, or cut short."""
    lines = head.decode(errors="replace").split("\n")[options.skip_rows or 0 :]
    if not is_whole:
        # If the only line is cut short, just its last word goes.
        lines = lines[:-1] or [line.rpartition(" ")[0] for line in lines]
    comment = options.comment
    return [line for line in map(str.strip, lines) if line and not (comment and line.startswith(comment))]


def _are_most(flags: list[bool]) -> bool:
    return 2 * sum(flags) > len(flags)


def _is_libsvm(lines: list[str]) -> bool:
    """Whether the lines are clearly LIBSVM. `1 3:1` may be an id and a score, and `1 9:30 12:45` two times of day."""
    rows = [line for line in lines if re.fullmatch(_LIBSVM_ROW, line)]
    has_two_pairs_or_a_float = any(re.search(r":\S*\s+\d+:|:\S*[-.]", row) for row in rows)
    are_times = all(re.fullmatch(r"\S+(?:\s+\d+:[0-5]\d(?:\.\d+)?)*\s*", row) for row in rows)
    if not has_two_pairs_or_a_float or are_times:
        return False
    return rows[0] == lines[0] and 2 * sum(":" in row for row in rows) >= len(lines)


def _is_prose(lines: list[str], head: bytes, is_whole: bool, options: InputOptions) -> bool:
    """Whether the lines are sentences, and make no good table with any delimiter."""
    delimited_line_count = sum(bool(re.search(_DELIMITER, line)) for line in lines)
    if 3 * delimited_line_count > len(lines):
        return False
    if options.reads_documents and is_sentence(lines[0]):
        # A tokeniser wants text, so commas that happen to line up make no table.
        return True
    if not _are_most([bool(re.search(_SEVERAL_WORDS, line)) for line in lines]):
        return False
    table = find_best_reading(head, is_whole, ",", options)
    if table is None or table.numeric_share > 0.2:
        return False
    if table.width > 1 and table.agreement > 0.5:
        # A comma in each of a few sentences makes no table, but a first row of names does.
        first = table.rows[0]
        has_names = not any(map(is_sentence, first.cells)) and first.text[-1] not in ".!?"
        return not has_names and (table.agreement <= 0.9 or all(line[-1] in ".!?" for line in lines))
    is_one_quoted_column = _are_most([line[0] == line[-1] == '"' for line in lines]) and table.agreement == 1
    if is_one_quoted_column:
        return False
    if table.width > 1 or is_sentence(lines[0]):
        return True
    header = Header.of(table.rows)
    return not (header.is_word_above_sentences or options.names_any_of(header.names))

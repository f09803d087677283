"""--overlap: finds the texts that share a run of words with any text of a smaller table, in one pass over them.

A word is a run of letters, digits and combining marks, in lower case. In a script that has no spaces, each character
is a word. A *passage* of the smaller table is any run of N words, or a whole text that is shorter than that. Passages
are compared by two independent hashes of 64 bits.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from batchcli.core import prices
from batchcli.core.arrays import Ints, positions_within
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.messages import counted, flag
from batchcli.core.passes import RowSource
from batchcli.similarity.texts import STEP, Hashes, check_holds_text, code_points, fold, map_texts, scramble

# A text with fewer words is too common a phrase to count as found inside another.
LEAST_WORDS_INSIDE = 6

_SEPARATOR, _LETTER, _WORD_ALONE = range(3)
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_WITHOUT_SPACES = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_APOSTROPHES = re.compile("['\u2019]")
_MULTIPLIERS = (STEP, np.uint64(0xD1342543DE82EF95))


@cache
def _classify(code_point: int) -> int:
    character = chr(code_point)
    if unicodedata.category(character)[0] not in "LNM":
        return _SEPARATOR
    return _WORD_ALONE if _WITHOUT_SPACES.match(character) else _LETTER


class _Words(NamedTuple):
    """The words of some texts, end to end."""

    hashes: Hashes
    bounds: Ints  # of each text

    @classmethod
    def of(cls, texts: Sequence[str]) -> "_Words":
        """Split the texts into words, without regard to case or apostrophes, and hash each word."""
        characters, text_bounds = code_points(
            [_APOSTROPHES.sub("", fold(raw_text)) + " " for raw_text in texts]
        )
        distinct_characters = np.flatnonzero(np.bincount(characters))
        class_of = np.zeros(distinct_characters[-1] + 1, np.uint8)
        class_of[distinct_characters] = list(map(_classify, distinct_characters.tolist()))
        classes = class_of[characters]
        # A run of letters is one word. Any other character that is no separator is a word by itself.
        follows_letter = np.append(False, classes[:-1] == _LETTER)
        is_in_word = classes != _SEPARATOR
        is_start = is_in_word & ~((classes == _LETTER) & follows_letter)
        starts = np.flatnonzero(is_start[is_in_word])
        letters = characters[is_in_word].astype(np.uint64)
        places_in_word = positions_within(np.diff(starts, append=len(letters))).astype(np.uint64)
        hashes = (
            np.add.reduceat(scramble(letters + places_in_word * STEP), starts) if len(starts) else letters
        )
        return cls(scramble(hashes), np.flatnonzero(is_start).searchsorted(text_bounds))

    @property
    def counts(self) -> Ints:
        return np.diff(self.bounds)

    def list_starts(self, length: int) -> Ints:
        """Return every place at which `length` words of one text start."""
        run_counts = np.maximum(self.counts - length + 1, 0)
        return np.repeat(self.bounds[:-1], run_counts) + positions_within(run_counts)

    def text_of(self, places: Ints) -> Ints:
        return self.bounds.searchsorted(places, "right") - 1

    def hash_runs(self, starts: Ints, length: int, which: int = 0) -> Hashes:
        """Return the first or the second hash of the runs of `length` words at these places."""
        hashes = np.zeros(len(starts), np.uint64)
        for offset in range(length):
            hashes *= _MULTIPLIERS[which]
            hashes += self.hashes[starts + offset]
        return hashes


class _Passages(NamedTuple):
    """The passages that have one number of words, sorted by their first hash and then by their text's row."""

    first_hashes: Hashes
    second_hashes: Hashes
    rows: Ints

    @classmethod
    def join(cls, parts: Sequence["_Passages"]) -> "_Passages":
        first_hashes, second_hashes, rows = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(first_hashes, kind="stable")
        return cls(first_hashes[order], second_hashes[order], rows[order])

    def find(self, words: _Words, starts: Ints, length: int) -> tuple[Ints, Ints]:
        """Return those of `starts` at which a passage stands, and the place here of that passage's first entry."""
        hashes = words.hash_runs(starts, length)
        places = np.minimum(self.first_hashes.searchsorted(hashes), len(self.rows) - 1)
        is_found = self.first_hashes[places] == hashes
        starts = starts[is_found]
        places = places[is_found]
        is_confirmed = self.second_hashes[places] == words.hash_runs(starts, length, which=1)
        return starts[is_confirmed], places[is_confirmed]


class Overlaps(NamedTuple):
    """For each row of either table, the first row of the other that it shares a passage with, or -1."""

    of_scanned: Ints
    of_indexed: Ints


class PassageIndex:
    """The passages of a table's texts."""

    def __init__(self, source: RowSource, column: Column, length: int, name: str, context: Context) -> None:
        """`length` is the number of words in a passage, and `name` is the table's, for messages."""
        check_holds_text(column, flag("--overlap"))
        self._rows = source.rows
        self._shortest = min(length, LEAST_WORDS_INSIDE)
        passages_by_length: dict[int, list[_Passages]] = {}
        openings = [np.empty(0, np.uint64)]
        first_row = 0
        passage_count = 0
        for words in map_texts(source, column, _Words.of, "indexing passages", context):
            # A text gives a passage at each word that has `length` words from there on. A shorter text is one
            # passage.
            lengths = np.minimum(words.counts, length)
            for passage_length in np.unique(lengths[lengths > 0]).tolist():
                starts = (
                    words.list_starts(length)
                    if passage_length == length
                    else words.bounds[:-1][lengths == passage_length]
                )
                hashes = (
                    words.hash_runs(starts, passage_length),
                    words.hash_runs(starts, passage_length, which=1),
                )
                passages_by_length.setdefault(passage_length, []).append(
                    _Passages(*hashes, first_row + words.text_of(starts))
                )
                if passage_length >= self._shortest:
                    openings.append(words.hash_runs(starts, self._shortest))
                passage_count += len(starts)
            context.budget.reserve(prices.passages(name, passage_count))
            first_row += len(lengths)
        self._passages = {
            passage_length: _Passages.join(passages_by_length[passage_length])
            for passage_length in sorted(passages_by_length)
        }
        # Most places in a text start no passage, and this table of the passages' openings shows that in one look.
        self._shift = np.uint64(64 - min(max(16 * passage_count, 2).bit_length(), 30))
        self._may_open = np.zeros(1 << (64 - int(self._shift)), np.bool_)
        self._may_open[np.concatenate(openings) >> self._shift] = True
        self._note_short_texts(name, context)

    def _note_short_texts(self, name: str, context: Context) -> None:
        short = sum(
            len(passages.rows) for length, passages in self._passages.items() if length < self._shortest
        )
        if short:
            context.note(
                f"{name} has {counted(short, 'text')} of fewer than {self._shortest} words, "
                f"which {flag('--overlap')} matches only with an equal text"
            )

    def scan(self, source: RowSource, column: Column, context: Context) -> Overlaps:
        """Return, for each row of another table and of the indexed one, the first row opposite that shares a
        passage.
        """
        check_holds_text(column, flag("--overlap"))
        context.budget.reserve(prices.row_matches(source.rows + self._rows))
        # Until the end, one past the last row stands for no match, so that any real match is lower.
        match_of_scanned = np.full(source.rows, self._rows)
        # For each passage, at the place of its first entry, the first scanned row that has it.
        first_seen = {
            length: np.full(len(passages.rows), source.rows) for length, passages in self._passages.items()
        }
        first_row = 0
        for count, hits in map_texts(source, column, self._search, "looking for passages", context):
            for length, (rows, places) in hits.items():
                np.minimum.at(match_of_scanned, first_row + rows, self._passages[length].rows[places])
                np.minimum.at(first_seen[length], places, first_row + rows)
            first_row += count
        match_of_indexed = np.full(self._rows, source.rows)
        for length, passages in self._passages.items():
            first_entries = passages.first_hashes.searchsorted(passages.first_hashes)
            np.minimum.at(match_of_indexed, passages.rows, first_seen[length][first_entries])
        match_of_scanned[match_of_scanned == self._rows] = -1
        match_of_indexed[match_of_indexed == source.rows] = -1
        return Overlaps(match_of_scanned, match_of_indexed)

    def _search(self, texts: list[str]) -> tuple[int, dict[int, tuple[Ints, Ints]]]:
        """Return the number of texts and, by the passages' length, each text that has one and that passage's place."""
        words = _Words.of(texts)
        candidates = words.list_starts(self._shortest)
        candidates = candidates[self._may_open[words.hash_runs(candidates, self._shortest) >> self._shift]]
        words_left = words.bounds[words.text_of(candidates) + 1] - candidates
        hits = {}
        for length, passages in self._passages.items():
            if length < self._shortest:
                starts = words.bounds[:-1][words.counts == length]
            else:
                starts = candidates[words_left >= length]
            found, places = passages.find(words, starts, length)
            hits[length] = words.text_of(found), places
        return len(texts), hits

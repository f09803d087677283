"""Turns texts into token ids with the `tokenizers` library, whose versions 0 and 1 have different interfaces."""

import json
import re
import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tokenizers
from numpy.typing import NDArray

from batchcli.core.arrays import Ints, bounds_of, cut_by_size
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, reason
from batchcli.core.record import record
from batchcli.tokens.loading import TokenizerFiles, make_added_token

Ids: TypeAlias = NDArray[np.int32]

# Version 1 compiles a tokeniser before use. It is many times faster, but transformers may require version 0.
IS_COMPILED = hasattr(tokenizers.Tokenizer, "compile")
# The library's result for a call is far larger than the texts, so each call gets only this many characters.
_CHARACTERS_AT_ONCE = 1 << 18
# Unicode keeps this character for a program's own use. Around a special token, it makes that token's alias.
_ALIAS_MARK = "\ufdd0"


class TokenLists(NamedTuple):
    """The ids of several texts end to end, and the number of ids that each text has."""

    ids: Ids
    lengths: Ints


@record
class Frame:
    """The special tokens that a tokeniser puts around one text, or around a pair, as in [CLS] A [SEP] B [SEP]."""

    # The ids before the first text, between the texts if there are two, and after the last text.
    pieces: Sequence[Sequence[int]]
    piece_types: Sequence[Sequence[int]]  # the token type of each of those ids
    text_types: Sequence[int]  # the token type of each text


class Tokenizer:
    """A loaded tokeniser. Any thread may call it."""

    def __init__(self, files: TokenizerFiles, spells_out: bool) -> None:
        """With `spells_out`, a special token in a text is ordinary text, and only its `alias` gives its id."""
        self.files = files
        self._spells_out = spells_out
        try:
            self._library = _load(_add_aliases(files) if spells_out else files.definition, spells_out)
        except Exception as error:
            # The library raises a bare Exception.
            raise InputError(
                f"{flag('--tokenizer')}: tokenizers {tokenizers.__version__} can't load {files.name}: {reason(error)}"
            ) from error

    def encode(self, texts: Sequence[str]) -> TokenLists:
        """Return the ids of each text, without the special tokens of its `frame`."""
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        pieces = [np.empty(0, np.int32)]
        lengths = np.empty(len(texts), np.int64)
        for start, stop in pairwise(cut_by_size(bounds_of(sizes), _CHARACTERS_AT_ONCE)):
            encodings = self._call_library(texts[start:stop])
            lengths[start:stop] = list(map(len, encodings))
            pieces.append(_join_ids(encodings, int(lengths[start:stop].sum())))
        ids = np.concatenate(pieces)
        return TokenLists(self._id_without_alias[ids] if self._spells_out else ids, lengths)

    def _call_library(self, texts: Sequence[str]) -> list[Any]:
        try:
            if IS_COMPILED:
                options = {"add_special_tokens": False, "encode_special_tokens": self._spells_out}
                return list(self._library.encode_batch(texts, **options))
            return list(self._library.encode_batch_fast(texts, add_special_tokens=False))
        except Exception as error:
            raise InputError(f"{self.files.name} can't tokenise a text: {reason(error)}") from error

    def frame(self, text_count: int) -> Frame:
        """Find the special tokens around one text or a pair, by having the tokeniser frame a known text."""
        word = "a"
        word_ids = self.encode([word]).ids.tolist()
        (framed,) = self._library.encode_batch([word if text_count == 1 else (word, word)])
        ids = list(framed.ids)
        types = list(framed.type_ids)
        # Whatever lies before, between and after the word's own ids is a run of special tokens.
        special_spans = []
        text_types = []
        start = 0
        for _ in range(text_count):
            word_places = (
                place for place in range(start, len(ids)) if ids[place : place + len(word_ids)] == word_ids
            )
            stop = next(word_places, None)
            if stop is None or not word_ids:
                raise InputError(
                    f"{flag('--tokenizer')}: can't tell where {self.files.name} puts its special tokens"
                )
            special_spans.append(slice(start, stop))
            text_types.append(types[stop])
            start = stop + len(word_ids)
        special_spans.append(slice(start, None))
        return Frame(
            [ids[span] for span in special_spans], [types[span] for span in special_spans], text_types
        )

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """A pattern that matches the text of any special token, and prefers the longest."""
        longest_first = sorted(self.files.special_ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def find_special(self, ids: Ids) -> Ints:
        """Return the places of the special tokens among these ids."""
        special_ids = list(self.files.special_ids.values())
        # Special ids mostly lie close together, so a comparison rules out nearly all others.
        is_near = (ids >= min(special_ids, default=0)) & (ids <= max(special_ids, default=-1))
        places = np.flatnonzero(is_near)
        return places[np.isin(ids[places], special_ids)]

    @cached_property
    def _id_without_alias(self) -> Ids:
        """For each id that the library can give, the id itself, or for an alias, that of its special token."""
        special_ids = self.files.special_ids
        alias_ids = [self._library.token_to_id(alias(token)) for token in special_ids]
        ids = np.arange(max([self.files.vocabulary_size, *alias_ids]) + 1, dtype=np.int32)
        ids[alias_ids] = list(special_ids.values())
        return ids


def alias(special_token: str) -> str:
    """Return a spelling that gives a special token's id even where the token itself is read as ordinary text."""
    return f"{_ALIAS_MARK}{special_token}{_ALIAS_MARK}"


def _add_aliases(files: TokenizerFiles) -> str:
    """Return the tokeniser's definition with an ordinary added token for the alias of each special token."""
    definition = json.loads(files.definition)
    special = [token for token in definition["added_tokens"] if token["special"]]
    for id, token in enumerate(special, files.vocabulary_size):
        stripping = {side: token[side] for side in ("lstrip", "rstrip")}
        definition["added_tokens"].append(
            make_added_token(alias(token["content"]), id) | stripping | {"special": False}
        )
    return json.dumps(definition)


def _load(definition: str, spells_out: bool) -> Any:
    """Return the library's object that encodes texts."""
    library = tokenizers.Tokenizer.from_str(definition)
    if IS_COMPILED:
        return library.compile()
    library.encode_special_tokens = spells_out
    return library


def _join_ids(encodings: list[Any], total: int) -> Ids:
    """Return the `total` ids of the library's results, end to end."""
    # An array that shares the library's memory costs as much as a Python list of some dozens of ids.
    if IS_COMPILED and total > 32 * len(encodings):
        return np.concatenate([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings], dtype=np.int32)
    return np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32, total)


_loading = threading.Lock()
_last_loaded: dict[tuple[str, str, bool], Tokenizer] = {}


def load_tokenizer(files: TokenizerFiles, spells_out: bool = False) -> Tokenizer:
    """Return the tokeniser for these files. A process keeps the last one, so that its tasks load it only once."""
    key = files.sha256, files.settings_sha256, spells_out
    with _loading:
        if key not in _last_loaded:
            _last_loaded.clear()
            _last_loaded[key] = Tokenizer(files, spells_out)
        return _last_loaded[key]

"""What the searches share: reading a column of text, hashing its characters, and finding a text again by its row."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchcli.core import prices, text
from batchcli.core.arrays import Ints, bounds_of, cut_by_size
from batchcli.core.arrow_types import is_text, is_vector, working_type
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.passes import RowSource, each_chunk
from batchcli.core.value_text import unwrap_values
from batchcli.runtime.storage.scratch import Scratch, spilling

Hashes: TypeAlias = NDArray[np.uint64]
Result = TypeVar("Result")

# An odd number whose multiples spread evenly over 64 bits.
STEP = np.uint64(0x9E3779B97F4A7C15)
# Hashing takes some dozens of bytes for each character, so a task works on this much text at a time.
BYTES_AT_ONCE = 1 << 17
# The keys of a chat message's speaker and text, as OpenAI and as ShareGPT name them.
_MESSAGE_KEYS = (("role", "content"), ("from", "value"))


def scramble(words: Hashes) -> Hashes:
    """Return each word with its bits mixed, so that each depends on all. This is the last step of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def code_points(texts: Sequence[str]) -> tuple[NDArray[np.uint32], Ints]:
    """Return the characters of the texts end to end, and the bounds of each text among them."""
    characters = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
    return characters, bounds_of(np.fromiter(map(len, texts), np.int64, len(texts)))


def fold(value: str) -> str:
    """Return a text in lower case, with its accents composed."""
    lower = value.lower()
    return lower if lower.isascii() else unicodedata.normalize("NFC", lower)


def check_holds_text(column: Column, option: str) -> None:
    """Refuse a column that the flag `option` can't search."""
    type = unwrap_values(pa.nulls(0, working_type(column.type))).type
    if not (is_text(type) or pa.types.is_null(type) or _find_message_keys(type)):
        raise OptionError(
            f"{option} compares texts, but column {quoted(column.name)} holds {column.type}",
            "" if pa.types.is_nested(type) else f"{flag('--types', f'{column.name}=text')} reads it as text",
        )


def _find_message_keys(type: pa.DataType) -> tuple[str, str] | None:
    """Return the keys of the speaker and the text, if this is the type of a list of chat messages."""
    if not (is_vector(type) and pa.types.is_struct(type.value_type)):
        return None
    text_keys = {field.name for field in type.value_type if is_text(working_type(field.type))}
    return next((keys for keys in _MESSAGE_KEYS if text_keys.issuperset(keys)), None)


def _join_messages(chats: pa.Array, speaker_key: str, text_key: str) -> pa.Array:
    """Return each chat as one text. System messages are left out, since unrelated chats often share them."""
    joined_texts = []
    for chat in chats.to_pylist():
        spoken = [message for message in chat or () if message and message[speaker_key] != "system"]
        joined_texts.append("\n".join(message[text_key] or "" for message in spoken))
    return pa.array(joined_texts, text.TEXT)


def map_texts(
    source: RowSource, column: Column, task: Callable[[list[str]], Result], stage: str, context: Context
) -> Iterator[Result]:
    """Yield the task's result for each run of a column's texts, in order. A missing text is an empty one.

    The work stays on this machine, since its results are as large as the texts.
    """

    def run_on_chunk(start: int, chunk: Any) -> tuple[int, list[Result]]:
        values = unwrap_values(chunk.values()[0])
        if keys := _find_message_keys(values.type):
            values = _join_messages(values, *keys)
        values = text.fill_null(values.cast(text.TEXT), "")
        sizes = text.byte_lengths(values)
        context.budget.check(prices.searched_text(column.name, int(sizes.max(initial=0))))
        cuts = cut_by_size(bounds_of(sizes + 1), BYTES_AT_ONCE)
        return chunk.rows, [task(values[first:stop].to_pylist()) for first, stop in pairwise(cuts)]

    context.begin(stage, source.rows, "rows")
    for rows, results in each_chunk(source, [column], run_on_chunk, replace(context, cluster=None)):
        yield from results
        context.advance(rows)


class TextStore:
    """Texts that can be fetched in any order: from memory while they fit there, and else from a local file."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._room = int(context.budget.kept_room - context.budget.kept_bytes) // 2
        self._data = bytearray()
        self._sizes = [np.empty(0, np.int64)]
        self._bounds = np.zeros(1, np.int64)
        self._file: Any = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def add(self, texts: pa.Array) -> None:
        """Append texts, of which none is missing."""
        self._sizes.append(text.byte_lengths(texts))
        self._data += text.bytes_of(texts).data
        if self._file is None and len(self._data) > self._room:
            path = self._new_local_path()
            with spilling(path):
                self._file = self._cleanup.enter_context(open(path, "w+b"))  # noqa: SIM115
        if self._file is not None:
            with spilling(self._file.name):
                self._file.write(self._data)
                self._file.flush()
            self._data = bytearray()

    def _new_local_path(self) -> str:
        path = self._context.scratch.new_path()
        is_local = os.path.isdir(os.path.dirname(path))
        return path if is_local else self._cleanup.enter_context(Scratch(None)).new_path()

    def seal(self) -> None:
        """End the adding, so that texts can be fetched."""
        self._bounds = bounds_of(np.concatenate(self._sizes))
        self._sizes = []

    @property
    def sizes(self) -> Ints:
        """The bytes of each text."""
        return np.diff(self._bounds)

    def sizes_of(self, rows: Ints) -> Ints:
        return self._bounds[rows + 1] - self._bounds[rows]

    def fetch(self, rows: Ints) -> pa.Array:
        """Return the texts of these rows. Any thread may call this."""
        if self._file is None:
            return text.from_offsets(np.frombuffer(self._data, np.uint8), self._bounds).take(
                text.from_numpy(rows)
            )
        sizes = self.sizes_of(rows)
        spans = zip(sizes.tolist(), self._bounds[rows].tolist(), strict=True)
        with spilling(self._file.name), open(self._file.name, "rb", buffering=0) as file:
            pieces = []
            for size, start in spans:
                file.seek(start)
                pieces.append(file.read(size))
        return text.from_offsets(b"".join(pieces), bounds_of(sizes))

"""fastText's format: each line is a text, and its words that start with __label__ are its labels."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import list_parts
from batchcli.core.context import Context
from batchcli.formats.lines.reader import LineFile, ParsedLines, take_only_items

_PREFIX = "__label__"


class FastTextFile(LineFile):
    """The label column holds lists if any line of any input has several labels."""

    _has_several_labels = False

    def parse_lines(self, lines: pa.Array) -> ParsedLines:
        word_bounds, words = list_parts(pc.ascii_split_whitespace(lines))
        is_label = text.as_mask(pc.starts_with(words, _PREFIX))
        label_bounds = np.append(0, np.cumsum(is_label))[word_bounds]
        label_names = pc.utf8_slice_codeunits(words.filter(text.from_numpy(is_label)), len(_PREFIX))
        labels = pa.LargeListArray.from_arrays(text.from_numpy(label_bounds), label_names)
        texts = pc.ascii_trim_whitespace(pc.replace_substring_regex(lines, rf"(?:^|\s){_PREFIX}\S*", ""))
        return ParsedLines([labels, texts], is_row=~text.matches(lines, r"\s*"))

    def observe(self, arrays: list[pa.Array]) -> None:
        bounds, _ = list_parts(arrays[0])
        self._has_several_labels |= bool(np.diff(bounds).max(initial=0) > 1)

    @classmethod
    def unify_columns(cls, readers: Sequence[Self], context: Context) -> None:
        has_several_labels = any(reader._has_several_labels for reader in readers)
        for reader in readers:
            reader._has_several_labels = has_several_labels
        super().unify_columns(readers, context)

    def make_schema(self) -> pa.Schema:
        label_type = pa.list_(pa.string()) if self._has_several_labels else pa.string()
        return pa.schema({"label": label_type, "text": pa.string()})

    def make_batches(
        self, arrays: list[pa.Array], positions: Sequence[int], context: Context
    ) -> Iterator[pa.RecordBatch]:
        labels, texts = arrays
        if not self._has_several_labels:
            labels = take_only_items(labels)
        return super().make_batches([labels, texts], positions, context)

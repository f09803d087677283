"""fastText's format: a line of text, whose words that start with __label__ are its labels."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import list_parts
from batchcli.core.context import Context
from batchcli.formats.lines.reader import LineFile, Parsed, only_items

_PREFIX = "__label__"


class FastTextFile(LineFile):
    _has_several = False

    def parse(self, lines: pa.Array) -> Parsed:
        bounds, words = list_parts(pc.ascii_split_whitespace(lines))
        is_label = text.as_mask(pc.starts_with(words, _PREFIX))
        labels = pa.LargeListArray.from_arrays(
            text.from_numpy(np.append(0, np.cumsum(is_label))[bounds]),
            pc.utf8_slice_codeunits(words.filter(text.from_numpy(is_label)), len(_PREFIX)),
        )
        rest = pc.ascii_trim_whitespace(pc.replace_substring_regex(lines, rf"(?:^|\s){_PREFIX}\S*", ""))
        return Parsed([labels, rest], ~text.matches(lines, r"\s*"))

    def learn(self, arrays: list[pa.Array]) -> None:
        self._has_several |= bool(np.diff(list_parts(arrays[0])[0]).max(initial=0) > 1)

    @classmethod
    def settle(cls, readers: Sequence[Self], context: Context) -> None:
        has_several = any(it._has_several for it in readers)
        for reader in readers:
            reader._has_several = has_several
        super().settle(readers, context)

    def fields(self) -> pa.Schema:
        return pa.schema(
            {"label": pa.list_(pa.string()) if self._has_several else pa.string(), "text": pa.string()}
        )

    def as_batches(
        self, arrays: list[pa.Array], positions: Sequence[int], context: Context
    ) -> Iterator[pa.RecordBatch]:
        labels = arrays[0] if self._has_several else only_items(arrays[0])
        return super().as_batches([labels, arrays[1]], positions, context)

"""What `inspect` finds. The field names are the keys of `--json`, so they may be added to but never changed."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Literal

from batchcli.core.fitted import Fitted
from batchcli.core.plan import SourceTotals
from batchcli.shards.manifest import FileRecord


class Json(str):
    """A value in JSON's syntax, as a JSON line would show it, with all its digits."""


@dataclass(frozen=True)
class ClassFacts:
    """One value of a label, and how many rows have it."""

    value: Json
    original: Json | None  # what --encode-labels replaced
    rows: int
    by_split: dict[str, int]


@dataclass(frozen=True)
class RangeFacts:
    """One of the equal ranges that a numeric label is counted in."""

    low: float
    high: float
    rows: int
    by_split: dict[str, int]


@dataclass(frozen=True)
class LabelFacts:
    """The class mix of a label. It has `classes` or `ranges`, or neither if its values are too many."""

    name: str
    missing: int
    distinct: int | None
    classes: list[ClassFacts] | None
    ranges: list[RangeFacts] | None

    @property
    def groups(self) -> Sequence[ClassFacts | RangeFacts]:
        return self.classes or self.ranges or []


@dataclass(frozen=True)
class InputFacts:
    path: str
    format: str
    compression: str
    rows: int
    dialect: dict[str, object] | None


@dataclass(frozen=True)
class ColumnFacts:
    name: str
    type: str
    role: str


@dataclass(frozen=True)
class TableColumnFacts(ColumnFacts):
    missing: int
    missing_words: int  # ?, NA and the like, which stay text in a column of text


@dataclass(frozen=True)
class TableFacts:
    kind: str = field(default="table", init=False)
    inputs: list[InputFacts]
    rows: int
    rejected_rows: int
    columns: list[TableColumnFacts]
    first_rows: list[list[Json]]
    labels: list[LabelFacts]


@dataclass(frozen=True)
class LengthFacts:
    """How many tokens the rows have, special ones included."""

    tokenizer: str
    documents: int
    tokens: int
    without_text: int
    percentiles: dict[str, int]  # the length that so many percent of the documents stay within
    over: dict[str, int]  # for each of some usual caps, how many documents are longer


@dataclass(frozen=True)
class TokenizedTableFacts(TableFacts):
    tokens: LengthFacts


@dataclass(frozen=True)
class SplitFacts:
    name: str
    rows: int
    batches: int


@dataclass(frozen=True)
class RankFacts:
    rank: int
    rows: int
    batches: int


@dataclass(frozen=True)
class EpochFacts:
    epoch: int
    rows: int
    batches: int
    repeated_rows: int | None
    dropped_rows: int | None


@dataclass(frozen=True)
class SizeFacts:
    size: int
    batches: int


@dataclass(frozen=True)
class TokenFacts:
    """How well the batches fill --max-tokens."""

    total: int
    max_tokens: int
    fill: float  # the share of all batches' room that is used, from 0 to 1


@dataclass(frozen=True)
class FolderFacts:
    """The facts about the output of an earlier run: a shard folder, or the files that a manifest lists."""

    kind: Literal["shards", "files"]
    path: str
    command: list[str]
    format: str
    compression: str
    shards: int
    bytes: int
    rows: int
    batches: int
    source_rows: int
    rejected_rows: int
    has_indices: bool
    columns: list[ColumnFacts]
    splits: list[SplitFacts]
    ranks: list[RankFacts]
    epochs: list[EpochFacts]
    batch_sizes: list[SizeFacts]
    labels: list[LabelFacts]
    duplicate_rows: int
    sources: list[SourceTotals]
    tokens: TokenFacts | None
    fitted: list[Fitted]
    files: list[FileRecord] | None  # None for a shard folder


def as_json(facts: TableFacts | FolderFacts) -> str:
    """Return the facts as one line of JSON. Characters that a terminal would obey are escaped."""

    def escape_unprintable(match: re.Match[str]) -> str:
        return match[0] if match[0].isprintable() else json.dumps(match[0])[1:-1]

    return re.sub(r"[^ -~]+", escape_unprintable, _encode(facts))


def _encode(value: object) -> str:
    """Like `json.dumps`, but it takes dataclasses, and copies a `Json` value as it is."""
    if isinstance(value, Json):
        return value
    if is_dataclass(value):
        return _encode({member.name: getattr(value, member.name) for member in fields(value)})
    if isinstance(value, dict):
        return "{" + ",".join(f"{_encode(key)}:{_encode(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_encode, value)) + "]"
    return json.dumps(value, ensure_ascii=False)

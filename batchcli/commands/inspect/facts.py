"""What `inspect` finds. The field names are the keys of `--json`, so they may be added to but never changed."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass

from batchcli.core.fitted import Fitted
from batchcli.core.plan import SourceTotals


class Json(str):
    """A value as a JSON line would show it, with all its digits."""


@dataclass(frozen=True)
class ClassFacts:
    value: Json
    original: Json | None  # what --encode-labels replaced
    rows: int
    by_split: dict[str, int]


@dataclass(frozen=True)
class RangeFacts:
    low: float
    high: float
    rows: int
    by_split: dict[str, int]


@dataclass(frozen=True)
class LabelFacts:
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
    total: int
    max_tokens: int
    fill: float  # of all batches, from 0 to 1


@dataclass(frozen=True)
class FolderFacts:
    kind: str = field(default="shards", init=False)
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


def as_json(facts: TableFacts | FolderFacts) -> str:
    """One line, in which whatever a terminal would obey is an escape."""
    return re.sub(
        r"[^ -~]+", lambda run: run[0] if run[0].isprintable() else json.dumps(run[0])[1:-1], _dumped(facts)
    )


def _dumped(value: object) -> str:
    if isinstance(value, Json):
        return value
    if is_dataclass(value):
        return _dumped({it.name: getattr(value, it.name) for it in fields(value)})
    if isinstance(value, dict):
        return "{" + ",".join(f"{_dumped(key)}:{_dumped(it)}" for key, it in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_dumped, value)) + "]"
    return json.dumps(value, ensure_ascii=False)

"""The options as keywords, for editors and type checkers. A test writes the classes from the options' declarations."""

import os
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from typing import Any, TypedDict

Location = str | os.PathLike[str]


class TableKeywords(TypedDict, total=False):
    exclude: str | int | Iterable[str | int] | None
    labels_file: Location | None
    on: str | int | None
    unmatched: str | None
    keep_key: bool | None
    labels_header: bool | None
    union: bool | None
    rename: str | Iterable[str] | Mapping[str, Any] | None
    source_column: str | None
    embed: str | int | Iterable[str | int] | None
    embed_root: Location | None
    input_format: str | None
    delimiter: str | None
    encoding: str | None
    header: bool | None
    names: str | int | Iterable[str | int] | None
    skip_rows: int | None
    quoting: str | None
    comment: str | None
    records: str | None
    decimal: str | None
    sheet: str | int | None
    types: Any | None
    date_format: str | Iterable[str] | Mapping[str, Any] | None
    list_sep: str | Iterable[str] | Mapping[str, Any] | None
    na_values: str | float | Iterable[str | float] | None
    trim: bool | None
    rejects: Location | None
    fill: str | float | bool | Iterable[str | float | bool] | Mapping[str, Any] | None
    scale: str | Iterable[str] | Mapping[str, Any] | None
    categories: str | Iterable[str] | Mapping[str, Any] | None
    fit_from: Location | Mapping[str, Any] | None
    dtype: Any | None
    encode_labels: bool | None
    pad: str | float | bool | Iterable[str | float | bool] | Mapping[str, Any] | None
    dedupe: bool | None
    dedupe_by: str | int | Iterable[str | int] | None
    time: str | int | None
    series: str | int | Iterable[str | int] | None
    tokenizer: Location | None
    tokenize: str | int | Iterable[str | int] | None
    completion: str | int | None
    eos: bool | None
    special_tokens: str | None
    missing_text: str | None
    max_length: int | None
    oversize: str | None
    seq_len: int | None
    length: str | int | None
    window: int | None
    horizon: int | None
    stride: int | None
    step: str | float | date | timedelta | None
    not_in: Location | Iterable[Location] | None
    match: str | int | Iterable[str | int] | None
    near: str | int | Mapping[str, Any] | None
    overlap: str | int | Mapping[str, Any] | None
    max_per_class: int | None
    stratify: str | int | Iterable[str | int] | None
    stratify_bins: int | None
    seed: int | None
    num_workers: int | None
    memory_limit: str | int | None
    temp_dir: Location | None
    quiet: bool | None


class HoldoutKeywords(TableKeywords, total=False):
    splits: str | float | Iterable[str | float] | Mapping[str, Any] | None
    folds: int | None
    fold: int | None
    group: str | int | Iterable[str | int] | None
    split_at: str | float | date | timedelta | Iterable[str | float | date | timedelta] | None
    gap: str | int | date | timedelta | None
    split_order: str | None
    rng: str | None


class SplitKeywords(HoldoutKeywords, total=False):
    label: str | int | Iterable[str | int] | None
    features: str | int | Iterable[str | int] | None
    mix_by: str | None
    batch_size: int | None
    num_batches: int | None
    max_bytes: str | int | None
    partition_by: str | int | Iterable[str | int] | None
    shuffle: bool | None
    drop_last: bool | None
    sampler: str | None
    weights: str | int | None
    replacement: bool | None
    num_samples: str | float | None
    max_tokens: int | None
    budget: str | None
    mix: str | float | Iterable[str | float] | None
    only: str | None
    epochs: int | None
    start_epoch: int | None
    start_batch: int | None
    start_sample: int | None
    max_batches: int | None
    world_size: int | None
    rank: int | None
    uneven: str | None
    stream: bool | None
    buffer_size: int | None
    output_file: Location | None
    output: Location | None
    format: str | None
    compression: str | None
    verbatim: bool | None
    link: bool | None
    manifest: Location | None
    batches_per_shard: int | None
    orient: str | None
    index_column: str | None
    time_unit: str | None
    concat: bool | None
    position_ids: bool | None
    non_finite: str | None
    escape_formulas: bool | None
    cluster: str | None
    overwrite: bool | None
    resume: bool | None
    fsync: bool | None
    dry_run: bool | None
    progress: bool | None


class CheckKeywords(TypedDict, total=False):
    exclude: str | int | Iterable[str | int] | None
    union: bool | None
    rename: str | Iterable[str] | Mapping[str, Any] | None
    input_format: str | None
    delimiter: str | None
    encoding: str | None
    header: bool | None
    names: str | int | Iterable[str | int] | None
    skip_rows: int | None
    quoting: str | None
    comment: str | None
    records: str | None
    decimal: str | None
    sheet: str | int | None
    types: Any | None
    list_sep: str | Iterable[str] | Mapping[str, Any] | None
    date_format: str | Iterable[str] | Mapping[str, Any] | None
    na_values: str | float | Iterable[str | float] | None
    trim: bool | None
    match: str | int | Iterable[str | int] | None
    near: str | int | Mapping[str, Any] | None
    overlap: str | int | Mapping[str, Any] | None
    group: str | int | Iterable[str | int] | None
    time: str | int | None
    output_file: Location | None
    overwrite: bool | None
    num_workers: int | None
    memory_limit: str | int | None
    temp_dir: Location | None
    quiet: bool | None


class RunKeywords(SplitKeywords, total=False):
    batch_format: str | None
    attach: bool | None
    jobs: int | None
    rate: str | None
    retries: int | None
    timeout: str | float | None
    journal: Location | None
    keep_going: bool | None

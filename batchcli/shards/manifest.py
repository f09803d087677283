"""The manifest of a shard folder. What is read from one is untrusted, so every field is checked."""

import base64
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from batchcli.core.errors import IntegrityError
from batchcli.core.fitted import Fitted
from batchcli.core.messages import flag, quoted, reason
from batchcli.core.paths import StandIn, display_path, is_url, join_path
from batchcli.core.plan import SourceTotals
from batchcli.core.record import record
from batchcli.runtime.storage import files
from batchcli.runtime.storage.origin import reading

MANIFEST_NAME = ".manifest.json"
STAGING_NAME = ".batchcli-staging"
FORMAT_VERSION = 3

SHARD_PATH = re.compile(r"(?:\w[\w.-]*/)*(?:[^./\\:=\0][^/\\:=\0]*=[^/\\:\0]+/)*batch-[0-9]+\.[a-z0-9.]+")


Value = TypeVar("Value")


@dataclass(frozen=True)
class InputRecord:
    path: str
    bytes: int
    fingerprint: str


@dataclass(frozen=True)
class FileRecord:
    """Of a run with no shard folder. The path of stdout is -."""

    path: str
    rows: int
    batches: int
    bytes: int
    sha256: str


@dataclass(kw_only=True)
class ShardRecord:
    path: str
    rows: int
    bytes: int
    sha256: str
    split: str | None = None
    epoch: int
    rank: int | None = None
    partition: list[str | None] | None = None
    first_batch: int
    batch_bounds: list[int]
    batch_tokens: list[int] | None = None

    @property
    def batches(self) -> int:
        return len(self.batch_bounds) - 1

    @property
    def stop_batch(self) -> int:
        """The number of the batch after its last."""
        return self.first_batch + self.batches

    def as_dict(self) -> dict[str, Any]:
        return {key: it for key, it in vars(self).items() if it is not None}


@record
class Manifest:
    order_version: int
    options: dict[str, Any]
    inputs: list[InputRecord]
    source_rows: int
    schema: list[pa.Field]
    features: list[str]
    labels: list[str]
    label_classes: dict[str, list[Any]]  # under --encode-labels, a code is a position in its column's list
    lengths: dict[str, str]  # for each padded column, the one with its lengths
    as_typed: list[str]  # columns that CSV and TSV shards hold as a text input had them
    widths: dict[str, int]  # the places that each list column takes in a shard that is one array
    rejected_rows: int
    shards: list[ShardRecord]
    partition_columns: list[str] = field(default_factory=list)
    in_folder_names: list[str] = field(default_factory=list)  # columns of the schema that no shard holds
    files: list[FileRecord] | None = None  # None for a shard folder
    duplicate_rows: int = 0
    sources: list[SourceTotals] = field(default_factory=list)
    fitted: list[Fitted] = field(default_factory=list)
    # The entries of --types and --rename that found a column, with that column's exact name.
    column_types: list[str] = field(default_factory=list)
    renamed_columns: list[str] = field(default_factory=list)
    hub_features: dict[str, Any] = field(default_factory=dict)  # of the columns that came with one
    encodings: list[str] = field(default_factory=list)  # those in which the text inputs were read
    format_version: int = FORMAT_VERSION  # of the file that it was read from

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files or self.shards)

    @property
    def batches(self) -> int:
        return sum(file.batches for file in self.files or self.shards)

    @property
    def added_columns(self) -> list[str]:
        """The features that no input column gave, because they describe the samples that were formed."""
        added_by = {"concat": "seq_lengths", "position_ids": "position_ids"}
        return [column for option, column in added_by.items() if self.options.get(option)]

    @property
    def is_from_older_release(self) -> bool:
        """Whether the release that wrote the manifest gave results that have since been corrected for some inputs."""
        return self.format_version < FORMAT_VERSION

    @property
    def lacks_encoding(self) -> bool:
        """Whether its release may have guessed the encoding of an input, which it did not record."""
        return self.is_from_older_release and not self.options.get("encoding")

    def as_dict(self) -> dict[str, Any]:
        return {
            "format_version": self.format_version,
            "order_version": self.order_version,
            "options": self.options,
            "inputs": [vars(record) for record in self.inputs],
            "encodings": self.encodings,
            "source_rows": self.source_rows,
            "schema": [_describe(column) for column in self.schema],
            "hub_features": self.hub_features,
            "column_types": self.column_types,
            "renamed_columns": self.renamed_columns,
            "features": self.features,
            "labels": self.labels,
            "label_classes": self.label_classes,
            "lengths": self.lengths,
            "as_typed": self.as_typed,
            "widths": self.widths,
            "rejected_rows": self.rejected_rows,
            "duplicate_rows": self.duplicate_rows,
            "rows": self.rows,
            "batches": self.batches,
            "partition_columns": self.partition_columns,
            "in_folder_names": self.in_folder_names,
            "sources": [vars(source) for source in self.sources],
            "fitted": [figures.as_dict() for figures in self.fitted],
            "files": None if self.files is None else [vars(file) for file in self.files],
            "shards": [shard.as_dict() for shard in self.shards],
        }

    def encode(self) -> bytes:
        """JSON with one option, column or shard a line, which suits both `grep` and `diff`."""
        dump = json.JSONEncoder(ensure_ascii=False).encode
        entries = []
        for key, value in self.as_dict().items():
            if isinstance(value, dict) and value:
                body = "{\n    " + ",\n    ".join(f"{dump(k)}: {dump(v)}" for k, v in value.items()) + "\n  }"
            elif isinstance(value, list) and value and isinstance(value[0], dict):
                body = "[\n    " + ",\n    ".join(map(dump, value)) + "\n  ]"
            else:
                body = dump(value)
            entries.append(f"  {dump(key)}: {body}")
        # A path that is not UTF-8 survives as \udcXX escapes.
        return ("{\n" + ",\n".join(entries) + "\n}\n").encode(errors="backslashreplace")


def _describe(field: pa.Field) -> dict[str, str]:
    described = {"name": field.name, "type": str(field.type)}
    with suppress(ValueError):
        if pa.type_for_alias(described["type"]) == field.type:
            return described
    # Arrow can't parse the names of its nested and parameterised types.
    return described | {"arrow": base64.b64encode(pa.schema([("", field.type)]).serialize()).decode()}


def load_manifest(folder: str | Path) -> Manifest:
    path, name = join_path(str(folder), MANIFEST_NAME), display_path(str(folder))
    try:
        data = files.read(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        if os.path.isfile(folder):
            raise IntegrityError(f"{name} is a file, not a shard folder") from error
        if not (is_url(path) or os.path.isdir(folder)):
            raise IntegrityError(f"{name}: there is no such folder") from error
        raise IntegrityError(
            f"{name}: there is no {MANIFEST_NAME}, so it is not a finished shard folder "
            "(the file is hidden, and `cp DIR/*` leaves it behind)"
        ) from error
    except OSError as error:
        raise IntegrityError(f"{display_path(path)}: can't read the manifest: {reason(error)}") from error
    manifest = _decoded(data, path)
    if manifest.files is not None:
        raise IntegrityError(f"{display_path(path)}: it describes plain files, not a shard folder")
    return manifest


def read_manifest(path: str) -> Manifest:
    if isinstance(path, StandIn) and isinstance(path.content, bytes):
        return _decoded(path.content, path)
    with reading(display_path(path)):
        if not files.read(path, 0, 1 << 10).lstrip().startswith(b"{"):
            raise IntegrityError(
                f"{display_path(path)}: it is not a manifest, which {flag('-o')} and {flag('--manifest')} write"
            )
        return _decoded(files.read(path), path)


def _decoded(data: bytes, path: str) -> Manifest:
    try:
        return _parse(json.loads(data), display_path(path))
    except (OSError, ValueError, RecursionError, pa.ArrowException) as error:
        raise IntegrityError(f"{display_path(path)}: the manifest is damaged: {reason(error)}") from error


def _parse(document: Any, path: str) -> Manifest:
    version = _checked(document, _Versioned).format_version
    if version > FORMAT_VERSION:
        raise IntegrityError(
            f"{path}: format_version {version} is newer than this batchcli reads ({FORMAT_VERSION}); upgrade batchcli"
        )
    manifest = _checked(document, Manifest)
    if manifest.is_from_older_release:
        manifest = _migrate(manifest)
    for shard in manifest.shards:
        _check_shard(shard)
        if len(shard.partition or ()) != len(manifest.partition_columns):
            raise ValueError(f"{shard.path} lacks a value for a partition column")
    if not set(manifest.partition_columns).issuperset(manifest.in_folder_names):
        raise ValueError("it has a column in its folder names that is no partition column")
    if not {it.name for it in manifest.schema}.issuperset(manifest.features + manifest.labels):
        raise ValueError("it names a column that is not in its schema")
    if len({shard.path for shard in manifest.shards}) != len(manifest.shards):
        raise ValueError("it lists a shard twice")
    if (manifest.rows, manifest.batches) != (document.get("rows"), document.get("batches")):
        raise ValueError("its shards do not add up to its totals")
    names = {it.name for it in manifest.schema}
    for figures in manifest.fitted:
        figures.check(names)
    if len({it.column for it in manifest.fitted}) < len(manifest.fitted):
        raise ValueError("it has the figures of a column twice")
    return manifest


def _migrate(manifest: Manifest) -> Manifest:
    """Give a manifest of format 1 or 2 the meaning that it had then.

    Those formats left out the keys and options that had their defaults, and reading fills these in. They had --types
    and --rename only as typed. The format jsonl, with no output named, stood for a JSON line for each batch.
    """
    options = manifest.options
    wrote_to_stdout = manifest.files is not None and "output_file" not in options
    if wrote_to_stdout and options.get("format") == "jsonl" and not options.get("verbatim"):
        options = options | {"format": None}
    return replace(
        manifest,
        options=options,
        column_types=_checked(options.get("types", []), list[str]),
        renamed_columns=_checked(options.get("rename", []), list[str]),
    )


@record
class _Versioned:
    format_version: int


@record
class _Column:
    name: str
    type: str
    arrow: bytes | None = None


def _checked(value: object, kind: type[Value]) -> Value:
    # Only those who read a manifest pay for the import.
    import msgspec

    try:
        return msgspec.convert(value, kind, dec_hook=_field)
    except msgspec.ValidationError as error:
        raise ValueError(error) from error


def parse_shard(entry: object) -> ShardRecord:
    return _check_shard(_checked(entry, ShardRecord))


def _check_shard(shard: ShardRecord) -> ShardRecord:
    if not SHARD_PATH.fullmatch(shard.path):
        raise ValueError(f"{quoted(shard.path)} is not the path of a shard inside the folder")
    bounds = shard.batch_bounds
    if not (all(a < b for a, b in pairwise(bounds)) and bounds[:1] == [0] and bounds[-1] == shard.rows):
        raise ValueError(f"the batches of {shard.path} do not add up to its rows")
    return shard


def _field(kind: type, entry: object) -> pa.Field:
    column = _checked(entry, _Column)
    if column.arrow is None:
        return pa.field(column.name, pa.type_for_alias(column.type))
    (field,) = pa.ipc.read_schema(pa.py_buffer(column.arrow))
    return field.with_name(column.name)


def shard_file(folder: Path, shard: ShardRecord) -> Path:
    """Where a listed shard is. A folder on the way to it may not be a link out of `folder`."""
    path = folder / shard.path
    if "/" in shard.path and not path.parent.resolve().is_relative_to(folder.resolve()):
        raise IntegrityError(f"{path}: a link leads out of the shard folder")
    return path


def shard_place(folder: str, shard: ShardRecord) -> str:
    """`shard_file`, for a folder that may be a URL."""
    return join_path(folder, shard.path) if is_url(folder) else str(shard_file(Path(folder), shard))


def visible_files(folder: str) -> list[str]:
    """Relative paths, sorted. Like readers of tables, this skips hidden folders."""
    if is_url(folder):
        from batchcli.runtime.storage import remote

        return sorted(it for it in remote.listing(folder) if not re.search(r"(?:^|/)\.[^/]*/", it))
    found: list[str] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = (it for it in folders if it[0] != ".")
        prefix = Path(parent).relative_to(folder).as_posix()
        found += (name if prefix == "." else f"{prefix}/{name}" for name in names)
    return sorted(found)


def unlisted_shards(paths: Iterable[str], manifest: Manifest | None) -> list[str]:
    """Those that a reader of the folder would take for shards, though the manifest does not list them."""
    listed = {shard.path for shard in manifest.shards} if manifest else set()
    return [it for it in paths if re.search("(?:^|/)batch-[0-9][^/]*$", it) and it not in listed]


def level_prefix(shard_folder: str, level: str) -> str:
    """How the manifest's paths start for the shards under `level`."""
    relative = Path(os.path.relpath(level, shard_folder)).as_posix()
    return "" if relative == "." else f"{relative}/"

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
from batchcli.core.timeline import FUTURE_SUFFIX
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

    def without_times(self) -> "InputRecord":
        """Return the record without the part of a folder's fingerprint that a copy of its files would not share."""
        return replace(self, fingerprint=self.fingerprint.partition("+")[0])


@dataclass(frozen=True)
class FileRecord:
    """A file that a run with no shard folder has written. The path of stdout is -."""

    path: str
    rows: int
    batches: int
    bytes: int
    sha256: str

    def as_shard(self) -> "ShardRecord":
        """Return the record by which a `ShardReader` can read the file. All its rows count as one batch."""
        return ShardRecord(
            path=self.path,
            rows=self.rows,
            bytes=self.bytes,
            sha256=self.sha256,
            epoch=0,
            first_batch=0,
            batch_bounds=[0, self.rows],
        )


@dataclass(kw_only=True)
class ShardRecord:
    """A file of batches. Batch `first_batch + i` is its rows from `batch_bounds[i]` up to `batch_bounds[i + 1]`."""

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
        """The number of the first batch that comes after the shard."""
        return self.first_batch + self.batches

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}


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
        added = [column for option, column in added_by.items() if self.options.get(option)]
        if self.options.get("tokenizer") and self.options.get("pad"):
            added += ["attention_mask", "labels"]
        return added

    def window_of(self, name: str) -> int:
        """Return how many consecutive rows each value of a column lists under --window, or else 0."""
        if not self.options.get("window") or (name in self.labels and self.options.get("horizon") == 0):
            return 0
        if name not in self.features and name not in self.labels:
            return 0
        return next(getattr(field.type, "list_size", 0) for field in self.schema if field.name == name)

    def name_in_rows(self, name: str) -> str:
        """Return a column's name before windows were formed, which gave the future of a label a name of its own."""
        past = name.removesuffix(FUTURE_SUFFIX)
        return past if name in self.labels and self.window_of(name) and past in self.features else name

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
            "schema": [_describe_field(column) for column in self.schema],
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
        """Return JSON with one option, column or shard a line, which suits both `grep` and `diff`."""
        entries = [f"  {_dump(key)}: {_dump_in_lines(value)}" for key, value in self.as_dict().items()]
        # A path that is not UTF-8 survives as \udcXX escapes.
        return ("{\n" + ",\n".join(entries) + "\n}\n").encode(errors="backslashreplace")


_dump = json.JSONEncoder(ensure_ascii=False).encode


def _dump_in_lines(value: object) -> str:
    """Return JSON with a line for each member of an object, or for each object of a list."""
    if isinstance(value, dict) and value:
        members = (f"{_dump(key)}: {_dump(member)}" for key, member in value.items())
        return "{\n    " + ",\n    ".join(members) + "\n  }"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n    " + ",\n    ".join(map(_dump, value)) + "\n  ]"
    return _dump(value)


def _describe_field(field: pa.Field) -> dict[str, str]:
    described = {"name": field.name, "type": str(field.type)}
    with suppress(ValueError):
        if pa.type_for_alias(described["type"]) == field.type:
            return described
    # Arrow can't parse the names of its nested and parameterised types.
    return described | {"arrow": base64.b64encode(pa.schema([("", field.type)]).serialize()).decode()}


def load_manifest(folder: str | Path) -> Manifest:
    """Return the manifest of a finished shard folder."""
    path = join_path(str(folder), MANIFEST_NAME)
    name = display_path(str(folder))
    try:
        data = files.read(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        if os.path.isfile(folder):
            raise IntegrityError(f"{name} is a file, not a shard folder") from error
        if not (is_url(path) or os.path.isdir(folder)):
            raise IntegrityError(f"{name}: there is no such folder") from error
        raise IntegrityError(
            f"{name}: there is no {MANIFEST_NAME}, so it is not a finished shard folder "
            "(the file is hidden, and `cp DIR/*` leaves it behind)",
            f"files that {flag('-O')} wrote are verified by the file that {flag('--manifest FILE')} writes beside them",
        ) from error
    except OSError as error:
        raise IntegrityError(f"{display_path(path)}: can't read the manifest: {reason(error)}") from error
    manifest = _decode(data, path)
    if manifest.files is not None:
        raise IntegrityError(f"{display_path(path)}: it describes plain files, not a shard folder")
    return manifest


def is_manifest_file(path: str) -> bool:
    """Whether a path names a local file that starts as a manifest does."""
    if not os.path.isfile(path):
        return False
    with reading(path):
        return bool(re.match(rb'\{\s*"format_version": *\d+,\s*"order_version"', files.read(path, 0, 128)))


def read_manifest(path: str) -> Manifest:
    """Return the manifest in a file, whether it describes a shard folder or plain files."""
    if isinstance(path, StandIn) and isinstance(path.content, bytes):
        return _decode(path.content, path)
    with reading(display_path(path)):
        if not files.read(path, 0, 1 << 10).lstrip().startswith(b"{"):
            raise IntegrityError(
                f"{display_path(path)}: it is not a manifest, which {flag('-o')} and {flag('--manifest')} write"
            )
        return _decode(files.read(path), path)


def _decode(data: bytes, path: str) -> Manifest:
    try:
        return _parse(json.loads(data), display_path(path))
    except (OSError, ValueError, RecursionError, pa.ArrowException) as error:
        raise IntegrityError(f"{display_path(path)}: the manifest is damaged: {reason(error)}") from error


def _parse(document: Any, path: str) -> Manifest:
    version = _convert(document, _Versioned).format_version
    if version > FORMAT_VERSION:
        raise IntegrityError(
            f"{path}: format_version {version} is newer than this batchcli reads ({FORMAT_VERSION}); upgrade batchcli"
        )
    manifest = _convert(document, Manifest)
    if manifest.is_from_older_release:
        manifest = _migrate(manifest)
    _check_shards(manifest)
    _check_columns(manifest)
    if (manifest.rows, manifest.batches) != (document.get("rows"), document.get("batches")):
        raise ValueError("its shards do not add up to its totals")
    return manifest


def _check_shards(manifest: Manifest) -> None:
    for shard in manifest.shards:
        if not SHARD_PATH.fullmatch(shard.path):
            raise ValueError(f"{quoted(shard.path)} is not the path of a shard inside the folder")
        _check_bounds(shard)
        if len(shard.partition or ()) != len(manifest.partition_columns):
            raise ValueError(f"{shard.path} lacks a value for a partition column")
    if len({shard.path for shard in manifest.shards}) != len(manifest.shards):
        raise ValueError("it lists a shard twice")


def _check_columns(manifest: Manifest) -> None:
    if not set(manifest.partition_columns).issuperset(manifest.in_folder_names):
        raise ValueError("it has a column in its folder names that is no partition column")
    names = {field.name for field in manifest.schema}
    if not names.issuperset(manifest.features + manifest.labels):
        raise ValueError("it names a column that is not in its schema")
    for figures in manifest.fitted:
        figures.check(names)
    if len({figures.column for figures in manifest.fitted}) < len(manifest.fitted):
        raise ValueError("it has the figures of a column twice")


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
        column_types=_convert(options.get("types", []), list[str]),
        renamed_columns=_convert(options.get("rename", []), list[str]),
    )


@record
class _Versioned:
    format_version: int


@record
class _StoredField:
    name: str
    type: str
    arrow: bytes | None = None


def _convert(value: object, kind: type[Value]) -> Value:
    """Return a value from JSON as `kind`, or raise a ValueError that says where it does not fit."""
    # Only a run that reads a manifest pays for the import.
    import msgspec

    try:
        return msgspec.convert(value, kind, dec_hook=_parse_field)
    except msgspec.ValidationError as error:
        raise ValueError(error) from error


def parse_shard(entry: object) -> ShardRecord:
    """Return the record in an entry of a journal. Its path is not checked, since it may be that of a plain file."""
    shard = _convert(entry, ShardRecord)
    _check_bounds(shard)
    return shard


def _check_bounds(shard: ShardRecord) -> None:
    bounds = shard.batch_bounds
    are_ascending = all(start < stop for start, stop in pairwise(bounds))
    if not (are_ascending and bounds[:1] == [0] and bounds[-1] == shard.rows):
        raise ValueError(f"the batches of {shard.path} do not add up to its rows")


def _parse_field(kind: type, entry: object) -> pa.Field:
    column = _convert(entry, _StoredField)
    if column.arrow is None:
        return pa.field(column.name, pa.type_for_alias(column.type))
    (field,) = pa.ipc.read_schema(pa.py_buffer(column.arrow))
    return field.with_name(column.name)


def shard_file(folder: Path, shard: ShardRecord) -> Path:
    """Return the path of a listed shard, and refuse one that a link would lead out of the local `folder`."""
    path = folder / shard.path
    if "/" in shard.path and not path.parent.resolve().is_relative_to(folder.resolve()):
        raise IntegrityError(f"{path}: a link leads out of the shard folder")
    return path


def shard_place(folder: str, shard: ShardRecord) -> str:
    """Return the path or the URL of a listed shard."""
    return join_path(folder, shard.path) if is_url(folder) else str(shard_file(Path(folder), shard))


def file_place(folder: str, path: str) -> str:
    """Return the path or the URL of a plain file that a manifest in `folder` lists. It may lie outside that folder."""
    return path if is_url(path) else os.path.join(folder, path)


def visible_files(folder: str) -> list[str]:
    """Return the relative paths of the files under a folder, sorted. As readers of tables do, skip hidden folders."""
    if is_url(folder):
        from batchcli.runtime.storage import remote

        return sorted(path for path in remote.list_files(folder) if not re.search(r"(?:^|/)\.[^/]*/", path))
    found: list[str] = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = (name for name in subfolders if not name.startswith("."))
        prefix = Path(parent).relative_to(folder).as_posix()
        found += (name if prefix == "." else f"{prefix}/{name}" for name in names)
    return sorted(found)


def unlisted_shards(paths: Iterable[str], manifest: Manifest | None) -> list[str]:
    """Return the paths that a reader of the folder would take for shards, though the manifest does not list them."""
    listed = {shard.path for shard in manifest.shards} if manifest else set()
    return [path for path in paths if re.search("(?:^|/)batch-[0-9][^/]*$", path) and path not in listed]


def level_prefix(shard_folder: str, level: str) -> str:
    """Return how the manifest's paths start for the shards under `level`, which is the folder or a subfolder."""
    relative = Path(os.path.relpath(level, shard_folder)).as_posix()
    return "" if relative == "." else f"{relative}/"

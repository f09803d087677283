"""The manifest of a shard folder. What is read from one is untrusted, so every field is checked."""

import base64
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

import pyarrow as pa

from batchcli.core.errors import IntegrityError
from batchcli.core.messages import quoted, reason
from batchcli.core.record import record
from batchcli.core.urls import is_url, joined, shown
from batchcli.formats.output_options import CODECS
from batchcli.runtime.storage import files

MANIFEST_NAME = ".manifest.json"
STAGING_NAME = ".batchcli-staging"
FORMAT_VERSION = 1

SHARD_PATH = re.compile(r"(?:\w[\w.-]*/)*batch-[0-9]+\.[a-z0-9.]+")

Value = TypeVar("Value")


@dataclass(frozen=True)
class InputRecord:
    path: str
    bytes: int
    fingerprint: str


@record
class ShardRecord:
    path: str
    rows: int
    bytes: int
    sha256: str
    split: str | None
    epoch: int
    rank: int | None
    first_batch: int
    batch_bounds: list[int]
    batch_tokens: list[int] | None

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
    widths: dict[str, int]  # the places that each list column takes in an npz shard
    rejected_rows: int
    shards: list[ShardRecord]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def batches(self) -> int:
        return sum(len(shard.batch_bounds) - 1 for shard in self.shards)

    def as_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "order_version": self.order_version,
            "options": self.options,
            "inputs": [vars(record) for record in self.inputs],
            "source_rows": self.source_rows,
            "schema": [_describe(field) for field in self.schema],
            "features": self.features,
            "labels": self.labels,
            "label_classes": self.label_classes,
            "lengths": self.lengths,
            "as_typed": self.as_typed,
            "widths": self.widths,
            "rejected_rows": self.rejected_rows,
            "rows": self.rows,
            "batches": self.batches,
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
    path, name = joined(str(folder), MANIFEST_NAME), shown(str(folder))
    try:
        data = files.read(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        if not (is_url(path) or os.path.isdir(folder)):
            raise IntegrityError(f"{name}: there is no such folder") from error
        raise IntegrityError(
            f"{name}: there is no {MANIFEST_NAME}, so it is not a finished shard folder "
            "(the file is hidden, and `cp DIR/*` leaves it behind)"
        ) from error
    except OSError as error:
        raise IntegrityError(f"{shown(path)}: can't read the manifest: {reason(error)}") from error
    try:
        return _parse(json.loads(data), shown(path))
    except (OSError, ValueError, RecursionError, pa.ArrowException) as error:
        raise IntegrityError(f"{shown(path)}: the manifest is damaged: {reason(error)}") from error


def _parse(document: object, path: str) -> Manifest:
    version = _get(document, "format_version", int)
    if version > FORMAT_VERSION:
        raise IntegrityError(
            f"{path}: format_version {version} is newer than this batchcli reads ({FORMAT_VERSION}); upgrade batchcli"
        )
    manifest = Manifest(
        order_version=_get(document, "order_version", int),
        options=_get(document, "options", dict),
        inputs=[_record(InputRecord, it) for it in _get(document, "inputs", list)],
        source_rows=_get(document, "source_rows", int),
        schema=[_field(it) for it in _get(document, "schema", list)],
        features=_get(document, "features", list),
        labels=_get(document, "labels", list),
        label_classes=_get(document, "label_classes", dict),
        lengths=_get(document, "lengths", dict),
        as_typed=_get(document, "as_typed", list),
        widths=_get(document, "widths", dict),
        rejected_rows=_get(document, "rejected_rows", int),
        shards=[parse_shard(it) for it in _get(document, "shards", list)],
    )
    names = {field.name for field in manifest.schema}
    if not all(isinstance(name, str) and name in names for name in manifest.features + manifest.labels):
        raise ValueError("it names a column that is not in its schema")
    if _get(manifest.options, "compression", str) not in CODECS.get(
        _get(manifest.options, "format", str), ()
    ):
        raise ValueError("its format or compression is unknown")
    if len({shard.path for shard in manifest.shards}) != len(manifest.shards):
        raise ValueError("it lists a shard twice")
    if (manifest.rows, manifest.batches) != (_get(document, "rows", int), _get(document, "batches", int)):
        raise ValueError("its shards do not add up to its totals")
    return manifest


def _get(entry: object, key: str, kind: type[Value]) -> Value:
    value = entry.get(key) if isinstance(entry, dict) else None
    if not isinstance(value, kind) or isinstance(value, bool):
        raise ValueError(f"{quoted(key)} is missing or of the wrong type")
    return value


def _record(kind: type[Value], entry: object) -> Value:
    values: list[Any] = []
    for field in fields(kind):  # type: ignore[arg-type]
        wanted: Any
        wanted, *may_be_null = get_args(field.type) if isinstance(field.type, UnionType) else [field.type]
        is_null = may_be_null and isinstance(entry, dict) and entry.get(field.name) is None
        values.append(None if is_null else _get(entry, field.name, get_origin(wanted) or wanted))
    return kind(*values)


def parse_shard(entry: object) -> ShardRecord:
    shard = _record(ShardRecord, entry)
    if not SHARD_PATH.fullmatch(shard.path):
        raise ValueError(f"{quoted(shard.path)} is not the path of a shard inside the folder")
    bounds = shard.batch_bounds
    ascending = all(isinstance(it, int) for it in bounds) and all(a < b for a, b in pairwise(bounds))
    if not (ascending and bounds[:1] == [0] and bounds[-1] == shard.rows):
        raise ValueError(f"the batches of {shard.path} do not add up to its rows")
    return shard


def _field(entry: object) -> pa.Field:
    name, type = _get(entry, "name", str), _get(entry, "type", str)
    if isinstance(entry, dict) and "arrow" in entry:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(_get(entry, "arrow", str))))
        (field,) = schema
        return field.with_name(name)
    return pa.field(name, pa.type_for_alias(type))


def shard_file(folder: Path, shard: ShardRecord) -> Path:
    """Where a listed shard is. A folder on the way to it may not be a link out of `folder`."""
    path = folder / shard.path
    if "/" in shard.path and not path.parent.resolve().is_relative_to(folder.resolve()):
        raise IntegrityError(f"{path}: a link leads out of the shard folder")
    return path


def shard_place(folder: str, shard: ShardRecord) -> str:
    """`shard_file`, for a folder that may be a URL."""
    return joined(folder, shard.path) if is_url(folder) else str(shard_file(Path(folder), shard))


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

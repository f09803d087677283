"""Lakehouse tables, whose log says which of their files count. Delta is read; Hudi and Iceberg are refused."""

import glob
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from batchcli.core.errors import InputError
from batchcli.core.messages import listed, missing_extra, reason
from batchcli.core.paths import StandIn, display_path, is_url, is_web, join_path
from batchcli.read.entry import Entry, suffix_of
from batchcli.runtime.storage import files

_LOG = "_delta_log"
# For each kind of table, the path within its folder of a file that only such a table has.
_SIGNS = {"Delta": f"{_LOG}/.+", "Hudi": r"\.hoodie/.+", "Iceberg": r"metadata/[^/]+\.metadata\.json(\.gz)?"}
_ANY_SIGN = "|".join(f"(?P<{kind}>{sign})" for kind, sign in _SIGNS.items())
_SIGN_PATH = re.compile(f"(?P<folder>(?:.*?/)??)(?:{_ANY_SIGN})")
_SIGN_FOLDERS = (_LOG, ".hoodie", "metadata")
_DATA_SUFFIXES = (".parquet", ".orc")
# Delta features with which the live files are still plain Parquet. `_check_features` looks closer at the last two.
_HARMLESS_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "variantType"),
    *("typeWidening", "typeWidening-preview"),
    *("columnMapping", "deletionVectors"),
}


def find_tables(paths: Collection[str]) -> dict[str, str]:
    """Return the kind of each lakehouse table among these paths, by the prefix that its files' paths share."""
    signs = filter(None, map(_SIGN_PATH.fullmatch, paths))
    return {sign["folder"]: str(sign.lastgroup) for sign in signs}


def identify_folder(folder: str) -> str | None:
    """Return Delta, Hudi or Iceberg if this local folder is such a table."""
    inside = (path for name in _SIGN_FOLDERS for path in glob.glob(f"{name}/*", root_dir=folder))
    return find_tables([Path(path).as_posix() for path in inside]).get("")


def _identify_remote_folder(folder: str, file: str) -> str | None:
    """Return Delta, Hudi or Iceberg if this remote folder is such a table, of which `file` may be a part."""
    from batchcli.runtime.storage import remote

    for name in _SIGN_FOLDERS:
        # Anything may be called metadata, and be slow to list. Iceberg keeps its rows under data.
        if name == "metadata" and not file.startswith(f"{folder}/data/"):
            continue
        # Credentials may allow reading an object, but not listing the folders above it.
        with suppress(OSError):
            inside = [f"{name}/{path}" for path in remote.list_files(join_path(folder, name))]
            if kind := find_tables(inside).get(""):
                return kind
    return None


def refuse_files_of_tables(entries: Sequence[Entry]) -> None:
    """Refuse data files that a glob or a name reached without their table, whose log alone says which are live."""
    file_by_folder = {os.path.dirname(entry.path): entry.path for entry in entries if _may_be_in_table(entry)}
    seen: set[str] = set()
    for path in file_by_folder.values():
        # A store may have thousands of partition folders, so only those of the first file are asked about.
        skips_partitions = is_url(path) and bool(seen)
        for folder in _list_folders_above(path):
            if folder in seen or (skips_partitions and "=" in os.path.basename(folder)):
                continue
            seen.add(folder)
            kind = _identify_remote_folder(folder, path) if is_url(path) else identify_folder(folder)
            if kind:
                raise _stray_file_error(path, folder, kind)


def _may_be_in_table(entry: Entry) -> bool:
    """Whether a file that was not found through a log may be a data file of some lakehouse table."""
    if entry.is_listed_by_table or isinstance(entry.path, StandIn) or is_web(entry.path):
        return False
    return suffix_of(entry.path) in _DATA_SUFFIXES


def _stray_file_error(path: str, folder: str, kind: str) -> InputError:
    return InputError(
        f"{display_path(path)} is a file of the {kind} table {display_path(folder)}, "
        "and may hold rows that were deleted or replaced",
        "name that folder to read its live rows" if kind == "Delta" else "export the table as Parquet",
    )


def _list_folders_above(path: str) -> list[str]:
    """Return the folders that hold a file, from the nearest to the root or the bucket."""
    if not is_url(path):
        folder = Path(os.path.realpath(os.path.dirname(path)))
        return [str(level) for level in (folder, *folder.parents)]
    scheme, _, rest = path.rpartition("://")
    names = rest.split("/")
    depths = [depth for depth in range(len(names) - 1, 0, -1) if names[depth - 1]]
    return [f"{scheme}://{'/'.join(names[:depth])}" for depth in depths]


def list_live_files(folder: str, kind: str, paths: Collection[str] = ()) -> list[Entry]:
    """Return a table's live files, in the order of writing. For a remote table, `paths` lists all that it holds."""
    name = display_path(folder)
    if kind != "Delta":
        raise InputError(
            f"{name}: it is an Apache {kind} table, which batchcli can't read, and its files may hold deleted rows; "
            "export it as Parquet"
        )
    schema, partitions, added_files = _read_log(folder, paths)
    if not len(added_files):
        raise InputError(f"{name}: the Delta table holds no rows")
    log_columns = ["modification_time", "path", *(f"partition.{column}" for column in partitions)]
    live_files = sorted(
        added_files.select(log_columns).to_pylist(), key=itemgetter("modification_time", "path")
    )
    # A table may have many thousand files, so the entries of one partition share their list of columns.
    columns_by_partition = {}
    fields = list(schema)
    entries = []
    for file in live_files:
        partition = tuple(repr(file[f"partition.{column}"]) for column in partitions)
        if partition not in columns_by_partition:
            columns_by_partition[partition] = tuple(
                (field, file.get(f"partition.{field.name}")) for field in fields
            )
        columns = columns_by_partition[partition]
        path = _resolve_listed_path(folder, unquote(file["path"]))
        entries.append(
            Entry(path, delta_table=folder, delta_columns=columns, delta_partitions=tuple(partitions))
        )
    return entries


def _read_log(folder: str, paths: Collection[str]) -> tuple[pa.Schema, list[str], pa.Table]:
    """Return a Delta table's schema, its partition columns, and a row for each of its live files."""
    name = display_path(folder)
    try:
        import deltalake
    except ImportError:
        raise InputError(missing_extra(f"{name}, a Delta table,", "deltalake", "delta")) from None
    try:
        with _fetch_log(folder, paths) as local_folder:
            table = deltalake.DeltaTable(local_folder)
            _check_features(table, name)
            schema = pa.schema(table.schema().to_arrow())
            return schema, table.metadata().partition_columns, pa.table(table.get_add_actions(flatten=True))
    except (deltalake.exceptions.DeltaError, OSError, ValueError) as error:
        raise InputError(f"{name}: can't read the Delta table's log ({reason(error)})") from error


@contextmanager
def _fetch_log(folder: str, paths: Collection[str]) -> Iterator[str]:
    """Yield a local folder with the table's log. A remote log is copied, since deltalake has its own URL settings."""
    if not is_url(folder):
        yield os.path.abspath(folder)
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in paths:
            if not path.startswith(f"{_LOG}/") or ".." in path or "\\" in path:
                continue
            target = Path(copy, path)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(files.read(join_path(folder, path)))
        yield copy


def _check_features(table: Any, name: str) -> None:
    """Refuse a Delta table whose rows are not simply those of its live files."""
    features = set(table.protocol().reader_features or ())
    obstacles = sorted(features - _HARMLESS_FEATURES)
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        obstacles.append("column mapping")
    if not obstacles and "deletionVectors" in features and _has_deletion_vectors(table):
        obstacles.append("deletion vectors")
    if obstacles:
        raise InputError(
            f"{name}: the Delta table uses {listed(obstacles)}, so its files alone don't give its rows; "
            "export it as Parquet"
        )


def _has_deletion_vectors(table: Any) -> bool:
    """Whether a Delta table really has deletion vectors. Many tables allow them and have none."""
    try:
        return bool(len(pa.table(table.deletion_vectors())))
    except Exception:
        # deltalake has tried to read a deletion vector, which a copy of the log does not hold.
        return True


def _resolve_listed_path(folder: str, path: str) -> str:
    """Return the place of a file that a Delta log lists. One outside the table's folder is refused."""
    if re.match(r"/|\w+:/", path) or ".." in re.split(r"[/\\]", path):
        raise InputError(
            f"{display_path(folder)}: the Delta table lists a file outside its folder, as a shallow clone does"
        )
    return join_path(folder, path)

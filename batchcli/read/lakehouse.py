"""Tables whose log says which of their files count. Delta's are read, and the others refused."""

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
# A file's path within a table's folder that shows what the table is.
_SIGNS = {"Delta": f"{_LOG}/.+", "Hudi": r"\.hoodie/.+", "Iceberg": r"metadata/[^/]+\.metadata\.json(\.gz)?"}
_SIGN = re.compile(
    f"(?P<folder>(?:.*?/)??)(?:{'|'.join(f'(?P<{kind}>{sign})' for kind, sign in _SIGNS.items())})"
)
_SIGN_FOLDERS = (_LOG, ".hoodie", "metadata")
_DATA_SUFFIXES = (".parquet", ".orc")
# With these, the live files are still plain Parquet. The last two are looked at more closely.
_HARMLESS_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "variantType"),
    *("typeWidening", "typeWidening-preview"),
    *("columnMapping", "deletionVectors"),
}


def tables_among(paths: Collection[str]) -> dict[str, str]:
    """Return the kind of each table among these paths, by the start that the paths of its files share."""
    return {sign["folder"]: str(sign.lastgroup) for sign in map(_SIGN.fullmatch, paths) if sign}


def kind_of(folder: str) -> str | None:
    """Return Delta, Hudi or Iceberg if this local folder is such a table."""
    inside = (path for name in _SIGN_FOLDERS for path in glob.glob(f"{name}/*", root_dir=folder))
    return tables_among([Path(path).as_posix() for path in inside]).get("")


def _kind_of_remote(folder: str, file: str) -> str | None:
    """Return Delta, Hudi or Iceberg if this remote folder is such a table, of which `file` may be a part."""
    from batchcli.runtime.storage import remote

    for name in _SIGN_FOLDERS:
        # Anything may be called metadata, and be slow to list. Iceberg keeps its rows under data.
        if name == "metadata" and not file.startswith(f"{folder}/data/"):
            continue
        # Credentials may allow reading an object, but not listing the folders above it.
        with suppress(OSError):
            inside = [f"{name}/{path}" for path in remote.list_files(join_path(folder, name))]
            if kind := tables_among(inside).get(""):
                return kind
    return None


def refuse_files_of_tables(entries: Sequence[Entry]) -> None:
    """Refuse data files that a glob or a name reached without their table, whose log alone says which are live."""
    paths = [
        entry.path
        for entry in entries
        if suffix_of(entry.path) in _DATA_SUFFIXES
        and not (
            entry.delta_table or entry.shard_folder or isinstance(entry.path, StandIn) or is_web(entry.path)
        )
    ]
    seen: set[str] = set()
    for path in {os.path.dirname(path): path for path in paths}.values():
        # A store may have thousands of partition folders, so only those of the first file are asked about.
        skips_partitions = is_url(path) and bool(seen)
        for folder in _folders_above(path):
            if folder in seen or (skips_partitions and "=" in os.path.basename(folder)):
                continue
            seen.add(folder)
            kind = _kind_of_remote(folder, path) if is_url(path) else kind_of(folder)
            if kind:
                raise InputError(
                    f"{display_path(path)} is a file of the {kind} table {display_path(folder)}, "
                    "and may hold rows that were deleted or replaced",
                    "name that folder to read its live rows"
                    if kind == "Delta"
                    else "export the table as Parquet",
                )


def _folders_above(path: str) -> list[str]:
    """Return the folders that hold a file, from the nearest to the root or the bucket."""
    if not is_url(path):
        folder = Path(os.path.realpath(os.path.dirname(path)))
        return [str(level) for level in (folder, *folder.parents)]
    scheme, _, rest = path.rpartition("://")
    names = rest.split("/")
    return [
        f"{scheme}://{'/'.join(names[:count])}" for count in range(len(names) - 1, 0, -1) if names[count - 1]
    ]


def live_files(folder: str, kind: str, paths: Collection[str] = ()) -> list[Entry]:
    """Return a table's live files, in the order of writing. For a remote table, `paths` lists all that it holds."""
    name = display_path(folder)
    if kind != "Delta":
        raise InputError(
            f"{name}: it is an Apache {kind} table, which batchcli can't read, and its files may hold deleted rows; "
            "export it as Parquet"
        )
    try:
        import deltalake
    except ImportError:
        raise InputError(missing_extra(f"{name}, a Delta table,", "deltalake", "delta")) from None
    try:
        with _with_its_log(folder, paths) as local:
            table = deltalake.DeltaTable(local)
            _check_features(table, name)
            schema, partitions = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns
            adds = pa.table(table.get_add_actions(flatten=True))
    except (deltalake.exceptions.DeltaError, OSError, ValueError) as error:
        raise InputError(f"{name}: can't read the Delta table's log ({reason(error)})") from error
    if not len(adds):
        raise InputError(f"{name}: the Delta table holds no rows")
    wanted = ["modification_time", "path", *(f"partition.{column}" for column in partitions)]
    return [
        Entry(
            _place(folder, unquote(add["path"])),
            delta_table=folder,
            declared=tuple((field, add.get(f"partition.{field.name}")) for field in schema),
            delta_partitions=tuple(partitions),
        )
        for add in sorted(adds.select(wanted).to_pylist(), key=itemgetter("modification_time", "path"))
    ]


@contextmanager
def _with_its_log(folder: str, paths: Collection[str]) -> Iterator[str]:
    """deltalake would reach a URL by settings of its own, so it gets a copy of the log."""
    if not is_url(folder):
        yield os.path.abspath(folder)
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in paths:
            if not path.startswith(f"{_LOG}/") or ".." in path or "\\" in path:
                continue
            Path(copy, path).parent.mkdir(parents=True, exist_ok=True)
            Path(copy, path).write_bytes(files.read(join_path(folder, path)))
        yield copy


def _check_features(table: Any, name: str) -> None:
    features = set(table.protocol().reader_features or ())
    found = sorted(features - _HARMLESS_FEATURES)
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        found.append("column mapping")
    if not found and "deletionVectors" in features and _has_deletion_vectors(table):
        found.append("deletion vectors")
    if found:
        raise InputError(
            f"{name}: the Delta table uses {listed(found)}, so its files alone don't give its rows; "
            "export it as Parquet"
        )


def _has_deletion_vectors(table: Any) -> bool:
    """Many tables allow them and have none."""
    try:
        return bool(len(pa.table(table.deletion_vectors())))
    except Exception:
        # It tried to read one, which a copy of the log does not hold.
        return True


def _place(folder: str, path: str) -> str:
    if re.match(r"/|\w+:/", path) or ".." in re.split(r"[/\\]", path):
        raise InputError(
            f"{display_path(folder)}: the Delta table lists a file outside its folder, as a shallow clone does"
        )
    return join_path(folder, path)

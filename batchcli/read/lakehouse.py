"""Tables whose log says which of their files count. Delta's are read, and the others refused."""

import glob
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from batchcli.core.errors import InputError
from batchcli.core.messages import listed, missing_extra, reason
from batchcli.core.notes import Reporter
from batchcli.core.urls import is_url, joined, shown
from batchcli.read.entry import Entry
from batchcli.runtime.storage import files

_LOG = "_delta_log"
# A file's path within a table's folder that shows what the table is.
_SIGNS = {"Delta": f"{_LOG}/.+", "Hudi": r"\.hoodie/.+", "Iceberg": r"metadata/[^/]+\.metadata\.json(\.gz)?"}
_SIGN = re.compile(f"(?P<folder>(?:.*?/)??)(?:{'|'.join(f'(?P<{it}>{own})' for it, own in _SIGNS.items())})")
_SIGN_FOLDERS = (_LOG, ".hoodie", "metadata")
# With these, the live files are still plain Parquet. The last two are looked at more closely.
_HARMLESS_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"),
    *("columnMapping", "deletionVectors"),
}


def tables_among(paths: Collection[str]) -> dict[str, str]:
    """Each table's kind, by the start that its files' paths share."""
    return {it["folder"]: str(it.lastgroup) for it in map(_SIGN.fullmatch, paths) if it}


def kind_of(folder: str) -> str | None:
    """Of a local folder."""
    inside = (it for name in _SIGN_FOLDERS for it in glob.glob(f"{name}/*", root_dir=folder))
    return tables_among([Path(it).as_posix() for it in inside]).get("")


def note_files_of_tables(entries: Sequence[Entry], reporter: Reporter) -> None:
    """For local files that were named without their table."""
    folders = dict.fromkeys(
        os.path.dirname(it.path) for it in entries if not (it.delta_table or is_url(it.path))
    )
    above = (re.sub(r"(?:[/\\]data)?(?:[/\\][^/\\]+=[^/\\]*)*$", "", os.path.abspath(it)) for it in folders)
    for root in dict.fromkeys([*map(os.path.abspath, folders), *above]):
        if kind := kind_of(root):
            reporter.note(
                f"reading files of the {kind} table {root} without its log, so deleted and replaced rows may be "
                f"among them{'; name that folder to read its live rows' if kind == 'Delta' else ''}"
            )


def live_files(folder: str, kind: str, paths: Collection[str] = ()) -> list[Entry]:
    """In the order in which they were written. `paths` are those within a remote folder."""
    name = shown(folder)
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
    wanted = ["modification_time", "path", *(f"partition.{it}" for it in partitions)]
    return [
        Entry(
            _place(folder, unquote(add["path"])),
            delta_table=folder,
            declared=tuple((it, add.get(f"partition.{it.name}")) for it in schema),
        )
        for add in sorted(adds.select(wanted).to_pylist(), key=lambda it: (it[wanted[0]], it["path"]))
    ]


@contextmanager
def _with_its_log(folder: str, paths: Collection[str]) -> Iterator[str]:
    """deltalake would reach a URL by settings of its own, so it gets a copy of the log."""
    if not is_url(folder):
        yield os.path.abspath(folder)
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in (it for it in paths if it.startswith(f"{_LOG}/") and ".." not in it and "\\" not in it):
            Path(copy, path).parent.mkdir(parents=True, exist_ok=True)
            Path(copy, path).write_bytes(files.read(joined(folder, path)))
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
            f"{shown(folder)}: the Delta table lists a file outside its folder, as a shallow clone does"
        )
    return joined(folder, path)

"""What a Python caller may give as an input: paths, and tables in memory."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any

import pyarrow as pa

from batchcli.api.keywords import is_collection, plain, wrong
from batchcli.core.errors import InputError
from batchcli.core.messages import listed, reason
from batchcli.core.paths import StandIn
from batchcli.runtime.storage.scratch import spilling

_ROWS_AT_A_TIME = 1 << 14


class Inputs:
    """A table goes through a file, so that it is read by the very rules that files are."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        """Each input may itself be a list, as a glob gives."""
        lists = (
            it if is_collection(it) and not (_is_table(it) or hasattr(it, "read")) else [it] for it in inputs
        )
        self._tables: dict[StandIn, Any] = {}
        self.paths = tuple(self._path(plain(it)) for it in chain.from_iterable(lists))

    def _path(self, input: Any) -> str:
        if isinstance(input, str | os.PathLike):
            return os.fsdecode(input)
        if not _is_table(input):
            raise wrong("an input", "a path or a table (TensorDataset takes arrays)", input)
        if isinstance(input, Mapping) and input and all(map(_is_table_object, input.values())):
            raise InputError(f"the {type(input).__name__} holds the tables {listed(input)}; pass one of them")
        nth = f" {len(self._tables) + 1}" if self._tables else ""
        self._tables[name := StandIn.of(type(input).__name__ + nth, "")] = input
        return name

    def stored(self, temp_dir: str | None) -> ExitStack:
        """Until it is closed, the tables have their files."""
        with ExitStack() as cleanup:
            local = temp_dir if temp_dir and os.path.isdir(temp_dir) else None
            for name, table in self._tables.items():
                with spilling(local or tempfile.gettempdir()):
                    folder = tempfile.TemporaryDirectory(
                        prefix="batchcli-", dir=local, ignore_cleanup_errors=True
                    )
                    name.content = os.path.join(os.path.abspath(cleanup.enter_context(folder)), "table.arrow")
                    _write(table, name.content)
            return cleanup.pop_all()


def _is_table(value: object) -> bool:
    return isinstance(value, Mapping) or _is_table_object(value)


def _is_table_object(value: object) -> bool:
    # A column may have the stream too, and a list of paths may be one.
    is_stream = hasattr(value, "__arrow_c_stream__") and hasattr(value, "schema")
    return is_stream or hasattr(value, "columns") or hasattr(value, "with_format")


def _write(source: Any, path: str) -> None:
    try:
        pieces = _pieces(source)
        with pa.ipc.new_stream(path, (first := next(pieces)).schema) as writer:
            for piece in chain([first], pieces):
                writer.write_table(piece, _ROWS_AT_A_TIME)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        detail = "; ".join(map(str, error.args)) or reason(error)
        raise InputError(f"the {type(source).__name__} is not a table of typed columns: {detail}") from error


def _pieces(source: Any) -> Iterator[pa.Table]:
    """At least one."""
    if hasattr(source, "iloc"):
        yield pa.Table.from_pandas(source.rename(columns=str), preserve_index=False)
    elif hasattr(source, "with_format"):
        # Hugging Face's. Its own Arrow table knows nothing of a `select` or a `shuffle`.
        if getattr(source, "format", {}).get("type") == "custom":
            raise ValueError("its transform runs only as rows are fetched; apply it with map()")
        batches = iter(source.with_format("arrow").iter(_ROWS_AT_A_TIME))
        yield (
            next(batches, None)
            or pa.schema(source.features.arrow_schema if source.features else []).empty_table()
        )
        yield from batches
    elif isinstance(source, Mapping):
        yield pa.table(dict(source))
    else:
        reader = pa.RecordBatchReader.from_stream(source)
        yield reader.schema.empty_table()
        yield from (pa.Table.from_batches([it]) for it in reader)

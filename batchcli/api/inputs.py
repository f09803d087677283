"""The inputs that a Python caller may give: paths, and tables in memory."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any

import pyarrow as pa

from batchcli.api.keywords import is_collection, unwrap_scalar, wrong_type_error
from batchcli.core.errors import InputError
from batchcli.core.messages import listed, reason
from batchcli.core.paths import StandIn
from batchcli.runtime.storage.scratch import spilling

_ROWS_AT_A_TIME = 1 << 14


class Inputs:
    """The inputs of one call, as paths. A table in memory gets a temporary file, so that it is read as files are."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        """An input may itself be a list of inputs, such as the result of a glob."""
        self._tables: dict[StandIn, Any] = {}
        flat = chain.from_iterable(given if _is_list_of_inputs(given) else [given] for given in inputs)
        self.paths = tuple(self._assign_path(unwrap_scalar(given)) for given in flat)

    def _assign_path(self, given: Any) -> str:
        """Return a path as text. For a table, return a name that will stand in for its temporary file."""
        if isinstance(given, str | os.PathLike):
            return os.fsdecode(given)
        if not _is_table(given):
            raise wrong_type_error("an input", "a path or a table (TensorDataset takes arrays)", given)
        kind = type(given).__name__
        if isinstance(given, Mapping) and given and all(map(_is_table_object, given.values())):
            raise InputError(f"the {kind} holds the tables {listed(given)}; pass one of them")
        name = StandIn.of(f"{kind} {len(self._tables) + 1}" if self._tables else kind, "")
        self._tables[name] = given
        return name

    def store_tables(self, temp_dir: str | None) -> ExitStack:
        """Write each table to a temporary file, and return a context manager that removes the files."""
        local_dir = temp_dir if temp_dir and os.path.isdir(temp_dir) else None
        with ExitStack() as cleanup:
            for name, table in self._tables.items():
                with spilling(local_dir or tempfile.gettempdir()):
                    folder = cleanup.enter_context(
                        tempfile.TemporaryDirectory(
                            prefix="batchcli-", dir=local_dir, ignore_cleanup_errors=True
                        )
                    )
                    name.content = os.path.join(os.path.abspath(folder), "table.arrow")
                    _write_table(table, name.content)
            return cleanup.pop_all()


def _is_list_of_inputs(value: object) -> bool:
    """Whether a value holds several inputs. A table and an open file can be iterated too, but each is one input."""
    return is_collection(value) and not (_is_table(value) or hasattr(value, "read"))


def _is_table(value: object) -> bool:
    """Whether a value is a dict of columns, or a table of some library."""
    return isinstance(value, Mapping) or _is_table_object(value)


def _is_table_object(value: object) -> bool:
    """Whether a value is a data frame, an Arrow table or stream, or a Hugging Face dataset."""
    # A single column, such as a Series of paths, can export an Arrow stream too, but has no schema.
    is_stream = hasattr(value, "__arrow_c_stream__") and hasattr(value, "schema")
    return is_stream or hasattr(value, "columns") or hasattr(value, "with_format")


def _write_table(table: Any, path: str) -> None:
    """Write a table in memory to a file, as an Arrow stream."""
    try:
        pieces = _convert_to_arrow(table)
        first = next(pieces)
        with pa.ipc.new_stream(path, first.schema) as writer:
            for piece in chain([first], pieces):
                writer.write_table(piece, _ROWS_AT_A_TIME)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        detail = "; ".join(map(str, error.args)) or reason(error)
        raise InputError(f"the {type(table).__name__} is not a table of typed columns: {detail}") from error


def _convert_to_arrow(table: Any) -> Iterator[pa.Table]:
    """Yield a table's rows as Arrow tables. There is always a first one, which may be empty."""
    if hasattr(table, "iloc"):
        yield pa.Table.from_pandas(table.rename(columns=str), preserve_index=False)
    elif hasattr(table, "with_format"):
        yield from _convert_hugging_face(table)
    elif isinstance(table, Mapping):
        yield pa.table(dict(table))
    else:
        reader = pa.RecordBatchReader.from_stream(table)
        yield reader.schema.empty_table()
        for batch in reader:
            yield pa.Table.from_batches([batch])


def _convert_hugging_face(dataset: Any) -> Iterator[pa.Table]:
    """Yield a dataset's rows by iterating over it, since its own Arrow table ignores a `select` or a `shuffle`."""
    if getattr(dataset, "format", {}).get("type") == "custom":
        raise ValueError("its transform runs only as rows are fetched; apply it with map()")
    pieces = iter(dataset.with_format("arrow").iter(_ROWS_AT_A_TIME))
    if first := next(pieces, None):
        yield first
    else:
        yield pa.schema(dataset.features.arrow_schema if dataset.features else []).empty_table()
    yield from pieces
